//! The tokens of a file: their bytes and kinds, and which one a text names.

use std::collections::HashMap;

use super::markers;
use crate::error::{Result, ensure};
use crate::gguf::{Metadata, Strings};

/// Eight times the largest published vocabulary.
const MAX_TOKENS: usize = 1 << 21;
/// Bounds the work of matching special tokens at each byte of a text.
const MAX_SPECIAL_BYTES: usize = 1024;
/// What SentencePiece writes for a space.
pub const SPACE_MARK: &str = "▁";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Normal,
    /// Matched whole, but only where the caller allows.
    Control,
    /// Matched as a control token is, but shown in a reply.
    Marker,
    /// Always matched whole.
    UserDefined,
    Unused,
    Byte,
}

impl Kind {
    pub fn is_special(self) -> bool {
        matches!(self, Self::Control | Self::Marker | Self::UserDefined)
    }
}

/// How normal tokens are written in the file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// A printable character for each byte.
    ByteLevel,
    /// Plain text with [`SPACE_MARK`].
    SentencePiece,
}

pub struct Vocabulary {
    pub bytes: Strings,
    pub kinds: Vec<Kind>,
    /// What merging may produce, by its spelling in the file.
    mergeable: HashMap<Box<[u8]>, u32>,
    /// The special tokens, in the order of their bytes.
    specials: Vec<u32>,
}

impl Vocabulary {
    pub fn new(metadata: &Metadata, spelling: Spelling) -> Result<Self> {
        let tokens: &Strings = metadata.require("tokenizer.ggml.tokens")?;
        let count = tokens.len();
        ensure!(count <= MAX_TOKENS, "{count} tokens are over the limit of {MAX_TOKENS}");
        let types = metadata.get::<Vec<i32>>("tokenizer.ggml.token_type")?;
        let types = types.unwrap_or_else(|| vec![1; count]);
        ensure!(types.len() == count, "there are {count} tokens but {} token types", types.len());

        let mut vocabulary = Self {
            bytes: Strings::default(),
            kinds: types.into_iter().map(kind_of_type).collect(),
            mergeable: HashMap::with_capacity(count),
            specials: Vec::new(),
        };
        markers::retype(metadata, tokens, &mut vocabulary.kinds);
        for (text, token) in tokens.iter().zip(0..) {
            let kind = vocabulary.kinds[token as usize];
            vocabulary.bytes.push(decode(text, kind, spelling));
            if kind.is_special() && !text.is_empty() {
                let fits = text.len() <= MAX_SPECIAL_BYTES;
                ensure!(fits, "special token {token} is longer than {MAX_SPECIAL_BYTES} bytes");
                vocabulary.specials.push(token);
            }
            match kind {
                Kind::Normal | Kind::Byte => _ = vocabulary.mergeable.insert(text.into(), token),
                Kind::UserDefined => _ = vocabulary.mergeable.entry(text.into()).or_insert(token),
                Kind::Control | Kind::Marker | Kind::Unused => {}
            }
        }
        vocabulary.specials.sort_by_key(|&token| vocabulary.bytes.get(token as usize));
        Ok(vocabulary)
    }

    pub fn bytes_of(&self, token: u32) -> &[u8] {
        self.bytes.get(token as usize).unwrap_or_default()
    }

    pub fn mergeable(&self, spelling: &[u8]) -> Option<u32> {
        self.mergeable.get(spelling).copied()
    }

    /// The longest special token that starts `text` and that `allowed` accepts.
    pub fn longest_special(&self, text: &[u8], allowed: impl Fn(u32) -> bool) -> Option<u32> {
        let (mut candidates, mut longest) = (&self.specials[..], None);
        for (depth, byte) in text.iter().enumerate() {
            let byte_of = |&token: &u32| self.bytes_of(token).get(depth);
            candidates = &candidates[candidates.partition_point(|t| byte_of(t) < Some(byte))..];
            candidates = &candidates[..candidates.partition_point(|t| byte_of(t) == Some(byte))];
            let Some(&shortest) = candidates.first() else { break };
            if self.bytes_of(shortest).len() == depth + 1 && allowed(shortest) {
                longest = Some(shortest);
            }
        }
        longest
    }
}

fn kind_of_type(token_type: i32) -> Kind {
    match token_type {
        2 | 3 => Kind::Control,
        4 => Kind::UserDefined,
        5 => Kind::Unused,
        6 => Kind::Byte,
        _ => Kind::Normal,
    }
}

fn decode(text: &[u8], kind: Kind, spelling: Spelling) -> Vec<u8> {
    match (kind, str::from_utf8(text), spelling) {
        (Kind::Unused, ..) => Vec::new(),
        (Kind::Byte, Ok(name), _) => {
            named_byte(name).map_or_else(|| text.into(), |byte| vec![byte])
        }
        (Kind::Normal, Ok(text), Spelling::SentencePiece) => text.replace(SPACE_MARK, " ").into(),
        (Kind::Normal, Ok(text), Spelling::ByteLevel) => {
            text.chars().map(unspell).collect::<Option<_>>().unwrap_or_else(|| text.into())
        }
        _ => text.into(),
    }
}

/// The byte of a token such as `<0x0A>`.
fn named_byte(name: &str) -> Option<u8> {
    u8::from_str_radix(name.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// Printable bytes stand for themselves; the other 68 are U+0100 onwards.
pub fn spell(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=32 => 0x100 + code,
        code @ 127..=160 => 0x121 + code - 127,
        173 => 0x143,
        code => code,
    };
    char::from_u32(code).expect("all codes are below the surrogates")
}

fn unspell(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 127) as u8),
        0x143 => Some(173),
        code => u8::try_from(code).ok().filter(|&byte| spell(byte) == c),
    }
}
