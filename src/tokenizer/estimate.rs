//! Spots a prompt far beyond a context, which would take seconds and a hundred times its size in
//! memory to render and tokenize.

use super::{Controls, Tokenizer};

/// A prompt that weighs less is counted exactly.
const SMALL_BYTES: usize = 3 << 19;
/// What a message, a call or a tool weighs beside its text.
const ITEM_BYTES: usize = 64;
const WINDOW_BYTES: usize = 16 << 10;
/// Windows cut tokens, and templates may drop some text.
const MARGIN: usize = 2;

impl Tokenizer {
    /// An estimate of the texts' tokens, if they cannot fit. The time taken follows the context,
    /// not the input.
    pub fn oversize(&self, texts: &[impl AsRef<str>], context_tokens: usize) -> Option<usize> {
        let texts = texts.iter().map(AsRef::as_ref);
        let total_bytes: usize = texts.clone().map(|text| ITEM_BYTES + text.len()).sum();
        if total_bytes <= SMALL_BYTES.max(MARGIN * context_tokens) {
            return None;
        }
        let (mut tokens, mut bytes) = (0, 0);
        for mut rest in texts {
            (tokens, bytes) = (tokens + 1, bytes + ITEM_BYTES);
            loop {
                let cut = (WINDOW_BYTES..rest.len()).find_map(|at| rest.split_at_checked(at));
                let window;
                (window, rest) = cut.unwrap_or((rest, ""));
                tokens += self.encode(window, Controls::Recognised).len();
                bytes += window.len();
                if tokens > MARGIN * context_tokens {
                    return Some(tokens * total_bytes / bytes);
                } else if rest.is_empty() {
                    break;
                }
            }
        }
        None
    }
}
