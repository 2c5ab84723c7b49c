//! Measures what the machine can do, for speeds to be set against.

use std::hint::black_box;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use super::Placement;
use crate::backend::cuda::{Gpu, Rates};
use crate::engine::Model;
use crate::error::Result;
use crate::formats::{Activations, Format, Input, Output, Rows, WeightRows, product};
use crate::plan::{BankMatrix, Op, Plan, State, StateShape};
use crate::sys::buffer::Buffer;
use crate::sys::files::sequential_read_rate;
use crate::sys::memory;
use crate::sys::workers::Workers;

/// Far more than a processor's caches hold.
const PROBE_BYTES: usize = 512 << 20;
/// Enough for an estimate, where memory can be evicted from those caches.
const SMALL_PROBE_BYTES: usize = if cfg!(target_arch = "x86_64") { 32 << 20 } else { PROBE_BYTES };
const TASK_BYTES: usize = 256 << 10;
/// With more rows than this, a product's time grows in step with them.
const PROBE_ROWS: usize = 16;
const PROBE_TIME: Duration = Duration::from_millis(150);
const DISK_PROBE_TIME: Duration = Duration::from_millis(500);

/// The bytes that one token reads, by where they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Weights other than routed experts, and the sequence's state.
    pub dense_bytes: f64,
    /// Routed experts in VRAM, in RAM and on disk.
    pub expert_bytes: [f64; 3],
}

/// A path that bytes take.
#[derive(Clone, Copy, Debug)]
pub struct Channel {
    pub name: &'static str,
    pub bytes_per_s: f64,
    pub bytes_per_token: f64,
}

/// In bytes a second.
pub struct Limits {
    pub ram: f64,
    /// Unknown where direct reads are refused.
    pub disk: Option<f64>,
    pub gpu: Option<Rates>,
}

impl Traffic {
    /// What a token at `position` reads of the plan's states.
    pub fn state_bytes(plan: &Plan, shape: &StateShape, position: usize) -> usize {
        let rows = |state: &State| match *state {
            State::Cache { window, .. } => position.min(window.unwrap_or(position)),
            State::Pooled { stride, .. } | State::Index { stride, .. } => position / stride,
            State::Recent { depth, .. } => position.min(depth),
            State::Port { .. } | State::Recurrent { .. } => 1,
        };
        let mut read: Vec<usize> = plan.states.iter().map(rows).collect();
        for op in &plan.ops {
            let Op::Attention(op) = op else { continue };
            let [keys, pooled] = plan.rows_seen(op, position);
            (read[op.spec.keys.0], read[op.spec.values.0]) = (keys, keys);
            if let Some(state) = op.sparsity.pooled {
                read[state.0] = pooled;
            }
        }
        plan.states.iter().zip(read).map(|(state, rows)| rows * state.row_bytes(shape)).sum()
    }

    pub fn total_bytes(&self) -> f64 {
        self.dense_bytes + self.expert_bytes.iter().sum::<f64>()
    }
}

impl Limits {
    /// Run it before the model is loaded, while the memory is still free.
    pub fn measure(model: &Model, placement: &Placement, gpu: Option<&mut Gpu>) -> Result<Self> {
        let ram = Probe::new(placement)?.rate(TASK_BYTES, |bytes| {
            let words = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
            black_box(words.fold(0, |sum, word| sum ^ word));
        });
        Ok(Self { ram, disk: disk_rate(model), gpu: gpu.map(Gpu::rates).transpose()? })
    }

    /// `rows` tokens share a step, and so one pass over the dense weights.
    pub fn channels(&self, placement: &Placement, traffic: &Traffic, rows: f64) -> Vec<Channel> {
        let channel =
            |name, bytes_per_s, bytes_per_token| Channel { name, bytes_per_s, bytes_per_token };
        let mut channels = match self.gpu.zip(placement.vram()) {
            None => vec![channel("RAM", self.ram, traffic.total_bytes())],
            Some((gpu, vram)) => {
                let [cached, in_ram, on_disk] = traffic.expert_bytes;
                let overflow = (vram.overflow_bytes() as f64 / rows).min(traffic.dense_bytes);
                // An expert in RAM may be computed there, and then it never crosses the bus.
                vec![
                    channel("VRAM", gpu.vram_bytes_per_s, traffic.dense_bytes - overflow + cached),
                    channel("PCIe", gpu.bus_bytes_per_s, overflow),
                    channel("RAM", self.ram, in_ram + on_disk + overflow),
                ]
            }
        };
        channels.extend(self.disk.map(|rate| channel("disk", rate, traffic.expert_bytes[2])));
        channels
    }
}

/// Tokens a second if every channel were busy at once, so that only the slowest counted.
pub fn speed_limit(channels: &[Channel]) -> f64 {
    channels.iter().map(|c| c.bytes_per_s / c.bytes_per_token).fold(f64::INFINITY, f64::min)
}

