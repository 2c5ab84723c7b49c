//! Dense matrices that do not fit in VRAM, and lie in RAM.
//!
//! In decode the CPU lane multiplies most of a matrix's rows where they lie, and the others cross
//! the bus ahead of their turn. In prefill all do. A step's graph is cut at each such op and the
//! host goes on from there, so no kernel waits for it.

mod balance;
mod borrowing;
mod choice;
mod lane;
mod ring;

use std::sync::Arc;
use std::time::Instant;

pub use self::choice::{choose, fixed_bytes};
pub use self::lane::DenseLane;

use self::balance::Balance;
use self::borrowing::Borrowing;
use self::lane::Job;
use self::ring::{Piece, Ring};
use super::card::Card;
use super::encode::{Encoder, HostProduct, HostProducts};
use super::gpu::Launch;
use super::host_memory::{HostMemory, SharedWorkers};
use super::resident::{HostWeights, Resident, padded};
use super::{Machine, Options, Split, StepSize, Traits};
use crate::backend::{Block, Phase};
use crate::error::Result;
use crate::experts::Usage;
use crate::formats::Format;
use crate::plan::{MAX_PRODUCTS, Matmul, Op, Plan, Product, StateShape, Value, Weight};
use crate::sys::buffer::Buffer;
use crate::sys::cuda::{DeviceBuf, Event, HostBuf};

/// With more inputs than this, the lane's share would be too small to pay for its handover.
pub const LANE_INPUTS: usize = 64;
/// The most sums that a piece or the lane has of one matrix.
const MOST_SUMS: usize = 1 << 20;
/// The lane's rows start on a multiple of this.
const ROW_GRAIN: usize = 16;

/// Every product of the plan, with the index of its op.
fn products(plan: &Plan) -> impl Iterator<Item = (usize, &Matmul, &Product)> {
    let matmuls = plan.ops.iter().enumerate().filter_map(|(index, op)| match op {
        Op::Matmul(op) => Some((index, op)),
        _ => None,
    });
    matmuls.flat_map(|(index, op)| op.products.iter().map(move |product| (index, op, product)))
}

/// Of the matrices that cross the bus in one piece. The head runs only in decode, where rows can.
fn largest_bytes(plan: &Plan) -> usize {
    let piece_bytes = |(index, op, product): (usize, &Matmul, &Product)| {
        let tensor = plan.tensor(product.linear.weight);
        let is_whole = index < plan.head_start || tensor.cols != op.x.width;
        padded(if is_whole { tensor.bytes() } else { ROW_GRAIN * tensor.row_bytes() })
    };
    products(plan).map(piece_bytes).max().unwrap_or(0)
}

fn most_sums(plan: &Plan, shape: &StateShape) -> usize {
    let widest = products(plan).map(|(.., product)| product.out.width).max().unwrap_or(0);
    (shape.decode_rows * widest).min(MOST_SUMS)
}

/// What the ring and a piece's sums take of the weights' VRAM, if any matrix overflows.
pub fn staging_bytes(plan: &Plan, shape: &StateShape) -> usize {
    2 * largest_bytes(plan) + 4 * most_sums(plan, shape)
}

/// A product whose matrix lies in RAM.
pub struct OverflowProduct {
    pub op: usize,
    pub weight: Weight,
    /// Whether the CPU lane can have a share of it in decode.
    pub suits_lane: bool,
}

/// Those of a main card with so much VRAM for weights.
pub fn overflow_products(
    traits: Traits,
    plan: &Plan,
    (split, shape): (&Split, &StateShape),
    vram_bytes: usize,
) -> Vec<OverflowProduct> {
    let chosen = choose(traits, plan, (&split.share(plan, 0), shape), vram_bytes);
    let in_ram = products(plan).filter(|(.., product)| chosen.contains(&product.linear.weight));
    let describe = |(index, op, product): (usize, &Matmul, &Product)| {
        let weight = product.linear.weight;
        OverflowProduct {
            op: index,
            weight,
            suits_lane: DenseLane::can_run(plan.tensor(weight), op.x),
        }
    };
    in_ram.map(describe).collect()
}

/// One use of a matrix.
#[derive(Clone, Copy)]
struct Matrix {
    weight: Weight,
    op: usize,
    out: Value,
    format: Format,
    /// In RAM.
    offset: usize,
    row_bytes: usize,
    is_block_diagonal: bool,
    suits_lane: bool,
    /// In the present step, these first rows cross the bus.
    bus_rows: usize,
}

/// How far the present step has come.
#[derive(Clone, Copy)]
struct Cursor {
    size: StepSize,
    /// The first matrix of the op that should come next.
    due: usize,
    /// The first row that has not been sent, and its matrix.
    matrix: usize,
    row: usize,
}

