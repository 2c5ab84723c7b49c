//! A reply as it grows, in a form that every API can be written from.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use crate::json::{Value, object};
use crate::util::Rng;

pub struct Reply {
    pub id: String,
    pub created: u64,
    pub model: String,
    /// Which of the request's choices it is, and which of its prompts it answers.
    pub index: usize,
    pub prompt_index: usize,
    pub blocks: Vec<Block>,
    /// In a chat, only those that spell the answer.
    pub logprobs: Vec<Scored>,
    /// How many of them a stream has sent.
    pub sent_logprobs: usize,
    pub counts: Counts,
    pub ending: Option<Ending>,
    /// The counts of all the choices, once this one has ended as the last of them.
    pub totals: Option<Counts>,
}

pub struct Block {
    pub kind: Kind,
    pub id: String,
    /// A call's text is its arguments, in JSON.
    pub text: String,
    /// Its part of [`Reply::logprobs`].
    pub logprobs: Range<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Natural,
    StopString(String),
    Calls,
    /// The token limit, or whatever else cut JSON short.
    Length,
    ContextFull,
}

/// A generated token, and those that were likeliest in its place.
pub struct Scored {
    pub token: Candidate,
    pub alternatives: Vec<Candidate>,
}

pub struct Candidate {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

/// How far a generation has come, in tokens.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub prompt: usize,
    /// The part of the prompt that an earlier request had computed.
    pub cached: usize,
    /// The part of the prompt that is done, `cached` included.
    pub read: usize,
    pub generated: usize,
    /// The part of `generated` that was reasoning.
    pub reasoning: usize,
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

impl Reply {
    pub fn new(model: &str, prompt_tokens: usize) -> Self {
        Self {
            id: fresh_id(),
            created: unix_time(),
            model: model.into(),
            index: 0,
            prompt_index: 0,
            blocks: Vec::new(),
            logprobs: Vec::new(),
            sent_logprobs: 0,
            counts: Counts { prompt: prompt_tokens, ..Counts::default() },
            ending: None,
            totals: None,
        }
    }

    pub fn is_cut(&self) -> bool {
        matches!(self.ending, Some(Ending::Length | Ending::ContextFull))
    }

    pub fn unsent_logprobs(&self) -> &[Scored] {
        &self.logprobs[self.sent_logprobs..]
    }

    /// All the text of one kind, if there is any.
    pub fn joined(&self, kind: &Kind) -> Option<String> {
        let blocks = self.blocks.iter().filter(|block| block.kind == *kind);
        Some(blocks.map(|block| block.text.as_str()).collect()).filter(|t: &String| !t.is_empty())
    }
}

impl Block {
    pub fn new(kind: Kind, first_logprob: usize) -> Self {
        Self { kind, id: fresh_id(), text: String::new(), logprobs: first_logprob..first_logprob }
    }

    pub fn is_call(&self) -> bool {
        matches!(self.kind, Kind::Call { .. })
    }
}

impl Candidate {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

impl Counts {
    /// Under the names that llama.cpp's server gives them, which front ends already show.
    pub fn timings(&self) -> Value {
        let computed = self.read - self.cached;
        let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64().max(1e-9);
        object! {
            "cache_n": self.cached,
            "prompt_n": computed,
            "prompt_ms": self.prefill_time.as_secs_f64() * 1e3,
            "prompt_per_second": rate(computed, self.prefill_time),
            "predicted_n": self.generated,
            "predicted_ms": self.decode_time.as_secs_f64() * 1e3,
            // The first token comes with the prompt.
            "predicted_per_second": rate(self.generated.saturating_sub(1), self.decode_time),
        }
    }
}

/// Server-sent events that are ready to go.
#[derive(Default)]
pub struct Events {
    pub text: String,
    /// How many there have been, sent ones included.
    pub count: usize,
}

impl Events {
    pub fn data(&mut self, data: impl Display) {
        let _ = write!(self.text, "data: {data}\n\n");
        self.count += 1;
    }

    /// An event whose name is also its `type`.
    pub fn typed(&mut self, name: &str, members: Value) {
        let _ = writeln!(self.text, "event: {name}");
        self.data(object! {"type": name}.merged(members));
    }

    /// A line that clients skip.
    pub fn comment(&mut self, comment: impl Display) {
        let _ = write!(self.text, ": {comment}\n\n");
    }
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

fn fresh_id() -> String {
    format!("{:016x}", Rng::new(Rng::fresh_seed()).next_u64())
}
