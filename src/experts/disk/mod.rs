//! Reads experts into the host cache's arena, on threads of its own.

mod faults;
mod hedge;
mod queue;
mod ring;
mod shard;
mod threads;

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use faults::Faults;
use hedge::Hedges;
pub use queue::Priority;
use queue::{Queue, Transfer};
use shard::{OpenCopy, Shard};

use super::{ExpertId, Options, Slot, Usage};
use crate::error::{Context, Error, Result, note};
use crate::gguf;
use crate::sys::memory::Arena;
use crate::sys::uring::Doorbell;

pub const DEFAULT_QUEUE_DEPTH: usize = 16;
const MAX_QUEUE_DEPTH: usize = 256;
/// Waking a thread costs a good part of a read, so with cores to spare a waiter first spins.
const SPIN: Duration = Duration::from_millis(2);
const SPIN_ABOVE_CORES: usize = 4;
/// The disk's rate is judged once, after it has been busy for this long.
const JUDGE_AFTER: Duration = Duration::from_secs(3);
const SLOW_GB_PER_S: f64 = 0.25;
/// How long the end waits for reads in flight.
const LAST_READS: Duration = Duration::from_millis(50);

/// How to read. Where one way is refused, the next is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    Uring,
    Pread,
    Buffered,
}

impl Io {
    pub const ALL: [Self; 3] = [Self::Uring, Self::Pread, Self::Buffered];

    pub fn name(self) -> &'static str {
        match self {
            Self::Uring => "uring",
            Self::Pread => "pread",
            Self::Buffered => "buffered",
        }
    }
}

/// What has become of the last read started into a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Reading,
    Ready,
    Failed,
}

struct State {
    queue: Queue,
    hedges: Hedges,
    /// When busy time was last counted.
    busy_since: Instant,
    judged: bool,
    stopping: bool,
    /// The ring's thread will not look at the queue until the doorbell rings.
    ring_asleep: bool,
    /// Blocking readers that are waiting for work.
    idle_readers: usize,
}

impl State {
    fn has_reads(&self) -> bool {
        self.queue.in_flight() > 0 || !self.hedges.is_idle()
    }
}

struct Shared {
    state: Mutex<State>,
    /// Written only while `state` is locked.
    statuses: Vec<AtomicU8>,
    /// These three say that the queue has changed: to blocking readers, to the ring's thread while
    /// it spins, and to that thread while it sleeps.
    work: Condvar,
    news: AtomicBool,
    doorbell: Doorbell,
    /// A job has ended, or the queue has become idle.
    progress: Condvar,
    shards: Vec<Shard>,
    arena: Arena,
    /// Those of the hedges.
    buffers: Arena,
    usage: Arc<Usage>,
    faults: faults::Injector,
    spin: Duration,
}

pub struct Disk {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Disk {
    pub fn new(
        sources: &[gguf::Shard],
        arena_bytes: usize,
        slots: usize,
        options: &Options,
        usage: Arc<Usage>,
    ) -> Result<Self> {
        let (shards, drives) = shard::open_all(sources, options)?;
        let is_mirrored = shards.iter().any(|shard| shard.copies.len() > 1);
        let most = if is_mirrored { hedge::MAX_DEPTH } else { MAX_QUEUE_DEPTH };
        let depth = options.queue_depth.clamp(1, most);
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let queue = Queue::new(slots, drives, depth);
        let (hedges, buffers) = Hedges::new(if is_mirrored { 2 * drives * depth } else { 0 })
            .context(|| "cannot prepare disk reads")?;
        let busy_since = Instant::now();
        let state = State {
            queue,
            hedges,
            busy_since,
            judged: false,
            stopping: false,
            ring_asleep: false,
            idle_readers: 0,
        };
        let shared = Shared {
            state: Mutex::new(state),
            statuses: (0..slots).map(|_| AtomicU8::new(Status::Reading as u8)).collect(),
            work: Condvar::new(),
            news: AtomicBool::new(false),
            doorbell: Doorbell::new().context(|| "cannot prepare disk reads")?,
            progress: Condvar::new(),
            shards,
            arena: Arena::new(arena_bytes).context(|| "cannot reserve the expert cache")?,
            buffers,
            usage,
            faults: faults::Injector::new(options.faults),
            spin: if cores > SPIN_ABOVE_CORES { SPIN } else { Duration::ZERO },
        };
        let mut disk = Self { shared: Arc::new(shared), workers: Vec::new() };
        if slots > 0 {
            disk.start_workers(options, drives, depth)?;
        }
        Ok(disk)
    }

