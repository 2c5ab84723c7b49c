//! Reads the head of a call: all that comes before its arguments.

use super::literal::starts_object;
use super::markers::share_an_end;
use super::tagged::unescaped;
use super::{RECIPIENT, Reader};
use crate::chat::markup::{Match, after, is_word_char, span};
use crate::util::nearest;

const MAX_HEAD_BYTES: usize = 1024;
/// With more words than this that are neither markup nor a tool's name, a head is prose.
const MAX_STRANGE_WORDS: usize = 4;

pub enum Head<'a> {
    /// The name is in the object that starts here.
    Object(&'a str),
    /// The name is empty if there is only an id.
    Named { name: String, id: String, rest: &'a str },
}

impl Reader {
    /// Whether the start of a text shows it to be a call. `None` if only more can tell.
    pub fn judge(&self, text: &str, is_bare: bool) -> Option<bool> {
        let is_long = text.len() >= MAX_HEAD_BYTES;
        // The last word may not be whole yet.
        let text = text.trim_end_matches(is_word_char);
        let words = || text.split(|c| !is_word_char(c)).filter(|word| !word.is_empty());
        let names_tool = || self.names().any(|name| text.contains(name));
        if self.head(text).is_some() && (!is_bare || names_tool()) {
            return Some(true);
        }
        let is_strange =
            |word: &&str| !self.is_markup(word) && !self.names().any(|name| name.contains(word));
        let most = if text.starts_with('{') { 0 } else { MAX_STRANGE_WORDS };
        (is_long || words().filter(is_strange).count() > most).then_some(false)
    }

    pub(super) fn head<'a>(&self, text: &'a str) -> Option<Head<'a>> {
        let call = after(&self.section, text).unwrap_or(text);
        (self.addressed_head(text).or_else(|| self.exact_head(call)))
            .or_else(|| self.nameless_head(call))
            .or_else(|| self.damaged_head(text))
    }

    /// In a message's header, the recipient may stand anywhere.
    fn addressed_head<'a>(&self, text: &'a str) -> Option<Head<'a>> {
        let (header, rest) = text.split_at(self.head.contains(RECIPIENT).then(|| text.find('{'))??);
        let recipient = header.split_once(RECIPIENT)?.1;
        let recipient = recipient.strip_prefix("functions.").unwrap_or(recipient);
        let name = Match::new("{name}", recipient, &Vec::from_iter(self.names()))?.get("name")?;
        Some(Head::Named {
            name: self.resolve(name).unwrap_or(name).into(),
            id: String::new(),
            rest,
        })
    }

    /// Only in this form may a call name a tool that was not offered.
    fn exact_head<'a>(&self, text: &'a str) -> Option<Head<'a>> {
        let found = Match::new(&self.head, text, &Vec::from_iter(self.names()));
        let found = found.filter(|_| !self.is_object)?;
        let name = unescaped(found.get("name")?);
        // With the index accounted for, a number at its end belongs to the name.
        let name = self.resolve(&name).filter(|_| found.get("index").is_none()).unwrap_or(&name);
        let id = self.id(name, found.get("index"));
        self.begins_arguments(found.rest, name).then(|| Head::Named {
            name: name.into(),
            id,
            rest: found.rest,
        })
    }

    /// An offered tool's name, with nothing around it but markup, however mangled.
    fn damaged_head<'a>(&self, text: &'a str) -> Option<Head<'a>> {
        let (mut rest, mut tool, mut previous) = (text, None, ' ');
        while text.len() - rest.len() < MAX_HEAD_BYTES {
            match tool {
                _ if rest.starts_with(char::is_whitespace) => {}
                Some(name) if self.begins_arguments(rest, name) => {
                    return Some(Head::Named { name: name.into(), id: self.id(name, None), rest });
                }
                None if rest.starts_with('{') => {
                    return starts_object(rest).then_some(Head::Object(rest));
                }
                None if !self.opens_call(rest) && self.names_argument(rest) => return None,
                _ => {}
            }
            let (word, after_word) = span(rest, is_word_char);
            if word.is_empty() {
                previous = rest.chars().next()?;
                let is_markup = previous.is_whitespace() || self.punctuation.contains(previous);
                rest =
                    rest.strip_prefix("```").or(is_markup.then(|| &rest[previous.len_utf8()..]))?;
                continue;
            }
            let is_sought = tool.is_none() && !self.words.contains(word);
            // With the first key's tag missing, that key is joined to the name.
            let is_joined =
                |name: &&str| word.strip_prefix(name).is_some_and(|key| self.schema(name).has(key));
            if is_sought && let Some(name) = self.resolve(word) {
                tool = Some(name);
            } else if is_sought && let Some(name) = self.names().find(is_joined) {
                (tool, rest) = (Some(name), &rest[name.len()..]);
                continue;
            } else if !self.is_markup(word) {
                let may_be_id = tool.is_some() || self.head.contains("{id}");
                let is_tag_name = matches!(previous, '<' | '/' | '|' | '｜' | '[');
                if previous.is_whitespace() || !(may_be_id || is_tag_name) {
                    return None;
                }
            }
            rest = after_word;
        }
        None
    }

    fn names_argument(&self, text: &str) -> bool {
        !self.tags.names.is_empty()
            && !text.starts_with(char::is_whitespace)
            && self.exact_opening(text).is_some()
    }

    /// Kimi K2, whose ids should hold the name, copies those of other models from its history.
    fn nameless_head<'a>(&self, text: &'a str) -> Option<Head<'a>> {
        let pattern =
            self.names_by_id.then(|| self.head.replace("functions.{name}:{index}", "{id}"))?;
        let found = Match::new(&pattern, text, &[])?;
        let id = found.get("id")?;
        let is_id = ["call_", "toolu_", "chatcmpl-"].iter().any(|start| id.starts_with(start));
        (is_id || id.parse::<u64>().is_ok()).then(|| Head::Named {
            name: String::new(),
            id: String::new(),
            rest: found.rest,
        })
    }

    pub(super) fn id(&self, name: &str, index: Option<&str>) -> String {
        match self.names_by_id {
            true => format!("functions.{name}:{}", index.unwrap_or("0")),
            false => String::new(),
        }
    }

    fn begins_arguments(&self, text: &str, name: &str) -> bool {
        text.trim_start().starts_with(['{', '('])
            || self.opening(text, &self.schema(name)).is_some()
            || self.closes_call(text)
    }

    fn is_markup(&self, word: &str) -> bool {
        let words = || self.words.iter().map(String::as_str);
        word.bytes().all(|byte| byte.is_ascii_digit())
            || self.words.contains(word)
            || nearest(word, words().filter(|known| known.len() > 3 && share_an_end(known, word)))
                .is_some()
    }

    /// The offered tool that a word names, perhaps in another case or within an id.
    pub(super) fn resolve(&self, word: &str) -> Option<&str> {
        let spaces = ["functions", "function"].iter();
        let inner = spaces
            .filter_map(|space| word.strip_prefix(space)?.strip_prefix(['.', '_', ':']))
            .next();
        let numbered = inner.unwrap_or(word).rsplit_once(['_', ':', '.', '-']);
        let unnumbered =
            numbered.filter(|(_, number)| self.names_by_id && number.parse::<u64>().is_ok());
        let spellings = [Some(word), inner, unnumbered.map(|(name, _)| name)].into_iter().flatten();
        spellings.into_iter().find_map(|word| {
            let mut alike = self.names().filter(|name| name.eq_ignore_ascii_case(word));
            self.names()
                .find(|name| *name == word)
                .or(alike.next().filter(|_| alike.next().is_none()))
        })
    }
}
