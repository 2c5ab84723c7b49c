//! Chooses a back end, budgets its memory, and starts it.

use std::fmt;
use std::sync::Arc;

use super::budget::{Budget, Demand, Needs};
use super::drafter::Placed;
use super::layout::Layout;
use super::reuse::{Archive, StateDir};
use super::sequence::Sequence;
use super::speculation::{Member, Speculator};
use super::vram::{VramBudget, VramDemand};
use super::{ContextSize, Engine, Gpu, Model, Options};
use crate::backend::cpu::{self, Cpu};
use crate::backend::cuda::{self, Cuda};
use crate::backend::{Backend, ReadAhead};
use crate::error::{Context, Error, Result, note};
use crate::experts::{self, Catalog, Store, Usage, WarmStart};
use crate::gguf::Gguf;
use crate::models::Caveat;
use crate::plan::{Plan, StateShape};
use crate::sys::memory;
use crate::sys::workers::Workers;
use crate::util::Size;

/// With every expert in VRAM, the host cache only carries them there.
const STAGING_BYTES: usize = 256 << 20;
const CPU_BATCH: usize = 512;

/// What runs the plan.
#[derive(Clone, Debug)]
pub enum Processor {
    Cpu,
    Cuda { card: String, vram: VramBudget },
}

/// Where everything goes, decided before a weight is read.
pub struct Placement {
    pub processor: Processor,
    pub threads: usize,
    /// Of the host's memory.
    pub budget: Budget,
}

impl Processor {
    pub fn name(&self) -> &str {
        match self {
            Self::Cpu => "cpu",
            Self::Cuda { .. } => "cuda",
        }
    }

    pub fn vram(&self) -> Option<&VramBudget> {
        match self {
            Self::Cpu => None,
            Self::Cuda { vram, .. } => Some(vram),
        }
    }

    fn on_gpu(gpu: &cuda::Gpu, model: &Model, plan: &Plan, options: &Options) -> Result<Self> {
        let cap = options.devices.first().and_then(|device| device.cap);
        let demand = VramDemand {
            free_bytes: gpu
                .free_bytes()?
                .min(cap.map_or(usize::MAX, |cap| cap.0 as usize))
                .saturating_sub(options.set_aside.vram_bytes),
            trained_context: model.trained_context,
            full_cache_bytes: Catalog::new(&plan.banks).total_slot_bytes(),
            footprint: &|shape| Cuda::footprint(gpu.traits, plan, shape),
        };
        let vram = VramBudget::new(options, &demand)?;
        Cuda::check(gpu.traits, plan, vram.shape)?;
        Ok(Self::Cuda { card: format!("GPU {} ({})", gpu.index, gpu.name), vram })
    }

    /// Takes what holds for any back end, and fills in the rest.
    fn host_needs(&self, plan: &Plan, shape: StateShape, threads: usize, common: Needs) -> Needs {
        match self {
            Self::Cpu => {
                let cpu::Footprint { weight_bytes, state_bytes, scratch_bytes } =
                    Cpu::footprint(plan, cpu::Options { shape, threads, profile: false });
                Needs { weight_bytes, state_bytes, scratch_bytes, ..common }
            }
            Self::Cuda { vram, .. } => {
                let most = if vram.resident {
                    STAGING_BYTES.max(common.least_cache_bytes)
                } else {
                    usize::MAX
                };
                Needs {
                    weight_bytes: vram.footprint.host_bytes + vram.overflow_bytes(),
                    full_cache_bytes: common.full_cache_bytes.min(most),
                    ..common
                }
            }
        }
    }
}

