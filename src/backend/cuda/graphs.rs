//! Decode as one graph a step. Routers find their experts themselves, and ask the host for misses.

use std::collections::HashMap;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::args::{HALT_DECLINED, Halt, Job, MAX_PAIRS, Relay};
use super::encode::{Posting, PostingRoute, log_entries};
use super::legs::Leg;
use super::tiers::{Lane, Mailboxes, Responder, Tiers};
use super::{Machine, Options};
use crate::error::Result;
use crate::experts::{Catalog, Tier, Usage};
use crate::gguf::Gguf;
use crate::plan::DECODE_ROWS;
use crate::sys::cuda::{Address, DeviceBuf, Event, Graph, HostBuf};

/// How often a sleeping step looks whether the GPU has stopped without the responder's knowing.
const WATCH: Duration = Duration::from_millis(20);

pub struct Graphs {
    /// By the step's rows and those that go through the head.
    graphs: HashMap<(usize, Range<usize>), Vec<Leg<Graph>>>,
    posting: Posting,
    post: Post,
    directory: DeviceBuf,
    _lists: [DeviceBuf; 2],
}

/// What is behind [`PostingRoute`]'s addresses.
enum Post {
    Log { _device: DeviceBuf, host: HostBuf },
    Mail(Mail),
}

struct Mail {
    /// First, since it must end before the memory that it uses is freed.
    responder: Responder,
    usage: Arc<Usage>,
    relay: DeviceBuf,
    halt: HostBuf,
    ended: Event,
    _shared: Vec<HostBuf>,
}

/// Where a step stopped short, for the host to drive the rest.
pub struct Declined {
    pub op: usize,
}

impl Graphs {
    /// `arena` is the host cache as kernels see it, or `None` if no expert is ever missing.
    pub fn new(
        machine: &Machine,
        gguf: &Gguf,
        tiers: &Arc<Mutex<Tiers>>,
        arena: Option<Address>,
        options: &Options,
    ) -> Result<Self> {
        let (context, catalog) = (&machine.main().gpu.context, Catalog::new(&machine.plan.banks));
        let (post, route) = match arena {
            Some(arena) => Mail::start(machine, gguf, tiers, arena, options)?,
            None => {
                let bytes = 2 * log_entries(machine.plan.banks.len(), DECODE_ROWS);
                let (device, host) =
                    (DeviceBuf::new(context, bytes)?, HostBuf::new(context, bytes)?);
                machine.main().gpu.stream.zero(&device, 0..bytes)?;
                let route = PostingRoute::Log { device: device.address(), host: host.address() };
                (Post::Log { _device: device, host }, route)
            }
        };
        let directory = DeviceBuf::new(context, catalog.len() * size_of::<Address>())?;
        let jobs = DeviceBuf::new(context, MAX_PAIRS as usize * size_of::<Job>())?;
        let pairs = DeviceBuf::new(context, MAX_PAIRS as usize * 4)?;
        let posting = Posting {
            catalog,
            jobs: jobs.address(),
            pairs: pairs.address(),
            directory: directory.address(),
            route,
        };
        Ok(Self { graphs: HashMap::new(), posting, post, directory, _lists: [jobs, pairs] })
    }

    /// Runs a step to its end, or to the layer that the host declines.
    pub fn run(
        &mut self,
        machine: &mut Machine,
        tiers: &Mutex<Tiers>,
        sequence: u32,
        rows: usize,
        head: Range<usize>,
    ) -> Result<Option<Declined>> {
        if let Some(directory) = Tiers::lock(tiers).fresh_directory().filter(|all| !all.is_empty())
        {
            machine.main().gpu.stream.upload(&self.directory, 0, &directory)?;
        }
        let (posting, key) = (&self.posting, (rows, head.clone()));
        let from = |machine: &mut Machine, first: usize| {
            encode(machine, posting, first, rows, head.clone())
        };
        if machine.profile.is_none() && !self.graphs.contains_key(&key) {
            let legs = from(machine, 0)?;
            self.graphs.insert(key.clone(), machine.capture(legs)?);
        }
        let start = |machine: &mut Machine, first: usize| match self.graphs.get(&key) {
            Some(legs) if first == 0 => machine.replay(legs),
            _ => from(machine, first).and_then(|legs| machine.submit_legs(rows, &legs)),
        };

        match &mut self.post {
            Post::Log { host, .. } => {
                start(machine, 0)?;
                machine.main().gpu.stream.synchronize()?;
                // SAFETY: the step has ended.
                count_picks(
                    &mut Tiers::lock(tiers),
                    &posting.catalog,
                    unsafe { host.items() },
                    rows,
                );
                Ok(None)
            }
            Post::Mail(mail) => {
                mail.responder.begin_step(sequence, rows);
                let declined = mail.see_through(machine, start);
                let answered = mail.responder.end_step();
                Tiers::lock(tiers).take_back();
                answered.and(declined)
            }
        }
    }
}

