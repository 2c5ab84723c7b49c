//! One file of a model, and the naming of split files.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufReader, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::download::{self, DOWNLOAD_AGAIN};
use super::header::Header;
use super::{Metadata, TensorInfo};
use crate::error::{Context, Error, Result, ensure};

const MAX_SHARDS: usize = 9999;

#[derive(Debug)]
pub struct Shard {
    pub path: PathBuf,
    pub len_bytes: u64,
    file: File,
}

impl Shard {
    /// Opens one file whatever model it belongs to, and reads its header.
    pub fn open(path: &Path) -> Result<(Self, Header)> {
        let open = || -> Result<_> {
            let len_bytes = regular_file_len(path)?;
            let file = File::open(path)?;
            let header = Header::parse(BufReader::with_capacity(1 << 16, &file))
                .map_err(|error| download::unjoined(path).unwrap_or(error))?;
            Ok((Self { path: path.into(), len_bytes, file }, header))
        };
        open().context(|| path.display())
    }

    /// Fails unless the file holds all the data of `tensors`.
    pub fn check_complete(&self, tensors: &[TensorInfo]) -> Result<()> {
        let needed = tensors.iter().map(TensorInfo::end).max().unwrap_or(0);
        let Self { path, len_bytes, .. } = self;
        if *len_bytes < needed {
            let message = format!("the file is truncated, at {len_bytes} of {needed} bytes");
            let truncated = Error::new(message).cure(DOWNLOAD_AGAIN);
            return Err(download::unjoined(path).unwrap_or(truncated)).context(|| path.display());
        }
        download::refuse_marked(path).context(|| path.display())
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let read = self.file.read_exact_at(out, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => Error::new("the file is truncated").cure(DOWNLOAD_AGAIN),
            _ => error.into(),
        });
        read.context(|| format!("reading {} at byte {offset}", self.path.display()))
    }

    /// Reads bytes that will not be read again, so that they need not stay in the page cache.
    pub fn read_once(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.read_at(offset, out).map(|()| self.forget(offset, out.len()))
    }

    /// Starts to read these bytes into the page cache.
    pub fn expect(&self, offset: u64, bytes: usize) {
        self.advise(offset, bytes, libc::POSIX_FADV_WILLNEED);
    }

    /// Drops them from the page cache.
    pub fn forget(&self, offset: u64, bytes: usize) {
        self.advise(offset, bytes, libc::POSIX_FADV_DONTNEED);
    }

    fn advise(&self, offset: u64, bytes: usize, advice: i32) {
        // SAFETY: the call takes no memory, and only gives advice, which may well be refused.
        unsafe { libc::posix_fadvise(self.file.as_raw_fd(), offset as _, bytes as _, advice) };
    }
}

/// Looks before opening, since opening a pipe would wait for a writer.
fn regular_file_len(path: &Path) -> Result<u64> {
    match fs::metadata(path) {
        Ok(found) if found.is_file() => Ok(found.len()),
        Ok(found) if found.is_dir() => {
            Err(Error::new("it is a directory, not a GGUF file").cure(directory_cure(path)))
        }
        Ok(_) => Err(Error::new("it is not a regular file").cure("save the model to a disk first")),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        Err(_) => Err(match fs::read_link(path) {
            Ok(target) => Error::new(format!("it links to {}, which is missing", target.display()))
                .cure(DOWNLOAD_AGAIN),
            Err(_) => Error::new("no such file").cure("check the path"),
        }),
    }
}

fn directory_cure(directory: &Path) -> String {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    match paths.filter(|path| path.extension() == Some("gguf".as_ref())).min() {
        Some(path) => format!("name a file in it, such as {}", path.display()),
        None if directory.join("config.json").exists() => {
            format!("convert it first: pulsar quant -i {} -o MODEL.gguf", directory.display())
        }
        None => "name a .gguf file".into(),
    }
}

/// A file's place among its model's shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    /// From 0, though names count from 1.
    pub index: usize,
    pub count: usize,
}

impl Split {
    const SUFFIX_BYTES: usize = "-00001-of-00002.gguf".len();

    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let count = metadata.get_or("split.count", 1usize)?.max(1);
        let index = if count > 1 { metadata.require("split.no")? } else { 0 };
        ensure!(
            index < count && count <= MAX_SHARDS,
            "split.no {index} and split.count {count} are impossible"
        );
        Ok(Self { index, count })
    }

    /// Reads a name that ends like `-00001-of-00002.gguf`.
    pub fn from_path(path: &Path) -> Option<Self> {
        let bytes = path.as_os_str().as_bytes();
        let suffix = str::from_utf8(&bytes[bytes.len().checked_sub(Self::SUFFIX_BYTES)?..]).ok()?;
        let (number, count) =
            suffix.strip_prefix('-')?.strip_suffix(".gguf")?.split_once("-of-")?;
        let index = number.parse::<usize>().ok()?.checked_sub(1)?;
        let count = count.parse().ok()?;
        (index < count && count <= MAX_SHARDS).then_some(Self { index, count })
    }

    /// The paths of all shards, given this one's. Links are not followed: a download cache keeps
    /// the names on the links.
    pub fn paths(self, path: &Path) -> Result<Vec<PathBuf>> {
        if self.count == 1 {
            return Ok(vec![path.into()]);
        }
        if Self::from_path(path) != Some(self) {
            let (path, number, count) = (path.display(), self.index + 1, self.count);
            let message = format!("{path} is shard {number} of {count}, but is not named so");
            let cure = format!("end its name in {}, and keep the shards together", self.suffix());
            return Err(Error::new(message).cure(cure));
        }
        let bytes = path.as_os_str().as_bytes();
        let stem = &bytes[..bytes.len() - Self::SUFFIX_BYTES];
        let sibling = |index| [stem, Self { index, ..self }.suffix().as_bytes()].concat();
        Ok((0..self.count).map(|index| OsStr::from_bytes(&sibling(index)).into()).collect())
    }

    /// What this shard of a model is called, if the whole would be called `path`.
    pub fn name(self, path: &Path) -> PathBuf {
        if self.count == 1 {
            return path.into();
        }
        let bytes = path.as_os_str().as_bytes();
        let stem = bytes.strip_suffix(b".gguf").unwrap_or(bytes);
        OsStr::from_bytes(&[stem, self.suffix().as_bytes()].concat()).into()
    }

    /// Adds what [`Self::from_metadata`] reads, given the tensors of all shards.
    pub fn describe(self, tensors: usize, metadata: &mut Metadata) {
        if self.count > 1 {
            metadata.set("split.no", self.index as u16);
            metadata.set("split.count", self.count as u16);
            metadata.set("split.tensors.count", tensors as i32);
        }
    }

    fn suffix(self) -> String {
        format!("-{:05}-of-{:05}.gguf", self.index + 1, self.count)
    }
}
