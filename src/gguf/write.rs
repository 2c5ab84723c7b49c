//! Lays out a new file. Every tensor's place is known in advance, so data may arrive in any order.

use super::header::{MAGIC, alignment};
use super::value::{ARRAY_ID, TEXT_ID};
use super::{Metadata, TensorInfo, Value};
use crate::error::Result;

const VERSION: u32 = 3;

pub struct Layout {
    /// The bytes before the first tensor, padding included.
    pub header: Vec<u8>,
    /// With their offsets in the file.
    pub tensors: Vec<TensorInfo>,
    pub file_bytes: u64,
}

impl Layout {
    /// Packs the tensors in order and pads the last one too, as llama.cpp requires.
    pub fn new(metadata: &Metadata, mut tensors: Vec<TensorInfo>) -> Result<Self> {
        let alignment = alignment(metadata)?;
        let mut header = MAGIC.to_vec();
        header.extend(VERSION.to_le_bytes());
        put_count(&mut header, tensors.len());
        put_count(&mut header, metadata.iter().len());
        for (key, value) in metadata.iter() {
            put_string(&mut header, key.as_bytes());
            put_value(&mut header, value);
        }
        let mut data_bytes = 0;
        for tensor in &mut tensors {
            (tensor.shard, tensor.offset) = (0, data_bytes);
            put_tensor(&mut header, tensor);
            data_bytes = tensor.end().next_multiple_of(alignment);
        }
        header.resize(header.len().next_multiple_of(alignment as usize), 0);
        let data_start = header.len() as u64;
        tensors.iter_mut().for_each(|tensor| tensor.offset += data_start);
        Ok(Self { header, tensors, file_bytes: data_start + data_bytes })
    }

    /// The whole of a small file, given each tensor's bytes.
    pub fn assemble(self, data: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
        let mut file = self.header;
        file.resize(self.file_bytes as usize, 0);
        for (tensor, bytes) in self.tensors.iter().zip(data) {
            file[tensor.offset as usize..tensor.end() as usize].copy_from_slice(bytes.as_ref());
        }
        file
    }
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, string: &[u8]) {
    put_count(out, string.len());
    out.extend_from_slice(string);
}

fn put_array_start(out: &mut Vec<u8>, element_id: u32, count: usize) {
    out.extend(ARRAY_ID.to_le_bytes());
    out.extend(element_id.to_le_bytes());
    put_count(out, count);
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Number(number) => {
            out.extend((number.kind() as u32).to_le_bytes());
            number.append_to(out);
        }
        Value::Text(text) => {
            out.extend(TEXT_ID.to_le_bytes());
            put_string(out, text.as_bytes());
        }
        Value::Numbers(numbers) => {
            put_array_start(out, numbers.kind as u32, numbers.iter().len());
            out.extend_from_slice(&numbers.bytes);
        }
        Value::Texts(strings) => {
            put_array_start(out, TEXT_ID, strings.len());
            strings.iter().for_each(|string| put_string(out, string));
        }
    }
}

fn put_tensor(out: &mut Vec<u8>, tensor: &TensorInfo) {
    put_string(out, tensor.name.as_bytes());
    out.extend((tensor.rank as u32).to_le_bytes());
    tensor.shape().iter().for_each(|&dim| put_count(out, dim));
    out.extend(tensor.format.id().to_le_bytes());
    out.extend(tensor.offset.to_le_bytes());
}
