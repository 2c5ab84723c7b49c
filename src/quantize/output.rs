//! A large file that is written under another name, and gets its own only when it is whole.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::error::{Context, Error, Result, ensure};
use crate::sys::disk;
use crate::sys::files::{open_descriptor, with_suffix};
use crate::util::Size;

pub struct Output {
    path: PathBuf,
    partial: PathBuf,
    file: File,
}

impl Output {
    /// Refuses a folder, and a stream: tensors are written out of order.
    pub fn check_name(path: &Path) -> Result<()> {
        let special = open_descriptor(path).is_some()
            || fs::metadata(path).is_ok_and(|found| !found.is_file());
        if special || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            let error = Error::new(format!("the output {} is not a file", path.display()));
            return Err(error.cure("name the file to write, such as -o model.gguf"));
        }
        Ok(())
    }

    /// Opens the partial file, keeping what an earlier run left in it.
    pub fn open(path: &Path) -> Result<Self> {
        Self::check_name(path)?;
        let partial = Self::partial_path(path);
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(&partial);
        let file = file.context(|| format!("cannot write {}", path.display()))?;
        // A file system without locks is no reason to stop.
        let busy = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!busy, "another process is writing {}", path.display());
        Ok(Self { path: path.into(), partial, file })
    }

    pub fn partial_path(path: &Path) -> PathBuf {
        with_suffix(path, ".partial")
    }

    pub fn len_bytes(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub fn resize(&self, bytes: u64) -> Result<()> {
        self.explain(self.file.set_len(bytes))
    }

    /// Takes the disk space for the first `bytes` now, so as not to run out hours later.
    pub fn claim(&self, bytes: u64) -> Result<()> {
        let claimed = self.file.metadata()?.blocks() * 512;
        if let Some(free) = disk::free_bytes(&self.file)
            && free < bytes.saturating_sub(claimed)
        {
            let (path, needed, free) = (self.path.display(), Size(bytes - claimed), Size(free));
            let error = Error::new(format!("{path} needs {needed} of disk, and {free} is free"));
            return Err(error.cure(MAKE_ROOM));
        }
        self.explain(disk::allocate(&self.file, bytes))
    }

    /// Bypasses the page cache if it can. Writes must then be aligned to whole sectors.
    pub fn set_direct(&self, direct: bool) {
        disk::set_direct(&self.file, direct);
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.explain(self.file.write_all_at(bytes, offset))
    }

    /// Makes all writes durable, and drops them from the page cache.
    pub fn sync(&self) -> Result<()> {
        self.explain(self.file.sync_data())?;
        disk::drop_cached(&self.file);
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        self.sync()?;
        self.explain(fs::rename(&self.partial, &self.path))?;
        self.sync_folder()
    }

    /// Puts another partial file in this one's place.
    pub fn replace_with(&mut self, other: Self) -> Result<()> {
        self.explain(fs::rename(&other.partial, &self.partial))?;
        self.file = other.file;
        self.sync_folder()
    }

    fn sync_folder(&self) -> Result<()> {
        self.explain(File::open(folder_of(&self.path)).and_then(|folder| folder.sync_all()))
    }

    pub fn discard(&self) {
        let _ = fs::remove_file(&self.partial);
    }

    fn explain(&self, result: std::io::Result<()>) -> Result<()> {
        let written = result.map_err(|error| match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::from(error).cure(MAKE_ROOM),
            _ => error.into(),
        });
        written.context(|| format!("cannot write {}", self.path.display()))
    }
}

const MAKE_ROOM: &str = "make room, and run the same command again";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// Fails if `output` has the place of an input that is not on disk yet.
pub fn refuse_same_name<'a>(
    output: &Path,
    mut inputs: impl Iterator<Item = &'a Path>,
) -> Result<()> {
    let place = |path: &Path| {
        let folder = folder_of(path);
        let folder = folder.canonicalize().or_else(|_| std::path::absolute(folder)).ok()?;
        Some(folder.join(path.file_name()?))
    };
    if inputs.any(|input| input.file_name() == output.file_name() && place(input) == place(output))
    {
        let error = Error::new(format!("{} would overwrite the input", output.display()));
        return Err(error.cure("give -o another name"));
    }
    Ok(())
}
