//! A made-up vocabulary that holds every family's markers, for tests that need no model.

mod damage;
mod forms;
mod guiding;
mod prompts;
mod replies;
mod schemas;

use super::conversation::{Conversation, Message, Role, Tool};
use super::dialect::{Dialect, Syntax};
use super::reply::{Section, Start};
use crate::gguf::{Metadata, Strings};
use crate::json;
use crate::tokenizer::Tokenizer;

const END: u32 = 256;

/// Bytes, `<|im_end|>`, these control tokens, and the one merged token `ab`.
fn vocabulary(controls: &[&str]) -> (Metadata, Tokenizer) {
    let mut unprintable = '\u{100}'..;
    let bytes = (0..=255u8).filter_map(|byte| match byte {
        33..=126 | 161..=172 | 174.. => Some(char::from(byte)),
        _ => unprintable.next(),
    });
    let controls = ["<|im_end|>"].iter().chain(controls).map(|text| (text.to_string(), 3));
    let tokens: Vec<_> =
        bytes.map(|c| (c.to_string(), 1)).chain(controls).chain([("ab".into(), 1)]).collect();
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "qwen2");
    metadata.set("tokenizer.ggml.tokens", tokens.iter().map(|token| &token.0).collect::<Strings>());
    metadata
        .set("tokenizer.ggml.token_type", tokens.iter().map(|token| token.1).collect::<Vec<i32>>());
    metadata.set("tokenizer.ggml.merges", Strings::from_iter(["a b"]));
    metadata.set("tokenizer.ggml.eos_token_id", END);
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    (metadata, tokenizer)
}

fn syntax(dialect: &'static Dialect) -> Syntax {
    Syntax { dialect, suffix: ":x".into() }
}

fn start(section: Section) -> Start {
    Start { section, may_reason: false, mid_answer: false }
}

fn weather() -> Tool {
    let parameters = r##"{"type": "object", "required": ["city"], "properties": {
        "city": {"type": "string", "maxLength": 9}, "days": {"type": "integer"},
        "at": {"anyOf": [{"$ref": "#/$defs/codes"}, {"type": "null"}]}},
        "$defs": {"codes": {"type": "array", "maxItems": 2, "items": {"type": "string", "maxLength": 2}}}}"##;
    Tool {
        name: "get_weather".into(),
        description: "Tells the weather".into(),
        parameters: json::parse(parameters).unwrap(),
        ..Tool::default()
    }
}

fn asking(question: &str) -> Conversation {
    Conversation { messages: vec![Message::new(Role::User, question)], ..Conversation::default() }
}
