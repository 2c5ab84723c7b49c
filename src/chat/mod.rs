//! Conversations: templates turn them into prompts, and parsers turn replies back into messages.

pub mod jinja;
