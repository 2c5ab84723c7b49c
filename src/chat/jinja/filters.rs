//! Filters of strings, numbers and single values. `list_filters.rs` has the rest.

use super::arguments::Arguments;
use super::ast::Operator;
use super::methods::{self, capitalize_after, is_space, lines};
use super::operators::binary;
use super::renderer::Renderer;
use super::text::Text;
use super::value::{ListKind, Value};
use super::{budget, format};
use crate::error::{Result, ensure};
use crate::json::{self, Style};

impl Renderer<'_> {
    pub fn filter(&self, value: &Value, name: &str, arguments: &Arguments) -> Result<Value> {
        let fallback = |default| arguments.get(0, "default").cloned().unwrap_or(default);
        Ok(match name {
            "default" | "d" => {
                let missing =
                    value.is_undefined() || arguments.flag(1, "boolean") && !value.is_true();
                match arguments.get(0, "default_value") {
                    _ if !missing => value.clone(),
                    Some(default) => default.clone(),
                    None => Value::string("")?,
                }
            }
            "length" | "count" => value.count()?.into(),
            "string" | "safe" => Value::Str(value.to_text()?),
            "attr" => self.attribute(value, &(**arguments.required(0, "name")?.text()?).into())?,
            "tojson" => to_json(value, arguments)?.into(),
            "from_json" | "fromjson" => {
                let text = value.text()?;
                budget::make_room(text.len().saturating_mul(size_of::<json::Value>() / 2))?;
                budget::spend(text.len())?;
                Value::from_json(&json::parse(text)?, text.has_foreign())?
            }
            "pprint" => {
                let mut text = Text::new("", false)?;
                value.print_repr(&mut text)?;
                text.into()
            }
            "int" => to_int(value, arguments.int(1, "base", 10)?)?
                .map_or_else(|| fallback(Value::Int(0)), Value::Int),
            "float" => to_float(value)?.map_or_else(|| fallback(Value::Float(0.0)), Value::Float),
            "abs" if value.float()? < 0.0 => binary(&Value::Int(0), Operator::Subtract, value)?,
            "abs" => value.clone(),
            "round" => round(value, arguments)?,
            "trim" | "upper" | "lower" | "capitalize" | "center" => {
                let method = if name == "trim" { "strip" } else { name };
                methods::of_string(&*value.to_text()?, method, arguments)?
            }
            "format" => {
                let operand = match arguments.named.is_empty() {
                    true => Value::sequence(arguments.positional.clone(), ListKind::Tuple)?,
                    false => Value::dict(arguments.named_entries()?)?,
                };
                format::percent(&*value.to_text()?, &operand)?.into()
            }
            "title" | "replace" | "indent" | "truncate" | "wordcount" | "escape" | "e"
            | "forceescape" | "urlencode" => of_text(&*value.to_text()?, name, arguments)?,
            _ => self.list_filter(value, name, arguments)?,
        })
    }
}

