//! The time that a step takes, given the bytes that it reads.

use super::hardware::DiskRate;
use super::{Hardware, Placement, Traffic};
use crate::backend::cuda::{LANE_INPUTS, OverflowProduct, Rates, overflow_products};
use crate::engine::Options;
use crate::error::Result;
use crate::formats::{Format, suits_lane};
use crate::plan::{Op, Plan};

/// What an op takes on a GPU beyond the time to read its weights.
const OP_LATENCY_S: f64 = 2.8e-6;
/// The share of a long copy's rate at which decode reads weights. The two are fitted to an H100.
const GPU_READ_SHARE: f64 = 0.8;
/// The same on the CPU, where threads join after each op and prefetching starts afresh.
const CPU_OP_S: f64 = 12e-6;
/// What each further row adds to a product on a GPU, against reading its weights.
const GPU_ROW_COST: f64 = 0.3;
/// A layer's few misses seldom split evenly between the bus and the CPU lane.
const LANE_EFFICIENCY: f64 = 0.6;
/// Where the lane takes nearly all misses, it loses only its handovers and the few that are staged.
const LONE_LANE_EFFICIENCY: f64 = 0.8;
/// The card and the host change over for each op that has a matrix in RAM.
const HANDOVER_S: f64 = 30e-6;
/// What the bus adds to a CPU that waits for RAM: all its rate on a server, and little on a desktop.
const BUS_BESIDE_LANE: f64 = 0.5;
/// The multiplications that tensor cores get through in a prefill, for each byte a second of VRAM.
/// It is fitted to an H100, and dp4a is assumed to do a quarter.
const TENSOR_PRODUCTS_PER_BYTE: f64 = 20.0;
/// The same in a model without experts, whose large matrices each meet every row.
const DENSE_PRODUCTS_PER_BYTE: f64 = 36.0;
/// Where VRAM is faster than this for each multiprocessor, as an H200's is, arithmetic gains nothing.
const MULTIPROCESSOR_BYTES_PER_S: f64 = 23e9;
/// In a prefill the drive, the bus and the arithmetic overlap, but for this share of the lesser.
const UNHIDDEN_SHARE: f64 = 0.3;
/// The share of its sequential rate that a drive gives to a layer's few misses.
const BURST_SHARE: f64 = 0.9;
/// The share of the lesser of decode's arithmetic and its reads that look-ahead hides in the other.
const GUESSED_SHARE: f64 = 0.5;
/// What attention and the other ops add to the products of a prefill on the CPU.
const CPU_PREFILL_FACTOR: f64 = 1.15;

pub struct Timing<'a> {
    pub plan: &'a Plan,
    pub placement: &'a Placement,
    pub hardware: &'a Hardware,
    pub options: &'a Options,
    pub disk: Option<DiskRate>,
    pub gpu: Option<Rates>,
}

/// Weights of one format, each of which meets `rows` rows.
struct Product {
    format: Format,
    rows: f64,
    bytes: f64,
}

