//! Routed experts. They are computed in whatever order they arrive, each pick into a slot of its
//! own, and the slots are summed in pick order.

mod runner;
mod supply;

use std::time::{Duration, Instant};

pub use runner::{Affine, ExpertJob, ExpertPass, ExpertRunner};
pub use supply::Supply;

use super::rows::{add_scaled, each_row, row, scale_and_add};
use super::simd::vectorized;
use super::{Context, Observer, Sample};
use crate::error::Result;
use crate::gguf::Gguf;
use crate::plan::{Bank, BankMatrix, Experts, Plan, sigmoid};
use crate::sys::buffer::Buffer;

/// The most experts computed together.
const BATCH_JOBS: usize = 32;

pub struct Buffers {
    runner: ExpertRunner,
    /// A row for each pick of each row.
    slots: Buffer,
    /// By bank, the tensors that hold gate, up and down.
    names: Vec<[String; 3]>,
}

impl Buffers {
    pub fn new(gguf: &Gguf, plan: &Plan, rows: usize) -> Result<Self> {
        let names = |bank: &Bank| bank.matrices.map(|matrix| tensor_name(gguf, &matrix));
        Ok(Self {
            runner: ExpertRunner::new(&plan.banks, rows),
            slots: Buffer::new(slot_bytes(plan, rows))?,
            names: plan.banks.iter().map(names).collect(),
        })
    }

    pub fn bytes(plan: &Plan, rows: usize) -> usize {
        ExpertRunner::bytes(&plan.banks, rows) + slot_bytes(plan, rows)
    }
}

fn slot_bytes(plan: &Plan, rows: usize) -> usize {
    let floats = plan.banks.iter().map(|bank| bank.top_k * bank.matrices[2].rows).max();
    rows * floats.unwrap_or(0) * size_of::<f32>()
}

fn tensor_name(gguf: &Gguf, matrix: &BankMatrix) -> String {
    let mut in_shard = gguf.tensors().iter().filter(|tensor| tensor.shard == matrix.shard);
    let tensor = in_shard.find(|tensor| (tensor.offset..tensor.end()).contains(&matrix.offset));
    tensor.expect("a bank lies in a tensor").name.clone()
}

/// Returns the size of the experts, and the time spent waiting for them.
pub fn run(
    cx: &mut Context,
    op: &Experts,
    supply: &mut Supply,
    buffers: &mut Buffers,
) -> Result<(usize, Duration)> {
    let (bank, x, slots) =
        (cx.plan.bank(op.bank), cx.values.read(op.x), buffers.slots.floats_mut());
    let [gate, up, down] = bank.matrices.map(|matrix| Affine {
        scales: matrix.scales.map(|scales| cx.weights.floats(scales)),
        biases: matrix.biases.map(|biases| cx.weights.floats(biases)),
    });
    let (mut bytes, mut waited) = (0, Duration::ZERO);
    let mut pass = buffers.runner.begin(cx.workers, bank, [gate, up], x);
    while !supply.is_done() {
        let (mut jobs, start) = ([ExpertJob::default(); BATCH_JOBS], Instant::now());
        let count = supply.next(&mut jobs, pass.capacity())?;
        waited += start.elapsed();
        pass.run(&jobs[..count], slots);
        if let Some(observer) = &mut cx.observer {
            observe(observer, &buffers.names[op.bank.0], bank, x, &jobs[..count], &pass);
        }
        supply.finish(count);
        bytes += count * bank.expert_bytes();
    }

    let (picks, add) = (cx.values.read(op.picks), op.add.map(|add| cx.values.read(add)));
    let shared = op.shared.map(|shared| [shared.out, shared.logit].map(|x| cx.values.read(x)));
    let width = op.out.width;
    each_row(cx.workers, cx.values.write(op.out), width, |index, out| {
        let slots = row(slots, index, bank.top_k * width);
        weighted_sum(row(picks, index, op.picks.width), slots, down, out);
        if let Some([shared, logits]) = shared {
            add_scaled(out, row(shared, index, width), sigmoid(logits[index]));
        }
        scale_and_add(out, op.factor, add.map(|add| row(add, index, width)));
    });
    Ok((bytes, waited))
}

vectorized! {
    fn weighted_sum(picks: &[f32], slots: &[f32], down: Affine, out: &mut [f32]) {
        let ((experts, weights), width) = (picks.split_at(picks.len() / 2), out.len());
        out.fill(0.0);
        for ((&expert, weight), slot) in experts.iter().zip(weights).zip(slots.chunks_exact(width)) {
            let scale = down.scales.map_or(1.0, |scales| scales[expert as usize]);
            let terms = out.iter_mut().zip(slot);
            match down.biases {
                Some(biases) => {
                    for ((sum, y), &bias) in terms.zip(row(biases, expert as usize, width)) {
                        *sum = weight.mul_add(y.mul_add(scale, bias), *sum);
                    }
                }
                None => terms.for_each(|(sum, y)| *sum = weight.mul_add(y * scale, *sum)),
            }
        }
    }
}

fn observe(
    observer: &mut Observer,
    [gate, up, down]: &[String; 3],
    bank: &Bank,
    x: &[f32],
    jobs: &[ExpertJob],
    pass: &ExpertPass,
) {
    let pairs = jobs.iter().flat_map(|job| job.rows.iter().map(|&row| (job.expert, row as usize)));
    for ((matrix, index), hidden) in pairs.zip(pass.hidden()) {
        let mut show = |tensor: &str, input: &[f32]| {
            observer(Sample { tensor, matrix, matrices: bank.experts, input });
        };
        let x = row(x, index, bank.matrices[0].cols);
        show(gate, x);
        if up != gate {
            show(up, x);
        }
        show(down, hidden);
    }
}