fn of_text(text: &Text, name: &str, arguments: &Arguments) -> Result<Value> {
    budget::scan(text.len())?;
    let string = match name {
        "replace" => {
            let old = arguments.required(0, "old")?.to_text()?;
            let new = arguments.required(1, "new")?.to_text()?;
            return methods::replace(text, &old, &new, arguments.limit(2, "count")?);
        }
        "indent" => return indent(text, arguments),
        "wordcount" => {
            let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
            return Ok(words.filter(|word| !word.is_empty()).count().into());
        }
        "truncate" => truncate(text, arguments)?,
        "title" => capitalize_after(text, |c| is_space(c) || "-({[<".contains(c)),
        "urlencode" => {
            budget::spend(text.len())?;
            let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"_.-~/".contains(&byte) {
                true => char::from(byte).to_string(),
                false => format!("%{byte:02X}"),
            };
            text.bytes().map(encode).collect()
        }
        _ => {
            budget::make_room(text.len() * "&amp;".len())?;
            [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&#34;"), ("'", "&#39;")]
                .iter()
                .fold(text.to_string(), |text, (plain, escaped)| text.replace(plain, escaped))
        }
    };
    Ok(text.derive(&string)?.into())
}

/// A width in spaces, or the very string to indent with.
fn indentation(width: &Value) -> Result<Value> {
    match width {
        Value::Str(_) => Ok(width.clone()),
        _ => binary(&Value::string(" ")?, Operator::Multiply, width),
    }
}

fn indent(text: &Text, arguments: &Arguments) -> Result<Value> {
    let margin = indentation(arguments.get(0, "width").unwrap_or(&Value::Int(4)))?;
    let (first, blank) = (arguments.flag(1, "first"), arguments.flag(2, "blank"));
    let mut out = Text::new("", false)?;
    let last = (text.is_empty() || text.ends_with('\n')).then_some("");
    for (index, line) in lines(text).map(|(line, _)| line).chain(last).enumerate() {
        if index > 0 {
            out.push_str("\n")?;
        }
        if if index == 0 { first } else { blank || !line.is_empty() } {
            margin.print(&mut out)?;
        }
        out.push_part(text, line)?;
    }
    Ok(out.into())
}

fn truncate(text: &str, arguments: &Arguments) -> Result<String> {
    let length = arguments.int(0, "length", 255)?;
    let end = arguments.string(2, "end")?.unwrap_or("...");
    if text.chars().count() as i64 <= length.saturating_add(arguments.int(3, "leeway", 5)?) {
        return Ok(text.into());
    }
    let room = length.saturating_sub(end.chars().count() as i64).max(0);
    let kept: String = text.chars().take(room as usize).collect();
    let cut = kept.rfind(' ').filter(|_| !arguments.flag(1, "killwords"));
    Ok(kept[..cut.unwrap_or(kept.len())].to_owned() + end)
}

fn to_json(value: &Value, arguments: &Arguments) -> Result<Text> {
    let indent = arguments.optional(1, "indent").map(indentation).transpose()?;
    let mut style = Style {
        ensure_ascii: arguments.flag(0, "ensure_ascii"),
        sort_keys: arguments.flag(3, "sort_keys"),
        ..Style::SPACED
    };
    if let Some(indent) = &indent {
        (style.indent, style.item_separator) = (Some(&**indent.text()?), ",");
    }
    if let Some(Value::List(pair, _)) = arguments.get(2, "separators") {
        ensure!(pair.len() == 2, "tojson takes two separators");
        (style.item_separator, style.key_separator) = (pair[0].text()?, pair[1].text()?);
    }
    value.to_json_text(style)
}

fn to_float(value: &Value) -> Result<Option<f64>> {
    match value {
        Value::Undefined(_) => Err(value.unfit("used as a number")),
        Value::Str(text) => budget::scan(text.len()).map(|()| text.trim().parse().ok()),
        _ => Ok(value.as_float()),
    }
}

fn to_int(value: &Value, base: i64) -> Result<Option<i64>> {
    let rough = to_float(value)?.filter(|x| x.is_finite()).map(|x| x as i64);
    let exact = match value {
        Value::Str(text) if (2..=36).contains(&base) => {
            let digits = text.trim().trim_start_matches(if base == 16 { "0x" } else { "+" });
            i64::from_str_radix(digits, base as u32).ok()
        }
        _ => value.as_int(),
    };
    Ok(exact.or(rough))
}

fn round(value: &Value, arguments: &Arguments) -> Result<Value> {
    let (x, precision) = (value.float()?, arguments.int(0, "precision", 0)?.clamp(-300, 300));
    let scale = 10f64.powi(precision as i32);
    Ok(Value::Float(match arguments.string(1, "method")? {
        Some("ceil") => (x * scale).ceil() / scale,
        Some("floor") => (x * scale).floor() / scale,
        _ if precision < 0 => (x * scale).round_ties_even() / scale,
        _ if value.as_int().is_some() => return Ok(value.clone()),
        // Printing rounds the exact value, which scaling would not.
        _ => format!("{x:.*}", precision as usize).parse().unwrap_or(x),
    }))
}