/// The card that was asked for, or else the one with the most free memory, if there is any.
pub fn open_gpu(choice: Gpu) -> Result<Option<cuda::Gpu>> {
    let count = match choice {
        Gpu::Off => return Ok(None),
        Gpu::Index(index) => {
            return cuda::Gpu::open(index)
                .map(Some)
                .context(|| format!("GPU {index} cannot be used"));
        }
        Gpu::Any if !cuda::Gpu::has_driver() => return Ok(None),
        Gpu::Any => cuda::Gpu::count(),
    };
    let unusable = |error: &Error| note!("note: a GPU cannot be used: {error}");
    let cards = (0..count.inspect_err(unusable).unwrap_or(0)).rev().map(cuda::Gpu::open);
    let usable = cards.filter_map(|card| card.inspect_err(unusable).ok());
    Ok(usable.max_by_key(|gpu| gpu.free_bytes().unwrap_or(0)))
}

impl Placement {
    pub fn new(
        model: &Model,
        plan: &Plan,
        gpu: Option<&cuda::Gpu>,
        options: &Options,
    ) -> Result<Self> {
        let processor =
            gpu.map_or(Ok(Processor::Cpu), |gpu| Processor::on_gpu(gpu, model, plan, options))?;
        let threads = options.threads.unwrap_or_else(Workers::default_count);
        let catalog = Catalog::new(&plan.banks);
        let needs = |shape: &StateShape| {
            let layout = Layout::new(&plan.states, *shape);
            let common = Needs {
                least_cache_bytes: catalog.bytes_of(&catalog.slots_for(0, true)),
                full_cache_bytes: catalog.total_slot_bytes(),
                checkpoint_bytes: layout.checkpoint_bytes(),
                conversation_bytes: layout.total_bytes(),
                ..Needs::default()
            };
            processor.host_needs(plan, *shape, threads, common)
        };
        let unknown = || Error::new("cannot tell how much memory is free").cure("mount /proc");
        let demand = Demand {
            available_bytes: memory::available_bytes()
                .ok_or_else(unknown)?
                .saturating_sub(options.set_aside.host_bytes),
            trained_context: model.trained_context,
            usual_batch: CPU_BATCH,
            needs: &needs,
        };
        let mut options = options.clone();
        if let Some(VramBudget { shape, .. }) = processor.vram() {
            (options.context, options.batch) =
                (ContextSize::Exactly(shape.context), Some(shape.batch));
        }
        let budget = Budget::new(&options, &demand)?;
        Ok(Self { processor, threads, budget })
    }

    pub fn note_overflow(&self, options: &Options) {
        let bytes = self.processor.vram().map_or(0, VramBudget::overflow_bytes);
        if bytes > 0 {
            let size = Size::from(bytes);
            note!("note: {size} of dense weights stay in RAM, and cross PCIe for every token");
            if options.dense_format.is_none() {
                note!("  --dense-type q4_K can make them smaller, at some cost in accuracy");
            }
        }
    }

    /// Whether some experts have to stay on disk.
    pub fn streams(&self) -> bool {
        let (resident, vram_bytes) =
            self.processor.vram().map_or((false, 0), |vram| (vram.resident, vram.cache_bytes));
        !resident && self.budget.cache_bytes + vram_bytes < self.budget.needs.full_cache_bytes
    }

    pub(super) fn start(
        &self,
        gguf: &Gguf,
        plan: Plan,
        gpu: Option<cuda::Gpu>,
        store: Store,
        options: &Options,
    ) -> Result<Box<dyn Backend>> {
        let (shape, threads, profile) = (self.budget.shape, self.threads, options.profile);
        let Some((gpu, vram)) = gpu.zip(self.processor.vram()) else {
            let options = cpu::Options { shape, threads, profile };
            return Ok(Box::new(Cpu::new(gguf, Arc::new(plan), store, options)?));
        };
        let options = cuda::Options {
            shape,
            dense_vram_bytes: vram.dense_bytes,
            cache_bytes: vram.cache_bytes,
            threads,
            lane: options.cpu_lane,
            mailbox: options.mailbox,
            profile,
        };
        Ok(Box::new(Cuda::new(gpu, gguf, Arc::new(plan), store, &options)?))
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StateShape { context, batch, .. } = self.budget.shape;
        let name = match &self.processor {
            Processor::Cpu => "cpu",
            Processor::Cuda { card, .. } => card,
        };
        write!(f, "{name}, {} threads, context {context}, prefill chunk {batch}", self.threads)
    }
}

