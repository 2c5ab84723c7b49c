//! JSON as Python reads and writes it: keys keep their order, `1.0` stays a float, and an integer
//! keeps all its digits.
//!
//! Read with [`parse`], build with [`object!`] and `From`, and write with `Display` or [`Style`].

mod parse;
mod write;

use std::ops::Index;

pub use parse::{parse, parse_at_most, parse_prefix};
pub use write::{Style, write_float};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    /// The digits of an integer that `Int` cannot hold.
    BigInt(String),
    Float(f64),
    String(String),
    Array(Vec<Value>),
    /// In the order written. The parser and [`Value::set`] keep keys distinct.
    Object(Vec<(String, Value)>),
}

/// Builds an object from anything that converts into a value:
/// `object! {"id": 7, "tags": ["a", "b"], "usage": object! {}}`. `None` becomes null.
macro_rules! object {
    ($($key:literal: $value:expr),* $(,)?) => {
        $crate::json::Value::Object(vec![
            $((String::from($key), $crate::json::Value::from($value))),*
        ])
    };
}
pub(crate) use object;

impl Value {
    /// The member of that name, if this is an object and has one. Indexing gives null instead.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.as_object()?.iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    /// Replaces or appends a member. Anything but an object first becomes an empty one.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        let Self::Object(members) = self else {
            *self = Self::Object(vec![(key.into(), value.into())]);
            return;
        };
        match members.iter_mut().find(|(name, _)| name == key) {
            Some((_, old)) => *old = value.into(),
            None => members.push((key.into(), value.into())),
        }
    }

    /// [`Value::set`], for chaining.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.set(key, value);
        self
    }

    /// [`Value::with`] for each member of `other`.
    pub fn merged(self, other: Value) -> Self {
        let Self::Object(members) = other else { return self };
        members.into_iter().fold(self, |merged, (key, value)| merged.with(&key, value))
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(flag) = self { Some(*flag) } else { None }
    }

    pub fn as_i64(&self) -> Option<i64> {
        if let Self::Int(number) = self { Some(*number) } else { None }
    }

    pub fn as_usize(&self) -> Option<usize> {
        self.as_i64()?.try_into().ok()
    }

    pub fn as_u64(&self) -> Option<u64> {
        match self {
            Self::BigInt(digits) => digits.parse().ok(),
            _ => self.as_i64()?.try_into().ok(),
        }
    }

    /// Any kind of number.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::BigInt(digits) => digits.parse().ok(),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::String(text) = self { Some(text) } else { None }
    }

    pub fn as_array(&self) -> Option<&[Value]> {
        if let Self::Array(items) = self { Some(items) } else { None }
    }

    pub fn as_object(&self) -> Option<&[(String, Value)]> {
        if let Self::Object(members) = self { Some(members) } else { None }
    }

    /// An array's items; none for anything else.
    pub fn items(&self) -> &[Value] {
        self.as_array().unwrap_or_default()
    }

    /// An object's members; none for anything else.
    pub fn members(&self) -> &[(String, Value)] {
        self.as_object().unwrap_or_default()
    }

    /// What this is, for messages: "expected a string, found {kind}".
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Int(_) | Self::BigInt(_) | Self::Float(_) => "a number",
            Self::String(_) => "a string",
            Self::Array(_) => "an array",
            Self::Object(_) => "an object",
        }
    }
}

static NULL: Value = Value::Null;

/// What is missing reads as null, so `request["usage"]["tokens"]` never panics.
impl Index<&str> for Value {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        self.get(key).unwrap_or(&NULL)
    }
}

impl Index<usize> for Value {
    type Output = Value;

    fn index(&self, index: usize) -> &Value {
        self.items().get(index).unwrap_or(&NULL)
    }
}

macro_rules! conversions {
    ($($source:ty),+ => |$name:ident| $value:expr) => {$(
        impl From<$source> for Value {
            fn from($name: $source) -> Self {
                $value
            }
        }
    )+};
}

conversions!(bool => |flag| Self::Bool(flag));
conversions!(i64 => |number| Self::Int(number));
conversions!(u8, u16, i32, u32 => |number| Self::Int(number.into()));
conversions!(u64, usize => |number| {
    i64::try_from(number).map_or_else(|_| Self::BigInt(number.to_string()), Self::Int)
});
conversions!(f64 => |number| Self::Float(number));
// By way of its shortest digits, so that 0.1f32 is written 0.1 and not 0.10000000149011612.
conversions!(f32 => |number| Self::Float(number.to_string().parse().unwrap_or(f64::NAN)));
conversions!(String => |text| Self::String(text));
conversions!(&String, &str => |text| Self::String(text.into()));
conversions!(&Value => |value| value.clone());

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        items.into_iter().collect()
    }
}

impl<T: Into<Value>, const N: usize> From<[T; N]> for Value {
    fn from(items: [T; N]) -> Self {
        items.into_iter().collect()
    }
}

/// Collects into an array.
impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn built_objects_keep_their_order_and_missing_paths_read_as_null() {
        let value = object! {"z": 1, "a": [0.1f32, 2.0], "none": None::<bool>}.with("z", "new");
        assert_eq!(value.to_string(), r#"{"z":"new","a":[0.1,2.0],"none":null}"#);
        assert_eq!(value["a"][1].as_f64(), Some(2.0));
        assert!(value["a"][2]["deeper"].is_null());
    }
}
