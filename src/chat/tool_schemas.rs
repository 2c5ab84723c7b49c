//! Shows a model the whole of each tool, where its template rewrites schemas in a notation of its
//! own and leaves out what that has no place for.
//!
//! References are resolved first. Then the template renders a copy in which every fact is
//! numbered, and a parameter that lost a number has its schema added to the tool's description.

use std::collections::HashSet;
use std::ops::Range;

use super::conversation::Tool;
use super::schema::resolve_reference;
use crate::json::{self, Style, Value};

const MAX_DEPTH: usize = 32;
/// How many bytes resolved references may add to a tool.
const MAX_ADDED_BYTES: usize = 16 << 10;
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// Keywords that tell a model nothing, or that every template shows.
const UNTRACED: [&str; 8] =
    ["type", "required", "nullable", "title", "$schema", "$id", "$comment", "discriminator"];
/// A template may take a parameter with such a name for the keyword.
const KEYWORDS: [&str; 9] = [
    "type",
    "description",
    "properties",
    "required",
    "nullable",
    "items",
    "enum",
    "default",
    "title",
];

/// Renders a prompt with these tools.
pub type Render<'a> = &'a dyn Fn(&[Tool]) -> Option<String>;

pub fn shows_whole_schemas(render: Render) -> bool {
    let schema = r##"{"type": "object", "$defs": {"a": {"type": "string", "enum": ["b"]}},
        "properties": {"description": {"type": "integer", "minimum": 1}, "c": {"$ref": "#/$defs/a"},
        "d": {"type": "array", "items": {"anyOf": [{"type": "object", "properties": {"e": {}}}]}}}}"##;
    let parameters = json::parse(schema).expect("the sample is JSON");
    let tools = [Tool { name: "probe".into(), parameters, ..Tool::default() }];
    left_out(&tools, render).is_some_and(|notes| notes[0].is_empty())
}

pub fn fit(tools: &[&Tool], render: Render) -> Vec<Tool> {
    let resolved = |tool: &&Tool| Tool { parameters: resolved(&tool.schema()), ..(*tool).clone() };
    let mut tools: Vec<Tool> = tools.iter().map(resolved).collect();
    for (notes, tool) in left_out(&tools, render).into_iter().flatten().zip(&mut tools) {
        tool.description += &notes;
    }
    tools
}

/// A keyword's value, with `change` applied to each schema in it. `None` if it holds no schemas.
fn map_schemas(
    keyword: &str,
    value: &Value,
    change: &mut dyn FnMut(&Value) -> Value,
) -> Option<Value> {
    match (keyword, value) {
        ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(members)) => {
            Some(Value::Object(
                members.iter().map(|(key, schema)| (key.clone(), change(schema))).collect(),
            ))
        }
        ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(schemas)) => {
            Some(schemas.iter().map(change).collect())
        }
        ("items" | "additionalProperties", Value::Object(_)) => Some(change(value)),
        _ => None,
    }
}

fn resolved(root: &Value) -> Value {
    let mut resolver = Resolver { root, open: vec!["#".into()], added_bytes: 0, is_complete: true };
    let mut schema = resolver.resolve(root, 0);
    for keyword in DEFINITIONS.into_iter().filter(|_| !resolver.is_complete) {
        root.get(keyword).inspect(|definitions| schema.set(keyword, *definitions));
    }
    schema
}

struct Resolver<'a> {
    root: &'a Value,
    /// The references that are being resolved. One that recurs stays a reference.
    open: Vec<String>,
    added_bytes: usize,
    is_complete: bool,
}

