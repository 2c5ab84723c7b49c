//! Python's `%` operator and `str.format`.

use super::arguments::Arguments;
use super::budget;
use super::operators::item;
use super::text::Text;
use super::value::{ListKind, Value};
use crate::error::{Error, Result, fail};

/// Digits after the point. A float has no more.
const MAX_PRECISION: usize = 1100;

#[derive(Default)]
struct Spec {
    fill: Option<char>,
    /// `<`, `>`, `^`, or `=` for padding between the sign and the digits.
    align: Option<char>,
    sign: Option<char>,
    width: usize,
    thousands: bool,
    precision: Option<usize>,
    kind: Option<char>,
}

pub fn percent(pattern: &Text, operand: &Value) -> Result<Text> {
    let mut values = match operand {
        Value::List(items, ListKind::Tuple) => items.iter(),
        _ => std::slice::from_ref(operand).iter(),
    };
    let mut out = Text::new("", false)?;
    let mut rest: &str = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        out.push_part(pattern, before)?;
        rest = after;
        let mut named = None;
        if let Some((key, after)) = rest.strip_prefix('(').and_then(|rest| rest.split_once(')')) {
            (named, rest) = (item(operand, &Value::string(key)?)?, after);
        }
        let mut spec = Spec { align: Some('>'), ..Spec::default() };
        while let Some(flag) = take(&mut rest, "-+ 0") {
            match flag {
                '-' => (spec.fill, spec.align) = (None, Some('<')),
                '0' if spec.align != Some('<') => (spec.fill, spec.align) = (Some('0'), Some('=')),
                '0' => {}
                _ => spec.sign = Some(flag),
            }
        }
        spec.read_sizes(&mut rest);
        spec.kind = take(&mut rest, "%srdiufFeEgGxXoc");
        match spec.kind {
            None => fail!("a % format is malformed"),
            Some('%') => out.push_str("%")?,
            Some(_) => match named.as_ref().or_else(|| values.next()) {
                Some(value) => spec.write(value, &mut out)?,
                None => fail!("not enough arguments for a % format"),
            },
        }
    }
    if values.next().is_some()
        && !matches!(operand, Value::Dict(_) | Value::List(_, ListKind::List))
    {
        fail!("too many arguments for a % format");
    }
    out.push_part(pattern, rest)?;
    Ok(out)
}

pub fn braces(pattern: &Text, arguments: &Arguments) -> Result<Text> {
    let mut out = Text::new("", false)?;
    let mut automatic = arguments.positional.iter();
    let mut rest: &str = pattern;
    while let Some(at) = rest.find(['{', '}']) {
        let doubled = rest.as_bytes().get(at + 1) == Some(&rest.as_bytes()[at]);
        out.push_part(pattern, &rest[..at + usize::from(doubled)])?;
        if doubled {
            rest = &rest[at + 2..];
            continue;
        }
        let field = rest[at..].strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let Some((field, after)) = field else { fail!("a format has an unmatched brace") };
        rest = after;
        let (field, spec) = field.split_once(':').unwrap_or((field, ""));
        let (field, conversion) = field.split_once('!').unwrap_or((field, ""));
        let mut path = field.split(['.', '[']).map(|key| key.trim_end_matches(']'));
        let mut value = match path.next().unwrap_or_default() {
            "" => automatic.next(),
            name => arguments.get(name.parse().unwrap_or(usize::MAX), name),
        }
        .cloned();
        for key in path {
            let key = key.parse().map_or_else(|_| Value::string(key), |n| Ok(Value::Int(n)))?;
            value = value.map_or(Ok(None), |value| item(&value, &key))?;
        }
        let value = value.ok_or_else(|| Error::new(format!("nothing to format as {{{field}}}")))?;
        let mut spec = Spec::from_braces(spec);
        spec.kind = conversion.chars().next().or(spec.kind);
        spec.write(&value, &mut out)?;
    }
    out.push_part(pattern, rest)?;
    Ok(out)
}

/// Pads a text to `width` characters, with the text at `align`: `<`, `>`, `^` or `=`.
pub fn pad(text: &Text, width: usize, fill: char, align: char, out: &mut Text) -> Result<()> {
    let missing = width.saturating_sub(text.chars().count());
    budget::make_room(missing.saturating_mul(fill.len_utf8()))?;
    let before = match align {
        '<' => 0,
        '^' => missing / 2,
        _ => missing,
    };
    let (sign, body) = text.split_at(usize::from(align == '=' && text.starts_with(['-', '+'])));
    out.push_str(sign)?;
    out.push_str(&fill.to_string().repeat(before))?;
    out.push_part(text, body)?;
    out.push_str(&fill.to_string().repeat(missing - before))
}

