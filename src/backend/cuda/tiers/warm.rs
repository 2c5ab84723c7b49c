//! The warm start: the hottest experts are read in the background, and move up between steps.
//! So do those that a loan of VRAM displaced, once it has ended.

use super::{Feed, Tiers};
use crate::error::Result;
use crate::experts::ExpertId;

/// What moves to VRAM before one step: a few milliseconds' worth.
const STEP_BYTES: usize = 128 << 20;

pub struct Warm {
    /// Hottest first, and only those that are not in VRAM yet.
    for_vram: Vec<ExpertId>,
    for_ram: Vec<ExpertId>,
}

impl Warm {
    pub fn start(tiers: &mut Tiers) -> Self {
        let classes = tiers.catalog().classes().iter().enumerate();
        let mut homes: Vec<usize> =
            classes.clone().map(|(at, _)| tiers.vram.slots(at) + tiers.store.slots(at)).collect();
        for id in tiers.catalog().ids().filter(|&id| tiers.is_on_spare(id)) {
            homes[tiers.catalog().class(id)] += 1;
        }
        let all_fit = classes.clone().all(|(at, class)| homes[at] >= class.experts);
        let mut room: Vec<usize> = classes.map(|(class, _)| tiers.vram.slots(class)).collect();
        let wanted = tiers.store.hottest(all_fit).into_iter().filter(|&id| !tiers.is_on_spare(id));
        let (for_vram, for_ram) = wanted.partition(|&id| {
            let room = &mut room[tiers.catalog().class(id)];
            std::mem::replace(room, room.saturating_sub(1)) > 0
        });
        let warm = Self { for_vram, for_ram };
        warm.preload(tiers);
        warm
    }

    fn preload(&self, tiers: &mut Tiers) {
        let wanted = self.for_vram.iter().chain(&self.for_ram).copied();
        let wanted: Vec<_> = wanted.filter(|&id| tiers.address(id).is_none()).collect();
        tiers.store.preload(&wanted);
    }

    /// Left to decode, the slots would go to its next misses, however cold.
    fn recall_displaced(&mut self, tiers: &mut Tiers) {
        let Tiers { displaced, vram, store, .. } = tiers;
        displaced.retain(|&id| vram.find(id).is_none() && store.holds(id));
        self.for_vram.retain(|id| !displaced.contains(id));
        self.for_vram.extend(&*displaced);
        store.heat().rank(&mut self.for_vram);
    }

    /// Moves up some of those that have been read, and returns whether there were any.
    pub fn promote(&mut self, tiers: &mut Tiers, feed: &mut Feed) -> Result<bool> {
        if std::mem::take(&mut tiers.has_regained) {
            self.recall_displaced(tiers);
        }
        let mut ready = Vec::new();
        let mut bytes = 0;
        // Decode takes free slots too, and what it has asked for is the better bet.
        let mut room: Vec<usize> = match self.for_vram.is_empty() {
            true => return Ok(false),
            false => (0..tiers.catalog().classes().len())
                .map(|class| tiers.vram.free_slots(class))
                .collect(),
        };
        self.for_vram.retain(|&id| {
            let room = &mut room[tiers.catalog().class(id)];
            if *room == 0 || tiers.address(id).is_some() {
                return false;
            }
            *room -= 1;
            let moves = bytes < STEP_BYTES && tiers.store.holds(id);
            if moves {
                bytes += tiers.catalog().slot_bytes(id);
                ready.push(id);
            }
            !moves
        });
        if ready.is_empty() {
            return Ok(false);
        }
        feed.load(tiers, &ready, drop)?;
        self.preload(tiers);
        Ok(true)
    }
}
