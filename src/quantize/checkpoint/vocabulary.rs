//! The tokens of a checkpoint, which four files may add to, and their merges.

use std::collections::HashMap;

use super::config::unsupported;
use super::pipeline::{Algorithm, Pipeline, is_set, refusal};
use crate::error::{Result, ensure, fail};
use crate::gguf::{Metadata, Strings};
use crate::json::Value;
use crate::tokenizer::{keys, spell};

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

#[derive(Clone, Copy)]
struct Token<'a> {
    text: &'a str,
    kind: i32,
    /// The object that says how an added token is matched.
    flags: &'a Value,
}

pub struct Vocabulary<'a> {
    model: &'a Value,
    /// By id, for each row of the embedding.
    tokens: Vec<Option<Token<'a>>>,
    ids: HashMap<&'a str, usize>,
}

/// A token is written as its text, or as an object that holds it.
pub fn content(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

impl<'a> Vocabulary<'a> {
    /// `settings` is tokenizer_config.json, and `legacy` is added_tokens.json.
    pub fn read(
        json: &'a Value,
        settings: &'a Value,
        legacy: &'a Value,
        size: usize,
    ) -> Result<Self> {
        let model = &json["model"];
        let mut vocabulary = Self { model, tokens: vec![None; size], ids: HashMap::new() };
        for (text, id) in model["vocab"].members() {
            let is_byte =
                is_set(model, "byte_fallback") && text.len() == 6 && text.starts_with("<0x");
            let kind = if is_byte { BYTE } else { NORMAL };
            vocabulary.put(id.as_usize(), Token { text, kind, flags: &Value::Null })?;
        }
        // A later source replaces an earlier one.
        let decoder = &settings["added_tokens_decoder"];
        for (text, id) in legacy.members().iter().filter(|_| decoder.is_null()) {
            vocabulary.add(id.as_usize(), text, &Value::Null, false)?;
        }
        let listed =
            json["added_tokens"].items().iter().map(|token| (token["id"].as_usize(), token));
        for (id, token) in
            listed.chain(decoder.members().iter().map(|(id, it)| (id.parse().ok(), it)))
        {
            vocabulary.add(id, content(token).unwrap_or(""), token, is_set(token, "special"))?;
        }
        for (key, value) in settings.members() {
            if key.ends_with("_token") {
                vocabulary.name(value)?;
            } else if key == "additional_special_tokens" || key == "extra_special_tokens" {
                let mut tokens =
                    value.items().iter().chain(value.members().iter().map(|(_, it)| it));
                tokens.try_for_each(|token| vocabulary.name(token))?;
            }
        }
        Ok(vocabulary)
    }

    fn put(&mut self, id: Option<usize>, token: Token<'a>) -> Result<()> {
        let (text, size) = (token.text, self.tokens.len());
        let Some(id) = id else { fail!("token {text:?} has no valid id") };
        ensure!(id < size, "token {text:?} has the id {id}, but vocab_size is {size}");
        if let Some(replaced) = self.tokens[id].replace(token) {
            self.ids.remove(replaced.text);
        }
        self.ids.insert(text, id);
        Ok(())
    }

    fn add(
        &mut self,
        id: Option<usize>,
        text: &'a str,
        flags: &'a Value,
        special: bool,
    ) -> Result<()> {
        let marked = text.starts_with("<|") && text.ends_with("|>");
        let kind = if special || marked { CONTROL } else { USER_DEFINED };
        // An added token that the vocabulary has keeps its id there.
        self.put(self.ids.get(text).copied().or(id), Token { text, kind, flags })
    }

    /// A token with a role is special. One that is new takes the next id, if the model has that.
    fn name(&mut self, token: &'a Value) -> Result<()> {
        let Some(text) = content(token).filter(|text| !text.is_empty()) else { return Ok(()) };
        let id = self.ids.get(text).copied().unwrap_or(self.ids.len());
        match self.tokens.get(id) {
            Some(Some(Token { kind: CONTROL | USER_DEFINED, .. })) | None => Ok(()),
            Some(Some(other)) if other.text != text => Ok(()),
            Some(_) => self.add(Some(id), text, token, true),
        }
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.ids.get(text).map(|&id| id as u32)
    }

    pub fn describe(&self, pipeline: &Pipeline, metadata: &mut Metadata) -> Result<()> {
        self.check_added(pipeline)?;
        self.check_bytes(pipeline.algorithm)?;
        let text = |(id, token): (usize, &Option<Token>)| {
            token.map_or_else(|| format!("[PAD{id}]"), |token| token.text.into())
        };
        let tokens: Strings = self.tokens.iter().enumerate().map(text).collect();
        let kinds = self.tokens.iter().map(|token| token.map_or(UNUSED, |token| token.kind));
        let merges = self.model["merges"].items().iter().map(|merge| match merge.as_str() {
            Some(joined) => joined.split_once(' '),
            None => merge[0].as_str().filter(|left| !left.contains(' ')).zip(merge[1].as_str()),
        });
        let Some(merges) = merges.collect::<Option<Vec<_>>>() else {
            fail!("a merge is not a pair, or holds a space")
        };

        let mut adds_space = false;
        match pipeline.algorithm {
            Algorithm::ByteLevel(name) => {
                metadata.set("tokenizer.ggml.model", "gpt2");
                metadata.set("tokenizer.ggml.pre", name);
            }
            Algorithm::SentencePiece(scheme) => {
                metadata.set("tokenizer.ggml.model", "llama");
                metadata.set("tokenizer.ggml.pre", "default");
                metadata.set("tokenizer.ggml.scores", scores(&tokens, &merges));
                metadata.set(keys::USE_MERGES, true);
                if let Some(scheme) = scheme {
                    metadata.set("tokenizer.ggml.metaspace.prepend_scheme", scheme);
                }
                adds_space = scheme != Some("never");
            }
        }
        let merges = merges.iter().map(|(left, right)| format!("{left} {right}"));
        metadata.set("tokenizer.ggml.merges", merges.collect::<Strings>());
        metadata.set("tokenizer.ggml.tokens", tokens);
        metadata.set("tokenizer.ggml.token_type", kinds.collect::<Vec<_>>());
        metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
        if pipeline.nfc {
            metadata.set("tokenizer.ggml.normalizer.nfc", true);
        }
        for (key, flag) in [(keys::LSTRIP_TOKENS, "lstrip"), (keys::RSTRIP_TOKENS, "rstrip")] {
            let has_flag =
                |id: &i32| self.tokens[*id as usize].is_some_and(|it| is_set(it.flags, flag));
            let ids: Vec<i32> = (0..self.tokens.len() as i32).filter(has_flag).collect();
            if !ids.is_empty() {
                metadata.set(key, ids);
            }
        }
        Ok(())
    }

    /// Added tokens are matched in the text as it is given, and anywhere in a word.
    fn check_added(&self, pipeline: &Pipeline) -> Result<()> {
        // Ideographs have no other spelling that matters to NFC.
        let is_stable = |c: char| c.is_ascii() || ('\u{4E00}'..='\u{9FFF}').contains(&c);
        for Token { text, flags, .. } in self.tokens.iter().flatten() {
            let is_rewritten = pipeline.algorithm == Algorithm::SentencePiece(None)
                || (pipeline.normalizes_spaces && text.contains([' ', '▁']))
                || (pipeline.nfc && !text.chars().all(is_stable));
            for (flag, matters) in [("single_word", true), ("normalized", is_rewritten)] {
                if matters && is_set(flags, flag) {
                    return Err(refusal(format!("token {text:?}: {flag} = true is not supported")));
                }
            }
        }
        Ok(())
    }

    /// A byte without a token is dropped, so none may become `unk_token`.
    fn check_bytes(&self, algorithm: Algorithm) -> Result<()> {
        let has = |text: String| self.ids.contains_key(text.as_str());
        let is_known = |byte: u8| match algorithm {
            Algorithm::ByteLevel(_) => has(spell(byte).into()),
            Algorithm::SentencePiece(_) => {
                has(format!("<0x{byte:02X}>")) || (byte.is_ascii() && has(char::from(byte).into()))
            }
        };
        let mut utf8 = (0..0xC0).chain(0xC2..0xF5);
        match self.model["unk_token"].is_null() || utf8.all(is_known) {
            true => Ok(()),
            false => Err(unsupported(self.model, "unk_token")),
        }
    }
}

/// For llama.cpp, which makes the token of the highest score first: an earlier merge scores higher.
fn scores(tokens: &Strings, merges: &[(&str, &str)]) -> Vec<f32> {
    let joined = merges.iter().map(|(left, right)| [*left, right].concat().into_bytes());
    let ranks: HashMap<Vec<u8>, usize> = joined.zip(0..merges.len()).rev().collect();
    tokens.iter().map(|token| -(*ranks.get(token).unwrap_or(&merges.len()) as f32)).collect()
}
