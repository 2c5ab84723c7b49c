//! A schema as a constraint on a plain completion, with no chat around it.

use std::sync::Arc;

use super::schema::{Grammar, Matcher};
use crate::engine::Constraint;
use crate::error::Result;
use crate::json::Value;
use crate::tokenizer::Tokenizer;

pub struct JsonOnly {
    grammar: Arc<Grammar>,
    matcher: Matcher,
    tokenizer: Arc<Tokenizer>,
}

impl JsonOnly {
    pub fn new(schema: &Value, tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let grammar = Grammar::strict(schema)?;
        Ok(Self { matcher: Matcher::new(grammar.clone()), grammar, tokenizer })
    }

    /// The same schema, at the start of another document.
    pub fn restarted(&self) -> Self {
        let (grammar, tokenizer) = (self.grammar.clone(), self.tokenizer.clone());
        Self { matcher: Matcher::new(grammar.clone()), grammar, tokenizer }
    }
}

impl Constraint for JsonOnly {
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
