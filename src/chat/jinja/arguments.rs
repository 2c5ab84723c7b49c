//! The evaluated arguments of a call.

use super::ast::Name;
use super::value::Value;
use crate::error::{Error, Result};

#[derive(Clone, Default)]
pub struct Arguments {
    pub positional: Vec<Value>,
    pub named: Vec<(Name, Value)>,
}

impl Arguments {
    pub fn named(&self, name: &str) -> Option<&Value> {
        self.named.iter().find(|(key, _)| **key == *name).map(|(_, value)| value)
    }

    /// The parameter at `index`, given by position or by name.
    pub fn get(&self, index: usize, name: &str) -> Option<&Value> {
        self.positional.get(index).or_else(|| self.named(name))
    }

    pub fn required(&self, index: usize, name: &str) -> Result<&Value> {
        self.get(index, name).ok_or_else(|| Error::new(format!("the argument '{name}' is missing")))
    }

    /// As `get`, with `none` counting as left out.
    pub fn optional(&self, index: usize, name: &str) -> Option<&Value> {
        self.get(index, name).filter(|value| !matches!(value, Value::None))
    }

    pub fn flag(&self, index: usize, name: &str) -> bool {
        self.get(index, name).is_some_and(Value::is_true)
    }

    pub fn int(&self, index: usize, name: &str, default: i64) -> Result<i64> {
        self.optional(index, name).map_or(Ok(default), Value::int)
    }

    /// A count of which Python takes a negative one, or none, to mean "all".
    pub fn limit(&self, index: usize, name: &str) -> Result<usize> {
        Ok(usize::try_from(self.int(index, name, -1)?).unwrap_or(usize::MAX))
    }

    pub fn string(&self, index: usize, name: &str) -> Result<Option<&str>> {
        self.optional(index, name).map(|value| Ok(&**value.text()?)).transpose()
    }

    /// What is left for the filter or test that the first `count` arguments name.
    pub fn after(&self, count: usize) -> Self {
        let positional = self.positional.iter().skip(count).cloned().collect();
        Self { positional, named: self.named.clone() }
    }

    pub fn named_entries(&self) -> Result<Vec<(Value, Value)>> {
        self.named.iter().map(|(name, value)| Ok((Value::string(name)?, value.clone()))).collect()
    }
}
