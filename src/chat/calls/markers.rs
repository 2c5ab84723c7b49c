//! Recognises the tags that open and close a call, however they are spelt.

use super::Reader;
use crate::chat::markup::Tag;
use crate::util::nearest;

/// So many closing tags in a row are more than a slip.
const MAX_CLOSERS: usize = 16;

impl Reader {
    pub(super) fn opens_call(&self, text: &str) -> bool {
        let text = text.trim_start();
        self.openers.iter().chain(&self.bare_openers).any(|opener| text.starts_with(opener))
    }

    /// The family's tag that this one is, or is a misspelling of.
    pub(super) fn meant_tag(&self, tag: &Tag) -> Option<&str> {
        let names = || self.tag_names.iter().map(String::as_str);
        names()
            .find(|name| *name == tag.name)
            .or_else(|| nearest(tag.name, names().filter(|name| share_an_end(name, tag.name))))
    }

    /// What follows a tag that closes a call, if `text` starts with one.
    fn past_closer<'a>(&self, text: &'a str) -> Option<&'a str> {
        let text = text.trim_start();
        let exact = self.closers.iter().find_map(|closer| text.strip_prefix(closer));
        exact.or_else(|| {
            let tag =
                Tag::at(text).filter(|tag| tag.attributes.is_empty() && !self.opens_call(text))?;
            let meant = self.meant_tag(&tag)?;
            let is_meant =
                |closer: &String| Tag::at(closer).is_some_and(|closer| closer.name == meant);
            self.closers.iter().any(is_meant).then_some(tag.rest)
        })
    }

    pub(super) fn closes_call(&self, text: &str) -> bool {
        self.past_closer(text.trim_start().trim_start_matches("```"))
            .or(self.past_closer(text))
            .is_some()
    }

    /// What follows the closing tags that `text` starts with, and whether one closes a call.
    pub fn past_closers<'a>(&self, mut text: &'a str) -> (&'a str, bool) {
        let mut is_closed = false;
        for _ in 0..MAX_CLOSERS {
            let next = text.trim_start();
            let closed =
                self.past_closer(next).or_else(|| self.past_closer(next.strip_prefix("```")?));
            let stray = || Tag::at(next).filter(|tag| tag.closes && tag.attributes.is_empty());
            let Some(rest) = closed.or_else(|| Some(stray()?.rest)) else { break };
            (text, is_closed) = (rest, is_closed || closed.is_some());
        }
        (text, is_closed)
    }
}

/// A quick test of whether one word may be a misspelling of another.
pub fn share_an_end(a: &str, b: &str) -> bool {
    let ends = |word: &str| {
        [word.bytes().next(), word.bytes().last()]
            .map(|end| end.map(|end| end.to_ascii_lowercase()))
    };
    ends(a).into_iter().zip(ends(b)).any(|(a, b)| a == b)
}
