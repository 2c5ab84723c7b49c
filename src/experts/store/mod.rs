//! The host cache, and the only way to an expert on disk.

mod sweep;

use std::sync::Arc;

pub use sweep::annex_bytes;

use super::disk::{self, Disk, Priority, Status};
use super::{Catalog, ExpertId, Faults, Heat, Io, Pool, Slot, Tier, Usage};
use crate::error::Result;
use crate::gguf::Shard;
use crate::plan::BankId;

const PRELOAD_BATCH: usize = 64;

#[derive(Clone, Debug)]
pub struct Options {
    /// Raised to one row's picks, and lowered to what all experts need.
    pub cache_bytes: usize,
    /// More room, which only a long prompt uses: see [`annex_bytes`].
    pub annex_bytes: usize,
    pub io: Io,
    /// Reads in flight on each drive.
    pub queue_depth: usize,
    pub faults: Faults,
}

impl Default for Options {
    fn default() -> Self {
        let queue_depth = disk::DEFAULT_QUEUE_DEPTH;
        Self {
            cache_bytes: 0,
            annex_bytes: 0,
            io: Io::Uring,
            queue_depth,
            faults: Faults::default(),
        }
    }
}

/// Keeps an expert in its slot, from [`Store::fetch`] until it is released, exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: ExpertId,
    slot: Slot,
}

/// Lookups are the caller's to report, with [`count`](Self::count).
pub struct Store {
    pool: Pool,
    heat: Heat,
    disk: Disk,
    usage: Arc<Usage>,
    catalog: Catalog,
    io: Io,
    /// Look-ahead's own leases, which keep a cold expert until its layer has been routed.
    guesses: Vec<Lease>,
    /// By class: all its slots, and those that a loan leaves.
    all_slots: Vec<usize>,
    kept_slots: Vec<usize>,
    sweep: sweep::Sweep,
}

