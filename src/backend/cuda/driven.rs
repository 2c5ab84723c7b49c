//! Steps that the host drives: it reads each layer's picks, and streams the experts past them.
//!
//! This serves prefill, which reads each expert once for thousands of rows, and the rest of any
//! decode step for which the mailbox cannot be used.

use std::ops::Range;

use super::args::{Job, TILE_INPUTS};
use super::encode::{self, JobList};
use super::tiers::{Feed, Target, Tiers};
use super::{Gpu, Machine};
use crate::error::Result;
use crate::experts::{ExpertId, Tier};
use crate::plan::{Bank, Experts, Op, Plan};
use crate::sys::cuda::{Address, DeviceBuf, Event, HostBuf};

/// The most jobs and pairs that a layer has.
fn capacities(plan: &Plan, rows: usize) -> (usize, usize) {
    let most = |of: &dyn Fn(&Bank) -> usize| plan.banks.iter().map(of).max().unwrap_or(0);
    let pairs = most(&|bank| rows * bank.top_k);
    (most(&|bank| bank.experts) + pairs.div_ceil(TILE_INPUTS as usize), pairs)
}

/// One picked expert.
struct Demand {
    id: ExpertId,
    tier: Tier,
    /// In the list of pairs.
    entries: Range<usize>,
}

pub struct Driver {
    picks: Vec<f32>,
    pairs: Vec<u32>,
    host_jobs: HostBuf,
    device_pairs: DeviceBuf,
    device_jobs: DeviceBuf,
    /// The jobs that have not been launched, and the entries that they cover.
    jobs: Range<usize>,
    entries: Range<usize>,
    copied: Event,
    /// When each transit buffer has been used.
    used: [Event; 2],
}

/// What the launches of one [`Op::Experts`] have in common.
struct Layer<'a> {
    machine: &'a mut Machine,
    index: usize,
    op: &'a Experts,
    rows: usize,
    max_entries: usize,
}

impl Driver {
    pub fn vram_bytes(plan: &Plan, rows: usize) -> usize {
        let (jobs, pairs) = capacities(plan, rows);
        jobs * size_of::<Job>() + pairs * 4
    }

    pub fn new(gpu: &Gpu, plan: &Plan, rows: usize) -> Result<Self> {
        let (context, (jobs, pairs)) = (&gpu.context, capacities(plan, rows));
        Ok(Self {
            picks: vec![0.0; 2 * pairs],
            pairs: vec![0; pairs],
            host_jobs: HostBuf::new(context, jobs * size_of::<Job>())?,
            device_pairs: DeviceBuf::new(context, pairs * 4)?,
            device_jobs: DeviceBuf::new(context, jobs * size_of::<Job>())?,
            jobs: 0..0,
            entries: 0..0,
            copied: Event::new(context)?,
            used: [Event::new(context)?, Event::new(context)?],
        })
    }

    /// Queues the trunk from op `first` on.
    pub fn run(
        &mut self,
        machine: &mut Machine,
        tiers: &mut Tiers,
        feed: &mut Feed,
        mut first: usize,
        rows: usize,
    ) -> Result<()> {
        let plan = machine.plan.clone();
        for (index, op) in plan.ops[..plan.head_start].iter().enumerate().skip(first) {
            let Op::Experts(op) = op else { continue };
            machine.queue_ops(rows, first..index)?;
            machine.queue(rows, |encoder| encoder.convert_inputs(index))?;
            let path = machine.main().scratch(rows).path;
            let max_entries = encode::max_entries(plan.bank(op.bank), &path);
            let mut layer = Layer { machine, index, op, rows, max_entries };
            let demands = self.sort(&layer, tiers)?;
            let ids = demands.iter().map(|demand| demand.id);
            tiers.protect(ids.clone(), true);
            let streamed = self.stream(&mut layer, tiers, feed, &demands);
            tiers.protect(ids, false);
            streamed.and(feed.end(tiers))?;
            machine.queue(rows, |encoder| encoder.combine(index, op, None))?;
            first = index + 1;
        }
        machine.queue_ops(rows, first..plan.head_start)
    }

