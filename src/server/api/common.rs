//! The parts of a request that the APIs spell alike.

use std::collections::HashSet;

use super::toolbox::flat_name;
use super::{Ask, Decoding, Field};
use crate::chat::{Conversation, Effort, Message, Role, Thinking, Tool, ToolChoice};
use crate::engine::Sampling;
use crate::json::{Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Candidate, Scored};

const MAX_MESSAGES: usize = 100_000;
const MAX_TOOLS: usize = 1024;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_ALTERNATIVES: i64 = 20;
/// Goes before a tool that a message brings in.
pub const NEW_TOOL: &str = "You can now call this tool:";
const ANY: std::ops::RangeInclusive<i64> = i64::MIN..=i64::MAX;

impl Decoding {
    /// Settings of llama.cpp's and vLLM's servers are read too, as their clients send them.
    pub fn read(request: &Field, ask: &Ask, defaults: &Sampling, tokens: usize) -> Outcome<Self> {
        for choices in [request.at("n"), request.at("best_of")] {
            if choices.integer(1..=i64::MAX)?.is_some_and(|count| count > 1) {
                return Err(choices.unsupported("send a request for each choice"));
            }
        }
        request.at("grammar").refuse("give a JSON schema instead")?;
        let number =
            |key, range, default| request.at(key).number(range).map(|n| n.unwrap_or(default));
        let repeat_penalty = request.at("repeat_penalty").or(request.at("repetition_penalty"));
        let top_k = request.at("top_k").integer(-1..=i64::MAX)?;
        let sampling = Sampling {
            temperature: number("temperature", 0.0..=100.0, defaults.temperature)?,
            top_k: top_k.map_or(defaults.top_k, |count| count.max(0) as usize),
            top_p: number("top_p", 0.0..=1.0, defaults.top_p)?,
            min_p: number("min_p", 0.0..=1.0, defaults.min_p)?,
            seed: match request.at("seed").integer(ANY)? {
                None | Some(-1) => defaults.seed,
                Some(seed) => Some(seed as u64),
            },
            presence_penalty: number("presence_penalty", -2.0..=2.0, defaults.presence_penalty)?,
            frequency_penalty: number("frequency_penalty", -2.0..=2.0, defaults.frequency_penalty)?,
            repeat_penalty: repeat_penalty.number(0.01..=10.0)?.unwrap_or(defaults.repeat_penalty),
            logit_bias: logit_bias(&request.at("logit_bias"), tokens)?,
        };
        let max_tokens = request.at(ask.max_tokens_key).or(request.at("max_tokens"));
        Ok(Self {
            max_tokens: limit(&max_tokens)?.unwrap_or(usize::MAX),
            sampling,
            stop: stop_strings(&request.at("stop").or(request.at("stop_sequences")))?,
            logprobs: ask.logprobs,
            ignore_end: request.at("ignore_eos").flag()?.unwrap_or(false),
        })
    }
}

/// A count of tokens, where -1 is no limit.
pub fn limit(field: &Field) -> Outcome<Option<usize>> {
    Ok(field.integer(-1..=i64::MAX)?.and_then(|count| count.try_into().ok()))
}

fn logit_bias(field: &Field, tokens: usize) -> Outcome<Vec<(u32, f32)>> {
    let read = |(id, bias): &(String, Value)| {
        let id = id.parse().ok().filter(|&id: &u32| (id as usize) < tokens);
        let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32);
        id.zip(bias).ok_or_else(|| {
            field.invalid(format!("must map token ids below {tokens} to numbers from -100 to 100"))
        })
    };
    field.members()?.iter().map(read).collect()
}

fn stop_strings(field: &Field) -> Outcome<Vec<String>> {
    let stops: Vec<&str> = match field.value {
        Value::String(stop) => vec![stop],
        _ => field.items()?.map(|stop| stop.required_text()).collect::<Outcome<_>>()?,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(
            field.invalid(format!("may hold {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"))
        );
    }
    Ok(stops.into_iter().filter(|stop| !stop.is_empty()).map(String::from).collect())
}

pub fn alternatives(field: &Field) -> Outcome<Option<usize>> {
    Ok(field.integer(0..=MAX_ALTERNATIVES)?.map(|count| count as usize))
}

/// A list of messages or items, which must not be empty.
pub fn history<'a>(field: &Field<'a>) -> Outcome<impl Iterator<Item = Field<'a>> + use<'a>> {
    let items = field.items()?;
    if !(1..=MAX_MESSAGES).contains(&items.len()) {
        return Err(field.invalid(format!("must hold from 1 to {MAX_MESSAGES} messages")));
    }
    Ok(items)
}

pub fn role(message: &Field) -> Outcome<Role> {
    let field = message.at("role");
    Role::from_name(field.required_text()?)
        .ok_or_else(|| field.invalid("must be system, developer, user, assistant or tool"))
}

/// Content that is a string, or a list of parts that are all text.
pub fn text(content: &Field) -> Outcome<String> {
    text_by(content, |part| text_part(part).map(String::from))
}

pub fn text_by(
    content: &Field,
    mut read: impl FnMut(&Field) -> Outcome<String>,
) -> Outcome<String> {
    match content.value {
        Value::Array(_) => {
            let parts = content.items()?.map(|part| read(&part));
            Ok(parts.collect::<Outcome<Vec<_>>>()?.join("\n"))
        }
        Value::Object(_) => read(content),
        _ => content.text_or_empty(),
    }
}

pub fn text_part<'a>(part: &Field<'a>) -> Outcome<&'a str> {
    if let Some(text) = part.value.as_str() {
        return Ok(text);
    }
    match part.at("type").text()?.unwrap_or("text") {
        "refusal" => part.at("refusal").required_text(),
        kind if kind.ends_with("text") => part.at("text").required_text(),
        kind => {
            Err(part.unsupported(format!("its type is {kind}, and this server reads only text")))
        }
    }
}

