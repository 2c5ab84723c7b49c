//! Filters that work through a list or a dict.

use std::cmp::Ordering;

use super::arguments::Arguments;
use super::ast::Operator;
use super::operators::{binary, join, order, slice};
use super::predicates::test;
use super::renderer::Renderer;
use super::value::{ListKind, Value, position, try_map};
use super::{budget, methods};
use crate::error::{Result, ensure, fail};

impl Renderer<'_> {
    pub fn list_filter(&self, value: &Value, name: &str, arguments: &Arguments) -> Result<Value> {
        let generator = |items| Value::sequence(items, ListKind::Generator);
        let attributes = |index| {
            try_map(&value.items()?, |item| {
                self.follow(item, arguments.optional(index, "attribute"))
            })
        };
        // Each item beside the key to compare it by.
        let keyed = |case_index, attribute_index| {
            let path = arguments.optional(attribute_index, "attribute");
            let case_sensitive = arguments.flag(case_index, "case_sensitive");
            try_map(&value.items()?, |item| {
                Ok((self.sort_key(item, path, case_sensitive)?, item.clone()))
            })
        };
        let item_or_undefined =
            |item: Option<&Value>| Ok(item.cloned().unwrap_or(Value::UNDEFINED));
        match name {
            "list" => Ok(Value::List(value.items()?, ListKind::List)),
            "first" => item_or_undefined(value.items()?.first()),
            "last" => item_or_undefined(value.items()?.last()),
            "reverse" if matches!(value, Value::Str(_)) => {
                slice(value, &[Value::None, Value::None, Value::Int(-1)])
            }
            "reverse" => generator(value.items()?.iter().rev().cloned().collect()),
            "items" if value.is_undefined() => generator(Vec::new()),
            "items" => generator(pairs(value)?),
            "join" => join(
                &attributes(1)?,
                &*arguments.get(0, "d").unwrap_or(&Value::UNDEFINED).to_text()?,
            ),
            "sum" => {
                let start = arguments.get(1, "start").cloned().unwrap_or(Value::Int(0));
                attributes(0)?.iter().try_fold(start, |sum, item| binary(&sum, Operator::Add, item))
            }
            "min" | "max" => {
                let sorted = sorted(keyed(0, 1)?, name == "max")?;
                item_or_undefined(sorted.first().map(|(_, item)| item))
            }
            "sort" => {
                Value::list(without_keys(sorted(keyed(1, 2)?, arguments.flag(0, "reverse"))?))
            }
            "dictsort" => {
                let by = Value::Int((arguments.string(1, "by")? == Some("value")).into());
                let case_sensitive = arguments.flag(0, "case_sensitive");
                let keyed = try_map(&pairs(value)?, |pair| {
                    Ok((self.sort_key(pair, Some(&by), case_sensitive)?, pair.clone()))
                })?;
                Value::list(without_keys(sorted(keyed, arguments.flag(2, "reverse"))?))
            }
            "unique" => {
                let mut kept: Vec<(Value, Value)> = Vec::new();
                for (key, item) in keyed(0, 1)? {
                    if position(kept.iter().map(|(key, _)| key), &key)?.is_none() {
                        kept.push((key, item));
                    }
                }
                generator(without_keys(kept))
            }
            "groupby" => self.groups(sorted(keyed(2, 0)?, false)?, arguments),
            "batch" => {
                let size = arguments.required(0, "linecount")?.int()?.max(1) as usize;
                let fill = arguments.optional(1, "fill_with");
                let batch = |items: &[Value]| {
                    let mut items = items.to_vec();
                    if let Some(fill) = fill {
                        budget::make_room(size.saturating_mul(size_of::<Value>()))?;
                        items.resize(size, fill.clone());
                    }
                    Value::list(items)
                };
                generator(value.items()?.chunks(size).map(batch).collect::<Result<_>>()?)
            }
            "map" | "select" | "reject" | "selectattr" | "rejectattr" if !value.is_true() => {
                generator(Vec::new())
            }
            "map" => generator(self.map(&value.items()?, arguments)?),
            "select" | "reject" | "selectattr" | "rejectattr" => {
                generator(self.select(&value.items()?, name, arguments)?)
            }
            _ => fail!("there is no filter '{name}'"),
        }
    }

    /// Follows an index, or a path such as `function.name`.
    fn follow(&self, item: &Value, path: Option<&Value>) -> Result<Value> {
        match path {
            None => Ok(item.clone()),
            Some(Value::Str(path)) => path.split('.').try_fold(item.clone(), |item, key| {
                self.item(
                    &item,
                    &key.parse().map_or_else(|_| Value::string(key), |n| Ok(Value::Int(n)))?,
                )
            }),
            Some(index) => self.item(item, index),
        }
    }

    /// A path with commas gives a key of several parts.
    fn sort_key(&self, item: &Value, path: Option<&Value>, case_sensitive: bool) -> Result<Value> {
        if let Some(Value::Str(paths)) = path
            && paths.contains(',')
        {
            let key = |path| self.sort_key(item, Some(&Value::string(path)?), case_sensitive);
            return Value::list(paths.split(',').map(key).collect::<Result<_>>()?);
        }
        match self.follow(item, path)? {
            Value::Str(text) if !case_sensitive => {
                budget::scan(text.len())?;
                Value::string(&text.to_lowercase())
            }
            key => Ok(key),
        }
    }

    fn groups(&self, sorted: Vec<(Value, Value)>, arguments: &Arguments) -> Result<Value> {
        let mut groups: Vec<(Value, Vec<Value>)> = Vec::new();
        for (key, item) in sorted {
            match groups.last_mut() {
                Some((last, items)) if last.equals(&key)? => items.push(item),
                _ => groups.push((key, vec![item])),
            }
        }
        Value::list(try_map(&groups, |(_, items)| {
            let grouper = self.follow(&items[0], arguments.get(0, "attribute"))?;
            Value::pair(grouper, Value::list(items.clone())?)
        })?)
    }

    fn map(&self, items: &[Value], arguments: &Arguments) -> Result<Vec<Value>> {
        if let Some(filter) = arguments.positional.first() {
            let (filter, rest): (&str, _) = (filter.text()?, arguments.after(1));
            // Each further `map` among the arguments would be one more level of recursion.
            ensure!(rest.positional.len() < 16, "map has too many arguments");
            return try_map(items, |item| self.filter(item, filter, &rest));
        }
        let path = arguments.required(0, "attribute")?;
        try_map(items, |item| {
            let found = self.follow(item, Some(path))?;
            Ok(arguments
                .optional(0, "default")
                .filter(|_| found.is_undefined())
                .cloned()
                .unwrap_or(found))
        })
    }

    fn select(&self, items: &[Value], filter: &str, arguments: &Arguments) -> Result<Vec<Value>> {
        let path = filter.ends_with("attr").then(|| arguments.required(0, "attr")).transpose()?;
        let test_index = usize::from(path.is_some());
        let rest = arguments.after(test_index + 1);
        let picked = try_map(items, |item| {
            let subject = self.follow(item, path)?;
            let holds = match arguments.positional.get(test_index) {
                Some(name) => test(&subject, name.text()?, &rest)?,
                None => subject.is_true(),
            };
            Ok((holds == filter.starts_with("select")).then(|| item.clone()))
        })?;
        Ok(picked.into_iter().flatten().collect())
    }
}

fn pairs(dict: &Value) -> Result<Vec<Value>> {
    ensure!(matches!(dict, Value::Dict(_)), "{}", dict.unfit("used as a dict"));
    Ok(methods::call(dict, "items", &Arguments::default())?.items()?.to_vec())
}

fn without_keys(keyed: Vec<(Value, Value)>) -> Vec<Value> {
    keyed.into_iter().map(|(_, item)| item).collect()
}

/// A stable merge sort. The library's may panic when a comparison fails part way.
fn sorted(mut keyed: Vec<(Value, Value)>, reverse: bool) -> Result<Vec<(Value, Value)>> {
    if keyed.len() < 2 {
        return Ok(keyed);
    }
    budget::spend(keyed.len())?;
    let overtakes = if reverse { Ordering::Greater } else { Ordering::Less };
    let mut later = sorted(keyed.split_off(keyed.len() / 2), reverse)?.into_iter().peekable();
    let mut merged = Vec::new();
    for earlier in sorted(keyed, reverse)? {
        while let Some((key, _)) = later.peek()
            && order(key, &earlier.0)? == overtakes
        {
            merged.extend(later.next());
        }
        merged.push(earlier);
    }
    merged.extend(later);
    Ok(merged)
}
