//! The CUDA back end.
//!
//! `encode` turns ops into launches. A decode step replays them as a graph (`graphs`), and a
//! prefill step is driven layer by layer (`driven`). `tiers` knows where each expert is.
//! With several cards, `split` says which runs what, and a step is a chain of `legs`.

mod card;
mod crossings;
mod driven;
mod encode;
mod gpu;
mod graphs;
mod inputs;
mod legs;
mod logits;
mod machine;
mod resident;
mod scratch;
mod split;
mod tiers;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
mod args {
    include!(concat!(env!("OUT_DIR"), "/kernel_args.rs"));
}

use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use crossings::Crossings;
pub use gpu::{Gpu, Rates, Traits};
pub use resident::{SectionBytes, section_bytes};
pub use split::Split;

use self::card::Card;
use self::driven::Driver;
use self::graphs::{Declined, Graphs};
use self::inputs::Inputs;
use self::machine::Machine;
use self::tiers::{Feed, Spare, Tiers, Warm};
use super::single::{Backend, Step};
use super::{Profile, Wanted};
use crate::error::{Error, Result, note};
use crate::experts::{Catalog, Pool, Store};
use crate::gguf::Gguf;
use crate::plan::{DECODE_ROWS, Plan, State, StateId, StateShape};
use crate::sys::cuda::Registration;
use crate::sys::workers::Workers;
use crate::util::Progress;

#[derive(Clone, Debug)]
pub struct Options {
    pub shape: StateShape,
    /// Dense weights beyond this stay in pinned host memory.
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
    pub state_bytes: usize,
    pub scratch_bytes: usize,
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
    _pinned: Option<Registration>,
    tiers: Arc<Mutex<Tiers>>,
    warm: Warm,
    machine: Machine,
    workers: Workers,
    sequence: u32,
    last: LastStep,
}

#[derive(Default)]
struct LastStep {
    rows: usize,
    /// The rows whose logits the head holds.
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
            state_bytes: resident::state_bytes(plan, &shape),
            scratch_bytes: layout_bytes + Driver::vram_bytes(plan, shape.batch),
            transit_bytes: 2 * tiers::transit_buffer_bytes(&catalog),
            spare_bytes: Spare::list_bytes(&catalog),
            host_bytes: Inputs::host_bytes(plan, shape.batch),
        }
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
        let pool = Pool::new(&catalog, &catalog.slots_for(options.cache_bytes, false));
        let transit_buffer_bytes = if resident { 0 } else { tiers::transit_buffer_bytes(&catalog) };
        let mut feed = Feed::new(gpu, pool.bytes() + 2 * transit_buffer_bytes)?;
        let mut tiers = Tiers::new(store, pool, feed.memory.address(), transit_buffer_bytes);
        tiers.in_place = options.in_place;
        let pinned = pin(gpu, &tiers.store);
        if resident {
            let mut progress =
                Progress::bytes("loading experts", catalog.total_slot_bytes() as u64);
            let mut done = 0;
            feed.load(&mut tiers, &catalog.ids().collect::<Vec<_>>(), |id| {
                done += catalog.slot_bytes(id) as u64;
                progress.update(done);
            })?;
        }

        let driver = Driver::new(gpu, &plan, options.shape.batch)?;
        let mut machine = Machine::new(gpus, gguf, plan, options)?;
        let arena =
            pinned.as_ref().filter(|_| options.mailbox && !resident).map(Registration::address);
        // Only the mailbox can leave an expert to another card.
        for (card, &bytes) in machine.cards.iter_mut().zip(&options.split.spare_bytes) {
            if bytes > 0 && arena.is_some() {
                card.spare = Some(Spare::load(&card.gpu, &mut tiers, bytes)?);
            }
        }
        // After the dense weights, which the first token cannot do without.
        let warm = Warm::start(&mut tiers);
        // Bound anew, so that a failure below still unpins the arena before it is unmapped.
        let (tiers, pinned) = (Arc::new(Mutex::new(tiers)), pinned);
        let workers = Workers::new(options.threads, Workers::DEFAULT_SPIN)?;
        let graphs = (resident || arena.is_some())
            .then(|| Graphs::new(&machine, gguf, &tiers, arena, options));
        Ok(Self {
            graphs: graphs.transpose()?,
            driver,
            feed,
            _pinned: pinned,
            tiers,
            warm,
            machine,
            workers,
            sequence: 0,
            last: LastStep::default(),
        })
    }

    fn run_step(&mut self, step: Step) -> Result<()> {
        let (machine, rows) = (&mut self.machine, step.tokens.len());
        self.warm.promote(&mut Tiers::lock(&self.tiers), &mut self.feed)?;
        let inputs = &mut machine.cards[0].inputs;
        // SAFETY: every call into the back end waits for the work that it queues.
        unsafe { inputs.fill(&machine.plan, &step, self.sequence, &mut self.workers) };
        for (index, state) in machine.plan.states.iter().enumerate().filter(|_| step.position == 0)
        {
            if let State::Recurrent { floats, .. } = state {
                let Card { resident, gpu, .. } = machine.owner(StateId(index));
                let offset = resident.state_offset(StateId(index));
                gpu.stream.zero(&resident.states, offset..offset + 4 * floats)?;
            }
        }

        let head = match step.wanted {
            Wanted::None => 0..0,
            Wanted::Last => rows - 1..rows,
            Wanted::All | Wanted::Tentative => 0..rows,
        };
        let mut first = 0;
        if let Some(graphs) = self.graphs.as_mut().filter(|_| rows <= DECODE_ROWS) {
            let Some(Declined { op }) =
                graphs.run(machine, &self.tiers, self.sequence, rows, head.clone())?
            else {
                self.last.headed = head;
                return Ok(());
            };
            first = op;
        }
        machine.queue(rows, |encoder| encoder.begin_step())?;
        self.driver.run(machine, &mut Tiers::lock(&self.tiers), &mut self.feed, first, rows)
    }

    /// Makes the head hold this row's logits, and returns its index among the head's rows.
    fn head_row(&mut self, row: usize) -> Result<usize> {
        assert!(row < self.last.rows, "the last step had no row {row}");
        if !self.last.headed.contains(&row) {
            // Rows are asked for in order, and one pass over the head's weights serves many.
            let wanted = row..self.last.rows.min(row + DECODE_ROWS);
            let launches = self.machine.encode_head(self.last.rows, wanted.clone(), None)?;
            self.machine.submit(0, self.last.rows, &launches)?;
            self.machine.main().gpu.stream.synchronize()?;
            self.last.headed = wanted;
        }
        Ok(row - self.last.headed.start)
    }
}

