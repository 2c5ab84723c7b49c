//! Decides whether a run can go on from an earlier one, and fits what that wrote to today's recipe.
//!
//! Recipes are compared by the formats that they give the tensors already written, so a rule may
//! still be added for a tensor that turns out to need it.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::journal::{Journal, UNKNOWN};
use super::output::Output;
use super::run::Run;
use super::source::Piece;
use super::sweep::sweep;
use super::transcode::{Task, Transcoder};
use crate::error::{Error, Result, note};
use crate::formats::Format;
use crate::gguf::{Shard, TensorInfo};
use crate::sys::files::with_suffix;

/// Why a run cannot be resumed, and what would let it be.
pub struct Obstacle {
    cause: String,
    remedy: Option<&'static str>,
}

impl Obstacle {
    pub fn recipe(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: Some("repeat the first command") }
    }

    pub fn changed(path: &Path) -> Self {
        let remedy = Some("restore that file, or move it away");
        Self { cause: format!("{} has changed", path.display()), remedy }
    }
}

/// The name under which an output is rebuilt when its tensors have to move.
pub fn rebuilt_path(output: &Path) -> PathBuf {
    with_suffix(output, ".rebuilt")
}

impl Run<'_> {
    /// The journal to go on with, unless this run has to start from nothing.
    pub(super) fn resume(&mut self) -> Result<Option<Journal>> {
        self.settle_rebuild()?;
        let (files, path) = (&self.source.files, Journal::path(self.path));
        if !path.exists() {
            return Ok(None);
        }
        let has_lost = |done: usize| files.iter().take(done).any(|file| !file.exists());
        let (Obstacle { cause, remedy }, has_lost) = match Journal::load(self.path) {
            Err(error) => {
                let cause = format!("{} cannot be read: {error}", path.display());
                (Obstacle { cause, remedy: None }, has_lost(1))
            }
            Ok((mut old, samples)) => {
                let has_lost = has_lost(old.files_done);
                let obstacle = match samples {
                    Some(samples) => self.migrate(&mut old, &samples)?,
                    None => self.changed_input(&old)?,
                };
                match obstacle.map_or_else(|| self.adapt(&old, has_lost), |it| Ok(Err(it)))? {
                    Ok(journal) => {
                        note!("resuming with {} of {} files done", journal.files_done, files.len());
                        return Ok(Some(journal));
                    }
                    Err(obstacle) => (obstacle, has_lost),
                }
            }
        };
        // Starting again would throw away the only copy of the shards that were deleted.
        if has_lost && self.output.len_bytes()? > 0 {
            let error = Error::new(format!("cannot resume {}: {cause}", self.path.display()));
            let remedy = remedy.map_or(String::new(), |remedy| format!("{remedy}; or "));
            let anew = "and start over, with the deleted shards downloaded again";
            return Err(error.cure(format!("{remedy}delete {} {anew}", path.display())));
        }
        note!("starting over: {cause}");
        Ok(None)
    }

    fn changed_input(&self, old: &Journal) -> Result<Option<Obstacle>> {
        if old.inputs.settings != self.inputs.settings {
            let cause = "the unfinished run had another source, or other files beside its shards";
            return Ok(Some(Obstacle { cause: cause.into(), remedy: Some("restore those") }));
        } else if old.inputs.imatrix != self.inputs.imatrix {
            return Ok(Some(Obstacle::recipe("the unfinished run had another importance matrix")));
        }
        let done = self.source.files.iter().zip(&old.digests).take(old.files_done);
        for (index, (path, &expected)) in done.enumerate() {
            if expected != UNKNOWN && path.exists() {
                let found =
                    self.source.part(index).and_then(|part| self.digest(index, &part, usize::MAX));
                if found.ok() != Some(expected) {
                    return Ok(Some(Obstacle::changed(path)));
                }
            }
        }
        Ok(None)
    }

    /// Lays the output out by today's recipe, and keeps what has been written.
    fn adapt(&mut self, old: &Journal, has_lost: bool) -> Result<Result<Journal, Obstacle>> {
        let (settings, source, first) = (self.settings, self.source, old.files_done);
        let (mut draft, data_start) = match source.is_gguf()
            && first > 0
            && !source.files[0].exists()
        {
            true => (settings.draft(&old.draft.metadata, old.draft.tensor_count)?, old.data_start),
            false => self.outline(first)?,
        };
        let (written, pending) = source.progress(first, &old.draft);
        if source.is_gguf() {
            // The type that these had in the source is gone, and matters only for integers.
            let earlier =
                old.draft.tensors().iter().filter(|tensor| written.contains(&*tensor.name));
            let earlier = earlier.map(|tensor| {
                let format = if tensor.format == Format::I32 { Format::I32 } else { Format::F32 };
                TensorInfo { format, ..tensor.clone() }
            });
            settings.place(&earlier.collect::<Vec<_>>(), &mut draft)?;
        }
        self.survey(first, &mut draft)?;
        let digests = old.digests.clone();
        let mut new = Journal { draft, data_start, digests, ..*old };

        let kept = match kept_tensors(old, &new, &written, &pending, has_lost) {
            Ok(kept) => kept,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        let kept_bytes = kept.iter().map(|piece| piece.tensor.end()).max().unwrap_or(0);
        let len_bytes = self.output.len_bytes()?;
        if len_bytes < kept_bytes {
            let cause = "the partial output has been cut short".into();
            return Ok(Err(Obstacle { cause, remedy: None }));
        }
        let stays = |stored: &TensorInfo, start: u64| {
            new.draft.tensor(&stored.name).is_none_or(|tensor| {
                tensor.format == stored.format
                    && data_start + tensor.offset == start + stored.offset
            })
        };
        let kept_stay = kept.iter().all(|piece| stays(&piece.tensor, 0));
        let all_stay = old.draft.tensors().iter().all(|tensor| stays(tensor, old.data_start));
        if !(all_stay && kept_stay) || len_bytes < old.file_bytes() {
            new.tasks_done = 0;
            new.digests.truncate(first);
        }
        if kept_stay {
            new.save(self.path)?;
            if new.tasks_done == 0 {
                // Padding must be zeros, also where a tensor used to be.
                self.output.resize(kept_bytes)?;
                self.output.resize(new.file_bytes())?;
            }
        } else {
            self.rebuild(&new, &kept)?;
        }
        Ok(Ok(new))
    }

    /// Copies the tensors to their new places in another file, which then replaces the output.
    fn rebuild(&mut self, journal: &Journal, pieces: &[Piece]) -> Result<()> {
        let path = rebuilt_path(self.path);
        let source = Shard::holding(&Output::partial_path(self.path), Vec::new())?;
        let output = Output::open(&path)?;
        let copier = Transcoder::new(&source, &output, journal, pieces);
        let copy = || -> Result<()> {
            output.resize(journal.file_bytes())?;
            let tasks = pieces.iter().flat_map(Task::cut);
            let work = |task: &Task, scratch: &mut _| copier.copy(task, scratch).map(|()| 0);
            sweep("moving tensors".into(), self.settings.threads, tasks, work, |_, _| Ok(()))?;
            output.sync()?;
            journal.save(&path)
        };
        let replaced = copy().and_then(|()| self.output.replace_with(output));
        self.settle_rebuild().and(replaced)
    }

    /// A rebuild takes effect when its output is renamed. This completes it after that moment, and
    /// undoes it before.
    fn settle_rebuild(&self) -> Result<()> {
        let path = rebuilt_path(self.path);
        let (partial, journal) = (Output::partial_path(&path), Journal::path(&path));
        match (partial.exists(), journal.exists()) {
            (false, false) => {}
            (false, true) => fs::rename(journal, Journal::path(self.path))?,
            (true, has_journal) => {
                if has_journal {
                    fs::remove_file(journal)?;
                }
                fs::remove_file(partial)?;
            }
        }
        Ok(())
    }
}

