//! Weights in RAM, as a card reaches them. They are pinned in pieces, each when it is first needed,
//! for as long as the system allows. The others are staged through a small pinned buffer.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use crate::error::{Result, note};
use crate::sys::cuda::{Address, Context, Event, HostBuf, Registration, Stream};
use crate::sys::workers::Workers;
use crate::util::Size;

const PIECE_BYTES: usize = 64 << 20;
/// Systems that limit pinning allow no more than this.
const LOW_CEILING_BYTES: usize = 1 << 30;
/// The largest page of any system.
const PAGE_BYTES: usize = 64 << 10;
/// The staging buffer's parts are filled and sent in turn.
const STAGING_PARTS: usize = 8;
/// What pinning may add to a step.
const STEP_TIME: Duration = Duration::from_millis(10);
const COPY_TASK_BYTES: usize = 128 << 10;
/// Long enough for workers to stay awake from one layer to the next, and between tokens.
const SPIN: Duration = Duration::from_millis(3);

/// The threads that work on weights in RAM. All users share them, or idle ones would spin on the
/// cores of busy ones.
#[derive(Clone)]
pub struct SharedWorkers(Arc<Mutex<Workers>>);

impl SharedWorkers {
    pub fn new(threads: usize) -> Result<Self> {
        // A drafter's back end takes turns with its target's.
        static LAST: Mutex<(usize, Weak<Mutex<Workers>>)> = Mutex::new((0, Weak::new()));
        let (count, last) = &mut *LAST.lock().expect("a panic aborts");
        if let Some(workers) = last.upgrade().filter(|_| count.abs_diff(threads) <= threads / 8) {
            return Ok(Self(workers));
        }
        let workers = Arc::new(Mutex::new(Workers::new(threads, SPIN)?));
        (*count, *last) = (threads, Arc::downgrade(&workers));
        Ok(Self(workers))
    }

    pub fn lock(&self) -> MutexGuard<'_, Workers> {
        self.0.lock().expect("a panic aborts")
    }

    /// # Safety
    /// Both ranges must be valid, apart from each other, and left alone meanwhile.
    pub unsafe fn copy(&self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        let (from, to) = unsafe {
            (std::slice::from_raw_parts(from, bytes), std::slice::from_raw_parts_mut(to, bytes))
        };
        self.lock().run_chunks(to, COPY_TASK_BYTES, |task, to| {
            to.copy_from_slice(&from[task * COPY_TASK_BYTES..][..to.len()]);
        });
    }
}

/// What is pinned, for a thread that may not call the driver. It changes only while that one rests.
pub struct PinnedPieces {
    piece_bytes: usize,
    /// 0 where a piece is not pinned.
    addresses: Vec<AtomicU64>,
    wanted: Vec<AtomicBool>,
    refused: AtomicBool,
    scarce: AtomicBool,
}

impl PinnedPieces {
    fn covering(&self, bytes: &Range<usize>) -> Range<usize> {
        bytes.start / self.piece_bytes..bytes.end.div_ceil(self.piece_bytes)
    }

    /// Where kernels find these bytes, if they do. If not, they are to be pinned soon.
    pub fn address(&self, bytes: Range<usize>) -> Option<Address> {
        let pieces = self.covering(&bytes);
        let first = self.addresses[pieces.start].load(Relaxed);
        // Not every driver maps neighbours side by side.
        let mut expected = (first..).step_by(self.piece_bytes);
        let is_mapped = |piece: usize| Some(self.addresses[piece].load(Relaxed)) == expected.next();
        if first != 0 && pieces.clone().all(is_mapped) {
            return Some(first + (bytes.start % self.piece_bytes) as u64);
        }
        self.wanted[pieces].iter().for_each(|wanted| wanted.store(true, Relaxed));
        None
    }

    /// Whether the system will pin no more.
    pub fn is_refused(&self) -> bool {
        self.refused.load(Relaxed)
    }

    /// Whether so much will never be pinned that most layers need to stage some of their misses.
    pub fn is_scarce(&self) -> bool {
        self.scarce.load(Relaxed)
    }
}

