//! Starts a back end as the placement has it.

use std::sync::Arc;

use super::backends::Backends;
use super::cache::{Owner, PrefixCache, Settings, StateDir};
use super::drafter::Placed;
use super::layout::Layout;
use super::memory::Roles;
use super::scheduler::Scheduler;
use super::speculation::Speculator;
use super::{Arrangement, Cards, Engine, Model, Options, Parallel, Placement};
use crate::backend::cpu::{self, Cpu};
use crate::backend::cuda::{self, Cuda};
use crate::backend::{Backend, ReadAhead};
use crate::error::{Result, note};
use crate::experts::{self, Catalog, Store, Usage, WarmStart};
use crate::gguf::Gguf;
use crate::models::Caveat;
use crate::plan::Plan;

impl Placement {
    /// `gpus` are the devices that have a role, the main one first.
    pub(super) fn start(
        &self,
        gguf: &Gguf,
        plan: Plan,
        gpus: Vec<cuda::Gpu>,
        store: Store,
        options: &Options,
    ) -> Result<Box<dyn Backend>> {
        let (shape, threads, profile) = (self.budget.shape, self.threads, options.profile);
        let Some(roles) = &self.roles else {
            let options = cpu::Options { shape, threads, profile };
            return Ok(Box::new(Cpu::new(gguf, Arc::new(plan), store, options)?));
        };
        let options = cuda::Options {
            shape,
            dense_vram_bytes: roles.vram.dense_bytes,
            cache_bytes: roles.vram.cache_bytes,
            in_place: self.is_unified(),
            split: roles.split(),
            threads,
            // On unified memory the CPU would only compete for the same bandwidth.
            lane: options.cpu_lane.or(self.is_unified().then_some(false)),
            mailbox: options.mailbox,
            profile,
        };
        Ok(Box::new(Cuda::new(gpus, gguf, Arc::new(plan), store, &options)?))
    }
}

impl Engine {
    pub fn load(model: Arc<Model>, options: &Options) -> Result<Self> {
        Self::load_on(Cards::open(options)?, model, options)
    }

    /// For a caller that has the cards open already.
    pub fn load_on(cards: Cards, model: Arc<Model>, options: &Options) -> Result<Self> {
        model.check_tokens(&options.speculation.script)?;
        let Arrangement { mut plan, placement, drafter } =
            Arrangement::new(&model, &cards.devices, options)?;
        if let Some(roles) = placement.roles.as_ref().filter(|roles| roles.are_news()) {
            note!("{roles}");
        }
        placement.note_overflow(options);
        let budget = placement.budget;
        let slots = budget.shape.capacity.slots;
        if let Parallel::AtMost(asked) | Parallel::Batch(Some(asked)) = options.parallel
            && slots < asked
        {
            note!("note: memory allows --parallel {slots}, not {asked}; try a smaller --ctx");
        }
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

        let mut layout = Layout::new(&plan.states, budget.shape);
        if let Some(drafter) = &drafter {
            layout = layout.and(&drafter.plan().states, drafter.placement.budget.shape);
        }
        let directory = options.state_dir.as_ref().map(|path| {
            let owner = Owner::new(&model.gguf, drafter.as_ref().and_then(Placed::gguf), options)?;
            StateDir::open(path, options.state_dir_cap, owner, &layout)
        });
        let settings = Settings {
            host_bytes: budget.reuse_bytes,
            checkpoints: budget.checkpoints,
            on_card: placement.roles.is_some(),
            streams: placement.streams(),
            keeps_conversations: !matches!(options.parallel, Parallel::Batch { .. }),
        };
        let cache = PrefixCache::new(budget.shape, settings, directory.transpose()?);

        let usage = Arc::new(Usage::new(&Catalog::new(&plan.banks)));
        let warm_start =
            WarmStart::load(&model.gguf, Arc::clone(&usage), options.census, &options.hotlist)?;
        let mut store = open_store(&model.gguf, &usage, budget.cache_bytes, options)?;
        store.heat_mut().seed(warm_start.counts());
        let gpus = cards.take(&placement.roles.as_ref().map_or(Vec::new(), Roles::used));
        // Where RAM is short, pages read too early would be dropped again.
        let ahead = ReadAhead::new(&model.gguf, &plan, budget.available_bytes / 8);
        let target = ahead.during(|| placement.start(&model.gguf, plan, gpus, store, options))?;
        let drafter = drafter.map(|drafter| drafter.load(&model)).transpose()?;
        // What the kernel read ahead of the dense weights would set it reading ahead of experts.
        model.gguf.shards().iter().for_each(|shard| shard.forget(0, shard.len_bytes as usize));
        let (tokenizer, token_limit) = (model.shared_tokenizer().ok(), model.token_limit());
        let speculator =
            Speculator::new(&options.speculation, token_limit, slots, placement.streams());
        let backends = Backends { target, drafter, layout };
        let scheduler = Scheduler::new(tokenizer, token_limit, backends, cache, speculator);
        Ok(Self { model, usage, placement, scheduler, direct: None, warm_start })
    }
}

pub(super) fn open_store(
    gguf: &Gguf,
    usage: &Arc<Usage>,
    cache_bytes: usize,
    options: &Options,
) -> Result<Store> {
    let queue_depth = options.queue_depth.unwrap_or(experts::Options::default().queue_depth);
    let options =
        experts::Options { cache_bytes, io: options.io, queue_depth, faults: options.faults };
    Store::new(usage.catalog().clone(), gguf.shards(), options, Arc::clone(usage))
}