impl Resolver<'_> {
    fn resolve(&mut self, schema: &Value, depth: usize) -> Value {
        let Value::Object(members) = schema else { return schema.clone() };
        let (mut base, mut own) = (Value::Object(Vec::new()), Vec::new());
        for (keyword, value) in
            members.iter().filter(|(key, _)| !DEFINITIONS.contains(&key.as_str()))
        {
            let value = map_schemas(keyword, value, &mut |inner| self.resolve(inner, depth + 1))
                .unwrap_or_else(|| value.clone());
            let is_null = |schema: &Value| schema["type"].as_str() == Some("null");
            let meant = match (keyword.as_str(), value.items()) {
                ("$ref", _) => self.target(&value, depth),
                ("allOf" | "anyOf" | "oneOf", [only]) => Some(only.clone()),
                ("anyOf" | "oneOf", [only, null] | [null, only]) if is_null(null) => {
                    Some(only.clone().with("nullable", true))
                }
                _ => None,
            };
            // Merging would lose a keyword that both have, which matters unless it only annotates.
            let clashes = |(key, value): &(String, Value)| {
                let is_note = matches!(key.as_str(), "title" | "description" | "default");
                !is_note && key != keyword && schema.get(key).is_some_and(|own| own != value)
            };
            match meant.filter(|meant| {
                base.members().is_empty()
                    && meant.as_object().is_some_and(|members| !members.iter().any(clashes))
            }) {
                Some(meant) => base = meant,
                None => {
                    self.is_complete &= keyword != "$ref";
                    own.push((keyword.clone(), value));
                }
            }
        }
        if base.members().is_empty() { Value::Object(own) } else { base.merged(Value::Object(own)) }
    }

    fn target(&mut self, reference: &Value, depth: usize) -> Option<Value> {
        let path = reference.as_str().filter(|path| !self.open.iter().any(|open| open == path))?;
        let target = resolve_reference(self.root, path)
            .filter(|_| depth < MAX_DEPTH && self.added_bytes < MAX_ADDED_BYTES)?;
        self.added_bytes += target.to_string().len();
        self.open.push(path.into());
        let resolved = self.resolve(target, depth + 1);
        self.open.pop();
        Some(resolved)
    }
}

/// Numbers the facts of schemas.
#[derive(Default)]
struct Tracer(usize);

impl Tracer {
    fn numbered(&mut self, text: &str) -> String {
        self.0 += 1;
        format!("{text}~{}~", self.0 - 1)
    }

    fn schema(&mut self, schema: &Value) -> Value {
        let Value::Object(members) = schema else { return schema.clone() };
        Value::Object(
            members.iter().map(|(key, value)| (key.clone(), self.keyword(key, value))).collect(),
        )
    }

    fn keyword(&mut self, keyword: &str, value: &Value) -> Value {
        match (keyword, value) {
            (_, Value::Null) | ("additionalProperties", Value::Bool(_)) => value.clone(),
            _ if UNTRACED.contains(&keyword) => value.clone(),
            ("properties", Value::Object(members)) => Value::Object(
                members.iter().map(|(name, schema)| self.property(name, schema)).collect(),
            ),
            ("anyOf" | "oneOf", Value::Array(schemas)) => {
                schemas.iter().map(|schema| self.described(schema)).collect()
            }
            ("enum", Value::Array(items)) => {
                items.iter().map(|item| self.numbered(item.as_str().unwrap_or_default())).collect()
            }
            _ => map_schemas(keyword, value, &mut |inner| self.schema(inner))
                .unwrap_or_else(|| self.numbered(value.as_str().unwrap_or_default()).into()),
        }
    }

    fn property(&mut self, name: &str, schema: &Value) -> (String, Value) {
        match KEYWORDS.contains(&name) {
            true => (name.into(), self.described(schema)),
            false => (self.numbered(name), self.schema(schema)),
        }
    }

    /// For a schema whose name cannot carry a number.
    fn described(&mut self, schema: &Value) -> Value {
        self.schema(
            &schema.clone().with("description", schema["description"].as_str().unwrap_or_default()),
        )
    }
}

/// For each tool, what must be added to its description.
fn left_out(tools: &[Tool], render: Render) -> Option<Vec<String>> {
    let mut tracer = Tracer::default();
    let (mut traced, mut parts) =
        (Vec::new(), Vec::<Vec<(&str, &str, &Value, Range<usize>)>>::new());
    for tool in tools {
        let (mut keywords, mut properties, mut own) = (Vec::new(), Vec::new(), Vec::new());
        for (name, schema) in tool.parameters["properties"].members() {
            let first = tracer.0;
            properties.push(tracer.property(name, schema));
            own.push(("The parameter", name.as_str(), schema, first..tracer.0));
        }
        for (keyword, value) in
            tool.parameters.members().iter().filter(|(key, _)| key != "properties")
        {
            let first = tracer.0;
            keywords.push((keyword.clone(), tracer.keyword(keyword, value)));
            own.push(("The parameters'", keyword, value, first..tracer.0));
        }
        let parameters = Value::Object(keywords).with("properties", Value::Object(properties));
        traced.push(Tool { parameters, ..tool.clone() });
        parts.push(own);
    }
    let shown: HashSet<usize> =
        render(&traced)?.split('~').filter_map(|n| n.parse().ok()).collect();
    let note = |(what, name, value, mut numbers): (_, _, _, Range<usize>)| {
        let is_lost = numbers.any(|number| !shown.contains(&number));
        is_lost
            .then(|| format!("\n{what} `{name}`, as JSON Schema: {}", Style::SPACED.format(value)))
    };
    Some(parts.into_iter().map(|parts| parts.into_iter().filter_map(note).collect()).collect())
}