    fn start_workers(&mut self, options: &Options, drives: usize, depth: usize) -> Result<()> {
        // The kernel would hand buffered reads to threads of its own.
        let mut copies = self.shared.shards.iter().flat_map(|shard| &shard.copies);
        if options.io == Io::Uring && copies.any(|copy| copy.file.is_direct()) {
            let late_reads = self.shared.lock().hedges.buffers();
            let open = || ring::open(&self.shared, drives * depth + late_reads);
            match options.faults.allow_uring().and_then(|()| open()) {
                Ok(ring) => return self.spawn(move |shared| ring::serve(shared, ring)),
                Err(error) => {
                    note!("note: io_uring is not available: {error}; using pread threads")
                }
            }
        }
        // A drive that hangs may have taken over all the others' reads first.
        let spare = usize::from(self.shared.lock().hedges.buffers() > 0);
        let readers = (drives + spare) * depth.min(threads::MAX_PER_DRIVE);
        (0..readers).try_for_each(|_| self.spawn(threads::serve))
    }

    fn spawn(&mut self, serve: impl FnOnce(&Shared) + Send + 'static) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        let worker =
            thread::Builder::new().name("pulsar-disk".into()).spawn(move || serve(&shared));
        self.workers.push(worker.context(|| "cannot start a thread for disk reads")?);
        Ok(())
    }

    pub fn arena(&self) -> &Arena {
        &self.shared.arena
    }

    pub fn status(&self, slot: Slot) -> Status {
        let status = self.shared.statuses[slot.index()].load(Acquire);
        [Status::Reading, Status::Ready, Status::Failed][usize::from(status)]
    }

    /// Why a slot's read failed.
    pub fn error(&self, slot: Slot) -> Error {
        self.shared.lock().queue.error(slot).expect("a failed read keeps its error").clone()
    }

    /// Reads an expert into the slot at `offset`, in place of any read under way there.
    pub fn start(&mut self, slot: Slot, id: ExpertId, offset: usize, priority: Priority) {
        let mut state = self.shared.lock();
        self.shared.enqueue(&mut state, slot, id, offset, priority);
        self.shared.wake(state);
    }

    /// Raises the priority of the slot's read, or starts it again if it failed.
    pub fn hasten(&mut self, slot: Slot, id: ExpertId, offset: usize, priority: Priority) {
        let mut state = self.shared.lock();
        match self.status(slot) {
            Status::Ready => return,
            Status::Reading => state.queue.promote(slot, priority),
            Status::Failed => self.shared.enqueue(&mut state, slot, id, offset, priority),
        }
        self.shared.wake(state);
    }

    /// Gives up the slot's read. What is in flight lands before the slot is read into again.
    pub fn cancel(&mut self, slot: Slot) {
        if self.status(slot) == Status::Reading {
            let mut state = self.shared.lock();
            state.queue.cancel(slot);
            self.shared.wake(state);
        }
    }

    /// Waits until `check`, which looks at statuses, has an answer.
    pub fn wait_for<T>(&self, check: impl Fn() -> Option<T>) -> T {
        let started = Instant::now();
        loop {
            if let Some(answer) = check() {
                return answer;
            }
            if started.elapsed() >= self.shared.spin {
                break;
            }
            thread::yield_now();
        }
        let mut state = self.shared.lock();
        loop {
            if let Some(answer) = check() {
                return answer;
            }
            state = self.shared.progress.wait(state).expect(POISONED);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.shared.lock().queue.is_idle()
    }

    pub fn await_idle(&self) {
        let busy = |state: &mut State| !state.queue.is_idle();
        drop(self.shared.progress.wait_while(self.shared.lock(), busy));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let mut state = self.shared.lock();
        state.stopping = true;
        self.shared.wake(state);
        let started = Instant::now();
        for worker in self.workers.drain(..) {
            // A worker that waits for a hung drive is left behind, and keeps its memory alive.
            let may_hang = || !worker.is_finished() && self.shared.lock().has_reads();
            while may_hang() && started.elapsed() < LAST_READS {
                thread::sleep(Duration::from_millis(1));
            }
            if !may_hang() {
                // A worker that panicked has already said so.
                let _ = worker.join();
            }
        }
    }
}

const POISONED: &str = "a disk thread panicked";

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(POISONED)
    }

    /// The file that a piece is read from.
    fn copy(&self, piece: &Transfer) -> &OpenCopy {
        &self.shards[piece.shard].copies[piece.copy]
    }

    fn set_status(&self, slot: Slot, status: Status) {
        self.statuses[slot.index()].store(status as u8, Release);
    }

