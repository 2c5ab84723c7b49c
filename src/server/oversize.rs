//! Spots a prompt far beyond the context, which would take seconds and a hundred times its size in
//! memory to render and tokenize.

use std::borrow::Cow;

use super::api::{Input, Prompt};
use crate::chat::{Conversation, Role};
use crate::tokenizer::{Controls, Tokenizer};

/// A prompt that weighs less is counted exactly.
const SMALL_BYTES: usize = 3 << 19;
/// What a message, a call or a tool weighs beside its text.
const ITEM_BYTES: usize = 64;
const WINDOW_BYTES: usize = 16 << 10;
/// Windows cut tokens, and templates may drop some text.
const MARGIN: usize = 2;

/// An estimate of its tokens, if it cannot fit. The time taken follows the context, not the input.
pub fn estimate(input: &Input, tokenizer: &Tokenizer, context_tokens: usize) -> Option<usize> {
    let texts = match input {
        Input::Chat(conversation) => texts(conversation),
        Input::Plain(Prompt::Text(text), _) => vec![text.into()],
        Input::Plain(Prompt::Tokens(_), _) => return None,
    };
    let total_bytes: usize = texts.iter().map(|text| ITEM_BYTES + text.len()).sum();
    if total_bytes <= SMALL_BYTES {
        return None;
    }
    let (mut tokens, mut bytes) = (0, 0);
    for mut rest in texts.iter().map(Cow::as_ref) {
        (tokens, bytes) = (tokens + 1, bytes + ITEM_BYTES);
        loop {
            let cut = (WINDOW_BYTES..rest.len()).find_map(|at| rest.split_at_checked(at));
            let window;
            (window, rest) = cut.unwrap_or((rest, ""));
            tokens += tokenizer.encode(window, Controls::Recognised).len();
            bytes += window.len();
            if tokens > MARGIN * context_tokens {
                return Some(tokens * total_bytes / bytes);
            } else if rest.is_empty() {
                break;
            }
        }
    }
    None
}

/// What every template shows: not past reasoning, nor the space around a message.
fn texts(conversation: &Conversation) -> Vec<Cow<'_, str>> {
    let tools = conversation.listed_tools().into_iter().map(|tool| tool.definition().into());
    let messages = conversation.messages.iter().flat_map(|message| {
        let answer = message.content.rsplit_once("</think>");
        let answer = answer.filter(|_| message.role == Role::Assistant).map(|(_, answer)| answer);
        let arguments = message.calls.iter().map(|call| call.arguments.as_str().into());
        arguments.chain([answer.unwrap_or(&message.content).trim().into()])
    });
    tools.chain(messages).collect()
}
