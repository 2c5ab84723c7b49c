//! A strict RFC 8259 parser, linear in its input.

use std::collections::HashMap;

use super::Value;
use crate::error::{Error, Result, ensure};

const MAX_DEPTH: usize = 128;
/// The largest published `tokenizer.json` holds under two million values.
const MAX_VALUES: usize = 8_000_000;

/// Parses a whole document, which may start with a byte-order mark.
pub fn parse(text: &str) -> Result<Value> {
    parse_at_most(text, MAX_VALUES)
}

/// [`parse`] with a tighter bound on the number of values, and so on memory.
pub fn parse_at_most(text: &str, max_values: usize) -> Result<Value> {
    // Counting costs no memory, unlike finding out while the values are built.
    ensure!(
        text.len() <= max_values || count_values(text) <= max_values,
        "more than {max_values} values"
    );
    let mut parser = Parser::new(text.strip_prefix('\u{feff}').unwrap_or(text), max_values);
    let value = parser.value(0)?;
    match parser.peek_past_space() {
        None => Ok(value),
        Some(_) => Err(parser.unexpected("the end of the text")),
    }
}

/// Exact for a valid document.
fn count_values(text: &str) -> usize {
    let (mut bytes, mut values, mut has_opened) = (text.bytes(), 1, false);
    while let Some(byte) = bytes.find(|byte| !byte.is_ascii_whitespace()) {
        values += usize::from(byte == b',' || (has_opened && !matches!(byte, b']' | b'}')));
        has_opened = matches!(byte, b'[' | b'{');
        if byte == b'"' {
            while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(b'\\') {
                bytes.next();
            }
        }
    }
    values
}

/// Parses the value at the start of `text`, and says how many bytes it took.
pub fn parse_prefix(text: &str) -> Result<(Value, usize)> {
    let mut parser = Parser::new(text, MAX_VALUES);
    Ok((parser.value(0)?, parser.at))
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    values: usize,
    max_values: usize,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, max_values: usize) -> Self {
        Self { text, at: 0, values: 0, max_values }
    }

    fn value(&mut self, depth: usize) -> Result<Value> {
        self.values += 1;
        if self.values > self.max_values {
            return Err(self.error(&format!("more than {} values", self.max_values)));
        }
        match self.peek_past_space() {
            Some(b'[' | b'{') if depth == MAX_DEPTH => {
                Err(self.error(&format!("nested more than {MAX_DEPTH} deep")))
            }
            Some(b'[') => self.list(b']', |parser| parser.value(depth + 1)).map(Value::Array),
            Some(b'{') => {
                let members = self.list(b'}', |parser| parser.member(depth + 1))?;
                Ok(Value::Object(without_repeats(members)))
            }
            Some(b'"') => self.string().map(Value::String),
            Some(b'-' | b'0'..=b'9') => self.number(),
            _ if self.eat("true") => Ok(Value::Bool(true)),
            _ if self.eat("false") => Ok(Value::Bool(false)),
            _ if self.eat("null") => Ok(Value::Null),
            _ => Err(self.unexpected("a value")),
        }
    }

    fn list<T>(&mut self, close: u8, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        self.at += 1;
        while self.peek_past_space() != Some(close) {
            if !items.is_empty() && !self.eat(",") {
                return Err(self.unexpected(&format!("',' or '{}'", char::from(close))));
            }
            items.push(item(self)?);
        }
        self.at += 1;
        items.shrink_to_fit();
        Ok(items)
    }

    fn member(&mut self, depth: usize) -> Result<(String, Value)> {
        if self.peek_past_space() != Some(b'"') {
            return Err(self.unexpected("a key in double quotes"));
        }
        let key = self.string()?;
        self.peek_past_space();
        if !self.eat(":") {
            return Err(self.unexpected("':'"));
        }
        Ok((key, self.value(depth)?))
    }

    fn string(&mut self) -> Result<String> {
        let mut string = String::new();
        self.at += 1;
        loop {
            string.push_str(self.take_while(|byte| byte >= b' ' && byte != b'"' && byte != b'\\'));
            if self.eat("\"") {
                return Ok(string);
            } else if self.eat("\\") {
                string.push(self.escape()?);
            } else {
                return Err(self.unexpected("an escape or the closing quote"));
            }
        }
    }

    fn escape(&mut self) -> Result<char> {
        let meant = match self.peek() {
            Some(byte @ (b'"' | b'\\' | b'/')) => char::from(byte),
            Some(b'b') => '\u{8}',
            Some(b'f') => '\u{c}',
            Some(b'n') => '\n',
            Some(b'r') => '\r',
            Some(b't') => '\t',
            Some(b'u') => return self.unicode_escape(),
            _ => return Err(self.unexpected("one of \" \\ / b f n r t u after a backslash")),
        };
        self.at += 1;
        Ok(meant)
    }

    /// JavaScript clients cut strings inside surrogate pairs, so a lone half becomes U+FFFD.
    fn unicode_escape(&mut self) -> Result<char> {
        self.at += 1;
        let mut code = self.hex_at(self.at).ok_or_else(|| self.unexpected("four hex digits"))?;
        self.at += 4;
        if (0xD800..0xDC00).contains(&code)
            && self.text[self.at..].starts_with("\\u")
            && let Some(low @ 0xDC00..0xE000) = self.hex_at(self.at + 2)
        {
            code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
            self.at += 6;
        }
        Ok(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER))
    }

    fn hex_at(&self, at: usize) -> Option<u32> {
        let digits = self.text.get(at..at + 4)?;
        digits.chars().try_fold(0, |code, digit| Some(code * 16 + digit.to_digit(16)?))
    }

    fn number(&mut self) -> Result<Value> {
        let start = self.at;
        self.eat("-");
        if !self.eat("0") {
            self.digits()?;
        }
        let whole_end = self.at;
        if self.eat(".") {
            self.digits()?;
        }
        if self.eat("e") || self.eat("E") {
            let _signed = self.eat("+") || self.eat("-");
            self.digits()?;
        }
        let number = &self.text[start..self.at];
        if let Ok(integer) = number.parse() {
            return Ok(Value::Int(integer));
        }
        match number.parse().ok().filter(|float: &f64| float.is_finite()) {
            Some(_) if self.at == whole_end => Ok(Value::BigInt(number.into())),
            Some(float) => Ok(Value::Float(float)),
            None => Err(self.error("the number is too large")),
        }
    }

    fn digits(&mut self) -> Result<()> {
        match self.take_while(|byte| byte.is_ascii_digit()) {
            "" => Err(self.unexpected("a digit")),
            _ => Ok(()),
        }
    }

    fn peek(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    fn peek_past_space(&mut self) -> Option<u8> {
        self.take_while(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r'));
        self.peek()
    }

    fn eat(&mut self, literal: &str) -> bool {
        let found = self.text[self.at..].starts_with(literal);
        self.at += if found { literal.len() } else { 0 };
        found
    }

    /// `wanted` must treat all bytes above 127 alike, so that no character is cut.
    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'a str {
        let rest = &self.text[self.at..];
        let len = rest.bytes().take_while(|&byte| wanted(byte)).count();
        self.at += len;
        &rest[..len]
    }

    fn unexpected(&self, expected: &str) -> Error {
        match self.text[self.at..].chars().next() {
            Some(found) => self.error(&format!("expected {expected}, found {found:?}")),
            None => self.error(&format!("expected {expected}, but the text ends")),
        }
    }

    fn error(&self, problem: &str) -> Error {
        let before = &self.text[..self.at];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
        Error::new(format!("invalid JSON at line {line}, column {column}: {problem}"))
    }
}

