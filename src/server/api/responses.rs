//! OpenAI's `/v1/responses`, where each request carries its whole history or refers to its items.

use std::collections::HashMap;
use std::sync::Arc;

use super::toolbox::{Form, Origin, SEARCH, Toolbox, flat_name};
use super::{Ask, Field, Input, Items, Step, Writer, common, implied_tools, tool_results};
use crate::chat::{Message, Role, ToolCall};
use crate::json::{self, Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Block, Events, Kind, Reply};

const STATELESS: &str = "this server stores no responses, so send the whole history in 'input'";
/// What one request's references may stand for, which is as much as its body could hold.
const MAX_REFERRED_BYTES: usize = 8 << 20;
const LOGPROBS: &str = "message.output_text.logprobs";

pub fn read(request: &Field, items: &Arc<Items>) -> Outcome<Ask> {
    for key in ["previous_response_id", "conversation", "prompt"] {
        request.at(key).refuse(STATELESS)?;
    }
    if request.at("background").flag()? == Some(true) {
        return Err(request.at("background").unsupported("stream the response instead"));
    }
    let instructions = request.at("instructions").text()?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text)));
    let mut toolbox = Toolbox::default();
    toolbox.list(&request.at("tools"))?;
    match request.value["input"].as_str() {
        Some(text) => messages.push(Message::new(Role::User, text)),
        None => {
            let mut referred_bytes = 0;
            for item in common::history(&request.at("input"))? {
                let referred = referred_item(&item, items, &mut referred_bytes)?;
                add_item(
                    &referred.as_ref().map_or(item, Field::root),
                    &mut messages,
                    &mut toolbox,
                )?;
            }
        }
    }
    let Toolbox { tools, origins } = toolbox;
    let schema = common::schema(request, &request.at("text").at("format"))?;
    let is_included = request.value["include"].items().contains(&LOGPROBS.into());
    let alternatives = common::alternatives(&request.at("top_logprobs"))?;
    let items = (request.at("store").flag()? != Some(false)).then(|| Arc::clone(items));
    Ok(Ask {
        input: Input::Chat(common::conversation(request, messages, tools, schema)?),
        max_tokens_key: "max_output_tokens",
        logprobs: is_included.then_some(alternatives.unwrap_or(0)),
        writer: Box::new(ResponseWriter::new(request.value, origins, items)),
    })
}

/// What `item` stands for, if it is a reference. One may leave out its type.
fn referred_item(item: &Field, items: &Items, bytes: &mut usize) -> Outcome<Option<Value>> {
    let id = item.at("id");
    let is_bare = item.at("role").is_absent() && !id.is_absent();
    if !item.at("type").text()?.map_or(is_bare, |kind| kind == "item_reference") {
        return Ok(None);
    }
    let (referred, size) = items.find(id.required_text()?).ok_or_else(|| {
        id.invalid("names an item that this server does not hold; send the item itself, as clients do when 'store' is false")
    })?;
    *bytes += size;
    if *bytes > MAX_REFERRED_BYTES {
        let limit = MAX_REFERRED_BYTES >> 20;
        return Err(id.invalid(format!("takes the items referred to past {limit} MiB")));
    }
    Ok(Some(referred))
}

