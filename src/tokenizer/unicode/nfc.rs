//! Normalization form C (Unicode Standard Annex 15).

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::LazyLock;

use super::tables::{COMBINING, COMPOSED, NEVER_COMPOSED};

// Hangul syllables compose by arithmetic: a leading consonant, a vowel, an optional tail.
const SYLLABLE: u32 = 0xAC00;
const LEAD: u32 = 0x1100;
const VOWEL: u32 = 0x1161;
const NO_TAIL: u32 = 0x11A7;
const VOWELS: u32 = 21;
const TAILS: u32 = 28;

pub fn nfc(text: &str) -> Cow<'_, str> {
    if text.chars().all(|c| c < '\u{300}') {
        return text.into();
    }
    let mut parts = Vec::with_capacity(text.len());
    text.chars().for_each(|c| decompose(c.into(), &mut parts));
    for marks in parts.split_mut(|&code| combining_class(code) == 0) {
        marks.sort_by_key(|&code| combining_class(code));
    }

    let mut joined: Vec<u32> = Vec::with_capacity(parts.len());
    let mut starter = None;
    let mut last_class = 0;
    for code in parts {
        let class = combining_class(code);
        if let Some(at) = starter
            && (at + 1 == joined.len() || last_class < class)
            && let Some(composite) = compose(joined[at], code)
        {
            joined[at] = composite;
            continue;
        }
        if class == 0 {
            starter = Some(joined.len());
        }
        last_class = class;
        joined.push(code);
    }
    joined.into_iter().filter_map(char::from_u32).collect()
}

fn combining_class(code: u32) -> u8 {
    COMBINING[COMBINING.partition_point(|run| run >> 8 <= code) - 1] as u8
}

fn unpack(entry: u64) -> [u32; 3] {
    [40, 20, 0].map(|shift| (entry >> shift) as u32 & 0xF_FFFF)
}

/// Leaves Hangul syllables whole, since they would only be put together again.
fn decompose(code: u32, parts: &mut Vec<u32>) {
    let find = |table: &[u64]| {
        let at = table.binary_search_by_key(&code, |&entry| unpack(entry)[0]).ok()?;
        Some(unpack(table[at]))
    };
    match find(&COMPOSED).or_else(|| find(&NEVER_COMPOSED)) {
        Some([_, first, second]) => {
            decompose(first, parts);
            parts.extend((second != 0).then_some(second));
        }
        None => parts.push(code),
    }
}

fn compose(first: u32, second: u32) -> Option<u32> {
    static PAIRS: LazyLock<HashMap<(u32, u32), u32>> = LazyLock::new(|| {
        COMPOSED.iter().map(|&entry| unpack(entry)).map(|[c, a, b]| ((a, b), c)).collect()
    });
    match (first, second) {
        (LEAD..=0x1112, VOWEL..=0x1175) => {
            Some(SYLLABLE + ((first - LEAD) * VOWELS + second - VOWEL) * TAILS)
        }
        (SYLLABLE..=0xD7A3, 0x11A8..=0x11C2) if (first - SYLLABLE).is_multiple_of(TAILS) => {
            Some(first + second - NO_TAIL)
        }
        _ => PAIRS.get(&(first, second)).copied(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_annex_normalize() {
        for (text, want) in [
            ("\u{212b}", "\u{c5}"),
            ("\u{1e0b}\u{323}", "\u{1e0d}\u{307}"),
            ("q\u{307}\u{323}", "q\u{323}\u{307}"),
            ("s\u{323}\u{307}", "\u{1e69}"),
            ("a\u{305}\u{301}", "a\u{305}\u{301}"),
            ("\u{958}", "\u{915}\u{93c}"),
            ("\u{1112}\u{1161}\u{11ab}", "한"),
        ] {
            assert_eq!(nfc(text), want);
        }
    }
}
