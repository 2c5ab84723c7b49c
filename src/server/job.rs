//! A request that is ready to run, and the way back to whoever waits for it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::Instant;

use super::api::Decoding;
use super::echo::Echo;
use super::refusal::Refusal;
use super::reply::{Counts, Ending, Kind, Scored};
use crate::chat::{Chat, JsonOnly, ReplyReader, Turn};
use crate::engine::{Constraint, Request, Sampling};
use crate::error::Result;
use crate::util::Rng;

/// Its choices are numbered prompt after prompt.
pub struct Job {
    pub work: Work,
    pub decoding: Decoding,
    pub streams: bool,
    pub arrived: Instant,
    pub claim: Claim,
    /// The thread that holds the ticket. Sending does not wake it.
    pub waiter: Thread,
    updates: Sender<(usize, Update)>,
}

pub enum Work {
    Chat(Turn),
    Plain(Vec<Vec<u32>>, Option<Box<JsonOnly>>),
}

/// News of one choice.
pub enum Update {
    Prefill(Counts),
    /// Comes before the pieces that its token completes.
    Scored(Scored),
    Delta(Kind, String),
    Ended(Ending, Counts),
    Failed(Refusal),
}

/// Held by whoever wants the job done. Dropping it gives up the place, or stops the work.
pub struct Ticket {
    pub updates: Receiver<(usize, Update)>,
    unfinished: Arc<AtomicUsize>,
}

/// The other side of a [`Ticket`].
#[derive(Clone)]
pub struct Claim(Weak<AtomicUsize>);

impl Work {
    pub fn prompts(&self) -> &[Vec<u32>] {
        match self {
            Self::Chat(turn) => std::slice::from_ref(&turn.prompt),
            Self::Plain(prompts, _) => prompts,
        }
    }
}

impl Job {
    pub fn new(work: Work, decoding: Decoding, streams: bool) -> (Self, Ticket) {
        let unfinished = Arc::new(AtomicUsize::new(work.prompts().len() * decoding.choices));
        let (claim, (sender, updates)) = (Claim(Arc::downgrade(&unfinished)), mpsc::channel());
        let (arrived, waiter) = (Instant::now(), thread::current());
        let job = Self { work, decoding, streams, arrived, claim, waiter, updates: sender };
        (job, Ticket { updates, unfinished })
    }

    pub fn choices(&self) -> usize {
        self.work.prompts().len() * self.decoding.choices
    }

    pub fn prompt(&self, choice: usize) -> &[u32] {
        &self.work.prompts()[choice / self.decoding.choices]
    }

    /// What the engine is asked for one choice. A chat's tokens also need a reader.
    pub fn request(&self, choice: usize, chat: &Chat) -> Result<(Request, Option<ReplyReader>)> {
        let decoding = &self.decoding;
        // A prompt's first choice is the reply that it would get alone.
        let seed = decoding.sampling.seed.map(|seed| match (choice % decoding.choices) as u64 {
            0 => seed,
            later => Rng::new(Rng::new(seed).next_u64() ^ later).next_u64(),
        });
        let mut request = Request {
            max_tokens: decoding.max_tokens,
            min_tokens: decoding.min_tokens,
            sampling: Sampling { seed, ..decoding.sampling.clone() },
            stop: decoding.stop.clone(),
            stop_tokens: decoding.stop_tokens.clone(),
            skips_cache: decoding.skips_cache,
            cache_salt: decoding.cache_salt.clone(),
            logprobs: decoding.logprobs,
            ignore_end: decoding.ignore_end,
            show_controls: decoding.show_controls,
            ..Request::default()
        };
        let reader = match &self.work {
            Work::Chat(turn) => Some(chat.begin(turn, &mut request)?),
            Work::Plain(_, json) => {
                request.prompt = self.prompt(choice).into();
                if decoding.scores_prompt {
                    let (tokenizer, updates) = (chat.shared_tokenizer()?, self.updates.clone());
                    let echo = Echo { choice, tokenizer, updates };
                    // Nothing predicts the first token.
                    echo.send(request.prompt[0], f32::NAN, &[]);
                    request.scorer = Some(Box::new(echo));
                }
                request.constraint =
                    json.as_ref().map(|json| Box::new(json.restarted()) as Box<dyn Constraint>);
                None
            }
        };
        Ok((request, reader))
    }

    /// If nobody listens any more, the claim says so too.
    pub fn send(&self, choice: usize, update: Update) {
        if let (Update::Ended(..), Some(unfinished)) = (&update, self.claim.0.upgrade()) {
            unfinished.fetch_sub(1, Ordering::Relaxed);
        }
        let _ = self.updates.send((choice, update));
    }
}

impl Ticket {
    pub fn unfinished(&self) -> usize {
        self.unfinished.load(Ordering::Relaxed)
    }
}

impl Claim {
    /// The choices that are still wanted.
    pub fn unfinished(&self) -> usize {
        self.0.upgrade().map_or(0, |unfinished| unfinished.load(Ordering::Relaxed))
    }
}