pub struct HostMemory {
    /// With the piece of each, oldest first.
    registrations: Vec<(usize, Registration)>,
    pub pieces: Arc<PinnedPieces>,
    /// Made when pinning is refused. Without even that, the driver stages copies, more slowly.
    staging: Option<Staging>,
    context: Rc<Context>,
    pub workers: SharedWorkers,
    start: *mut u8,
    bytes: usize,
    name: &'static str,
}

struct Staging {
    memory: HostBuf,
    part_bytes: usize,
    sent: Vec<Event>,
    turn: usize,
    /// A running average of the time that the host spends on a byte.
    byte_s: f64,
}

impl HostMemory {
    /// # Safety
    /// The memory must start on a page, and outlive the result.
    pub unsafe fn new(
        context: &Rc<Context>,
        (start, bytes): (*mut u8, usize),
        workers: SharedWorkers,
        name: &'static str,
    ) -> Self {
        let (piece_bytes, context) = (piece_bytes(bytes), Rc::clone(context));
        let pieces = 0..bytes.div_ceil(piece_bytes);
        let pieces = Arc::new(PinnedPieces {
            piece_bytes,
            addresses: pieces.clone().map(|_| AtomicU64::new(0)).collect(),
            wanted: pieces.map(|_| AtomicBool::new(false)).collect(),
            refused: AtomicBool::new(false),
            scarce: AtomicBool::new(false),
        });
        let registrations = Vec::with_capacity(pieces.addresses.len());
        Self { registrations, pieces, staging: None, context, workers, start, bytes, name }
    }

    fn range_of(&self, piece: usize) -> Range<usize> {
        piece * self.pieces.piece_bytes..self.bytes.min((piece + 1) * self.pieces.piece_bytes)
    }

    fn is_pinned(&self, piece: usize) -> bool {
        self.pieces.addresses[piece].load(Relaxed) != 0
    }

    fn is_settled(&self) -> bool {
        self.pieces.is_refused() || self.registrations.len() == self.pieces.addresses.len()
    }

    /// Whether pinning other memory is unlikely to keep any of this from being pinned.
    pub fn leaves_room(&self) -> bool {
        let pinned = self.registrations.len() * self.pieces.piece_bytes;
        !self.pieces.is_refused() && pinned >= self.bytes.min(LOW_CEILING_BYTES)
    }

    fn pin(&mut self, piece: usize) {
        if self.is_pinned(piece) || self.is_settled() {
            return;
        }
        let range = self.range_of(piece);
        // SAFETY: the range is inside the memory, which outlives us.
        match unsafe { Registration::new(&self.context, self.start.add(range.start), range.len()) }
        {
            Ok(registration) => {
                self.pieces.addresses[piece].store(registration.address(), Relaxed);
                self.registrations.push((piece, registration));
            }
            Err(_) => self.start_staging(),
        }
    }

    /// Gives two pieces back: one for our staging buffer, and one for those of other users and the
    /// driver's own needs. A buffer that fits in the cores' caches stages at half the rate.
    fn start_staging(&mut self) {
        self.pieces.refused.store(true, Relaxed);
        let freed = self.registrations.len().min(2);
        self.unpin_from(self.registrations.len() - freed);
        self.staging = Staging::new(&self.context, self.pieces.piece_bytes >> (2 - freed)).ok();
        let pinned: usize = self.registrations.iter().map(|it| self.range_of(it.0).len()).sum();
        self.pieces.scarce.store(pinned < self.bytes / 4 * 3, Relaxed);
        let (pinned, name) = (Size::from(pinned), self.name);
        note!("note: only {pinned} of {name} can be pinned, so the GPU gets the rest more slowly");
    }

    /// Unpins all of it for good, as nothing more will be read there.
    pub fn retire(&mut self) {
        self.pieces.refused.store(true, Relaxed);
        self.unpin_from(0);
        self.staging = None;
    }

    /// Waits for all queued work, and unpins all but so many pieces.
    fn unpin_from(&mut self, kept: usize) {
        for (piece, _) in self.registrations.drain(kept..) {
            self.pieces.addresses[piece].store(0, Relaxed);
        }
    }

