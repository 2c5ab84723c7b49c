//! Reads both file formats. A giant model's values take gigabytes, so they stay in the file.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{COUNTS_SUFFIX, SUMS_SUFFIX};
use crate::error::{Context, Error, Result, ensure};
use crate::formats::Format;
use crate::gguf::{Gguf, MAX_TENSORS, TensorInfo};

const MAX_NAME_BYTES: usize = 256;

pub struct Imatrix {
    path: PathBuf,
    file: File,
    entries: HashMap<String, Entry>,
}

/// A run of f32 in the file. They may be sums instead of means: only ratios within a row matter.
struct Entry {
    offset: u64,
    values: usize,
}

impl Imatrix {
    pub fn open(path: &Path) -> Result<Self> {
        let is_file = path.metadata().context(|| path.display())?.is_file();
        ensure!(is_file, "{} is not a file", path.display());
        let file = File::open(path).context(|| path.display())?;
        let mut magic = [0; 4];
        let entries = match file.read_exact_at(&mut magic, 0) {
            Ok(()) if &magic == b"GGUF" => gguf_entries(&Gguf::open(path)?),
            _ => legacy_entries(&file),
        };
        let entries = entries.ok_or_else(|| {
            Error::new(format!("{} is not an importance matrix, or is damaged", path.display()))
                .cure("download it again, or make one with pulsar imatrix")
        })?;
        Ok(Self { path: path.into(), file, entries })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether there is an entry for the tensor. One of the wrong size is an error.
    pub fn covers(&self, tensor: &TensorInfo) -> Result<bool> {
        let Some(&Entry { values, .. }) = self.entries.get(&tensor.name) else { return Ok(false) };
        let [cols, _, matrices, outer] = tensor.dims;
        let needed = cols * matrices * outer;
        if values != needed && values != cols {
            let (path, name) = (self.path.display(), &tensor.name);
            let error = Error::new(format!("{path} has {values} values for {name}, not {needed}"));
            return Err(error.cure("use an importance matrix made for this model"));
        }
        Ok(true)
    }

    /// The weight of each column of one matrix of a tensor, with a mean of 1. `None` if the entry
    /// is missing or the expert was never seen.
    pub fn importance(&self, tensor: &TensorInfo, matrix: usize) -> Result<Option<Vec<f32>>> {
        let Some(entry) = self.entries.get(&tensor.name) else { return Ok(None) };
        let cols = tensor.dims[0];
        let mut bytes = vec![0; 4 * cols];
        let offset = entry.offset + 4 * (matrix * cols % entry.values) as u64;
        self.file.read_exact_at(&mut bytes, offset).context(|| self.path.display())?;
        let values =
            || bytes.as_chunks().0.iter().map(|&bytes| f64::from(f32::from_le_bytes(bytes)));
        let valid = values().all(|value| value.is_finite() && value >= 0.0);
        ensure!(valid, "{} holds a negative or non-finite importance", self.path.display());
        let mean = values().sum::<f64>() / cols as f64;
        Ok((mean > 0.0).then(|| values().map(|value| (value / mean) as f32).collect()))
    }
}

fn gguf_entries(gguf: &Gguf) -> Option<HashMap<String, Entry>> {
    let mut entries = HashMap::new();
    for sums in gguf.tensors() {
        if let Some(name) = sums.name.strip_suffix(SUMS_SUFFIX) {
            gguf.tensor(&format!("{name}{COUNTS_SUFFIX}"))?;
            (sums.format == Format::F32).then_some(())?;
            entries.insert(name.into(), Entry { offset: sums.offset, values: sums.weights() });
        }
    }
    (gguf.shards().len() == 1 && !entries.is_empty()).then_some(entries)
}

fn legacy_entries(file: &File) -> Option<HashMap<String, Entry>> {
    let count_at = |offset: u64, limit: usize| {
        let mut bytes = [0; 4];
        file.read_exact_at(&mut bytes, offset).ok()?;
        Some(u32::from_le_bytes(bytes) as usize).filter(|count| (1..=limit).contains(count))
    };
    let mut entries = HashMap::new();
    let mut offset = 4;
    for _ in 0..count_at(0, MAX_TENSORS)? {
        let mut name = vec![0; count_at(offset, MAX_NAME_BYTES)?];
        file.read_exact_at(&mut name, offset + 4).ok()?;
        // The name's length, the name, the number of calls and the number of values.
        offset += 4 + name.len() as u64 + 8;
        let values = count_at(offset - 4, i32::MAX as usize)?;
        entries.insert(String::from_utf8(name).ok()?, Entry { offset, values });
        offset += 4 * values as u64;
    }
    (offset <= file.metadata().ok()?.len()).then_some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::{Layout, Metadata};
    use crate::util::{TestFolder, fuzz};

    #[test]
    fn a_fuzzed_file_is_refused_or_gives_finite_weights() {
        let tensor = |name: &str, shape| TensorInfo::new(name, Format::F32, shape).unwrap();
        let values = [1.0_f32, 2.0, 0.0, 4.0].map(f32::to_le_bytes).concat();
        let legacy = [&b"\x01\0\0\0\x01\0\0\0w\x01\0\0\0\x04\0\0\0"[..], &values].concat();
        let parts = [SUMS_SUFFIX, COUNTS_SUFFIX].map(|end| tensor(&format!("w{end}"), &[2, 2]));
        let gguf = Layout::new(&Metadata::default(), parts.into()).unwrap().assemble([&values; 2]);
        let (folder, experts) = (TestFolder::new(), tensor("w", &[2, 5, 2]));
        fuzz("quantize/imatrix", 2000, [legacy, gguf], |bytes| {
            let second_expert = |imatrix: Imatrix| match imatrix.covers(&experts)? {
                true => imatrix.importance(&experts, 1),
                false => Ok(None),
            };
            let found = Imatrix::open(&folder.write("file", bytes)).and_then(second_expert);
            let Ok(Some(weights)) = found else { return false };
            assert!(weights.iter().all(|weight| weight.is_finite()));
            true
        });
    }
}
