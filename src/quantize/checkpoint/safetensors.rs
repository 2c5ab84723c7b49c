//! The header of a safetensors file: a length, then JSON that places each tensor.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result, ensure};
use crate::formats::Format;
use crate::gguf::TensorInfo;
use crate::gguf::download::{self, DOWNLOAD_AGAIN};
use crate::json::{self, Value};

/// Room for 100,000 tensors.
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_HEADER_VALUES: usize = 800_000;

pub struct Stored {
    /// Slowest dimension first.
    pub shape: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
    bytes: u64,
    dtype: String,
}

impl Stored {
    fn parse(entry: &Value, data_start: u64) -> Option<Self> {
        let [start, end] = [0, 1].map(|index| entry["data_offsets"][index].as_usize());
        Some(Self {
            shape: entry["shape"].as_array()?.iter().map(Value::as_usize).collect::<Option<_>>()?,
            offset: data_start + start? as u64,
            bytes: end?.checked_sub(start?)? as u64,
            dtype: entry["dtype"].as_str()?.into(),
        })
    }

    /// Also checks that the shape and the size agree.
    pub fn format(&self, name: &str) -> Result<Format> {
        let Self { shape, bytes, dtype, .. } = self;
        let Some(format) = Format::from_name(dtype).filter(|_| dtype.contains('F')) else {
            let error = Error::new(format!("{name} has the type {dtype:?}, not F32, F16 or BF16"));
            return Err(error.cure("use the model's unquantized release"));
        };
        let size = shape.iter().try_fold(format.block_bytes(), |size, &dim| size.checked_mul(dim));
        ensure!(size == Some(*bytes as usize), "{name} has {bytes} bytes for the shape {shape:?}");
        Ok(format)
    }

    /// In GGUF's terms, if it has any.
    pub fn describe(&self, name: &str) -> Option<TensorInfo> {
        let shape: Vec<usize> = self.shape.iter().rev().copied().collect();
        let tensor = TensorInfo::new(name, self.format(name).ok()?, &shape).ok()?;
        Some(TensorInfo { offset: self.offset, ..tensor })
    }
}

/// Fails unless the file holds all the data that it lists.
pub fn read_header(path: &Path) -> Result<HashMap<String, Stored>> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    download::refuse_marked(path)?;
    let mut file = File::open(path)?;
    let file_bytes = file.metadata()?.len();
    let truncated = |needed: u64| {
        let error = Error::new(format!("the file is truncated, at {file_bytes} of {needed} bytes"));
        error.cure(DOWNLOAD_AGAIN).damaged()
    };
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| truncated(8))?;
    if &length == b"version " {
        return Err(Error::new("it is a Git LFS pointer").cure("run `git lfs pull`"));
    }
    let header_bytes = u64::from_le_bytes(length);
    if !(2..=MAX_HEADER_BYTES).contains(&header_bytes) {
        return Err(Error::new("not a safetensors file").cure(DOWNLOAD_AGAIN).damaged());
    }
    let data_start = 8 + header_bytes;
    if file_bytes < data_start {
        return Err(truncated(data_start));
    }
    let mut text = String::new();
    file.take(header_bytes).read_to_string(&mut text)?;
    let header = json::parse_at_most(&text, MAX_HEADER_VALUES)?;

    let mut tensors = HashMap::new();
    for (name, entry) in header.members().iter().filter(|(name, _)| name != "__metadata__") {
        let damaged = || {
            Error::new(format!("the entry of {name:?} is damaged")).cure(DOWNLOAD_AGAIN).damaged()
        };
        tensors.insert(name.clone(), Stored::parse(entry, data_start).ok_or_else(damaged)?);
    }
    let mut extents: Vec<_> =
        tensors.values().map(|at| (at.offset, at.offset + at.bytes)).collect();
    extents.sort_unstable();
    ensure!(extents.windows(2).all(|pair| pair[0].1 <= pair[1].0), "its tensors overlap");
    match extents.last() {
        Some(&(_, end)) if end > file_bytes => Err(truncated(end)),
        _ => Ok(tensors),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::{TestFolder, fuzz};

    #[test]
    fn a_fuzzed_header_is_refused_or_places_its_tensors_inside_the_file() {
        let sound = r#"{"__metadata__":{"format":"pt"},
            "a":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]},
            "b":{"dtype":"F32","shape":[1],"data_offsets":[12,16]}}"#;
        let folder = TestFolder::new();
        fuzz("quantize/checkpoint", 2000, [sound], |header| {
            let file = [&(header.len() as u64).to_le_bytes(), header, &[0; 300]].concat();
            let Ok(tensors) = read_header(&folder.write("file", &file)) else { return false };
            assert!(tensors.values().all(|at| at.offset + at.bytes <= file.len() as u64));
            tensors.iter().all(|(name, stored)| stored.format(name).is_ok())
        });
    }
}
