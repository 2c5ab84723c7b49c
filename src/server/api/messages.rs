//! Anthropic's `/v1/messages`.

use super::{Ask, Field, Input, Step, Writer, common};
use crate::chat::{Message, Role, Tool, ToolCall};
use crate::json::{self, Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Block, Ending, Events, Kind, Reply};

/// Claude Code starts its system prompt with a block that changes on every request. It is not meant
/// for the model, and would defeat prompt reuse.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub fn read(request: &Field) -> Outcome<Ask> {
    request.at("mcp_servers").refuse("this server calls no others")?;
    let mut messages = system(&request.at("system"))?;
    for message in common::history(&request.at("messages"))? {
        add_message(&message, &mut messages)?;
    }
    let format = request.at("output_config").at("format").or(request.at("output_format"));
    let tools = common::tools(&request.at("tools"), tool)?;
    let mut conversation =
        common::conversation(request, messages, tools, common::schema(&format)?)?;
    conversation.continues = true;
    // Clients of this API expect no thinking block unless they ask for one.
    conversation.thinking.enabled.get_or_insert(false);
    Ok(Ask {
        input: Input::Chat(conversation),
        max_tokens_key: "max_tokens",
        logprobs: None,
        writer: Box::new(MessageWriter),
    })
}

fn system(field: &Field) -> Outcome<Vec<Message>> {
    let blocks = match field.value {
        Value::Array(_) => field.items()?.map(|b| common::text_part(&b)).collect::<Outcome<_>>()?,
        _ => Vec::from_iter(field.text()?),
    };
    let is_billing = |text: &str| text.starts_with(BILLING_BLOCK) && text.lines().count() == 1;
    let wanted = blocks.into_iter().filter(|text| !text.is_empty() && !is_billing(text));
    Ok(wanted.map(|text| Message::new(Role::System, text)).collect())
}

/// Each tool result becomes a message of its own, ahead of the text that came with it.
fn add_message(field: &Field, messages: &mut Vec<Message>) -> Outcome<()> {
    let (role, content) = (common::role(field)?, field.at("content"));
    if content.value.items().is_empty() {
        messages.push(Message::new(role, common::text(&content)?));
        return Ok(());
    }
    let (mut message, mut texts) = (Message::new(role, ""), Vec::new());
    for block in content.items()? {
        match block.at("type").text()? {
            Some("thinking") => message.reasoning += block.at("thinking").required_text()?,
            Some("redacted_thinking") => {}
            Some("tool_use") => message.calls.push(ToolCall {
                id: block.at("id").text_or_empty()?,
                name: block.at("name").text_or_empty()?,
                arguments: common::json_text(&block.at("input")),
            }),
            Some("tool_result") => messages.push(tool_result(&block)?),
            Some("document") if block.value["source"]["type"].as_str() == Some("text") => {
                texts.push(block.at("source").at("data").required_text()?);
            }
            _ => texts.push(common::text_part(&block)?),
        }
    }
    if role == Role::Assistant || !texts.is_empty() {
        messages.push(Message { content: texts.join("\n"), ..message });
    }
    Ok(())
}

fn tool_result(block: &Field) -> Outcome<Message> {
    let mark = if block.at("is_error").flag()? == Some(true) { "Error: " } else { "" };
    let content = mark.to_owned() + &common::text(&block.at("content"))?;
    let call_id = block.at("tool_use_id").text_or_empty()?;
    Ok(Message { call_id, ..Message::new(Role::Tool, content) })
}

fn tool(field: &Field) -> Outcome<Option<Tool>> {
    match field.at("type").text()? {
        None | Some("custom") => common::function(field, "input_schema").map(Some),
        Some(_) => Ok(None),
    }
}

struct MessageWriter;

impl Writer for MessageWriter {
    fn whole(&self, reply: &Reply) -> Value {
        let message = object! {
            "id": format!("msg_{}", reply.id),
            "type": "message",
            "role": "assistant",
            "model": &reply.model,
            "content": reply.blocks.iter().map(content_block).collect::<Value>(),
        };
        message.merged(stop(reply)).with("usage", usage(reply))
    }

    fn stream(&mut self, step: Step, reply: &Reply, events: &mut Events) {
        let place = object! {"index": reply.blocks.len().saturating_sub(1)};
        match (step, reply.blocks.last()) {
            (Step::Started, _) => {
                events.typed("message_start", object! {"message": self.whole(reply)})
            }
            (Step::Heartbeat, _) if events.count > 0 => events.typed("ping", object! {}),
            (Step::Open, Some(block)) => {
                events.typed(
                    "content_block_start",
                    place.with("content_block", content_block(block)),
                );
            }
            (Step::Delta(text), Some(block)) => {
                let delta = match block.kind {
                    Kind::Reasoning => object! {"type": "thinking_delta", "thinking": text},
                    Kind::Text => object! {"type": "text_delta", "text": text},
                    Kind::Call { .. } => object! {"type": "input_json_delta", "partial_json": text},
                };
                events.typed("content_block_delta", place.with("delta", delta));
            }
            (Step::Close, Some(block)) => {
                if block.kind == Kind::Reasoning {
                    let delta = object! {"type": "signature_delta", "signature": &block.id};
                    events.typed("content_block_delta", place.clone().with("delta", delta));
                }
                events.typed("content_block_stop", place);
            }
            (Step::End, _) => {
                events
                    .typed("message_delta", object! {"delta": stop(reply), "usage": usage(reply)});
                events.typed("message_stop", object! {});
            }
            (Step::Failed(refusal), _) => events.typed("error", refusal.for_anthropic()),
            _ => {}
        }
    }
}

fn content_block(block: &Block) -> Value {
    match &block.kind {
        // Some clients drop thinking that has no signature. Ours proves nothing, and is not checked.
        Kind::Reasoning => {
            let signature = if block.text.is_empty() { "" } else { &block.id };
            object! {"type": "thinking", "thinking": &block.text, "signature": signature}
        }
        Kind::Text => object! {"type": "text", "text": &block.text},
        Kind::Call { id, name } => object! {
            "type": "tool_use",
            "id": id,
            "name": name,
            "input": json::parse(&block.text).unwrap_or(object! {}),
        },
    }
}

fn stop(reply: &Reply) -> Value {
    let (reason, sequence) = match &reply.ending {
        None => (None, None),
        Some(Ending::Natural) => (Some("end_turn"), None),
        Some(Ending::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
        Some(Ending::Calls) => (Some("tool_use"), None),
        Some(Ending::Length) => (Some("max_tokens"), None),
    };
    object! {"stop_reason": reason, "stop_sequence": sequence}
}

/// Here, unlike in OpenAI's APIs, the input leaves out what was cached.
fn usage(reply: &Reply) -> Value {
    object! {
        "input_tokens": reply.counts.prompt - reply.counts.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reply.counts.cached,
        "output_tokens": reply.counts.generated,
    }
}
