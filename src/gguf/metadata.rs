//! A file's keys, read as whichever Rust type holds the value.

use std::collections::HashMap;

use super::{Number, Strings, Value};
use crate::error::{Error, Result};

/// Keys and values, in file order.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    entries: Vec<(String, Value)>,
    index: HashMap<String, usize>,
}

impl Metadata {
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.index.get(key).map(|&at| &self.entries[at].1)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// `None` if the key is absent, and an error if its value does not fit `T`.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let wrong = || Error::new(format!("key {key} is {value}, but must be {}", T::expected()));
        T::from_value(value).ok_or_else(wrong).map(Some)
    }

    pub fn get_or<'a, T: FromValue<'a>>(&'a self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::new(format!("the file lacks the key {key}")))
    }

    /// Adds a key at the end, or replaces its value in place.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        match self.index.get(key) {
            Some(&at) => self.entries[at].1 = value.into(),
            None => {
                self.index.insert(key.into(), self.entries.len());
                self.entries.push((key.into(), value.into()));
            }
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.entries.retain(|(key, _)| keep(key));
        self.index = self.entries.iter().map(|(key, _)| key.clone()).zip(0..).collect();
    }
}

pub trait FromValue<'a>: Sized {
    /// Completes "must be …".
    fn expected() -> String;
    fn from_value(value: &'a Value) -> Option<Self>;
}

/// Converters disagree on widths, so any number that holds the value is accepted.
pub trait FromNumber: Copy {
    const EXPECTED: &str;
    fn from_number(number: Number) -> Option<Self>;
}

macro_rules! from_integers {
    ($($type:ty: $expected:literal,)*) => {$(
        impl FromNumber for $type {
            const EXPECTED: &str = $expected;
            fn from_number(number: Number) -> Option<Self> {
                number.integer()?.try_into().ok()
            }
        }
    )*};
}

from_integers! {
    u32: "a whole number from 0 to 2^32 - 1",
    u64: "a whole number, 0 or more",
    usize: "a whole number, 0 or more",
    i32: "a whole number of 32 bits",
    i64: "a whole number",
}

impl FromNumber for f32 {
    const EXPECTED: &str = "a number";
    fn from_number(number: Number) -> Option<Self> {
        number.float().map(|value| value as f32).filter(|value| !value.is_nan())
    }
}

impl FromNumber for bool {
    const EXPECTED: &str = "true or false";
    fn from_number(number: Number) -> Option<Self> {
        number.integer().map(|value| value != 0)
    }
}

impl<T: FromNumber> FromValue<'_> for T {
    fn expected() -> String {
        T::EXPECTED.into()
    }

    fn from_value(value: &Value) -> Option<Self> {
        let Value::Number(number) = value else { return None };
        T::from_number(*number)
    }
}

impl<T: FromNumber> FromValue<'_> for Vec<T> {
    fn expected() -> String {
        format!("an array, each value {}", T::EXPECTED)
    }

    fn from_value(value: &Value) -> Option<Self> {
        let Value::Numbers(numbers) = value else { return None };
        numbers.iter().map(T::from_number).collect()
    }
}

impl<'a> FromValue<'a> for &'a str {
    fn expected() -> String {
        "a string".into()
    }

    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::Text(text) = value else { return None };
        Some(text)
    }
}

impl<'a> FromValue<'a> for &'a Strings {
    fn expected() -> String {
        "an array of strings".into()
    }

    fn from_value(value: &'a Value) -> Option<Self> {
        let Value::Texts(strings) = value else { return None };
        Some(strings)
    }
}
