//! One card's share of a plan's weights, state and scratch.

use std::collections::HashMap;

use super::encode::{Encoder, Posting};
use super::inputs::Inputs;
use super::resident::Resident;
use super::scratch::{Path, Scratch};
use super::split::Share;
use super::tiers::Spare;
use super::{Gpu, Options, Traits};
use crate::error::Result;
use crate::gguf::Gguf;
use crate::plan::{DECODE_ROWS, Plan, StateShape};
use crate::sys::cuda::{DeviceBuf, Event, Graph};

pub struct Card {
    /// For [`Self::keep`], by rows. A card with no recurrence needs none.
    replays: HashMap<usize, Option<Graph>>,
    pub resident: Resident,
    pub inputs: Inputs,
    pub spare: Option<Spare>,
    /// Marks the point in its stream that another card waits for.
    pub reached: Event,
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

pub fn layouts(traits: Traits, plan: &Plan, shape: StateShape, share: &Share) -> Vec<Scratch> {
    let paths = paths(traits, shape).filter(|path| !path.bulk || share.prefills());
    paths.map(|path| Scratch::new(plan, path, share)).collect()
}

impl Card {
    pub fn new(gpu: Gpu, card: usize, gguf: &Gguf, plan: &Plan, options: &Options) -> Result<Self> {
        let (share, shape) = (options.split.share(plan, card), options.shape);
        let mut layouts = layouts(gpu.traits, plan, shape, &share);
        let memory = DeviceBuf::new(&gpu.context, layouts.iter().map(|layout| layout.bytes).sum())?;
        let mut offset = 0;
        for layout in &mut layouts {
            layout.base = memory.at(offset, layout.bytes);
            offset += layout.bytes;
        }
        let (vram_bytes, inputs) = match card {
            0 => (options.dense_vram_bytes, Inputs::new(&gpu, gguf, plan, shape.batch)?),
            _ => (usize::MAX, Inputs::without_embeddings(&gpu)?),
        };
        Ok(Self {
            resident: Resident::load(&gpu, gguf, plan, &share, shape, vram_bytes)?,
            replays: HashMap::new(),
            inputs,
            spare: None,
            reached: Event::new(&gpu.context)?,
            layouts,
            _scratch: memory,
            gpu,
        })
    }

    pub fn scratch(&self, rows: usize) -> &Scratch {
        &self.layouts[usize::from(rows > DECODE_ROWS)]
    }

    /// Takes the first `rows` of a tentative step into the recurrent state.
    pub fn keep(&mut self, plan: &Plan, rows: usize) -> Result<()> {
        if !self.replays.contains_key(&rows) {
            let mut encoder = self.encoder(plan, rows, None);
            let launches = encoder.replay_journals().map(|()| encoder.launches)?;
            let graph = (!launches.is_empty()).then(|| self.gpu.capture(&launches, true));
            self.replays.insert(rows, graph.transpose()?);
        }
        let Some(graph) = &self.replays[&rows] else { return Ok(()) };
        self.gpu.stream.replay(graph)?;
        self.gpu.stream.synchronize()
    }

    /// It sees no other card's memory, and so cannot name any.
    pub fn encoder<'a>(
        &'a mut self,
        plan: &'a Plan,
        rows: usize,
        posting: Option<&'a Posting>,
    ) -> Encoder<'a> {
        Encoder {
            gpu: &mut self.gpu,
            plan,
            resident: &self.resident,
            scratch: &self.layouts[usize::from(rows > DECODE_ROWS)],
            inputs: &self.inputs,
            rows,
            hidden: None,
            posting,
            launches: Vec::new(),
        }
    }
}
