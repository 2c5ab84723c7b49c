//! The output's header, which grows as the source's files are read.

use std::collections::HashMap;

use crate::error::{Result, ensure};
use crate::gguf::{self, Layout, Metadata, TensorInfo};

/// Fills what the tensor list leaves of the room kept for it.
const PADDING_KEY: &str = "general.padding";
/// llama.cpp reads no longer name.
const MAX_NAME_BYTES: usize = 63;
/// llama.cpp aborts on a mapped tensor with less. It is also the default.
const LEAST_ALIGNMENT: u64 = 32;
/// A name with its length, the rank, four dimensions, the type and the offset.
const MAX_ENTRY_BYTES: usize = 8 + MAX_NAME_BYTES + 4 + 32 + 4 + 8;

pub struct Draft {
    pub metadata: Metadata,
    /// How many there will be in the end.
    pub tensor_count: usize,
    /// With offsets from the start of the data.
    tensors: Vec<TensorInfo>,
    index: HashMap<String, usize>,
    alignment: u64,
}

impl Draft {
    /// Keeps all of `source` but the keys about how it was stored.
    pub fn new(source: &Metadata, tensor_count: usize) -> Result<Self> {
        ensure!(tensor_count > 0, "the source has no tensors");
        ensure!(tensor_count <= gguf::MAX_TENSORS, "the source claims {tensor_count} tensors");
        let mut metadata = source.clone();
        metadata.retain(|key| !key.starts_with("split.") && key != PADDING_KEY);
        if gguf::alignment(&metadata)? < LEAST_ALIGNMENT {
            metadata.retain(|key| key != "general.alignment");
        }
        let alignment = gguf::alignment(&metadata)?;
        Ok(Self { metadata, tensor_count, tensors: Vec::new(), index: HashMap::new(), alignment })
    }

    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    pub fn is_complete(&self) -> bool {
        self.tensors.len() == self.tensor_count
    }

    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.index.get(name).map(|&at| &self.tensors[at])
    }

    /// Gives a tensor the next free place.
    pub fn push(&mut self, tensor: TensorInfo) -> Result<()> {
        let (name, count) = (&tensor.name, self.tensor_count);
        ensure!(name.len() <= MAX_NAME_BYTES, "the name {name} is over {MAX_NAME_BYTES} bytes");
        ensure!(self.tensors.len() < count, "the shards hold more than their {count} tensors");
        self.index.insert(name.clone(), self.tensors.len());
        self.tensors.push(TensorInfo { offset: self.data_bytes(), ..tensor });
        Ok(())
    }

    pub fn data_bytes(&self) -> u64 {
        self.tensors.last().map_or(0, |last| last.end().next_multiple_of(self.alignment))
    }

    /// Where the data starts: just after the header if all tensors are known, and otherwise after
    /// the longest header that they could need.
    pub fn data_start(&self) -> Result<u64> {
        let unknown = self.tensor_count - self.tensors.len();
        let known_bytes = self.layout((unknown > 0).then_some(0))?.header.len();
        Ok(((known_bytes + unknown * MAX_ENTRY_BYTES) as u64).next_multiple_of(self.alignment))
    }

    /// The finished header, of exactly `data_start` bytes.
    pub fn header(&self, data_start: u64) -> Result<Vec<u8>> {
        let (found, count) = (self.tensors.len(), self.tensor_count);
        ensure!(found == count, "the shards hold {found} different tensors, not {count}");
        let mut header = self.layout(None)?.header;
        if header.len() as u64 != data_start {
            let padding = (data_start as usize).saturating_sub(self.layout(Some(0))?.header.len());
            header = self.layout(Some(padding))?.header;
        }
        ensure!(header.len() as u64 == data_start, "the header does not fit before the data");
        Ok(header)
    }

    fn layout(&self, padding_bytes: Option<usize>) -> Result<Layout> {
        let mut metadata = self.metadata.clone();
        if let Some(bytes) = padding_bytes {
            metadata.set(PADDING_KEY, " ".repeat(bytes).as_str());
        }
        Layout::new(&metadata, self.tensors.clone())
    }
}