/// Fields are dropped in this order, users before what they use.
pub struct Overflow {
    ring: Ring,
    memory: HostMemory,
    weights: Buffer,
    /// In the order of their use: all that have a copy in RAM, and those that are only there now.
    all_matrices: Vec<Matrix>,
    matrices: Vec<Matrix>,
    borrowing: Borrowing,
    /// Of the borrowers, in the last decode step.
    residency: Vec<bool>,
    cursor: Option<Cursor>,
    /// Where the present prefill step stops: before the head, or after the one layer that it runs.
    end_op: usize,
    piece_bytes: usize,
    most_sums: usize,
    piece_sums: DeviceBuf,
    lane: Option<LaneState>,
    usage: Arc<Usage>,
    /// The last ones, kept so that a step allocates nothing.
    launches: Vec<Launch>,
}

struct LaneState {
    products: DenseLane,
    workers: SharedWorkers,
    /// Whether it takes half of the rows even where that is slower.
    forced: bool,
    /// By the number of inputs, less one.
    balances: Vec<Balance>,
    halted: HostBuf,
    inputs: HostBuf,
    sums: HostBuf,
    sent: Event,
}

impl Overflow {
    /// `None` if every weight is in VRAM.
    pub fn new(
        machine: &mut Machine,
        workers: &SharedWorkers,
        usage: &Arc<Usage>,
        options: &Options,
    ) -> Result<Option<Self>> {
        let (plan, card) = (&*machine.plan, &mut machine.cards[0]);
        let Some(HostWeights { mut bytes, chosen }) = card.resident.host.take() else {
            return Ok(None);
        };
        let matrix = |(index, op, product): (usize, &Matmul, &Product)| {
            let (weight, tensor) = (product.linear.weight, plan.tensor(product.linear.weight));
            Some(Matrix {
                weight,
                op: index,
                out: product.out,
                format: tensor.format,
                offset: chosen.iter().find(|it| it.0 == weight)?.1,
                row_bytes: tensor.row_bytes(),
                is_block_diagonal: tensor.cols != op.x.width,
                suits_lane: DenseLane::can_run(tensor, op.x),
                bus_rows: 0,
            })
        };
        let matrices: Vec<Matrix> = products(plan).filter_map(matrix).collect();
        let (context, most_sums) = (&card.gpu.context, most_sums(plan, &options.shape));
        let mut lane = None;
        if options.lane != Some(false) && matrices.iter().any(|matrix| matrix.suits_lane) {
            let (rate, inputs) =
                (card.gpu.upload_bytes_per_s()?, options.shape.decode_rows.min(LANE_INPUTS));
            let widest = products(plan).map(|(_, op, _)| op.x.width).max().unwrap_or(0);
            lane = Some(LaneState {
                products: DenseLane::new(workers.lock().count()),
                workers: workers.clone(),
                forced: options.lane == Some(true),
                balances: (1..=inputs).map(|inputs| Balance::new(rate, inputs)).collect(),
                halted: HostBuf::new(context, 4)?,
                inputs: HostBuf::new(context, 4 * inputs * widest)?,
                sums: HostBuf::new(context, 4 * MAX_PRODUCTS * most_sums)?,
                sent: Event::new(context)?,
            });
        }
        card.resident.lane = lane.as_ref().map(|it| [it.inputs.address(), it.halted.address()]);
        let range = (bytes.as_mut_ptr(), bytes.len());
        let borrowing = Borrowing::new(plan, card, &chosen);
        Ok(Some(Self {
            ring: Ring::new(&card.gpu, 2 * largest_bytes(plan))?,
            // SAFETY: a buffer starts on a page, and ours is dropped after this.
            memory: unsafe {
                HostMemory::new(context, range, workers.clone(), "the dense weights")
            },
            all_matrices: matrices.clone(),
            matrices,
            residency: borrowing.residency().collect(),
            borrowing,
            cursor: None,
            end_op: 0,
            piece_bytes: largest_bytes(plan),
            most_sums,
            piece_sums: DeviceBuf::new(context, 4 * most_sums)?,
            lane,
            usage: Arc::clone(usage),
            weights: bytes,
            launches: Vec::new(),
        }))
    }

    /// Not at load, as every model must first have made the pinned buffers that it cannot do without.
    pub fn pin_some(&mut self) -> bool {
        self.memory.pin_some()
    }

