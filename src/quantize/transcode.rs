//! Reads, encodes and writes a few rows at a time, so that memory does not follow the model.

use std::collections::HashMap;
use std::ops::Range;

use super::digest::digest;
use super::imatrix::Imatrix;
use super::journal::Journal;
use super::output::Output;
use super::recipe::Rule;
use super::source::Piece;
use crate::error::{Error, Result};
use crate::formats::{Format, decode, encode};
use crate::gguf::Shard;
use crate::gguf::download::DOWNLOAD_AGAIN;
use crate::util::StableHash;

/// Journals count tasks, so changing this needs a new journal version.
const TASK_WEIGHTS: usize = 1 << 18;
/// A task is at least one row, which this bounds.
pub const MAX_ROW_WEIGHTS: usize = 1 << 22;

/// Rows of a piece, all within one expert's matrix.
pub struct Task<'a> {
    pub piece: &'a Piece,
    rows: Range<usize>,
}

impl<'a> Task<'a> {
    pub fn cut(piece: &'a Piece) -> impl Iterator<Item = Self> + Clone {
        let step =
            (TASK_WEIGHTS / piece.cols).max(1).next_multiple_of(piece.interleave.unwrap_or(1));
        let matrix_rows = matrix_rows(piece).min(piece.rows);
        (0..piece.rows).step_by(matrix_rows).flat_map(move |matrix| {
            let end = matrix + matrix_rows;
            (matrix..end)
                .step_by(step)
                .map(move |row| Self { piece, rows: row..end.min(row + step) })
        })
    }

    pub fn source_bytes(&self) -> usize {
        self.piece.tensor.format.bytes(self.rows.len() * self.piece.cols)
    }

    /// Returns a digest of the rows and of where they were.
    pub fn read(&self, source: &Shard, scratch: &mut Scratch) -> Result<u64> {
        let Piece { tensor, cols, .. } = self.piece;
        scratch.stored.resize(self.source_bytes(), 0);
        let from = tensor.offset + tensor.format.bytes(self.rows.start * cols) as u64;
        source.read_at(from, &mut scratch.stored)?;
        Ok(digest(StableHash::EMPTY.and(&from.to_le_bytes()), &scratch.stored).0)
    }

    fn decode(&self, scratch: &mut Scratch) {
        scratch.values.resize(self.rows.len() * self.piece.cols, 0.0);
        decode(self.piece.tensor.format, &scratch.stored, &mut scratch.values);
    }
}

fn matrix_rows(piece: &Piece) -> usize {
    piece.tensor.dims[0] * piece.tensor.dims[1] / piece.cols
}

/// One thread's buffers.
#[derive(Default)]
pub struct Scratch {
    stored: Vec<u8>,
    values: Vec<f32>,
    encoded: Vec<u8>,
}

pub struct Transcoder<'a> {
    source: &'a Shard,
    output: &'a Output,
    /// Each tensor's format, and where it starts in the output.
    targets: HashMap<&'a str, (Format, u64)>,
}

impl<'a> Transcoder<'a> {
    pub fn new(
        source: &'a Shard,
        output: &'a Output,
        journal: &Journal,
        pieces: &'a [Piece],
    ) -> Self {
        let target = |piece: &'a Piece| {
            let placed = journal.draft.tensor(&piece.tensor.name).expect("every piece is placed");
            (&*piece.tensor.name, (placed.format, journal.data_start + placed.offset))
        };
        Self { source, output, targets: pieces.iter().map(target).collect() }
    }

    /// Returns the digest of what it read.
    pub fn convert(&self, task: &Task, imatrix: Option<&Imatrix>, s: &mut Scratch) -> Result<u64> {
        let Piece { tensor, cols, first_row, interleave, .. } = task.piece;
        let (digest, format) = (task.read(self.source, s)?, self.targets[&*tensor.name].0);
        if let Some(run) = interleave {
            interleave_halves(&s.stored, tensor.format.bytes(*cols), *run, &mut s.encoded);
            std::mem::swap(&mut s.stored, &mut s.encoded);
        }
        if format != Format::I32 {
            task.decode(s);
            self.check_range(task, &s.values, format)?;
        }
        let matrix = (first_row + task.rows.start) / matrix_rows(task.piece);
        let importance = match imatrix.filter(|_| format.is_quantized()) {
            Some(imatrix) => imatrix.importance(tensor, matrix)?,
            None => None,
        };
        self.write(task, importance.as_deref(), s).map(|()| digest)
    }

    /// Judges nothing, since some of the rows may not have been written yet.
    pub fn copy(&self, task: &Task, s: &mut Scratch) -> Result<()> {
        let tensor = &task.piece.tensor;
        task.read(self.source, s)?;
        if self.targets[&*tensor.name].0 != tensor.format {
            task.decode(s);
        }
        self.write(task, None, s)
    }

    fn write(&self, task: &Task, importance: Option<&[f32]>, s: &mut Scratch) -> Result<()> {
        let Piece { tensor, cols, first_row, .. } = task.piece;
        let (format, offset) = self.targets[&*tensor.name];
        let to = offset + format.bytes((first_row + task.rows.start) * cols) as u64;
        if format == tensor.format {
            return self.output.write_at(to, &s.stored);
        }
        s.encoded.resize(format.bytes(s.values.len()), 0);
        encode(format, &s.values, importance, &mut s.encoded);
        self.output.write_at(to, &s.encoded)
    }

    /// One infinite scale would turn every answer of the model into noise.
    fn check_range(&self, task: &Task, values: &[f32], format: Format) -> Result<()> {
        let (tensor, bf16_limit) = (&task.piece.tensor, half::bf16::MAX.to_f32());
        let limit = match format {
            // A bias may be infinite, to rule something out.
            Format::F32 if !tensor.name.ends_with(".weight") => f32::INFINITY,
            _ if format == Format::F32 || format == tensor.format => f32::MAX,
            Format::Bf16 => bf16_limit,
            _ => half::f16::MAX.to_f32(),
        };
        // As integers, magnitudes keep their order and NaN is the greatest.
        let peak = f32::from_bits(values.iter().fold(0, |peak, x| peak.max(x.abs().to_bits())));
        if peak <= limit {
            Ok(())
        } else if peak.is_finite() {
            let wider = if peak <= bf16_limit { Format::Bf16 } else { Format::F32 };
            let rule = Rule::only(&tensor.name, wider);
            let error = Error::new(format!("it holds {peak}, which is too large for {format}"));
            Err(error.cure(format!("run again with --map {rule} before any other rule")))
        } else {
            let path = self.source.path.display();
            let error = Error::new(format!("{path} holds a value that is not finite ({peak})"));
            Err(error.cure(DOWNLOAD_AGAIN).damaged())
        }
    }
}

/// Turns rotary pairs (i, i + run/2) into neighbours (2i, 2i + 1).
fn interleave_halves(rows: &[u8], row_bytes: usize, run: usize, out: &mut Vec<u8>) {
    out.clear();
    for head in rows.chunks_exact(run * row_bytes) {
        let (first, second) = head.split_at(head.len() / 2);
        for (a, b) in first.chunks_exact(row_bytes).zip(second.chunks_exact(row_bytes)) {
            out.extend_from_slice(a);
            out.extend_from_slice(b);
        }
    }
}
