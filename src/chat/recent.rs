//! A model does not always cut its text into the tokens that the tokenizer would. When a reply
//! comes back as history, it is given its own tokens again, so that their state can be reused.

use std::collections::VecDeque;

use crate::tokenizer::Tokenizer;

const MAX_CONVERSATIONS: usize = 32;

/// The latest prompts, each with its reply.
#[derive(Default)]
pub struct Recent(VecDeque<Vec<u32>>);

impl Recent {
    pub fn remember(&mut self, tokens: Vec<u32>) {
        self.0.retain(|older| !tokens.starts_with(older));
        self.0.truncate(MAX_CONVERSATIONS - 1);
        self.0.push_front(tokens);
    }

    /// Gives `prompt` the tokens of the conversation whose text it follows furthest.
    pub fn respell(&self, prompt: &mut Vec<u32>, tokenizer: &Tokenizer) {
        let matches = self.0.iter().rev().map(|known| (known, same_text(known, prompt, tokenizer)));
        if let Some((known, (known_len, prompt_len))) = matches.max_by_key(|(_, (_, len))| *len) {
            prompt.splice(..prompt_len, known[..known_len].iter().copied());
        }
    }
}

/// The longest starts of the two that spell one text, with their control tokens in the same places.
fn same_text(a: &[u32], b: &[u32], tokenizer: &Tokenizer) -> (usize, usize) {
    let (mut agreed, mut at) = ((0, 0), (0, 0));
    // The bytes of each side's last token that the other has yet to match.
    let mut left: (&[u8], &[u8]) = (&[], &[]);
    loop {
        if left.0.is_empty() && left.1.is_empty() {
            let equal = a[at.0..].iter().zip(&b[at.1..]).take_while(|(a, b)| a == b).count();
            at = (at.0 + equal, at.1 + equal);
            agreed = at;
        }
        for (tokens, at, left) in [(a, &mut at.0, &mut left.0), (b, &mut at.1, &mut left.1)] {
            if left.is_empty() {
                *left = tokens.get(*at).map_or(&[], |&token| tokenizer.visible_bytes(token));
                *at += 1;
            }
        }
        let len = left.0.len().min(left.1.len());
        if len == 0 || left.0[..len] != left.1[..len] {
            return agreed;
        }
        left = (&left.0[len..], &left.1[len..]);
    }
}