    /// Returns whether decode's graphs are out of date, as matrices have moved since they last ran.
    pub fn begin_step(&mut self, card: &mut Card, phase: Phase, end_op: usize) -> Result<bool> {
        while self.pin_some() {}
        self.end_op = end_op;
        self.borrowing.begin_step(phase).for_each(|it| card.resident.relocate(it.weight, None));
        let copied: Result<()> = self.borrowing.due().try_for_each(|it| {
            // SAFETY: dense weights never change, and the memory's owner is not using it.
            unsafe { self.memory.upload(&card.gpu.stream, it.bytes.clone(), it.address) }?;
            card.resident.relocate(it.weight, Some(it.address));
            self.usage.dense_upload_bytes.add(it.bytes.len());
            it.is_resident = true;
            Ok(())
        });
        self.list_matrices(&card.resident);
        copied?;
        let has_moved = phase == Phase::Decode
            && !self.borrowing.residency().eq(self.residency.iter().copied());
        if has_moved {
            self.residency.clear();
            self.residency.extend(self.borrowing.residency());
        }
        Ok(has_moved)
    }

    /// Gives a block its memory back at once, as it may be written before the next step.
    pub fn set_in_use(&mut self, resident: &mut Resident, block: Block, in_use: bool) {
        self.borrowing.set_in_use(block, in_use).for_each(|it| resident.relocate(it.weight, None));
        self.list_matrices(resident);
    }

    fn list_matrices(&mut self, resident: &Resident) {
        self.cursor = None;
        self.matrices.clear();
        self.matrices.extend(self.all_matrices.iter().filter(|it| resident.in_host(it.weight)));
    }

    /// Queues an op's products with matrices in RAM, and computes the lane's rows. `phase` is the
    /// step's, for the profile.
    pub fn run(&mut self, machine: &mut Machine, phase: Phase, op: &HostProducts) -> Result<()> {
        let first = self.matrices.iter().position(|matrix| matrix.out == op.products[0].out);
        let (first, size) = (first.expect("the product's matrix is in RAM"), op.size);
        let mut cursor = self.cursor.take().filter(|it| (it.size, it.due) == (size, first));
        let cursor = cursor.get_or_insert_with(|| {
            self.ring.clear();
            Cursor { size, due: first, matrix: first, row: 0 }
        });
        if let Some(lane) = self.lane.as_ref().filter(|_| op.sends_input) {
            machine.main().gpu.stream.record(&lane.sent)?;
        }
        self.send_ahead(cursor)?;
        for (matrix, product) in (first..).zip(&op.products) {
            while cursor.matrix <= matrix
                || self.ring.oldest().is_some_and(|it| it.matrix == matrix)
            {
                match self.ring.oldest() {
                    Some(_) => self.multiply_piece(machine, phase, op, product)?,
                    None => self.send_ahead(cursor)?,
                }
            }
        }
        if op.sends_input {
            self.send_ahead(cursor)?;
            self.run_lane(machine, phase, op, first)?;
        }
        self.cursor = Some(Cursor { due: first + op.products.len(), ..*cursor });
        Ok(())
    }

    /// Queues copies until the ring is full, or the step has no more.
    fn send_ahead(&mut self, cursor: &mut Cursor) -> Result<()> {
        let (size, end_op) = (cursor.size, self.end_op);
        let is_due = |matrix: &Matrix| size.phase == Phase::Decode || matrix.op < end_op;
        while self.matrices.get(cursor.matrix).is_some_and(is_due) {
            if cursor.row == 0 {
                self.matrices[cursor.matrix].bus_rows =
                    self.bus_rows(&self.matrices[cursor.matrix], size);
            }
            let matrix @ &Matrix { offset, row_bytes, bus_rows, .. } =
                &self.matrices[cursor.matrix];
            let most = match matrix.goes_whole(size) {
                true => bus_rows,
                false => ((self.piece_bytes - 16) / row_bytes).min(self.most_sums / size.rows),
            };
            let rows = cursor.row..bus_rows.min(cursor.row + most);
            if !rows.is_empty() {
                let bytes = offset + rows.start * row_bytes..offset + rows.end * row_bytes;
                let piece = Piece { matrix: cursor.matrix, rows: rows.clone() };
                if !self.ring.push(piece, &mut self.memory, bytes.clone())? {
                    break;
                }
                self.usage.dense_upload_bytes.add(bytes.len());
            }
            (cursor.matrix, cursor.row) = match rows.end == bus_rows {
                true => (cursor.matrix + 1, 0),
                false => (cursor.matrix, rows.end),
            };
        }
        Ok(())
    }

