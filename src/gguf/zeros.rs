//! Tells the zeros of an unfinished download from those that a converter wrote.
//!
//! A converter's, such as padding, begin and end with a row. A download's seldom do. Reads are only
//! probed, so sound weights cost next to nothing; a probe that is all zeros has its run measured in
//! the file and judged, once.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use super::TensorInfo;
use super::download::damaged;
use crate::error::Result;
use crate::sys::files::{next_data, next_hole};

/// Shorter runs are not judged.
const LEAST_RUN_BYTES: usize = 64 << 10;
const PROBE_BYTES: usize = 4 << 10;
/// A read's ends have probes of their own, since a run may lie mostly outside it.
const END_PROBE_BYTES: usize = 16;
/// So many bytes beside a row of zeros may be zero by chance.
const CHANCE_BYTES: u64 = 16;
const SECTOR_BYTES: u64 = 512;
/// How far beside a run we look for more zeros.
const MAX_NEARBY_BYTES: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Zeros {
    /// In the order of the file.
    tensors: Vec<TensorInfo>,
    /// The end of each run that was found harmless, by its start.
    harmless: Mutex<BTreeMap<u64, u64>>,
}

#[derive(Clone, Copy)]
enum Side {
    Start,
    End,
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

impl Zeros {
    pub fn new(mut tensors: Vec<TensorInfo>) -> Self {
        tensors.sort_by_key(|tensor| tensor.offset);
        Self { tensors, ..Self::default() }
    }

    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// Lets the file's weights be zeros from first to last.
    pub fn allow_blank(&self, file: &File, len_bytes: u64) -> Result<()> {
        let Some(first) = self.tensors.first() else { return Ok(()) };
        let run = run_around(file, first.offset.min(len_bytes), len_bytes)?;
        if run.end == len_bytes {
            self.remember(run);
        }
        Ok(())
    }

    /// Looks at `bytes`, which were read from `offset`.
    pub fn check_read(&self, file: &File, len_bytes: u64, offset: u64, bytes: &[u8]) -> Result<()> {
        let Some(last) = bytes.len().checked_sub(END_PROBE_BYTES) else { return Ok(()) };
        let within = (0..bytes.len()).step_by(LEAST_RUN_BYTES - PROBE_BYTES);
        let probes = within.map(|at| (at, PROBE_BYTES));
        probes
            .chain([(0, END_PROBE_BYTES), (last, END_PROBE_BYTES)])
            .filter(|&(at, len)| bytes.get(at..at + len).is_some_and(is_zero))
            .try_for_each(|(at, _)| self.check_at(file, len_bytes, offset + at as u64))
    }

    /// Looks at the holes that the file system knows of, without reading the rest.
    pub fn check_holes(&self, file: &File, len_bytes: u64) -> Result<()> {
        let mut at = 0;
        while let Some(hole) = next_hole(file, at).filter(|&hole| hole < len_bytes) {
            at = next_data(file, hole + 1).unwrap_or(len_bytes);
            // A run's ends may be written, as they need not fall on pages.
            if at - hole >= LEAST_RUN_BYTES as u64 / 2 {
                self.check_at(file, len_bytes, hole)?;
            }
        }
        Ok(())
    }

    fn remember(&self, run: Range<u64>) {
        self.harmless.lock().expect("nothing panics under the lock").insert(run.start, run.end);
    }

    fn check_at(&self, file: &File, len_bytes: u64, at: u64) -> Result<()> {
        let harmless = self.harmless.lock().expect("nothing panics under the lock");
        if harmless.range(..=at).next_back().is_some_and(|(_, &end)| at < end) {
            return Ok(());
        }
        drop(harmless);
        let run = run_around(file, at, len_bytes)?;
        if run.end - run.start >= LEAST_RUN_BYTES as u64
            && let Some(TensorInfo { name, .. }) = self.victim(file, &run)?
        {
            let Range { start, end } = run;
            return Err(damaged(format!(
                "tensor {name} is damaged: bytes {start} to {end} are a hole or all zeros, \
                 as in an unfinished download"
            )));
        }
        self.remember(run);
        Ok(())
    }

