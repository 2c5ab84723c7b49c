//! Turns the bytes of tokens into text as they arrive.

/// A token can end inside a character, so an incomplete tail waits for the next one.
/// Bytes that can never be UTF-8 become U+FFFD.
#[derive(Default)]
pub struct Decoder {
    held: Vec<u8>,
    text: String,
}

impl Decoder {
    /// The text that these bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> &str {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let incomplete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.release(self.held.len() - if incomplete { tail.len() } else { 0 })
    }

    /// What is left at the end: U+FFFD if a character was cut short.
    pub fn finish(&mut self) -> &str {
        self.release(self.held.len())
    }

    fn release(&mut self, len: usize) -> &str {
        self.text.clear();
        self.text.push_str(&String::from_utf8_lossy(&self.held[..len]));
        self.held.drain(..len);
        &self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_is_the_same_however_the_bytes_are_cut() {
        let bytes = ["aé漢😀".as_bytes(), b"\xff\xe6\xbcb\xf0\x9f"].concat();
        for size in 1..=bytes.len() {
            let mut decoder = Decoder::default();
            let text: String = bytes.chunks(size).map(|b| decoder.push(b).to_owned()).collect();
            assert_eq!(text + decoder.finish(), String::from_utf8_lossy(&bytes), "by {size}");
        }
    }
}