/// The tensors that have been written, as they lie in the partial output.
fn kept_tensors(
    old: &Journal,
    new: &Journal,
    written: &HashSet<&str>,
    pending: &HashSet<&str>,
    has_lost: bool,
) -> Result<Vec<Piece>, Obstacle> {
    let mut kept = Vec::new();
    for tensor in new.draft.tensors().iter().filter(|tensor| written.contains(&*tensor.name)) {
        let (name, format) = (&tensor.name, tensor.format);
        // Journal 1 took a stored head for a copy of the embedding, if config.json ties them.
        let tied =
            old.draft.tensor("token_embd.weight").filter(|_| has_lost && name == "output.weight");
        let Some(stored) = old.draft.tensor(name).or(tied).filter(|it| it.dims == tensor.dims)
        else {
            return Err(Obstacle::recipe(format!("the unfinished run had no such {name}")));
        };
        if stored.format != format && stored.name == *name {
            let is_wide = matches!(format, Format::Bf16 | Format::F32);
            let before = stored.format;
            if !(has_lost && is_wide && pending.contains(&**name)) {
                return Err(Obstacle::recipe(format!(
                    "{name} is written as {before}, not {format}"
                )));
            }
            note!(
                "warning: the part of {name} from deleted shards keeps the precision of {before}"
            );
        }
        let offset = old.data_start + stored.offset;
        kept.push(Piece::whole(TensorInfo { name: name.clone(), offset, ..stored.clone() }));
    }
    Ok(kept)
}
