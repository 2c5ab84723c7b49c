//! Goes through the source a file at a time, noting its progress in a journal.

use std::fs::{self, File};
use std::path::Path;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::journal::{Journal, fingerprint};
use super::output::Output;
use super::source::{Part, Source};
use super::transcode::{Scratch, Task, Transcoder};
use super::{Conversion, Fetcher};
use crate::error::{Context, Error, Result, note};
use crate::sys::workers::Workers;
use crate::util::{Progress, hash_bytes};

/// About the most work that a kill can lose.
const COMMIT_INTERVAL: Duration = Duration::from_secs(20);
/// Tasks for each thread between two looks at the clock.
const BATCH_TASKS: usize = 128;
/// Keeps the threads' buffers under 1 GiB.
const MAX_THREADS: usize = 256;

pub struct Run<'a> {
    settings: &'a Conversion,
    source: &'a Source,
    output: Output,
    path: &'a Path,
}

impl<'a> Run<'a> {
    pub fn convert(settings: &'a Conversion, source: &'a Source, path: &'a Path) -> Result<u64> {
        let run = Self { settings, source, output: Output::open(path)?, path };
        let result = run.convert_files();
        if result.is_err() && !Journal::path(path).exists() {
            run.output.discard();
        }
        result
    }

    fn convert_files(&self) -> Result<u64> {
        let Self { settings, source, output, path } = self;
        let mut journal = match self.resume()? {
            Some(journal) => journal,
            None => self.start()?,
        };
        let first = journal.files_done;
        settings.survey(source, first, &mut journal.draft, |index| self.needs_fetch(index))?;
        let all_known = journal.draft.tensors().len() == journal.draft.tensor_count;
        if all_known {
            settings.warn_of_idle_settings(journal.draft.tensors());
        }
        for index in 0..source.files.len() {
            if index >= first {
                self.convert_file(index, &mut journal)?;
            }
            if settings.delete_shards && source.files[index].exists() {
                let shard = &source.files[index];
                fs::remove_file(shard).context(|| format!("cannot delete {}", shard.display()))?;
            }
        }
        if !all_known {
            settings.warn_of_idle_settings(journal.draft.tensors());
        }
        let Journal { draft, data_start, .. } = journal;
        for (name, values) in source.computed() {
            let offset = draft.tensor(name).map(|tensor| data_start + tensor.offset);
            let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            output.write_at(offset.ok_or_else(|| Error::new("the journal is damaged"))?, &bytes)?;
        }

        output.write_at(0, &draft.header(data_start)?)?;
        output.finish()?;
        fs::remove_file(Journal::path(path))?;
        Ok(data_start + draft.data_bytes())
    }

    fn settings_hash(&self) -> Result<u64> {
        let Conversion { recipe, imatrix, .. } = self.settings;
        let mut text =
            format!("{} {} {:x}", self.source.files.len(), recipe.default, self.source.hash()?);
        for rule in &recipe.rules {
            text += &format!(" {}={}", rule.pattern, rule.format);
        }
        if let Some(imatrix) = imatrix {
            text += &format!(" {:x}", fingerprint(&File::open(imatrix.path())?)?);
        }
        Ok(hash_bytes(text.as_bytes()))
    }

    fn start(&self) -> Result<Journal> {
        let _ = fs::remove_file(Journal::path(self.path));
        self.output.resize(0)?;
        if self.source.is_gguf() {
            self.fetch(0)?;
        }
        let (draft, data_start) = self.settings.outline(self.source)?;
        let (settings, fingerprints) = (self.settings_hash()?, Vec::new());
        Ok(Journal { draft, data_start, settings, fingerprints, files_done: 0, tasks_done: 0 })
    }

    /// The earlier run's journal, if this one can go on from it.
    fn resume(&self) -> Result<Option<Journal>> {
        let (files, path) = (&self.source.files, Journal::path(self.path));
        if !path.exists() || self.output.len_bytes()? == 0 {
            return Ok(None);
        }
        let obstacle = match Journal::load(self.path) {
            Err(error) => format!("{} cannot be read: {error}", path.display()),
            Ok(journal) => match self.obstacle(&journal)? {
                Some(obstacle) => obstacle,
                None => {
                    note!("resuming with {} of {} files done", journal.files_done, files.len());
                    return Ok(Some(journal));
                }
            },
        };
        // Starting again would throw away the only copy of the shards that were deleted.
        if !files[0].exists() {
            let error = Error::new(format!("cannot resume {}: {obstacle}", self.path.display()));
            let cure =
                format!("repeat the first command, or delete {} to start over", path.display());
            return Err(error.cure(cure));
        }
        note!("starting over: {obstacle}");
        Ok(None)
    }

