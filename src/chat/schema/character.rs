//! One character of a JSON string, byte by byte, and what it may yet turn out to be.

use super::pattern::LAST_CHAR;

#[derive(Clone, Copy, PartialEq)]
pub enum Character {
    Whole(char),
    /// The bits so far, the bytes to come, and the least code that needs this many.
    Utf8 {
        bits: u32,
        left: u32,
        least: u32,
    },
    Backslash,
    /// After `\u` and all but `left` digits. With the first of a surrogate pair, this is the second.
    Hex {
        unit: u32,
        left: u32,
        first: Option<u32>,
    },
    /// After the first of a pair, and maybe the backslash of the second.
    Surrogate {
        first: u32,
        has_backslash: bool,
    },
}

impl Character {
    /// With one more byte. After a whole character, that starts the next.
    pub fn next(self, byte: u8) -> Option<Self> {
        let utf8 = |mask: u8, left, least| Self::Utf8 { bits: (byte & mask).into(), left, least };
        Some(match (self, byte) {
            (Self::Whole(_), b'\\') => Self::Backslash,
            (Self::Whole(_), 0x20..0x80) if byte != b'"' => Self::Whole(byte.into()),
            (Self::Whole(_), 0xc0..0xe0) => utf8(0x1f, 1, 0x80),
            (Self::Whole(_), 0xe0..0xf0) => utf8(0x0f, 2, 0x800),
            (Self::Whole(_), 0xf0..0xf8) => utf8(0x07, 3, 0x10000),
            (Self::Utf8 { bits, left, least }, 0x80..0xc0) => {
                match bits << 6 | u32::from(byte & 0x3f) {
                    bits if left > 1 => Self::Utf8 { bits, left: left - 1, least },
                    code => Self::Whole(char::from_u32(code).filter(|_| code >= least)?),
                }
            }
            (Self::Backslash, b'u') => Self::Hex { unit: 0, left: 4, first: None },
            (Self::Backslash, _) => {
                let at = br#""\/bfnrt"#.iter().position(|&letter| letter == byte)?;
                Self::Whole(b"\"\\/\x08\x0c\n\r\t"[at].into())
            }
            (Self::Hex { unit, left, first }, _) => {
                match (unit << 4 | char::from(byte).to_digit(16)?, first) {
                    (unit, _) if left > 1 => Self::Hex { unit, left: left - 1, first },
                    (first @ 0xd800..0xdc00, None) => {
                        Self::Surrogate { first, has_backslash: false }
                    }
                    (unit @ 0xdc00..0xe000, Some(first)) => {
                        Self::Whole(char::from_u32(pair(first, unit))?)
                    }
                    (unit, _) => Self::Whole(char::from_u32(unit).filter(|_| first.is_none())?),
                }
            }
            (Self::Surrogate { first, has_backslash: false }, b'\\') => {
                Self::Surrogate { first, has_backslash: true }
            }
            (Self::Surrogate { first, has_backslash: true }, b'u') => {
                Self::Hex { unit: 0, left: 4, first: Some(first) }
            }
            _ => return None,
        })
    }

    /// Whether it can still be one of the characters that `takes` finds in a range. Where the
    /// choice `is_narrow`, printable ASCII has no `\u`: a model that is refused its word would
    /// otherwise wander into one.
    pub fn may_be(self, is_narrow: bool, mut takes: impl FnMut((u32, u32)) -> bool) -> bool {
        let mut within = |low: u32, high: u32, (from, to): (u32, u32)| {
            low.max(from) <= high.min(to) && takes((low.max(from), high.min(to)))
        };
        let filled = |bits: u32, count: u32| (bits << count, ((bits + 1) << count) - 1);
        let (low, high) = match self {
            Self::Whole(character) => {
                return within(character.into(), character.into(), (0, LAST_CHAR));
            }
            Self::Utf8 { bits, left, least } => {
                let (low, high) = filled(bits, 6 * left);
                return [(0, 0xd7ff), (0xe000, LAST_CHAR)]
                    .into_iter()
                    .any(|text| within(low.max(least), high, text));
            }
            Self::Backslash if br#""\/"#.iter().any(|&c| within(c.into(), c.into(), (0, 0x7f))) => {
                return true;
            }
            Self::Backslash => (0, 0xffff),
            Self::Surrogate { first, .. } => (first, first),
            Self::Hex { unit, left, first: None } => filled(unit, 4 * left),
            Self::Hex { unit, left, first: Some(first) } => {
                let (low, high) = filled(unit, 4 * left);
                let (low, high) = (low.max(0xdc00), high.min(0xdfff));
                return low <= high && within(pair(first, low), pair(first, high), (0, LAST_CHAR));
            }
        };
        let (first_low, first_high) = (low.max(0xd800), high.min(0xdbff));
        let spelt = [(0, if is_narrow { 0x1f } else { 0x7e }), (0x7f, 0xd7ff), (0xe000, 0xffff)];
        spelt.into_iter().any(|text| within(low, high, text))
            || first_low <= first_high
                && within(pair(first_low, 0xdc00), pair(first_high, 0xdfff), (0, LAST_CHAR))
    }
}

fn pair(first: u32, second: u32) -> u32 {
    0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00)
}
