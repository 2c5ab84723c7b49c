//! Parses the header of one file. Every count is checked before anything is allocated for it.

use std::io::{ErrorKind, Read};

use super::download::DOWNLOAD_AGAIN;
use super::foreign;
use super::tensor::MAX_RANK;
use super::value::{ARRAY_ID, NumberType, Numbers, TEXT_ID};
use super::{Metadata, Strings, TensorInfo, Value};
use crate::error::{Context, Error, Result, ensure, fail};
use crate::formats::Format;

pub(super) const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;

// Published files stay below a quarter of each limit.
const MAX_HEADER_BYTES: u64 = 80 << 20;
const MAX_KEYS: u64 = 1 << 14;
pub const MAX_TENSORS: usize = 1 << 16;
const MAX_ARRAY_VALUES: u64 = 1 << 22;
const MAX_NAME_BYTES: u64 = 256;
const MAX_ALIGNMENT: u64 = 1 << 24;
const MAX_OFFSET: u64 = 1 << 50;

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
}

impl Header {
    /// Reads from the start of a file. The tensors' data need not be there.
    pub fn parse(mut file: impl Read) -> Result<Self> {
        let mut start = Vec::new();
        file.by_ref().take(64).read_to_end(&mut start)?;
        let Some(rest) = start.strip_prefix(MAGIC) else { return Err(foreign::explain(&start)) };
        let mut parser =
            Parser { input: rest.chain(file), position: MAGIC.len() as u64, repair_bytes: 0 };
        parser.version()?;
        let tensor_count = parser.count("tensors", MAX_TENSORS as u64)?;
        let key_count = parser.count("keys", MAX_KEYS)?;

        let mut metadata = Metadata::default();
        for _ in 0..key_count {
            let key = parser.name()?;
            ensure!(metadata.value(&key).is_none(), "the key {key} appears twice");
            metadata.set(&key, parser.value().context(|| format!("key {key}"))?);
        }
        let mut tensors = (0..tensor_count).map(|_| parser.tensor()).collect::<Result<Vec<_>>>()?;

        let alignment = alignment(&metadata)?;
        let data_start = parser.position.next_multiple_of(alignment);
        for TensorInfo { name, offset, .. } in &mut tensors {
            let valid = *offset <= MAX_OFFSET && offset.is_multiple_of(alignment);
            ensure!(valid, "tensor {name} has the impossible offset {offset}");
            *offset += data_start;
        }
        refuse_overlap(&tensors)?;
        Ok(Self { metadata, tensors })
    }
}

pub fn alignment(metadata: &Metadata) -> Result<u64> {
    let alignment = metadata.get_or("general.alignment", DEFAULT_ALIGNMENT)?;
    ensure!(
        alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT,
        "key general.alignment is {alignment}, but must be a power of two up to {MAX_ALIGNMENT}"
    );
    Ok(alignment)
}

/// Tensors that shared their bytes would let a small file demand any amount of memory.
fn refuse_overlap(tensors: &[TensorInfo]) -> Result<()> {
    let mut in_file_order: Vec<_> = tensors.iter().collect();
    in_file_order.sort_by_key(|tensor| tensor.offset);
    match in_file_order.windows(2).find(|pair| pair[0].end() > pair[1].offset) {
        Some(pair) => Err(damaged(format!("tensor {} overlaps {}", pair[0].name, pair[1].name))),
        None => Ok(()),
    }
}

fn damaged(cause: String) -> Error {
    Error::new(cause).cure("the file is damaged; download it again")
}

struct Parser<R> {
    input: R,
    position: u64,
    /// What mending invalid text may have taken, which counts against the limit too.
    repair_bytes: u64,
}