/// Lets the GPU read the host cache in place. Without that, the driver stages every copy.
fn pin(gpu: &Gpu, store: &Store) -> Option<Registration> {
    let (pointer, bytes) = store.arena();
    // SAFETY: the arena lives as long as the store, which every owner drops after the registration.
    let pinned = (bytes > 0).then(|| unsafe { Registration::new(&gpu.context, pointer, bytes) })?;
    pinned
        .inspect_err(|error| {
            note!("note: the host cache cannot be pinned, so decode will be slower: {error}")
        })
        .ok()
}

impl Backend for Cuda {
    fn run(&mut self, step: Step) -> Result<()> {
        let rows = step.tokens.len();
        self.last = LastStep { rows, headed: 0..0 };
        // Zero is what a mailbox starts with.
        self.sequence = self.sequence.wrapping_add(1).max(1);
        if let Some(profile) = &mut self.machine.profile {
            profile.step(rows);
        }
        let result = self.run_step(step);
        Tiers::lock(&self.tiers).store.end_step(rows, rows > DECODE_ROWS);
        result.and(self.machine.main().gpu.stream.synchronize())
    }

    fn keep(&mut self, rows: usize) -> Result<()> {
        let Machine { cards, plan, .. } = &mut self.machine;
        cards.iter_mut().try_for_each(|card| card.keep(plan, rows))
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        let row = self.head_row(row)?;
        self.machine.logits.row(&self.machine.cards[0].gpu, row)
    }

    fn best(&mut self, row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()> {
        let row = self.head_row(row)?;
        self.machine.logits.best(&self.machine.cards[0].gpu, row, limit, best)
    }

    fn read_state(&mut self, state: StateId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let Card { resident, gpu, .. } = self.machine.owner(state);
        let from = resident.states.at(resident.state_offset(state) + offset, bytes.len());
        gpu.stream.download(from, bytes)
    }

    fn write_state(&mut self, state: StateId, offset: usize, bytes: &[u8]) -> Result<()> {
        let Card { resident, gpu, .. } = self.machine.owner(state);
        gpu.stream.upload(&resident.states, resident.state_offset(state) + offset, bytes)
    }

    fn settle(&mut self) -> Result<()> {
        let tiers = &mut Tiers::lock(&self.tiers);
        loop {
            tiers.store.settle();
            if !self.warm.promote(tiers, &mut self.feed)? {
                return Ok(());
            }
        }
    }

    fn profile(&self) -> Option<&Profile> {
        self.machine.profile.as_ref()
    }
}
