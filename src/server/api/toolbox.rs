//! The tools of `/v1/responses`, which a model sees as one flat list of functions.

use std::collections::HashMap;

use super::implied_tools::{self, ItemTool};
use super::{Field, common};
use crate::chat::Tool;
use crate::json::{Value, object};
use crate::server::refusal::Outcome;

pub const SEARCH: &str = "tool_search";
/// It is repeated in the name of each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;

#[derive(Default)]
pub struct Toolbox {
    pub tools: Vec<Tool>,
    /// By the name that the model knows.
    pub origins: HashMap<String, Origin>,
}

/// What a client needs to recognise a call.
pub struct Origin {
    pub form: Form,
    /// Its `name`, and any `namespace`.
    pub names: Value,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Function,
    /// Takes free text, which the model passes as the one argument of a function.
    Custom,
    /// The client's own search, which answers with more tools.
    Search,
    /// Its type implies its schema, and its calls are items of their own type.
    Implied(ItemTool),
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | "functions") => name.into(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

impl Toolbox {
    pub fn list(&mut self, tools: &Field) -> Outcome<()> {
        for tool in tools.items()? {
            if tool.at("type").text()? != Some("namespace") {
                self.add(&tool, None)?;
                continue;
            }
            let (name, first) = (tool.at("name"), self.tools.len());
            let namespace = name.required_text()?;
            if namespace.len() > MAX_NAMESPACE_BYTES {
                return Err(name.invalid(format!("may hold {MAX_NAMESPACE_BYTES} bytes")));
            }
            tool.at("tools").items()?.try_for_each(|member| self.add(&member, Some(namespace)))?;
            // Templates have no other place for it.
            let about = tool.at("description").text()?.filter(|about| !about.is_empty());
            if let Some((about, first)) = about.zip(self.tools.get_mut(first)) {
                first.description = format!("{about}\n\n{}", first.description);
            }
        }
        Ok(())
    }

    /// Adds tools that arrive within the history, and returns the text that defines the new ones.
    pub fn announce(&mut self, tools: &Field) -> Outcome<String> {
        let first = self.tools.len();
        self.list(tools)?;
        let define = |tool: &mut Tool| {
            tool.is_in_history = true;
            format!("{} {}", common::NEW_TOOL, tool.definition())
        };
        let lines: Vec<String> = self.tools[first..].iter_mut().map(define).collect();
        Ok(if lines.is_empty() { "There are no new tools.".into() } else { lines.join("\n") })
    }

    /// Leaves out a tool that is known already, or that only OpenAI's service could run.
    fn add(&mut self, field: &Field, namespace: Option<&str>) -> Outcome<()> {
        let (form, mut tool) = match field.at("type").text()? {
            None | Some("function") => (Form::Function, common::function(field, "parameters")?),
            Some("custom") => (Form::Custom, custom(field)?),
            Some(SEARCH) if field.at("execution").text()? == Some("client") => {
                (Form::Search, common::function_named(SEARCH, field, "parameters")?)
            }
            Some(SEARCH) => return Ok(()),
            Some(kind) => {
                implied_tools::refuse_computer(field)?;
                let Some(implied) = ItemTool::named(kind) else {
                    return common::refuse_own_tool(field);
                };
                let Some(tool) = implied.function(field)? else { return Ok(()) };
                (Form::Implied(implied), tool)
            }
        };
        let mut names = object! {"name": &tool.name};
        if let Some(namespace) = namespace {
            names.set("namespace", namespace);
        }
        tool.name = flat_name(namespace, &tool.name);
        if self.origins.insert(tool.name.clone(), Origin { form, names }).is_none() {
            self.tools.push(tool);
        }
        common::check_tool_count(field, self.tools.len())
    }
}

fn custom(field: &Field) -> Outcome<Tool> {
    let mut input = object! {"type": "string"};
    if let Some(grammar) = field.at("format").at("definition").text()? {
        input.set("description", format!("Text in this grammar:\n{grammar}"));
    }
    let properties = object! {"input": input};
    let parameters = object! {"type": "object", "properties": properties, "required": ["input"]};
    Ok(Tool { parameters, ..common::function(field, "parameters")? })
}