fn add_item(item: &Field, messages: &mut Vec<Message>, toolbox: &mut Toolbox) -> Outcome<()> {
    let text = |key| item.at(key).text_or_empty();
    match item.at("type").text()?.unwrap_or("message") {
        "message" => {
            let role = common::role(item)?;
            let content = common::text(&common::content(item, role)?)?;
            match role {
                Role::Assistant => assistant(messages, |m| m.content.is_empty()).content = content,
                _ => messages.push(Message::new(role, content)),
            }
        }
        "agent_message" => {
            // Only OpenAI's service encrypts. This is what a model here wrote to another agent.
            let read = |part: &Field| match part.at("encrypted_content").text()? {
                Some(text) => Ok(text.into()),
                None => common::text_part(part).map(String::from),
            };
            messages.push(Message::new(Role::User, common::text_by(&item.at("content"), read)?));
        }
        "reasoning" => {
            let key = if item.value["content"].items().is_empty() { "summary" } else { "content" };
            let reasoning = common::text(&item.at(key))?;
            assistant(messages, |m| m.content.is_empty() && m.calls.is_empty()).reasoning +=
                &reasoning;
        }
        kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
            let name = match kind {
                "tool_search_call" => SEARCH.into(),
                _ => flat_name(item.at("namespace").text()?, &text("name")?),
            };
            let arguments = match kind {
                "custom_tool_call" => object! {"input": text("input")?}.to_string(),
                _ => common::json_text(&item.at("arguments")),
            };
            let call = ToolCall { id: text("call_id")?, name, arguments };
            assistant(messages, |_| true).calls.push(call);
        }
        "function_call_output" | "custom_tool_call_output" => {
            let result = Message::new(Role::Tool, tool_results::text(&item.spelt("output")?));
            messages.push(Message { call_id: text("call_id")?, ..result });
        }
        "tool_search_output" => {
            let result = Message::new(Role::Tool, toolbox.announce(&item.at("tools"))?);
            messages.push(Message { call_id: text("call_id")?, ..result });
        }
        "additional_tools" if toolbox.tools.is_empty() => toolbox.list(&item.at("tools"))?,
        "additional_tools" => {
            messages.push(Message::new(Role::System, toolbox.announce(&item.at("tools"))?))
        }
        kind => match (implied_tools::call(kind, item)?, implied_tools::result(kind, item)?) {
            (Some(call), _) => assistant(messages, |_| true).calls.push(call),
            (_, Some(result)) => messages.push(result),
            _ => return Err(item.unsupported(format!("its type is {kind}"))),
        },
    }
    Ok(())
}

/// One turn's reasoning, text and calls arrive as separate items, and are one message to a model.
fn assistant(messages: &mut Vec<Message>, has_room: fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && has_room(last)) {
        messages.push(Message::new(Role::Assistant, ""));
    }
    messages.last_mut().expect("there is a message by now")
}

struct ResponseWriter {
    /// The settings that a response repeats.
    echo: Value,
    origins: HashMap<String, Origin>,
    /// Where finished items go, unless the client wants none stored.
    items: Option<Arc<Items>>,
}

impl ResponseWriter {
    fn new(request: &Value, origins: HashMap<String, Origin>, items: Option<Arc<Items>>) -> Self {
        let mut echo = object! {
            "instructions": Value::Null,
            "max_output_tokens": Value::Null,
            "metadata": object! {},
            "parallel_tool_calls": true,
            "reasoning": Value::Null,
            "temperature": Value::Null,
            "text": object! {"format": object! {"type": "text"}},
            "tool_choice": "auto",
            "tools": Value::Array(Vec::new()),
            "top_p": Value::Null,
        };
        for (key, value) in request.members() {
            if echo.get(key).is_some() && !value.is_null() {
                echo.set(key, value);
            }
        }
        Self { echo, origins, items }
    }

    /// Only the last block can be open. One that has no text yet has no part either.
    fn item(&self, block: &Block, reply: &Reply, is_open: bool) -> Value {
        let has_part = !block.text.is_empty();
        let content = Value::from_iter(has_part.then(|| part(block, reply)));
        let item = match &block.kind {
            Kind::Reasoning => {
                let summary = Value::from_iter(has_part.then(|| summary_part(block)));
                object! {"type": "reasoning", "summary": summary, "content": content}
            }
            Kind::Text => object! {"type": "message", "role": "assistant", "content": content},
            Kind::Call { id, name } => {
                let call = object! {"call_id": id};
                match self.form(name) {
                    Form::Function => (call.merged(self.names(name)))
                        .merged(object! {"type": "function_call", "arguments": &block.text}),
                    Form::Custom => (call.merged(self.names(name)))
                        .merged(object! {"type": "custom_tool_call", "input": custom_input(block)}),
                    Form::Implied(tool) => call.merged(tool.item(&block.text)),
                    Form::Search => call.merged(object! {
                        "type": "tool_search_call",
                        "execution": "client",
                        "arguments": json::parse(&block.text).unwrap_or(object! {}),
                    }),
                }
            }
        };
        let is_last = reply.blocks.last().is_some_and(|last| last.id == block.id);
        let status = match is_last {
            true if is_open => "in_progress",
            // A call is delivered only when whole.
            true if reply.is_cut() && !block.is_call() => "incomplete",
            _ => "completed",
        };
        object! {"id": item_id(block), "status": status}.merged(item)
    }

