//! What changes from step to step, in fixed buffers that a graph can name.

use super::Gpu;
use super::args::{Header, ROW_IDLE, ROW_TENTATIVE, RowInfo, RowPlace};
use crate::backend::ngrams::NgramRows;
use crate::backend::weights::{Embeddings, overlay};
use crate::backend::{PictureRow, Span, Step, Wanted};
use crate::error::Result;
use crate::gguf::Gguf;
use crate::plan::{Embed, Op, Plan, Value};
use crate::sys::cuda::{Address, DeviceBuf, HostBuf};
use crate::sys::workers::Workers;

// The rows follow the header in one array.
const _: () = assert!(size_of::<Header>() == size_of::<RowInfo>());

/// Of the header of a step of so many rows, theirs included.
pub fn header_bytes(rows: usize) -> usize {
    size_of::<Header>() + rows * size_of::<RowInfo>()
}

/// The rows of a span, as kernels see them.
pub fn rows_of(span: Span) -> impl Iterator<Item = RowInfo> {
    let (span_start, span_end) = (span.position as i32, (span.position + span.rows) as i32);
    let flags = if span.wanted == Wanted::Tentative { ROW_TENTATIVE as u16 } else { 0 };
    let slot = span.slot.0 as u16;
    (span_start..span_end).map(move |position| RowInfo {
        position,
        span_start,
        span_end,
        slot,
        flags,
    })
}

/// Tokens that one worker looks up at a time.
const TOKENS_PER_TASK: usize = 32;

pub struct Inputs {
    pub embeddings: Embeddings,
    host_header: HostBuf,
    header: DeviceBuf,
    embedded: Vec<(Embed, HostBuf)>,
    places: DeviceBuf,
    /// What `places` starts with. The rest is zeros.
    placed: Vec<RowPlace>,
    /// For each [`Op::Ngrams`], by its output.
    hashed: Vec<(Value, HostBuf)>,
}

fn embeds(plan: &Plan) -> impl Iterator<Item = Embed> {
    plan.ops.iter().filter_map(|op| if let Op::Embed(op) = op { Some(*op) } else { None })
}

impl Inputs {
    pub fn host_bytes(plan: &Plan, rows: usize) -> usize {
        Embeddings::bytes(plan) + NgramRows::bytes(plan, rows) + Self::pinned_bytes(plan, rows)
    }

    pub fn pinned_bytes(plan: &Plan, rows: usize) -> usize {
        let values = embeds(plan).map(|op| op.out).chain(plan.ngram_ops().map(|op| op.out));
        values.map(|out| rows * out.width * 4).sum()
    }

    pub fn new(gpu: &Gpu, gguf: &Gguf, plan: &Plan, rows: usize) -> Result<Self> {
        // The kernel that copies them reads 16 bytes at a time.
        let new =
            |out: Value| HostBuf::new(&gpu.context, (rows * out.width * 4).next_multiple_of(16));
        let buffer = |op: Embed| Ok((op, new(op.out)?));
        Ok(Self {
            embeddings: Embeddings::load(gguf, plan)?,
            embedded: embeds(plan).map(buffer).collect::<Result<_>>()?,
            hashed: plan.ngram_ops().map(|op| Ok((op.out, new(op.out)?))).collect::<Result<_>>()?,
            ..Self::without_embeddings(gpu, rows)?
        })
    }

    /// For a card that gets its header and its rows from another.
    pub fn without_embeddings(gpu: &Gpu, rows: usize) -> Result<Self> {
        let places = DeviceBuf::new(&gpu.context, rows * size_of::<RowPlace>())?;
        gpu.stream.zero(&places, 0..rows * size_of::<RowPlace>())?;
        Ok(Self {
            places,
            placed: Vec::new(),
            embeddings: Embeddings::default(),
            host_header: HostBuf::new(&gpu.context, header_bytes(rows))?,
            header: DeviceBuf::new(&gpu.context, header_bytes(rows))?,
            embedded: Vec::new(),
            hashed: Vec::new(),
        })
    }

