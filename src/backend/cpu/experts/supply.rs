//! Brings one layer's picked experts out of the store: cached ones first, the rest in file order.

use std::collections::VecDeque;
use std::ops::Range;

use super::Job;
use crate::error::Result;
use crate::experts::{ExpertId, Lease, Store, Tier};
use crate::plan::{Bank, BankId};

/// The most experts that a bulk prefill reads ahead. Each displaces one that was cached.
const MAX_WINDOW: usize = 32;

pub struct Supply {
    store: Store,
    bank: BankId,
    /// Whether the step is a bulk prefill, which streams past the cache.
    bulk: bool,
    /// Every pick, sorted by expert: the row that made it, and its place among all rows' picks.
    rows: Vec<u32>,
    slots: Vec<u32>,
    /// By expert, its part of those lists.
    spans: Vec<Range<usize>>,
    /// Picked experts that are not yet leased.
    waiting: VecDeque<ExpertId>,
    /// Cached ones come first, and those being handed out before them.
    leases: Vec<Lease>,
    cached: usize,
}

impl Supply {
    pub fn new(mut store: Store, banks: &[Bank], batch: usize) -> Self {
        store.preload(&store.hottest(store.holds_everything()));
        let most = |of: fn(&Bank) -> usize| banks.iter().map(of).max().unwrap_or(0);
        let (experts, picks) = (most(|bank| bank.experts), batch * most(|bank| bank.top_k));
        Self {
            store,
            bank: BankId(0),
            bulk: false,
            rows: vec![0; picks],
            slots: vec![0; picks],
            spans: vec![0..0; experts],
            waiting: VecDeque::with_capacity(experts),
            leases: Vec::with_capacity(experts),
            cached: 0,
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn begin_step(&mut self, bulk: bool) {
        self.bulk = bulk;
    }

    /// Also lets go of what a failed step still holds.
    pub fn end_step(&mut self, rows: usize) {
        self.waiting.clear();
        self.release(self.leases.len());
        self.store.end_step(rows, self.bulk);
    }

    /// Reads ahead for picks, as [`Route`](crate::plan::Route) lays them out, that are a guess.
    pub fn guess(&mut self, bank: BankId, top_k: usize, picks: &[f32]) {
        for expert in experts(picks, top_k) {
            self.store.guess(self.store.catalog().id(bank, expert));
        }
    }

    /// Starts to fetch the picked experts.
    pub fn request(&mut self, bank: BankId, top_k: usize, picks: &[f32]) {
        assert!(self.is_done(), "a layer was routed before the last one's experts ran");
        self.bank = bank;
        self.sort(top_k, picks);
        for (expert, span) in self.spans.iter().enumerate().filter(|(_, span)| !span.is_empty()) {
            let id = self.store.catalog().id(bank, expert);
            let cached = self.store.holds(id);
            self.store.count(
                id,
                if cached { Tier::Ram } else { Tier::Disk },
                span.len(),
                self.bulk,
            );
            if cached {
                self.leases.push(self.store.fetch(id).expect("a cached expert has a slot"));
            } else {
                self.waiting.push_back(id);
            }
        }
        self.cached = self.leases.len();
        self.fetch_more();
        self.store.drop_guesses(bank);
    }

    /// A counting sort, which keeps each expert's rows in order.
    fn sort(&mut self, top_k: usize, picks: &[f32]) {
        self.spans.fill(0..0);
        experts(picks, top_k).for_each(|expert| self.spans[expert].end += 1);
        let mut start = 0;
        for span in &mut self.spans {
            (*span, start) = (start..start, start + span.end);
        }
        for (slot, expert) in experts(picks, top_k).enumerate() {
            let at = self.spans[expert].end;
            (self.rows[at], self.slots[at]) = ((slot / top_k) as u32, slot as u32);
            self.spans[expert].end += 1;
        }
    }

    /// How many experts may be on their way from disk at once.
    fn window(&self) -> usize {
        let catalog = self.store.catalog();
        let class = catalog.class(catalog.id(self.bank, 0));
        let share = (self.store.slots(class) / 4).min(MAX_WINDOW);
        if self.bulk { share.max(catalog.classes()[class].top_k) } else { usize::MAX }
    }

    fn fetch_more(&mut self) {
        while let Some(&id) = self.waiting.front()
            && self.leases.len() - self.cached < self.window()
            && let Some(lease) = self.store.fetch(id)
        {
            self.leases.push(lease);
            self.waiting.pop_front();
        }
    }

    pub fn is_done(&self) -> bool {
        self.leases.is_empty() && self.waiting.is_empty()
    }

    /// Waits for an expert, then fills `jobs` with ready ones that have at most `capacity` rows
    /// among them. Returns how many; pass that to [`Self::finish`] once they have run.
    pub fn next<'a>(&'a mut self, jobs: &mut [Job<'a>], capacity: usize) -> Result<usize> {
        self.store.wait_any(&self.leases)?;
        // Taking half the window at a time leaves the disk the other half to work on.
        let limit = if self.waiting.is_empty() { usize::MAX } else { self.window().div_ceil(2) };
        let (mut count, mut rows) = (0, 0);
        for index in 0..self.leases.len() {
            let lease = self.leases[index];
            let picks = self.spans[self.expert(lease)].len();
            if count == limit.min(jobs.len()) || rows + picks > capacity {
                break;
            }
            if self.store.is_ready(lease)? {
                self.leases[count..=index].rotate_right(1);
                (count, rows) = (count + 1, rows + picks);
            }
        }
        for (job, &lease) in jobs.iter_mut().zip(&self.leases[..count]) {
            let (expert, matrices) = (self.expert(lease), self.store.matrices(lease));
            let span = &self.spans[expert];
            let (rows, slots) = (&self.rows[span.clone()], &self.slots[span.clone()]);
            *job = Job { expert, matrices, rows, slots };
        }
        Ok(count)
    }

    pub fn finish(&mut self, count: usize) {
        self.release(count);
        self.fetch_more();
    }

    fn release(&mut self, count: usize) {
        self.leases.drain(..count).for_each(|lease| self.store.release(lease));
        self.cached = self.cached.saturating_sub(count);
    }

    fn expert(&self, lease: Lease) -> usize {
        self.store.catalog().locate(lease.id).1
    }
}

/// The experts of each row's picks in turn.
fn experts(picks: &[f32], top_k: usize) -> impl Iterator<Item = usize> {
    picks.chunks_exact(2 * top_k).flat_map(move |row| &row[..top_k]).map(|&expert| expert as usize)
}
