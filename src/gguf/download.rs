//! Signs that a download is not whole, other than its length.

use std::path::Path;

use crate::error::{Error, Result, note};
use crate::sys::files::{hole_bytes, with_suffix};
use crate::util::Size;

pub const DOWNLOAD_AGAIN: &str = "finish or repeat the download";
const USUAL_HOLE_BYTES: u64 = 64 << 10;

/// aria2 gives a file its full length at once, and removes its marker when it is done.
pub fn refuse_marked(path: &Path) -> Result<()> {
    if with_suffix(path, ".aria2").exists() {
        let error = Error::new("the .aria2 file beside it marks an unfinished download");
        return Err(error.cure("finish the download, or delete that marker"));
    }
    Ok(())
}

/// Other downloaders leave no marker. A few holes may just be weights of zero.
pub fn warn_of_holes(path: &Path) {
    let Ok((empty, file_bytes)) = hole_bytes(path) else { return };
    if empty > (file_bytes / 100).max(USUAL_HOLE_BYTES) {
        let (path, size) = (path.display(), Size(empty));
        note!("warning: {size} of {path} is empty, as in an unfinished download");
        note!("  if the answers are nonsense, {DOWNLOAD_AGAIN}");
    }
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
