//! Turns values into text as Python's `str`, `repr` and `json.dumps` do.

use std::fmt::{self, Write};
use std::rc::Rc;

use super::budget;
use super::text::{Text, Writer};
use super::value::{ListKind, Value};
use crate::error::Result;
use crate::json::{self, Style};

impl Value {
    pub fn print(&self, out: &mut Text) -> Result<()> {
        match self {
            Self::Undefined(_) => Ok(()),
            Self::Str(text) => out.push(text),
            _ => self.print_repr(out),
        }
    }

    pub fn to_text(&self) -> Result<Rc<Text>> {
        if let Self::Str(text) = self {
            return Ok(text.clone());
        }
        let mut text = Text::new("", false)?;
        self.print(&mut text)?;
        Ok(Rc::new(text))
    }

    pub fn print_repr(&self, text: &mut Text) -> Result<()> {
        Writer { text, foreign: self.has_foreign() }.run(|out| repr(self, out))
    }

    pub fn to_json_text(&self, style: Style) -> Result<Text> {
        budget::make_room(self.weight())?;
        let value = self.to_json()?;
        let mut text = Text::new("", false)?;
        Writer { text: &mut text, foreign: self.has_foreign() }
            .run(|out| style.write(out, &value))?;
        Ok(text)
    }
}

fn repr(value: &Value, out: &mut dyn Write) -> fmt::Result {
    let separator = |index| if index == 0 { "" } else { ", " };
    match value {
        Value::Undefined(_) => out.write_str("Undefined"),
        Value::None => out.write_str("None"),
        Value::Bool(flag) => out.write_str(if *flag { "True" } else { "False" }),
        Value::Int(n) => write!(out, "{n}"),
        Value::BigInt(digits) => out.write_str(digits),
        Value::Float(x) => json::write_float(out, *x),
        Value::Str(text) => quote(text, out),
        Value::List(items, kind) => {
            let tuple = *kind == ListKind::Tuple;
            out.write_char(if tuple { '(' } else { '[' })?;
            for (index, item) in items.iter().enumerate() {
                out.write_str(separator(index))?;
                repr(item, out)?;
            }
            out.write_str(match items.len() {
                1 if tuple => ",)",
                _ if tuple => ")",
                _ => "]",
            })
        }
        Value::Dict(entries) => {
            out.write_char('{')?;
            for (index, (key, value)) in entries.iter().enumerate() {
                out.write_str(separator(index))?;
                repr(key, out)?;
                out.write_str(": ")?;
                repr(value, out)?;
            }
            out.write_char('}')
        }
        _ => write!(out, "<{}>", value.kind()),
    }
}

fn quote(text: &str, out: &mut dyn Write) -> fmt::Result {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.write_char(quote)?;
    for c in text.chars() {
        match (c, u32::from(c)) {
            ('\n' | '\r' | '\t' | '\\', _) => write!(out, "{}", c.escape_default())?,
            _ if c == quote => write!(out, "\\{c}")?,
            _ if is_printable(c) => out.write_char(c)?,
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}")?,
            (_, code @ ..0x10000) => write!(out, "\\u{code:04x}")?,
            (_, code) => write!(out, "\\U{code:08x}")?,
        }
    }
    out.write_char(quote)
}

/// Rust draws the same line as Python, except that it escapes a combining mark at the start.
fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~') || format!(" {c}").escape_debug().count() == 2
}