    /// Writes the header of a step of `size` rows: these, and then idle ones.
    ///
    /// # Safety
    /// No work may be queued.
    pub unsafe fn describe(
        &mut self,
        rows: impl Iterator<Item = RowInfo>,
        size: usize,
        serial: u32,
    ) {
        // SAFETY: only kernels share the buffer, and none is running.
        let places = unsafe { &mut self.host_header.items::<RowInfo>()[1..=size] };
        let live_rows = places.iter_mut().zip(rows).map(|(place, row)| *place = row).count();
        // An idle row may read what the first row's sequence has at position 0.
        let (slot, flags) = (places[0].slot, ROW_IDLE as u16);
        places[live_rows..].fill(RowInfo { span_end: 1, slot, flags, ..RowInfo::default() });
        let header = Header { serial, live_rows: live_rows as i32, ..Header::default() };
        // SAFETY: as above.
        unsafe { self.host_header.items()[0] = header };
    }

    /// # Safety
    /// No work may be queued.
    pub unsafe fn embed(&mut self, plan: &Plan, step: Step, workers: &mut Workers) {
        let Step { tokens, pictures, .. } = step;
        for (op, buffer) in &mut self.embedded {
            // SAFETY: only kernels share the buffer, and none is running.
            let rows = unsafe { &mut buffer.items()[..tokens.len() * op.out.width] };
            let (embeddings, op) = (&self.embeddings, &*op);
            workers.run_chunks(rows, TOKENS_PER_TASK * op.out.width, |task, rows| {
                let tokens = &tokens[task * TOKENS_PER_TASK..][..rows.len() / op.out.width];
                embeddings.look_up(plan, op, tokens, rows);
            });
            overlay(plan, op, pictures, rows);
        }
    }

    /// Sends up the rows' places, unless the last step had the same, as it mostly has in decode.
    pub fn place(&mut self, gpu: &Gpu, pictures: &[PictureRow]) -> Result<()> {
        let mut changed = 0;
        self.placed.resize(self.placed.len().max(pictures.len()), RowPlace::default());
        for (index, place) in self.placed.iter_mut().enumerate() {
            let (lags, ahead) = pictures.get(index).map_or(([[0; 3]; 2], 0), |row| {
                (row.lags.map(|lags| lags.map(|lag| lag as i32)), row.ahead as i32)
            });
            if (place.lags, place.ahead) != (lags, ahead) {
                (*place, changed) = (RowPlace { lags, ahead }, index + 1);
            }
        }
        if changed > 0 {
            gpu.stream.upload(&self.places, 0, &self.placed[..changed])?;
        }
        self.placed.truncate(pictures.len());
        Ok(())
    }

    pub fn places(&self, row: usize) -> Address {
        self.places.at(row * size_of::<RowPlace>(), size_of::<RowPlace>())
    }

    /// # Safety
    /// The n-gram op that writes `out` must not be queued.
    pub unsafe fn hash(
        &mut self,
        ngrams: &mut NgramRows,
        out: Value,
        step: Step,
        workers: &mut Workers,
    ) -> Result<()> {
        let (_, buffer) = self.hashed.iter_mut().find(|it| it.0 == out).expect("a plan's op");
        // SAFETY: only that op's kernel shares the buffer.
        ngrams.look_up(out, step, workers, unsafe { buffer.items() })
    }

    /// The copy that starts a step, and clears its halt flag: from, to and bytes.
    pub fn header_copy(&self, rows: usize) -> (Address, Address, usize) {
        (self.host_header.address(), self.header(), header_bytes(rows))
    }

    pub fn header(&self) -> Address {
        self.header.address()
    }

    pub fn halt(&self) -> Address {
        self.header.at(std::mem::offset_of!(Header, halt), 4)
    }

    pub fn row(&self, row: usize) -> Address {
        self.header.at(header_bytes(row), size_of::<RowInfo>())
    }

    /// Where the host leaves the rows of the [`Op::Embed`] or [`Op::Ngrams`] that writes `out`.
    pub fn embedded(&self, out: Value) -> Address {
        let embedded = self.embedded.iter().map(|(op, buffer)| (op.out, buffer));
        let mut all = embedded.chain(self.hashed.iter().map(|(out, buffer)| (*out, buffer)));
        all.find(|(own, _)| *own == out).expect("an embedding").1.address()
    }
}