impl Timing<'_> {
    pub fn decode_s(&self, traffic: &Traffic, rows: usize) -> Result<f64> {
        let compute_s = match self.gpu {
            Some(rates) => self.gpu_decode_s(rates, traffic, rows)?,
            None => self.cpu_s(&self.products(traffic, rows, rows))?,
        };
        // Only the reads that were guessed can start before their layer's router has run.
        let disk_s = self.disk_s(traffic) / BURST_SHARE;
        let hidden = if self.options.look_ahead > 0 { GUESSED_SHARE } else { 0.0 };
        Ok(compute_s + disk_s - hidden * compute_s.min(disk_s))
    }

    /// A prompt of so many `tokens`, with the `traffic` of one chunk and the drive's time for all.
    pub fn prefill_s(&self, traffic: &Traffic, tokens: usize, disk_s: f64) -> Result<f64> {
        let rows = self.placement.budget.shape.batch;
        let products = self.products(traffic, rows, 1);
        let (compute_s, bus_s) = match self.gpu.zip(self.placement.roles.as_ref()) {
            Some((rates, roles)) => {
                let count: f64 = products.iter().map(Product::multiplications).sum();
                let traits = roles.main_device().traits;
                let fed = traits.multiprocessors as f64 * MULTIPROCESSOR_BYTES_PER_S;
                let share = if traits.tensor_cores { 1.0 } else { 0.25 }
                    * (fed / rates.vram_bytes_per_s).min(1.0);
                let per_byte = match self.plan.banks.is_empty() {
                    true => DENSE_PRODUCTS_PER_BYTE,
                    false => TENSOR_PRODUCTS_PER_BYTE,
                };
                let vram_bytes = traffic.total_bytes().max(count / (share * per_byte));
                let [_, in_ram, on_disk] = traffic.expert_bytes;
                let outside = self.placement.overflow_bytes() as f64 + in_ram + on_disk;
                let bus_bytes = if self.placement.is_unified() { 0.0 } else { outside };
                (self.kernels_s(rates, vram_bytes), bus_bytes / rates.bus_bytes_per_s)
            }
            None => (CPU_PREFILL_FACTOR * self.cpu_s(&products)?, 0.0),
        };
        let compute_s = compute_s + self.deeper_s(rows, (tokens - rows) / 2)?;
        let [compute_s, bus_s] = [compute_s, bus_s].map(|s| s * tokens as f64 / rows as f64);
        let longest_s = compute_s.max(bus_s).max(disk_s);
        Ok(longest_s + UNHIDDEN_SHARE * (compute_s + bus_s + disk_s - longest_s))
    }

    pub fn disk_s(&self, traffic: &Traffic) -> f64 {
        self.disk.map_or(0.0, |(rate, _)| traffic.expert_bytes[2] / rate)
    }

    /// The rows that each expert that is read serves.
    fn expert_rows(&self, traffic: &Traffic, rows: usize) -> f64 {
        let picked_bytes = (rows * self.plan.expert_bytes_per_token()) as f64;
        (picked_bytes / traffic.expert_bytes.iter().sum::<f64>().max(1.0)).max(1.0)
    }

    /// Those of a step in which `head_rows` of the rows get logits.
    fn products(&self, traffic: &Traffic, rows: usize, head_rows: usize) -> Vec<Product> {
        let (plan, expert_rows) = (self.plan, self.expert_rows(traffic, rows));
        let matmuls = plan.ops.iter().flat_map(|op| match op {
            Op::Matmul(matmul) => &matmul.products[..],
            _ => &[],
        });
        let dense = matmuls.map(|product| plan.tensor(product.linear.weight)).map(|tensor| {
            let rows = if tensor.rows == plan.logits().width { head_rows } else { rows };
            Product { format: tensor.format, rows: rows as f64, bytes: tensor.bytes() as f64 }
        });
        let routed = plan.visited_banks().flat_map(|bank| {
            let experts = (rows * bank.top_k) as f64 / expert_rows;
            bank.matrices.map(|matrix| Product {
                format: matrix.format,
                rows: expert_rows,
                bytes: experts * matrix.bytes() as f64,
            })
        });
        dense.chain(routed).collect()
    }

    fn product_rate(&self, format: Format, rows: f64) -> Result<f64> {
        self.hardware.product_rate(self.placement, format, rows.round() as usize)
    }

    fn cpu_s(&self, products: &[Product]) -> Result<f64> {
        let time_s = |it: &Product| Ok(it.bytes / self.product_rate(it.format, it.rows)?);
        Ok(products.iter().map(time_s).sum::<Result<f64>>()?
            + self.plan.ops.len() as f64 * CPU_OP_S)
    }

    fn kernels_s(&self, rates: Rates, vram_bytes: f64) -> f64 {
        vram_bytes / rates.vram_bytes_per_s + self.plan.ops.len() as f64 * OP_LATENCY_S
    }

    /// Disk reads aside.
    fn gpu_decode_s(&self, rates: Rates, traffic: &Traffic, rows: usize) -> Result<f64> {
        let Self { plan, placement, .. } = self;
        let [_, in_ram, on_disk] = traffic.expert_bytes;
        let row_bytes = rows * (plan.dense_bytes() + plan.expert_bytes_per_token());
        let further_bytes = GPU_ROW_COST * (row_bytes as f64 - traffic.total_bytes());
        let overflow_bytes = placement.decode_overflow_bytes(self.options.depth) as f64;
        let vram_bytes = traffic.total_bytes() + further_bytes - overflow_bytes;
        let kernels_s =
            self.kernels_s(rates, vram_bytes / GPU_READ_SHARE) + self.overflow_s(rates, rows)?;
        if placement.is_unified() {
            return Ok(kernels_s);
        }
        let gate = plan.banks.first().map(|bank| bank.matrices[0]);
        let lane = match gate.filter(|gate| suits_lane(gate.format, gate.cols) && in_ram > 0.0) {
            Some(gate) if self.options.cpu_lane != Some(false) => {
                self.product_rate(gate.format, self.expert_rows(traffic, rows))?
            }
            _ => 0.0,
        };
        // Misses that are staged take the lane's threads, so the two rates no longer add up.
        let pinned = self.pinned_share(placement.budget.cache_bytes);
        let both = rates.bus_bytes_per_s + LANE_EFFICIENCY * lane;
        let staged = (LONE_LANE_EFFICIENCY * lane).max(rates.bus_bytes_per_s / 2.0);
        let ram_s = in_ram * (pinned / both + (1.0 - pinned) / staged);
        Ok(kernels_s + on_disk / rates.bus_bytes_per_s + ram_s)
    }

    /// Of so many bytes. A ceiling that only the system knows of cannot be foreseen.
    fn pinned_share(&self, bytes: usize) -> f64 {
        self.options.most_pinned.map_or(1.0, |most| (most.0 as f64 / bytes as f64).min(1.0))
    }

    /// The time of a decode step's products with dense matrices in RAM.
    fn overflow_s(&self, rates: Rates, rows: usize) -> Result<f64> {
        let Some(roles) = &self.placement.roles else { return Ok(0.0) };
        let (traits, place) = (roles.main_device().traits, (&roles.split(), &roles.vram.shape));
        let vram_bytes =
            roles.vram.dense_bytes + self.placement.idle_vram_bytes(self.options.depth);
        let products = overflow_products(traits, self.plan, place, vram_bytes);
        let has_lane = self.options.cpu_lane.unwrap_or(!self.placement.is_unified());
        let (bus, pinned) = (
            rates.bus_bytes_per_s,
            self.pinned_share(self.placement.decode_overflow_bytes(self.options.depth)),
        );
        let time_s = |product: &OverflowProduct| {
            let tensor = self.plan.tensor(product.weight);
            let rate = if has_lane && product.suits_lane && rows <= LANE_INPUTS {
                let lane = self.product_rate(tensor.format, rows as f64)?;
                let ram = self.product_rate(tensor.format, 1.0)? + pinned * BUS_BESIDE_LANE * bus;
                ram.min(lane + bus)
            } else {
                bus
            };
            Ok(tensor.bytes() as f64 / rate)
        };
        let ops = products.chunk_by(|a, b| a.op == b.op).count();
        Ok(products.iter().map(time_s).sum::<Result<f64>>()? + ops as f64 * HANDOVER_S)
    }
}

impl Product {
    fn multiplications(&self) -> f64 {
        self.rows * self.bytes * self.format.block_weights() as f64
            / self.format.block_bytes() as f64
    }
}
