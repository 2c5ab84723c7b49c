//! A plan's weights, state and scratch on one card, and the means to run ops on them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::encode::{Encoder, Posting};
use super::gpu::Launch;
use super::inputs::Inputs;
use super::logits::Logits;
use super::resident::Resident;
use super::scratch::{Path, Scratch};
use super::{Gpu, Options, Traits};
use crate::backend::Profile;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::plan::{DECODE_ROWS, Plan, StateShape};
use crate::sys::cuda::{DeviceBuf, Graph};

pub struct Machine {
    /// For [`Self::keep`], by rows. A plan with no recurrence needs none.
    replays: HashMap<usize, Option<Graph>>,
    pub plan: Arc<Plan>,
    pub resident: Resident,
    pub inputs: Inputs,
    pub logits: Logits,
    pub profile: Option<Profile>,
    /// Decode's, then prefill's if the batch is large enough to need one.
    layouts: Vec<Scratch>,
    _scratch: DeviceBuf,
    pub gpu: Gpu,
}

/// The paths that steps of this shape can take.
pub fn paths(traits: Traits, shape: StateShape) -> impl Iterator<Item = Path> {
    [false, true]
        .into_iter()
        .take(1 + usize::from(shape.batch > DECODE_ROWS))
        .map(move |bulk| Path { traits, shape, bulk })
}

impl Machine {
    pub fn new(mut gpu: Gpu, gguf: &Gguf, plan: Arc<Plan>, options: &Options) -> Result<Self> {
        let mut layouts: Vec<_> =
            paths(gpu.traits, options.shape).map(|path| Scratch::new(&plan, path)).collect();
        let memory = DeviceBuf::new(&gpu.context, layouts.iter().map(|layout| layout.bytes).sum())?;
        let mut offset = 0;
        for layout in &mut layouts {
            layout.base = memory.at(offset, layout.bytes);
            offset += layout.bytes;
        }
        Ok(Self {
            resident: Resident::load(&gpu, gguf, &plan, options.shape, options.dense_vram_bytes)?,
            inputs: Inputs::new(&gpu, gguf, &plan, options.shape.batch)?,
            logits: Logits::new(&mut gpu, layouts[0].input(plan.logits()))?,
            profile: options.profile.then(Profile::default),
            replays: HashMap::new(),
            layouts,
            _scratch: memory,
            plan,
            gpu,
        })
    }

    pub fn scratch(&self, rows: usize) -> &Scratch {
        &self.layouts[usize::from(rows > DECODE_ROWS)]
    }

    pub fn encode(
        &mut self,
        rows: usize,
        posting: Option<&Posting>,
        build: impl FnOnce(&mut Encoder) -> Result<()>,
    ) -> Result<Vec<Launch>> {
        let mut encoder = Encoder {
            gpu: &mut self.gpu,
            plan: &self.plan,
            resident: &self.resident,
            scratch: &self.layouts[usize::from(rows > DECODE_ROWS)],
            inputs: &self.inputs,
            rows,
            hidden: None,
            posting,
            launches: Vec::new(),
        };
        build(&mut encoder).map(|()| encoder.launches)
    }

    /// The head, for some rows of a step of `rows`.
    pub fn encode_head(
        &mut self,
        rows: usize,
        wanted: Range<usize>,
        posting: Option<&Posting>,
    ) -> Result<Vec<Launch>> {
        let (hidden, ops) = (self.plan.hidden(), self.plan.head_start..self.plan.ops.len());
        let start =
            self.scratch(rows).input(hidden).floats + (4 * wanted.start * hidden.width) as u64;
        let segments = self.logits.segment_args();
        self.encode(wanted.len(), posting, |encoder| {
            encoder.hidden = Some(start);
            encoder.ops(ops)?;
            encoder.best_of_segments(segments)
        })
    }

    /// Takes the first `rows` of a tentative step into the recurrent state.
    pub fn keep(&mut self, rows: usize) -> Result<()> {
        if !self.replays.contains_key(&rows) {
            let launches = self.encode(rows, None, |encoder| encoder.replay_journals())?;
            let graph = (!launches.is_empty()).then(|| self.gpu.capture(&launches, true));
            self.replays.insert(rows, graph.transpose()?);
        }
        let Some(graph) = &self.replays[&rows] else { return Ok(()) };
        self.gpu.stream.replay(graph)?;
        self.gpu.stream.synchronize()
    }

    /// Queues launches that belong to a step of `rows`. Under the profile it waits for them too.
    pub fn submit(&mut self, rows: usize, launches: &[Launch]) -> Result<()> {
        let Some(profile) = &mut self.profile else {
            return launches.iter().try_for_each(|launch| self.gpu.queue(launch, false));
        };
        for (launch, time) in launches.iter().zip(self.gpu.time(launches, rows <= DECODE_ROWS)?) {
            profile.add(rows, launch.stage.0, time, launch.stage.1);
        }
        Ok(())
    }

    pub fn queue(
        &mut self,
        rows: usize,
        build: impl FnOnce(&mut Encoder) -> Result<()>,
    ) -> Result<()> {
        let launches = self.encode(rows, None, build)?;
        self.submit(rows, &launches)
    }
}
