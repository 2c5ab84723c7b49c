//! Byte-pair encoding of text that holds no special token, in its three variants.

use std::collections::HashMap;

use super::family::Family;
use super::merge::{Join, Merger, Symbol};
use super::split::split;
use super::vocabulary::{SPACE_MARK, Vocabulary, spell};
use crate::error::{Result, ensure, fail};
use crate::gguf::{Metadata, Strings};

pub enum Bpe {
    /// Starts from the bytes of each piece.
    ByteLevel { family: Family, merges: Merges, byte_tokens: Vec<Option<u32>> },
    /// Starts from the characters of the whole text.
    SentencePiece { ranking: Ranking, prefix: Prefix },
}

/// Which stretches of text, between special tokens, get a space in front.
#[derive(Clone, Copy)]
pub enum Prefix {
    Never,
    /// SentencePiece's own rule.
    Always,
    /// Metaspace's `always`: each that does not start with one.
    WhereMissing,
    /// Metaspace's `first`: the same, but only at the very start.
    AtStart,
}

impl Prefix {
    pub fn read(metadata: &Metadata, usual: bool) -> Result<Self> {
        Ok(match metadata.get::<&str>("tokenizer.ggml.metaspace.prepend_scheme")? {
            None if usual && metadata.get_or("tokenizer.ggml.add_space_prefix", true)? => {
                Self::Always
            }
            None | Some("never") => Self::Never,
            Some("always") => Self::WhereMissing,
            Some("first") => Self::AtStart,
            Some(other) => fail!("the prepend_scheme {other:?} is not never, first or always"),
        })
    }

    fn is_due(self, text: &str, at_start: bool) -> bool {
        let missing = !text.starts_with(' ') && !text.starts_with(SPACE_MARK);
        match self {
            Self::Never => false,
            Self::Always => true,
            Self::WhereMissing => missing,
            Self::AtStart => missing && at_start,
        }
    }
}

pub enum Ranking {
    /// By place in a list of pairs.
    Listed(Merges),
    /// Any pair that spells a token joins, by that token's score.
    Scored(Vec<f32>),
}

pub struct Merges(HashMap<(u32, u32), Join>);

impl Merges {
    /// A merge that names a missing token could never apply, and is left out.
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let lines: &Strings = metadata.require("tokenizer.ggml.merges")?;
        let mut joins = HashMap::with_capacity(lines.len().min(4 * vocabulary.kinds.len()));
        for (line, rank) in lines.iter().zip(0..) {
            let Some(cut) = line.iter().skip(1).position(|&byte| byte == b' ') else { continue };
            let (left, right) = (&line[..=cut], &line[cut + 2..]);
            let tokens = [left, right, &[left, right].concat()].map(|t| vocabulary.mergeable(t));
            if let [Some(left), Some(right), Some(token)] = tokens {
                joins.entry((left, right)).or_insert(Join { rank, token });
            }
        }
        Ok(Self(joins))
    }

    fn join(&self, left: Symbol, right: Symbol) -> Option<Join> {
        self.0.get(&(left.token?, right.token?)).copied()
    }
}

impl Ranking {
    pub fn scored(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self> {
        let scores: Vec<f32> = metadata.require("tokenizer.ggml.scores")?;
        let count = vocabulary.kinds.len();
        ensure!(scores.len() == count, "there are {count} tokens but {} scores", scores.len());
        Ok(Self::Scored(scores))
    }
}

impl Bpe {
    pub fn byte_level(family: Family, merges: Merges, vocabulary: &Vocabulary) -> Self {
        let token_of = |byte| vocabulary.mergeable(spell(byte).to_string().as_bytes());
        Self::ByteLevel { family, merges, byte_tokens: (0..=255).map(token_of).collect() }
    }

    /// A byte that has no token is dropped, as the models' own tokenizers drop it.
    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, at_start: bool, out: &mut Vec<u32>) {
        match self {
            Self::ByteLevel { family, merges, byte_tokens } => {
                let mut merger = Merger::default();
                split(text, family.stages, &mut |piece| {
                    if family.whole_pieces {
                        let spelled: String = piece.bytes().map(spell).collect();
                        if let Some(token) = vocabulary.mergeable(spelled.as_bytes()) {
                            return out.push(token);
                        }
                    }
                    let symbols = piece.bytes().zip(0..).filter_map(|(byte, start)| {
                        let token = byte_tokens[usize::from(byte)];
                        token.map(|_| Symbol { token, start, end: start + 1 })
                    });
                    let merged = merger.merge(symbols, |left, right| merges.join(left, right));
                    out.extend(merged.filter_map(|symbol| symbol.token));
                });
            }
            Self::SentencePiece { ranking, prefix } => {
                let is_due = !text.is_empty() && prefix.is_due(text, at_start);
                let prefix = if is_due { SPACE_MARK } else { "" };
                let marked = prefix.to_owned() + &text.replace(' ', SPACE_MARK);
                encode_characters(vocabulary, ranking, &marked, out);
            }
        }
    }
}

fn encode_characters(vocabulary: &Vocabulary, ranking: &Ranking, text: &str, out: &mut Vec<u32>) {
    let span = |start: u32, end: u32| &text.as_bytes()[start as usize..end as usize];
    let symbols = text.char_indices().map(|(at, c)| {
        let (start, end) = (at as u32, (at + c.len_utf8()) as u32);
        Symbol { token: vocabulary.mergeable(span(start, end)), start, end }
    });
    let join = |left: Symbol, right: Symbol| match ranking {
        Ranking::Listed(merges) => merges.join(left, right),
        Ranking::Scored(scores) => {
            let token = vocabulary.mergeable(span(left.start, right.end))?;
            Some(Join { rank: rank_of_score(scores[token as usize]), token })
        }
    };
    for symbol in Merger::default().merge(symbols, join) {
        match symbol.token {
            Some(token) => out.push(token),
            None => out.extend(
                span(symbol.start, symbol.end)
                    .iter()
                    .filter_map(|byte| vocabulary.mergeable(format!("<0x{byte:02X}>").as_bytes())),
            ),
        }
    }
}

/// Orders scores from the highest down.
fn rank_of_score(score: f32) -> u32 {
    if score > 0.0 { (1 << 31) - score.to_bits() } else { score.to_bits() | 1 << 31 }
}