impl Engine {
    pub fn load(model: Arc<Model>, options: &Options) -> Result<Self> {
        Self::load_on(open_gpu(options.gpu)?, model, options)
    }

    /// For a caller that has the card open already.
    pub fn load_on(gpu: Option<cuda::Gpu>, model: Arc<Model>, options: &Options) -> Result<Self> {
        let mut plan = model.plan(options)?;
        if !options.qat {
            plan.skip_roundings();
        }
        plan.spread_only_for(options.kv);
        let drafter = options.speculation.drafter(&model, &mut plan)?;
        // Taken before look-ahead is added, which changes no state.
        let computation = format!("{:?} {:?}", plan.ops, options.dense_format);
        let mut placement = Placement::new(&model, &plan, gpu.as_ref(), options)?;
        let place =
            |drafter| Placed::new(drafter, (&model, &plan), &mut placement, gpu.as_ref(), options);
        let drafter = drafter.map(place).transpose()?;
        placement.note_overflow(options);
        let budget = placement.budget;
        let (context, trained) = (budget.shape.context, model.trained_context);
        if context > trained.max(Options::USUAL_CONTEXT) {
            note!("note: the model was trained on {trained} tokens, and may ramble past them");
        }
        if let Some(Caveat { positions, reason }) = model.caveat
            && context > positions
        {
            note!("warning: {reason}, so answers are worse past {positions} tokens");
        }
        if placement.streams() {
            plan.add_look_ahead(options.look_ahead);
        }

        let states = plan.states.clone();
        let drafters = drafter.as_ref().map_or(&[][..], |drafter| &drafter.plan().states);
        let layout = Layout::new(&[&states, drafters].concat(), budget.shape);
        let directory = options.state_dir.as_ref().map(|path| {
            let owner = (StateDir::identify(&model.gguf)?, computation);
            StateDir::open(path, options.state_dir_cap, owner, &layout)
        });
        let archive = Archive::new(budget.parking_bytes, directory.transpose()?);

        let usage = Arc::new(Usage::new(&Catalog::new(&plan.banks)));
        let warm_start =
            WarmStart::load(&model.gguf, Arc::clone(&usage), options.census, &options.hotlist)?;
        let mut store = open_store(&model.gguf, &usage, budget.cache_bytes, options)?;
        store.heat_mut().seed(warm_start.counts());
        let card = gpu.as_ref().map(|gpu| gpu.index);
        // Where RAM is short, pages read too early would be dropped again.
        let ahead = ReadAhead::new(&model.gguf, &plan, budget.available_bytes / 8);
        let mut backend =
            ahead.during(|| placement.start(&model.gguf, plan, gpu, store, options))?;
        if let Some(drafter) = drafter {
            let member = Member { backend, states, shape: budget.shape };
            backend = Box::new(drafter.join(&model, member, card)?);
        }
        let sequence = Sequence::new(backend, layout, budget.checkpoints);
        let speculator = Speculator::new(&options.speculation, &model, placement.streams())?;
        Ok(Self { model, usage, placement, sequence, speculator, archive, warm_start })
    }
}

pub(super) fn open_store(
    gguf: &Gguf,
    usage: &Arc<Usage>,
    cache_bytes: usize,
    options: &Options,
) -> Result<Store> {
    let paths: Vec<_> = gguf.shards().iter().map(|shard| &shard.path).collect();
    let queue_depth = options.queue_depth.unwrap_or(experts::Options::default().queue_depth);
    let options =
        experts::Options { cache_bytes, io: options.io, queue_depth, faults: options.faults };
    Store::new(usage.catalog().clone(), &paths, options, Arc::clone(usage))
}
