//! What a tool's schema says of its arguments: their names, and the types that bare text lacks.

use super::literal;
use crate::chat::schema::{resolve_reference, type_name};
use crate::json::{self, Value};

/// How many schemas `$ref`, `anyOf` and their like may add to one.
const MAX_ALTERNATIVES: usize = 1024;
const MAX_DEPTH: usize = 64;

/// A place in a tool's schema.
pub struct Schema<'a> {
    root: &'a Value,
    /// The schemas that may apply here.
    alternatives: Vec<&'a Value>,
}

impl<'a> Schema<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self::among(root, vec![root])
    }

    fn among(root: &'a Value, mut all: Vec<&'a Value>) -> Self {
        let mut next = 0;
        while let Some(&schema) = all.get(next).filter(|_| all.len() < MAX_ALTERNATIVES) {
            all.extend(schema["$ref"].as_str().and_then(|path| resolve_reference(root, path)));
            all.extend(["anyOf", "oneOf", "allOf"].iter().flat_map(|key| schema[*key].items()));
            next += 1;
        }
        Self { root, alternatives: all }
    }

    fn descend(&self, child: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        Self::among(self.root, self.alternatives.iter().copied().filter_map(child).collect())
    }

    pub fn member(&self, key: &str) -> Self {
        self.descend(|schema| schema["properties"].get(key).or(schema.get("additionalProperties")))
    }

    pub fn item(&self, index: usize) -> Self {
        self.descend(|list| list["prefixItems"].items().get(index).or(list.get("items")))
    }

    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        let members = self.alternatives.iter().flat_map(|schema| schema["properties"].members());
        members.map(|(key, _)| key.as_str())
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys().any(|known| known == key)
    }

    /// The keys that are needed whichever alternative is taken.
    pub fn required(&self) -> impl Iterator<Item = &'a str> {
        let own = self.alternatives.first().map_or(&[][..], |schema| schema["required"].items());
        own.iter().filter_map(Value::as_str)
    }

    fn types(&self) -> impl Iterator<Item = &str> {
        self.alternatives.iter().flat_map(|schema| {
            let named = schema["type"].items().iter().chain([&schema["type"]]);
            let listed = schema["enum"].items().iter().chain(schema.get("const"));
            named.filter_map(Value::as_str).chain(listed.map(|value| -> &str { type_name(value) }))
        })
    }

    /// Whether the schema names this type, or lists a value of it.
    pub fn names(&self, kind: &str) -> bool {
        self.types().any(|name| name == kind)
    }

    fn names_type_of(&self, value: &Value) -> bool {
        let is_whole = value.as_f64().is_some_and(|number| number.fract() == 0.0);
        self.names(type_name(value)) || (is_whole && self.names("integer"))
    }

    fn excludes_text(&self) -> bool {
        let is_open = |schema: &&Value| schema.as_object() == Some(&[]) || **schema == true.into();
        self.types().next().is_some()
            && !self.names("string")
            && !self.alternatives.iter().any(is_open)
    }

    /// Text that stood bare between tags. It is JSON if it can be, unless the schema asks for a
    /// string and not for that.
    pub fn read(&self, raw: &str) -> Value {
        let parsed = match raw.trim() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            text => json::parse(text).ok(),
        };
        let is_meant = |value: &Value| {
            value.as_str().is_none() && (!self.names("string") || self.names_type_of(value))
        };
        parsed.filter(is_meant).unwrap_or_else(|| raw.into())
    }

    /// Gives a value the type that the schema asks for, where it plainly spells one. A value of
    /// a type that the schema allows is never changed.
    pub fn conform(&self, value: Value, depth: usize) -> Value {
        match value {
            _ if depth > MAX_DEPTH || self.alternatives.is_empty() => value,
            Value::String(text) if self.excludes_text() => {
                let spelt = match text.trim() {
                    "" if self.names("array") => Some(Value::Array(Vec::new())),
                    "" if self.names("object") => Some(Value::Object(Vec::new())),
                    "" => Some(Value::Null),
                    text => text.parse().ok().map(Value::Int).or_else(|| literal::whole(text)),
                };
                let spelt = spelt.filter(|value| value.as_str() != Some(text.trim()));
                let spelt = spelt.map(|value| self.conform(value, depth + 1));
                spelt.filter(|value| self.names_type_of(value)).unwrap_or(Value::String(text))
            }
            Value::Int(_) | Value::BigInt(_)
                if self.names("string") && !self.names_type_of(&value) =>
            {
                value.to_string().into()
            }
            Value::Array(items) => {
                let conform = |(index, item)| self.item(index).conform(item, depth + 1);
                items.into_iter().enumerate().map(conform).collect()
            }
            Value::Object(members) => {
                let conform = |(key, value): (String, Value)| {
                    let schema = self.member(&key);
                    let value = schema.conform(value, depth + 1);
                    // A number or a flag that was left blank is one that was not given.
                    let is_blank = value.as_str().is_some_and(|text| text.trim().is_empty());
                    (!is_blank || !schema.excludes_text()).then_some((key, value))
                };
                Value::Object(members.into_iter().filter_map(conform).collect())
            }
            _ => value,
        }
    }
}
