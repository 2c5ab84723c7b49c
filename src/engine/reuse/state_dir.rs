//! Conversations on disk, so that prompt reuse survives a restart.
//!
//! A file is little-endian: the magic, a version, the owner's fingerprint, the outline (three
//! counts, the tokens, the checkpoints' positions), the state, and a checksum of all that. Later
//! releases must still find and read these files, so nothing in them may depend on the build.
//!
//! The versions differ only in the fingerprint, which in version 1 is the one in the file's name.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Owner;
use crate::engine::layout::Layout;
use crate::engine::options::MAX_CONTEXT;
use crate::engine::sequence::{Outline, Sequence};
use crate::error::{Context, Error, Kind, Result, ensure, note};
use crate::gguf::Shard;
use crate::sys::disk;
use crate::sys::files::{PRIVATE, write_privately};
use crate::util::{Size, StableHash, hash_bytes};

const MAGIC: &[u8; 8] = b"PULSARST";
const VERSION: u32 = 2;
const EXTENSION: &str = "pulsar-state";
const CHECKSUM_BYTES: u64 = 8;
const MAX_CHECKPOINTS: usize = 64;
const MAX_FILES: usize = 256;

pub struct StateDir {
    path: PathBuf,
    /// For all state files in the directory, whichever model they are of.
    capacity_bytes: u64,
    /// Begins the names of the files that may be this model's.
    prefix: u64,
    /// Of everything that decides what a state's bytes mean.
    fingerprint: u64,
    shards: Vec<Shard>,
}

