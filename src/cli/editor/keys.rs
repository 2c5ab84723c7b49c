//! Turns a terminal's bytes into keys, however they are split between reads.

const ESCAPE: u8 = 0x1b;
const PASTE_END: &[u8] = b"\x1b[201~";
/// No key's sequence is longer.
const MAX_SEQUENCE_BYTES: usize = 32;

/// A place in the text, seen from the cursor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Motion {
    Left,
    Right,
    WordLeft,
    WordRight,
    /// To the last white space, over any punctuation.
    FieldLeft,
    Home,
    End,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Key {
    Typed(String),
    Pasted(String),
    Enter,
    Move(Motion),
    Erase(Motion),
    /// Erases, and keeps the text for `Yank`.
    Kill(Motion),
    Yank,
    Transpose,
    Up,
    Down,
    ClearScreen,
    /// Ctrl-D, which erases a character where there is text.
    EndOfFile,
}

#[derive(Default)]
pub struct Decoder {
    /// The start of a character or a sequence.
    pending: Vec<u8>,
    is_pasting: bool,
    after_return: bool,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Key> {
        let mut input = std::mem::take(&mut self.pending);
        input.extend(bytes);
        let (mut keys, mut rest) = (Vec::new(), &input[..]);
        while let Some((key, len)) = self.next(rest) {
            self.after_return = rest[..len] == *b"\r";
            rest = &rest[len..];
            match (keys.last_mut(), key) {
                (Some(Key::Typed(text)), Some(Key::Typed(more)))
                | (Some(Key::Pasted(text)), Some(Key::Pasted(more))) => text.push_str(&more),
                (_, key) => keys.extend(key),
            }
        }
        self.pending = rest.to_vec();
        keys
    }

    /// After a pause, an Escape was that key alone, and must not swallow the next.
    pub fn pause(&mut self) {
        if !self.is_pasting && self.pending.iter().all(|&byte| byte == ESCAPE) {
            self.pending.clear();
        }
    }

    /// The first key, unless it means nothing to us, and its length. `None` asks for more bytes.
    fn next(&mut self, bytes: &[u8]) -> Option<(Option<Key>, usize)> {
        let key = match *bytes.first()? {
            b'\n' if self.after_return => None,
            b'\r' | b'\n' if self.is_pasting => Some(Key::Pasted("\n".into())),
            ESCAPE if self.is_pasting && bytes.starts_with(PASTE_END) => {
                self.is_pasting = false;
                return Some((None, PASTE_END.len()));
            }
            ESCAPE if self.is_pasting && PASTE_END.starts_with(bytes) => return None,
            _ if self.is_pasting => {
                return character(bytes).map(|(text, len)| (Some(Key::Pasted(text)), len));
            }
            ESCAPE => return self.sequence(bytes),
            byte if byte.is_ascii_control() && byte != b'\t' => control(byte),
            _ => return character(bytes).map(|(text, len)| (Some(Key::Typed(text)), len)),
        };
        Some((key, 1))
    }

