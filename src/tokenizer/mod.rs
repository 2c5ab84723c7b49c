//! Text to tokens and back, from a GGUF's metadata alone.
//!
//! Special tokens are cut out first. What lies between them is split into pieces by the
//! family's patterns, and each piece is merged by byte-pair encoding.

mod bpe;
mod decoder;
mod estimate;
mod family;
mod merge;
mod split;
#[cfg(test)]
mod tests;
mod unicode;
mod vocabulary;

use bpe::{Bpe, Merges, Ranking};
pub use decoder::Decoder;
pub use vocabulary::spell;
use vocabulary::{Kind, Spelling, Vocabulary};

use crate::error::{Context, Error, Result};
use crate::gguf::Metadata;

/// What the text of a control token, such as `<|im_end|>`, means in an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controls {
    Recognised,
    /// Ordinary characters, so that a message cannot pose as the template around it.
    AsText,
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    bpe: Bpe,
    normalizes: bool,
    bos: Option<u32>,
    eos: Option<u32>,
    adds_bos: bool,
    end_tokens: Vec<u32>,
    suppressed: Vec<u32>,
}

impl Tokenizer {
    pub fn new(metadata: &Metadata) -> Result<Self> {
        Self::read(metadata).context(|| "cannot use the model's tokenizer")
    }

    fn read(metadata: &Metadata) -> Result<Self> {
        let model = metadata.get::<&str>("tokenizer.ggml.model")?;
        let spelling = match model {
            Some("gpt2") => Spelling::ByteLevel,
            Some("gemma4" | "llama") => Spelling::SentencePiece,
            None | Some("none" | "no_vocab") => {
                return Err(Error::new("the file has none").cure("give token ids with --tokens"));
            }
            Some(other) => {
                let error = Error::new(format!("the algorithm {other:?} is not supported"));
                return Err(error.cure("gpt2, gemma4 and llama are; or give ids with --tokens"));
            }
        };
        let vocabulary = Vocabulary::new(metadata, spelling)?;
        let adds_bos = metadata.get::<bool>("tokenizer.ggml.add_bos_token")?;
        let space_prefix = metadata.get::<bool>("tokenizer.ggml.add_space_prefix")?;
        let (bpe, adds_bos) = match model {
            Some("llama") => {
                let ranking = Ranking::scored(metadata, &vocabulary)?;
                let space_prefix = space_prefix.unwrap_or(true);
                (Bpe::SentencePiece { ranking, space_prefix }, adds_bos.unwrap_or(true))
            }
            // Gemma 4 needs BOS, although early files say otherwise.
            Some("gemma4") => {
                let ranking = Ranking::Listed(Merges::new(metadata, &vocabulary)?);
                (Bpe::SentencePiece { ranking, space_prefix: false }, true)
            }
            _ => {
                let family = family::named(metadata.get("tokenizer.ggml.pre")?)?;
                let merges = Merges::new(metadata, &vocabulary)?;
                (Bpe::byte_level(family, merges, &vocabulary), adds_bos.unwrap_or(family.adds_bos))
            }
        };

        // Converters write -1, or its unsigned twin, for a token that a model lacks.
        let count = vocabulary.kinds.len() as i64;
        let known = |id: i64| (0..count).contains(&id).then_some(id as u32);
        let token = |role: &str| -> Result<Option<u32>> {
            let id = metadata.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
            Ok(id.and_then(known))
        };
        let (bos, eos) = (token("bos")?, token("eos")?);
        let end_tokens = [eos, token("eot")?, token("eom")?].into_iter().flatten().collect();
        let normalizes = metadata.get_or("tokenizer.ggml.normalizer.nfc", false)?;
        let suppressed = metadata.get_or("tokenizer.ggml.suppress_tokens", Vec::new())?;
        let suppressed = suppressed.into_iter().filter_map(known).collect();
        let mut tokenizer =
            Self { vocabulary, bpe, normalizes, bos, eos, adds_bos, end_tokens, suppressed };
        tokenizer.find_end_tokens();
        Ok(tokenizer)
    }

