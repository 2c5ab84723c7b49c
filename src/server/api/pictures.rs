//! Takes the pictures out of a request's messages, in any API's spelling, and leaves text parts with
//! their tags. A picture must be in the request itself.

use std::sync::Arc;

use super::{Field, tool_results};
use crate::chat::picture_tag;
use crate::engine::{MAX_PICTURES, Model, Picture, Sight};
use crate::error::{Error, Result};
use crate::image;
use crate::json::{Value, object};
use crate::server::refusal::{Outcome, Refusal};
use crate::util::Size;

/// The members that hold a request's messages, and those that hold their parts. A call's arguments
/// may look like anything, and are in none of them.
const TO_MESSAGES: &[&str] = &["messages", "input", "system"];
const TO_PARTS: &[&str] = &["content", "output", "source"];
const RESULT_TYPES: [&str; 3] = ["tool_result", "function_call_output", "custom_tool_call_output"];
/// Bounds the time that one request takes to decode.
const MAX_PIXELS: usize = 2_000_000_000;

/// Of all else in a request, which later stages copy several times.
const MAX_TEXT_BYTES: usize = 96 << 20;

/// A request's JSON, with tags in the place of its pictures.
pub struct Tagged {
    json: Value,
    pub pictures: Vec<Arc<Picture>>,
}

/// Reads the pictures of requests.
pub struct Pictures<'a> {
    pub model: &'a Model,
    pub sight: Sight,
    /// The context that they must fit. `None` if they are only counted or shown.
    pub context_tokens: Option<usize>,
}

/// A part that is a picture.
struct Found<'a> {
    part: Field<'a>,
    /// Whether a tool made it.
    in_result: bool,
}

fn is_picture(part: &Value) -> bool {
    matches!(part["type"].as_str(), Some("image" | "image_url" | "input_image"))
}

pub fn has_pictures(request: &Value) -> bool {
    fn within(value: &Value, ways: &[&str]) -> bool {
        let mut inner = value.items().iter().chain(ways.iter().filter_map(|key| value.get(key)));
        inner.any(|inner| is_picture(inner) || within(inner, TO_PARTS))
    }
    within(request, TO_MESSAGES)
}

fn text_bytes(value: &Value) -> usize {
    let members = value.members().iter().map(|(key, value)| key.len() + text_bytes(value));
    let inner = members.chain(value.items().iter().map(text_bytes));
    value.as_str().map_or(0, str::len) + inner.sum::<usize>()
}

/// Lists the pictures in the order in which [`replace`] meets them.
fn find<'a>(
    field: &Field<'a>,
    ways: &[&str],
    in_result: bool,
    found: &mut Vec<Found<'a>>,
) -> Outcome<()> {
    let in_result = in_result
        || matches!(field.value["role"].as_str(), Some("tool" | "function"))
        || field.value["type"].as_str().is_some_and(|kind| RESULT_TYPES.contains(&kind));
    let members = field.value.members().iter().filter(|(key, _)| ways.contains(&key.as_str()));
    let items = field.items().into_iter().flatten();
    for part in members.map(|(key, value)| field.holding(key, value)).chain(items) {
        if !is_picture(part.value) {
            find(&part, TO_PARTS, in_result, found)?;
        } else if found.len() == MAX_PICTURES {
            return Err(part.invalid(format!("is past the limit of {MAX_PICTURES} pictures")));
        } else {
            found.push(Found { part, in_result });
        }
    }
    Ok(())
}

fn replace(value: &mut Value, ways: &[&str], texts: &mut impl Iterator<Item = String>) {
    let mut visit = |part: &mut Value| match is_picture(part) {
        true => *part = object! {"type": "text", "text": texts.next()},
        false => replace(part, TO_PARTS, texts),
    };
    match value {
        Value::Array(items) => items.iter_mut().for_each(visit),
        Value::Object(members) => {
            let members = members.iter_mut().filter(|(key, _)| ways.contains(&key.as_str()));
            members.for_each(|(_, part)| visit(part));
        }
        _ => {}
    }
}

impl Tagged {
    pub fn root(&self) -> Field<'_> {
        Field::root(&self.json)
    }
}

