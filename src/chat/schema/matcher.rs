//! Follows a grammar through a document, token by token.

use std::sync::Arc;

use super::character::Character;
use super::position::{Place, Position, Store};
use super::step::Stepper;
use super::{Grammar, Shape};

pub struct Matcher {
    grammar: Arc<Grammar>,
    store: Store,
    at: Position,
    may_end: bool,
    /// Whether the item or key at hand could still become a repeat.
    may_repeat: bool,
    /// Which bytes may come next, where that is known. It spares most of a vocabulary a trial.
    first_bytes: [Option<bool>; 256],
}

impl Matcher {
    pub fn new(grammar: Arc<Grammar>) -> Self {
        let mut store = Store::default();
        let at = store.start(&grammar);
        Self { grammar, store, at, may_end: false, may_repeat: false, first_bytes: [None; 256] }
    }

    /// One that has read `start`, unless no document starts so. White space around one is skipped.
    pub fn after(grammar: Arc<Grammar>, start: &str) -> Option<Self> {
        let mut matcher = Self::new(grammar);
        for byte in start.trim_ascii_start().bytes() {
            if matcher.allows(&[byte]) {
                matcher.accept(&[byte]);
            } else if matcher.may_end && byte.is_ascii_whitespace() {
                matcher.at.place = Place::Done;
            } else {
                return None;
            }
            if matcher.is_finished() {
                matcher.first_bytes = [Some(false); 256];
            }
        }
        Some(matcher)
    }

    /// Whether the document can go on with these bytes.
    pub fn allows(&mut self, bytes: &[u8]) -> bool {
        let Some(&first) = bytes.first() else { return false };
        let has_a_way_on = |stepper: &mut Stepper, at| stepper.has_a_way_on(at);
        let known = self.first_bytes[usize::from(first)];
        let may_start = known.unwrap_or_else(|| self.tries(&[first], has_a_way_on));
        self.first_bytes[usize::from(first)] = Some(may_start);
        may_start
            && (bytes.len() == 1
                || self.allows_letters(bytes).unwrap_or_else(|| self.tries(bytes, has_a_way_on)))
    }

    /// The short way, for most of a vocabulary: plain ASCII within a string of one shape.
    fn allows_letters(&self, bytes: &[u8]) -> Option<bool> {
        let (
            Place::InString { is_key: false, chars, last: Character::Whole(_), .. },
            [reading],
            false,
        ) = (self.at.place, &self.store.readings[self.at.range()], self.may_repeat)
        else {
            return None;
        };
        let Shape::String(strings) = &self.grammar.shapes[reading.shape] else { return None };
        let state = bytes.iter().try_fold(reading.state, |state, &byte| {
            let is_plain = matches!(byte, 0x20..0x80) && byte != b'"' && byte != b'\\';
            is_plain.then(|| strings.next(state, byte.into()))
        })?;
        Some(strings.is_alive(state, chars + bytes.len()))
    }

    /// Goes on with bytes that are allowed.
    pub fn accept(&mut self, bytes: &[u8]) {
        let (mark, mut stepper) =
            (self.store.mark(), Stepper { grammar: &self.grammar, store: &mut self.store });
        let Some(at) = bytes.iter().try_fold(self.at, |at, &byte| stepper.step(at, byte)) else {
            return self.store.cut_back(mark);
        };
        (self.at, self.may_repeat, self.first_bytes) = (at, stepper.may_repeat(&at), [None; 256]);
        self.store.compact(&mut self.at);

        // A number or word that is the whole document has no mark to end it.
        let is_bare = at.place == Place::InWord && self.store.outers.len() == 1;
        self.may_end = at.place == Place::Done
            || is_bare && self.tries(b"", |stepper, at| stepper.end_word(at).is_some());
        if is_bare && self.may_end && !(b'+'..=b'z').any(|byte| self.allows(&[byte])) {
            self.at.place = Place::Done;
        }
    }

    pub fn may_end(&self) -> bool {
        self.may_end
    }

    /// Whether nothing more can follow.
    pub fn is_finished(&self) -> bool {
        self.at.place == Place::Done
    }

    /// How many of these bytes would finish a document that is an object, if some would.
    pub fn object_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut ends = (1..=bytes.len()).filter(|&end| bytes[end - 1] == b'}');
        ends.find(|&end| {
            self.allows(&bytes[..end]) && self.tries(&bytes[..end], |_, at| at.place == Place::Done)
        })
    }

    fn tries(&mut self, bytes: &[u8], judge: fn(&mut Stepper, Position) -> bool) -> bool {
        let (mark, mut stepper) =
            (self.store.mark(), Stepper { grammar: &self.grammar, store: &mut self.store });
        let end = bytes.iter().try_fold(self.at, |at, &byte| stepper.step(at, byte));
        let verdict = end.is_some_and(|at| judge(&mut stepper, at));
        self.store.cut_back(mark);
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json;

    #[test]
    fn alternatives_that_overlap_do_not_multiply() {
        let schema = r##"{"anyOf": [{"type": "integer"}, {"type": "number"},
            {"items": {"$ref": "#"}}, {"items": {"$ref": "#"}, "minItems": 1}]}"##;
        let mut matcher = Matcher::new(Grammar::strict(&json::parse(schema).unwrap()).unwrap());
        for token in ["["; 20].into_iter().chain(["1", ", "].repeat(1000)) {
            assert!(matcher.allows(token.as_bytes()));
            matcher.accept(token.as_bytes());
            assert!(matcher.store.readings.len() <= 4 * 22 && matcher.store.outers.len() <= 21);
        }
    }
}
