//! Makes a request for the engine of one turn of a conversation.

use std::collections::HashSet;
use std::sync::Arc;

use super::conversation::Conversation;
use super::format::{Format, Prompt};
use super::guide::Guide;
use super::reader::ReplyReader;
use super::recent::Recent;
use super::rules::Rules;
use crate::engine::{Model, Placed, Request, Sampling};
use crate::error::{Error, Result};
use crate::tokenizer::Tokenizer;

/// A model's way of conversing. Threads can share it.
pub struct Chat {
    model: Arc<Model>,
    format: Format,
    recent: Arc<Recent>,
}

/// A conversation that has been rendered and checked, ready to be answered.
pub struct Turn {
    pub prompt: Vec<u32>,
    tiles: Vec<Placed>,
    rules: Arc<Rules>,
    call_ids: HashSet<String>,
}

impl Chat {
    /// `template` is the source of one to use in place of the model's.
    pub fn new(model: Arc<Model>, template: Option<&str>) -> Result<Self> {
        let format = Format::new(&model.gguf.metadata, model.tokenizer()?, template)?;
        if template.is_some() && format.ignores_the_user() {
            let error =
                Error::new("the template of --template-file never shows the user's message");
            return Err(
                error.cure("it must be Jinja that writes out the content of each of `messages`")
            );
        }
        Ok(Self { model, format, recent: Arc::default() })
    }

    /// What the model's makers recommend, where its file says; otherwise a cautious setting.
    pub fn usual_sampling(&self) -> Sampling {
        let number = |name: &str, range: std::ops::RangeInclusive<f32>| {
            let given = self.model.gguf.metadata.get::<f32>(&format!("general.sampling.{name}"));
            given.ok().flatten().filter(|number| range.contains(number))
        };
        let usual = Sampling::default();
        Sampling {
            temperature: number("temp", 0.0..=100.0).unwrap_or(0.7),
            top_k: number("top_k", 0.0..=1e9).map_or(usual.top_k, |count| count as usize),
            top_p: number("top_p", 0.0..=1.0).unwrap_or(0.95),
            min_p: number("min_p", 0.0..=1.0).unwrap_or(usual.min_p),
            repeat_penalty: number("penalty_repeat", 0.01..=100.0).unwrap_or(usual.repeat_penalty),
            ..usual
        }
    }

    /// Every error is the conversation's fault. Whether it fits the context is left to the caller.
    pub fn prepare(&self, conversation: &Conversation) -> Result<Turn> {
        let mut turn = self.prepare_anew(conversation)?;
        self.respell(&mut turn, "")?;
        Ok(turn)
    }

    /// [`Self::prepare`], with tokens that do not depend on earlier replies. Fewer may be cached.
    pub fn prepare_anew(&self, conversation: &Conversation) -> Result<Turn> {
        let Prompt { tokens, tiles, rules, .. } = self.render(conversation)?;
        let calls = conversation.messages.iter().flat_map(|message| &message.calls);
        let call_ids = calls.map(|call| call.id.clone()).collect();
        Ok(Turn { prompt: tokens, tiles, rules, call_ids })
    }

    pub fn render(&self, conversation: &Conversation) -> Result<Prompt> {
        self.format.prompt(conversation, self.model.tokenizer()?)
    }

    pub fn shared_tokenizer(&self) -> Result<Arc<Tokenizer>> {
        self.model.shared_tokenizer()
    }

    pub fn template_source(&self) -> &str {
        &self.format.source
    }

    /// Gives the prompt the very tokens of the earlier replies in it, so that more is cached.
    pub fn respell(&self, turn: &mut Turn, cache_salt: &str) -> Result<()> {
        let mut prompt = turn.prompt.clone();
        self.recent.respell(&mut prompt, cache_salt, self.model.tokenizer()?);
        if let Some(tiles) = super::pictures::relocated(&turn.tiles, &turn.prompt, &prompt) {
            (turn.prompt, turn.tiles) = (prompt, tiles);
        }
        Ok(())
    }

    /// Gives `request` the turn's prompt and constraint. Its stop strings count in the answer
    /// only, not in reasoning or calls.
    pub fn begin(&self, turn: &Turn, request: &mut Request) -> Result<ReplyReader> {
        let guide = Guide::new(Arc::clone(&turn.rules), self.model.shared_tokenizer()?);
        (request.prompt, request.tiles) = (turn.prompt.clone(), turn.tiles.clone());
        Ok(ReplyReader::new(guide, turn.call_ids.clone(), Arc::clone(&self.recent), request))
    }
}
