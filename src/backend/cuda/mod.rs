//! The CUDA back end.
//!
//! `encode` turns ops into launches. A decode step replays them as a graph (`graphs`), and a
//! prefill step is driven layer by layer (`driven`). `tiers` knows where each expert is.
//! With several cards, `split` says which runs what, and a step is a chain of `segments`.

mod card;
mod carried;
mod driven;
mod encode;
mod gpu;
mod graphs;
mod host_memory;
mod inputs;
mod logits;
mod machine;
mod ngrams;
mod overflow;
mod resident;
mod scratch;
mod segments;
mod split;
mod states;
mod tiers;
mod transfers;
mod vision;
mod watchdog;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
mod args {
    include!(concat!(env!("OUT_DIR"), "/kernel_args.rs"));
}

use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

pub use gpu::{Gpu, Rates, Traits};
pub use overflow::{LANE_INPUTS, OverflowProduct, overflow_products};
pub use resident::{SectionBytes, dense_bytes, section_bytes};
pub use split::Split;
pub use transfers::Transfers;
pub use vision::{CudaVision, Keeps};
pub use watchdog::Limits;

use self::card::Card;
use self::driven::Driver;
use self::graphs::{Declined, GraphKey, Graphs};
use self::host_memory::{HostMemory, SharedWorkers};
use self::inputs::{Inputs, rows_of};
use self::machine::{Machine, StepSize};
use self::ngrams::NgramFeed;
use self::overflow::Overflow;
use self::scratch::head_rows;
use self::states::{PageTables, States};
use self::tiers::{Feed, Spare, Staging, Tiers, Warm};
use self::watchdog::Misses;
use super::ngrams::NgramRows;
use super::{
    Backend, Block, Carry, Draw, PageId, Phase, Profile, SlotId, Span, Step, Wanted, with_rows,
};
use crate::backend::weights::Loan;
use crate::error::{Error, Result};
use crate::experts::{Catalog, Pool, Store};
use crate::gguf::Gguf;
use crate::plan::{BlockLayout, Layer, Op, Plan, StateId, StateShape, Weight};
use crate::util::Progress;

#[derive(Clone, Debug)]
pub struct Options {
    pub shape: StateShape,
    /// Dense weights beyond this stay in host memory.
    pub dense_vram_bytes: usize,
    pub cache_bytes: usize,
    /// Whether decode reads experts where they lie in the host cache, as suits unified memory.
    pub in_place: bool,
    pub split: Split,
    pub threads: usize,
    /// `None` uses the CPU lane where it is faster.
    pub lane: Option<bool>,
    /// Without it, the host drives every step in which an expert could be missing.
    pub mailbox: bool,
    pub profile: bool,
}

/// The memory that the back end takes, the expert caches aside.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub dense_bytes: usize,
    /// If they do not all fit: the part that cannot lie in RAM, and the VRAM that the rest passes through.
    pub fixed_bytes: usize,
    pub staging_bytes: usize,
    pub state_bytes: usize,
    pub scratch_bytes: usize,
    /// The part of that which decode leaves idle.
    pub prefill_scratch_bytes: usize,
    /// Needed unless every expert is in VRAM.
    pub transit_bytes: usize,
    /// Needed beside a resident set.
    pub spare_bytes: usize,
    pub host_bytes: usize,
}

/// Fields are dropped in this order, users before what they use.
pub struct Cuda {
    graphs: Option<Graphs>,
    driver: Driver,
    feed: Feed,
    tiers: Arc<Mutex<Tiers>>,
    warm: Warm,
    machine: Machine,
    page_tables: PageTables,
    serial: u32,
    last: StepSize,
    /// The rows of the last step whose logits the head holds.
    headed: Range<usize>,
}

impl Cuda {
    /// With all of the plan on one card.
    pub fn footprint(traits: Traits, plan: &Plan, shape: StateShape) -> Footprint {
        let layouts = card::layouts(traits, plan, shape, &Split::default().share(plan, 0));
        let layout_bytes: usize = layouts.iter().map(|layout| layout.bytes).sum();
        let catalog = Catalog::new(&plan.banks);
        Footprint {
            dense_bytes: resident::dense_bytes(plan),
            fixed_bytes: overflow::fixed_bytes(plan),
            staging_bytes: overflow::staging_bytes(plan, &shape),
            state_bytes: BlockLayout::of_all(plan, &shape).bytes(shape.reserved),
            scratch_bytes: layout_bytes
                + Driver::vram_bytes(plan, &shape)
                + Graphs::vram_bytes(plan, &shape)
                + inputs::header_bytes(shape.step_rows())
                + shape.step_rows() * size_of::<args::RowPlace>()
                + States::table_bytes(&shape),
            prefill_scratch_bytes: layouts.get(Phase::Prefill as usize).map_or(0, |it| it.bytes),
            transit_bytes: 2 * tiers::transit_buffer_bytes(&catalog),
            spare_bytes: Spare::list_bytes(&catalog),
            host_bytes: Inputs::host_bytes(plan, shape.step_rows()) + Staging::bytes(&catalog),
        }
    }

