//! A model does not always cut its text into the tokens that the tokenizer would. When a reply
//! comes back as history, it is given its own tokens again, so that their state can be reused.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::tokenizer::Tokenizer;

const MAX_CONVERSATIONS: usize = 512;
const MAX_TOKENS: usize = 1 << 22;

/// The latest prompts, each with its reply, from the oldest on.
#[derive(Default)]
pub struct Recent(Mutex<Vec<Arc<Spelling>>>);

pub struct Spelling {
    pub tokens: Vec<u32>,
    pub cache_salt: String,
}

impl Recent {
    pub fn remember(&self, new: Spelling) {
        let mut all = self.lock();
        all.retain(|older| !new.continues(older));
        let mut tokens: usize = all.iter().map(|older| older.tokens.len()).sum();
        while all.len() >= MAX_CONVERSATIONS || tokens > MAX_TOKENS {
            // A long conversation outlasts many short ones.
            let worth = |&at: &usize| all[at].tokens.len() * MAX_CONVERSATIONS / (all.len() - at);
            let least = (0..all.len()).min_by_key(worth).unwrap_or(0);
            tokens -= all.remove(least).tokens.len();
        }
        all.push(new.into());
    }

    /// Gives `prompt` the tokens of the conversation whose text it follows furthest.
    pub fn respell(&self, prompt: &mut Vec<u32>, cache_salt: &str, tokenizer: &Tokenizer) {
        // A copy, so that the engine's thread never waits for the search.
        let all = self.lock().clone();
        let known = all.iter().filter(|known| known.cache_salt == cache_salt);
        let matches = known.map(|known| (known, same_text(&known.tokens, prompt, tokenizer)));
        if let Some((known, (known_len, prompt_len))) = matches.max_by_key(|(_, (_, len))| *len) {
            prompt.splice(..prompt_len, known.tokens[..known_len].iter().copied());
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Spelling>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Spelling {
    fn continues(&self, older: &Self) -> bool {
        // Many share a long system prompt, and few an end.
        let same_place = self.tokens.get(older.tokens.len().wrapping_sub(1));
        same_place == older.tokens.last()
            && self.cache_salt == older.cache_salt
            && self.tokens.starts_with(&older.tokens)
    }
}

/// The longest starts of the two that spell one text, with control tokens and markers in the same
/// places.
fn same_text(a: &[u32], b: &[u32], tokenizer: &Tokenizer) -> (usize, usize) {
    let is_text = |token: &&u32| !tokenizer.is_reserved(**token);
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
                *left =
                    tokens.get(*at).filter(is_text).map_or(&[], |&token| tokenizer.bytes(token));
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
