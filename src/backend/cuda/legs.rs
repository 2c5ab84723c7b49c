//! A step as legs, each on one card. Events order them, so no kernel waits for another card.
//!
//! The first and the last leg are the main card's, and its stream ends after all the others.

use std::ops::Range;

use super::Machine;
use super::encode::{COLLECT_LANE, Encoder, Posting};
use super::gpu::Launch;
use crate::error::Result;
use crate::plan::{Experts, Op};
use crate::sys::cuda::Graph;

pub struct Leg<Work = Vec<Launch>> {
    card: usize,
    /// The cards whose earlier legs must end first.
    after: Vec<usize>,
    pub work: Work,
}

/// Collects the legs of some of a step's ops.
struct Itinerary<'a> {
    machine: &'a mut Machine,
    rows: usize,
    posting: Option<&'a Posting>,
    legs: Vec<Leg>,
}

impl Machine {
    /// `ops` starts and ends on the main card, or at a handover.
    pub fn encode_legs(
        &mut self,
        rows: usize,
        posting: Option<&Posting>,
        ops: Range<usize>,
    ) -> Result<Vec<Leg>> {
        let mut itinerary = Itinerary { machine: self, rows, posting, legs: Vec::new() };
        itinerary.start_leg(0, Vec::new());
        itinerary.add(ops).map(|()| itinerary.legs)
    }

    pub fn queue_ops(&mut self, rows: usize, ops: Range<usize>) -> Result<()> {
        let legs = self.encode_legs(rows, None, ops)?;
        self.submit_legs(rows, &legs)
    }

    pub fn submit_legs(&mut self, rows: usize, legs: &[Leg]) -> Result<()> {
        legs.iter().try_for_each(|leg| {
            self.await_others(leg)?;
            self.submit(leg.card, rows, &leg.work)
        })
    }

    pub fn capture(&self, legs: Vec<Leg>) -> Result<Vec<Leg<Graph>>> {
        let capture = |Leg { card, after, work }: Leg| {
            Ok(Leg { card, after, work: self.cards[card].gpu.capture(&work, true)? })
        };
        legs.into_iter().map(capture).collect()
    }

    pub fn replay(&self, legs: &[Leg<Graph>]) -> Result<()> {
        legs.iter().try_for_each(|leg| {
            self.await_others(leg)?;
            self.cards[leg.card].gpu.stream.replay(&leg.work)
        })
    }

    fn await_others<Work>(&self, leg: &Leg<Work>) -> Result<()> {
        leg.after.iter().map(|&card| &self.cards[card]).try_for_each(|other| {
            other.gpu.stream.record(&other.reached)?;
            self.cards[leg.card].gpu.stream.wait_for(&other.reached)
        })
    }
}

impl Itinerary<'_> {
    fn start_leg(&mut self, card: usize, after: Vec<usize>) {
        self.legs.push(Leg { card, after, work: Vec::new() });
    }

    fn leg(&mut self) -> &mut Leg {
        self.legs.last_mut().expect("the first is made at once")
    }

    /// Adds to the present leg.
    fn encode(&mut self, build: impl FnOnce(&mut Encoder) -> Result<()>) -> Result<()> {
        let card = self.leg().card;
        let launches = self.machine.encode_on(card, self.rows, self.posting, build)?;
        self.leg().work.extend(launches);
        Ok(())
    }

    fn add(&mut self, ops: Range<usize>) -> Result<()> {
        let (plan, crossings) = (self.machine.plan.clone(), self.machine.crossings.clone());
        // The trunk's end takes in the handover to the head.
        let end = ops.end + usize::from(ops.end == plan.head_start);
        let mut first = ops.start;
        for handover in crossings.handovers.iter().filter(|at| (ops.start..end).contains(&at.op)) {
            self.add_run(first..handover.op)?;
            let from = self.leg().card;
            self.encode(|encoder| encoder.send(&crossings, &handover.sent, from == 0))?;
            self.start_leg(handover.to, vec![from]);
            self.encode(|encoder| {
                encoder.receive(&crossings, &handover.received, handover.to != 0)
            })?;
            first = handover.op;
        }
        self.add_run(first..ops.end)
    }

    /// Ops of the present leg's card.
    fn add_run(&mut self, ops: Range<usize>) -> Result<()> {
        let plan = self.machine.plan.clone();
        let (mut first, mut spares) = (ops.start, Vec::new());
        for index in ops.clone() {
            let Op::Experts(op) = &plan.ops[index] else { continue };
            let holders = self.machine.holders(op.bank);
            if self.posting.is_some() && !holders.is_empty() {
                self.add_beside(first..index, spares)?;
                self.call_on(&holders, index, op)?;
                (first, spares) = (index, holders);
            }
        }
        self.add_beside(first..ops.end, spares)
    }

    /// Starts these cards on their share of an op's experts.
    fn call_on(&mut self, spares: &[usize], index: usize, op: &Experts) -> Result<()> {
        let (crossings, inputs) = (self.machine.crossings.clone(), [op.x, op.picks]);
        self.encode(|encoder| encoder.send(&crossings, &inputs, true))?;
        for &card in spares {
            let spare = self.machine.cards[card].spare.as_ref().expect("a holder").addresses();
            self.start_leg(card, vec![0]);
            self.encode(|encoder| {
                encoder.receive(&crossings, &inputs, true)?;
                encoder.spare_experts(index, op, spare)
            })?;
        }
        self.start_leg(0, Vec::new());
        Ok(())
    }

    /// Ops, of which the first runs beside these cards until it collects their outputs.
    fn add_beside(&mut self, ops: Range<usize>, spares: Vec<usize>) -> Result<()> {
        self.encode(|encoder| encoder.ops(ops))?;
        if !spares.is_empty() {
            let work = &mut self.leg().work;
            let collection = work.iter().position(|launch| launch.stage.0 == COLLECT_LANE);
            let work = work.split_off(collection.expect("spares use the lane's buffers"));
            self.legs.push(Leg { card: 0, after: spares, work });
        }
        Ok(())
    }
}