    fn sequence(&mut self, bytes: &[u8]) -> Option<(Option<Key>, usize)> {
        use Motion::*;
        // Some terminals put another Escape in front for Alt.
        let is_alt = *bytes.get(1)? == ESCAPE;
        let start = 2 + usize::from(is_alt);
        let key = match *bytes.get(start - 1)? {
            b'[' | b'O' => None,
            _ if is_alt => return Some((None, 1)),
            b'b' => Some(Key::Move(WordLeft)),
            b'f' => Some(Key::Move(WordRight)),
            b'd' => Some(Key::Kill(WordRight)),
            0x7f | 0x08 => Some(Key::Kill(WordLeft)),
            b'\r' | b'\n' => Some(Key::Pasted("\n".into())),
            _ => return Some((None, 1)),
        };
        if key.is_some() {
            return Some((key, 2));
        }
        // The Linux console's function keys have a second bracket.
        let is_inner = |at: usize| matches!(bytes[at], 0x20..0x40) || bytes[at] == b'[';
        let end = (start..bytes.len()).find(|&at| !is_inner(at) || at == MAX_SEQUENCE_BYTES)?;
        let parameters = &bytes[start..end];
        let by_word = is_alt || matches!(parameters, [.., b';', b'3' | b'5'] | [b'5']);
        let key = match (parameters, bytes[end]) {
            ([b'[', ..], b'A'..=b'E') => None,
            (b"200", b'~') => {
                self.is_pasting = true;
                None
            }
            (_, b'A') => Some(Key::Up),
            (_, b'B') => Some(Key::Down),
            (_, b'C') => Some(Key::Move(if by_word { WordRight } else { Right })),
            (_, b'D') => Some(Key::Move(if by_word { WordLeft } else { Left })),
            (_, b'H') | (b"1" | b"7", b'~') => Some(Key::Move(Home)),
            (_, b'F') | (b"4" | b"8", b'~') => Some(Key::Move(End)),
            (b"", b'c') => Some(Key::Move(WordRight)),
            (b"", b'd') => Some(Key::Move(WordLeft)),
            (b"", b'M') => Some(Key::Enter),
            (b"3", b'~') => Some(Key::Erase(Right)),
            ([b'3', b';', ..], b'~') => Some(Key::Kill(WordRight)),
            // Shift-Enter, where the terminal tells it from Enter.
            (b"13;2", b'u') | (b"27;2;13", b'~') => Some(Key::Pasted("\n".into())),
            (_, 0x40..0x7f) => None,
            _ => return Some((None, end)),
        };
        Some((key, end + 1))
    }
}

fn control(byte: u8) -> Option<Key> {
    Some(match byte ^ 0x40 {
        b'A' => Key::Move(Motion::Home),
        b'B' => Key::Move(Motion::Left),
        b'D' => Key::EndOfFile,
        b'E' => Key::Move(Motion::End),
        b'F' => Key::Move(Motion::Right),
        b'H' | b'?' => Key::Erase(Motion::Left),
        b'J' | b'M' => Key::Enter,
        b'K' => Key::Kill(Motion::End),
        b'L' => Key::ClearScreen,
        b'N' => Key::Down,
        b'P' => Key::Up,
        b'T' => Key::Transpose,
        b'U' => Key::Kill(Motion::Home),
        b'W' => Key::Kill(Motion::FieldLeft),
        b'Y' => Key::Yank,
        _ => return None,
    })
}

/// The first character and its length, once it is whole.
fn character(bytes: &[u8]) -> Option<(String, usize)> {
    let wanted = (bytes[0].leading_ones() as usize).clamp(1, 4);
    let head = &bytes[..wanted.min(bytes.len())];
    let len = match str::from_utf8(head) {
        Ok(_) => head.len(),
        Err(error) => error.error_len()?,
    };
    Some((String::from_utf8_lossy(&head[..len]).into(), len))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::fuzz;

    const SESSION: &[u8] = "é\x1b[1;5D\x1b[15~\x1b[200~a\r\n\x1b[D世\x1b[201~\r\n\x7f".as_bytes();

    #[test]
    fn a_paste_is_text_whatever_it_holds() {
        let wanted = [
            Key::Typed("é".into()),
            Key::Move(Motion::WordLeft),
            Key::Pasted("a\n\x1b[D世".into()),
            Key::Enter,
            Key::Erase(Motion::Left),
        ];
        assert_eq!(Decoder::default().feed(SESSION), wanted);
    }

    #[test]
    fn fuzzed_bytes_give_the_same_keys_however_they_are_split() {
        let singly = |key| match key {
            Key::Typed(text) => text.chars().map(|c| Key::Typed(c.into())).collect(),
            Key::Pasted(text) => text.chars().map(|c| Key::Pasted(c.into())).collect(),
            other => vec![other],
        };
        fuzz("cli/editor", 2000, [SESSION], |bytes| {
            let keys = |size| {
                let mut decoder = Decoder::default();
                Vec::from_iter(bytes.chunks(size).flat_map(|c| decoder.feed(c)).flat_map(singly))
            };
            assert_eq!(keys(1), keys(usize::MAX));
            true
        });
    }
}