/// That of the drive with the largest shard. Holes in a file would read as fast as memory.
pub(super) fn disk_rate(model: &Model) -> Option<f64> {
    let shard = model.gguf.shards().iter().max_by_key(|shard| shard.len_bytes)?;
    let stored_bytes = std::fs::metadata(&shard.path).ok()?.blocks() * 512;
    let solid = stored_bytes >= shard.len_bytes / 10 * 9;
    solid.then(|| sequential_read_rate(&shard.path, DISK_PROBE_TIME).ok())?
}

/// Times the worker threads on memory that no cache holds.
pub(super) struct Probe {
    workers: Workers,
    buffer: Buffer,
}

impl Probe {
    fn new(placement: &Placement) -> Result<Self> {
        Self::with_bytes(placement, PROBE_BYTES)
    }

    /// Less exact, since it times short bursts, but it starts at once and takes little memory.
    pub fn small(placement: &Placement) -> Result<Self> {
        Self::with_bytes(placement, SMALL_PROBE_BYTES)
    }

    fn with_bytes(placement: &Placement, bytes: usize) -> Result<Self> {
        let mut workers = Workers::new(placement.threads, Workers::DEFAULT_SPIN)?;
        let mut buffer = Buffer::new(bytes.min(placement.budget.available_bytes / 2))?;
        // In every format these bytes are ordinary numbers, which take ordinary time.
        workers.run_chunks(&mut buffer, TASK_BYTES, |_, bytes| bytes.fill(0x31));
        Ok(Self { workers, buffer })
    }

    /// The bytes a second at which `work` gets through runs of `task_bytes`.
    fn rate(&mut self, task_bytes: usize, work: impl Fn(&[u8]) + Sync) -> f64 {
        let (started, mut busy, mut done_bytes) = (Instant::now(), Duration::ZERO, 0);
        let round_bytes = task_bytes * 64 * self.workers.count();
        for round in self.buffer.chunks(round_bytes).cycle() {
            let tasks = round.len() / task_bytes;
            let run_of = |task: usize| &round[task * task_bytes..][..task_bytes];
            if self.buffer.len() <= SMALL_PROBE_BYTES {
                self.workers.run(tasks, |task| memory::evict(run_of(task)));
            }
            let round_started = Instant::now();
            self.workers.run(tasks, |task| work(run_of(task)));
            busy += round_started.elapsed();
            done_bytes += tasks * task_bytes;
            if started.elapsed() >= PROBE_TIME {
                break;
            }
        }
        done_bytes as f64 / busy.as_secs_f64()
    }

    /// The time that the CPU takes for the products of a step of `rows` rows, in which each expert
    /// that is read serves `expert_rows` of them.
    pub fn product_time_s(&mut self, plan: &Plan, rows: usize, expert_rows: f64) -> f64 {
        let products = plan.ops.iter().flat_map(|op| match op {
            Op::Matmul(matmul) => &matmul.products[..],
            _ => &[],
        });
        let dense = products.map(|product| plan.tensor(product.linear.weight));
        let mut parts: Vec<_> =
            dense.map(|tensor| (tensor.format, rows, tensor.bytes() as f64)).collect();
        for bank in &plan.banks {
            let (experts, each) = ((rows * bank.top_k) as f64 / expert_rows, expert_rows.round());
            let part = |matrix: BankMatrix| {
                (matrix.format, each as usize, experts * matrix.bytes() as f64)
            };
            parts.extend(bank.matrices.map(part));
        }
        parts.sort_unstable_by_key(|&(format, rows, _)| (format.id(), rows));
        let time_s = |same: &[(Format, usize, f64)]| {
            same.iter().map(|part| part.2).sum::<f64>() / self.product_rate(same[0].0, same[0].1)
        };
        parts.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).map(time_s).sum()
    }

    /// The bytes of weights a second, in a product with so many rows.
    pub fn product_rate(&mut self, format: Format, rows: usize) -> f64 {
        const WIDTH: usize = 2048;
        const COLUMNS: usize = 64;
        let (rows, passes) = (rows.min(PROBE_ROWS), (rows as f64 / PROBE_ROWS as f64).max(1.0));
        let (values, mut rounded) = (vec![0.5; rows * WIDTH], Activations::new(rows, WIDTH));
        (0..rows).for_each(|row| rounded.set_row(row, &values[..WIDTH]));
        let input = match format.is_quantized() {
            true => Input::Quantized(&rounded),
            false => Input::Float { values: &values, stride: WIDTH },
        };
        self.rate(COLUMNS * format.bytes(WIDTH), |bytes| {
            let (weights, mut out) =
                (WeightRows { format, bytes, width: WIDTH }, [0.0; PROBE_ROWS * COLUMNS]);
            product(weights, input, Rows::Range(0..rows), Output::new(&mut out, COLUMNS));
            black_box(&out);
        }) / passes
    }
}