    fn enqueue(&self, state: &mut State, slot: Slot, id: ExpertId, at: usize, priority: Priority) {
        let [gate, ..] = self.usage.catalog().extents(id);
        state.queue.start(slot, id, at, self.shards[gate.shard].copies[0].drive, priority);
        self.set_status(slot, Status::Reading);
    }

    fn wake(&self, mut state: MutexGuard<State>) {
        let ring_asleep = std::mem::take(&mut state.ring_asleep);
        let idle_readers = state.idle_readers;
        self.news.store(true, Release);
        drop(state);
        if ring_asleep {
            self.doorbell.ring();
        }
        if idle_readers > 0 {
            self.work.notify_one();
        }
    }

    /// The next piece to read, if a drive has room for one.
    fn take(&self, state: &mut State) -> Option<Transfer> {
        if state.stopping {
            return None;
        }
        if let Some(piece) = self.take_over(state) {
            return Some(piece);
        }
        if state.queue.in_flight() == 0 {
            state.busy_since = Instant::now();
        }
        let mut piece = state.queue.take(self.usage.catalog(), &self.shards[..])?;
        self.copy(&piece).source.drive.begin_read(piece.issued_bytes);
        self.hedge(state, &mut piece);
        Some(piece)
    }

    fn redirect(&self, state: &mut State, piece: &mut Transfer) {
        state.queue.redirect(piece, &self.shards[..]);
        self.copy(piece).source.drive.begin_read(piece.issued_bytes);
        self.hedge(state, piece);
    }

    /// Takes note of what one read call returned. Gives back what is left of the piece to read.
    fn land(&self, mut piece: Transfer, returned: std::io::Result<usize>) -> Option<Transfer> {
        if let Ok(bytes) = returned {
            self.usage.disk_reads.add(1);
            self.usage.disk_read_bytes.add(bytes);
        }
        if !self.deliver(&piece, &returned) {
            return None;
        }
        let outcome = match self.copy(&piece).advance(&mut piece, &self.arena, returned) {
            Ok(false) => {
                self.hedge(&mut self.lock(), &mut piece);
                return Some(piece);
            }
            outcome => outcome.map(drop),
        };
        self.copy(&piece).source.drive.end_read(piece.issued_bytes, outcome.is_ok());
        let source = &self.shards[piece.shard].source;
        let is_worth_retry = outcome.as_ref().is_err_and(|it| source.drop_copy(piece.copy, it));
        let mut state = self.lock();
        if is_worth_retry {
            self.redirect(&mut state, &mut piece);
            return Some(piece);
        }
        self.count_busy_time(&mut state);
        let ended = state.queue.finish(&piece, outcome);
        match ended {
            Some(queue::Ended::Read { id, offset }) => {
                self.align_matrices(id, offset);
                self.usage.set_in_ram(id, true);
                self.set_status(piece.slot, Status::Ready);
            }
            Some(queue::Ended::Failed) => self.set_status(piece.slot, Status::Failed),
            None if state.queue.is_idle() => {}
            None => return None,
        }
        drop(state);
        self.progress.notify_all();
        None
    }

    /// Moves matrices down to a multiple of 16 bytes, in the rare file where they are not at one.
    fn align_matrices(&self, id: ExpertId, slot_offset: usize) {
        for extent in self.usage.catalog().extents(id) {
            let (from, to) = (extent.part_start + extent.lead_bytes(), extent.slot_offset());
            if from != to {
                let [from, to] = [from, to].map(|at| self.arena.at(slot_offset + at, extent.bytes));
                // SAFETY: `at` checked both ranges. The slot's last piece has landed and it is not
                // yet ready, so nothing else uses it; the lock keeps a new read from starting.
                unsafe { std::ptr::copy(from, to, extent.bytes) };
            }
        }
    }

    fn count_busy_time(&self, state: &mut State) {
        let now = Instant::now();
        let busy = now - std::mem::replace(&mut state.busy_since, now);
        self.usage.disk_busy_ns.add(busy.as_nanos() as usize);
        if !state.judged && Duration::from_nanos(self.usage.disk_busy_ns.get()) >= JUDGE_AFTER {
            state.judged = true;
            let rate = self.usage.snapshot().disk_gb_per_s();
            if rate < SLOW_GB_PER_S {
                note!(
                    "warning: the disk gives only {:.1} MB/s, and uncached experts wait for it\n  \
                     move the model to an NVMe drive, or raise PULSAR_CACHE_GB",
                    rate * 1e3
                );
            }
        }
    }
}
