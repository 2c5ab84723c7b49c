//! Lets another copy take over a read that is late, so that a mirror that is slow or hangs holds
//! nothing up.
//!
//! A read cannot be called back, and may write to its target at any later time. So one that may be
//! taken over goes to a buffer of its own, and is copied to its slot only if it is in time.

use std::io;
use std::time::{Duration, Instant};

use super::queue::{MAX_PIECE_BYTES, Transfer};
use super::shard::is_transient;
use super::{Shared, State};
use crate::error::Error;
use crate::sys::memory::Arena;

/// Each read in flight needs a buffer, and so may the one that takes it over.
pub const MAX_DEPTH: usize = 32;
/// The model's own drive reads in place once it is this fast, as one thread could not copy the
/// bytes of several such drives.
const IN_PLACE_BYTES_PER_S: f64 = 2e9;
/// A read is late after this, and so many times what another drive would have taken.
const GRACE: Duration = Duration::from_millis(5);
const LATE_FACTOR: f64 = 3.0;
/// A drive that has kept a read for this long is dropped.
const HUNG: Duration = Duration::from_secs(10);
/// A deadline that is noticed this late passed while the process was stopped, as by Ctrl-Z.
const STOPPED: Duration = Duration::from_secs(1);

enum Use {
    Free,
    /// Its read is taken over at that time.
    Awaited(Transfer, Instant),
    Copying,
    /// Its drive is dropped at that time.
    Late(Transfer, Instant),
}

/// What each buffer is used for.
pub struct Hedges(Vec<Use>);

impl Hedges {
    /// With the buffers' memory.
    pub fn new(count: usize) -> io::Result<(Self, Arena)> {
        Ok((Self((0..count).map(|_| Use::Free).collect()), Arena::new(count * MAX_PIECE_BYTES)?))
    }

    pub fn buffers(&self) -> usize {
        self.0.len()
    }

    pub fn is_idle(&self) -> bool {
        self.0.iter().all(|it| matches!(it, Use::Free))
    }

    /// When [`Shared::take_over`] next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        let deadline = |it: &Use| match *it {
            Use::Awaited(_, deadline) | Use::Late(_, deadline) => Some(deadline),
            Use::Free | Use::Copying => None,
        };
        self.0.iter().filter_map(deadline).min()
    }
}

impl Shared {
    /// Where a piece's next read call puts so many bytes.
    pub(super) fn target(&self, piece: &Transfer, bytes: usize) -> *mut u8 {
        match piece.buffer {
            Some(buffer) => self.buffers.at(buffer * MAX_PIECE_BYTES, bytes),
            None => self.arena.at(piece.arena_offset, bytes),
        }
    }

    /// Before each read call: gives the piece a buffer, if another copy could take it over.
    pub(super) fn hedge(&self, state: &mut State, piece: &mut Transfer) {
        piece.buffer = None;
        let free = state.hedges.0.iter().position(|it| matches!(it, Use::Free));
        let (source, drive) = (&self.shards[piece.shard].source, &self.copy(piece).source.drive);
        let is_fast = || drive.usage().bytes_per_s.is_some_and(|it| it >= IN_PLACE_BYTES_PER_S);
        let Some(buffer) = free.filter(|_| !(piece.copy == 0 && is_fast())) else { return };
        if source.live_copy_count() > 1 {
            // The others may all be late now, and yet be the ones to recover.
            let other_s = source.other_copy_s(piece.copy, piece.bytes).unwrap_or(0.0);
            let patience = GRACE + Duration::from_secs_f64(LATE_FACTOR * other_s);
            piece.buffer = Some(buffer);
            state.hedges.0[buffer] = Use::Awaited(*piece, Instant::now() + patience.min(HUNG));
        }
    }

    /// A late piece, now bound for another copy.
    pub(super) fn take_over(&self, state: &mut State) -> Option<Transfer> {
        let now = state.hedges.next_deadline().map(|_| Instant::now())?;
        for buffer in 0..state.hedges.buffers() {
            match state.hedges.0[buffer] {
                Use::Awaited(mut piece, deadline) if deadline <= now => {
                    let source = &self.shards[piece.shard].source;
                    if source.other_copy_s(piece.copy, piece.bytes).is_none() {
                        state.hedges.0[buffer] = Use::Awaited(piece, now + 10 * GRACE);
                        continue;
                    }
                    self.copy(&piece).source.drive.set_late(true);
                    state.hedges.0[buffer] = Use::Late(piece, now + HUNG);
                    self.redirect(state, &mut piece);
                    return Some(piece);
                }
                Use::Late(piece, deadline) if deadline <= now => {
                    if now - deadline < STOPPED {
                        let cause = format!("a read has taken over {} s", HUNG.as_secs());
                        self.shards[piece.shard].source.drop_copy(piece.copy, &Error::new(cause));
                    }
                    state.hedges.0[buffer] = Use::Late(piece, now + HUNG);
                }
                _ => {}
            }
        }
        None
    }

    /// Moves what a read call returned to the piece's slot, and frees its buffer. Returns false if
    /// the piece has been taken over.
    pub(super) fn deliver(&self, piece: &Transfer, returned: &io::Result<usize>) -> bool {
        let Some(buffer) = piece.buffer else { return true };
        let old = std::mem::replace(&mut self.lock().hedges.0[buffer], Use::Copying);
        let is_late = matches!(old, Use::Late(..));
        let drive = &self.copy(piece).source.drive;
        match *returned {
            _ if is_late => {
                drive.end_read(piece.issued_bytes, returned.is_ok());
                if let Some(error) = returned.as_ref().err().filter(|it| !is_transient(it)) {
                    let error = Error::new(format!("a read has failed: {error}"));
                    self.shards[piece.shard].source.drop_copy(piece.copy, &error);
                }
                drive.set_late(false);
            }
            // SAFETY: both ranges are checked. The read has returned, and until the queue hears of
            // that nothing else is read into the piece's place.
            Ok(bytes) => unsafe {
                let slot = self.arena.at(piece.arena_offset, bytes);
                std::ptr::copy_nonoverlapping(self.target(piece, bytes), slot, bytes);
            },
            Err(_) => {}
        }
        self.lock().hedges.0[buffer] = Use::Free;
        !is_late
    }
}