    /// Lists the pairs by expert: those in VRAM first, then those in RAM, each in file order.
    fn sort(&mut self, layer: &Layer, tiers: &mut Tiers) -> Result<Vec<Demand>> {
        let (op, stream) = (layer.op, &layer.machine.main().gpu.stream);
        let Bank { experts, top_k, .. } = *layer.machine.plan.bank(op.bank);
        let picks = &mut self.picks[..layer.rows * op.picks.width];
        stream.download(layer.machine.main().scratch(layer.rows).input(op.picks).floats, picks)?;
        let picked = picks
            .chunks_exact(2 * top_k)
            .flat_map(|row| &row[..top_k])
            .map(|&expert| expert as usize);

        let mut counts = vec![0; experts];
        picked.clone().for_each(|expert| counts[expert] += 1);
        let demand = |(expert, &count): (usize, &usize)| {
            let id = tiers.catalog().id(op.bank, expert);
            (count > 0).then(|| Demand { id, tier: tiers.tier(id), entries: 0..count })
        };
        let mut demands: Vec<Demand> = counts.iter().enumerate().filter_map(demand).collect();
        demands.sort_by_key(|demand| demand.tier as u8);
        let (mut next, mut end) = (counts, 0);
        for demand in &mut demands {
            demand.entries = end..end + demand.entries.len();
            (next[tiers.catalog().locate(demand.id).1], end) = (end, demand.entries.end);
            tiers.count(demand.id, demand.tier, demand.entries.len(), layer.rows);
        }
        for (pair, expert) in picked.enumerate() {
            self.pairs[next[expert]] = pair as u32;
            next[expert] += 1;
        }
        stream.upload(&self.device_pairs, 0, &self.pairs[..end])?;
        (self.jobs, self.entries) = (0..0, 0..0);
        Ok(demands)
    }

    fn stream(
        &mut self,
        layer: &mut Layer,
        tiers: &mut Tiers,
        feed: &mut Feed,
        demands: &[Demand],
    ) -> Result<()> {
        let (cached, missing) =
            demands.split_at(demands.partition_point(|demand| demand.tier == Tier::Vram));
        feed.begin(tiers, missing.iter().map(|demand| demand.id));
        tiers.store.drop_guesses(layer.op.bank);
        for demand in cached {
            self.add(layer, tiers, demand, tiers.address(demand.id).expect("it is protected"))?;
        }
        self.launch(layer)?;

        // A prompt leaves the cache as it is, apart from filling free slots.
        let evict = !layer.machine.main().scratch(layer.rows).path.bulk;
        let slots = tiers.transit_slots(demands[0].id).max(1);
        for (turn, group) in missing.chunks(slots).enumerate() {
            let buffer = turn % 2;
            if turn >= 2 {
                feed.stream.wait_for(&self.used[buffer])?;
            }
            let copy = |slot: usize| {
                feed.copy_next(tiers, Target { evict, transit: buffer * slots + slot })
            };
            let addresses = (0..group.len()).map(copy).collect::<Result<Vec<_>>>()?;
            feed.stream.record(&self.copied)?;
            layer.machine.main().gpu.stream.wait_for(&self.copied)?;
            for (demand, address) in group.iter().zip(addresses) {
                self.add(layer, tiers, demand, address)?;
            }
            self.launch(layer)?;
            layer.machine.main().gpu.stream.record(&self.used[buffer])?;
        }
        Ok(())
    }

    /// Adds a job for each tile of an expert's rows.
    fn add(
        &mut self,
        layer: &mut Layer,
        tiers: &Tiers,
        demand: &Demand,
        slot: Address,
    ) -> Result<()> {
        let matrices = tiers.catalog().offsets(demand.id).map(|offset| slot + offset as u64);
        for first in demand.entries.clone().step_by(TILE_INPUTS as usize) {
            let count = (demand.entries.end - first).min(TILE_INPUTS as usize);
            if self.entries.len() + count > layer.max_entries {
                self.launch(layer)?;
            }
            let job = Job { matrices, first: self.entries.len() as i32, count: count as i32 };
            // SAFETY: a job is plain numbers, and queued copies read only the jobs before this one.
            unsafe { self.host_jobs.items()[self.jobs.end] = job };
            self.jobs.end += 1;
            self.entries.end += count;
        }
        Ok(())
    }

    fn launch(&mut self, layer: &mut Layer) -> Result<()> {
        if self.jobs.is_empty() {
            return Ok(());
        }
        let (offset, bytes) =
            (self.jobs.start * size_of::<Job>(), self.jobs.len() * size_of::<Job>());
        let list = JobList {
            jobs: self.device_jobs.at(offset, bytes),
            count: self.jobs.len(),
            pairs: self.device_pairs.at(4 * self.entries.start, 4 * self.entries.len()),
            entries: self.entries.len(),
        };
        (self.jobs.start, self.entries.start) = (self.jobs.end, self.entries.end);
        // A kernel copies the jobs, as the copy engine has experts queued for milliseconds.
        let from = self.host_jobs.address() + offset as u64;
        layer.machine.queue(layer.rows, |encoder| {
            encoder.copy(from, list.jobs, bytes)?;
            encoder.expert_products(layer.index, layer.op, list)
        })
    }
}
