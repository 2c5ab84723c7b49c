//! A step as graph segments, each on one card. Events order them, so no kernel waits for another card.
//!
//! The first and the last segment are the main card's, and its stream ends after all the others.

use std::ops::Range;
use std::rc::Rc;

use super::encode::{COLLECT_LANE, Encoder, HostProducts, MissChannel};
use super::gpu::Launch;
use super::watchdog::Recording;
use super::{Machine, StepSize};
use crate::backend::Phase;
use crate::error::Result;
use crate::plan::{Experts, Op, Value};

pub struct Segment<Work = Vec<Launch>> {
    card: usize,
    /// The cards whose earlier segments must end first.
    after: Vec<usize>,
    /// The output of the n-gram op that it starts with, whose rows the host reads while earlier
    /// segments run.
    table_rows: Option<Value>,
    pub work: Work,
}

/// A segment's graphs, each with what the host runs after it.
pub type Captured = Vec<(Recording, Option<Rc<HostProducts>>)>;

/// Collects the segments of some of a step's ops.
struct Segmenter<'a> {
    machine: &'a mut Machine,
    size: StepSize,
    channel: Option<&'a MissChannel>,
    segments: Vec<Segment>,
}

impl Machine {
    /// `ops` starts and ends on the main card, or at a handover.
    pub fn encode_segments(
        &mut self,
        size: StepSize,
        channel: Option<&MissChannel>,
        ops: Range<usize>,
    ) -> Result<Vec<Segment>> {
        let mut segmenter = Segmenter { machine: self, size, channel, segments: Vec::new() };
        segmenter.start_segment(0, Vec::new());
        segmenter.add(ops).map(|()| segmenter.segments)
    }

    pub fn queue_ops(&mut self, size: StepSize, ops: Range<usize>) -> Result<()> {
        let segments = self.encode_segments(size, None, ops)?;
        self.submit_segments(size.phase, &segments)
    }

    pub fn submit_segments(&mut self, phase: Phase, segments: &[Segment]) -> Result<()> {
        segments.iter().try_for_each(|segment| {
            self.await_inputs(segment)?;
            self.submit(segment.card, phase, &segment.work)
        })
    }

    /// Those of a decode step of so many rows. Layers are much alike, so graphs of equally many
    /// launches take about equally long.
    pub fn capture(&self, segments: Vec<Segment>, rows: usize) -> Result<Vec<Segment<Captured>>> {
        let launches: usize = segments.iter().map(|segment| segment.work.len()).sum();
        let graphs = self.cards.iter().map(|card| {
            card.gpu.graphs_for(&self.plan, &card.scratch(Phase::Decode).path, rows, self.misses)
        });
        let most = launches.div_ceil(graphs.max().unwrap_or(1)).max(1);
        let capture = |Segment { card, after, table_rows, work }: Segment| {
            let runs = work.split_inclusive(|launch| launch.then.is_some());
            let graphs = runs.flat_map(|run| run.chunks(most)).map(|run| {
                let then = run.last().and_then(|last| last.then.clone());
                Ok((self.cards[card].gpu.record(run, true)?, then))
            });
            Ok(Segment { card, after, table_rows, work: graphs.collect::<Result<_>>()? })
        };
        segments.into_iter().map(capture).collect()
    }

    pub fn replay(&mut self, segments: &[Segment<Captured>]) -> Result<()> {
        segments.iter().try_for_each(|segment| {
            self.await_inputs(segment)?;
            segment.work.iter().try_for_each(|(graph, then)| {
                self.cards[segment.card].gpu.replay(graph)?;
                self.run_on_host(Phase::Decode, then.as_deref())
            })
        })
    }

