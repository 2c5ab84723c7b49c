//! Copies of a model's files on other drives: how one is checked, chosen and given up.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::comparison::{Comparison, difference};
use super::{Drive, Gguf, Shard};
use crate::error::{Context, Error, Result, ensure, note};
use crate::sys::files::is_same_file;

const COPY_AGAIN: &str = "copy the file there again, and wait until that has finished";

impl Gguf {
    /// Lets the files of the same names in `place` serve reads too. It may also name such a file.
    pub fn add_mirror(&mut self, place: &Path, comparison: Comparison) -> Result<()> {
        let mut copies = self
            .open_copies(place, comparison)
            .context(|| format!("--mirror {}", place.display()))?;
        let is_known = |(shard, copy): (&Shard, &Shard)| {
            shard.copies().any(|known| is_same_file(&known.path, &copy.path))
        };
        if self.shards.iter().zip(&copies).all(is_known) {
            note!("note: ignoring --mirror {}, whose files are in use already", place.display());
            return Ok(());
        }
        // A mirror is a drive of its own whatever the system says, as pools hide theirs.
        share_drives(&mut copies);
        self.shards.iter_mut().zip(copies).for_each(|(shard, copy)| shard.mirrors.push(copy));
        Ok(())
    }

    fn open_copies(&self, place: &Path, comparison: Comparison) -> Result<Vec<Shard>> {
        let open = |shard: &Shard| {
            let path = self.path_of_copy(shard, place)?;
            let (copy, _) = Shard::open(&path)?;
            if self.is_synthetic() {
                copy.allow_blank()?;
            }
            copy.check_complete().map_err(|error| Error::new(error.cause()).cure(COPY_AGAIN))?;
            if is_same_file(&shard.path, &path) {
                return Ok(copy);
            }
            let Some(offset) = difference(shard, &copy, comparison)? else { return Ok(copy) };
            let (copy, own) = (path.display(), shard.path.display());
            Err(Error::new(format!("{copy} is not a copy of {own}: they differ at byte {offset}"))
                .cure(COPY_AGAIN))
        };
        self.shards.iter().map(open).collect()
    }

    fn path_of_copy(&self, shard: &Shard, place: &Path) -> Result<PathBuf> {
        let name = shard.path.file_name().unwrap_or_default();
        let path = match place.is_file() {
            true if self.shards.len() == 1 => place.to_owned(),
            true => place.with_file_name(name),
            false => place.join(name),
        };
        ensure!(
            place.exists(),
            "there is no such folder\n  check the path, and that its drive is mounted"
        );
        ensure!(
            path.exists(),
            "it has no {}\n  copy {} there",
            name.display(),
            shard.path.display()
        );
        Ok(path)
    }

    /// Those of the model's own files, then each mirror's.
    pub fn drives(&self) -> Vec<&Arc<Drive>> {
        drives_of(&self.shards)
    }
}

/// Each once, in the order of [`Gguf::drives`].
pub fn drives_of(shards: &[Shard]) -> Vec<&Arc<Drive>> {
    let most = shards.iter().map(|shard| shard.copies().count()).max().unwrap_or(0);
    let copies = (0..most).flat_map(|at| shards.iter().filter_map(move |it| it.copies().nth(at)));
    let mut drives = Vec::new();
    for Shard { drive, .. } in copies {
        if !drives.iter().any(|&known| Arc::ptr_eq(known, drive)) {
            drives.push(drive);
        }
    }
    drives
}

/// Gives files on one device one drive.
pub(super) fn share_drives(files: &mut [Shard]) {
    for index in 0..files.len() {
        let first = files.iter().find(|file| file.drive.device == files[index].drive.device);
        files[index].drive = Arc::clone(&first.expect("a file is on its own device").drive);
    }
}

impl Shard {
    /// The file itself, then its mirrors.
    pub fn copies(&self) -> impl Iterator<Item = &Self> + Clone {
        [self].into_iter().chain(&self.mirrors)
    }

    fn live_copies(&self) -> impl Iterator<Item = (usize, &Self)> {
        self.copies().enumerate().filter(|(_, copy)| !copy.is_dropped.load(Relaxed))
    }

    pub fn live_copy_count(&self) -> usize {
        self.live_copies().count()
    }

    /// The copy whose drive would be through with a read first, and its index among the copies.
    pub fn best_copy(&self, bytes: usize) -> (usize, &Self) {
        if self.mirrors.is_empty() {
            return (0, self);
        }
        let timed = self.live_copies().map(|copy| (copy.1.drive.finish_s(bytes), copy));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the last copy is never dropped").1
    }

    /// The time in which a copy other than this would be through with a read, if one is in order.
    pub fn other_copy_s(&self, index: usize, bytes: usize) -> Option<f64> {
        let others = self.live_copies().filter(|(other, _)| *other != index);
        others.filter_map(|(_, copy)| copy.drive.expected_s(bytes)).reduce(f64::min)
    }

    /// Gives up a copy that has failed, unless the others are late, and so may hang. Returns whether
    /// to try the read again, which the last copy does not get.
    pub fn drop_copy(&self, index: usize, error: &Error) -> bool {
        // Two copies that fail at once must not each count on the other.
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock().expect("nothing panics under the lock");
        if self.live_copies().all(|(other, _)| other == index) {
            return false;
        }
        if self.other_copy_s(index, 0).is_none() {
            return true;
        }
        let copy = self.copies().nth(index).expect("a copy's index");
        copy.is_dropped.store(true, Relaxed);
        if copy.drive.mark_failed() {
            let (folder, cause) = (copy.drive.folder.display(), error.cause());
            note!("note: going on without the drive of {folder}: {cause}");
        }
        true
    }

    /// Reads from the best copy, or if that fails from the next. `read` gets the copy's index too.
    pub fn read_any_copy(
        &self,
        bytes: usize,
        mut read: impl FnMut(usize, &Self) -> Result<()>,
    ) -> Result<()> {
        loop {
            let (index, copy) = self.best_copy(bytes);
            copy.drive.begin_read(bytes);
            let outcome = read(index, copy);
            copy.drive.end_read(bytes, outcome.is_ok());
            if !outcome.as_ref().is_err_and(|error| self.drop_copy(index, error)) {
                return outcome;
            }
        }
    }
}
