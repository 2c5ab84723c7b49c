//! Signs that a download is not whole, other than its length.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memchr::memmem;

use crate::error::{Error, Result};
use crate::sys::files::with_suffix;

pub const DOWNLOAD_AGAIN: &str = "finish or repeat the download";

pub(super) fn damaged(cause: impl Into<String>) -> Error {
    Error::new(cause).cure(DOWNLOAD_AGAIN).damaged()
}

/// aria2 gives a file its full length at once, and removes its marker when it is done.
pub fn refuse_marked(path: &Path) -> Result<()> {
    if with_suffix(path, ".aria2").exists() {
        let error = Error::new("the .aria2 file beside it marks an unfinished download");
        return Err(error.cure("finish the download, or delete that marker").damaged());
    }
    Ok(())
}

/// A server that cannot resume sends the file from its start, and some clients append that. The
/// result is too long, and has its first bytes again: no sooner than by as much as it is too long.
pub(super) fn refuse_restarted(file: &File, len_bytes: u64, needed_bytes: u64) -> Result<()> {
    const START_BYTES: usize = 64;
    const PIECE_BYTES: usize = 1 << 20;
    const SEARCHED_BYTES: u64 = 64 << 20;
    /// The most that aligning the last tensor adds.
    const MAX_PADDING_BYTES: u64 = 16 << 20;
    let spare_bytes = len_bytes - needed_bytes;
    // With its padding, a sound file ends in zeros.
    let mut tail = vec![0; spare_bytes.min(PIECE_BYTES as u64) as usize];
    file.read_exact_at(&mut tail, needed_bytes)?;
    if tail.iter().all(|&byte| byte == 0) && spare_bytes <= MAX_PADDING_BYTES {
        return Ok(());
    }
    let (mut start, mut piece) = ([0; START_BYTES], vec![0; PIECE_BYTES + START_BYTES]);
    let start = &mut start[..needed_bytes.min(START_BYTES as u64) as usize];
    file.read_exact_at(start, 0)?;
    let first = spare_bytes.saturating_sub(MAX_PADDING_BYTES).max(1);
    let end = len_bytes.min(spare_bytes + SEARCHED_BYTES);
    for offset in (first..end).step_by(PIECE_BYTES) {
        let piece =
            &mut piece[..(len_bytes - offset).min((PIECE_BYTES + START_BYTES) as u64) as usize];
        file.read_exact_at(piece, offset)?;
        if let Some(at) = memmem::find(piece, start).map(|at| offset + at as u64) {
            let cause = format!("the download started over at byte {at}, so the file is damaged");
            return Err(Error::new(cause).cure("delete it, and download it again").damaged());
        }
    }
    if end < len_bytes && spare_bytes > MAX_PADDING_BYTES {
        let cause = format!("the file is {spare_bytes} bytes longer than its header says");
        return Err(Error::new(cause).cure("delete it, and download it again").damaged());
    }
    Ok(())
}

/// Some publishers cut a large file into `NAME.gguf.part1of3` and so on, which are not shards.
/// For such a piece, this is the cause of whatever else is wrong with it.
pub(super) fn unjoined(path: &Path) -> Option<Error> {
    let (number, count) = path.extension()?.to_str()?.strip_prefix("part")?.split_once("of")?;
    let (number, count) = (number.parse::<u32>().ok()?, count.parse::<u32>().ok()?);
    let whole = path.with_extension("");
    let error = Error::new(format!("it is only piece {number} of {count} of a file"));
    Some(error.cure(format!("join them in order: cat {0}.part* > {0}", whole.display())))
}