    /// Pins a few more pieces, and returns whether any are left. Call it between steps.
    pub fn pin_some(&mut self) -> bool {
        self.pin_briefly(|_| true);
        !self.is_settled()
    }

    /// Pins some of the pieces that kernels have had to do without. Call it between steps.
    pub fn pin_wanted(&mut self) {
        self.pin_briefly(|wanted| wanted.load(Relaxed));
    }

    fn pin_briefly(&mut self, is_due: impl Fn(&AtomicBool) -> bool) {
        if self.is_settled() {
            return;
        }
        let start = Instant::now();
        for piece in 0..self.pieces.wanted.len() {
            if is_due(&self.pieces.wanted[piece]) && !self.is_pinned(piece) {
                self.pin(piece);
                if start.elapsed() >= STEP_TIME {
                    break;
                }
            }
        }
    }

    /// The host's time for each of these bytes, if they were uploaded.
    pub fn staging_byte_s(&self, bytes: Range<usize>) -> f64 {
        match self.pieces.covering(&bytes).all(|piece| self.is_pinned(piece)) {
            true => 0.0,
            false => self.staging.as_ref().map_or(f64::INFINITY, |staging| staging.byte_s),
        }
    }

    /// Queues a copy of these bytes to the device.
    ///
    /// # Safety
    /// They must stay unchanged until the stream has passed the copy, and the target must be the
    /// caller's to write.
    pub unsafe fn upload(
        &mut self,
        stream: &Stream,
        bytes: Range<usize>,
        to: Address,
    ) -> Result<()> {
        assert!(bytes.end <= self.bytes);
        // The driver takes no copy that crosses the edge of a registration.
        for piece in self.pieces.covering(&bytes).filter(|_| !bytes.is_empty()) {
            self.pin(piece);
            let (range, is_pinned) = (self.range_of(piece), self.is_pinned(piece));
            let own = range.start.max(bytes.start)..range.end.min(bytes.end);
            let (from, to) =
                (self.start.wrapping_add(own.start), to + (own.start - bytes.start) as u64);
            // SAFETY: the range is inside the memory, and the rest is the caller's promise.
            unsafe {
                match self.staging.as_mut().filter(|_| !is_pinned) {
                    Some(it) => it.upload(stream, &self.workers, (from, own.len()), to),
                    None => stream.start_upload_at(to, from, own.len()),
                }
            }?;
        }
        Ok(())
    }
}

/// Small memory has several pieces too, so that a part of it can be pinned.
fn piece_bytes(bytes: usize) -> usize {
    (bytes / 8).clamp(1, PIECE_BYTES).next_multiple_of(PAGE_BYTES)
}

impl Staging {
    fn new(context: &Rc<Context>, bytes: usize) -> Result<Self> {
        Ok(Self {
            memory: HostBuf::new(context, bytes)?,
            part_bytes: bytes / STAGING_PARTS,
            sent: (0..STAGING_PARTS).map(|_| Event::new(context)).collect::<Result<_>>()?,
            turn: 0,
            byte_s: 1.0 / 20e9,
        })
    }

    /// # Safety
    /// The source must be valid and left alone until this returns, and the target the caller's.
    unsafe fn upload(
        &mut self,
        stream: &Stream,
        workers: &SharedWorkers,
        (from, bytes): (*const u8, usize),
        to: Address,
    ) -> Result<()> {
        for done in (0..bytes).step_by(self.part_bytes) {
            self.turn = (self.turn + 1) % STAGING_PARTS;
            let part = self.memory.pointer().wrapping_add(self.turn * self.part_bytes);
            self.sent[self.turn].synchronize()?;
            let (start, bytes) = (Instant::now(), self.part_bytes.min(bytes - done));
            // SAFETY: the part's last copy has ended, and we await this one before the part's next use.
            unsafe {
                workers.copy(from.add(done), part, bytes);
                self.byte_s += 0.05
                    * (start.elapsed().as_secs_f64() / bytes as f64 - self.byte_s)
                    * (bytes as f64 / self.part_bytes as f64);
                stream.start_upload_at(to + done as u64, part, bytes)?;
            }
            stream.record(&self.sent[self.turn])?;
        }
        Ok(())
    }
}
