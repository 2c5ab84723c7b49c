//! Reads a request's JSON so that every complaint names the field at fault.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::json::Value;
use crate::server::refusal::{Outcome, Refusal};

/// A value and the path to it. Null counts as absent, since clients send either.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn at(&self, key: &str) -> Self {
        self.holding(key, &self.value[key])
    }

    /// One of its members.
    pub fn holding(&self, key: &str, value: &'a Value) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value, path }
    }

    /// A member that some clients leave out when it is empty. Beside an unknown one, it was misspelt.
    pub fn spelt(&self, key: &str) -> Outcome<Self> {
        let member = self.at(key);
        let labels = ["role", "type", "name", "id", "call_id", "tool_call_id", "status"];
        let is_bare = self.value.members().iter().all(|(key, _)| labels.contains(&&**key));
        if is_bare || self.value.get(key).is_some() {
            Ok(member)
        } else {
            Err(member.invalid("is required"))
        }
    }

    /// This field, or if it is absent another spelling of it.
    pub fn or(self, other: Self) -> Self {
        if self.is_absent() && !other.is_absent() { other } else { self }
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn items(&self) -> Outcome<impl ExactSizeIterator<Item = Self> + use<'a>> {
        let (items, path) = (self.read("an array", Value::as_array)?, self.path.clone());
        let item = move |(index, value)| Self { value, path: format!("{path}[{index}]") };
        Ok(items.unwrap_or_default().iter().enumerate().map(item))
    }

    pub fn members(&self) -> Outcome<&'a [(String, Value)]> {
        Ok(self.read("an object", Value::as_object)?.unwrap_or_default())
    }

    pub fn text(&self) -> Outcome<Option<&'a str>> {
        self.read("a string", Value::as_str)
    }

    pub fn text_or_empty(&self) -> Outcome<String> {
        Ok(self.text()?.unwrap_or_default().into())
    }

    pub fn required_text(&self) -> Outcome<&'a str> {
        self.text()?.ok_or_else(|| self.invalid("is required"))
    }

    pub fn flag(&self) -> Outcome<Option<bool>> {
        self.read("true or false", Value::as_bool)
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Outcome<Option<f32>> {
        let expected = format_args!("a number from {} to {}", range.start(), range.end());
        self.read(expected, |value| Some(value.as_f64()? as f32).filter(|n| range.contains(n)))
    }

    /// `2.0` will do for 2, and a number beyond 64 bits for the nearest within them.
    pub fn integer(&self, range: RangeInclusive<i64>) -> Outcome<Option<i64>> {
        let expected = match (*range.start(), *range.end()) {
            (i64::MIN, i64::MAX) => "a whole number".to_owned(),
            (least, i64::MAX) => format!("a whole number, {least} or more"),
            (least, most) => format!("a whole number from {least} to {most}"),
        };
        self.read(expected, |value| {
            let whole = value.as_f64().filter(|number| number.fract() == 0.0);
            value.as_i64().or(whole.map(|number| number as i64)).filter(|n| range.contains(n))
        })
    }

    fn read<T>(
        &self,
        expected: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Outcome<Option<T>> {
        let wrong = || self.invalid(format_args!("must be {expected}"));
        (!self.is_absent()).then(|| convert(self.value).ok_or_else(wrong)).transpose()
    }

    pub fn invalid(&self, problem: impl Display) -> Refusal {
        let refusal = Refusal::invalid(format!("'{}' {problem}", self.path));
        Refusal { field: Some(self.path.clone()), ..refusal }
    }

    /// For what would change the answer, and cannot be done.
    pub fn unsupported(&self, why: impl Display) -> Refusal {
        self.invalid(format_args!("is not supported: {why}")).code("unsupported_parameter")
    }

    /// Refuses the field unless it is absent or empty.
    pub fn refuse(&self, why: &str) -> Outcome<()> {
        let is_empty = self.value.as_str() == Some("") || self.value.as_array() == Some(&[]);
        if self.is_absent() || is_empty { Ok(()) } else { Err(self.unsupported(why)) }
    }
}