/// A string as it is, and anything else as JSON: arguments come both ways.
pub fn json_text(field: &Field) -> String {
    match field.value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// `read` gives none for a tool that only the API's own service could run. It is left out, so the
/// model never calls it: agents list web search whether or not they need it.
pub fn tools(field: &Field, read: fn(&Field) -> Outcome<Option<Tool>>) -> Outcome<Vec<Tool>> {
    check_tool_count(field, field.items()?.len())?;
    field.items()?.filter_map(|tool| read(&tool).transpose()).collect()
}

pub fn check_tool_count(field: &Field, count: usize) -> Outcome<()> {
    if count > MAX_TOOLS {
        return Err(field.invalid(format!("is past the limit of {MAX_TOOLS} tools")));
    }
    Ok(())
}

pub fn function(function: &Field, schema_key: &str) -> Outcome<Tool> {
    function_named(function.at("name").required_text()?, function, schema_key)
}

pub fn function_named(name: &str, function: &Field, schema_key: &str) -> Outcome<Tool> {
    let parameters = function.at(schema_key);
    parameters.members()?;
    Ok(Tool {
        name: name.into(),
        description: function.at("description").text_or_empty()?,
        parameters: parameters.value.clone(),
        is_in_history: false,
    })
}

/// Reads the choice in any API's spelling, and narrows `tools` to those that it allows.
fn tool_choice(field: &Field, tools: &mut Vec<Tool>) -> Outcome<ToolChoice> {
    let name_of = |tool: &Value| {
        let name = tool["function"]["name"].as_str().or(tool["name"].as_str())?;
        Some(flat_name(tool["namespace"].as_str(), name))
    };
    let mut mode = field.value.as_str().or(field.value["type"].as_str());
    if mode == Some("allowed_tools") {
        let choice = field.value.get("allowed_tools").unwrap_or(field.value);
        let allowed: HashSet<String> = choice["tools"].items().iter().filter_map(name_of).collect();
        tools.retain(|tool| allowed.contains(&tool.name));
        mode = choice["mode"].as_str().or(Some("auto"));
    }
    match (mode, name_of(field.value)) {
        _ if field.is_absent() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required" | "any"), _) if tools.is_empty() => Err(field.invalid("needs 'tools'")),
        (Some("required" | "any"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) if tools.iter().any(|tool| tool.name == name) => {
            Ok(ToolChoice::Named(name))
        }
        (_, Some(name)) => {
            Err(field.invalid(format!("names {name:?}, which is not a function in 'tools'")))
        }
        _ => Err(field.invalid("must be auto, none, required or a function")),
    }
}

/// The schema that a `response_format`, or its like, asks for.
pub fn schema(format: &Field) -> Outcome<Option<Value>> {
    if format.is_absent() {
        return Ok(None);
    }
    let schema = format.at("schema").or(format.at("json_schema").at("schema"));
    match format.at("type").required_text()? {
        "text" => Ok(None),
        "json_object" | "json_schema" if !schema.is_absent() => Ok(Some(schema.value.clone())),
        "json_object" => Ok(Some(object! {"type": "object"})),
        "json_schema" => Err(format.invalid("has no schema")),
        kind => {
            Err(format.unsupported(format!("its type is {kind}, not json_object or json_schema")))
        }
    }
}

fn thinking(request: &Field) -> Outcome<Thinking> {
    let (thinking, reasoning) = (request.at("thinking"), request.at("reasoning"));
    let effort = request
        .at("reasoning_effort")
        .or(reasoning.at("effort"))
        .or(request.at("output_config").at("effort"));
    let unknown = || {
        effort.invalid(format!("must be one of {}", Effort::NAMES.map(|(name, _)| name).join(", ")))
    };
    let budget = thinking
        .at("budget_tokens")
        .or(reasoning.at("max_tokens"))
        .or(request.at("thinking_budget_tokens"));
    let switch = thinking.at("type").text()?.map(|kind| kind != "disabled");
    Ok(Thinking {
        enabled: switch.or(reasoning.at("enabled").flag()?),
        effort: effort
            .text()?
            .map(|name| Effort::from_name(name).ok_or_else(unknown))
            .transpose()?,
        budget_tokens: limit(&budget)?,
    })
}

/// Adds to the messages and tools what the rest of the request says of the reply.
pub fn conversation(
    request: &Field,
    messages: Vec<Message>,
    mut tools: Vec<Tool>,
    schema: Option<Value>,
) -> Outcome<Conversation> {
    let (choice, variables) = (request.at("tool_choice"), request.at("chat_template_kwargs"));
    variables.members()?;
    Ok(Conversation {
        messages,
        tool_choice: tool_choice(&choice, &mut tools)?,
        tools,
        single_call: request.at("parallel_tool_calls").flag()? == Some(false)
            || choice.at("disable_parallel_tool_use").flag()? == Some(true),
        thinking: thinking(request)?,
        schema,
        continues: request.at("continue_final_message").flag()?.unwrap_or(false),
        variables: variables.value.clone(),
    })
}

/// Log-probabilities as chat completions and responses list them.
pub fn logprobs_json(scored: &[Scored]) -> Value {
    let entry = |candidate: &Candidate| {
        let Candidate { bytes, logprob } = candidate;
        object! {"token": candidate.text(), "logprob": *logprob, "bytes": bytes.clone()}
    };
    let with_top = |scored: &Scored| {
        entry(&scored.token)
            .with("top_logprobs", scored.alternatives.iter().map(entry).collect::<Value>())
    };
    scored.iter().map(with_top).collect()
}
