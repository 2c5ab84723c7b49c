//! Chooses a back end, budgets its memory, and starts it.

use std::fmt;
use std::sync::Arc;

use super::budget::{Budget, Demand, Needs};
use super::layout::Layout;
use super::reuse::{Archive, StateDir};
use super::sequence::Sequence;
use super::{Engine, Gpu, Model, Options};
use crate::backend::Backend;
use crate::backend::cpu::{self, Cpu};
use crate::error::{Error, Result, note};
use crate::experts::{self, Catalog, Store, Usage, WarmStart};
use crate::plan::{Plan, StateShape};
use crate::sys::memory;
use crate::sys::workers::Workers;

/// What runs the plan. A back end is one variant, and one arm in each of these methods.
#[derive(Clone, Debug)]
pub enum Processor {
    Cpu,
}

/// Where everything goes, decided before a weight is read.
pub struct Placement {
    pub processor: Processor,
    pub threads: usize,
    /// Of the host's memory.
    pub budget: Budget,
}

impl Processor {
    fn choose(options: &Options) -> Result<Self> {
        match options.gpu {
            Gpu::Any | Gpu::Off => Ok(Self::Cpu),
            Gpu::Index(index) => Err(Error::new(format!("GPU {index} cannot be used"))
                .cure("this build runs on the CPU only: try --gpu off")),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Cpu => "cpu",
        }
    }

    fn usual_batch(&self) -> usize {
        match self {
            Self::Cpu => 512,
        }
    }

    /// Takes what holds for any back end, and fills in the rest.
    fn host_needs(&self, plan: &Plan, shape: StateShape, threads: usize, common: Needs) -> Needs {
        match self {
            Self::Cpu => {
                let cpu::Footprint { weight_bytes, state_bytes, scratch_bytes } =
                    Cpu::footprint(plan, cpu::Options { shape, threads, profile: false });
                Needs { weight_bytes, state_bytes, scratch_bytes, ..common }
            }
        }
    }
}

impl Placement {
    pub fn new(model: &Model, plan: &Plan, options: &Options) -> Result<Self> {
        let processor = Processor::choose(options)?;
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
            available_bytes: memory::available_bytes().ok_or_else(unknown)?,
            trained_context: model.trained_context,
            usual_batch: processor.usual_batch(),
            needs: &needs,
        };
        let budget = Budget::new(options, &demand)?;
        Ok(Self { processor, threads, budget })
    }

    fn start(
        &self,
        model: &Model,
        plan: Plan,
        store: Store,
        options: &Options,
    ) -> Result<Box<dyn Backend>> {
        let (shape, threads, profile) = (self.budget.shape, self.threads, options.profile);
        match self.processor {
            Processor::Cpu => {
                let options = cpu::Options { shape, threads, profile };
                Ok(Box::new(Cpu::new(&model.gguf, Arc::new(plan), store, options)?))
            }
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, StateShape { context, batch, .. }) = (self.processor.name(), self.budget.shape);
        write!(f, "{name}, {} threads, context {context}, prefill chunk {batch}", self.threads)
    }
}

impl Engine {
    pub fn load(model: Arc<Model>, options: &Options) -> Result<Self> {
        let mut plan = model.plan()?;
        // Taken before look-ahead is added, which changes no state.
        let computation = format!("{:?}", plan.ops);
        let placement = Placement::new(&model, &plan, options)?;
        let budget = placement.budget;
        let (context, trained) = (budget.shape.context, model.trained_context);
        if context > trained.max(Options::USUAL_CONTEXT) {
            note!("note: the model was trained on {trained} tokens, and may ramble past them");
        }
        if budget.streams() {
            plan.add_look_ahead(options.look_ahead);
        }

        let layout = Layout::new(&plan.states, budget.shape);
        let directory = options.state_dir.as_ref().map(|path| {
            let owner = (StateDir::identify(&model.gguf)?, computation);
            StateDir::open(path, options.state_dir_cap, owner, &layout)
        });
        let archive = Archive::new(budget.parking_bytes, directory.transpose()?);

        let usage = Arc::new(Usage::new(&Catalog::new(&plan.banks)));
        let warm_start =
            WarmStart::load(&model.gguf, Arc::clone(&usage), options.census, &options.hotlist)?;
        let mut store = open_store(&model, &usage, budget.cache_bytes, options)?;
        store.heat_mut().seed(warm_start.counts());
        let backend = placement.start(&model, plan, store, options)?;
        let sequence = Sequence::new(backend, layout, budget.checkpoints);
        Ok(Self { model, usage, placement, sequence, archive, warm_start })
    }
}

fn open_store(
    model: &Model,
    usage: &Arc<Usage>,
    cache_bytes: usize,
    options: &Options,
) -> Result<Store> {
    let paths: Vec<_> = model.gguf.shards().iter().map(|shard| &shard.path).collect();
    let queue_depth = options.queue_depth.unwrap_or(experts::Options::default().queue_depth);
    let options =
        experts::Options { cache_bytes, io: options.io, queue_depth, faults: options.faults };
    Store::new(usage.catalog().clone(), &paths, options, Arc::clone(usage))
}
