//! What an interrupted conversion has durably done. The file is a GGUF header without data: the
//! output's keys and tensors so far, since the shards that gave them may be gone, and a few more.

use std::fs::File;
use std::io::{BufReader, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::draft::Draft;
use crate::error::{Context, Result, ensure};
use crate::gguf::{Header, Layout};
use crate::sys::files::{with_suffix, write_atomically};
use crate::util::hash_bytes;

const VERSION: u32 = 1;
const PREFIX: &str = "pulsar.journal.";

pub struct Journal {
    pub draft: Draft,
    pub data_start: u64,
    /// A hash of everything but the source that decides the output.
    pub settings: u64,
    /// The [`fingerprint`] of each file that has been begun.
    pub fingerprints: Vec<u64>,
    pub files_done: usize,
    /// Within the next file.
    pub tasks_done: usize,
}

impl Journal {
    pub fn path(output: &Path) -> PathBuf {
        with_suffix(output, ".journal")
    }

    pub fn save(&self, output: &Path) -> Result<()> {
        let mut metadata = self.draft.metadata.clone();
        let numbers = [
            ("version", VERSION.into()),
            ("tensor_count", self.draft.tensor_count as u64),
            ("data_start", self.data_start),
            ("settings", self.settings),
            ("files_done", self.files_done as u64),
            ("tasks_done", self.tasks_done as u64),
        ];
        numbers.into_iter().for_each(|(name, number)| metadata.set(&key(name), number));
        metadata.set(&key("fingerprints"), self.fingerprints.clone());
        let layout = Layout::new(&metadata, self.draft.tensors().into())?;
        let path = Self::path(output);
        write_atomically(&path, |file| file.write_all(&layout.header))
            .context(|| format!("cannot write {}", path.display()))
    }

    pub fn load(output: &Path) -> Result<Self> {
        let file = BufReader::new(File::open(Self::path(output))?);
        let Header { metadata, tensors } = Header::parse(file)?;
        let version: u32 = metadata.require(&key("version"))?;
        ensure!(version == VERSION, "it has version {version}, not {VERSION}");
        let mut draft = Draft::new(&metadata, metadata.require(&key("tensor_count"))?)?;
        draft.metadata.retain(|key| !key.starts_with(PREFIX));
        tensors.into_iter().try_for_each(|tensor| draft.push(tensor))?;
        let journal = Self {
            draft,
            data_start: metadata.require::<u32>(&key("data_start"))?.into(),
            settings: metadata.require(&key("settings"))?,
            fingerprints: metadata.require(&key("fingerprints"))?,
            files_done: metadata.require(&key("files_done"))?,
            tasks_done: metadata.require(&key("tasks_done"))?,
        };
        ensure!(journal.files_done <= journal.fingerprints.len(), "it is damaged");
        Ok(journal)
    }
}

fn key(name: &str) -> String {
    format!("{PREFIX}{name}")
}

/// Tells files apart by their length and by samples from all over them, so that one downloaded
/// again is the same and a fine-tune of the same size is not.
pub fn fingerprint(file: &File) -> Result<u64> {
    const SAMPLES: u64 = 64;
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
