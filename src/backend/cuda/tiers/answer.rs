//! Answers one layer's picks: each miss is copied in by the GPU, or computed on the CPU lane.

use super::mailbox::Mailbox;
use super::{Fate, Lane, Tiers};
use crate::backend::cuda::args::{MAX_PAIRS, ORDER_CACHE, ORDER_LANE, ORDER_WRITE_BACK, Order};
use crate::error::Result;
use crate::experts::{ExpertId, Lease, Tier};
use crate::plan::BankId;
use crate::sys::cuda::Address;

/// A distinct expert among a layer's picks.
#[derive(Clone, Copy)]
struct Demand {
    id: ExpertId,
    /// Its first pair.
    job: usize,
    rows: usize,
    tier: Tier,
}

pub enum Outcome {
    Answered,
    /// More experts are missing than can be held at once.
    Declined,
}

pub struct Answerer {
    /// The host cache, as kernels see it.
    arena: Address,
    lane: Option<Lane>,
    demands: Vec<Demand>,
    /// Those in RAM, hottest first, and then those being read.
    misses: Vec<Lease>,
    transit_used: usize,
}

impl Answerer {
    pub fn new(arena: Address, lane: Option<Lane>) -> Self {
        let most = MAX_PAIRS as usize;
        let (demands, misses) = (Vec::with_capacity(most), Vec::with_capacity(most));
        Self { arena, lane, demands, misses, transit_used: 0 }
    }

    pub fn answer(
        &mut self,
        tiers: &mut Tiers,
        bank: BankId,
        rows: usize,
        mailbox: &mut Mailbox,
    ) -> Result<Outcome> {
        // A router runs only after the layer before it.
        tiers.take_back();
        self.transit_used = 0;
        let pairs = rows * tiers.catalog().bank(bank).top_k;
        self.group(tiers, bank, mailbox.picks(pairs));
        let on_lane = self.lane_share(tiers, bank);
        let outcome = if self.lease_misses(tiers, on_lane) {
            for demand in &self.demands {
                tiers.count(demand.id, demand.tier, demand.rows, rows);
            }
            tiers.store.drop_guesses(bank);
            tiers.store.usage().mailbox_misses.add(self.misses.len());
            tiers.protect(self.demands.iter().map(|demand| demand.id), true);
            let served = self.serve(tiers, bank, rows, on_lane, mailbox);
            tiers.protect(self.demands.iter().map(|demand| demand.id), false);
            served.map(|()| Outcome::Answered)
        } else {
            Ok(Outcome::Declined)
        };
        if !matches!(outcome, Ok(Outcome::Answered)) {
            mailbox.close();
            self.misses.drain(..).for_each(|lease| tiers.store.release(lease));
        }
        outcome
    }

    fn group(&mut self, tiers: &Tiers, bank: BankId, picks: &[u16]) {
        self.demands.clear();
        for (job, &expert) in picks.iter().enumerate() {
            let id = tiers.catalog().id(bank, expert.into());
            match self.demands.iter_mut().find(|demand| demand.id == id) {
                Some(demand) => demand.rows += 1,
                None => {
                    let tier = if tiers.is_on_spare(id) { Tier::Vram } else { tiers.tier(id) };
                    self.demands.push(Demand { id, job, rows: 1, tier });
                }
            }
        }
        let score = |demand: &Demand| tiers.store.heat().score(demand.id);
        self.demands.sort_unstable_by(|a, b| {
            (a.tier as u8).cmp(&(b.tier as u8)).then(score(b).total_cmp(&score(a)))
        });
    }

    fn in_ram(&self) -> usize {
        self.demands.iter().filter(|demand| demand.tier == Tier::Ram).count()
    }

    /// How many of the coldest experts in RAM the lane takes.
    fn lane_share(&mut self, tiers: &Tiers, bank: BankId) -> usize {
        let in_ram = self.demands.iter().filter(|demand| demand.tier == Tier::Ram);
        let from_disk = self.demands.iter().any(|demand| demand.tier == Tier::Disk);
        let filling = tiers.vram.free_slots(tiers.catalog().class(self.demands[0].id)) > 0;
        let rows = in_ram.map(|demand| demand.rows);
        self.lane.as_mut().map_or(0, |lane| lane.share(bank, rows, filling || from_disk))
    }