    /// The RAM that must be pinned for a step's rows.
    pub fn pinned_row_bytes(plan: &Plan, split: &Split, shape: &StateShape) -> usize {
        Inputs::pinned_bytes(plan, shape.step_rows()) + Transfers::host_bytes(plan, split, shape)
    }

    /// Fails for a plan with a shape that the kernels do not take.
    pub fn check(traits: Traits, plan: &Plan, shape: StateShape) -> Result<()> {
        let mut obstacles = card::paths(traits, shape).flat_map(|path| {
            plan.ops.iter().filter_map(move |op| encode::obstacle(plan, op, &path))
        });
        obstacles.next().map_or(Ok(()), |obstacle| {
            Err(Error::new(format!("this model cannot run on a GPU: {obstacle}"))
                .cure("try --gpu off"))
        })
    }

    /// Reads the resident weights. If every expert fits in VRAM it reads those too, and otherwise
    /// starts to preload the hottest. `gpus` are the cards of the split, the main one first.
    pub fn new(
        gpus: Vec<Gpu>,
        gguf: &Gguf,
        plan: Arc<Plan>,
        store: Store,
        options: &Options,
    ) -> Result<Self> {
        gpus.iter().try_for_each(|gpu| Self::check(gpu.traits, &plan, options.shape))?;
        let gpu = &gpus[0];
        let catalog = store.catalog().clone();
        let resident = options.cache_bytes >= catalog.total_slot_bytes();
        let overflows = resident::dense_bytes(&plan) > options.dense_vram_bytes;
        let step_rows = options.shape.step_rows();
        let ngrams = NgramRows::open(gguf, &plan, step_rows, store.io(), resident && !overflows)?;
        let pool = Pool::new(&catalog, &catalog.slots_for(options.cache_bytes, false));
        let transit_buffer_bytes = if resident { 0 } else { tiers::transit_buffer_bytes(&catalog) };
        let states = gpus.iter().enumerate().map(|(card, gpu)| {
            let own = options.split.share(&plan, card).states(&plan);
            let layout = BlockLayout::new(&plan, &options.shape, own);
            let (cache, transit) =
                if card == 0 { (pool.bytes(), transit_buffer_bytes) } else { (0, 0) };
            States::new(gpu, layout, options.shape, cache, 2 * transit)
        });
        let states = states.collect::<Result<Vec<_>>>()?;
        let (cache, transit) = (states[0].cache_address(), states[0].transit_address());
        let mut tiers = Tiers::new(store, pool, cache, transit, transit_buffer_bytes);
        tiers.in_place = options.in_place;
        // With both lanes, this thread and the responder each poll while the other leads the workers.
        let both_lanes = !resident && overflows;
        let spared_threads = usize::from(both_lanes && options.threads > 8);
        let shared = SharedWorkers::new(options.threads - spared_threads)?;
        // SAFETY: the arena lives as long as the store, which every owner drops after the feed.
        let arena = unsafe {
            HostMemory::new(&gpu.context, tiers.store.arena(), shared.clone(), "the expert cache")
        };
        let mut feed = Feed::new(gpu, Rc::clone(&states[0].memory), arena)?;

        let driver = Driver::new(gpu, &plan, &options.shape)?;
        let mut machine =
            Machine::new(gpus.into_iter().zip(states).collect(), gguf, plan, options)?;
        machine.ngrams = ngrams.map(|rows| NgramFeed::new(rows, step_rows));
        // After the dense weights, which go up while they are read, so that the disk is never idle.
        if resident {
            let mut progress =
                Progress::bytes("loading experts", catalog.total_slot_bytes() as u64);
            let mut done = 0;
            feed.load(&mut tiers, &catalog.ids().collect::<Vec<_>>(), |id| {
                done += catalog.slot_bytes(id) as u64;
                progress.update(done);
            })?;
            feed.arena.retire();
        }
        machine.overflow = Overflow::new(&mut machine, &shared, tiers.store.usage(), options)?;
        if !resident {
            let held = tiers.store.arena().1 + options.cache_bytes;
            machine.misses =
                if held < catalog.total_slot_bytes() { Misses::Disk } else { Misses::Ram };
        }
        let has_mailbox = options.mailbox && !resident;
        // Only the mailbox can leave an expert to another card.
        for (card, &bytes) in machine.cards.iter_mut().zip(&options.split.spare_bytes) {
            if bytes > 0 && has_mailbox {
                card.spare = Some(Spare::load(&card.gpu, &mut tiers, bytes)?);
            }
        }
        // After the dense weights, which the first token cannot do without.
        let warm = Warm::start(&mut tiers);
        // Bound anew, so that a failure below still unpins the arena before it is unmapped.
        let (tiers, feed) = (Arc::new(Mutex::new(tiers)), feed);
        let arena = has_mailbox.then_some(&feed.arena);
        let graphs =
            (resident || has_mailbox).then(|| Graphs::new(&machine, gguf, &tiers, arena, options));
        Ok(Self {
            graphs: graphs.transpose()?,
            driver,
            feed,
            tiers,
            warm,
            machine,
            page_tables: PageTables::new(&options.shape),
            serial: 0,
            last: StepSize::decode(0),
            headed: 0..0,
        })
    }

