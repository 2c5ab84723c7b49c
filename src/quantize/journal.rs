//! What an interrupted conversion has durably done. The file is a GGUF header without data: the
//! output's keys and tensors so far, since the shards that gave them may be gone, and a few more.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::{Path, PathBuf};

use super::draft::Draft;
use crate::error::{Context, Result, ensure, fail};
use crate::gguf::{Header, Layout};
use crate::sys::files::{with_suffix, write_atomically};

const VERSION: u32 = 2;
const PREFIX: &str = "pulsar.journal.";
/// In place of a digest, where a journal of version 1 cannot vouch for a file.
pub const UNKNOWN: u64 = 0;

pub struct Journal {
    pub draft: Draft,
    pub data_start: u64,
    pub inputs: Inputs,
    /// For each file that has been begun, the digest of its header and of the tasks done.
    pub digests: Vec<u64>,
    pub files_done: usize,
    /// Within the next file.
    pub tasks_done: usize,
}

/// Digests of what decides the output, besides the shards and the recipe.
#[derive(Clone, Copy, Default)]
pub struct Inputs {
    pub settings: u64,
    pub imatrix: u64,
}

/// What version 1 kept in place of digests.
pub struct Samples {
    /// One hash of the source's settings, the recipe and the importance matrix.
    pub settings: u64,
    pub fingerprints: Vec<u64>,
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
            ("settings", self.inputs.settings),
            ("imatrix", self.inputs.imatrix),
            ("files_done", self.files_done as u64),
            ("tasks_done", self.tasks_done as u64),
        ];
        numbers.into_iter().for_each(|(name, number)| metadata.set(&key(name), number));
        metadata.set(&key("digests"), self.digests.clone());
        let layout = Layout::new(&metadata, self.draft.tensors().into())?;
        let path = Self::path(output);
        write_atomically(&path, |file| file.write_all(&layout.header))
            .context(|| format!("cannot write {}", path.display()))
    }

    /// A journal of version 1 comes with its samples, and without digests.
    pub fn load(output: &Path) -> Result<(Self, Option<Samples>)> {
        let file = BufReader::new(File::open(Self::path(output))?);
        let Header { metadata, tensors } = Header::parse(file)?;
        let settings = metadata.require(&key("settings"))?;
        let (inputs, digests, samples) = match metadata.require(&key("version"))? {
            1 => {
                let fingerprints: Vec<u64> = metadata.require(&key("fingerprints"))?;
                let digests = vec![UNKNOWN; fingerprints.len()];
                (Inputs::default(), digests, Some(Samples { settings, fingerprints }))
            }
            VERSION => {
                let inputs = Inputs { settings, imatrix: metadata.require(&key("imatrix"))? };
                (inputs, metadata.require(&key("digests"))?, None)
            }
            version => fail!("it has version {version}, and this Pulsar reads up to {VERSION}"),
        };
        let mut draft = Draft::new(&metadata, metadata.require(&key("tensor_count"))?)?;
        draft.metadata.retain(|key| !key.starts_with(PREFIX));
        tensors.into_iter().try_for_each(|tensor| draft.push(tensor))?;
        let journal = Self {
            draft,
            data_start: metadata.require::<u32>(&key("data_start"))?.into(),
            inputs,
            digests,
            files_done: metadata.require(&key("files_done"))?,
            tasks_done: metadata.require(&key("tasks_done"))?,
        };
        ensure!(journal.files_done <= journal.digests.len(), "it is damaged");
        Ok((journal, samples))
    }

    /// Where a tensor of the draft starts in the output.
    pub fn offset(&self, name: &str) -> Option<u64> {
        self.draft.tensor(name).map(|tensor| self.data_start + tensor.offset)
    }

    pub fn file_bytes(&self) -> u64 {
        self.data_start + self.draft.data_bytes()
    }
}

fn key(name: &str) -> String {
    format!("{PREFIX}{name}")
}
