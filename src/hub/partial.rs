//! A file that arrives in chunks, in any order. After its last byte comes a table with the bytes
//! that each chunk has, as little-endian u64, which is how a killed download resumes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::sys::disk;

/// Each chunk is a request, and the hub limits those.
const CHUNK_BYTES: Range<u64> = 1 << 20..128 << 20;

pub struct Partial {
    pub file: File,
    bytes: u64,
    chunk_bytes: u64,
    filled: Vec<AtomicU64>,
}

impl Partial {
    /// A file without the table is taken to be the start of the whole.
    pub fn open(path: &Path, bytes: u64) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let chunk_bytes = (bytes / 16).clamp(CHUNK_BYTES.start, CHUNK_BYTES.end);
        let mut table = vec![0; 8 * bytes.div_ceil(chunk_bytes) as usize];
        let (found_bytes, full_bytes) = (file.metadata()?.len(), bytes + table.len() as u64);
        if found_bytes == full_bytes {
            file.read_exact_at(&mut table, bytes)?;
        }
        file.set_len(full_bytes)?;
        let filled =
            table.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word).into()).collect();
        let partial = Self { file, bytes, chunk_bytes, filled };
        if found_bytes <= bytes {
            partial.record(0..found_bytes)?;
        }
        // Claiming it all now keeps the file in one piece on the drive, for when experts stream.
        disk::allocate(&partial.file, full_bytes)?;
        Ok(partial)
    }

    pub fn chunks(&self) -> usize {
        self.filled.len()
    }

    pub fn missing(&self, chunk: usize) -> Range<u64> {
        let start = chunk as u64 * self.chunk_bytes;
        let end = self.bytes.min(start + self.chunk_bytes);
        start.saturating_add(self.filled[chunk].load(SeqCst)).min(end)..end
    }

    fn gaps(&self) -> impl Iterator<Item = Range<u64>> {
        (0..self.chunks()).map(|chunk| self.missing(chunk)).filter(|gap| !gap.is_empty())
    }

    pub fn done_bytes(&self) -> u64 {
        self.bytes - self.gaps().map(|gap| gap.end - gap.start).sum::<u64>()
    }

    /// How many bytes from the start have no gap.
    pub fn prefix_bytes(&self) -> u64 {
        self.gaps().next().map_or(self.bytes, |gap| gap.start)
    }

    /// No gap may lie before `offset` in its chunk. Bytes that are here already stay, since they
    /// may have been hashed.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        for chunk in offset / self.chunk_bytes..end.div_ceil(self.chunk_bytes) {
            let gap = self.missing(chunk as usize);
            let new = gap.start.max(offset)..gap.end.min(end);
            if !new.is_empty() {
                let piece = &bytes[(new.start - offset) as usize..(new.end - offset) as usize];
                self.file.write_all_at(piece, new.start)?;
                self.record(new)?;
            }
        }
        Ok(())
    }

    fn record(&self, written: Range<u64>) -> io::Result<()> {
        for chunk in written.start / self.chunk_bytes..written.end.div_ceil(self.chunk_bytes) {
            let filled = self.chunk_bytes.min(written.end - chunk * self.chunk_bytes);
            if self.filled[chunk as usize].fetch_max(filled, SeqCst) < filled {
                self.file.write_all_at(&filled.to_le_bytes(), self.bytes + 8 * chunk)?;
            }
        }
        Ok(())
    }

    /// Cuts the table off, and waits for the drive.
    pub fn finish(&self) -> io::Result<()> {
        self.file.set_len(self.bytes)?;
        self.file.sync_all()?;
        disk::drop_cached(&self.file);
        Ok(())
    }
}
