//! Writes JSON, with the choices that Python's `json.dumps` offers.

use std::fmt::{self, Write};

use super::Value;

#[derive(Clone, Copy, Debug)]
pub struct Style<'a> {
    /// One level of indentation. With it, every item gets a line of its own.
    pub indent: Option<&'a str>,
    pub item_separator: &'a str,
    pub key_separator: &'a str,
    pub sort_keys: bool,
    pub ensure_ascii: bool,
}

impl Style<'_> {
    /// `{"a":[1,2]}`, as `{}` formats a value.
    pub const COMPACT: Self = Self {
        indent: None,
        item_separator: ",",
        key_separator: ":",
        sort_keys: false,
        ensure_ascii: false,
    };
    /// `{"a": [1, 2]}`, Python's default, which models are trained on.
    pub const SPACED: Self = Self { item_separator: ", ", key_separator: ": ", ..Self::COMPACT };
    /// Indented by two spaces, as `{:#}` formats a value.
    pub const PRETTY: Self = Self { indent: Some("  "), key_separator: ": ", ..Self::COMPACT };

    pub fn format(&self, value: &Value) -> String {
        let mut text = String::new();
        self.write(&mut text, value).expect("a string takes any text");
        text
    }

    /// Infinities and NaN, which JSON lacks, are written as null.
    pub fn write(&self, out: &mut dyn Write, value: &Value) -> fmt::Result {
        self.value(out, value, 0)
    }

    fn value(&self, out: &mut dyn Write, value: &Value, depth: usize) -> fmt::Result {
        match value {
            Value::Bool(flag) => write!(out, "{flag}"),
            Value::Int(number) => write!(out, "{number}"),
            Value::BigInt(digits) => out.write_str(digits),
            Value::Float(number) if number.is_finite() => write_float(out, *number),
            Value::Null | Value::Float(_) => out.write_str("null"),
            Value::String(text) => self.string(out, text),
            Value::Array(items) => self
                .list(out, ['[', ']'], items, depth, |out, item| self.value(out, item, depth + 1)),
            Value::Object(members) => {
                let mut members: Vec<_> = members.iter().collect();
                if self.sort_keys {
                    members.sort_by_key(|(key, _)| key);
                }
                self.list(out, ['{', '}'], &members, depth, |out, (key, member)| {
                    self.string(out, key)?;
                    out.write_str(self.key_separator)?;
                    self.value(out, member, depth + 1)
                })
            }
        }
    }

    fn list<T>(
        &self,
        out: &mut dyn Write,
        [open, close]: [char; 2],
        items: &[T],
        depth: usize,
        write_item: impl Fn(&mut dyn Write, &T) -> fmt::Result,
    ) -> fmt::Result {
        out.write_char(open)?;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.write_str(self.item_separator)?;
            }
            self.new_line(out, depth + 1)?;
            write_item(out, item)?;
        }
        if !items.is_empty() {
            self.new_line(out, depth)?;
        }
        out.write_char(close)
    }

    fn new_line(&self, out: &mut dyn Write, depth: usize) -> fmt::Result {
        let Some(indent) = self.indent else { return Ok(()) };
        out.write_char('\n')?;
        (0..depth).try_for_each(|_| out.write_str(indent))
    }

    fn string(&self, out: &mut dyn Write, text: &str) -> fmt::Result {
        out.write_char('"')?;
        for c in text.chars() {
            match c {
                '"' | '\\' => write!(out, "\\{c}")?,
                '\u{8}' => out.write_str("\\b")?,
                '\u{c}' => out.write_str("\\f")?,
                '\n' => out.write_str("\\n")?,
                '\r' => out.write_str("\\r")?,
                '\t' => out.write_str("\\t")?,
                _ if c < ' ' || (self.ensure_ascii && c > '~') => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        write!(out, "\\u{unit:04x}")?;
                    }
                }
                _ => out.write_char(c)?,
            }
        }
        out.write_char('"')
    }
}

/// Writes a float as Python's `repr` does: `1.0`, `1e-07`, `1e+16`, `inf`.
pub fn write_float(out: &mut dyn Write, number: f64) -> fmt::Result {
    // Rust's `Debug` picks the same digits, and turns to an exponent at the same sizes.
    let text = format!("{number:?}").to_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else { return out.write_str(&text) };
    let (sign, exponent) = exponent.strip_prefix('-').map_or(('+', exponent), |size| ('-', size));
    write!(out, "{digits}e{sign}{exponent:0>2}")
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let style = if f.alternate() { Style::PRETTY } else { Style::COMPACT };
        style.write(f, self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::object;

    #[test]
    fn floats_are_written_as_python_writes_them() {
        let floats = Value::from([1.0, 0.0001, 1e-5, 1e15, 1e16, -1.5e300, f64::NAN]);
        assert_eq!(
            floats.to_string(),
            "[1.0,0.0001,1e-05,1000000000000000.0,1e+16,-1.5e+300,null]"
        );
    }

    #[test]
    fn styles_match_json_dumps() {
        let value = object! {"b": ["😀"], "a": object! {}};
        assert_eq!(format!("{value:#}"), "{\n  \"b\": [\n    \"😀\"\n  ],\n  \"a\": {}\n}");
        let style = Style { sort_keys: true, ensure_ascii: true, ..Style::SPACED };
        assert_eq!(style.format(&value), r#"{"a": {}, "b": ["\ud83d\ude00"]}"#);
    }
}
