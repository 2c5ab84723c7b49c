//! A schema as a constraint on a plain completion, with no chat around it.

use super::schema::{Grammar, Matcher};
use crate::engine::Constraint;
use crate::error::Result;
use crate::json::Value;
use crate::tokenizer::Tokenizer;

pub struct JsonOnly<'a> {
    matcher: Matcher,
    tokenizer: &'a Tokenizer,
}

impl<'a> JsonOnly<'a> {
    pub fn new(schema: &Value, tokenizer: &'a Tokenizer) -> Result<Self> {
        Ok(Self { matcher: Matcher::new(Grammar::strict(schema)?), tokenizer })
    }
}

impl Constraint for JsonOnly<'_> {
    fn allows(&mut self, token: u32) -> bool {
        match self.tokenizer.end_tokens().contains(&token) {
            true => self.matcher.may_end(),
            false => self.matcher.allows(self.tokenizer.visible_bytes(token)),
        }
    }

    fn accept(&mut self, token: u32) {
        self.matcher.accept(self.tokenizer.visible_bytes(token));
    }

    fn forced(&mut self) -> Option<u32> {
        self.tokenizer.end_tokens().first().copied().filter(|_| self.matcher.is_finished())
    }
}
