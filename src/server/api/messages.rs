//! Anthropic's `/v1/messages`.

use std::collections::HashMap;

use super::{Ask, Field, Input, Step, Writer, common, implied_tools, tool_results};
use crate::chat::{Message, Role, Tool, ToolCall, join_parts};
use crate::json::{self, Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Block, Ending, Events, Kind, Reply};

/// Claude Code starts its system prompt with a block that changes on every request. It is not meant
/// for the model, and would defeat prompt reuse.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub fn read(request: &Field) -> Outcome<Ask> {
    request.at("mcp_servers").refuse("this server calls no others")?;
    let mut messages = system(&request.at("system"))?;
    let mut tools = common::tools(&request.at("tools"), tool)?;
    let mut deferred = Deferred::among(&mut tools);
    for message in common::history(&request.at("messages"))? {
        add_message(&message, &mut messages, &mut deferred)?;
    }
    let format = request.at("output_config").at("format").or(request.at("output_format"));
    deferred.list_the_rest();
    let mut conversation =
        common::conversation(request, messages, tools, common::schema(request, &format)?)?;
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
fn add_message(field: &Field, messages: &mut Vec<Message>, deferred: &mut Deferred) -> Outcome<()> {
    let role = common::role(field)?;
    // A system message may be there only to carry settings.
    let content =
        if role == Role::System { field.at("content") } else { common::content(field, role)? };
    if content.value.items().is_empty() {
        let text = common::text(&content)?;
        if role != Role::System || !text.is_empty() {
            messages.push(Message::new(role, text));
        }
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
            Some("tool_result") => messages.push(tool_result(&block, deferred)?),
            _ => texts.push(block_text(&block, deferred)?),
        }
    }
    if role == Role::Assistant || !texts.is_empty() {
        messages.push(Message { content: join_parts(texts), ..message });
    }
    Ok(())
}

fn block_text(block: &Field, deferred: &mut Deferred) -> Outcome<String> {
    let (source, changed) = (block.at("source"), block.at("tool").at("name"));
    Ok(match block.at("type").text()? {
        Some("document") if source.value["type"].as_str() == Some("text") => {
            headed(block, source.at("data").required_text()?)
        }
        Some("document") if source.value["type"].as_str() == Some("content") => {
            headed(block, &common::text(&source.at("content"))?)
        }
        Some("search_result") => headed(block, &common::text(&block.spelt("content")?)?),
        Some("tool_reference") => deferred.announce(block.at("tool_name").required_text()?),
        Some("tool_addition") => deferred.announce(changed.required_text()?),
        Some("tool_removal") => format!("You can no longer call {}.", changed.required_text()?),
        _ => common::text_part(block)?.into(),
    })
}

/// The text of a document or search result, after what the block says about it.
fn headed(block: &Field, text: &str) -> String {
    let mut lines = String::new();
    for (key, label) in [("title", "Title"), ("source", "Source"), ("context", "Context")] {
        if let Some(value) = block.value[key].as_str() {
            lines += &format!("{label}: {value}\n");
        }
    }
    lines + text
}

fn tool_result(block: &Field, deferred: &mut Deferred) -> Outcome<Message> {
    let has_failed =
        block.at("is_error").flag()? == Some(true) || block.at("status").text()? == Some("failed");
    let mark = if has_failed { "Error: " } else { "" };
    let text = tool_results::text_by(&block.at("content"), |part| block_text(part, deferred));
    let call_id = block.at("tool_use_id").text_or_empty()?;
    Ok(Message { call_id, ..Message::new(Role::Tool, mark.to_owned() + &text) })
}

fn tool(field: &Field) -> Outcome<Option<Tool>> {
    let tool = match field.at("type").text()? {
        None | Some("custom") => Some(common::function(field, "input_schema")?),
        Some("function") => {
            Some(common::function(&field.at("function").or(field.clone()), "parameters")?)
        }
        Some(_) => implied_tools::anthropic(field)?,
    };
    let is_in_history = field.at("defer_loading").flag()? == Some(true);
    Ok(tool.map(|tool| Tool { is_in_history, ..tool }))
}

/// Tools that wait to be defined where a message first refers to them.
struct Deferred<'a>(HashMap<String, &'a mut Tool>);

impl<'a> Deferred<'a> {
    fn among(tools: &'a mut [Tool]) -> Self {
        let deferred = tools.iter_mut().filter(|tool| tool.is_in_history);
        Self(deferred.map(|tool| (tool.name.clone(), tool)).collect())
    }

    fn announce(&mut self, name: &str) -> String {
        let tool = self.0.remove(name).map_or_else(|| name.into(), |tool| tool.definition());
        format!("{} {tool}", common::NEW_TOOL)
    }

    /// We run no search that could find them later.
    fn list_the_rest(self) {
        self.0.into_values().for_each(|tool| tool.is_in_history = false);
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
        Some(Ending::ContextFull) => (Some("model_context_window_exceeded"), None),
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
