//! The rows of an n-gram table, which the host reads while the card runs the layers before them.

use std::ops::Range;

use super::inputs::Inputs;
use crate::backend::ngrams::NgramRows;
use crate::backend::{Phase, Span, Step};
use crate::error::{Error, Result};
use crate::plan::{Plan, Value};
use crate::sys::workers::Workers;

pub struct NgramFeed {
    pub rows: NgramRows,
    /// Those of the present step.
    tokens: Vec<u32>,
    phase: Phase,
    /// The outputs of its ops whose rows have been looked up.
    supplied: Vec<Value>,
    failure: Option<Error>,
}

impl NgramFeed {
    pub fn new(rows: NgramRows, step_rows: usize) -> Self {
        let tokens = Vec::with_capacity(step_rows);
        Self { rows, tokens, phase: Phase::Decode, supplied: Vec::new(), failure: None }
    }

    pub fn begin_step(&mut self, plan: &Plan, step: Step, ops: Range<usize>) {
        self.rows.begin_step(plan, ops);
        self.tokens.clear();
        self.tokens.extend(step.tokens);
        self.supplied.clear();
        (self.phase, self.failure) = (step.phase, None);
    }

    /// Call it before the n-gram op that writes `out` is queued, even again. A failure waits for the
    /// step's end, since the card may be waiting for the responder.
    pub fn supply(
        &mut self,
        out: Value,
        inputs: &mut Inputs,
        spans: &[Span],
        workers: &mut Workers,
    ) {
        if self.failure.is_none() && !self.supplied.contains(&out) {
            self.supplied.push(out);
            let step = Step { phase: self.phase, tokens: &self.tokens, spans, pictures: &[] };
            // SAFETY: the last step has ended, and this one has not queued that op.
            self.failure = unsafe { inputs.hash(&mut self.rows, out, step, workers) }.err();
        }
    }

    pub fn end_step(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }
}
