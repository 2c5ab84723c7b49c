//! Tools that the client runs, and whose schema their type implies. Only the vendors' own models
//! know those by heart, so ours are shown them as functions.

use super::{Field, common};
use crate::chat::{Message, Role, Tool, ToolCall};
use crate::json::{self, Value, object};
use crate::server::refusal::Outcome;

/// The first version of the text editor that has no `undo_edit`, and the first with `insert_text`.
const EDITOR_VERSIONS: [&str; 2] = ["20250429", "20250728"];

/// One of OpenAI's, whose calls and results are items of types of their own.
#[derive(Clone, Copy, PartialEq)]
pub struct ItemTool {
    pub name: &'static str,
    /// The member of a call's item that holds the arguments.
    key: &'static str,
}

const ITEM_TOOLS: [ItemTool; 3] = [
    ItemTool { name: "shell", key: "action" },
    ItemTool { name: "local_shell", key: "action" },
    ItemTool { name: "apply_patch", key: "operation" },
];

fn function(kind: &str, name: &str) -> Tool {
    let all = json::parse(include_str!("implied_tools.json")).expect("the definitions are JSON");
    let known = &all[kind];
    let required = known["required"].items().to_vec();
    Tool {
        name: name.into(),
        description: known["description"].as_str().unwrap_or_default().into(),
        parameters: object! {"type": "object", "properties": &known["properties"], "required": required},
        is_in_history: false,
    }
}

/// Refuses a tool that the client would run, but that only its vendor's models can use.
pub fn refuse_computer(field: &Field) -> Outcome<()> {
    match field.at("type").text()? {
        Some(kind) if kind.starts_with("computer") => Err(field.unsupported(format!(
            "its type is {kind}, which needs a model that was trained on it"
        ))),
        _ => Ok(()),
    }
}

/// None for a tool that only Anthropic's service could run.
pub fn anthropic(field: &Field) -> Outcome<Option<Tool>> {
    refuse_computer(field)?;
    let versioned = field.at("type").required_text()?.rsplit_once('_');
    let Some((kind @ ("bash" | "text_editor" | "memory"), version)) = versioned else {
        return common::refuse_own_tool(field).map(|()| None);
    };
    let mut tool = function(kind, field.at("name").required_text()?);
    if kind == "text_editor" && version < EDITOR_VERSIONS[1] {
        let members = tool.parameters["properties"].members().iter();
        let mut properties =
            Value::Object(members.filter(|(key, _)| key != "insert_text").cloned().collect());
        let about = "For str_replace: what takes its place. For insert: the text.";
        properties.set("new_str", object! {"type": "string", "description": about});
        if version < EDITOR_VERSIONS[0] {
            let commands = ["view", "create", "str_replace", "insert", "undo_edit"];
            properties.set("command", object! {"type": "string", "enum": commands});
        }
        tool.parameters.set("properties", properties);
    }
    Ok(Some(tool))
}

impl ItemTool {
    pub fn named(name: &str) -> Option<Self> {
        ITEM_TOOLS.into_iter().find(|tool| tool.name == name)
    }

    /// None for a shell in one of OpenAI's containers.
    pub fn function(self, field: &Field) -> Outcome<Option<Tool>> {
        let is_local = matches!(field.at("environment").at("type").text()?, None | Some("local"));
        Ok(is_local.then(|| function(self.name, self.name)))
    }

    /// The item of a call, but for its ids and status.
    pub fn item(self, arguments: &str) -> Value {
        let given = json::parse(arguments).unwrap_or_default();
        let none = || Value::Array(Vec::new());
        // What the clients' types require, should the model leave it out.
        let least = match self.name {
            "shell" => {
                object! {"commands": none(), "timeout_ms": Value::Null, "max_output_length": Value::Null}
            }
            "local_shell" => object! {"type": "exec", "command": none(), "env": object! {}},
            _ if given["type"].as_str() == Some("delete_file") => object! {},
            _ => object! {"diff": ""},
        };
        let mut arguments = least.merged(given);
        if let Some(line) = arguments["commands"].as_str() {
            arguments.set("commands", Value::from([line]));
        } else if let Some(line) = arguments["command"].as_str() {
            arguments.set("command", Value::from(["sh", "-c", line]));
        }
        object! {"type": format!("{}_call", self.name)}.with(self.key, arguments)
    }
}

/// The call in an item of the history, if it is one to such a tool.
pub fn call(kind: &str, item: &Field) -> Outcome<Option<ToolCall>> {
    let Some(tool) = kind.strip_suffix("_call").and_then(ItemTool::named) else { return Ok(None) };
    // Without what `item` added, it is what the model wrote, and the prompt can be reused.
    let is_added = |(key, value): &(String, Value)| {
        value.is_null() || *value == object! {} || (key == "type" && value.as_str() == Some("exec"))
    };
    let members = item.at(tool.key).members()?.iter().filter(|member| !is_added(member));
    let arguments = Value::Object(members.cloned().collect()).to_string();
    Ok(Some(ToolCall {
        id: item.at("call_id").text_or_empty()?,
        name: tool.name.into(),
        arguments,
    }))
}

/// The result in an item of the history, if it is one of such a tool.
pub fn result(kind: &str, item: &Field) -> Outcome<Option<Message>> {
    if kind.strip_suffix("_call_output").and_then(ItemTool::named).is_none() {
        return Ok(None);
    }
    let output = item.at("output");
    let text = match (output.value, item.at("status").text()?) {
        (Value::Array(_), _) => {
            output.items()?.map(|run| shell_output(&run)).collect::<Outcome<Vec<_>>>()?.join("\n\n")
        }
        (_, Some("failed")) => format!("Error: {}", output.text()?.unwrap_or("it failed.")),
        _ => output.text()?.unwrap_or("Done.").into(),
    };
    let call_id = item.at("call_id").or(item.at("id")).text_or_empty()?;
    Ok(Some(Message { call_id, ..Message::new(Role::Tool, text) }))
}

fn shell_output(run: &Field) -> Outcome<String> {
    let mut text = match run.value["outcome"]["exit_code"].as_i64() {
        Some(status) => format!("Exit status {status}"),
        None => "Timed out".into(),
    };
    for stream in ["stdout", "stderr"] {
        if let Some(output) = run.at(stream).text()?.filter(|output| !output.is_empty()) {
            text += &format!("\n{stream}:\n{output}");
        }
    }
    Ok(text)
}
