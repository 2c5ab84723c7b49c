//! OpenAI's `/v1/chat/completions`.

use super::{Ask, Field, Input, Step, Writer, common, tool_results};
use crate::chat::{Message, Role, Tool, ToolCall};
use crate::json::{Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Block, Ending, Events, Kind, Reply};

pub fn read(request: &Field) -> Outcome<Ask> {
    request.at("functions").refuse("send 'tools' instead")?;
    if request.value["modalities"].items().iter().any(|kind| kind.as_str() != Some("text")) {
        return Err(request.at("modalities").unsupported("this server writes only text"));
    }
    request.at("audio").refuse("this server writes only text")?;
    request.at("web_search_options").refuse("this server does not search the web")?;
    let messages = common::history(&request.at("messages"))?.map(|field| message(&field));
    let conversation = common::conversation(
        request,
        messages.collect::<Outcome<_>>()?,
        common::tools(&request.at("tools"), tool)?,
        common::schema(request, &request.at("response_format"))?,
    )?;
    let alternatives = common::alternatives(&request.at("top_logprobs"))?.unwrap_or(0);
    let is_scored = request.at("logprobs").flag()?.unwrap_or(alternatives > 0);
    Ok(Ask {
        input: Input::Chat(conversation),
        max_tokens_key: "max_completion_tokens",
        logprobs: is_scored.then_some(alternatives),
        writer: Box::new(ChatWriter { envelope: Envelope::new(request, "chatcmpl")?, is_scored }),
    })
}

fn message(field: &Field) -> Outcome<Message> {
    let text = |field: Field| field.text_or_empty();
    let call = |call: Field| {
        let function = call.at("function");
        let arguments = common::json_text(&function.at("arguments"));
        Ok(ToolCall { id: text(call.at("id"))?, name: text(function.at("name"))?, arguments })
    };
    // Ollama's place for pictures. Ignored, it would get an answer about nothing.
    field.at("images").refuse("put each picture in `content`, as an `image_url` part")?;
    let role = common::role(field)?;
    let content = common::content(field, role)?;
    Ok(Message {
        role,
        content: if role == Role::Tool {
            tool_results::text(&content)
        } else {
            common::text(&content)?
        },
        reasoning: text(field.at("reasoning_content").or(field.at("reasoning")))?,
        calls: field.at("tool_calls").items()?.map(call).collect::<Outcome<_>>()?,
        call_id: text(field.at("tool_call_id"))?,
        name: text(field.at("name"))?,
    })
}

fn tool(field: &Field) -> Outcome<Option<Tool>> {
    match field.at("type").text()? {
        None | Some("function") => common::function(&field.at("function"), "parameters").map(Some),
        Some(kind) => Err(field.unsupported(format!("its type is {kind}, not function"))),
    }
}

/// What chat and text completions put around their choice.
pub struct Envelope {
    id_prefix: &'static str,
    includes_usage: bool,
}

impl Envelope {
    pub fn new(request: &Field, id_prefix: &'static str) -> Outcome<Self> {
        let includes_usage = request.at("stream_options").at("include_usage").flag()? == Some(true);
        Ok(Self { id_prefix, includes_usage })
    }

    /// A choice that has ended has its finish reason, and the last to end has usage and timings.
    pub fn wrap(&self, object: &str, choice: Value, reply: &Reply) -> Value {
        let reason = reply.ending.as_ref().map(|ending| match ending {
            Ending::Natural | Ending::StopString(_) => "stop",
            Ending::Calls => "tool_calls",
            Ending::Length | Ending::ContextFull => "length",
        });
        let wrapped = object! {
            "id": format!("{}-{}", self.id_prefix, reply.id),
            "object": object,
            "created": reply.created,
            "model": &reply.model,
            "choices": [object! {"index": reply.index}.merged(choice).with("finish_reason", reason)],
        };
        let Some(counts) = &reply.totals else { return wrapped };
        let usage = object! {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.generated,
            "total_tokens": counts.prompt + counts.generated,
            "prompt_tokens_details": object! {"cached_tokens": counts.cached},
            "completion_tokens_details": object! {"reasoning_tokens": counts.reasoning},
        };
        wrapped.with("usage", usage).with("timings", counts.timings())
    }

    /// Usage comes once: in a chunk of its own if it was asked for, and else with the last choice.
    pub fn end_choice(&self, last: Value, reply: &Reply, events: &mut Events) {
        if reply.totals.is_none() {
            return events.data(last);
        } else if self.includes_usage {
            events.data(last.clone().with("usage", Value::Null));
            events.data(last.with("choices", Value::Array(Vec::new())));
        } else {
            events.data(last);
        }
        events.data("[DONE]");
    }

    pub fn fail_stream(error: Value, events: &mut Events) {
        events.data(error);
        events.data("[DONE]");
    }
}

struct ChatWriter {
    envelope: Envelope,
    is_scored: bool,
}

impl ChatWriter {
    fn wrap(&self, object: &str, choice: Value, reply: &Reply) -> Value {
        let scored = reply.unsent_logprobs();
        let logprobs = (!scored.is_empty() || self.is_scored && choice.get("message").is_some())
            .then(|| object! {"content": common::logprobs_json(scored), "refusal": Value::Null});
        self.envelope.wrap(object, choice.with("logprobs", logprobs), reply)
    }
}

impl Writer for ChatWriter {
    fn has_choices(&self) -> bool {
        true
    }

    fn whole(&self, reply: &Reply) -> Value {
        let calls: Vec<Value> = reply.blocks.iter().filter_map(call).collect();
        let content = reply.joined(&Kind::Text).or(calls.is_empty().then(String::new));
        let mut message = object! {"role": "assistant", "content": content};
        if let Some(reasoning) = reply.joined(&Kind::Reasoning) {
            message.set("reasoning_content", reasoning);
        }
        if !calls.is_empty() {
            message.set("tool_calls", calls);
        }
        self.wrap("chat.completion", object! {"message": message}, reply)
    }

    fn stream(&mut self, step: Step, reply: &Reply, events: &mut Events) {
        let chunk = |delta| self.wrap("chat.completion.chunk", object! {"delta": delta}, reply);
        match (step, reply.blocks.last()) {
            (Step::Started, _) => events.data(chunk(object! {"role": "assistant", "content": ""})),
            (Step::Delta(text), Some(block)) => events.data(chunk(match call(block) {
                Some(call) => {
                    let index = reply.blocks.iter().filter(|block| block.is_call()).count() - 1;
                    object! {"tool_calls": [object! {"index": index}.merged(call)]}
                }
                None if block.kind == Kind::Reasoning => object! {"reasoning_content": text},
                None => object! {"content": text},
            })),
            (Step::End, _) => self.envelope.end_choice(chunk(object! {}), reply, events),
            (Step::Failed(refusal), _) => Envelope::fail_stream(refusal.for_openai(), events),
            _ => {}
        }
    }
}

fn call(block: &Block) -> Option<Value> {
    let Kind::Call { id, name } = &block.kind else { return None };
    let function = object! {"name": name, "arguments": &block.text};
    Some(object! {"id": id, "type": "function", "function": function})
}
