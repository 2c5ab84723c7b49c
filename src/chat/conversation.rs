//! A conversation and what is wanted of its next reply, in no protocol's terms.

use std::sync::Arc;

use crate::engine::Picture;
use crate::json::{self, Style, Value, object};

#[derive(Clone, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// Those whose tags are in the messages' texts.
    pub pictures: Vec<Arc<Picture>>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// Whether the reply ends with its first call.
    pub single_call: bool,
    pub thinking: Thinking,
    /// A JSON schema that the answer must satisfy. `{"type": "object"}` is plain JSON mode.
    pub schema: Option<Value>,
    /// Whether a last message from the assistant is to be continued, rather than followed.
    pub continues: bool,
    /// Further template variables, as an object. They win over those that `thinking` sets.
    pub variables: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Developer messages too.
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Role {
    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name {
            "system" | "developer" => Self::System,
            "user" => Self::User,
            "assistant" => Self::Assistant,
            "tool" | "function" => Self::Tool,
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    /// The id of the call that a tool message answers.
    pub call_id: String,
    /// Who speaks, or for a tool message which tool. It may be empty.
    pub name: String,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// A JSON object in a reply. In a history it may be any text.
    pub arguments: String,
}

impl ToolCall {
    /// The arguments as an object, which templates need, however malformed they are.
    pub fn parsed_arguments(&self) -> Value {
        match json::parse(&self.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if matches!(self.arguments.trim(), "" | "null") => object! {},
            _ => object! {"arguments": &self.arguments},
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// A JSON schema, or null for a tool that takes nothing.
    pub parameters: Value,
    /// Whether a message defines it. Listing it too would change the start of the prompt.
    pub is_in_history: bool,
}

impl Tool {
    pub fn schema(&self) -> Value {
        match &self.parameters {
            Value::Object(_) => self.parameters.clone(),
            _ => object! {"type": "object", "properties": object! {}},
        }
    }

    /// As templates expect it.
    pub fn to_json(&self) -> Value {
        let function = object! {
            "name": &self.name,
            "description": &self.description,
            "parameters": self.schema(),
        };
        object! {"type": "function", "function": function}
    }

    /// As a message shows it.
    pub fn definition(&self) -> String {
        Style::SPACED.format(&self.to_json())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

/// What is left unset is the template's choice.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Thinking {
    pub enabled: Option<bool>,
    pub effort: Option<Effort>,
    /// Reasoning is closed for the model after this many tokens.
    pub budget_tokens: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Switches reasoning off.
    None,
    Minimal,
    Low,
    Medium,
    High,
    Max,
}

impl Effort {
    pub const NAMES: [(&str, Self); 7] = [
        ("none", Self::None),
        ("minimal", Self::Minimal),
        ("low", Self::Low),
        ("medium", Self::Medium),
        ("high", Self::High),
        ("xhigh", Self::Max),
        ("max", Self::Max),
    ];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(known, _)| *known == name).map(|&(_, effort)| effort)
    }

    /// What stands in for the effort where a template has no word for it.
    pub fn budget_tokens(self) -> Option<usize> {
        match self {
            Self::None => Some(0),
            Self::Minimal => Some(256),
            Self::Low => Some(1024),
            Self::Medium => Some(4096),
            Self::High | Self::Max => None,
        }
    }
}

impl Conversation {
    /// The messages before the reply, and the text with which that has been begun.
    pub fn split_begun(&self) -> (&[Message], &str) {
        match self.messages.split_last() {
            Some((last, earlier))
                if self.continues && last.role == Role::Assistant && last.calls.is_empty() =>
            {
                (earlier, &last.content)
            }
            _ => (&self.messages, ""),
        }
    }

    /// The tools that the reply may call.
    pub fn offered_tools(&self) -> &[Tool] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    /// Those that the template is given. It needs one at least to say how calls are written.
    pub fn listed_tools(&self) -> Vec<&Tool> {
        let offered = self.offered_tools();
        let is_all_late = offered.iter().all(|tool| tool.is_in_history);
        offered.iter().filter(|tool| is_all_late || !tool.is_in_history).collect()
    }

    /// Whether reasoning was asked for, or against, by any of the means there are.
    pub fn wants_thinking(&self) -> Option<bool> {
        let Thinking { enabled, effort, budget_tokens } = self.thinking;
        (self.variables["enable_thinking"].as_bool().or(self.variables["thinking"].as_bool()))
            .or(enabled)
            .or(effort.map(|effort| effort != Effort::None))
            .or(budget_tokens.map(|tokens| tokens > 0))
    }
}