    fn find_end_tokens(&mut self) {
        // Where `<|return|>` ends a reply, `<|end|>` ends only one of its messages.
        let end = self.token("<|return|>").is_none().then_some("<|end|>");
        for text in family::END_TEXTS.iter().copied().chain(end) {
            let Some(token) = self.token(text) else { continue };
            let kind = &mut self.vocabulary.kinds[token as usize];
            if *kind == Kind::UserDefined {
                *kind = Kind::Control;
            }
            self.end_tokens.push(token);
        }
        self.end_tokens.sort_unstable();
        self.end_tokens.dedup();
    }

    /// Encodes a raw prompt. `add_bos` overrides the file's choice; BOS is never doubled.
    pub fn encode_prompt(&self, text: &str, add_bos: Option<bool>) -> Vec<u32> {
        let mut tokens = self.encode(text, Controls::Recognised);
        if add_bos.unwrap_or(self.adds_bos) && tokens.first().copied() != self.bos {
            tokens.splice(..0, self.bos);
        }
        tokens
    }

    /// Adds no BOS.
    pub fn encode(&self, text: &str, controls: Controls) -> Vec<u32> {
        self.encode_segments(&[(text, controls)])
    }

    /// Encodes the segments as one text, so tokens may span them. A control token is recognised
    /// only if none of it lies in an [`Controls::AsText`] segment. Adds no BOS.
    pub fn encode_segments(&self, segments: &[(&str, Controls)]) -> Vec<u32> {
        let text: String = segments.iter().map(|(text, _)| *text).collect();
        let trusted: Vec<bool> = segments
            .iter()
            .flat_map(|(text, controls)| text.bytes().map(|_| *controls == Controls::Recognised))
            .collect();
        let mut tokens = Vec::new();
        let mut done = 0;
        for (at, _) in text.char_indices() {
            let end_of = |token| at + self.bytes(token).len();
            let allowed = |token| {
                text.is_char_boundary(end_of(token))
                    && !(self.is_control(token) && trusted[at..end_of(token)].contains(&false))
            };
            if at >= done
                && let Some(token) =
                    self.vocabulary.longest_special(&text.as_bytes()[at..], allowed)
            {
                self.encode_stretch(&text[done..at], &mut tokens);
                tokens.push(token);
                done = end_of(token);
            }
        }
        self.encode_stretch(&text[done..], &mut tokens);
        tokens
    }

    fn encode_stretch(&self, text: &str, out: &mut Vec<u32>) {
        let text = if self.normalizes { unicode::nfc(text) } else { text.into() };
        self.bpe.encode(&self.vocabulary, &text, out);
    }

    pub fn vocabulary_size(&self) -> usize {
        self.vocabulary.kinds.len()
    }

    /// What a token stands for, which may end inside a character: see [`Decoder`]. A control
    /// token gives its text. An id past the vocabulary (output layers are padded) gives nothing.
    pub fn bytes(&self, token: u32) -> &[u8] {
        self.vocabulary.bytes_of(token)
    }

    /// [`Tokenizer::bytes`], but nothing for a control token.
    pub fn visible_bytes(&self, token: u32) -> &[u8] {
        if self.is_control(token) { &[] } else { self.bytes(token) }
    }

    /// The token that the file spells this way, such as `</think>`.
    pub fn token(&self, text: &str) -> Option<u32> {
        let whole = |token| self.bytes(token).len() == text.len();
        let special = self.vocabulary.longest_special(text.as_bytes(), whole);
        special.or_else(|| self.vocabulary.mergeable(text.as_bytes()))
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.vocabulary.kinds.get(token as usize) == Some(&Kind::Control)
    }

    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Whether the model expects BOS before a text.
    pub fn adds_bos(&self) -> bool {
        self.adds_bos
    }

    /// Every token that ends a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The tokens that the file says must never be generated.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.suppressed
    }
}
