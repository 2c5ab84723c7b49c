//! The first-come queue between the connections and the engine's thread.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use super::lock;
use super::refusal::{Outcome, Refusal};

pub struct Queue<T> {
    state: Mutex<State<T>>,
    arrival: Condvar,
    max_waiting: usize,
}

struct State<T> {
    waiting: VecDeque<(T, Claim)>,
    running: Claim,
    is_closed: bool,
}

/// Held by whoever wants the job done. Dropping it gives up the place, or stops the work.
pub struct Ticket(Arc<()>);

/// The queue's side of a [`Ticket`].
#[derive(Clone, Default)]
pub struct Claim(Weak<()>);

impl Claim {
    pub fn is_wanted(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl<T> Queue<T> {
    pub fn new(max_waiting: usize) -> Self {
        let state = State { waiting: VecDeque::new(), running: Claim::default(), is_closed: false };
        Self { state: Mutex::new(state), arrival: Condvar::new(), max_waiting }
    }

    pub fn submit(&self, job: T) -> Outcome<Ticket> {
        let mut state = lock(&self.state);
        state.waiting.retain(|(_, claim)| claim.is_wanted());
        if state.is_closed {
            return Err(Refusal::shutting_down());
        } else if state.waiting.len() + usize::from(state.running.is_wanted()) > self.max_waiting {
            let message = format!("the queue is full (--queue {}); try again", self.max_waiting);
            return Err(Refusal::new(429, message).code("rate_limit_exceeded"));
        }
        let ticket = Ticket(Arc::default());
        state.waiting.push_back((job, Claim(Arc::downgrade(&ticket.0))));
        self.arrival.notify_one();
        Ok(ticket)
    }

    /// The oldest job that is still wanted, if one comes in time. The one before it is done.
    pub fn take(&self, patience: Duration) -> Option<(T, Claim)> {
        let mut state = lock(&self.state);
        state.running = Claim::default();
        let waited = self.arrival.wait_timeout_while(state, patience, |state| {
            state.waiting.retain(|(_, claim)| claim.is_wanted());
            state.waiting.is_empty() && !state.is_closed
        });
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let (job, claim) = state.waiting.pop_front()?;
        state.running = claim.clone();
        Some((job, claim))
    }

    pub fn waiting(&self) -> usize {
        lock(&self.state).waiting.iter().filter(|(_, claim)| claim.is_wanted()).count()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    /// Drops the jobs that wait, and refuses new ones.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.waiting.clear();
        self.arrival.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_run_in_order_and_an_abandoned_one_frees_its_place() {
        let queue = Queue::new(2);
        let [first, second, _third] = [1, 2, 3].map(|job| queue.submit(job).unwrap());
        let (_, running) = queue.take(Duration::ZERO).unwrap();
        assert_eq!(queue.submit(4).err().map(|refusal| refusal.status), Some(429));

        drop(second);
        let _fifth = queue.submit(5).unwrap();
        assert!(running.is_wanted());
        drop(first);
        assert!(!running.is_wanted());
        let rest = std::iter::from_fn(|| queue.take(Duration::ZERO)).map(|(job, _)| job);
        assert_eq!(rest.collect::<Vec<_>>(), [3, 5]);
    }
}