    /// Before the client hears that the item is done, since it may refer to it at once.
    fn keep(&self, block: &Block, reply: &Reply) {
        let Some(items) = &self.items else { return };
        let item = match block.kind {
            Kind::Text => object! {"role": "assistant", "content": &block.text},
            Kind::Reasoning => object! {"type": "reasoning", "summary": [summary_part(block)]},
            Kind::Call { .. } => self.item(block, reply, false),
        };
        items.keep(&item_id(block), &item);
    }

    fn form(&self, name: &str) -> Form {
        self.origins.get(name).map_or(Form::Function, |origin| origin.form)
    }

    fn names(&self, name: &str) -> Value {
        self.origins.get(name).map_or_else(|| object! {"name": name}, |origin| origin.names.clone())
    }

    fn stream_block(&self, step: Step, block: &Block, reply: &Reply, events: &mut Events) {
        let index = object! {"output_index": reply.blocks.len() - 1};
        let mut place = index.clone().with("item_id", item_id(block));
        if !block.is_call() {
            place.set("content_index", 0);
        }
        let is_open = !matches!(step, Step::Close);
        let whole_item = || index.clone().with("item", self.item(block, reply, is_open));
        let (subject, key) = match &block.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call { name, .. } => match (self.form(name), step) {
                (Form::Function, _) => ("function_call_arguments", "arguments"),
                (Form::Custom, _) => ("custom_tool_call_input", "input"),
                // These have no events of their own, and the second is not valid without arguments.
                (Form::Search, Step::Open) | (Form::Implied(_), Step::Delta(_)) => {
                    return emit(events, "output_item.added", whole_item());
                }
                (Form::Search | Form::Implied(_), Step::Close) => {
                    return emit(events, "output_item.done", whole_item());
                }
                (Form::Search | Form::Implied(_), _) => return,
            },
        };
        let with_text = |name: &str, text: &str| match &block.kind {
            Kind::Call { .. } if key == "input" => place.clone().with(name, custom_input(block)),
            Kind::Call { name: tool, .. } => {
                place.clone().with(name, text).merged(self.names(tool))
            }
            Kind::Reasoning => place.clone().with(name, text),
            Kind::Text => place.clone().with(name, text).with(
                "logprobs",
                common::logprobs_json(match step {
                    Step::Delta(_) => reply.unsent_logprobs(),
                    _ => &reply.logprobs[block.logprobs.clone()],
                }),
            ),
        };
        let whole_part = || place.clone().with("part", part(block, reply));
        match step {
            Step::Open => {
                emit(events, "output_item.added", whole_item());
                if !block.is_call() {
                    emit(events, "content_part.added", whole_part());
                }
                stream_summary(step, block, &index, events);
            }
            Step::Delta(text) => {
                emit(events, &format!("{subject}.delta"), with_text("delta", text));
                stream_summary(step, block, &index, events);
            }
            _ => {
                emit(events, &format!("{subject}.done"), with_text(key, &block.text));
                if !block.is_call() {
                    emit(events, "content_part.done", whole_part());
                }
                stream_summary(step, block, &index, events);
                emit(events, "output_item.done", whole_item());
            }
        }
    }
}

