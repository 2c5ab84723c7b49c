//! The CUDA back end.
//!
//! `encode` turns ops into launches. A decode step replays them as a graph (`graphs`), and a
//! prefill step is driven layer by layer (`driven`). `tiers` knows where each expert is.

mod driven;
mod encode;
mod gpu;
mod graphs;
mod inputs;
mod logits;
mod machine;
mod resident;
mod scratch;
mod tiers;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
mod args {
    include!(concat!(env!("OUT_DIR"), "/kernel_args.rs"));
}

use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use gpu::{Gpu, Rates, Traits};

use self::driven::Driver;
use self::graphs::{Declined, Graphs};
use self::inputs::Inputs;
use self::machine::Machine;
use self::scratch::Scratch;
use self::tiers::{Feed, Tiers, Warm};
use super::{Backend, Profile, Step, Wanted};
use crate::error::{Error, Result, note};
use crate::experts::{Catalog, Pool, Store};
use crate::gguf::Gguf;
use crate::plan::{DECODE_ROWS, Plan, State, StateId, StateShape};
use crate::sys::cuda::Registration;
use crate::sys::workers::Workers;
use crate::util::Progress;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub shape: StateShape,
    /// Dense weights beyond this stay in pinned host memory.
    pub dense_vram_bytes: usize,
    pub cache_bytes: usize,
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
    pub fn footprint(traits: Traits, plan: &Plan, shape: StateShape) -> Footprint {
        let layouts = machine::paths(traits, shape).map(|path| Scratch::new(plan, path).bytes);
        Footprint {
            dense_bytes: resident::dense_bytes(plan),
            state_bytes: resident::state_bytes(plan, &shape),
            scratch_bytes: layouts.sum::<usize>() + Driver::vram_bytes(plan, shape.batch),
            transit_bytes: 2 * tiers::transit_buffer_bytes(&Catalog::new(&plan.banks)),
            host_bytes: Inputs::host_bytes(plan, shape.batch),
        }
    }

    /// Fails for a plan with a shape that the kernels do not take.
    pub fn check(traits: Traits, plan: &Plan, shape: StateShape) -> Result<()> {
        let mut obstacles = machine::paths(traits, shape).flat_map(|path| {
            plan.ops.iter().filter_map(move |op| encode::obstacle(plan, op, &path))
        });
        obstacles.next().map_or(Ok(()), |obstacle| {
            Err(Error::new(format!("this model cannot run on a GPU: {obstacle}"))
                .cure("try --gpu off"))
        })
    }

    /// Reads the resident weights. If every expert fits in VRAM it reads those too, and otherwise
    /// starts to preload the hottest.
    pub fn new(
        gpu: Gpu,
        gguf: &Gguf,
        plan: Arc<Plan>,
        store: Store,
        options: &Options,
    ) -> Result<Self> {
        Self::check(gpu.traits, &plan, options.shape)?;
        let catalog = store.catalog().clone();
        let resident = options.cache_bytes >= catalog.total_slot_bytes();
        let pool = Pool::new(&catalog, &catalog.slots_for(options.cache_bytes, false));
        let transit_buffer_bytes = if resident { 0 } else { tiers::transit_buffer_bytes(&catalog) };
        let mut feed = Feed::new(&gpu, pool.bytes() + 2 * transit_buffer_bytes)?;
        let mut tiers = Tiers::new(store, pool, feed.memory.address(), transit_buffer_bytes);
        let pinned = pin(&gpu, &tiers.store);
        if resident {
            let mut progress =
                Progress::bytes("loading experts", catalog.total_slot_bytes() as u64);
            let mut done = 0;
            feed.load(&mut tiers, &catalog.ids().collect::<Vec<_>>(), |id| {
                done += catalog.slot_bytes(id) as u64;
                progress.update(done);
            })?;
        }

        let driver = Driver::new(&gpu, &plan, options.shape.batch)?;
        let machine = Machine::new(gpu, gguf, plan, options)?;
        // After the dense weights, which the first token cannot do without.
        let warm = Warm::start(&mut tiers);
        let tiers = Arc::new(Mutex::new(tiers));
        let arena =
            pinned.as_ref().filter(|_| options.mailbox && !resident).map(Registration::address);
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
            workers: Workers::new(options.threads, Workers::DEFAULT_SPIN)?,
            sequence: 0,
            last: LastStep::default(),
        })
    }

    fn run_step(&mut self, step: Step) -> Result<()> {
        let (machine, rows) = (&mut self.machine, step.tokens.len());
        self.warm.promote(&mut Tiers::lock(&self.tiers), &mut self.feed)?;
        // SAFETY: every call into the back end waits for the work that it queues.
        unsafe { machine.inputs.fill(&machine.plan, &step, self.sequence, &mut self.workers) };
        for (index, state) in machine.plan.states.iter().enumerate().filter(|_| step.position == 0)
        {
            if let State::Recurrent { floats, .. } = state {
                let offset = machine.resident.state_offset(StateId(index));
                machine.gpu.stream.zero(&machine.resident.states, offset..offset + 4 * floats)?;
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
            self.machine.submit(self.last.rows, &launches)?;
            self.machine.gpu.stream.synchronize()?;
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
        result.and(self.machine.gpu.stream.synchronize())
    }

    fn keep(&mut self, rows: usize) -> Result<()> {
        self.machine.keep(rows)
    }

    fn logits(&mut self, row: usize) -> Result<&[f32]> {
        let row = self.head_row(row)?;
        self.machine.logits.row(&self.machine.gpu, row)
    }

    fn best(&mut self, row: usize, limit: usize, best: &mut [(u32, f32)]) -> Result<()> {
        let row = self.head_row(row)?;
        self.machine.logits.best(&self.machine.gpu, row, limit, best)
    }

    fn read_state(&mut self, state: StateId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let resident = &self.machine.resident;
        let from = resident.states.at(resident.state_offset(state) + offset, bytes.len());
        self.machine.gpu.stream.download(from, bytes)
    }

    fn write_state(&mut self, state: StateId, offset: usize, bytes: &[u8]) -> Result<()> {
        let resident = &self.machine.resident;
        self.machine.gpu.stream.upload(
            &resident.states,
            resident.state_offset(state) + offset,
            bytes,
        )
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