    fn bus_rows(&self, matrix: &Matrix, size: StepSize) -> usize {
        let rows = matrix.out.width;
        let is_shared =
            matrix.suits_lane && size.phase == Phase::Decode && size.rows <= LANE_INPUTS;
        let Some(lane) = self.lane.as_ref().filter(|_| is_shared) else { return rows };
        let bytes = matrix.offset..matrix.offset + rows * matrix.row_bytes;
        let share = match lane.forced {
            true => 0.5,
            false => lane.balances[size.rows - 1].bus_share(self.memory.staging_byte_s(bytes)),
        };
        let wanted = (share * rows as f64) as usize / ROW_GRAIN * ROW_GRAIN;
        wanted.max(rows.saturating_sub(self.most_sums / size.rows))
    }

    fn multiply_piece(
        &mut self,
        machine: &mut Machine,
        phase: Phase,
        op: &HostProducts,
        product: &HostProduct,
    ) -> Result<()> {
        let weights = self.ring.await_oldest(&machine.main().gpu)?;
        let Piece { matrix, rows } = self.ring.oldest().expect("it was awaited");
        encode(machine, op.size, &mut self.launches, |encoder| {
            match self.matrices[*matrix].goes_whole(op.size) {
                true => encoder.whole_product(op, product, weights),
                false => {
                    let sums = self.piece_sums.address();
                    encoder.partial_product(op, product, weights, rows.len(), sums)?;
                    encoder.finish_sums(op, product, rows.clone(), sums)
                }
            }
        })?;
        machine.submit(0, phase, &self.launches)?;
        self.ring.release_oldest(&machine.main().gpu)
    }

    fn run_lane(
        &mut self,
        machine: &mut Machine,
        phase: Phase,
        op: &HostProducts,
        first: usize,
    ) -> Result<()> {
        let (lane, inputs) = (self.lane.as_mut().expect("an input is sent to it"), op.size.rows);
        let matrices = &self.matrices[first..][..op.products.len()];
        let jobs: [Option<Job>; MAX_PRODUCTS] = std::array::from_fn(|at| {
            let &Matrix { out, format, offset, row_bytes, bus_rows, .. } = matrices.get(at)?;
            let bytes = &self.weights[offset..][bus_rows * row_bytes..out.width * row_bytes];
            let (strands, first_sum) = (op.products[at].strands, at * self.most_sums);
            (!bytes.is_empty()).then_some(Job { format, bytes, strands, first_sum })
        });
        encode(machine, op.size, &mut self.launches, |encoder| {
            for ((job, matrix), product) in jobs.iter().zip(matrices).zip(&op.products) {
                let Some(job) = job else { continue };
                let sums = lane.sums.address() + 4 * job.first_sum as u64;
                encoder.finish_sums(op, product, matrix.bus_rows..matrix.out.width, sums)?;
            }
            Ok(())
        })?;
        // The driver's own wait would keep a core from the experts' lane.
        while !lane.sent.is_reached()? {
            std::thread::yield_now();
        }
        // SAFETY: the card has written its input, and is past the last op's sums. Nothing that is
        // queued uses these buffers.
        let (halted, x, sums) =
            unsafe { (lane.halted.items::<i32>()[0], lane.inputs.items(), lane.sums.items()) };
        let bytes: usize = jobs.iter().flatten().map(|job| job.bytes.len()).sum();
        if halted != 0 || bytes == 0 {
            return Ok(());
        }
        let (mut workers, width) = (lane.workers.lock(), op.x.width as usize);
        let start = Instant::now();
        lane.products.run(&mut workers, (&x[..inputs * width], width), &jobs, sums);
        let (time, balance) = (start.elapsed(), &mut lane.balances[inputs - 1]);
        drop(workers);
        balance.record_lane(bytes, time);
        if matrices.iter().any(|matrix| matrix.suits_lane && matrix.bus_rows > 0) {
            balance.record_bus(self.ring.is_caught_up()?);
        } else if !self.memory.pieces.is_refused() {
            balance.record_bus(true);
        }
        self.usage.dense_lane_bytes.add(bytes);
        if let Some(profile) = &mut machine.profile {
            profile.record(phase, "dense products on the CPU", time, bytes);
        }
        machine.submit(0, phase, &self.launches)
    }
}

/// Replaces `launches`, in the memory that they had.
fn encode(
    machine: &mut Machine,
    size: StepSize,
    launches: &mut Vec<Launch>,
    build: impl FnOnce(&mut Encoder) -> Result<()>,
) -> Result<()> {
    machine.cards[0].gpu.recycle(launches);
    *launches = machine.encode_on(0, size, None, |encoder| {
        std::mem::swap(&mut encoder.launches, launches);
        build(encoder)
    })?;
    Ok(())
}

impl Matrix {
    /// Whether one launch writes all its outputs, as if it were resident.
    fn goes_whole(&self, size: StepSize) -> bool {
        size.phase == Phase::Prefill || self.is_block_diagonal
    }
}