    /// Readies the cards for these ops of a step, padded to so many rows.
    fn begin_step(&mut self, step: Step, ops: Range<usize>, padded_rows: usize) -> Result<()> {
        let (machine, phase, rows) = (&mut self.machine, step.phase, step.tokens.len());
        (self.last, self.headed) = (StepSize { phase, rows }, 0..0);
        machine.spans.clear();
        machine.spans.extend(step.spans);
        self.serial = self.serial.wrapping_add(1).max(1);
        if let Some(profile) = machine.profile.as_mut().filter(|_| ops.start == 0) {
            profile.count(phase, rows);
        }
        Tiers::lock(&self.tiers).store.heat_mut().set_sequences(step.spans.len());
        if let Some(overflow) = &mut machine.overflow
            && overflow.begin_step(&mut machine.cards[0], phase, ops.end)?
        {
            self.graphs.iter_mut().for_each(Graphs::forget);
        }
        self.feed.arena.pin_wanted();
        self.warm.promote(&mut Tiers::lock(&self.tiers), &mut self.feed)?;
        if let Some((first, entries)) = self.page_tables.take_changes() {
            let upload = |card: &Card| card.states.upload_tables(&card.gpu, first, entries);
            machine.cards.iter().try_for_each(upload)?;
        }
        machine
            .cards
            .iter_mut()
            .try_for_each(|card| card.inputs.place(&card.gpu, step.pictures))?;
        machine
            .ngrams
            .iter_mut()
            .for_each(|feed| feed.begin_step(&machine.plan, step, ops.clone()));
        let ops = &machine.plan.ops[ops];
        let (inputs, rows) =
            (&mut machine.cards[0].inputs, step.spans.iter().copied().flat_map(rows_of));
        // SAFETY: every call into the back end waits for the work that it queues.
        unsafe {
            inputs.describe(rows, padded_rows, self.serial);
            if ops.iter().any(|op| matches!(op, Op::Embed(_))) {
                inputs.embed(&machine.plan, step, &mut machine.workers);
            }
        }
        Ok(())
    }

    /// Waits for what a step has queued, even if it failed.
    fn end_step(&mut self, result: Result<()>, ends_trunk: bool) -> Result<()> {
        if ends_trunk {
            let StepSize { phase, rows } = self.last;
            Tiers::lock(&self.tiers).store.end_step(rows, phase == Phase::Prefill);
        }
        let table = self.machine.ngrams.as_mut().map_or(Ok(()), NgramFeed::end_step);
        result.and(self.machine.main().gpu.stream.synchronize()).and(table)
    }

    fn drive(&mut self, ops: Range<usize>) -> Result<()> {
        let (machine, size) = (&mut self.machine, self.last);
        self.driver.run(machine, &mut Tiers::lock(&self.tiers), &mut self.feed, ops, size)
    }

