//! Serves the queue from one thread, through io_uring.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use super::Shared;
use super::faults::Fault;
use super::queue::Transfer;
use crate::sys::files::SECTOR_BYTES;
use crate::sys::memory::Arena;
use crate::sys::uring::Ring;

const RETRY_SUBMIT_AFTER: Duration = Duration::from_millis(1);
/// A kernel that is short of room for this long, with no read landing, will stay so.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Makes a ring and reads a sector through it, as a sandbox may allow the one but not the other.
pub fn open(shared: &Shared, capacity: usize) -> io::Result<Ring> {
    let (mut ring, sector) = (Ring::new(capacity)?, Arena::new(SECTOR_BYTES)?);
    let file = &shared.shards[0].copies[0].file;
    // SAFETY: the sector is ours alone, and we return only if the kernel did not take the read or
    // once it has completed.
    unsafe { ring.push_read(file.as_fd(), 0, sector.as_ptr(), SECTOR_BYTES, 0) };
    if !ring.submit()? {
        return Err(io::ErrorKind::ResourceBusy.into());
    }
    loop {
        if let Some((_, returned)) = ring.pop() {
            return returned.map(|_| ring);
        }
        ring.wait(&shared.doorbell, LONGEST_SLEEP);
    }
}

pub fn serve(shared: &Shared, ring: Ring) {
    let capacity = ring.capacity();
    let (submitted, pending) = (vec![None; capacity], Vec::with_capacity(capacity));
    Server { shared, ring, submitted, pending, refused_since: None, deadline: None }.run();
}

/// A read call that has yet to be made. Only an injected fault puts it off.
struct Call {
    piece: Transfer,
    fault: Fault,
    due: Instant,
}

struct Server<'a> {
    shared: &'a Shared,
    ring: Ring,
    /// What the ring holds, by tag.
    submitted: Vec<Option<Transfer>>,
    pending: Vec<Call>,
    refused_since: Option<Instant>,
    /// When a read will be late.
    deadline: Option<Instant>,
}

impl Server<'_> {
    fn run(&mut self) {
        loop {
            while let Some((tag, returned)) = self.ring.pop() {
                let piece = self.submitted[tag].take().expect("a tag names a piece");
                self.land(piece, returned);
                self.refused_since = None;
            }
            if !self.take_pieces() {
                return;
            }
            let timeout = self.make_due_calls();
            self.idle(timeout);
        }
    }

    /// Returns false once the disk is stopping and every read has landed.
    fn take_pieces(&mut self) -> bool {
        let mut state = self.shared.lock();
        self.shared.news.store(false, Release);
        state.ring_asleep = false;
        while let Some(piece) = self.shared.take(&mut state) {
            self.plan_call(piece);
        }
        self.deadline = state.hedges.next_deadline().filter(|_| !state.stopping);
        !state.stopping || state.has_reads()
    }

    fn plan_call(&mut self, piece: Transfer) {
        let fault = self.shared.faults.draw(&piece);
        self.pending.push(Call { piece, fault, due: Instant::now() + fault.delay });
    }

    fn land(&mut self, piece: Transfer, returned: io::Result<usize>) {
        if let Some(rest) = self.shared.land(piece, returned) {
            self.plan_call(rest);
        }
    }

    /// Returns how long the thread may sleep if nothing happens.
    fn make_due_calls(&mut self) -> Duration {
        let (now, mut timeout) = (Instant::now(), LONGEST_SLEEP);
        while let Some(index) = self.pending.iter().position(|call| call.due <= now) {
            let Call { piece, fault, .. } = self.pending.remove(index);
            match fault.apply(piece.bytes) {
                Ok(bytes) => self.push(piece, bytes),
                Err(error) => {
                    self.land(piece, Err(error));
                    timeout = Duration::ZERO;
                }
            }
        }
        match self.submit(now) {
            Ok(true) => {}
            Ok(false) => timeout = timeout.min(RETRY_SUBMIT_AFTER),
            Err(error) => {
                while let Some(tag) = self.ring.withdraw() {
                    let piece = self.submitted[tag].take().expect("a tag names a piece");
                    let cause = format!("io_uring failed: {error}");
                    self.land(piece, Err(io::Error::new(io::ErrorKind::Unsupported, cause)));
                }
                timeout = Duration::ZERO;
            }
        }
        let events = self.pending.iter().map(|call| call.due).chain(self.deadline);
        events.map(|at| at.saturating_duration_since(now)).fold(timeout, Duration::min)
    }

    fn submit(&mut self, now: Instant) -> io::Result<bool> {
        let all_taken = self.ring.submit()?;
        self.refused_since = self.refused_since.or(Some(now)).filter(|_| !all_taken);
        match self.refused_since {
            Some(since) if now - since > GIVE_UP_AFTER => Err(io::ErrorKind::ResourceBusy.into()),
            _ => Ok(all_taken),
        }
    }

    fn push(&mut self, piece: Transfer, bytes: usize) {
        let tag = self.submitted.iter().position(Option::is_none);
        let tag = tag.expect("the queue issues no more than the ring holds");
        self.submitted[tag] = Some(piece);
        let file = self.shared.copy(&piece).file.as_fd();
        let target = self.shared.target(&piece, bytes);
        // SAFETY: `target` checked the range. It is handed out once, and neither a slot nor a buffer
        // is used again until this call has landed. `run` keeps the memory until then.
        unsafe { self.ring.push_read(file, piece.file_offset, target, bytes, tag) };
    }

    /// Returns when a read completes, the queue changes or the time is up.
    fn idle(&self, timeout: Duration) {
        let started = Instant::now();
        let has_work = || self.ring.has_completion() || self.shared.news.load(Acquire);
        while started.elapsed() < self.shared.spin.min(timeout) && !has_work() {
            thread::yield_now();
        }
        if !has_work() {
            // Whoever changes the queue from here on rings; an earlier change has left news.
            self.shared.lock().ring_asleep = true;
            if !has_work() {
                self.ring.wait(&self.shared.doorbell, timeout.saturating_sub(started.elapsed()));
            }
        }
    }
}
