//! Neighbouring ops that run as one launch. Each has the bits of its parts run apart, so a step of
//! one row may fuse what a step of many does not. A value outlives its last reader by one op, so
//! the second op's outputs never overlap the first's inputs.

use super::Encoder;
use crate::plan::{Attention, Experts, HeadTransform, Matmul, Norm, Op, Stage};

pub enum Fusion<'a> {
    PointwiseNorm(&'a [Stage], &'a Norm),
    ExpertsNorm(&'a Experts, &'a Norm),
    /// The norm runs with the op's f32 product, as a router's is, and the others follow.
    NormMatmul(&'a Norm, &'a Matmul),
    /// The query's, the key's and the value's.
    HeadsAttention([&'a HeadTransform; 3], &'a Attention),
}

impl<'a> Encoder<'a> {
    /// How the op at `index` runs with the next, if it does.
    pub(super) fn fusion(&self, index: usize) -> Option<Fusion<'a>> {
        let (plan, is_decode) = (self.plan, !self.path().is_prefill());
        let is_lone = is_decode && self.rows == 1;
        match (&plan.ops[index], &plan.ops[index + 1]) {
            (op @ Op::Pointwise(stages), Op::Norm(norm)) if op.writes().contains(&norm.x) => {
                Some(Fusion::PointwiseNorm(stages, norm))
            }
            // In prefill, the norm's output may take the place of the experts' outputs.
            (Op::Experts(op), Op::Norm(norm)) if is_decode && norm.x == op.out => {
                Some(Fusion::ExpertsNorm(op, norm))
            }
            (Op::Norm(norm), Op::Matmul(op)) if is_lone && self.takes_norm(op, norm).is_some() => {
                Some(Fusion::NormMatmul(norm, op))
            }
            // With dependent launch, two kernels overlap better than one that does both.
            (Op::Heads(items), Op::Attention(op))
                if is_lone && !self.path().traits.dependent_launch =>
            {
                let is_read_later =
                    plan.ops[index + 2..].iter().any(|later| later.reads().contains(&op.q));
                let inputs = self.attention_inputs(items, op).filter(|_| !is_read_later)?;
                Some(Fusion::HeadsAttention(inputs, op))
            }
            _ => None,
        }
    }
}
