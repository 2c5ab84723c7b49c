//! Keeps a set's items and an object's keys from running into a repeat.
//!
//! A repeat is refused where it ends. That alone would leave dead ends, as after a comma when all
//! of an enum's values have been. So while an item or key could still become a repeat, a position
//! counts only if a search finds a way on from it that cannot.

use super::Shape;
use super::character::Character;
use super::decimal::Decimal;
use super::position::{Place, Position, Reading};
use super::step::Stepper;
use super::string::continuations;
use crate::json::Value;

/// Bytes of the way on, for one try after another.
const DEPTHS: [usize; 5] = [2, 6, 24, 128, 1024];
const MAX_POSITIONS: usize = 50_000;
/// From the closing quote on, and then the two before it.
const STRING_BYTES: [u8; 224] = {
    let (mut bytes, mut at) = ([0; 224], 0);
    while at < bytes.len() {
        bytes[at] = b' ' + ((at + 2) % bytes.len()) as u8;
        at += 1;
    }
    bytes
};

impl Stepper<'_> {
    pub fn has_a_way_on(&mut self, at: Position) -> bool {
        let mut budget = MAX_POSITIONS;
        for depth in DEPTHS {
            if let Some(verdict) = self.search(at, depth, &mut budget) {
                return verdict;
            }
        }
        false
    }

    /// None if a longer way might be found.
    fn search(&mut self, at: Position, depth: usize, budget: &mut usize) -> Option<bool> {
        if !self.may_repeat(&at) {
            return Some(true);
        }
        let depth = depth.checked_sub(1)?;
        *budget = budget.checked_sub(1)?;
        // Outside strings, other bytes would only spell the same values again.
        let is_zero = || {
            self.store.text[at.outer.map_or(0, |outer| self.store.outers[outer].start)..]
                .iter()
                .all(|byte| b"-0.".contains(byte))
        };
        let bytes: &[u8] = match at.place {
            Place::InString { .. } => &STRING_BYTES,
            Place::InWord if is_zero() => b"]},1234567890.",
            _ => b"]},:\"[{1234567890.-+etruflasn",
        };
        let mut verdict = Some(false);
        for &byte in bytes {
            let mark = self.store.mark();
            let found =
                self.step(at, byte).map_or(Some(false), |next| self.search(next, depth, budget));
            self.store.cut_back(mark);
            match found {
                Some(true) => return found,
                _ => verdict = verdict.and(found),
            }
        }
        verdict
    }

    pub fn may_repeat(&self, at: &Position) -> bool {
        let store = &*self.store;
        let has_rival = |set: &Position, text: &[u8]| {
            set.earlier.is_some()
                && self.is_in_set(set)
                && store.earlier(set).any(|earlier| could_be(&mut &text[..], &earlier.value))
        };
        let get = |index: Option<usize>| index.map(|index| &store.outers[index]);
        let mut outers = std::iter::successors(get(at.outer), |outer| get(outer.outer));
        let is_within = match at.place {
            Place::BeforeValue => has_rival(at, b""),
            Place::BeforeKey => self.key_may_repeat(at, ""),
            Place::InString { is_key: true, start, .. } => {
                self.key_may_repeat(at, &store.contents[start..])
            }
            _ => false,
        };
        is_within || outers.any(|outer| has_rival(outer, &store.text[outer.start..]))
    }

    /// A key that can always be made longer is in no danger.
    fn key_may_repeat(&self, at: &Position, start: &str) -> bool {
        let (grammar, store) = (self.grammar, &*self.store);
        let is_limited = |&shape: &usize| !matches!(&grammar.shapes[shape], Shape::String(strings) if strings.is_endless());
        let is_at_risk = |reading: &Reading| {
            let Shape::Object(objects) = &grammar.shapes[reading.shape] else { return false };
            let is_named = || {
                objects.keys.iter().any(|key| key == start)
                    || !continuations(&objects.keys, start, (0, char::MAX.into())).is_empty()
            };
            objects.others.iter().flat_map(|others| &grammar.rules[others.key]).any(is_limited)
                && (is_named() || store.earlier(at).any(|earlier| earlier.form.starts_with(start)))
        };
        store.readings[at.range()].iter().any(is_at_risk)
    }
}

/// Whether the value that starts `text`, and may be unfinished, could turn out equal to `value`.
/// If so, `text` is left at what follows.
fn could_be(text: &mut &[u8], value: &Value) -> bool {
    match (next_mark(text), value) {
        (None, _) => true,
        (Some(b'"'), Value::String(string)) => could_be_string(text, string),
        (Some(b'['), Value::Array(items)) => {
            *text = &text[1..];
            items.iter().all(|item| could_be(text, item)) && could_close(text)
        }
        (Some(b'{'), Value::Object(members)) => {
            *text = &text[1..];
            let could_be_member = |text: &mut &[u8]| {
                next_mark(text);
                members.iter().any(|(key, member)| {
                    let mut rest = *text;
                    let fits = could_be_string(&mut rest, key) && could_be(&mut rest, member);
                    *text = if fits { rest } else { text };
                    fits
                })
            };
            members.iter().all(|_| could_be_member(text)) && could_close(text)
        }
        (Some(b'"' | b'[' | b'{' | b']' | b'}'), _)
        | (_, Value::String(_) | Value::Array(_) | Value::Object(_)) => false,
        (Some(first), _) => {
            let len = text.iter().take_while(|byte| !b",]} \n".contains(byte)).count();
            let word =
                str::from_utf8(text.split_off(..len).unwrap_or_default()).unwrap_or_default();
            match Decimal::of(value) {
                Some(_) if first.is_ascii_alphabetic() => false,
                Some(number) if text.is_empty() => could_be_number(word, &number),
                Some(number) => word.parse() == Ok(number.to_f64()),
                None => value.to_string().starts_with(word),
            }
        }
    }
}

/// Skips what stands between values.
fn next_mark(text: &mut &[u8]) -> Option<u8> {
    *text = &text[text.iter().take_while(|byte| b" \t\n,:".contains(byte)).count()..];
    text.first().copied()
}

fn could_close(text: &mut &[u8]) -> bool {
    next_mark(text);
    matches!(text.split_off_first(), None | Some(b']' | b'}'))
}

fn could_be_string(text: &mut &[u8], string: &str) -> bool {
    let (mut expected, mut last) = (string.chars(), Character::Whole('"'));
    if text.split_off_first().is_some_and(|&first| first != b'"') {
        return false;
    }
    while let Some(&byte) = text.split_off_first() {
        // Only the closing quote is no part of a character.
        let Some(next) = last.next(byte) else { return expected.next().is_none() };
        if matches!(next, Character::Whole(character) if expected.next() != Some(character)) {
            return false;
        }
        last = next;
    }
    true
}

fn could_be_number(start: &str, number: &Decimal) -> bool {
    let mantissa = start.bytes().take_while(|byte| !b"eE".contains(byte));
    let digits = mantissa.filter(u8::is_ascii_digit).skip_while(|&digit| digit == b'0');
    // A float has other spellings than its shortest.
    let may_round =
        start.contains(['.', 'e', 'E']) && digits.clone().count() > f64::DIGITS as usize;
    let expected = number.digits().iter().copied().chain(std::iter::repeat(b'0'));
    may_round || digits.zip(expected).all(|(digit, expected)| digit == expected)
}