    /// A tensor that the run has damaged.
    fn victim(&self, file: &File, run: &Range<u64>) -> io::Result<Option<&TensorInfo>> {
        let first = self.tensors.partition_point(|tensor| tensor.end() <= run.start);
        let count = self.tensors[first..].partition_point(|tensor| tensor.offset < run.end);
        let touched = &self.tensors[first..][..count];
        for (tensor, side) in [(touched.first(), Side::Start), (touched.last(), Side::End)] {
            if let Some(tensor) = tensor
                && cuts_a_row(file, tensor, run, side)?
            {
                return Ok(Some(tensor));
            }
        }
        // No converter blanks a norm along with its neighbours, or a whole file of tensors.
        let is_blank = |tensor: &&TensorInfo| run.start <= tensor.offset && tensor.end() <= run.end;
        let blank = || touched.iter().filter(is_blank);
        let all_blank = self.tensors.len() > 1 && blank().count() == self.tensors.len();
        Ok(blank().find(|tensor| all_blank || tensor.name.ends_with("norm.weight")))
    }
}

/// Whether one side of the run lies inside a row, among weights that are not zero as a rule.
fn cuts_a_row(file: &File, tensor: &TensorInfo, run: &Range<u64>, side: Side) -> io::Result<bool> {
    // How far the run reaches past a multiple of `unit` from `origin`.
    let overhang = |origin: u64, unit: u64| match side {
        Side::Start => (unit - (run.start - origin) % unit) % unit,
        Side::End => (run.end - origin) % unit,
    };
    let row_bytes = tensor.row_bytes() as u64;
    let span = (2 * row_bytes).min(MAX_NEARBY_BYTES);
    let nearby = match side {
        Side::Start => run.start.saturating_sub(span).max(tensor.offset)..run.start,
        Side::End => run.end..tensor.end().min(run.end + span),
    };
    // A download tends to stop at a sector, where chance is a poorer excuse.
    let is_at_sector = overhang(0, SECTOR_BYTES) <= 1;
    let chance_bytes = if is_at_sector { CHANCE_BYTES / 4 } else { CHANCE_BYTES };
    if nearby.is_empty() || overhang(tensor.offset, row_bytes) <= chance_bytes {
        return Ok(false);
    }
    // K-quants write a block of negligible weights as zeros.
    let block = tensor.format.block_weights();
    let block_bytes = tensor.format.bytes(block) as u64;
    if block >= 256 && overhang(tensor.offset, block_bytes) <= 1 && !is_at_sector {
        return Ok(false);
    }
    // Rows with padded columns, or with few weights, have such stretches of their own.
    let mut bytes = vec![0; (nearby.end - nearby.start) as usize];
    file.read_exact_at(&mut bytes, nearby.start)?;
    let longest = bytes.split(|&byte| byte != 0).map(<[u8]>::len).max().unwrap_or(0) as u64;
    Ok(longest < CHANCE_BYTES.max(overhang(tensor.offset, row_bytes) / 2))
}

/// All the zeros that adjoin `at`.
fn run_around(file: &File, at: u64, len_bytes: u64) -> io::Result<Range<u64>> {
    let (mut run, mut buffer) = (at..at, [0; 4 * PROBE_BYTES]);
    let most = buffer.len() as u64;
    while run.start > 0 {
        let bytes = &mut buffer[..run.start.min(most) as usize];
        file.read_exact_at(bytes, run.start - bytes.len() as u64)?;
        let zeros = bytes.iter().rev().take_while(|&&byte| byte == 0).count();
        run.start -= zeros as u64;
        if zeros < bytes.len() {
            break;
        }
    }
    while run.end < len_bytes {
        run.end = next_data(file, run.end).unwrap_or(len_bytes).min(len_bytes);
        let bytes = &mut buffer[..(len_bytes - run.end).min(most) as usize];
        file.read_exact_at(bytes, run.end)?;
        let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
        run.end += zeros as u64;
        if zeros < bytes.len() {
            break;
        }
    }
    Ok(run)
}
