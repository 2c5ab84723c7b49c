//! Hands jobs from the connections to the engine's thread, and bounds how many wait.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::job::{Claim, Job};
use super::lock;
use super::refusal::{Outcome, Refusal};

pub struct Queue {
    state: Mutex<State>,
    arrival: Condvar,
    slots: usize,
    max_waiting: usize,
}

#[derive(Default)]
struct State {
    /// Jobs that the engine's thread has yet to take.
    new: Vec<Job>,
    /// Of all the jobs that may be unfinished, from the oldest on.
    claims: Vec<Claim>,
    is_closed: bool,
}

impl Queue {
    pub fn new(slots: usize, max_waiting: usize) -> Self {
        Self { state: Mutex::default(), arrival: Condvar::new(), slots, max_waiting }
    }

    pub fn submit(&self, job: Job) -> Outcome<()> {
        let mut state = lock(&self.state);
        state.new.retain(|job| job.claim.unfinished() > 0);
        state.claims.retain(|claim| claim.unfinished() > 0);
        let choices = state.claims.iter().chain([&job.claim]).map(Claim::unfinished);
        if state.is_closed {
            return Err(Refusal::shutting_down());
        } else if left_waiting(choices, self.slots) > self.max_waiting {
            let message = format!("the queue is full (--queue {}); try again", self.max_waiting);
            return Err(Refusal::new(429, message).code("rate_limit_exceeded"));
        }
        state.claims.push(job.claim.clone());
        state.new.push(job);
        self.arrival.notify_one();
        Ok(())
    }

    /// The new jobs, once there are any or the time is up, and whether they are the last.
    pub fn take(&self, patience: Duration) -> (Vec<Job>, bool) {
        let mut state = lock(&self.state);
        if !patience.is_zero() {
            let is_quiet = |state: &mut State| state.new.is_empty() && !state.is_closed;
            let waited = self.arrival.wait_timeout_while(state, patience, is_quiet);
            (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        }
        (std::mem::take(&mut state.new), state.is_closed)
    }

    /// The choices that run or wait.
    pub fn unfinished(&self) -> usize {
        lock(&self.state).claims.iter().map(Claim::unfinished).sum()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    /// Drops the jobs that have not been taken, and refuses new ones.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        state.new.clear();
        self.arrival.notify_one();
    }
}

/// How many requests find no slot, when each in turn takes one for each of its choices.
fn left_waiting(choices: impl Iterator<Item = usize>, slots: usize) -> usize {
    let taken_before = choices.scan(0, |taken, own| Some(std::mem::replace(taken, *taken + own)));
    taken_before.filter(|&taken| taken >= slots).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_waits_counts_once_however_many_choices_it_has() {
        let waiting = |choices: &[usize]| left_waiting(choices.iter().copied(), 4);
        assert_eq!([waiting(&[1; 4]), waiting(&[1; 6])], [0, 2]);
        assert_eq!([waiting(&[3, 100]), waiting(&[100, 100, 1])], [0, 2]);
    }
}