impl<R: Read> Parser<R> {
    /// Replaces the contents of `out`, which grows only as bytes really arrive.
    fn read_into(&mut self, len: u64, out: &mut Vec<u8>) -> Result<()> {
        self.advance(len)?;
        out.clear();
        let got = self.input.by_ref().take(len).read_to_end(out)?;
        if (got as u64) < len { Err(truncated()) } else { Ok(()) }
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.advance(out.len() as u64)?;
        self.input.read_exact(out).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => truncated(),
            _ => error.into(),
        })
    }

    fn advance(&mut self, len: u64) -> Result<()> {
        self.position = self.position.saturating_add(len);
        if self.position > MAX_HEADER_BYTES.saturating_sub(self.repair_bytes) {
            let limit_mib = MAX_HEADER_BYTES >> 20;
            return Err(damaged(format!("the header passes the limit of {limit_mib} MiB")));
        }
        Ok(())
    }

    fn u32(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.fill(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    fn u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64> {
        let count = self.u64()?;
        if count > limit {
            return Err(damaged(format!("the header claims {count} {what}; the limit is {limit}")));
        }
        Ok(count)
    }

    fn version(&mut self) -> Result<()> {
        let (what, cure) = match self.u32()? {
            2 | 3 => return Ok(()),
            1 => ("GGUF version 1".into(), "download a newer conversion of this model"),
            version if matches!(version.swap_bytes(), 1..=3) => {
                ("big-endian GGUF".into(), "download the usual little-endian file")
            }
            version => (format!("GGUF version {version}"), "versions 2 and 3 are"),
        };
        Err(Error::new(format!("{what} is not supported")).cure(cure))
    }

    fn text(&mut self, len: u64) -> Result<String> {
        let mut bytes = Vec::new();
        self.read_into(len, &mut bytes)?;
        String::from_utf8(bytes).or_else(|error| {
            self.repair_bytes += len * char::REPLACEMENT_CHARACTER.len_utf8() as u64;
            self.advance(0).map(|()| String::from_utf8_lossy(error.as_bytes()).into_owned())
        })
    }

    /// Names appear in messages, so they may hold nothing that a terminal would act on.
    fn name(&mut self) -> Result<String> {
        let len = self.count("bytes in a name", MAX_NAME_BYTES)?;
        let name = self.text(len)?;
        if name.is_empty() || name.contains(char::is_control) {
            return Err(damaged(format!("the header holds the impossible name {name:?}")));
        }
        Ok(name)
    }

    fn value(&mut self) -> Result<Value> {
        match self.u32()? {
            TEXT_ID => {
                let len = self.u64()?;
                self.text(len).map(Value::Text)
            }
            ARRAY_ID => self.array(),
            id => {
                let (kind, mut bytes) = (number_type(id)?, [0; 8]);
                self.fill(&mut bytes[..kind.bytes()])?;
                Ok(Value::Number(kind.parse(&bytes)))
            }
        }
    }

    fn array(&mut self) -> Result<Value> {
        let id = self.u32()?;
        let count = self.count("values in an array", MAX_ARRAY_VALUES)?;
        let mut bytes = Vec::new();
        match id {
            ARRAY_ID => fail!("arrays of arrays are not supported"),
            TEXT_ID => {
                let mut strings = Strings::default();
                for _ in 0..count {
                    let len = self.u64()?;
                    self.read_into(len, &mut bytes)?;
                    strings.push(&bytes);
                }
                Ok(Value::Texts(strings))
            }
            id => {
                let kind = number_type(id)?;
                self.read_into(count * kind.bytes() as u64, &mut bytes)?;
                Ok(Value::Numbers(Numbers { kind, bytes }))
            }
        }
    }

    fn tensor(&mut self) -> Result<TensorInfo> {
        let name = self.name()?;
        let rank = self.u32()? as usize;
        if rank > MAX_RANK {
            return Err(damaged(format!("tensor {name} claims {rank} dimensions")));
        }
        let shape = (0..rank).map(|_| Ok(self.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        let id = self.u32()?;
        let format = Format::from_id(id).ok_or_else(|| unknown_format(&name, id))?;
        Ok(TensorInfo { offset: self.u64()?, ..TensorInfo::new(&name, format, &shape)? })
    }
}

fn truncated() -> Error {
    Error::new("the file is truncated inside its header").cure(DOWNLOAD_AGAIN)
}

fn number_type(id: u32) -> Result<NumberType> {
    NumberType::from_id(id).ok_or_else(|| damaged(format!("unknown value type {id}")))
}

fn unknown_format(tensor: &str, id: u32) -> Error {
    let message = match foreign::unsupported_type_name(id) {
        Some(name) => format!("tensor {tensor} has the unsupported type {id} ({name})"),
        None => format!("tensor {tensor} has the unknown type {id}"),
    };
    let names: Vec<_> = Format::ALL.iter().map(|format| format.name()).collect();
    Error::new(message).cure(format!("choose a quantization made of {}", names.join(", ")))
}
