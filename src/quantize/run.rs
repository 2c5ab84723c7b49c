//! Goes through the source a file at a time, noting its progress in a journal.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use super::digest::digest_file;
use super::draft::Draft;
use super::journal::{Inputs, Journal, UNKNOWN};
use super::output::Output;
use super::source::{Part, Source};
use super::sweep::sweep;
use super::transcode::{Task, Transcoder};
use super::{Conversion, Fetcher};
use crate::error::{Context, Error, Kind, Result, note};
use crate::sys::files::write_atomically;
use crate::util::StableHash;

/// About the most work that a kill can lose.
const COMMIT_INTERVAL: Duration = Duration::from_secs(20);

pub struct Run<'a> {
    pub(super) settings: &'a Conversion,
    pub(super) source: &'a Source,
    pub(super) inputs: Inputs,
    pub(super) output: Output,
    pub(super) path: &'a Path,
}

impl<'a> Run<'a> {
    pub fn convert(settings: &'a Conversion, source: &'a Source, path: &'a Path) -> Result<u64> {
        let mut inputs = Inputs { settings: source.settings_digest()?, imatrix: 0 };
        if let Some(imatrix) = &settings.imatrix {
            inputs.imatrix = digest_file(StableHash::EMPTY, imatrix.path(), u64::MAX)?.0;
        }
        let mut run = Self { settings, source, inputs, output: Output::open(path)?, path };
        let result = run.convert_files();
        if result.is_err() && !Journal::path(path).exists() {
            run.output.discard();
        }
        result
    }

    fn convert_files(&mut self) -> Result<u64> {
        let mut journal = match self.resume()? {
            Some(journal) => self.settings.check_use(&journal.draft).map(|()| journal)?,
            None => self.start()?,
        };
        if journal.files_done == 0 {
            self.convert_encoder()?;
        }
        let Self { settings, source, output, path, .. } = &*self;
        let count = source.files.len();
        let (mut deleted, mut is_holding) = (0, false);
        for index in 0..count {
            let is_doubtful = || journal.digests[index] == UNKNOWN && source.files[index].exists();
            if index >= journal.files_done || is_doubtful() {
                self.obtain_and_convert(index, &mut journal)?;
            }
            // The last file stays until the output has its name.
            if settings.delete_shards && source.has_index() && index + 1 < count {
                match settings.doubtful_rule(&journal.draft) {
                    None => self.delete(std::mem::replace(&mut deleted, index + 1)..index + 1)?,
                    Some(rule) if !std::mem::replace(&mut is_holding, true) => {
                        note!("no shard is deleted until --map {rule} matches a tensor");
                    }
                    Some(_) => {}
                }
            }
        }
        output.resize(journal.file_bytes())?;
        for (name, values) in source.computed() {
            let offset = journal.offset(name).expect("the outline holds it");
            let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            output.write_at(offset, &bytes)?;
        }

        output.write_at(0, &journal.draft.header(journal.data_start)?)?;
        output.finish()?;
        fs::remove_file(Journal::path(path))?;
        if settings.delete_shards {
            self.delete(deleted..count)?;
        }
        Ok(journal.file_bytes())
    }

    /// Writes a vision encoder beside the model, before any file that holds it could be deleted.
    fn convert_encoder(&self) -> Result<()> {
        let Some(vision) = self.source.vision() else { return Ok(()) };
        BTreeSet::from_iter(vision.files()).into_iter().try_for_each(|file| self.fetch(file))?;
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        // Only a file that ends so is taken for an encoder.
        let ending = if name.ends_with(".gguf") { "" } else { ".gguf" };
        let (path, bytes) = (
            self.path.with_file_name(format!("mmproj-{name}{ending}")),
            vision.convert(&self.source.files)?,
        );
        write_atomically(&path, |out| out.write_all(&bytes))
            .context(|| format!("cannot write {}", path.display()))?;
        note!("wrote its vision encoder to {}", path.display());
        Ok(())
    }

    fn start(&self) -> Result<Journal> {
        let (mut draft, data_start) = self.outline(0)?;
        self.survey(0, &mut draft)?;
        self.settings.check_use(&draft)?;
        // Only now, so that a mistyped command does not cost an earlier run's work.
        let _ = fs::remove_file(Journal::path(self.path));
        self.output.resize(0)?;
        let (inputs, digests) = (self.inputs, Vec::new());
        Ok(Journal { draft, data_start, inputs, digests, files_done: 0, tasks_done: 0 })
    }

    pub(super) fn outline(&self, files_done: usize) -> Result<(Draft, u64)> {
        if self.source.is_gguf() && files_done == 0 {
            self.fetch(0)?;
        }
        self.settings.outline(self.source)
    }

    pub(super) fn survey(&self, first: usize, draft: &mut Draft) -> Result<()> {
        self.settings.survey(self.source, first, draft, |index| self.needs_fetch(index))
    }

    fn delete(&self, files: Range<usize>) -> Result<()> {
        self.source.files[files].iter().filter(|shard| shard.exists()).try_for_each(|shard| {
            fs::remove_file(shard).context(|| format!("cannot delete {}", shard.display()))
        })
    }

