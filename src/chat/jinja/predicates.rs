//! Jinja's tests: what may follow `is`.

use std::rc::Rc;

use super::arguments::Arguments;
use super::ast::{Comparison, Operator};
use super::methods;
use super::operators::{binary, compare};
use super::value::{ListKind, Value};
use crate::error::{Result, fail};

pub fn test(value: &Value, name: &str, arguments: &Arguments) -> Result<bool> {
    let other = || arguments.required(0, "other");
    let remainder = |divisor: &Value| binary(value, Operator::Modulo, divisor)?.float();
    let is_collection =
        matches!(value, Value::Undefined(_) | Value::Str(_) | Value::List(..) | Value::Dict(_));
    Ok(match name {
        "defined" => !value.is_undefined(),
        "undefined" => value.is_undefined(),
        "none" => matches!(value, Value::None),
        "boolean" => matches!(value, Value::Bool(_)),
        "true" => matches!(value, Value::Bool(true)),
        "false" => matches!(value, Value::Bool(false)),
        "integer" => matches!(value, Value::Int(_) | Value::BigInt(_)),
        "float" => matches!(value, Value::Float(_)),
        "number" => value.as_float().is_some(),
        "string" => matches!(value, Value::Str(_)),
        "mapping" => matches!(value, Value::Dict(_)),
        "iterable" => is_collection,
        "sequence" => is_collection && !matches!(value, Value::List(_, ListKind::Generator)),
        "callable" => matches!(
            value,
            Value::Undefined(_) | Value::Macro { .. } | Value::Function(_) | Value::Method(..)
        ),
        "escaped" => false,
        "lower" | "upper" => {
            methods::of_string(&*value.to_text()?, &format!("is{name}"), arguments)?.is_true()
        }
        "even" => remainder(&Value::Int(2))? == 0.0,
        "odd" => remainder(&Value::Int(2))? == 1.0,
        "divisibleby" => remainder(other()?)? == 0.0,
        "sameas" => match (value, other()?) {
            (Value::List(a, _), Value::List(b, _)) => Rc::ptr_eq(a, b),
            (Value::Dict(a), Value::Dict(b)) => Rc::ptr_eq(a, b),
            (a, b) => a.kind() == b.kind() && a.equals(b)?,
        },
        _ => {
            let comparison = match name {
                "eq" | "equalto" => Some(Comparison::Equal),
                "ne" => Some(Comparison::NotEqual),
                "lt" | "lessthan" => Some(Comparison::Less),
                "le" => Some(Comparison::LessOrEqual),
                "gt" | "greaterthan" => Some(Comparison::Greater),
                "ge" => Some(Comparison::GreaterOrEqual),
                "in" => Some(Comparison::In),
                symbol => Comparison::from_symbol(symbol),
            };
            let Some(comparison) = comparison else { fail!("there is no test '{name}'") };
            compare(value, comparison, other()?)?
        }
    })
}
