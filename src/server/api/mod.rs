//! The four APIs. Each reads its request into an [`Ask`], and writes a [`Reply`] in its own shape.

pub mod chat;
mod common;
pub mod completions;
mod decoding;
mod field;
mod implied_tools;
mod items;
mod lacking;
pub mod messages;
mod pictures;
pub mod responses;
mod tool_results;
mod toolbox;

use std::sync::Arc;

pub use common::thinking_switch;
pub use decoding::Decoding;
pub use field::Field;
pub use items::Items;
pub use pictures::{Pictures, Tagged, has_pictures};

use super::refusal::{Outcome, Refusal};
use super::reply::{Events, Reply};
use crate::chat::Conversation;
use crate::json::Value;
use crate::tokenizer::Tokenizer;

pub type Reader = fn(&Field, &Arc<Items>) -> Outcome<Ask>;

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
    /// At least one, with the schema that their continuations must satisfy, if there is one.
    Plain(Vec<Prompt>, Option<Value>),
}

pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

pub trait Writer {
    /// Whether the API has a list of `choices`, each written from a reply of its own.
    fn has_choices(&self) -> bool {
        false
    }

    /// Is shown the prompts' tokens, before anything is written.
    fn see_prompts(&mut self, _prompts: &[Vec<u32>], _tokenizer: &Tokenizer) {}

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Sampling;
    use crate::json;
    use crate::util::fuzz_text;

    const REQUESTS: [&str; 4] = [
        r#"{"messages":[{"role":"system","content":[{"type":"text","text":"a"}]},{"role":"assistant",
            "tool_calls":[{"id":"1","type":"function","function":{"name":"f","arguments":"{}"}}]},
            {"role":"tool","tool_call_id":"1","content":"b"}],"tool_choice":"auto","stop":["x"],
            "tools":[{"type":"function","function":{"name":"f","parameters":{}}}],"top_k":1}"#,
        r#"{"prompt":[1,2],"logprobs":2,"max_tokens":5,"logit_bias":{"3":-100},"seed":1,"n":1,
            "samplers":["top_k","temperature"],"stop_token_ids":[3],"min_tokens":1,"typical_p":1,
            "response_format":{"type":"json_schema","json_schema":{"schema":{}}}}"#,
        r#"{"max_tokens":9,"system":"a","thinking":{"type":"enabled","budget_tokens":4},"messages":[
            {"role":"assistant","content":[{"type":"tool_use","id":"1","name":"f","input":{}}]},
            {"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"b"}]}]}"#,
        r#"{"input":[{"type":"function_call","call_id":"1","name":"f","arguments":"{}"},
            {"type":"function_call_output","call_id":"1","output":"b"}],"temperature":0.5,
            "reasoning":{"effort":"low"},"text":{"format":{"type":"json_object"}}}"#,
    ];

    #[test]
    fn a_fuzzed_request_is_read_or_refused_as_the_clients_fault() {
        let readers: [Reader; 4] = [
            |request, _| chat::read(request),
            |request, _| completions::read(request),
            |request, _| messages::read(request),
            responses::read,
        ];
        let items = Arc::default();
        fuzz_text("server/api", 2000, REQUESTS, |text| {
            let Ok(request) = json::parse(text) else { return false };
            let request = Field::root(&request);
            let outcomes = readers.map(|read| {
                Decoding::read(&request, &read(&request, &items)?, &Sampling::default(), 10)
            });
            let mut refusals = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
            assert!(refusals.all(|refusal| refusal.status == 400));
            outcomes.iter().any(Result::is_ok)
        });
    }
}