/// A writer that sums what passes through it.
struct Summing<W>(W, StableHash);

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1 = self.1.and(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl StateDir {
    pub fn open(path: &Path, capacity: Size, owner: Owner, layout: &Layout) -> Result<Self> {
        // The files hold what was said, so they and a new directory are private.
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        created.context(|| format!("cannot use {} as the state directory", path.display()))?;
        let Owner { name, contents, shards } = owner;
        let prefix = hash_bytes(format!("1 {name} {}", layout.describe()).as_bytes());
        let fingerprint = StableHash(prefix).and(&contents.to_le_bytes()).0;
        let folder =
            Self { path: path.into(), capacity_bytes: capacity.0, prefix, fingerprint, shards };
        for file in folder.files().filter(|file| !file.is_symlink()) {
            // One that belongs to another user stays as it is.
            let _ = fs::set_permissions(file, Permissions::from_mode(PRIVATE));
        }
        if folder.files().next().is_some() && !folder.files().any(|path| folder.is_ours(&path)) {
            note!(
                "note: ignoring the states in {}: they are of another model, version or setting",
                path.display()
            );
        }
        Ok(folder)
    }

    /// A damaged file with our name counts as ours, so that it is removed.
    fn is_ours(&self, path: &Path) -> bool {
        let (prefix, own) = (format!("{:016x}-", self.prefix), self.signature());
        let is_anothers = |found: Vec<u8>| found != own && found.starts_with(&own[..own.len() - 8]);
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix))
            && !self.signature_of(path).is_some_and(is_anothers)
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let paths = fs::read_dir(&self.path).into_iter().flatten().flatten().map(|e| e.path());
        paths.filter(|path| path.extension() == Some(EXTENSION.as_ref()) && path.is_file())
    }

    /// This model's files. Damaged ones are removed.
    fn outlines(&self, layout: &Layout) -> Vec<(PathBuf, Outline)> {
        let outline = |path: PathBuf| {
            let read = self.read_outline(&mut BufReader::new(File::open(&path).ok()?), layout);
            read.inspect_err(|error| discard(&path, error)).ok().map(|outline| (path, outline))
        };
        self.files().filter(|path| self.is_ours(path)).filter_map(outline).collect()
    }

    fn signature(&self) -> Vec<u8> {
        signature(VERSION, self.fingerprint)
    }

    fn signature_of(&self, path: &Path) -> Option<Vec<u8>> {
        let mut found = self.signature();
        File::open(path).ok()?.read_exact(&mut found).ok().map(|()| found)
    }

    /// Leaves `file` at the start of the state.
    fn read_outline(&self, file: &mut BufReader<File>, layout: &Layout) -> Result<Outline> {
        let mut found = self.signature();
        file.read_exact(&mut found)?;
        let known = [self.signature(), signature(1, self.prefix)];
        ensure!(known.contains(&found), "it is not a state of this model");
        let counts = read_numbers(file, 3)?;
        let [token_count, prompt_len, checkpoint_count] = [0, 1, 2].map(|i| counts[i] as usize);
        let plausible = (prompt_len..=MAX_CONTEXT).contains(&token_count)
            && checkpoint_count <= MAX_CHECKPOINTS
            && (checkpoint_count > 0) == layout.reach().is_some();
        ensure!(plausible, "its header is damaged");
        let tokens = read_numbers(file, token_count)?;
        let checkpoints = read_numbers(file, checkpoint_count)?.into_iter().map(|at| at as usize);
        let outline = Outline { tokens, prompt_len, checkpoints: checkpoints.collect() };
        let bytes = file.stream_position()? + outline.state_bytes(layout) as u64 + CHECKSUM_BYTES;
        ensure!(file.get_ref().metadata()?.len() == bytes, "it has the wrong length");
        Ok(outline)
    }

    /// Opens a file that has been checked to its last byte.
    pub(super) fn open_checked(
        &self,
        path: &Path,
        layout: &Layout,
    ) -> Result<(Outline, BufReader<File>)> {
        let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
        let summed_bytes = file.get_ref().metadata()?.len().saturating_sub(CHECKSUM_BYTES);
        let (mut sum, mut stored) = (Summing(io::sink(), StableHash::EMPTY), [0; 8]);
        io::copy(&mut file.by_ref().take(summed_bytes), &mut sum)?;
        file.read_exact(&mut stored)?;
        ensure!(sum.1.0.to_le_bytes() == stored, "its checksum is wrong");
        file.rewind()?;
        Ok((self.read_outline(&mut file, layout)?, file))
    }

    /// Loads the file that spares the most of `wanted`, if that is more than `sequence` does.
    pub fn recall(&self, sequence: &mut Sequence, wanted: &[u32]) -> Result<()> {
        let mut found = self.outlines(&sequence.layout);
        found.retain(|(_, outline)| outline.reusable(wanted) > sequence.reusable(wanted));
        found.sort_by_cached_key(|(_, outline)| outline.reusable(wanted));
        for (path, _) in found.iter().rev() {
            match self.open_checked(path, &sequence.layout) {
                Ok((outline, mut file)) => {
                    // The oldest files go first, so one that is used becomes new.
                    let _ = file.get_ref().set_modified(SystemTime::now());
                    return sequence
                        .restore(&outline, wanted, &mut file)
                        .context(|| path.display());
                }
                Err(error) => discard(path, &error),
            }
        }
        Ok(())
    }

    /// Writes the sequence in place of the earlier turns of its conversation.
    pub fn save(&self, sequence: &mut Sequence) -> Result<()> {
        let (outline, mut earlier) = (sequence.outline(), self.outlines(&sequence.layout));
        let covers = |(path, older): &(PathBuf, Outline)| {
            older.reusable(&outline.tokens) == outline.tokens.len()
                && self.signature_of(path) == Some(self.signature())
        };
        if outline.tokens.is_empty() || earlier.iter().any(covers) {
            return Ok(());
        }
        self.shards.iter().try_for_each(Shard::check_unchanged)?;
        let numbers = outline_bytes(&outline);
        let header = [&self.signature()[..], &numbers].concat();
        let bytes = (header.len() + outline.state_bytes(&sequence.layout)) as u64 + CHECKSUM_BYTES;
        let Some(room) = self.capacity_bytes.checked_sub(bytes) else {
            let (size, cap) = (Size(bytes), Size(self.capacity_bytes));
            let error = Error::new(format!("it takes {size}, and the directory may hold {cap}"));
            return Err(error.cure("raise --state-gb"));
        };
        // The name is the same in each version, so a file replaces its own older form.
        let suffix = StableHash::EMPTY.and(&signature(1, self.prefix)).and(&numbers).0;
        let path = self.path.join(format!("{:016x}-{suffix:016x}.{EXTENSION}", self.prefix));
        let mut write = || {
            write_privately(&path, |file| -> Result<()> {
                disk::allocate(file.get_ref(), bytes)?;
                let mut out = Summing(file, StableHash::EMPTY);
                out.write_all(&header)?;
                sequence.save(&mut out)?;
                Ok(out.0.write_all(&out.1.0.to_le_bytes())?)
            })
        };
        while let Err(error) = write() {
            if error.kind != Kind::DiskFull || !self.evict_for(bytes) {
                return Err(error).context(|| path.display());
            }
        }
        earlier.retain(|(other, older)| *other != path && older.is_continued_by(&outline.tokens));
        earlier.iter().for_each(|(other, _)| drop(fs::remove_file(other)));
        self.trim(&path, room);
        Ok(())
    }

    /// Each file with its size, the least recently used first.
    fn files_by_age(&self) -> Vec<(SystemTime, u64, PathBuf)> {
        let described = |path: PathBuf| {
            let about = fs::metadata(&path).ok()?;
            Some((about.modified().ok()?, about.len(), path))
        };
        let mut files: Vec<_> = self.files().filter_map(described).collect();
        files.sort_unstable();
        files
    }

    /// Removes the least recently used file, unless the disk could not take `bytes` without any.
    fn evict_for(&self, bytes: u64) -> bool {
        let files = self.files_by_age();
        let held_bytes: u64 = files.iter().map(|file| file.1).sum();
        let free_bytes = File::open(&self.path).ok().and_then(|folder| disk::free_bytes(&folder));
        free_bytes.is_none_or(|free_bytes| free_bytes.saturating_add(held_bytes) >= bytes)
            && files.iter().any(|(_, _, path)| fs::remove_file(path).is_ok())
    }

    /// Removes the least recently used files, other than `kept`, until the rest fit in `room`.
    fn trim(&self, kept: &Path, room: u64) {
        let mut files = self.files_by_age();
        files.retain(|(_, _, path)| path != kept);
        let mut total_bytes = 0;
        for (newer, (_, bytes, path)) in files.iter().rev().enumerate() {
            total_bytes += bytes;
            if total_bytes > room || newer + 1 >= MAX_FILES {
                let _ = fs::remove_file(path);
            }
        }
    }
}

fn signature(version: u32, fingerprint: u64) -> Vec<u8> {
    [&MAGIC[..], &version.to_le_bytes(), &fingerprint.to_le_bytes()].concat()
}

fn outline_bytes(Outline { tokens, prompt_len, checkpoints }: &Outline) -> Vec<u8> {
    let counts = [tokens.len(), *prompt_len, checkpoints.len()].map(|count| count as u32);
    let positions = checkpoints.iter().map(|&position| position as u32);
    let numbers = counts.into_iter().chain(tokens.iter().copied()).chain(positions);
    numbers.flat_map(u32::to_le_bytes).collect()
}

fn read_numbers(file: &mut impl Read, count: usize) -> Result<Vec<u32>> {
    let mut bytes = Vec::new();
    ensure!(file.take(4 * count as u64).read_to_end(&mut bytes)? == 4 * count, "it is cut short");
    Ok(bytes.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number)).collect())
}

fn discard(path: &Path, cause: &Error) {
    note!("note: discarding the saved state {}: {cause}", path.display());
    let _ = fs::remove_file(path);
}
