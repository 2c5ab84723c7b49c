//! How much of a batch is done, by its tokens, since hundreds of requests may end at once.

use crate::server::job::Job;

/// What a reply with no limit is taken to need.
const USUAL_REPLY_TOKENS: usize = 512;

#[derive(Default)]
pub struct Estimate {
    started: usize,
    /// What those are taken to need until one has ended.
    guessed_tokens: usize,
    ended: usize,
    ended_tokens: usize,
}

impl Estimate {
    pub fn start(&mut self, job: &Job, context: usize) {
        let limit = job.decoding.max_tokens;
        self.started += 1;
        self.guessed_tokens +=
            job.choices() * if limit < context { limit } else { USUAL_REPLY_TOKENS };
    }

    pub fn end(&mut self, tokens: usize) {
        (self.ended, self.ended_tokens) = (self.ended + 1, self.ended_tokens + tokens);
    }

    /// `generated` counts all tokens so far, and `unread` the requests that have not started.
    pub fn share(&self, generated: usize, unread: usize) -> f64 {
        let (started, ended, generated) =
            (self.started as f64, self.ended as f64, generated as f64);
        // Short replies end first, so the guess gives way only as most have ended.
        let (guess, known) = (self.guessed_tokens as f64 / started, ended / started);
        let each = known * self.ended_tokens as f64 / ended.max(1.0) + (1.0 - known) * guess;
        let running = ((started - ended) * each - (generated - self.ended_tokens as f64))
            .max((started - ended) * each / 20.0);
        generated / (generated + running + unread as f64 * each)
    }
}
