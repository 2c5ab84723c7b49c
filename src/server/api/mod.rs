//! The four APIs. Each reads its request into an [`Ask`], and writes a [`Reply`] in its own shape.

pub mod chat;
mod common;
pub mod completions;
mod field;
pub mod messages;
pub mod responses;

pub use field::Field;

use super::refusal::{Outcome, Refusal};
use super::reply::{Events, Reply};
use crate::chat::Conversation;
use crate::engine::Sampling;
use crate::json::Value;

pub type Reader = fn(&Field) -> Outcome<Ask>;

pub struct Ask {
    pub input: Input,
    /// The API's own name for the limit on generated tokens.
    pub max_tokens_key: &'static str,
    /// How many alternatives to report, if log-probabilities are wanted.
    pub logprobs: Option<usize>,
    pub writer: Box<dyn Writer>,
}

pub enum Input {
    Chat(Conversation),
    /// With the schema that its continuation must satisfy, if there is one.
    Plain(Prompt, Option<Value>),
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// What every API may say about decoding.
pub struct Decoding {
    pub max_tokens: usize,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub logprobs: Option<usize>,
    pub ignore_end: bool,
}

pub trait Writer {
    /// The body of a response that is not streamed.
    fn whole(&self, reply: &Reply) -> Value;

    /// Adds the events for one step, which `reply` already shows.
    fn stream(&mut self, step: Step, reply: &Reply, events: &mut Events);
}

/// `Open`, `Delta` and `Close` are about the reply's last block.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    /// The request has a place in the queue.
    Queued,
    /// The engine has taken it up, so its cached tokens are known.
    Started,
    /// Nothing else has been sent for a while.
    Heartbeat,
    Open,
    Delta(&'a str),
    Close,
    End,
    Failed(&'a Refusal),
}