    /// Starts the reads if there is room for every miss. Those of a declined layer could be evicted
    /// before the host came to use them.
    fn lease_misses(&mut self, tiers: &mut Tiers, on_lane: usize) -> bool {
        let mut missing = self.demands.iter().filter(|demand| demand.tier != Tier::Vram);
        let crossing = if tiers.in_place { 0 } else { missing.clone().count() - on_lane };
        let any = self.demands[0].id;
        crossing <= 2 * tiers.transit_slots(any)
            && missing.clone().count() <= tiers.store.slots(tiers.catalog().class(any))
            && missing.all(|demand| {
                tiers.store.fetch(demand.id).map(|lease| self.misses.push(lease)).is_some()
            })
    }

    fn demand(&self, id: ExpertId) -> Demand {
        *self.demands.iter().find(|demand| demand.id == id).expect("a miss was demanded")
    }

    fn serve(
        &mut self,
        tiers: &mut Tiers,
        bank: BankId,
        rows: usize,
        on_lane: usize,
        mailbox: &mut Mailbox,
    ) -> Result<()> {
        // The hottest cross the bus, since only they may earn a slot on the way.
        for _ in 0..self.in_ram() - on_lane {
            self.order_copy(tiers, 0, mailbox);
        }
        let on_spares = self.demands.iter().copied().filter(|demand| tiers.is_on_spare(demand.id));
        let spared = on_spares.clone().count();
        for demand in
            self.misses[..on_lane].iter().map(|lease| self.demand(lease.id)).chain(on_spares)
        {
            mailbox.order(Order {
                job: demand.job as i32,
                flags: ORDER_LANE as i32,
                ..Order::default()
            });
        }
        mailbox.publish();
        if let Some(lane) = self.lane.as_mut().filter(|_| on_lane > 0) {
            let picks = mailbox.picks(rows * tiers.catalog().bank(bank).top_k);
            // SAFETY: the GPU sent its input with the picks, and awaits the outputs untouched.
            unsafe { lane.run(&tiers.store, bank, &self.misses[..on_lane], picks) };
            mailbox.finish_lane();
            self.misses.drain(..on_lane).for_each(|lease| tiers.store.release(lease));
        } else if spared > 0 {
            // It is an event that makes the GPU wait for the spare cards.
            mailbox.finish_lane();
        }
        tiers.store.usage().spare_experts.add(spared);
        while !self.misses.is_empty() {
            let index = tiers.store.wait_any(&self.misses)?;
            self.order_copy(tiers, index, mailbox);
            mailbox.publish();
        }
        Ok(())
    }

    fn order_copy(&mut self, tiers: &mut Tiers, miss: usize, mailbox: &mut Mailbox) {
        let lease = self.misses.remove(miss);
        let source = self.arena + tiers.store.offset(lease) as u64;
        let (job, expert) =
            (self.demand(lease.id).job as i32, tiers.catalog().locate(lease.id).1 as i32);
        if tiers.in_place {
            mailbox.order(Order { source, target: source, job, expert, evicted: -1, flags: 0 });
            return tiers.lent.push((lease, Fate::Stays));
        }
        let (offset, victim, fate) = match tiers.admit(lease.id, true) {
            Some((slot, Some(victim))) if tiers.exclusive && !tiers.store.holds(victim) => {
                tiers.store.usage().write_backs.add(1);
                (tiers.vram.offset(slot), Some(victim), Fate::Holds(victim))
            }
            Some((slot, victim)) => (tiers.vram.offset(slot), victim, tiers.fate_when_cached()),
            None => {
                self.transit_used += 1;
                (tiers.transit_offset(lease.id, self.transit_used - 1), None, Fate::Stays)
            }
        };
        let cached = if offset < tiers.vram.bytes() { ORDER_CACHE } else { 0 };
        let swapped = if matches!(fate, Fate::Holds(_)) { ORDER_WRITE_BACK } else { 0 };
        mailbox.order(Order {
            source,
            target: tiers.base + offset as u64,
            job,
            expert,
            evicted: victim.map_or(-1, |victim| victim.0 as i32),
            flags: (cached | swapped) as i32,
        });
        tiers.store.usage().upload_bytes.add(tiers.catalog().slot_bytes(lease.id));
        tiers.lent.push((lease, fate));
    }
}