fn encode(
    machine: &mut Machine,
    posting: &Posting,
    first: usize,
    rows: usize,
    head: Range<usize>,
) -> Result<Vec<Leg>> {
    let mut legs = machine.encode_legs(rows, Some(posting), first..machine.plan.head_start)?;
    let start = machine.encode_on(0, rows, Some(posting), |encoder| encoder.begin_step())?;
    legs[0].work.splice(..0, start);
    let end = &mut legs.last_mut().expect("there is a first").work;
    end.extend(machine.encode_on(0, rows, Some(posting), |encoder| encoder.send_log())?);
    if !head.is_empty() {
        end.extend(machine.encode_head(rows, head, Some(posting))?);
    }
    Ok(legs)
}

fn count_picks(tiers: &mut Tiers, catalog: &Catalog, log: &mut [u16], rows: usize) {
    for (id, bank) in catalog.banks() {
        let picks = &mut log[log_entries(id.0, rows)..][..rows * bank.top_k];
        picks.sort_unstable();
        for same in picks.chunk_by(|a, b| a == b) {
            tiers.count(catalog.id(id, same[0].into()), Tier::Vram, same.len(), rows);
        }
    }
}

impl Mail {
    fn start(
        machine: &Machine,
        gguf: &Gguf,
        tiers: &Arc<Mutex<Tiers>>,
        arena: Address,
        options: &Options,
    ) -> Result<(Post, PostingRoute)> {
        let (gpu, plan, context) =
            (&machine.main().gpu, &*machine.plan, &machine.main().gpu.context);
        let mut shared = vec![HostBuf::new(context, Mailboxes::bytes(plan.banks.len()))?];
        // SAFETY: the buffer is new and of the right size, and outlives the responder.
        let mailboxes = unsafe { Mailboxes::new(shared[0].pointer(), plan.banks.len()) };
        let mut lane = None;
        let has_lane = options.lane != Some(false) && plan.banks.iter().any(Lane::can_run);
        // Spare cards leave their outputs in the lane's buffer.
        let collects = has_lane || machine.cards.iter().any(|card| card.spare.is_some());
        for bytes in Lane::buffer_bytes(plan).into_iter().filter(|_| collects) {
            shared.push(HostBuf::new(context, bytes)?);
        }
        if has_lane {
            let (buffers, rate) =
                ([shared[1].pointer(), shared[2].pointer()], gpu.upload_bytes_per_s()?);
            // SAFETY: these buffers have the sizes asked for, and outlive the responder too.
            lane = Some(unsafe {
                Lane::new(gguf, plan, options.threads, rate, options.lane == Some(true), buffers)
            }?);
        }
        let (relay, halt) = (
            DeviceBuf::new(context, size_of::<Relay>())?,
            HostBuf::new(context, size_of::<Halt>())?,
        );
        let route = PostingRoute::Mail {
            mailboxes: shared[0].address(),
            relay: relay.address(),
            halt: halt.address(),
            lane: collects.then(|| [shared[1].address(), shared[2].address()]),
        };
        let (usage, ended) = (Arc::clone(Tiers::lock(tiers).store.usage()), Event::new(context)?);
        let responder = Responder::start(plan, Arc::clone(tiers), mailboxes, arena, lane)?;
        Ok((Post::Mail(Self { responder, usage, relay, halt, ended, _shared: shared }), route))
    }

    /// Starts the step, and starts it again from each op at which the GPU tires of waiting.
    fn see_through(
        &mut self,
        machine: &mut Machine,
        start: impl Fn(&mut Machine, usize) -> Result<()>,
    ) -> Result<Option<Declined>> {
        let mut first = 0;
        loop {
            start(machine, first)?;
            let stream = &machine.main().gpu.stream;
            stream.record(&self.ended)?;
            while !self.ended.is_reached()? && !self.responder.has_finished_within(WATCH) {}
            stream.synchronize()?;
            // SAFETY: a halt is plain numbers, and no kernel is running.
            let halt: Halt = std::mem::take(unsafe { &mut self.halt.items()[0] });
            match halt.reason as u32 {
                0 => return Ok(None),
                HALT_DECLINED => return Ok(Some(Declined { op: halt.op as usize })),
                _ => self.usage.mailbox_timeouts.add(1),
            }
            // A write-back must not run twice, so the relay goes on after the orders carried out.
            for field in [offset_of!(Relay, executed), offset_of!(Relay, progress)] {
                stream.upload(&self.relay, field, &[halt.executed])?;
            }
            first = halt.op as usize;
        }
    }
}