    fn obstacle(&self, journal: &Journal) -> Result<Option<String>> {
        if journal.settings != self.settings_hash()? {
            return Ok(Some("the unfinished run had another source or recipe".into()));
        }
        if self.output.len_bytes()? < journal.data_start + journal.draft.data_bytes() {
            return Ok(Some("the partial output has been cut short".into()));
        }
        let begun = self.source.files.iter().zip(&journal.fingerprints).enumerate();
        for (index, (path, &expected)) in begun {
            if let Ok(part) = self.source.part(index)
                && fingerprint(&part.file)? != expected
            {
                return Ok(Some(format!("{} has changed", path.display())));
            }
        }
        Ok(None)
    }

    fn needs_fetch(&self, index: usize) -> bool {
        self.settings.fetcher.is_some()
            && (Fetcher::was_interrupted(&self.source.files[index], self.path)
                || self.source.part(index).is_err())
    }

    fn fetch(&self, index: usize) -> Result<()> {
        match self.settings.fetcher.as_ref().filter(|_| self.needs_fetch(index)) {
            Some(fetcher) => fetcher.fetch(&self.source.files[index], self.path),
            None => Ok(()),
        }
    }

    fn convert_file(&self, index: usize, journal: &mut Journal) -> Result<()> {
        self.fetch(index)?;
        let part = self.source.part(index)?;
        self.settings.place(part.pieces.iter().map(|piece| &piece.tensor), &mut journal.draft)?;
        if index + 1 == self.source.files.len() {
            // The last shard is not deleted unless the file can be finished.
            journal.draft.header(journal.data_start)?;
        }
        let file_bytes = journal.data_start + journal.draft.data_bytes();
        // With deletion, the room may only come free on the way.
        if !self.settings.delete_shards {
            self.output.claim(file_bytes)?;
        }
        self.output.resize(file_bytes)?;
        let fingerprint = fingerprint(&part.file)?;
        if journal.fingerprints.get(index) != Some(&fingerprint) {
            journal.fingerprints.truncate(index);
            journal.fingerprints.push(fingerprint);
            journal.tasks_done = 0;
        }
        self.transcode(&part, journal)?;
        (journal.files_done, journal.tasks_done) = (index + 1, 0);
        self.commit(journal)
    }

    fn transcode(&self, part: &Part, journal: &mut Journal) -> Result<()> {
        let imatrix = self.settings.imatrix.as_ref();
        let transcoder = Transcoder { source: &part.file, imatrix, output: &self.output };
        let mut workers = Workers::new(self.settings.threads.min(MAX_THREADS), Duration::ZERO)?;
        let mut scratch: Vec<_> = (0..workers.count()).map(|_| Scratch::default()).collect();

        let mut tasks = part.pieces.iter().flat_map(Task::cut);
        let bytes = |task: Task| task.source_bytes() as u64;
        tasks.by_ref().take(journal.tasks_done).for_each(drop);
        let label = format!("file {} of {}", journal.files_done + 1, self.source.files.len());
        let progress = Mutex::new((Progress::bytes(label, tasks.clone().map(bytes).sum()), 0));
        let mut committed = Instant::now();
        loop {
            let batch: Vec<Task> = tasks.by_ref().take(BATCH_TASKS * workers.count()).collect();
            if batch.is_empty() {
                return Ok(());
            }
            let failure = OnceLock::new();
            workers.run_with(&mut scratch, batch.len(), |index, scratch| {
                let (task, name) = (&batch[index], &batch[index].piece.tensor.name);
                let target = journal.draft.tensor(name).expect("every piece has been placed");
                let offset = journal.data_start + target.offset;
                let done = transcoder.run(task, target.format, offset, scratch);
                if let Err(error) = done.context(|| format!("tensor {name}")) {
                    let _ = failure.set(error);
                }
                if let Ok((line, bytes)) = progress.lock().as_deref_mut() {
                    *bytes += task.source_bytes() as u64;
                    line.update(*bytes);
                }
            });
            failure.into_inner().map_or(Ok(()), Err)?;
            journal.tasks_done += batch.len();
            if committed.elapsed() >= COMMIT_INTERVAL {
                self.commit(journal)?;
                committed = Instant::now();
            }
        }
    }

    /// The data goes to disk first, so that the journal never claims more than is there.
    fn commit(&self, journal: &Journal) -> Result<()> {
        self.output.sync()?;
        journal.save(self.path)
    }
}
