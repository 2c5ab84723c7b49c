//! Arithmetic, comparison, indexing and slicing.

use std::cmp::Ordering;

use super::ast::{Comparison, Operator};
use super::text::Text;
use super::value::{Value, lookup, position};
use super::{budget, format};
use crate::error::{Error, Result, ensure, fail};

pub fn binary(left: &Value, operator: Operator, right: &Value) -> Result<Value> {
    use Operator::{Add, Concatenate, Modulo, Multiply};
    match (left, operator, right) {
        (_, Concatenate, _) | (Value::Str(_), Add, Value::Str(_)) => {
            let mut text = Text::new("", false)?;
            left.print(&mut text)?;
            right.print(&mut text)?;
            Ok(text.into())
        }
        (Value::List(a, kind), Add, Value::List(b, other_kind)) if kind == other_kind => {
            Value::sequence([&a[..], &b[..]].concat(), *kind)
        }
        (Value::Str(_) | Value::List(..), Multiply, _) => repeat(left, right.int()?),
        (_, Multiply, Value::Str(_) | Value::List(..)) => repeat(right, left.int()?),
        (Value::Str(text), Modulo, _) => Ok(format::percent(text, right)?.into()),
        _ => match (left.as_float(), right.as_float()) {
            (Some(a), Some(b)) => match left.as_int().zip(right.as_int()) {
                Some((a, b)) => integers(a, operator, b),
                None => floats(a, operator, b),
            },
            _ => {
                let verb = format!("{operator:?}").to_lowercase();
                fail!("cannot {verb} {} and {}", left.kind(), right.kind())
            }
        },
    }
}

fn repeat(value: &Value, times: i64) -> Result<Value> {
    let times = usize::try_from(times).unwrap_or(0);
    budget::spend(times / 8)?;
    if let Value::List(items, kind) = value {
        budget::make_room(size_of_val(&items[..]).saturating_mul(times))?;
        return Value::sequence((0..times).flat_map(|_| items.iter().cloned()).collect(), *kind);
    }
    let text = value.text()?;
    budget::make_room(text.len().saturating_mul(times))?;
    Ok(text.derive(&text.repeat(times))?.into())
}

fn integers(a: i64, operator: Operator, b: i64) -> Result<Value> {
    // Python rounds a quotient down, and gives a remainder the divisor's sign.
    let floor = || Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)));
    let result = match operator {
        Operator::Add => a.checked_add(b),
        Operator::Subtract => a.checked_sub(b),
        Operator::Multiply => a.checked_mul(b),
        Operator::FloorDivide if b != 0 => floor(),
        Operator::Modulo if b != 0 => floor().map(|whole| a.wrapping_sub(whole.wrapping_mul(b))),
        Operator::Power if b >= 0 => u32::try_from(b).ok().and_then(|b| a.checked_pow(b)),
        _ => return floats(a as f64, operator, b as f64),
    };
    result.map(Value::Int).ok_or_else(|| Error::new("an integer does not fit in 64 bits"))
}

fn floats(a: f64, operator: Operator, b: f64) -> Result<Value> {
    Ok(Value::Float(match operator {
        Operator::Add => a + b,
        Operator::Subtract => a - b,
        Operator::Multiply => a * b,
        Operator::Power => a.powf(b),
        _ if b == 0.0 => fail!("division by zero"),
        Operator::FloorDivide => (a / b).floor(),
        Operator::Modulo if a % b != 0.0 && (a < 0.0) != (b < 0.0) => a % b + b,
        Operator::Modulo => a % b,
        _ => a / b,
    }))
}

pub fn compare(left: &Value, comparison: Comparison, right: &Value) -> Result<bool> {
    Ok(match comparison {
        Comparison::Equal => left.equals(right)?,
        Comparison::NotEqual => !left.equals(right)?,
        Comparison::Less => order(left, right)?.is_lt(),
        Comparison::LessOrEqual => order(left, right)?.is_le(),
        Comparison::Greater => order(left, right)?.is_gt(),
        Comparison::GreaterOrEqual => order(left, right)?.is_ge(),
        Comparison::In => contains(right, left)?,
        Comparison::NotIn => !contains(right, left)?,
    })
}

