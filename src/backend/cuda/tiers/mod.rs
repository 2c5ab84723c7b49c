//! The VRAM cache, above the host's, and the ways in which experts reach it.

mod answer;
mod feed;
mod lane;
mod mailbox;
mod responder;
mod spare;
mod staging;
mod warm;

pub use feed::{Feed, Target};
pub use lane::Lane;
pub use mailbox::Mailboxes;
pub use responder::Responder;
pub use spare::{Spare, SpareAddresses};
pub use staging::Staging;
pub use warm::Warm;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use super::args::MAX_EXPERTS;
use crate::experts::{Catalog, ExpertId, Lease, Pool, Slot, Store, Tier};
use crate::sys::cuda::Address;

/// A transit buffer takes about this long to fill and to use, unless its experts are few or huge.
const TRANSIT_BUFFER_BYTES: usize = 128 << 20;

pub const MAILBOX_CURE: &str = "run `pulsar selftest`; --no-mailbox may avoid the fault";

/// The size of each of the two buffers through which experts pass when they earn no slot.
pub fn transit_buffer_bytes(catalog: &Catalog) -> usize {
    let sizes = catalog.banks().map(|(id, bank)| {
        let slot_bytes = catalog.slot_bytes(catalog.id(id, 0));
        (TRANSIT_BUFFER_BYTES / slot_bytes).min(bank.experts / 4).max(bank.top_k) * slot_bytes
    });
    sizes.max().unwrap_or(0)
}

/// What becomes of a host slot once the GPU has read it.
#[derive(Clone, Copy)]
enum Fate {
    Stays,
    /// Its expert is in VRAM now, and RAM is too short to hold it twice.
    Freed,
    /// The GPU has put this evicted expert there.
    Holds(ExpertId),
    /// The same, but at this offset of the staging buffer.
    HoldsStaged(ExpertId, usize),
}

/// Bookkeeping only: it makes no driver call, so the thread that answers the GPU may hold it.
pub struct Tiers {
    pub store: Store,
    /// Whether decode's misses are read in the host cache, and never copied.
    pub in_place: bool,
    /// Set where there is a mailbox.
    pub staging: Option<Staging>,
    vram: Pool,
    /// The experts that lost their slots to a loan, and whether one has ended since they were last seen to.
    displaced: BTreeSet<ExpertId>,
    has_regained: bool,
    /// By expert: whether a spare card holds it.
    on_spare: Vec<bool>,
    cache: Address,
    /// The second buffer follows the first.
    transit: Address,
    transit_buffer_bytes: usize,
    /// Whether RAM cannot hold every expert, so that the two capacities should add up.
    exclusive: bool,
    /// Whether the device's directory has yet to learn of a change.
    directory_is_stale: bool,
    /// Host slots that a decode step's kernels may still be reading or writing.
    in_flight: Vec<(Lease, Fate)>,
}

impl Tiers {
    pub fn new(
        store: Store,
        vram: Pool,
        cache: Address,
        transit: Address,
        transit_buffer_bytes: usize,
    ) -> Self {
        let exclusive = !store.holds_everything();
        let in_flight = Vec::with_capacity(MAX_EXPERTS as usize);
        let on_spare = vec![false; store.catalog().len()];
        Self {
            store,
            in_place: false,
            staging: None,
            vram,
            displaced: BTreeSet::new(),
            has_regained: false,
            on_spare,
            cache,
            transit,
            transit_buffer_bytes,
            exclusive,
            directory_is_stale: true,
            in_flight,
        }
    }

    pub fn lock(shared: &Mutex<Self>) -> MutexGuard<'_, Self> {
        shared.lock().expect("a panic aborts")
    }

    /// Call it once the GPU is known to be past the last layer that was answered.
    pub fn take_back(&mut self) {
        while let Some((lease, fate)) = self.in_flight.pop() {
            self.release(lease, fate);
        }
        self.staging.iter_mut().for_each(Staging::clear);
    }

    fn staging(&self) -> &Staging {
        self.staging.as_ref().expect("a mailbox has it")
    }

    pub fn catalog(&self) -> &Catalog {
        self.store.catalog()
    }

    /// Where an expert's slot is in VRAM.
    pub fn address(&self, id: ExpertId) -> Option<Address> {
        self.vram.find(id).map(|slot| self.slot_address(slot))
    }

    fn slot_address(&self, slot: Slot) -> Address {
        self.cache + self.vram.offset(slot) as u64
    }

    /// Gives up these bytes of the VRAM cache, or has them back. Call it between steps.
    pub fn set_lent(&mut self, bytes: Range<usize>, lent: bool) {
        if !lent {
            self.has_regained = true;
            return self.vram.take_back(bytes);
        }
        self.vram.lend(bytes, |_, evicted| {
            self.store.usage().set_in_vram(evicted, false);
            self.displaced.insert(evicted);
            self.directory_is_stale = true;
        });
    }

    /// How many experts like this one a transit buffer takes.
    pub fn transit_slots(&self, id: ExpertId) -> usize {
        self.transit_buffer_bytes / self.catalog().slot_bytes(id)
    }

    /// The second buffer's slots follow the first's.
    fn transit_address(&self, id: ExpertId, index: usize) -> Address {
        self.transit + (index * self.catalog().slot_bytes(id)) as u64
    }

    pub fn tier(&self, id: ExpertId) -> Tier {
        match self.vram.find(id) {
            Some(_) => Tier::Vram,
            None if self.store.holds(id) => Tier::Ram,
            None => Tier::Disk,
        }
    }

    /// Keeps those of these experts that are in VRAM from being evicted, or lets them go again.
    pub fn protect(&mut self, ids: impl IntoIterator<Item = ExpertId>, protected: bool) {
        for id in ids {
            match self.vram.find(id) {
                Some(slot) if protected => self.vram.pin(slot),
                Some(slot) if self.vram.pins(slot) > 0 => self.vram.unpin(slot),
                _ => {}
            }
        }
    }

    /// Gives the expert a free slot or, if `evict`, a colder expert's. The slot starts protected.
    fn admit(&mut self, id: ExpertId, evict: bool) -> Option<(Slot, Option<ExpertId>)> {
        let (slot, victim) = match evict {
            _ if self.is_on_spare(id) => return None,
            true => self.vram.admit(id, self.store.heat())?,
            false => (self.vram.take_free(id)?, None),
        };
        self.vram.pin(slot);
        let usage = self.store.usage();
        usage.set_in_vram(id, true);
        if let Some(victim) = victim {
            usage.set_in_vram(victim, false);
            usage.vram_evictions.add(1);
        }
        Some((slot, victim))
    }

    /// That of the host slot of an expert that has earned a place in VRAM.
    fn fate_when_cached(&self) -> Fate {
        if self.exclusive { Fate::Freed } else { Fate::Stays }
    }

    fn release(&mut self, lease: Lease, fate: Fate) {
        match fate {
            Fate::Stays => self.store.release(lease),
            Fate::Freed => self.store.release_and_drop(lease),
            Fate::Holds(other) => self.store.release_as(lease, other),
            Fate::HoldsStaged(other, offset) => {
                self.staging().unstage(&self.store, lease, offset);
                self.store.release_as(lease, other);
            }
        }
    }

    /// Every expert's address or 0, if the device's copy of that is out of date.
    pub fn fresh_directory(&mut self) -> Option<Vec<Address>> {
        let stale = std::mem::take(&mut self.directory_is_stale);
        stale.then(|| self.catalog().ids().map(|id| self.address(id).unwrap_or(0)).collect())
    }
}
