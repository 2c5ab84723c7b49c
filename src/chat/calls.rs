//! Reads the text between the markers that open and close a tool call, in each family's syntax.
//! `None` means that it is not a call, or not yet a whole one.

use super::conversation::{Tool, ToolCall};
use super::raw_values::{self, Schema};
use crate::json::{self, Style, Value, object};

pub type ReadCalls = fn(&str, &[Tool]) -> Option<Vec<ToolCall>>;

/// A call has no id yet unless the model gave it one.
fn call(name: &str, arguments: Value) -> Option<Vec<ToolCall>> {
    let name = name.trim();
    let is_name = !name.is_empty() && !name.contains(['<', '>', '{', '"', '\n']);
    let arguments = arguments.as_object().map(|_| Style::SPACED.format(&arguments))?;
    is_name.then(|| vec![ToolCall { id: String::new(), name: name.into(), arguments }])
}

fn json_prefix(text: &str) -> Option<Value> {
    json::parse_prefix(text.trim_start()).ok().map(|(value, _)| value)
}

/// The text that is left to read. White space between tags is free.
pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn eat(&mut self, tag: &str) -> bool {
        self.expect(tag).is_some()
    }

    pub fn expect(&mut self, tag: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(tag)?;
        Some(())
    }

    /// What comes before `tag`, exactly. Moves past the tag.
    pub fn until(&mut self, tag: &str) -> Option<&'a str> {
        let before;
        (before, self.0) = self.0.split_once(tag)?;
        Some(before)
    }

    /// The value of an attribute.
    fn quoted(&mut self, name: &str) -> Option<&'a str> {
        self.expect(name)?;
        self.expect("=\"")?;
        self.until("\"")
    }

    pub fn end(&self) -> Option<()> {
        self.0.trim().is_empty().then_some(())
    }
}

/// An object with the name and the arguments, or a list of them.
pub fn json(text: &str, _: &[Tool]) -> Option<Vec<ToolCall>> {
    let one = |value: &Value| {
        let given = ["arguments", "args", "parameters"].iter().find_map(|key| value.get(key));
        let arguments = match given {
            None | Some(Value::Null) => object! {},
            Some(Value::String(text)) => json::parse(text).ok()?,
            Some(arguments) => arguments.clone(),
        };
        call(value["name"].as_str()?, arguments)?.pop()
    };
    match json_prefix(text)? {
        Value::Array(items) if !items.is_empty() => items.iter().map(one).collect(),
        value => Some(vec![one(&value)?]),
    }
}

pub fn qwen_xml(text: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
    let mut rest = Cursor(text);
    if !rest.eat("<function=") {
        return json(text, tools);
    }
    let name = rest.until(">")?;
    let (schema, mut arguments) = (Schema::of(name, tools), object! {});
    while rest.eat("<parameter=") {
        let (key, raw) = (rest.until(">")?, rest.until("</parameter>")?);
        let raw = raw.strip_prefix('\n').unwrap_or(raw);
        arguments.set(key, schema.member(key).read(raw.strip_suffix('\n').unwrap_or(raw)));
    }
    rest.eat("</function>");
    rest.end()?;
    call(name, arguments)
}

/// GLM, Laguna and Hy3, whose tags may carry a suffix.
pub fn key_value_tags(text: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
    let (name, tags) = text.split_at(text.find('<').unwrap_or(text.len()));
    let (schema, mut arguments) = (Schema::of(name, tools), object! {});
    let mut rest = Cursor(tags);
    if rest.eat("<tool_sep") {
        rest.until(">")?;
    }
    while rest.eat("<arg_key") {
        let suffix = rest.until(">")?;
        let key = rest.until(&format!("</arg_key{suffix}>"))?.trim();
        rest.expect(&format!("<arg_value{suffix}>"))?;
        let raw = rest.until(&format!("</arg_value{suffix}>"))?;
        arguments.set(key, schema.member(key).read(raw));
    }
    rest.end()?;
    call(name, arguments)
}

/// A value whose tag says whether it is a raw string.
fn declared(raw: &str, is_string: bool) -> Value {
    json::parse(raw).ok().filter(|_| !is_string).unwrap_or_else(|| raw.into())
}

pub fn dsml(text: &str, _: &[Tool]) -> Option<Vec<ToolCall>> {
    let (mut rest, mut arguments) = (Cursor(text), object! {});
    let name = rest.quoted("name")?;
    rest.expect(">")?;
    while rest.eat("<｜DSML｜parameter") {
        let (key, is_string) = (rest.quoted("name")?, rest.quoted("string") == Some("true"));
        rest.expect(">")?;
        arguments.set(key, declared(rest.until("</｜DSML｜parameter>")?, is_string));
    }
    rest.end()?;
    call(name, arguments)
}

/// The name is inside the id, `functions.NAME:N`, which the template wants back unchanged.
pub fn kimi_k2(text: &str, _: &[Tool]) -> Option<Vec<ToolCall>> {
    let (id, arguments) = text.split_once("<|tool_call_argument_begin|>")?;
    let name = id.trim().strip_prefix("functions.").unwrap_or(id);
    let mut calls =
        call(name.rsplit_once(':').map_or(name, |(name, _)| name), json_prefix(arguments)?)?;
    calls[0].id = id.trim().into();
    Some(calls)
}

pub fn kimi_k3(text: &str, _: &[Tool]) -> Option<Vec<ToolCall>> {
    let unescaped = |text: &str| text.replace("&quot;", "\"").replace("&amp;", "&");
    let (mut rest, mut arguments) = (Cursor(text), object! {});
    let name = unescaped(rest.quoted("tool")?);
    rest.until("<|sep|>")?;
    if rest.eat("<|open|>json") {
        rest.until("<|sep|>")?;
        arguments = json_prefix(rest.until("<|close|>json<|sep|>")?)?;
    }
    while rest.eat("<|open|>argument") {
        let (key, is_string) = (rest.quoted("key")?, rest.quoted("type") == Some("string"));
        rest.expect("<|sep|>")?;
        arguments
            .set(&unescaped(key), declared(rest.until("<|close|>argument<|sep|>")?, is_string));
    }
    rest.end()?;
    call(&name, arguments)
}

pub fn minimax(text: &str, tools: &[Tool]) -> Option<Vec<ToolCall>> {
    let mut rest = Cursor(text);
    let name = rest.quoted("name")?;
    rest.expect(">")?;
    let members = raw_values::elements(&mut rest, Schema::of(name, tools), 0)?;
    rest.end()?;
    call(name, raw_values::object_of(members))
}

pub fn gemma(text: &str, _: &[Tool]) -> Option<Vec<ToolCall>> {
    let mut rest = Cursor(text);
    rest.expect("call:")?;
    let name;
    (name, rest.0) = rest.0.split_at(rest.0.find('{')?);
    let arguments = raw_values::gemma(&mut rest, 0)?;
    rest.end()?;
    call(name, arguments)
}

/// The text starts with the message's header.
pub fn harmony(text: &str, _: &[Tool]) -> Option<Vec<ToolCall>> {
    let (header, arguments) = text.split_once("<|message|>")?;
    let recipient = header.split_once("to=")?.1.split([' ', '<', '\n']).next()?;
    call(recipient.strip_prefix("functions.").unwrap_or(recipient), json_prefix(arguments)?)
}