pub fn order(left: &Value, right: &Value) -> Result<Ordering> {
    match (left, right, left.as_float().zip(right.as_float())) {
        (Value::Int(a), Value::Int(b), _) => Ok(a.cmp(b)),
        (_, _, Some((a, b))) => Ok((a + 0.0).total_cmp(&(b + 0.0))),
        (Value::Str(a), Value::Str(b), _) => budget::scan(a.len().min(b.len())).map(|()| a.cmp(b)),
        (Value::List(a, _), Value::List(b, _), _) => {
            budget::spend(a.len().min(b.len()))?;
            for (a, b) in a.iter().zip(b.iter()) {
                if !a.equals(b)? {
                    return order(a, b);
                }
            }
            Ok(a.len().cmp(&b.len()))
        }
        _ => fail!("cannot compare {} with {}", left.kind(), right.kind()),
    }
}

fn contains(container: &Value, item: &Value) -> Result<bool> {
    match container {
        Value::Str(text) => {
            budget::scan(text.len())?;
            Ok(text.contains(&**item.text()?))
        }
        Value::Dict(entries) => Ok(lookup(entries, item)?.is_some()),
        _ => Ok(position(container.items()?.iter(), item)?.is_some()),
    }
}

/// `value[key]`, if there is such a key or index.
pub fn item(value: &Value, key: &Value) -> Result<Option<Value>> {
    let index = |len: usize| {
        let index = key.as_int()?;
        usize::try_from(if index < 0 { index + len as i64 } else { index }).ok()
    };
    Ok(match value {
        Value::Undefined(_) => return Err(value.unfit("indexed")),
        Value::Dict(entries) => lookup(entries, key)?.cloned(),
        Value::List(items, _) => index(items.len()).and_then(|at| items.get(at)).cloned(),
        Value::Str(text) => {
            let letter =
                index(value.count()?).and_then(|at| text.split_inclusive(|_| true).nth(at));
            letter.map(|letter| text.part(letter)).transpose()?.map(Value::from)
        }
        _ => None,
    })
}

pub fn slice(value: &Value, bounds: &[Value]) -> Result<Value> {
    ensure!(matches!(value, Value::Str(_) | Value::List(..)), "{}", value.unfit("sliced"));
    let bound = |at: usize| match bounds.get(at) {
        None | Some(Value::None) => Ok(None),
        Some(bound) => bound.int().map(Some),
    };
    let step = bound(2)?.unwrap_or(1);
    ensure!(step != 0, "a slice's step is zero");
    let len = value.count()? as i64;
    // Walking backwards, the range is the same with its ends swapped and moved up by one.
    let shift = i64::from(step < 0);
    let place = |at: i64| (if at < 0 { at + len } else { at }).saturating_add(shift).clamp(0, len);
    let (low, high) = if step < 0 { (bound(1)?, bound(0)?) } else { (bound(0)?, bound(1)?) };
    let low = low.map_or(0, place) as usize;
    let high = low.max(high.map_or(len, place) as usize);

    if let (Value::Str(text), 1) = (value, step) {
        let offset = |at| text.char_indices().nth(at).map_or(text.len(), |(offset, _)| offset);
        return Ok(text.part(&text[offset(low)..offset(high)])?.into());
    }
    let items = value.items()?;
    let (range, stride) = (items[low..high].iter().cloned(), step.unsigned_abs() as usize);
    let picked: Vec<Value> = match step < 0 {
        true => range.rev().step_by(stride).collect(),
        false => range.step_by(stride).collect(),
    };
    match value {
        Value::List(_, kind) => Value::sequence(picked, *kind),
        _ => join(&picked, &Text::default()),
    }
}

pub fn join(items: &[Value], separator: &Text) -> Result<Value> {
    budget::spend(items.len())?;
    let mut text = Text::new("", false)?;
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            text.push(separator)?;
        }
        item.print(&mut text)?;
    }
    Ok(text.into())
}
