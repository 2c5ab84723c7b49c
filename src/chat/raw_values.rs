//! Arguments that are not JSON: bare text whose type only the tool's schema tells, MiniMax's
//! nested elements, and Gemma's notation.

use super::calls::Cursor;
use super::conversation::Tool;
use super::schema::{resolve_reference, type_name};
use crate::json::{self, Value};

const MAX_DEPTH: usize = 64;
/// How many schemas `$ref`, `anyOf` and their like may add to one.
const MAX_ALTERNATIVES: usize = 64;

/// A place in a tool's schema.
#[derive(Clone, Copy)]
pub struct Schema<'a> {
    root: &'a Value,
    here: &'a Value,
}

impl<'a> Schema<'a> {
    pub fn of(name: &str, tools: &'a [Tool]) -> Self {
        let tool = tools.iter().find(|tool| tool.name == name.trim());
        let root = tool.map_or(&Value::Null, |tool| &tool.parameters);
        Self { root, here: root }
    }

    /// This schema and those that it refers to or chooses among.
    fn alternatives(self) -> Vec<&'a Value> {
        let mut all = vec![self.here];
        for index in 0..MAX_ALTERNATIVES {
            let Some(&schema) = all.get(index) else { break };
            all.extend(schema["$ref"].as_str().and_then(|path| resolve_reference(self.root, path)));
            all.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|key| schema[*key].items()));
        }
        all
    }

    fn descend(self, child: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        Self {
            here: self.alternatives().into_iter().find_map(child).unwrap_or(&Value::Null),
            ..self
        }
    }

    pub fn member(self, key: &str) -> Self {
        self.descend(|schema| schema["properties"].get(key).or(schema.get("additionalProperties")))
    }

    /// Whether the schema names this type, or lists a value of it.
    fn names(self, kind: &str) -> bool {
        self.alternatives().into_iter().any(|schema| {
            let mut types = schema["type"].items().iter().chain([&schema["type"]]);
            let mut listed = schema["enum"].items().iter().chain(schema.get("const"));
            types.any(|name| name.as_str() == Some(kind)) || listed.any(|v| type_name(v) == kind)
        })
    }

    /// JSON if the text is JSON, unless the schema asks for a string and not for that.
    pub fn read(self, raw: &str) -> Value {
        let parsed = match raw.trim() {
            "True" => Value::Bool(true),
            "False" => Value::Bool(false),
            "None" => Value::Null,
            "" if self.names("string") => return raw.into(),
            "" if self.names("array") => Value::Array(Vec::new()),
            "" if self.names("object") => Value::Object(Vec::new()),
            text => json::parse(text).unwrap_or_else(|_| raw.into()),
        };
        let named =
            self.names(type_name(&parsed)) || (parsed.as_i64().is_some() && self.names("integer"));
        if parsed.as_str().is_some() || (self.names("string") && !named) {
            raw.into()
        } else {
            parsed
        }
    }
}

pub fn object_of(members: Vec<(&str, Value)>) -> Value {
    members.into_iter().fold(Value::Object(Vec::new()), |all, (key, value)| all.with(key, value))
}

/// MiniMax's elements, up to the first closing tag that is not theirs.
pub fn elements<'a>(
    rest: &mut Cursor<'a>,
    schema: Schema,
    depth: usize,
) -> Option<Vec<(&'a str, Value)>> {
    const TAG: &str = "]<]minimax[>[<";
    let is_list = |schema: Schema| !schema.names("object") || schema.names("array");
    let mut members = Vec::new();
    while depth < MAX_DEPTH && !Cursor(rest.0).eat(&format!("{TAG}/")) && rest.eat(TAG) {
        let key = rest.until(">")?;
        let schema = match key {
            "item" if depth > 0 && is_list(schema) => schema.descend(|list| list.get("items")),
            _ => schema.member(key),
        };
        let children = elements(rest, schema, depth + 1)?;
        let raw = rest.until(&format!("{TAG}/{key}>"))?;
        let value = if children.is_empty() {
            schema.read(raw)
        } else if is_list(schema) && children.iter().all(|(key, _)| *key == "item") {
            children.into_iter().map(|(_, item)| item).collect()
        } else {
            object_of(children)
        };
        members.push((key, value));
    }
    Some(members)
}

/// Like JSON, but keys are bare and strings are raw between two markers.
pub fn gemma(rest: &mut Cursor, depth: usize) -> Option<Value> {
    const QUOTE: &str = "<|\"|>";
    if depth > MAX_DEPTH {
        return None;
    }
    if rest.eat(QUOTE) {
        return Some(rest.until(QUOTE)?.into());
    }
    if rest.eat("{") {
        let mut members = Vec::new();
        while !rest.eat("}") {
            let key = match [QUOTE, "\""].into_iter().find(|quote| rest.eat(quote)) {
                Some(quote) => rest.until(quote).filter(|_| rest.eat(":"))?,
                None => rest.until(":")?.trim(),
            };
            members.push((key, gemma(rest, depth + 1)?));
            rest.eat(",");
        }
        return Some(object_of(members));
    }
    if rest.eat("[") {
        let mut items = Vec::new();
        while !rest.eat("]") {
            items.push(gemma(rest, depth + 1)?);
            rest.eat(",");
        }
        return Some(Value::Array(items));
    }
    let words = [("None", Value::Null), ("True", true.into()), ("False", false.into())];
    if let Some((_, value)) = words.into_iter().find(|(word, _)| rest.eat(word)) {
        return Some(value);
    }
    let (value, len) = json::parse_prefix(rest.0).ok()?;
    rest.0 = &rest.0[len..];
    Some(value)
}
