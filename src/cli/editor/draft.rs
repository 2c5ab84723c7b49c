//! The message being written, and the cursor in it.

use std::ops::Range;

use super::keys::Motion;
use crate::sys::terminal::cells;

const ZERO_WIDTH_JOINER: char = '\u{200d}';

#[derive(Default)]
pub struct Draft {
    pub text: String,
    /// A byte offset.
    pub cursor: usize,
}

impl Draft {
    pub fn new(text: String) -> Self {
        Self { cursor: text.len(), text }
    }

    pub fn insert(&mut self, text: &str) {
        self.text.insert_str(self.cursor, text);
        self.cursor += text.len();
    }

    /// Removes and returns what lies between the cursor and `place`.
    pub fn cut(&mut self, place: usize) -> String {
        let range = self.cursor.min(place)..self.cursor.max(place);
        self.cursor = range.start;
        self.text.drain(range).collect()
    }

    /// Swaps the characters around the cursor, or at a line's end the last two.
    pub fn transpose(&mut self) {
        let at_end = self.cursor == self.line().end;
        let middle = if at_end { self.find(Motion::Left) } else { self.cursor };
        if middle > self.line().start {
            self.cursor = middle;
            let first = self.cut(self.find(Motion::Left));
            self.cursor = self.find(Motion::Right);
            self.insert(&first);
        }
    }

    /// The line that holds the cursor, without its end.
    pub fn line(&self) -> Range<usize> {
        let (before, after) = self.text.split_at(self.cursor);
        let start = before.rfind('\n').map_or(0, |at| at + 1);
        start..self.cursor + after.find('\n').unwrap_or(after.len())
    }

    pub fn find(&self, motion: Motion) -> usize {
        let (text, (before, after)) = (&self.text, self.text.split_at(self.cursor));
        let in_word = |c: char| c.is_alphanumeric() || c == '_' || cells(c) == 0;
        let is_edge = |at: &usize| is_boundary(text, *at);
        match motion {
            Motion::Left => (0..self.cursor).rfind(is_edge).unwrap_or(0),
            Motion::Right => (self.cursor + 1..text.len()).find(is_edge).unwrap_or(text.len()),
            Motion::WordLeft => {
                before.trim_end_matches(|c| !in_word(c)).trim_end_matches(in_word).len()
            }
            Motion::WordRight => {
                let rest = after.trim_start_matches(|c| !in_word(c)).trim_start_matches(in_word);
                text.len() - rest.len()
            }
            Motion::FieldLeft => {
                before.trim_end().trim_end_matches(|c: char| !c.is_whitespace()).len()
            }
            Motion::Home => self.line().start,
            Motion::End => self.line().end,
        }
    }
}

/// Whether the cursor may stand here: not within a letter and its marks, a joined emoji or a flag.
pub fn is_boundary(text: &str, at: usize) -> bool {
    let Some((before, after)) = text.split_at_checked(at) else { return false };
    let (Some(last), Some(next)) = (before.chars().next_back(), after.chars().next()) else {
        return true;
    };
    let is_flag_half = |c: &char| ('\u{1f1e6}'..='\u{1f1ff}').contains(c);
    let is_skin_tone = ('\u{1f3fb}'..='\u{1f3ff}').contains(&next);
    let ends_flag =
        is_flag_half(&next) && before.chars().rev().take_while(is_flag_half).count() % 2 == 1;
    let joins = cells(next) == 0 || is_skin_tone || ends_flag || last == ZERO_WIDTH_JOINER;
    !joins || last.is_control() || next.is_control()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_shows_as_one_character_is_erased_as_one() {
        let characters =
            ["a", "e\u{301}\u{323}", "世", "👩🏽\u{200d}🚀", "🇫🇷", "🇩🇪", "\n", "❤\u{fe0f}"];
        let mut draft = Draft::new(characters.concat());
        for character in characters.iter().rev() {
            assert_eq!(draft.cut(draft.find(Motion::Left)), *character);
        }
        let mut draft = Draft { text: characters.concat(), cursor: 0 };
        for character in characters {
            assert_eq!(draft.cut(draft.find(Motion::Right)), character);
        }
    }
}