impl Pictures<'_> {
    /// Every limit but the context is checked before any picture is decoded.
    pub fn take(&self, mut json: Value) -> Outcome<Tagged> {
        let (mut found, mut pictures) = (Vec::new(), Vec::new());
        if has_pictures(&json) {
            find(&Field::root(&json), TO_MESSAGES, false, &mut found)?;
        }
        let picture_bytes: usize = found.iter().map(|it| text_bytes(it.part.value)).sum();
        if text_bytes(&json) - picture_bytes > MAX_TEXT_BYTES {
            let limit = Size::from(MAX_TEXT_BYTES);
            return Err(Refusal::new(
                413,
                format!("beside its pictures, the body is over {limit}"),
            ));
        }
        let files = self.files(&found)?.into_iter().zip(&found);
        let texts = files.map(|(file, found)| self.add(found, file, &mut pictures));
        let texts: Vec<String> = texts.collect::<Outcome<_>>()?;
        replace(&mut json, TO_MESSAGES, &mut texts.into_iter());
        Ok(Tagged { json, pictures })
    }

    /// Each picture's file, or why it has none that its header lets us read.
    fn files(&self, found: &[Found]) -> Outcome<Vec<Result<Vec<u8>>>> {
        let mut pixels = 0;
        let read = |Found { part, .. }: &Found| {
            let file = self.model.projector().and_then(|_| file_in(part.value));
            let file = file.and_then(|file| {
                pixels += image::pixel_count(&file)?;
                Ok(file)
            });
            if pixels > MAX_PIXELS {
                let limit = MAX_PIXELS / 1_000_000;
                let problem = format!("takes the request past {limit} megapixels; scale them down");
                return Err(part.invalid(problem));
            }
            Ok(file)
        };
        found.iter().map(read).collect()
    }

    /// Returns the text that takes the part's place.
    fn add(
        &self,
        &Found { ref part, in_result }: &Found,
        file: Result<Vec<u8>>,
        pictures: &mut Vec<Arc<Picture>>,
    ) -> Outcome<String> {
        let picture = file.and_then(|file| self.model.projector()?.prepare(&file));
        let cause = |error: Error| error.to_string().replace("\n  ", "; ");
        match picture.and_then(|it| self.sight.admit(it)) {
            Ok(picture) if self.context_tokens.is_some() => pictures.push(picture),
            Ok(picture) => pictures.push(picture.without_tiles().into()),
            // A refusal would end the conversation, since the agent sends this with every request.
            Err(error) if in_result => {
                return Ok(match tool_results::left_out(part.value) {
                    None => tool_results::as_json(part.value),
                    Some(note) if !self.sight.is_on() => note,
                    Some(_) => format!("[A picture was left out here: {}.]", cause(error)),
                });
            }
            Err(error) => {
                let kind = part.value["type"].as_str().unwrap_or_default();
                return Err(part.unsupported(format!("its type is {kind}, and {}", cause(error))));
            }
        }
        match (pictures.iter().map(|it| it.token_count()).sum(), self.context_tokens) {
            (tokens, Some(context)) if tokens >= context => Err(Refusal::too_long(tokens, context)),
            _ => Ok(picture_tag(pictures.len() - 1)),
        }
    }
}

fn file_in(part: &Value) -> Result<Vec<u8>> {
    let (image, source) = (&part["image_url"], &part["source"]);
    let data = match [&image["url"], image, &source["url"]].into_iter().find_map(Value::as_str) {
        // llama.cpp takes bare base64, of which these are a PNG's start and a JPEG's.
        Some(data) if data.starts_with("iVBORw0KGgo") || data.starts_with("/9j/") => Some(data),
        Some(url) => in_data_url(url),
        // MCP's tools give the data beside the type, and some clients leave a URL's start on it.
        None => (source["data"].as_str().or(part["data"].as_str()))
            .map(|data| in_data_url(data).unwrap_or(data)),
    };
    let data = data.ok_or_else(|| {
        Error::new("this server fetches no URL, and opens no path or file id")
            .cure("send the picture itself, as data:image/png;base64,... or as a base64 source")
    })?;
    from_base64(data).ok_or_else(|| Error::new("its data is not base64"))
}

fn in_data_url(url: &str) -> Option<&str> {
    let (kind, data) = url.split_once(',')?;
    let (scheme, _) = kind.trim_start().split_once(':')?;
    let (_, coding) = kind.rsplit_once(';')?;
    let is_base64 = coding.trim().eq_ignore_ascii_case("base64");
    (scheme.eq_ignore_ascii_case("data") && is_base64).then_some(data)
}

/// Either alphabet will do, with or without padding and line breaks.
fn from_base64(text: &str) -> Option<Vec<u8>> {
    // A table, since branches on random letters are mispredicted.
    let digits: [_; 256] = std::array::from_fn(|letter| match letter as u8 {
        letter @ b'A'..=b'Z' => Some(letter - b'A'),
        letter @ b'a'..=b'z' => Some(letter - b'a' + 26),
        letter @ b'0'..=b'9' => Some(letter - b'0' + 52),
        b'+' | b'-' => Some(62),
        b'/' | b'_' => Some(63),
        _ => None,
    });
    let (mut bytes, mut word, mut bits) = (Vec::with_capacity(text.len() / 4 * 3), 0u32, 0);
    for letter in text.trim_end_matches(['=', '\r', '\n', '\t', ' ']).bytes() {
        let digit = match digits[usize::from(letter)] {
            Some(digit) => digit,
            _ if letter.is_ascii_whitespace() => continue,
            _ => return None,
        };
        (word, bits) = (word << 6 | u32::from(digit), bits + 6);
        if bits >= 8 {
            bits -= 8;
            bytes.push((word >> bits) as u8);
        }
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::fuzz_text;

    #[test]
    fn base64_is_read_however_it_is_wrapped() {
        for text in ["aGk+Pz8/eA==", "aGk-Pz8_eA", "aGk+\r\nPz8/\neA==\n"] {
            assert_eq!(from_base64(text).unwrap(), b"hi>???x");
        }
        assert_eq!(from_base64("aGk=aGk="), None);
    }

    #[test]
    fn a_fuzzed_url_gives_no_more_than_it_holds() {
        fuzz_text("server/api", 500, ["data:image/png;base64,aGk+Pz8/eA=="], |url| {
            let file = file_in(&object! {"image_url": url});
            file.is_ok_and(|file| {
                assert!(file.len() <= url.len() * 3 / 4);
                true
            })
        });
    }
}
