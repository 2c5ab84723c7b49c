//! A model file as the readers see it: how it is opened, and what a read's result means.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use super::queue::Piece;
use super::{Io, POISONED};
use crate::error::{Context, Error, Result, note};
use crate::experts::Options;
use crate::gguf::download;
use crate::sys::files::{SECTOR_BYTES, UncachedFile};

/// A read that brings nothing this many times in a row has failed.
const MAX_FRUITLESS_CALLS: u32 = 64;
const CHECK_EVERY: Duration = Duration::from_secs(1);

pub struct Shard {
    pub file: UncachedFile,
    /// Shards on one device share a number. Numbers start at 0 and have no gaps.
    pub drive: usize,
    path: PathBuf,
    modified: Option<SystemTime>,
    /// When `modified` was last found to hold, or `None` once it has changed.
    checked: Mutex<Option<Instant>>,
}

/// Returns the shards, and how many drives they are on.
pub fn open_all(paths: &[impl AsRef<Path>], options: &Options) -> Result<(Vec<Shard>, usize)> {
    let (mut shards, mut devices, mut refusal) = (Vec::new(), Vec::new(), None);
    for path in paths.iter().map(AsRef::as_ref) {
        let opening = || format!("cannot open {}", path.display());
        let direct = (options.io != Io::Buffered)
            .then(|| options.faults.allow_direct().and_then(|()| UncachedFile::direct(path)));
        let file = match direct {
            Some(Ok(file)) => file,
            refused => {
                refusal = refusal.or(refused.and_then(Result::err).map(|error| (path, error)));
                UncachedFile::buffered(path).context(opening)?
            }
        };
        download::warn_of_holes(path);
        let metadata = file.metadata().context(opening)?;
        let device = metadata.dev();
        let drive = devices.iter().position(|&known| known == device).unwrap_or_else(|| {
            devices.push(device);
            devices.len() - 1
        });
        let (modified, checked) = (metadata.modified().ok(), Mutex::new(Some(Instant::now())));
        shards.push(Shard { file, drive, path: path.to_owned(), modified, checked });
    }
    if let Some((path, error)) = refusal {
        note!("note: O_DIRECT is refused for {}: {error}; using buffered reads", path.display());
    }
    Ok((shards, devices.len()))
}

impl Shard {
    /// Moves the piece past what a read call returned, and says whether it is complete.
    pub fn advance(&self, piece: &mut Piece, returned: io::Result<usize>) -> Result<bool> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let bytes = match returned {
            Ok(bytes) => bytes,
            Err(error) if matches!(error.kind(), Interrupted | WouldBlock) => 0,
            Err(error) => return Err(self.failure(piece, error)),
        };
        self.file.forget(piece.file_offset, bytes);
        if bytes >= piece.needed_bytes {
            self.warn_of_change();
            return Ok(true);
        }
        // A direct read can resume only at a sector's start.
        let kept_bytes = bytes / SECTOR_BYTES * SECTOR_BYTES;
        piece.file_offset += kept_bytes as u64;
        piece.arena_offset += kept_bytes;
        piece.bytes -= kept_bytes;
        piece.needed_bytes -= kept_bytes;
        piece.fruitless_calls = if kept_bytes == 0 { piece.fruitless_calls + 1 } else { 0 };

        let needed_end = piece.file_offset + piece.needed_bytes as u64;
        match self.file.metadata().map(|metadata| metadata.len()) {
            Ok(end) if end < needed_end => Err(self.truncation(end)),
            _ if piece.fruitless_calls < MAX_FRUITLESS_CALLS => Ok(false),
            _ => Err(self.failure(piece, io::Error::other("the read makes no progress"))),
        }
    }

    /// Reads of a file that was overwritten succeed, with another model's bytes. It is no error,
    /// since the file may only have been touched or restored.
    fn warn_of_change(&self) {
        let mut checked = self.checked.lock().expect(POISONED);
        if checked.take_if(|time| time.elapsed() >= CHECK_EVERY).is_none() {
            return;
        }
        match self.file.metadata().and_then(|metadata| metadata.modified()) {
            Ok(modified) if self.modified.is_some_and(|at_open| at_open != modified) => note!(
                "warning: {} was modified while in use\n  \
                 if its contents changed, the answers are wrong until Pulsar is started again",
                self.path.display()
            ),
            _ => *checked = Some(Instant::now()),
        }
    }

    fn failure(&self, piece: &Piece, cause: io::Error) -> Error {
        let (path, offset) = (self.path.display(), piece.file_offset);
        let cure = match cause.kind() {
            io::ErrorKind::Unsupported => "try --io pread",
            _ => "check the drive and its connection (dmesg may say more), then try again",
        };
        Error::new(format!("cannot read an expert at byte {offset} of {path}: {cause}")).cure(cure)
    }

    fn truncation(&self, end: u64) -> Error {
        let path = self.path.display();
        Error::new(format!("{path} was truncated while in use: it now ends at byte {end}"))
            .cure("restore the file, and leave it alone while the model is loaded")
    }
}
