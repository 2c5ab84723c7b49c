//! Strings, byte by byte: valid UTF-8 and escapes, counted in characters, along a pattern.

use super::pattern::Pattern;

const ESCAPES: [(u8, u8); 8] = [
    (b'"', b'"'),
    (b'\\', b'\\'),
    (b'/', b'/'),
    (b'b', 8),
    (b'f', 12),
    (b'n', b'\n'),
    (b'r', b'\r'),
    (b't', b'\t'),
];

pub struct Strings {
    pub pattern: Option<Pattern>,
    pub min: usize,
    pub max: usize,
}

pub static ANY_STRING: Strings = Strings { pattern: None, min: 0, max: usize::MAX };

#[derive(Clone, Copy, PartialEq)]
pub struct Progress {
    chars: usize,
    /// The pattern's state.
    state: usize,
    partial: Partial,
}

/// How far into a character the bytes have come.
#[derive(Clone, Copy, PartialEq)]
enum Partial {
    None,
    /// The bits so far, the bytes to come, and the least code that needs this many.
    Utf8 {
        bits: u32,
        left: u32,
        least: u32,
    },
    Escape,
    /// How many bytes have followed `\u`, and whether the last digit or pair began a surrogate.
    Hex {
        count: u8,
        surrogate: bool,
    },
}

impl Strings {
    pub fn is_possible(&self) -> bool {
        let mut possible = false;
        self.start(&mut |_| possible = true);
        possible
    }

    /// Reports each way to stand just after the opening quote.
    pub fn start(&self, report: &mut dyn FnMut(Progress)) {
        self.enter(self.pattern.as_ref().map_or(0, |pattern| pattern.start), 0, report);
    }

    fn enter(&self, state: usize, chars: usize, report: &mut dyn FnMut(Progress)) {
        let mut try_state = |state, shortest: usize, longest: usize| {
            if self.min.max(chars + shortest) <= self.max.min(chars.saturating_add(longest)) {
                report(Progress { chars, state, partial: Partial::None });
            }
        };
        match &self.pattern {
            Some(pattern) => pattern.for_each_reachable(state, &mut try_state),
            None => try_state(0, 0, usize::MAX),
        }
    }

    /// Whether `byte` is the closing quote, in a place where the string may end.
    pub fn closes(&self, at: Progress, byte: u8) -> bool {
        let matched = self.pattern.is_none() || at.state == Pattern::END;
        byte == b'"' && at.partial == Partial::None && at.chars >= self.min && matched
    }

    /// Reports each way to go on with `byte`, within the string.
    pub fn next(&self, at: Progress, byte: u8, report: &mut dyn FnMut(Progress)) {
        let wants = |low: u32, high: u32| {
            let is_text = low <= high && !(low >= 0xd800 && high <= 0xdfff);
            is_text
                && at.chars < self.max
                && self.pattern.as_ref().is_none_or(|p| p.takes(at.state, low, high))
        };
        let one = |code: u8| wants(code.into(), code.into()).then_some(Partial::None);
        let utf8 = |bits: u32, left: u32, least: u32| {
            let (low, high) = (bits << (6 * left), ((bits + 1) << (6 * left)) - 1);
            let partial =
                if left == 0 { Partial::None } else { Partial::Utf8 { bits, left, least } };
            wants(low.max(least), high.min(char::MAX.into())).then_some(partial)
        };
        let partial = match (at.partial, byte) {
            (Partial::None, b'\\') => {
                ESCAPES.iter().find_map(|(_, code)| one(*code)).map(|_| Partial::Escape)
            }
            (Partial::None, b'"') => None,
            (Partial::None, 0x20..0x80) => one(byte),
            (Partial::None, 0xc0..0xe0) => utf8((byte & 0x1f).into(), 1, 0x80),
            (Partial::None, 0xe0..0xf0) => utf8((byte & 0x0f).into(), 2, 0x800),
            (Partial::None, 0xf0..0xf8) => utf8((byte & 0x07).into(), 3, 0x10000),
            (Partial::Utf8 { bits, left, least }, 0x80..0xc0) => {
                utf8(bits << 6 | u32::from(byte & 0x3f), left - 1, least)
            }
            (Partial::Escape, b'u') if self.pattern.is_none() => {
                Some(Partial::Hex { count: 0, surrogate: false })
            }
            (Partial::Escape, _) => {
                ESCAPES.iter().find(|(letter, _)| *letter == byte).and_then(|(_, code)| one(*code))
            }
            (Partial::Hex { count, surrogate }, _) => hex(count, surrogate, byte),
            _ => None,
        };
        match partial {
            Some(Partial::None) => {
                let state = self.pattern.as_ref().map_or(0, |pattern| pattern.after(at.state));
                self.enter(state, at.chars + 1, report);
            }
            Some(partial) => report(Progress { partial, ..at }),
            None => {}
        }
    }
}

/// One more byte of `\uXXXX`, or of a surrogate pair `\ud8XX\udcXX`.
fn hex(count: u8, surrogate: bool, byte: u8) -> Option<Partial> {
    let digit = char::from(byte).to_digit(16);
    let surrogate = match (count, digit) {
        (0, Some(digit)) => digit == 0xd,
        (1, Some(0xc..)) if surrogate => return None,
        (1, Some(digit)) => surrogate && digit >= 8,
        (3, Some(_)) if !surrogate => return Some(Partial::None),
        (4, _) if byte == b'\\' => true,
        (5, _) if byte == b'u' => true,
        (2 | 3 | 8, Some(_)) | (6, Some(0xd)) | (7, Some(0xc..)) => surrogate,
        (9, Some(_)) => return Some(Partial::None),
        _ => return None,
    };
    Some(Partial::Hex { count: count + 1, surrogate })
}
