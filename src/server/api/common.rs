//! The parts of a request that the APIs spell alike.

use std::collections::HashSet;

use super::Field;
use super::implied_tools::ItemTool;
use super::toolbox::flat_name;
use crate::chat::{Conversation, Effort, Message, Role, Thinking, Tool, ToolChoice, join_parts};
use crate::json::{self, Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Candidate, Scored};

const MAX_MESSAGES: usize = 100_000;
const MAX_TOOLS: usize = 1024;
const MAX_ALTERNATIVES: i64 = 20;
/// Where OpenAI, Anthropic and MCP put a tool's schema.
const SCHEMA_KEYS: [&str; 3] = ["parameters", "input_schema", "inputSchema"];
/// Goes before a tool that a message brings in.
pub const NEW_TOOL: &str = "You can now call this tool:";

/// A count of tokens, where -1 is no limit.
pub fn limit(field: &Field) -> Outcome<Option<usize>> {
    Ok(field.integer(-1..=i64::MAX)?.and_then(|count| count.try_into().ok()))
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

/// A message's `content`. Were a misspelt one taken as empty, the model would answer about nothing.
pub fn content<'a>(message: &Field<'a>, role: Role) -> Outcome<Field<'a>> {
    let content = message.at("content");
    match role {
        Role::User if content.is_absent() => Err(content.invalid("is required")),
        Role::System | Role::Tool => message.spelt("content"),
        _ => Ok(content),
    }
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
            parts.collect::<Outcome<_>>().map(join_parts)
        }
        Value::Object(_) => read(content),
        _ => content.text_or_empty(),
    }
}

pub fn text_part<'a>(part: &Field<'a>) -> Outcome<&'a str> {
    if let Some(text) = part.value.as_str() {
        return Ok(text);
    }
    let is_plain = part.at("type").is_absent() && is_only_text(part.value);
    match if is_plain { "text" } else { part.at("type").required_text()? } {
        "refusal" => part.at("refusal").required_text(),
        kind if kind == "text" || kind.ends_with("_text") => part.at("text").required_text(),
        kind => Err(part.unsupported(format!(
            "its type is {kind}, and this server reads only text and pictures"
        ))),
    }
}

/// Whether nothing is lost if a part is read as its `text`.
pub fn is_only_text(part: &Value) -> bool {
    part.members().iter().all(|(key, _)| matches!(&**key, "type" | "text" | "cache_control"))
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

/// Refuses a tool of a type that we do not know, if its name and schema show it to be the client's own.
pub fn refuse_own_tool(tool: &Field) -> Outcome<()> {
    let lacks = |key: &str| tool.at(key).is_absent();
    if lacks("function") && (lacks("name") || SCHEMA_KEYS.into_iter().all(lacks)) {
        return Ok(());
    }
    Err(tool.at("type").invalid("must be function, or left out, for a tool with its own schema"))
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
    // In another API's spelling, the schema would be dropped and the tool called with nothing.
    let others = SCHEMA_KEYS.iter().map(|key| function.at(key));
    let parameters = others.fold(function.at(schema_key), Field::or);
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
        let implied = tool["type"].as_str().and_then(ItemTool::named).map(|tool| tool.name);
        let name = tool["function"]["name"].as_str().or(tool["name"].as_str()).or(implied)?;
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

/// The schema that `format` asks for, or chat's field, or one of llama.cpp's and vLLM's.
pub fn schema(request: &Field, format: &Field) -> Outcome<Option<Value>> {
    const DIFFERS: &str = "differs from the request's other schema; send only one";
    // JSON mode beside a schema is that schema.
    let (of_chat, any_object) = (request.at("response_format"), object! {"type": "object"});
    let mut schema = match (schema_of_format(format)?, schema_of_format(&of_chat)?) {
        (Some(mode), Some(other)) | (Some(other), Some(mode)) if mode == any_object => Some(other),
        (Some(own), Some(other)) if own != other => return Err(of_chat.invalid(DIFFERS)),
        (own, other) => own.or(other),
    };
    let structured = request.at("structured_outputs").at("json");
    for field in [request.at("json_schema"), request.at("guided_json"), structured] {
        let given = match field.value {
            Value::Null => continue,
            Value::String(text) => json::parse(text).map_err(|_| field.invalid("is not JSON"))?,
            // Some clients wrap it as `response_format` does.
            wrapper if wrapper["name"].as_str().is_some() && wrapper.get("schema").is_some() => {
                wrapper["schema"].clone()
            }
            given => given.clone(),
        };
        if schema.is_some_and(|other| other != given && other != any_object) {
            return Err(field.invalid(DIFFERS));
        }
        schema = Some(given);
    }
    Ok(schema)
}

fn schema_of_format(format: &Field) -> Outcome<Option<Value>> {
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

/// Whether a request switches reasoning on or off in so many words.
pub fn thinking_switch(request: &Field) -> Outcome<Option<bool>> {
    let thinking = request.at("thinking");
    let switch = thinking.at("type").text()?.map(|kind| kind != "disabled");
    let flag = request.at("reasoning").at("enabled").or(request.at("enable_thinking")).flag()?;
    Ok(switch.or(flag).or(thinking.value.as_bool()))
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
        .or(request.at("thinking_budget_tokens"))
        .or(request.at("thinking_token_budget"))
        .or(request.at("thinking_budget"))
        .or(request.at("reasoning_budget"));
    Ok(Thinking {
        enabled: thinking_switch(request)?,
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
        pictures: Vec::new(),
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