    fn queue_layer(&mut self, step: Step, layer: &Layer, carry: &mut [u8]) -> Result<()> {
        Tiers::lock(&self.tiers).store.hold_layer(&layer.banks, &layer.next_banks);
        self.begin_step(step, layer.ops.clone(), step.tokens.len())?;
        self.machine.queue(self.last, |encoder| encoder.begin_step())?;
        self.machine.take_inputs(self.last, layer, carry)?;
        self.drive(layer.ops.clone())?;
        self.machine.leave_outputs(self.last, layer, carry)
    }

    fn queue_trunk(&mut self, step: Step) -> Result<()> {
        let size = StepSize { phase: step.phase, rows: step.tokens.len() };
        let wants_nothing = step.spans.iter().all(|span| span.wanted == Wanted::None);
        let early_end = self.machine.plan.unwanted_end.filter(|_| wants_nothing);
        let graphs = self.graphs.as_ref().filter(|_| early_end.is_none());
        let graph_rows = graphs.and_then(|graphs| graphs.rows_for(size));
        let head_start = self.machine.plan.head_start;
        self.begin_step(step, 0..head_start, graph_rows.unwrap_or(size.rows))?;
        let (machine, mut first) = (&mut self.machine, 0);
        if let Some((graphs, rows)) = self.graphs.as_mut().zip(graph_rows) {
            let wants_logits = step.phase == Phase::Decode
                && step.spans.iter().any(|span| span.wanted != Wanted::None);
            let head_rows =
                if wants_logits { rows.min(head_rows(&machine.main().states.shape)) } else { 0 };
            let key = GraphKey { phase: step.phase, rows, head_rows };
            match graphs.run(machine, &self.tiers, self.serial, key, size.rows)? {
                Some(Declined { op }) => first = op,
                None => {
                    self.headed = 0..head_rows.min(size.rows);
                    machine.logits.renew(self.headed.len());
                    return Ok(());
                }
            }
        }
        machine.queue(size, |encoder| encoder.begin_step())?;
        match early_end {
            Some(end) => machine.queue_ops(size, 0..end),
            None => self.drive(first..head_start),
        }
    }

    /// Makes the head hold this row's logits, and returns its index among the head's rows.
    fn head_row(&mut self, row: usize) -> Result<usize> {
        let (StepSize { phase, rows }, machine) = (self.last, &mut self.machine);
        assert!(row < rows, "the last step had no row {row}");
        if !self.headed.contains(&row) {
            // Rows are asked for in order, and one pass over the head's weights serves many.
            let reach = row + head_rows(&machine.main().states.shape);
            let ends = with_rows(&machine.spans).filter_map(|(span, rows)| {
                let wanted = span.wanted_rows();
                (!wanted.is_empty() && rows.start + wanted.start < reach).then_some(rows.end)
            });
            let wanted = row..ends.last().unwrap_or(0).clamp(row + 1, reach);
            let launches = machine.encode_head(phase, wanted.clone(), None)?;
            machine.submit(0, phase, &launches)?;
            machine.main().gpu.stream.synchronize()?;
            machine.logits.renew(wanted.len());
            self.headed = wanted;
        }
        Ok(row - self.headed.start)
    }
}

impl Backend for Cuda {
    fn run(&mut self, step: Step) -> Result<()> {
        let queued = self.queue_trunk(step);
        self.end_step(queued, true)
    }

    fn run_layer(&mut self, step: Step, layer: &Layer, carry: &mut Carry) -> Result<()> {
        if self.feed.arena.leaves_room() && !carry.is_empty() {
            carry.pin(&self.machine.main().gpu.context);
        }
        let queued = self.queue_layer(step, layer, carry);
        self.end_step(queued, layer.ops.end == self.machine.plan.head_start)
    }

    fn release_layer(&mut self) {
        Tiers::lock(&self.tiers).store.release_layer();
    }

    fn prefetch(&mut self, tokens: &[u32], first: usize) {
        self.machine.ngrams.iter_mut().for_each(|feed| feed.rows.prefetch(tokens, first));
    }

    fn chunk_rows(&self, pending: Range<usize>) -> usize {
        self.machine.ngrams.as_ref().map_or(pending.len(), |feed| feed.rows.chunk_rows(pending))
    }

    fn keep(&mut self, rows: &[usize]) -> Result<()> {
        let Machine { cards, plan, spans, .. } = &mut self.machine;
        let tentative = spans.iter().zip(rows).filter(|(span, _)| span.wanted == Wanted::Tentative);
        let kept = tentative.map(|(&span, &rows)| Span { rows, ..span });
        cards.iter_mut().try_for_each(|card| card.keep(plan, kept.clone()))
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        let row = self.head_row(row)?;
        self.machine.logits.row(&self.machine.cards[0].gpu, row)
    }

