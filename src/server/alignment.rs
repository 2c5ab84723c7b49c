//! Finds which of a chat's tokens spell its answer, so that their log-probabilities do too.
//!
//! The answer is the tokens' text less reasoning, markers, padding, calls and a stop string, and it
//! lags behind them. A token that is only partly in it is cut down to that part.

use std::collections::VecDeque;
use std::mem::take;

use memchr::memmem::find;

use super::reply::Scored;

#[derive(Default)]
pub struct Alignment {
    /// Tokens that the answer has not passed yet.
    waiting: VecDeque<Scored>,
    /// How many bytes of the first it has passed, and those of them that it shows.
    passed: usize,
    shown: Vec<u8>,
}

impl Alignment {
    pub fn push(&mut self, scored: Scored) {
        self.waiting.push_back(scored);
    }

    /// The tokens so far gave `text`, which is reasoning or a call. The rest of the last may start
    /// the answer.
    pub fn pass_over(&mut self, text: &str) {
        self.waiting.drain(..self.waiting.len().saturating_sub(1));
        let Some(last) = self.waiting.front().map(|scored| &scored.token.bytes) else { return };
        let end_of = |len| Some(find(last, &text.as_bytes()[text.len() - len..])? + len);
        self.passed = (1..=text.len().min(last.len())).rev().find_map(end_of).unwrap_or(0);
    }

    /// Adds to `spelt` the tokens that end within `text`, the answer's next piece.
    pub fn spell(&mut self, text: &str, spelt: &mut Vec<Scored>) {
        let bytes = self.waiting.iter().flat_map(|scored| &scored.token.bytes);
        let bytes: Vec<u8> = bytes.skip(self.passed).copied().collect();
        let (source, lengths) = characters(&bytes);
        let wanted: Vec<char> = text.chars().collect();
        // What was left out comes before the text, and only what is held back comes after it.
        let start = match source.starts_with(&wanted) {
            true => 0,
            false => source.windows(wanted.len()).rposition(|run| run == wanted).unwrap_or(0),
        };
        self.advance(lengths[..start].iter().sum(), false, spelt);
        let mut at = start;
        for character in wanted {
            let mut ahead = source[at..].iter();
            // The parser adds line feeds of its own, between the parts of an answer.
            let found = match character {
                '\n' => ahead.next().filter(|next| **next == '\n').map(|_| 0),
                _ => ahead.position(|&next| next == character),
            };
            let Some(skipped) = found else {
                self.shown.extend(character.encode_utf8(&mut [0; 4]).bytes());
                continue;
            };
            self.advance(lengths[at..at + skipped].iter().sum(), false, spelt);
            self.advance(lengths[at + skipped], true, spelt);
            at += skipped + 1;
        }
    }

    /// The token in which the answer has ended, if it ended within one.
    pub fn take_begun(&mut self) -> Option<Scored> {
        if self.shown.is_empty() {
            return None;
        }
        let mut scored = self.waiting.pop_front()?;
        (scored.token.bytes, self.passed) = (take(&mut self.shown), 0);
        Some(scored)
    }

    fn advance(&mut self, mut count: usize, is_shown: bool, spelt: &mut Vec<Scored>) {
        while let Some(first) = self.waiting.front().filter(|_| count > 0) {
            let rest = &first.token.bytes[self.passed..];
            let taken = &rest[..count.min(rest.len())];
            self.shown.extend(taken.iter().filter(|_| is_shown));
            (count, self.passed) = (count - taken.len(), self.passed + taken.len());
            if taken.len() < rest.len() {
                break;
            } else if self.passed > 0 && (is_shown || self.shown.iter().any(|&byte| byte != b'\n'))
            {
                spelt.extend(self.take_begun());
            } else {
                self.waiting.pop_front();
                self.passed = 0;
            }
        }
    }
}

/// The characters that these bytes are shown as, and how many bytes each stands for.
fn characters(bytes: &[u8]) -> (Vec<char>, Vec<usize>) {
    let each = bytes.utf8_chunks().flat_map(|chunk| {
        let invalid = Some((char::REPLACEMENT_CHARACTER, chunk.invalid().len()));
        chunk.valid().chars().map(|c| (c, c.len_utf8())).chain(invalid.filter(|(_, len)| *len > 0))
    });
    each.unzip()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::reply::Candidate;

    /// Each step is a token and the piece of the answer that it releases.
    fn spelt(steps: &[(&[u8], &str)]) -> Vec<Vec<u8>> {
        let (mut alignment, mut spelt) = (Alignment::default(), Vec::new());
        for &(bytes, piece) in steps {
            let token = Candidate { bytes: bytes.into(), logprob: 0.0 };
            alignment.push(Scored { token, alternatives: Vec::new() });
            if !piece.is_empty() {
                alignment.spell(piece, &mut spelt);
            }
        }
        spelt.into_iter().chain(alignment.take_begun()).map(|scored| scored.token.bytes).collect()
    }

    #[test]
    fn markers_padding_and_a_stop_string_are_left_out() {
        let steps: [(&[u8], _); 6] = [
            (b"</think>", ""),
            (b"\n think", "think"),
            (b" S", " "),
            (b"o", "So"),
            (b". S", ". "),
            (b"TOP", ""),
        ];
        assert_eq!(spelt(&steps), [&b"think"[..], b" S", b"o", b". "]);
    }

    #[test]
    fn parts_of_characters_and_stray_bytes_stay_as_they_are() {
        let steps: [(&[u8], _); 3] = [(b"a\xc3", "a"), (b"\xa9", "é"), (b"\xff", "\u{fffd}")];
        assert_eq!(spelt(&steps), steps.map(|(bytes, _)| bytes));
    }

    #[test]
    fn a_hidden_token_is_dropped_and_an_added_break_joins_the_next() {
        let steps: [(&[u8], _); 5] =
            [(b"a ", "a"), (b"<|x|>", ""), (b"b", " b"), (b"<|y|>", ""), (b"c", "\n\nc")];
        assert_eq!(spelt(&steps), [&b"a "[..], b"b", b"\n\nc"]);
    }
}
