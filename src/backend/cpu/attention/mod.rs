//! Attention, shared out among threads.
//!
//! Keys come in segments that start at fixed positions. A query attends to each segment alone, and
//! the results are folded together from first to last. So its bits are the same whether one thread
//! takes all segments, as in prefill, or each takes some, as in decode.

mod block;
mod list;
pub mod select;
#[cfg(test)]
mod tests;
mod tile;

use block::{Block, Layer, Partials, Scratch};
use list::Sparse;

use super::Context;
use crate::plan::{Attention, Op, Plan, Sparsity};
use crate::sys::workers::{Disjoint, Workers};

/// With fewer blocks than this for each thread, their segments become tasks of their own.
const BLOCKS_PER_THREAD: usize = 4;
/// How many segments' results can wait to be folded, for each thread.
const SEGMENTS_PER_THREAD: usize = 16;

/// The memory that attention works in.
pub struct Buffers {
    scratch: Vec<Scratch>,
    totals: Vec<Partials>,
    segments: Vec<Partials>,
}

impl Buffers {
    pub fn new(plan: &Plan, threads: usize) -> Self {
        Self::for_width(widest_head(plan), threads)
    }

    fn for_width(width: usize, threads: usize) -> Self {
        let partials = |count| (0..count * threads).map(|_| Partials::new(width)).collect();
        Self {
            scratch: (0..threads).map(|_| Scratch::new(width)).collect(),
            totals: partials(BLOCKS_PER_THREAD),
            segments: partials(SEGMENTS_PER_THREAD),
        }
    }

    pub fn bytes(plan: &Plan, threads: usize) -> usize {
        let width = widest_head(plan);
        let partials = (BLOCKS_PER_THREAD + SEGMENTS_PER_THREAD) * Partials::bytes(width);
        threads * (Scratch::bytes(width) + partials)
    }
}

fn widest_head(plan: &Plan) -> usize {
    let width = |op: &Op| match op {
        Op::Attention(op) => op.spec.value_width.max(op.q.width / op.spec.heads),
        _ => 0,
    };
    plan.ops.iter().map(width).max().unwrap_or(0)
}

pub fn run(cx: &mut Context, op: &Attention, buffers: &mut Buffers) {
    let (spec, Sparsity { pooled, selection }) = (&op.spec, op.sparsity);
    let sparse = Sparse {
        pooled: pooled.map(|id| (cx.states.cache(id), cx.plan.state(id).stride())),
        selection: selection.map(|selection| (selection, cx.values.read(selection.picks))),
    };
    let layer = Layer {
        spec,
        q: cx.values.read(op.q),
        key_width: op.q.width / spec.heads,
        keys: cx.states.cache(spec.keys),
        values: cx.states.cache(spec.values),
        sinks: spec.sinks.map(|sinks| cx.weights.floats(sinks)),
        by_distance: op.by_distance.map(|table| (cx.values.read(table), table.width / spec.heads)),
        sparse: (!op.sparsity.is_dense()).then_some(sparse),
        whole_step: op.whole_step,
        position: cx.position,
        rows: cx.rows,
    };
    attend(&layer, cx.workers, buffers, cx.values.write(op.out));
}

fn attend(layer: &Layer, workers: &mut Workers, buffers: &mut Buffers, out: &mut [f32]) {
    let out = Disjoint::new(out);
    let all = layer.blocks(workers.count());
    let blocks = all.count;
    let finish = |block: &Block, total: &Partials| {
        for query in block.queries() {
            // SAFETY: each query is in one block, which one task finishes, and has its own output.
            block.finish(total, query, unsafe { out.part(query.channels(layer.spec.value_width)) });
        }
    };
    let segments = layer.segments();
    if segments.len() == 1 || blocks > buffers.totals.len() {
        // Later rows see more keys, and long tasks should start first.
        return workers.run_with(&mut buffers.scratch, blocks, |task, scratch| {
            let block = all.get(blocks - 1 - task);
            finish(&block, block.attend_all(scratch));
        });
    }

    let totals = &mut buffers.totals[..blocks];
    let wave = buffers.segments.len() / blocks;
    for first in segments.clone().step_by(wave) {
        let count = wave.min(segments.end - first);
        let results = Disjoint::new(&mut buffers.segments);
        workers.run_with(&mut buffers.scratch, count * blocks, |task, scratch| {
            // SAFETY: each task has its own index.
            let result = &mut unsafe { results.part(task..task + 1) }[0];
            all.get(task % blocks).attend_one(first + task / blocks, scratch, result);
        });
        workers.run_chunks(totals, 1, |index, total| {
            let (block, total) = (all.get(index), &mut total[0]);
            if first == segments.start {
                block.clear(total);
            }
            for result in buffers.segments[index..].iter().step_by(blocks).take(count) {
                block.fold(total, result);
            }
            if first + count == segments.end {
                finish(&block, total);
            }
        });
    }
}
