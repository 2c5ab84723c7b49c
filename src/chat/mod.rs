//! Conversations: templates turn them into prompts, and parsers turn replies back into messages.
//!
//! [`Chat::prepare`] renders a [`Conversation`] on any thread. On the engine's, [`Chat::begin`]
//! makes a request of it, whose tokens a [`ReplyReader`] is then given.

mod builtin;
mod calls;
mod conversation;
mod dialect;
mod format;
mod guide;
mod history;
pub mod jinja;
mod json_only;
mod learn;
mod markup;
mod pictures;
mod probe;
mod quoting;
mod reader;
mod recent;
mod reply;
mod rules;
mod schema;
#[cfg(test)]
mod tests;
mod tool_schemas;
mod turn;

pub use conversation::{Conversation, Effort, Message, Role, Thinking, Tool, ToolCall, ToolChoice};
pub use format::{Format, Prompt};
pub use json_only::JsonOnly;
pub use pictures::{join_parts, picture_tag};
pub use reader::{Delta, Reply, ReplyReader};
pub use turn::{Chat, Turn};
