//! Reads, encodes and writes a few rows at a time, so that memory does not follow the model.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::imatrix::Imatrix;
use super::output::Output;
use super::source::Piece;
use crate::error::{Context, Error, Result};
use crate::formats::{Format, decode, encode};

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
    pub source: &'a File,
    pub imatrix: Option<&'a Imatrix>,
    pub output: &'a Output,
}

impl Transcoder<'_> {
    /// `offset` is where the piece's tensor starts in the output.
    pub fn run(&self, task: &Task, format: Format, offset: u64, s: &mut Scratch) -> Result<()> {
        let Piece { tensor, cols, first_row, interleave, .. } = task.piece;
        s.stored.resize(task.source_bytes(), 0);
        let from = tensor.offset + tensor.format.bytes(task.rows.start * cols) as u64;
        self.source.read_exact_at(&mut s.stored, from).context(|| "cannot read it")?;
        if let Some(run) = interleave {
            interleave_halves(&s.stored, tensor.format.bytes(*cols), *run, &mut s.encoded);
            std::mem::swap(&mut s.stored, &mut s.encoded);
        }
        let row = first_row + task.rows.start;
        let to = offset + format.bytes(row * cols) as u64;
        if format == tensor.format {
            return self.output.write_at(to, &s.stored);
        }
        s.values.resize(task.rows.len() * cols, 0.0);
        decode(tensor.format, &s.stored, &mut s.values);
        check_range(&s.values, format)?;
        let importance = match self.imatrix.filter(|_| format.is_quantized()) {
            Some(imatrix) => imatrix.importance(tensor, row / matrix_rows(task.piece))?,
            None => None,
        };
        s.encoded.resize(format.bytes(s.values.len()), 0);
        encode(format, &s.values, importance.as_deref(), &mut s.encoded);
        self.output.write_at(to, &s.encoded)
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

/// One infinite scale would turn every answer of the model into noise.
fn check_range(values: &[f32], format: Format) -> Result<()> {
    let limit = match format {
        Format::F32 => return Ok(()),
        Format::Bf16 => half::bf16::MAX.to_f32(),
        _ => half::f16::MAX.to_f32(),
    };
    // As integers, magnitudes keep their order and NaN is the greatest.
    let peak = f32::from_bits(values.iter().fold(0, |peak, x| peak.max(x.abs().to_bits())));
    if peak <= limit {
        Ok(())
    } else if peak.is_finite() {
        let error = Error::new(format!("it holds {peak}, which is too large for {format}"));
        Err(error.cure("keep this tensor wider: --map NAME=bf16"))
    } else {
        let error = Error::new(format!("it holds a value that is not finite ({peak})"));
        Err(error.cure("the source is damaged; download it again"))
    }
}