    fn await_inputs<Work>(&mut self, segment: &Segment<Work>) -> Result<()> {
        if let Some((feed, out)) = self.ngrams.as_mut().zip(segment.table_rows) {
            feed.supply(out, &mut self.cards[0].inputs, &self.spans, &mut self.workers);
        }
        segment.after.iter().map(|&card| &self.cards[card]).try_for_each(|other| {
            other.gpu.stream.record(&other.reached)?;
            self.cards[segment.card].gpu.stream.wait_for(&other.reached)
        })
    }
}

impl Segmenter<'_> {
    fn start_segment(&mut self, card: usize, after: Vec<usize>) {
        self.segments.push(Segment { card, after, table_rows: None, work: Vec::new() });
    }

    fn segment(&mut self) -> &mut Segment {
        self.segments.last_mut().expect("the first is made at once")
    }

    /// Adds to the present segment.
    fn encode(&mut self, build: impl FnOnce(&mut Encoder) -> Result<()>) -> Result<()> {
        let card = self.segment().card;
        let launches = self.machine.encode_on(card, self.size, self.channel, build)?;
        self.segment().work.extend(launches);
        Ok(())
    }

    fn add(&mut self, ops: Range<usize>) -> Result<()> {
        let (plan, transfers) = (self.machine.plan.clone(), self.machine.transfers.clone());
        // The trunk's end takes in the handover to the head.
        let end = ops.end + usize::from(ops.end == plan.head_start);
        let mut first = ops.start;
        for handover in transfers.handovers.iter().filter(|at| (ops.start..end).contains(&at.op)) {
            self.add_run(first..handover.op)?;
            let from = self.segment().card;
            self.encode(|encoder| encoder.send(&transfers, &handover.sent, from == 0))?;
            self.start_segment(handover.to, vec![from]);
            self.encode(|encoder| {
                encoder.receive(&transfers, &handover.received, handover.to != 0)
            })?;
            first = handover.op;
        }
        self.add_run(first..ops.end)
    }

    /// Ops of the present segment's card.
    fn add_run(&mut self, ops: Range<usize>) -> Result<()> {
        let plan = self.machine.plan.clone();
        let (mut first, mut spares) = (ops.start, Vec::new());
        for index in ops.clone() {
            if let Op::Ngrams(op) = &plan.ops[index] {
                self.add_beside(first..index, std::mem::take(&mut spares))?;
                self.start_segment(0, Vec::new());
                (first, self.segment().table_rows) = (index, Some(op.out));
            }
            let Op::Experts(op) = &plan.ops[index] else { continue };
            let holders = self.machine.holders(op.bank);
            if self.channel.is_some() && !holders.is_empty() {
                self.add_beside(first..index, spares)?;
                self.call_on(&holders, index, op)?;
                (first, spares) = (index, holders);
            }
        }
        self.add_beside(first..ops.end, spares)
    }

    /// Starts these cards on their share of an op's experts.
    fn call_on(&mut self, spares: &[usize], index: usize, op: &Experts) -> Result<()> {
        let (transfers, inputs) = (self.machine.transfers.clone(), [op.x, op.picks]);
        self.encode(|encoder| encoder.send(&transfers, &inputs, true))?;
        for &card in spares {
            let spare = self.machine.cards[card].spare.as_ref().expect("a holder").addresses();
            self.start_segment(card, vec![0]);
            self.encode(|encoder| {
                encoder.receive(&transfers, &inputs, true)?;
                encoder.spare_experts(index, op, spare)
            })?;
        }
        self.start_segment(0, Vec::new());
        Ok(())
    }

    /// Ops, of which the first runs beside these cards until it collects their outputs.
    fn add_beside(&mut self, ops: Range<usize>, spares: Vec<usize>) -> Result<()> {
        self.encode(|encoder| encoder.ops(ops))?;
        if !spares.is_empty() {
            let work = &mut self.segment().work;
            let collection = work.iter().position(|launch| launch.stage.0 == COLLECT_LANE);
            let work = work.split_off(collection.expect("spares use the lane's buffers"));
            self.segments.push(Segment { card: 0, after: spares, table_rows: None, work });
        }
        Ok(())
    }
}