impl Writer for ResponseWriter {
    fn whole(&self, reply: &Reply) -> Value {
        let counts = &reply.counts;
        let usage = object! {
            "input_tokens": counts.prompt,
            "input_tokens_details": object! {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": object! {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.generated,
        };
        if reply.ending.is_some() {
            reply.blocks.iter().for_each(|block| self.keep(block, reply));
        }
        let item = |block| self.item(block, reply, reply.ending.is_none());
        let response = object! {
            "id": format!("resp_{}", reply.id),
            "object": "response",
            "created_at": reply.created,
            "model": &reply.model,
            "status": status(reply),
            "error": Value::Null,
            "incomplete_details": reply.is_cut().then(|| object! {"reason": "max_output_tokens"}),
            "output": reply.blocks.iter().map(item).collect::<Value>(),
            "usage": reply.ending.is_some().then_some(usage),
            "store": false,
        };
        response.merged(self.echo.clone())
    }

    fn stream(&mut self, step: Step, reply: &Reply, events: &mut Events) {
        let whole = || object! {"response": self.whole(reply)};
        match (step, reply.blocks.last()) {
            (Step::Queued, _) => emit(events, "created", whole()),
            // Some clients time out unless they get events, and a long call is silent until whole.
            // They take this event's output for all that there is so far.
            (Step::Started | Step::Heartbeat, _) => emit(events, "in_progress", whole()),
            (Step::Open | Step::Delta(_) | Step::Close, Some(block)) => {
                if matches!(step, Step::Close) {
                    self.keep(block, reply);
                }
                self.stream_block(step, block, reply, events);
            }
            (Step::End, _) => emit(events, status(reply), whole()),
            (Step::Failed(refusal), _) => {
                let error = object! {"code": "server_error", "message": &refusal.message};
                let response = self.whole(reply).with("status", "failed").with("error", error);
                emit(events, "failed", object! {"response": response});
            }
            _ => {}
        }
    }
}

/// Some clients read reasoning only from a summary, so the whole of it is its own summary.
fn summary_part(block: &Block) -> Value {
    object! {"type": "summary_text", "text": &block.text}
}

fn stream_summary(step: Step, block: &Block, index: &Value, events: &mut Events) {
    let mut tell = |name: &str, key: &str, value: Value| {
        let place = index.clone().with("item_id", item_id(block)).with("summary_index", 0);
        emit(events, &format!("reasoning_summary_{name}"), place.with(key, value));
    };
    match step {
        _ if block.kind != Kind::Reasoning => {}
        Step::Open => tell("part.added", "part", summary_part(block)),
        Step::Delta(text) => tell("text.delta", "delta", text.into()),
        _ => {
            tell("text.done", "text", block.text.as_str().into());
            tell("part.done", "part", summary_part(block));
        }
    }
}

fn emit(events: &mut Events, name: &str, members: Value) {
    events.typed(&format!("response.{name}"), members.with("sequence_number", events.count));
}

fn status(reply: &Reply) -> &'static str {
    match reply.ending {
        None => "in_progress",
        Some(_) if reply.is_cut() => "incomplete",
        Some(_) => "completed",
    }
}

fn item_id(block: &Block) -> String {
    let prefix = match block.kind {
        Kind::Reasoning => "rs",
        Kind::Text => "msg",
        Kind::Call { .. } => "fc",
    };
    format!("{prefix}_{}", block.id)
}

fn part(block: &Block, reply: &Reply) -> Value {
    if block.kind == Kind::Reasoning {
        return object! {"type": "reasoning_text", "text": &block.text};
    }
    object! {
        "type": "output_text",
        "text": &block.text,
        "annotations": Value::Array(Vec::new()),
        "logprobs": common::logprobs_json(&reply.logprobs[block.logprobs.clone()]),
    }
}

fn custom_input(block: &Block) -> String {
    let arguments = json::parse(&block.text).unwrap_or_default();
    arguments["input"].as_str().unwrap_or_default().into()
}
