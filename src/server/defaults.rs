//! What the command line sets for requests that do not say.

use super::api::{Decoding, Field, thinking_switch};
use crate::chat::{Conversation, Effort, Thinking};
use crate::json::Value;

#[derive(Default)]
pub struct Defaults {
    pub thinking: Thinking,
    /// Template variables, as an object.
    pub variables: Value,
    pub max_tokens: Option<usize>,
}

impl Defaults {
    pub(super) fn limit(&self, decoding: &mut Decoding) {
        if let (usize::MAX, Some(most)) = (decoding.max_tokens, self.max_tokens) {
            decoding.max_tokens = most.max(decoding.min_tokens);
        }
    }

    /// A request's word on reasoning wins, in whichever way either side spells it.
    pub(super) fn complete(&self, request: &Field, conversation: &mut Conversation) {
        // Anthropic's API switches reasoning off for a request that is silent on it.
        let is_silent = matches!(thinking_switch(request), Ok(None));
        let implied = conversation.thinking.enabled.take_if(|_| is_silent);
        let (asked, own, usual) =
            (conversation.wants_thinking(), conversation.thinking, self.thinking);
        let switch = usual.enabled.filter(|_| asked.is_none());
        let may_switch_off = asked != Some(true);
        conversation.thinking = Thinking {
            enabled: own.enabled.or(switch).or(implied.filter(|_| usual.enabled != Some(true))),
            effort: own.effort.or(usual.effort.filter(|&it| it != Effort::None || may_switch_off)),
            budget_tokens: (own.budget_tokens)
                .or(usual.budget_tokens.filter(|&tokens| tokens > 0 || may_switch_off)),
        };
        if asked == Some(false) {
            conversation.thinking.enabled = Some(false);
        }
        for (name, value) in self.variables.members() {
            let is_overruled = match name.as_str() {
                "enable_thinking" | "thinking" => asked.is_some(),
                "reasoning_effort" => own.effort.is_some() || asked == Some(false),
                _ => false,
            };
            if !is_overruled && conversation.variables.get(name).is_none() {
                conversation.variables.set(name, value);
            }
        }
    }
}
