//! What changes from step to step, in fixed buffers that a graph can name.

use super::Gpu;
use crate::backend::Wanted;
use crate::backend::single::Step;
use crate::backend::weights::Embeddings;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::plan::{Embed, Op, Plan, Value};
use crate::sys::cuda::{Address, DeviceBuf, HostBuf};
use crate::sys::workers::Workers;

/// The position, the halt flag, the sequence number and whether the step is tentative.
type Header = [u32; 4];

pub const HEADER_BYTES: usize = size_of::<Header>();

/// Tokens that one worker looks up at a time.
const TOKENS_PER_TASK: usize = 32;

pub struct Inputs {
    embeddings: Embeddings,
    host_header: HostBuf,
    header: DeviceBuf,
    embedded: Vec<(Embed, HostBuf)>,
}

fn embeds(plan: &Plan) -> impl Iterator<Item = Embed> {
    plan.ops.iter().filter_map(|op| if let Op::Embed(op) = op { Some(*op) } else { None })
}

impl Inputs {
    pub fn host_bytes(plan: &Plan, rows: usize) -> usize {
        Embeddings::bytes(plan) + embeds(plan).map(|op| rows * op.out.width * 4).sum::<usize>()
    }

    pub fn new(gpu: &Gpu, gguf: &Gguf, plan: &Plan, rows: usize) -> Result<Self> {
        // The kernel that copies them reads 16 bytes at a time.
        let bytes = |op: Embed| (rows * op.out.width * 4).next_multiple_of(16);
        let buffer = |op: Embed| Ok((op, HostBuf::new(&gpu.context, bytes(op))?));
        Ok(Self {
            embeddings: Embeddings::load(gguf, plan)?,
            embedded: embeds(plan).map(buffer).collect::<Result<_>>()?,
            ..Self::without_embeddings(gpu)?
        })
    }

    /// For a card that gets its header and its rows from another.
    pub fn without_embeddings(gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            embeddings: Embeddings::default(),
            host_header: HostBuf::new(&gpu.context, HEADER_BYTES)?,
            header: DeviceBuf::new(&gpu.context, HEADER_BYTES)?,
            embedded: Vec::new(),
        })
    }

    /// # Safety
    /// No work may be queued.
    pub unsafe fn fill(&mut self, plan: &Plan, step: &Step, sequence: u32, workers: &mut Workers) {
        let tentative = u32::from(step.wanted == Wanted::Tentative);
        // SAFETY: only kernels share these buffers, and none is running.
        unsafe {
            self.host_header.items::<Header>()[0] = [step.position as u32, 0, sequence, tentative]
        };
        for (op, buffer) in &mut self.embedded {
            // SAFETY: as above.
            let rows = unsafe { &mut buffer.items()[..step.tokens.len() * op.out.width] };
            let (embeddings, op) = (&self.embeddings, &*op);
            workers.run_chunks(rows, TOKENS_PER_TASK * op.out.width, |task, rows| {
                let tokens = &step.tokens[task * TOKENS_PER_TASK..][..rows.len() / op.out.width];
                embeddings.look_up(plan, op, tokens, rows);
            });
        }
    }

    /// The copy that starts a step, and clears its halt flag: from, to and bytes.
    pub fn header_copy(&self) -> (Address, Address, usize) {
        (self.host_header.address(), self.header.address(), HEADER_BYTES)
    }

    pub fn position(&self) -> Address {
        self.header.at(0, 4)
    }

    pub fn halt(&self) -> Address {
        self.header.at(4, 4)
    }

    pub fn sequence(&self) -> Address {
        self.header.at(8, 4)
    }

    pub fn tentative(&self) -> Address {
        self.header.at(12, 4)
    }

    /// Where the host leaves the rows of the [`Op::Embed`] that writes `out`.
    pub fn embedded(&self, out: Value) -> Address {
        self.embedded.iter().find(|(op, _)| op.out == out).expect("an embedding").1.address()
    }
}
