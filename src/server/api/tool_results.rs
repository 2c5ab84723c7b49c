//! The text of a tool's result. None is refused: that would end the conversation, since the agent
//! sends the result with every later request.

use super::{Field, common};
use crate::chat::join_parts;
use crate::json::{Style, Value};
use crate::server::refusal::Outcome;

const MEDIA: [(&str, &str); 5] = [
    ("image", "A picture"),
    ("audio", "A recording"),
    ("video", "A video"),
    ("file", "A file"),
    ("document", "A document"),
];
/// The members in which a part holds its media, beside those that are named after its type.
const PAYLOADS: [&str; 5] = ["data", "source", "base64", "file_id", "file_data"];
/// Shorter base64 may be a key or a cursor, which the model must send back.
const LEAST_FILE_BYTES: usize = 2048;

pub fn text(content: &Field) -> String {
    text_by(content, |part| common::text_part(part).map(String::from))
}

/// What is neither media nor a part that `read` knows is the tool's data, and is shown as JSON.
pub fn text_by(content: &Field, mut read: impl FnMut(&Field) -> Outcome<String>) -> String {
    let mut as_part = |part: &Field| read(part).ok().or_else(|| left_out(part.value));
    let Ok(items) = content.items() else {
        // Parts come in lists, so what a lone object has beside its text is the tool's own.
        let is_data = content.value.get("text").is_some() && !common::is_only_text(content.value);
        let text = if is_data { None } else { as_part(content) };
        return text.unwrap_or_else(|| as_json(content.value));
    };
    let parts = Vec::from_iter(items.map(|item| as_part(&item).ok_or(item.value)));
    if !parts.is_empty() && parts.iter().all(Result::is_err) {
        return as_json(content.value);
    }
    join_parts(parts.into_iter().map(|part| part.unwrap_or_else(as_json)).collect())
}

pub fn as_json(data: &Value) -> String {
    Style::SPACED.format(&without_files(data))
}

/// Clients wrap files in many ways, and one alone would fill the context.
fn without_files(data: &Value) -> Value {
    match data {
        Value::String(text) if text.len() >= LEAST_FILE_BYTES && is_encoded(text) => {
            note("A file").into()
        }
        Value::Array(items) => Value::Array(items.iter().map(without_files).collect()),
        Value::Object(members) => Value::Object(
            members.iter().map(|(key, it)| (key.clone(), without_files(it))).collect(),
        ),
        other => other.clone(),
    }
}

/// Hexadecimal digits and a gene's letters lack a case or the digits.
fn is_encoded(text: &str) -> bool {
    let has = |test: fn(&u8) -> bool| text.as_bytes().iter().any(test);
    let is_base64 = !has(|byte| !byte.is_ascii_alphanumeric() && !b"+/=-_".contains(byte))
        && [u8::is_ascii_lowercase, u8::is_ascii_uppercase, u8::is_ascii_digit]
            .into_iter()
            .all(has);
    is_base64 || text.starts_with("data:") && text.contains(";base64,")
}

fn note(what: &str) -> String {
    format!("[{what} was left out here, because you cannot read that.]")
}

/// What a model is told in place of a part, if that is media. Data may have a `type` of `file` too.
pub fn left_out(part: &Value) -> Option<String> {
    let kind = part["type"].as_str()?;
    let word = kind.trim_start_matches("input_").trim_end_matches("_url");
    let (_, what) = MEDIA.into_iter().find(|(medium, _)| *medium == word)?;
    let is_payload = |key: &str| PAYLOADS.contains(&key) || key.trim_end_matches("_url") == word;
    let is_media = kind != word || part.members().iter().any(|(key, _)| is_payload(key));
    is_media.then(|| note(what))
}
