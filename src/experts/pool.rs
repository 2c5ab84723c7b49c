//! Which expert is in which slot of one cache. It moves no bytes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;

use super::{Catalog, ExpertId, Heat};

/// Counts through the slots of all classes, in order of their offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u32);

impl Slot {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

struct Place {
    offset: usize,
    class: usize,
    holder: Option<ExpertId>,
    pins: u32,
}

impl Place {
    fn evictable(&self) -> Option<ExpertId> {
        self.holder.filter(|_| self.pins == 0)
    }
}

/// The slots of one class.
struct Shelf {
    slots: Range<usize>,
    free: Vec<Slot>,
    /// Has, for each evictable slot, an entry at or below its holder's score. Entries are corrected
    /// when they reach the top. Scores are kept as their bits, which sort the same way.
    coldest: BinaryHeap<Reverse<(u32, Slot)>>,
    /// The heat's epoch for which that holds.
    epoch: Option<u64>,
}

/// Use one [`Heat`] with a pool throughout.
pub struct Pool {
    catalog: Catalog,
    places: Vec<Place>,
    shelves: Vec<Shelf>,
    slot_of: Vec<Option<Slot>>,
    bytes: usize,
}

impl Pool {
    pub fn new(catalog: &Catalog, slots_per_class: &[usize]) -> Self {
        assert_eq!(slots_per_class.len(), catalog.classes().len());
        let (mut places, mut shelves, mut bytes) = (Vec::new(), Vec::new(), 0);
        for (class, &count) in slots_per_class.iter().enumerate() {
            let slots = places.len()..places.len() + count;
            for _ in 0..count {
                places.push(Place { offset: bytes, class, holder: None, pins: 0 });
                bytes += catalog.classes()[class].slot_bytes;
            }
            let free = slots.clone().rev().map(|index| Slot(index as u32)).collect();
            let coldest = BinaryHeap::with_capacity(2 * count);
            shelves.push(Shelf { slots, free, coldest, epoch: None });
        }
        let slot_of = vec![None; catalog.len()];
        Self { catalog: catalog.clone(), places, shelves, slot_of, bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn slots(&self, class: usize) -> usize {
        self.shelves[class].slots.len()
    }

    pub fn find(&self, id: ExpertId) -> Option<Slot> {
        self.slot_of[id.index()]
    }

    pub fn offset(&self, slot: Slot) -> usize {
        self.places[slot.index()].offset
    }

    pub fn pins(&self, slot: Slot) -> usize {
        self.places[slot.index()].pins as usize
    }

    /// Keeps an occupied slot from being given to another expert. Pins are counted.
    pub fn pin(&mut self, slot: Slot) {
        self.places[slot.index()].pins += 1;
    }

    pub fn unpin(&mut self, slot: Slot) {
        let place = &mut self.places[slot.index()];
        place.pins = place.pins.checked_sub(1).expect("only a pinned slot is unpinned");
        self.offer(slot);
    }

    /// Gives an expert that has no slot a free one. Like every new slot, it is not pinned.
    pub fn take_free(&mut self, id: ExpertId) -> Option<Slot> {
        let slot = self.shelves[self.catalog.class(id)].free.pop()?;
        self.rebind(slot, id);
        Some(slot)
    }

    /// A free slot, or else that of the coldest unpinned expert, if `id` is hotter. Also returns
    /// the expert evicted.
    pub fn admit(&mut self, id: ExpertId, heat: &Heat) -> Option<(Slot, Option<ExpertId>)> {
        self.admit_at(id, heat.score(id), heat)
    }

    /// As [`admit`](Self::admit), however cold `id` is.
    pub fn force(&mut self, id: ExpertId, heat: &Heat) -> Option<(Slot, Option<ExpertId>)> {
        self.admit_at(id, f32::INFINITY, heat)
    }

    /// As [`admit`](Self::admit), taking `id` to have this score.
    pub fn admit_at(
        &mut self,
        id: ExpertId,
        score: f32,
        heat: &Heat,
    ) -> Option<(Slot, Option<ExpertId>)> {
        if let Some(slot) = self.take_free(id) {
            return Some((slot, None));
        }
        let (slot, victim) = self.coldest(self.catalog.class(id), heat)?;
        (score > heat.score(victim)).then(|| {
            self.rebind(slot, id);
            (slot, Some(victim))
        })
    }

    /// Forgets an expert. Its slot becomes free once it is unpinned.
    pub fn remove(&mut self, id: ExpertId) {
        if let Some(slot) = self.slot_of[id.index()].take() {
            self.places[slot.index()].holder = None;
            self.offer(slot);
        }
    }

    /// Hands a slot that is in use to an expert of its class that has none. Pins stay.
    pub fn rebind(&mut self, slot: Slot, id: ExpertId) {
        let place = &mut self.places[slot.index()];
        assert_eq!(place.class, self.catalog.class(id), "{id:?} does not fit {slot:?}");
        if let Some(old) = place.holder.replace(id) {
            self.slot_of[old.index()] = None;
        }
        let other = self.slot_of[id.index()].replace(slot);
        assert!(other.is_none(), "{id:?} was given a second slot");
        self.offer(slot);
    }

    /// Makes a slot whose holder or pins have changed available again, unless it is pinned.
    fn offer(&mut self, slot: Slot) {
        let place = &self.places[slot.index()];
        let shelf = &mut self.shelves[place.class];
        match place.holder {
            _ if place.pins > 0 => {}
            None => shelf.free.push(slot),
            Some(_) if shelf.coldest.len() == shelf.coldest.capacity() => shelf.epoch = None,
            Some(_) => shelf.coldest.push(Reverse((0, slot))),
        }
    }

    fn coldest(&mut self, class: usize, heat: &Heat) -> Option<(Slot, ExpertId)> {
        let (shelf, places) = (&mut self.shelves[class], &self.places);
        if shelf.epoch.replace(heat.epoch()) != Some(heat.epoch()) {
            shelf.coldest.clear();
            shelf.coldest.extend(shelf.slots.clone().filter_map(|index| {
                let score = heat.score(places[index].evictable()?);
                Some(Reverse((score.to_bits(), Slot(index as u32))))
            }));
        }
        loop {
            let mut top = shelf.coldest.peek_mut()?;
            let Reverse((bits, slot)) = *top;
            match places[slot.index()].evictable() {
                None => drop(PeekMut::pop(top)),
                Some(id) if heat.score(id).to_bits() == bits => return Some((slot, id)),
                Some(id) => *top = Reverse((heat.score(id).to_bits(), slot)),
            }
        }
    }
}
