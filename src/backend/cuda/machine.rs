//! A plan on one card or several, and the means to run its ops there.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::card::Card;
use super::crossings::Crossings;
use super::encode::{Encoder, Posting};
use super::gpu::Launch;
use super::logits::Logits;
use super::{Gpu, Options};
use crate::backend::Profile;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::plan::{BankId, DECODE_ROWS, Plan, StateId};

pub struct Machine {
    pub plan: Arc<Plan>,
    pub logits: Logits,
    pub profile: Option<Profile>,
    pub crossings: Rc<Crossings>,
    /// The main one first.
    pub cards: Vec<Card>,
}

impl Machine {
    pub fn new(gpus: Vec<Gpu>, gguf: &Gguf, plan: Arc<Plan>, options: &Options) -> Result<Self> {
        let cards = gpus.into_iter().enumerate();
        let cards = cards.map(|(card, gpu)| Card::new(gpu, card, gguf, &plan, options));
        let mut cards = cards.collect::<Result<Vec<_>>>()?;
        let (logits, main) = (cards[0].scratch(1).input(plan.logits()), &mut cards[0].gpu);
        Ok(Self {
            logits: Logits::new(main, logits)?,
            profile: options.profile.then(Profile::default),
            crossings: Rc::new(Crossings::new(main, &plan, &options.split, options.shape.batch)?),
            cards,
            plan,
        })
    }

    pub fn main(&self) -> &Card {
        &self.cards[0]
    }

    pub fn owner(&self, state: StateId) -> &Card {
        self.cards.iter().find(|card| card.resident.holds(state)).expect("each state has a card")
    }

    /// The cards whose resident sets have some of this bank's experts.
    pub fn holders(&self, bank: BankId) -> Vec<usize> {
        let holds = |card: &Card| card.spare.as_ref().is_some_and(|set| set.holds_any(bank));
        (0..self.cards.len()).filter(|&card| holds(&self.cards[card])).collect()
    }

    pub fn encode_on(
        &mut self,
        card: usize,
        rows: usize,
        posting: Option<&Posting>,
        build: impl FnOnce(&mut Encoder) -> Result<()>,
    ) -> Result<Vec<Launch>> {
        let mut encoder = self.cards[card].encoder(&self.plan, rows, posting);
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
        let floats = self.main().scratch(rows).input(hidden).floats;
        let segments = self.logits.segment_args();
        self.encode_on(0, wanted.len(), posting, |encoder| {
            encoder.hidden = Some(floats + (4 * wanted.start * hidden.width) as u64);
            encoder.ops(ops)?;
            encoder.best_of_segments(segments)
        })
    }

    /// Queues launches that belong to a step of `rows`. Under the profile it waits for them too.
    pub fn submit(&mut self, card: usize, rows: usize, launches: &[Launch]) -> Result<()> {
        let gpu = &mut self.cards[card].gpu;
        let Some(profile) = &mut self.profile else {
            return launches.iter().try_for_each(|launch| gpu.queue(launch, false));
        };
        for (launch, time) in launches.iter().zip(gpu.time(launches, rows <= DECODE_ROWS)?) {
            profile.add(rows, launch.stage.0, time, launch.stage.1);
        }
        Ok(())
    }

    /// On the main card.
    pub fn queue(
        &mut self,
        rows: usize,
        build: impl FnOnce(&mut Encoder) -> Result<()>,
    ) -> Result<()> {
        let launches = self.encode_on(0, rows, None, build)?;
        self.submit(0, rows, &launches)
    }
}