/// As in Python, a repeated key keeps its first place and its last value.
fn without_repeats(mut members: Vec<(String, Value)>) -> Vec<(String, Value)> {
    let mut places = HashMap::with_capacity(members.len());
    let first_places: Vec<usize> =
        members.iter().enumerate().map(|(at, (key, _))| *places.entry(key).or_insert(at)).collect();
    for (at, &first) in first_places.iter().enumerate() {
        members.swap(first, at);
    }
    let mut is_first = first_places.iter().enumerate().map(|(at, &first)| at == first);
    members.retain(|_| is_first.next() == Some(true));
    members
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::fuzz_text;

    const SAMPLE: &str = r#"{"b":[1,1.0,-2.5e-07,true,null,[],{}],"a":"é\n\"\u0001😀"}"#;

    #[test]
    fn order_and_number_kinds_survive_a_round_trip() {
        assert_eq!(parse(SAMPLE).unwrap().to_string(), SAMPLE);
    }

    #[test]
    fn a_long_integer_keeps_its_digits() {
        let text = "[18446744073709551615,-123456789012345678901234567890]";
        let value = parse(text).unwrap();
        assert_eq!((value.to_string().as_str(), value[0].as_u64()), (text, Some(u64::MAX)));
    }

    #[test]
    fn fuzzed_text_is_refused_or_survives_a_round_trip() {
        fuzz_text("json", 10_000, [SAMPLE, r#" ["\ud83d\ude00\/", -0, 1E+2] "#], |text| {
            let Ok(value) = parse(text) else { return false };
            assert_eq!(parse(&format!("{value:#}")).unwrap(), value);
            true
        });
    }

    #[test]
    fn a_repeated_key_keeps_its_first_place_and_last_value() {
        let value = parse(r#"{"a":1,"b":2,"a":3,"a":4}"#).unwrap();
        assert_eq!(value.to_string(), r#"{"a":4,"b":2}"#);
    }

    #[test]
    fn surrogate_pairs_join_and_lone_halves_are_replaced() {
        let value = parse(r#""\ud83d\ude00\ud83d\u0041\ude00""#).unwrap();
        assert_eq!(value.as_str(), Some("😀\u{fffd}A\u{fffd}"));
    }

    #[test]
    fn malformed_text_is_refused_with_its_position() {
        for text in ["[1,]", "[,1]", "{a:1}", "01", "1.", "-", "1e999", "\"\n\"", r#""\u+123""#] {
            assert!(parse(text).is_err(), "{text}");
        }
        for (cut, _) in SAMPLE.char_indices() {
            assert!(parse(&SAMPLE[..cut]).is_err(), "cut at {cut}");
        }
        let error = parse("{\n \"é\" 1}").unwrap_err().to_string();
        assert_eq!(error, "invalid JSON at line 2, column 6: expected ':', found '1'");
    }

    #[test]
    fn depth_and_size_are_bounded() {
        assert!(parse(&"[".repeat(1 << 20)).unwrap_err().to_string().contains("nested more"));
        assert_eq!(count_values(r#"{"a,[": [ ], "b\\": [[1], "\",{"]}"#), 6);
        assert!(parse_at_most("[1,2]", 3).is_ok() && parse_at_most("[1,2,3]", 3).is_err());
    }

    #[test]
    fn a_prefix_ends_where_its_value_does() {
        assert_eq!(parse_prefix(" [1] rest").unwrap(), (Value::from([1]), 4));
    }
}