fn take(rest: &mut &str, choices: &str) -> Option<char> {
    let first = rest.chars().next().filter(|c| choices.contains(*c))?;
    *rest = &rest[1..];
    Some(first)
}

fn take_number(rest: &mut &str) -> usize {
    std::iter::from_fn(|| take(rest, "0123456789")?.to_digit(10))
        .fold(0, |n: usize, digit| n.saturating_mul(10).saturating_add(digit as usize))
}

impl Spec {
    fn from_braces(mut rest: &str) -> Self {
        let mut spec = Self::default();
        let mut letters = rest.chars();
        if let Some(fill) =
            letters.next().filter(|_| letters.as_str().starts_with(['<', '>', '^', '=']))
        {
            (spec.fill, rest) = (Some(fill), letters.as_str());
        }
        spec.align = take(&mut rest, "<>^=");
        spec.sign = take(&mut rest, "+- ").filter(|sign| *sign != '-');
        if take(&mut rest, "0").is_some() {
            (spec.fill, spec.align) = (spec.fill.or(Some('0')), spec.align.or(Some('=')));
        }
        spec.read_sizes(&mut rest);
        spec.kind = rest.chars().next();
        spec
    }

    fn read_sizes(&mut self, rest: &mut &str) {
        self.width = take_number(rest);
        self.thousands = take(rest, ",").is_some();
        self.precision = take(rest, ".").map(|_| take_number(rest));
    }

    fn write(&self, value: &Value, out: &mut Text) -> Result<()> {
        let numeric = matches!(value, Value::Int(_) | Value::Float(_));
        let mut text = Text::default();
        match self.kind {
            Some('r') => value.print_repr(&mut text)?,
            Some('c') if numeric => match u32::try_from(value.int()?).ok().and_then(char::from_u32)
            {
                Some(letter) => text.push_str(&letter.to_string())?,
                None => fail!("no character has that code"),
            },
            Some('s' | 'c') | None if !numeric || self.kind.is_some() => {
                let whole = value.to_text()?;
                let cut = self.precision.and_then(|len| whole.char_indices().nth(len));
                text.push_part(&whole, &whole[..cut.map_or(whole.len(), |(at, _)| at)])?;
            }
            _ => text.push_str(&self.number(value)?)?,
        }
        let align = self.align.unwrap_or(if numeric { '>' } else { '<' });
        pad(&text, self.width, self.fill.unwrap_or(' '), align, out)
    }

    fn number(&self, value: &Value) -> Result<String> {
        let size = value.float()?.abs();
        let whole = value.as_int().map_or(size as u64, i64::unsigned_abs);
        let precision = self.precision.unwrap_or(6).min(MAX_PRECISION);
        let mut digits = match self.kind.map(|kind| kind.to_ascii_lowercase()) {
            None if self.precision.is_none() => value.to_text()?.trim_start_matches('-').into(),
            Some('d' | 'i' | 'u') => whole.to_string(),
            Some('x') => format!("{whole:x}"),
            Some('o') => format!("{whole:o}"),
            Some('b') => format!("{whole:b}"),
            Some('f') => format!("{size:.precision$}"),
            Some('%') => format!("{:.precision$}%", size * 100.0),
            Some('e') => {
                let (mantissa, exponent) = scientific(size, precision);
                format!("{mantissa}e{exponent:+03}")
            }
            Some('g') | None => general(size, precision.max(1)),
            Some(kind) => fail!("unknown format type '{kind}'"),
        };
        if self.kind.is_some_and(|kind| kind.is_ascii_uppercase()) {
            digits.make_ascii_uppercase();
        }
        if self.thousands {
            let whole_len = digits.find(|c: char| !c.is_ascii_digit()).unwrap_or(digits.len());
            (1..whole_len).rev().skip(2).step_by(3).for_each(|at| digits.insert(at, ','));
        }
        let sign = if value.float()? < 0.0 { Some('-') } else { self.sign };
        Ok(sign.into_iter().chain(digits.chars()).collect())
    }
}

fn scientific(size: f64, precision: usize) -> (String, i64) {
    let text = format!("{size:.precision$e}");
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (mantissa.into(), exponent.parse().unwrap_or(0))
}

fn general(size: f64, significant: usize) -> String {
    let trim = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let (mantissa, exponent) = scientific(size, significant - 1);
    match usize::try_from(significant as i64 - 1 - exponent) {
        Ok(decimals) if exponent >= -4 => trim(&format!("{size:.decimals$}")),
        _ => format!("{}e{exponent:+03}", trim(&mantissa)),
    }
}