impl Store {
    /// `paths` are the model's shards.
    pub fn new(
        catalog: Catalog,
        shards: &[Shard],
        options: Options,
        usage: Arc<Usage>,
    ) -> Result<Self> {
        let slots = catalog.slots_for(options.cache_bytes, true);
        let mut pool = Pool::new(&catalog, &slots);
        pool.add_annex(options.annex_bytes, &sweep::lacking_slots(&catalog, &slots));
        let slot_count = pool.places();
        let disk = Disk::new(shards, pool.bytes(), slot_count, &options, Arc::clone(&usage))?;
        let (heat, guesses) = (Heat::new(&catalog), Vec::with_capacity(slot_count));
        let (kept_slots, all_slots) = (slots.clone(), slots);
        Ok(Self {
            pool,
            heat,
            disk,
            usage,
            catalog,
            io: options.io,
            guesses,
            all_slots,
            kept_slots,
            sweep: Default::default(),
        })
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The way to read that was asked for.
    pub fn io(&self) -> Io {
        self.io
    }

    pub fn usage(&self) -> &Arc<Usage> {
        &self.usage
    }

    pub fn heat(&self) -> &Heat {
        &self.heat
    }

    pub fn heat_mut(&mut self) -> &mut Heat {
        &mut self.heat
    }

    /// The memory of all slots, which lives as long as the store and never moves.
    pub fn arena(&self) -> (*mut u8, usize) {
        (self.disk.arena().as_ptr(), self.pool.bytes())
    }

    pub fn slots(&self, class: usize) -> usize {
        self.pool.slots(class)
    }

    /// Does without `bytes` of its memory from now on, but keeps one row's picks. Each class gives
    /// up its last slots, which a warm start fills with the coldest experts. No lease may be held,
    /// and no card may have the arena mapped.
    pub fn set_lent(&mut self, bytes: usize) {
        self.release_guesses();
        self.open_annex(None);
        let kept_bytes = self.catalog.bytes_of(&self.all_slots).saturating_sub(bytes);
        self.catalog.share_out(kept_bytes, true, &mut self.kept_slots);
        let mut start = 0;
        for (index, class) in self.catalog.classes().iter().enumerate() {
            let all = self.all_slots[index];
            let [old_end, new_end] = [self.pool.slots(index), self.kept_slots[index].min(all)]
                .map(|slots| start + slots * class.slot_bytes);
            if new_end < old_end {
                self.pool.lend(new_end..old_end, |slot, id| {
                    self.disk.cancel(slot);
                    self.usage.set_in_ram(id, false);
                });
                // SAFETY: only `matrices` makes references into the arena, and they borrow `self`.
                unsafe { self.disk.arena().release(new_end..old_end) };
            } else {
                self.pool.take_back(old_end..new_end);
            }
            start += all * class.slot_bytes;
        }
    }

    fn release_guesses(&mut self) {
        while let Some(guess) = self.guesses.pop() {
            self.release(guess);
        }
    }

    /// Whether every expert has a slot.
    pub fn holds_everything(&self) -> bool {
        let mut classes = self.catalog.classes().iter().enumerate();
        classes.all(|(index, class)| self.slots(index) >= class.experts)
    }

    /// The experts that have been picked before, or `all` of them, hottest first.
    pub fn hottest(&self, all: bool) -> Vec<ExpertId> {
        let mut ids = self.heat.hottest();
        ids.retain(|&id| all || self.heat.score(id) > 0.0);
        ids
    }

    /// Counts one lookup by `rows` rows of a decode step or of a `prefill`.
    pub fn count(&mut self, id: ExpertId, tier: Tier, rows: usize, prefill: bool) {
        self.usage.record(id, tier, rows);
        if prefill {
            self.heat.count_prefill(id, rows);
        } else {
            (0..rows).for_each(|_| self.heat.touch(id));
        }
    }

    pub fn end_step(&mut self, rows: usize, prefill: bool) {
        if prefill { self.heat.credit_prefill() } else { self.heat.end_decode(rows) }
    }

    /// Whether the expert is cached and ready.
    pub fn holds(&self, id: ExpertId) -> bool {
        self.pool.find(id).is_some_and(|slot| self.disk.status(slot) == Status::Ready)
    }

    /// Leases an expert, and reads it ahead of all guesses and preloads if it is not ready.
    /// Returns `None` only when every slot of its class is leased.
    pub fn fetch(&mut self, id: ExpertId) -> Option<Lease> {
        let slot = match self.pool.find(id) {
            Some(slot) => {
                match self.disk.status(slot) {
                    Status::Ready => {}
                    _ => self.disk.hasten(slot, id, self.pool.offset(slot), Priority::Demand),
                }
                slot
            }
            None => {
                let (slot, victim) = self.make_room(id)?;
                self.fill(slot, id, victim, Priority::Demand);
                slot
            }
        };
        match self.guesses.iter().position(|guess| guess.id == id) {
            Some(index) => Some(self.guesses.remove(index)),
            None => Some(self.lease(id, slot)),
        }
    }

    fn lease(&mut self, id: ExpertId, slot: Slot) -> Lease {
        self.pool.pin(slot);
        Lease { id, slot }
    }

    fn make_room(&mut self, id: ExpertId) -> Option<(Slot, Option<ExpertId>)> {
        self.pool.force(id, &self.heat).or_else(|| {
            let class = self.catalog.class(id);
            let last = self.guesses.iter().rposition(|g| self.catalog.class(g.id) == class)?;
            self.pool.unpin(self.guesses.remove(last).slot);
            self.pool.force(id, &self.heat)
        })
    }

    fn fill(&mut self, slot: Slot, id: ExpertId, victim: Option<ExpertId>, priority: Priority) {
        self.disk.start(slot, id, self.pool.offset(slot), priority);
        if let Some(victim) = victim {
            self.usage.host_evictions.add(1);
            self.usage.set_in_ram(victim, false);
        }
    }

    /// Never blocks. After an error, release the lease: the next fetch reads the expert again.
    pub fn is_ready(&self, lease: Lease) -> Result<bool> {
        match self.disk.status(lease.slot) {
            Status::Failed => Err(self.disk.error(lease.slot)),
            status => Ok(status == Status::Ready),
        }
    }

    pub fn wait(&self, lease: Lease) -> Result<()> {
        self.wait_any(&[lease]).map(drop)
    }

    /// Waits until one of the leases is ready, and returns the index of the first that is.
    pub fn wait_any(&self, leases: &[Lease]) -> Result<usize> {
        assert!(!leases.is_empty(), "there is nothing to wait for");
        let ended = |lease: &Lease| self.disk.status(lease.slot) != Status::Reading;
        let index = self.disk.wait_for(|| leases.iter().position(ended));
        self.is_ready(leases[index]).map(|_| index)
    }

    /// Where the slot starts in the arena.
    pub fn offset(&self, lease: Lease) -> usize {
        self.pool.offset(lease.slot)
    }

    /// Gate, up and down of an expert that is ready.
    pub fn matrices(&self, lease: Lease) -> [&[u8]; 3] {
        let ready = self.disk.status(lease.slot) == Status::Ready;
        assert!(ready && self.pool.find(lease.id) == Some(lease.slot), "{lease:?} is not ready");
        self.catalog.extents(lease.id).map(|extent| {
            let start =
                self.disk.arena().at(self.offset(lease) + extent.slot_offset(), extent.bytes);
            // SAFETY: `at` checked the range. A ready slot has no read in flight, and starting one
            // takes `&mut self`, which the returned borrow rules out.
            unsafe { std::slice::from_raw_parts(start.cast_const(), extent.bytes) }
        })
    }

    pub fn release(&mut self, lease: Lease) {
        match self.disk.status(lease.slot) {
            Status::Failed => self.release_and_drop(lease),
            _ => self.pool.unpin(lease.slot),
        }
    }

    /// Releases an expert that has moved to VRAM, and frees its slot unless it has another lease.
    pub fn release_and_drop(&mut self, lease: Lease) {
        self.pool.unpin(lease.slot);
        if self.pool.pins(lease.slot) == 0 {
            self.disk.cancel(lease.slot);
            self.pool.remove(lease.id);
            self.usage.set_in_ram(lease.id, false);
        }
    }

    /// Releases the only lease on a ready slot, which the caller has overwritten with `other`.
    pub fn release_as(&mut self, lease: Lease, other: ExpertId) {
        assert_eq!(self.pool.pins(lease.slot), 1, "a slot was overwritten under another lease");
        if self.pool.find(other).is_some() {
            return self.release_and_drop(lease);
        }
        self.pool.rebind(lease.slot, other);
        self.pool.unpin(lease.slot);
        self.usage.set_in_ram(lease.id, false);
        self.usage.set_in_ram(other, true);
    }

    /// Look-ahead expects this expert to be picked. If no cache has it, it is read while the disk
    /// is idle, unless that would evict an expert that is hotter even after the pick.
    pub fn guess(&mut self, id: ExpertId) {
        self.usage.record_guess(id);
        if self.usage.tier(id) == Tier::Vram {
            return;
        }
        let slot = match self.pool.find(id) {
            Some(slot) if self.pool.pins(slot) > 0 => return,
            Some(slot) => {
                if self.disk.status(slot) != Status::Ready {
                    self.disk.hasten(slot, id, self.pool.offset(slot), Priority::Guess);
                }
                slot
            }
            None => {
                let score = self.heat.score_if_picked(id);
                let Some((slot, victim)) = self.pool.admit_at(id, score, &self.heat) else {
                    return;
                };
                self.fill(slot, id, victim, Priority::Guess);
                self.usage.record_read_ahead(id);
                slot
            }
        };
        let lease = self.lease(id, slot);
        self.guesses.push(lease);
    }

    /// Gives up the bank's guesses that were not fetched; those already read stay cached. Call it
    /// once the bank's picks have been recorded and fetched.
    pub fn drop_guesses(&mut self, bank: BankId) {
        self.usage.close_guesses(bank);
        let span = self.catalog.span(bank);
        while let Some(index) = self.guesses.iter().position(|g| span.contains(&g.id.index())) {
            let guess = self.guesses.remove(index);
            match self.disk.status(guess.slot) {
                Status::Ready => self.release(guess),
                _ => self.release_and_drop(guess),
            }
        }
    }

    /// Gives free slots to these experts, in this order while slots last, and reads them whenever
    /// nothing else wants the disk: the first ones first, and each batch in file order.
    pub fn preload(&mut self, ids: &[ExpertId]) {
        let mut placed = Vec::new();
        for &id in ids {
            if self.pool.find(id).is_none() {
                placed.extend(self.pool.take_free(id).map(|slot| (id, slot)));
            }
        }
        for batch in placed.chunks_mut(PRELOAD_BATCH) {
            batch.sort_by_cached_key(|&(id, _)| {
                let [gate, ..] = self.catalog.extents(id);
                (gate.shard, gate.file_offset)
            });
        }
        for (id, slot) in placed {
            self.fill(slot, id, None, Priority::Preload);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.disk.is_idle()
    }

    /// Waits until the disk has nothing left to do. A preload that failed is read again on demand,
    /// and reported then.
    pub fn await_idle(&self) {
        self.disk.await_idle();
    }
}

#[cfg(test)]
mod tests;