    fn needs_fetch(&self, index: usize) -> bool {
        self.settings.fetcher.is_some()
            && (Fetcher::was_interrupted(&self.source.files[index], self.path)
                || self.source.part(index).is_err())
    }

    /// A downloader may continue a file that is there, which mends only one that is cut short.
    fn fetch(&self, index: usize) -> Result<()> {
        let Some(fetcher) = self.settings.fetcher.as_ref().filter(|_| self.needs_fetch(index))
        else {
            return Ok(());
        };
        let shard = &self.source.files[index];
        let was_there = shard.exists();
        fetcher.fetch(shard, self.path)?;
        match self.source.part(index) {
            Err(error) if was_there || error.kind == Kind::Damaged => {
                fetcher.replace(shard, self.path, &error)
            }
            found => found.map(drop),
        }
    }

    fn obtain_and_convert(&self, index: usize, journal: &mut Journal) -> Result<()> {
        self.fetch(index)?;
        match (self.convert_file(index, journal), &self.settings.fetcher) {
            (Err(error @ Error { kind: Kind::Damaged, .. }), Some(fetcher)) => {
                fetcher.replace(&self.source.files[index], self.path, &error)?;
                self.convert_file(index, journal)
            }
            (done, _) => done,
        }
    }

    /// Gives the file's tensors their places in the output.
    fn make_room(&self, index: usize, part: &Part, journal: &mut Journal) -> Result<()> {
        let was_complete = journal.draft.is_complete();
        self.settings.place(part.pieces.iter().map(|piece| &piece.tensor), &mut journal.draft)?;
        if index + 1 == self.source.files.len() {
            journal.draft.header(journal.data_start)?;
        }
        if !was_complete {
            self.settings.check_use(&journal.draft)?;
        }
        // With deletion, the room may only come free on the way.
        if !self.settings.delete_shards {
            self.output.claim(journal.file_bytes())?;
        }
        self.output.resize(journal.file_bytes())
    }

    fn convert_file(&self, index: usize, journal: &mut Journal) -> Result<()> {
        let (shard, part) = (&self.source.files[index], &self.source.part(index)?);
        self.make_room(index, part, journal)?;
        let is_next = index == journal.files_done;
        let mut skipped = if is_next { journal.tasks_done } else { 0 };
        let mut digest = self.digest(index, part, skipped)?;
        if skipped > 0 && journal.digests.get(index) != Some(&digest) {
            note!("converting {} from its start, since it may have changed", shard.display());
            (skipped, digest) = (0, self.digest(index, part, 0)?);
        }
        if is_next {
            // The output is about to be overwritten, so the journal must stop claiming it.
            if std::mem::replace(&mut journal.tasks_done, skipped) > skipped {
                journal.save(self.path)?;
            }
            journal.digests.truncate(index);
            journal.digests.push(digest);
        }

        let transcoder = Transcoder::new(&part.shard, &self.output, journal, &part.pieces);
        let imatrix = self.settings.imatrix.as_ref();
        let work = |task: &Task, scratch: &mut _| transcoder.convert(task, imatrix, scratch);
        let mut committed = Instant::now();
        let report = |tasks, sum| {
            if is_next {
                journal.tasks_done += tasks;
                journal.digests[index] = journal.digests[index].wrapping_add(sum);
                if committed.elapsed() >= COMMIT_INTERVAL {
                    self.commit(journal)?;
                    committed = Instant::now();
                }
            }
            Ok(())
        };
        let label = format!("file {} of {}", index + 1, self.source.files.len());
        let sum = sweep(
            label,
            self.settings.threads,
            part.pieces.iter().flat_map(Task::cut).skip(skipped),
            work,
            report,
        )?;
        journal.digests[index] = digest.wrapping_add(sum);
        if is_next {
            (journal.files_done, journal.tasks_done) = (index + 1, 0);
        }
        self.commit(journal)
    }

    /// Of a file's header and its first `tasks` tasks, as converting them sums it up.
    pub(super) fn digest(&self, index: usize, part: &Part, tasks: usize) -> Result<u64> {
        let header_bytes = part.pieces.iter().map(|piece| piece.tensor.offset).min();
        let header =
            digest_file(StableHash::EMPTY, &part.shard.path, header_bytes.unwrap_or(u64::MAX))?;
        let label = format!("checking file {} of {}", index + 1, self.source.files.len());
        let work = |task: &Task, scratch: &mut _| task.read(&part.shard, scratch);
        let sum = sweep(
            label,
            self.settings.threads,
            part.pieces.iter().flat_map(Task::cut).take(tasks),
            work,
            |_, _| Ok(()),
        )?;
        Ok(header.0.wrapping_add(sum))
    }

    /// The data goes to disk first, so that the journal never claims more than is there.
    fn commit(&self, journal: &Journal) -> Result<()> {
        self.output.sync()?;
        journal.save(self.path)
    }
}