    fn best(&mut self, row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()> {
        let row = self.head_row(row)?;
        self.machine.logits.best(&self.machine.cards[0].gpu, row, limit, best)
    }

    fn draw(&mut self, limit: usize, mut draws: &mut [Draw]) -> Result<()> {
        while let Some(first) = draws.first() {
            self.head_row(first.row)?;
            let count = draws.iter().take_while(|draw| self.headed.contains(&draw.row)).count();
            let (now, later) = draws.split_at_mut(count.min(self.headed.len()));
            self.machine.logits.draw(&self.machine.cards[0].gpu, self.headed.start, limit, now)?;
            draws = later;
        }
        Ok(())
    }

    fn set_pages(&mut self, slot: SlotId, pages: &[PageId]) {
        self.page_tables.set(slot, pages);
    }

    fn set_in_use(&mut self, block: Block, in_use: bool) -> Result<()> {
        if let Machine { overflow: Some(overflow), cards, .. } = &mut self.machine {
            overflow.set_in_use(&mut cards[0].resident, block, in_use);
        }
        let borrowed = self.machine.main().states.borrowed_by(block);
        if !borrowed.is_empty() {
            Tiers::lock(&self.tiers).set_lent(borrowed, in_use);
        }
        Ok(())
    }

    fn lend_vram(&mut self, bytes: usize, lent: bool) -> crate::sys::cuda::Address {
        let states = &self.machine.main().states;
        let range = states.loan(bytes);
        if bytes > 0 {
            Tiers::lock(&self.tiers).set_lent(range.clone(), lent);
        }
        states.cache_address() + range.start as u64
    }

    fn copy(&mut self, from: Block, to: Block) -> Result<()> {
        for card in 0..self.machine.cards.len() {
            let states = &self.machine.cards[card].states;
            let bytes = states.bytes_of(from).len();
            let [from, to] =
                [from, to].map(|block| states.memory.at(states.bytes_of(block).start, bytes));
            let launches = self.machine.encode_on(card, StepSize::decode(1), None, |encoder| {
                encoder.copy(from, to, bytes)
            })?;
            let gpu = &self.machine.cards[card].gpu;
            launches.iter().try_for_each(|launch| gpu.queue(launch, false))?;
            gpu.stream.synchronize()?;
        }
        Ok(())
    }

    fn read_state(
        &mut self,
        block: Block,
        state: StateId,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let Card { states, gpu, .. } = self.machine.owner(state);
        gpu.stream
            .download(states.memory.at(states.offset(block, state) + offset, bytes.len()), bytes)
    }

    fn write_state(
        &mut self,
        block: Block,
        state: StateId,
        offset: usize,
        bytes: &[u8],
    ) -> Result<()> {
        let Card { states, gpu, .. } = self.machine.owner(state);
        gpu.stream.upload(&states.memory, states.offset(block, state) + offset, bytes)
    }

    fn lend(&self, weight: Weight) -> Loan {
        let Card { inputs, resident, .. } = self.machine.main();
        Loan { host: inputs.embeddings.find(weight).cloned(), card: resident.find(weight) }
    }

    fn borrow(&mut self, weight: Weight, loan: Loan) {
        let Card { inputs, resident, .. } = &mut self.machine.cards[0];
        inputs.embeddings.borrow(weight, loan.host);
        if self.machine.plan.borrowed_matrices.contains(&weight) {
            resident.borrow(weight, loan.card.expect("the plan lends only what is on this card"));
        }
    }

    fn warm_up(&mut self) -> Result<bool> {
        if self.machine.overflow.as_mut().is_some_and(Overflow::pin_some) {
            return Ok(true);
        }
        let tiers = &mut Tiers::lock(&self.tiers);
        let is_reading = !tiers.store.is_idle();
        Ok(self.warm.promote(tiers, &mut self.feed)? || self.feed.arena.pin_some() || is_reading)
    }

    fn await_preload(&mut self) -> Result<()> {
        while self.warm_up()? {
            Tiers::lock(&self.tiers).store.await_idle();
        }
        Ok(())
    }

    fn profile(&self) -> Option<&Profile> {
        self.machine.profile.as_ref()
    }
}
