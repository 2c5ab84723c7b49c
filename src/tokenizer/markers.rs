//! Tells the markers of a conversation from ordinary tokens, whatever type a converter gave them.

use std::collections::HashSet;

use super::family::END_TEXTS;
use super::vocabulary::Kind;
use crate::gguf::{Metadata, Strings};

/// The longest marker that is looked for in a template.
const MAX_TAG_BYTES: usize = 64;

/// Control tokens in any vocabulary, besides those that end a reply.
const INFILL_TEXTS: &[&str] = &[
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<fim_prefix>",
    "<fim_suffix>",
    "<fim_middle>",
    "<fim_pad>",
    "<reponame>",
    "<｜fim▁begin｜>",
    "<｜fim▁hole｜>",
    "<｜fim▁end｜>",
    "<|code_prefix|>",
    "<|code_suffix|>",
    "<|code_middle|>",
];

/// Markers in any vocabulary.
const TURN_TEXTS: &[&str] =
    &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<start_of_turn>"];

/// How the tags of reasoning and tools begin, which a template from elsewhere may write.
const TAG_STARTS: &[&str] = &["think", "tool_", "arg_"];

/// Corrects `kinds`. A message can then neither pose as the template around it, nor find the
/// template's markers in pieces.
pub fn retype(metadata: &Metadata, tokens: &Strings, kinds: &mut [Kind]) {
    let templates = metadata.iter().filter(|(key, _)| key.starts_with("tokenizer.chat_template"));
    let templates = templates.filter_map(|(key, _)| metadata.get::<&str>(key).ok().flatten());
    let written: HashSet<&str> = templates.flat_map(tags).collect();
    let typed = tokens.iter().zip(&*kinds).filter(|(_, kind)| kind.is_special());
    let typed: HashSet<&[u8]> = typed.map(|(text, _)| text).collect();

    for (text, kind) in tokens.iter().zip(kinds) {
        let Some(text) = str::from_utf8(text).ok().filter(|text| text.starts_with(OPENERS)) else {
            continue;
        };
        let is_marker = match *kind {
            Kind::UserDefined => written.contains(text) || has_bar(text) || is_known_tag(text),
            Kind::Normal if typed.contains(text.as_bytes()) => continue,
            Kind::Normal => written.contains(text) && (has_bar(text) || is_known_tag(text)),
            _ => continue,
        };
        if END_TEXTS.contains(&text) || INFILL_TEXTS.contains(&text) {
            *kind = Kind::Control;
        } else if is_marker || TURN_TEXTS.contains(&text) {
            *kind = Kind::Marker;
        }
    }
}

const OPENERS: [char; 3] = ['<', '[', '〈'];
const CLOSERS: [char; 3] = ['>', ']', '〉'];

/// Each stretch from an opening bracket to the next closing one.
fn tags(template: &str) -> impl Iterator<Item = &str> {
    template.match_indices(OPENERS).filter_map(|(start, _)| {
        let mut near = template[start..].char_indices().take_while(|(at, _)| *at < MAX_TAG_BYTES);
        let (at, closer) = near.find(|(_, c)| CLOSERS.contains(c))?;
        Some(&template[start..start + at + closer.len_utf8()])
    })
}

/// As `<|user|>`, `<｜User｜>` and `<turn|>` have, around a word.
fn has_bar(text: &str) -> bool {
    let inside = text.strip_prefix(OPENERS).and_then(|rest| rest.strip_suffix(CLOSERS));
    inside.is_some_and(|inside| {
        inside.trim_matches(['|', '｜']).len() < inside.len()
            && inside.contains(char::is_alphabetic)
    })
}

fn is_known_tag(text: &str) -> bool {
    let name = text.trim_start_matches(['<', '/']);
    text.ends_with('>') && TAG_STARTS.iter().any(|start| name.starts_with(start))
}
