//! Brings a journal of version 1, which only sampled its sources, up to date.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::journal::{Journal, Samples};
use super::recipe::LABEL_KEYS;
use super::resume::Obstacle;
use super::run::Run;
use crate::error::Result;
use crate::formats::Format;
use crate::gguf::{Layout, TensorInfo};
use crate::util::hash_bytes;

impl Run<'_> {
    /// A file that was touched after the journal keeps an unknown digest, and is converted again.
    pub(super) fn migrate(
        &self,
        journal: &mut Journal,
        samples: &Samples,
    ) -> Result<Option<Obstacle>> {
        if !self.had_same_settings(journal, samples.settings)? {
            return Ok(Some(Obstacle::recipe("the unfinished run had another source or recipe")));
        }
        let saved = fs::metadata(Journal::path(self.path))?;
        for (index, &sampled) in
            samples.fingerprints.iter().enumerate().take(self.source.files.len())
        {
            let Ok(part) = self.source.part(index) else { continue };
            let (found, is_done) = (fs::metadata(&part.shard.path)?, index < journal.files_done);
            if fingerprint(&part.shard.path)? != sampled {
                if is_done {
                    return Ok(Some(Obstacle::changed(&self.source.files[index])));
                }
            } else if (found.ctime(), found.ctime_nsec()) <= (saved.mtime(), saved.mtime_nsec()) {
                let tasks = if is_done { usize::MAX } else { journal.tasks_done };
                journal.digests[index] = self.digest(index, &part, tasks)?;
            }
        }
        journal.inputs = self.inputs;
        Ok(None)
    }

    /// One rule may be new, since an error advises that.
    fn had_same_settings(&self, journal: &Journal, expected: u64) -> Result<bool> {
        let mut source = 0;
        if !self.source.is_gguf() {
            let mut metadata = journal.draft.metadata.clone();
            metadata.retain(|key| !LABEL_KEYS.contains(&key));
            let wide =
                |tensor: &TensorInfo| TensorInfo::new(&tensor.name, Format::F32, tensor.shape());
            let tensors = journal.draft.tensors().iter().map(wide).collect::<Result<_>>()?;
            source = hash_bytes(&Layout::new(&metadata, tensors)?.header);
        }
        let imatrix = match &self.settings.imatrix {
            Some(imatrix) => format!(" {:x}", fingerprint(imatrix.path())?),
            None => String::new(),
        };
        let (recipe, files) = (&self.settings.recipe, self.source.files.len());
        Ok((0..=recipe.rules.len()).any(|new| {
            let rules = recipe.rules.iter().enumerate().filter(|&(index, _)| index != new);
            let rules: String = rules.map(|(_, rule)| format!(" {rule}")).collect();
            let text = format!("{files} {} {source:x}{rules}{imatrix}", recipe.default);
            hash_bytes(text.as_bytes()) == expected
        }))
    }
}

/// The file's length, and samples from all over it.
fn fingerprint(path: &Path) -> Result<u64> {
    const SAMPLES: u64 = 64;
    let file = File::open(path)?;
    let len = file.metadata()?.len();
    let mut sample = vec![0; len.min(4096) as usize];
    let mut samples = len.to_le_bytes().to_vec();
    for index in 0..=SAMPLES {
        let offset = (len - sample.len() as u64) * index / SAMPLES;
        file.read_exact_at(&mut sample, offset)?;
        samples.extend_from_slice(&sample);
    }
    Ok(hash_bytes(&samples))
}
