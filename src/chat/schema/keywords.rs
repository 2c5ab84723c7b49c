//! Reads a schema's keywords into terms.

use std::collections::HashMap;

use super::decimal::{Decimal, Step};
use super::number::Bound;
use super::terms::{
    ARRAY, BOOLEAN, FALSE, INTEGER, Id, Kinds, NULL, NUMBER, OBJECT, STRING, Source, TRUE, Term,
    Terms,
};
use super::{formats, resolve_reference};
use crate::error::{Error, Result, fail};
use crate::json::Value;

#[rustfmt::skip]
const TYPES: [(&str, Kinds); 7] = [
    ("object", OBJECT), ("array", ARRAY), ("string", STRING), ("number", NUMBER),
    ("integer", INTEGER), ("boolean", BOOLEAN), ("null", NULL),
];
const UNSUPPORTED: [&str; 4] = ["contains", "unevaluatedItems", "$dynamicRef", "$recursiveRef"];
const APPLICATORS: [&str; 6] = ["$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"];

struct Reader<'a> {
    root: &'a Value,
    terms: &'a mut Terms,
    known: HashMap<*const Value, Id>,
    references: HashMap<&'a str, Id>,
    /// Schemas that have a number, and no term yet.
    pending: Vec<(Id, &'a Value)>,
}

pub fn read(root: &Value, terms: &mut Terms) -> Result<Id> {
    let mut reader = Reader {
        root,
        terms,
        known: HashMap::new(),
        references: HashMap::new(),
        pending: Vec::new(),
    };
    let id = reader.id(root)?;
    while let Some((id, schema)) = reader.pending.pop() {
        let parts = reader.parts(schema)?;
        reader.terms.work.spend(8 * (parts.len() + schema.members().len()))?;
        let parts = parts.into_iter().map(|part| reader.terms.add(part)).collect();
        reader.terms.set(id, Term::All(parts));
    }
    Ok(id)
}

impl<'a> Reader<'a> {
    fn id(&mut self, schema: &'a Value) -> Result<Id> {
        match schema {
            Value::Bool(flag) => Ok(if *flag { TRUE } else { FALSE }),
            Value::Object(_) => Ok(*self.known.entry(schema).or_insert_with(|| {
                let id = self.terms.add(Term::Unique);
                self.pending.push((id, schema));
                id
            })),
            _ => fail!("a schema must be an object, not {}", schema.kind()),
        }
    }

    fn ids(&mut self, schemas: &'a Value) -> Result<Vec<Id>> {
        schemas.items().iter().map(|schema| self.id(schema)).collect()
    }

    /// Generators write null for what is unset.
    fn id_or_true(&mut self, schema: &'a Value) -> Result<Id> {
        if schema.is_null() { Ok(TRUE) } else { self.id(schema) }
    }

    fn parts(&mut self, schema: &'a Value) -> Result<Vec<Term>> {
        // A schema's own properties come before those that it takes from others.
        let (mut parts, mut others) = (Vec::new(), Vec::new());
        for (keyword, value) in schema.members() {
            let keyword = keyword.as_str();
            if value.is_null() && keyword != "const" {
                continue;
            } else if !is_well_typed(keyword, value) {
                self.terms
                    .cannot_enforce(format_args!("'{keyword}' is {}, so it", value.kind()))?;
            } else if UNSUPPORTED.contains(&keyword) {
                self.terms.cannot_enforce(format_args!("the keyword '{keyword}'"))?;
            } else {
                others.extend(self.logic(schema, keyword, value)?);
                parts.extend(self.scalar(schema, keyword, value)?);
                parts.extend(self.array(schema, keyword, value)?);
                parts.extend(self.object(schema, keyword, value)?);
            }
        }
        // What tells a term's kind or values goes first, where it is found soonest.
        parts.sort_by_key(|part| !matches!(part, Term::Kinds(_) | Term::Values(..)));
        parts.extend(others);
        Ok(parts)
    }

    fn logic(
        &mut self,
        schema: &'a Value,
        keyword: &str,
        value: &'a Value,
    ) -> Result<Option<Term>> {
        Ok(Some(match keyword {
            "$ref" => Term::All(vec![self.reference(value.as_str().unwrap_or_default())?]),
            "allOf" => Term::All(self.ids(value)?),
            "anyOf" => Term::Any(self.ids(value)?),
            "oneOf" => Term::One(self.ids(value)?),
            "not" => Term::Not(self.id(value)?),
            "if" => {
                let (condition, then) = (self.id(value)?, self.id_or_true(&schema["then"])?);
                let otherwise = self.id_or_true(&schema["else"])?;
                self.either(condition, then, otherwise)
            }
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                let mut all = Vec::new();
                for (name, demand) in value.members() {
                    let then = match demand.as_array() {
                        Some(_) => self.terms.all(required(demand)),
                        None => self.id(demand)?,
                    };
                    let is_there =
                        self.terms.all([Term::Kinds(OBJECT), Term::Required(name.clone())]);
                    all.push(self.either(is_there, then, TRUE));
                }
                Term::All(vec![self.terms.all(all)])
            }
            _ => return Ok(None),
        }))
    }

    fn either(&mut self, condition: Id, then: Id, otherwise: Id) -> Term {
        // Denied twice, since the keys that a condition lists are not the object's.
        let fails = self.terms.not(condition);
        let holds = self.terms.not(fails);
        let branches = [vec![holds, then], vec![fails, otherwise]];
        Term::Any(branches.map(|parts| self.terms.add(Term::All(parts))).into())
    }

    fn reference(&mut self, reference: &'a str) -> Result<Id> {
        if let Some(&id) = self.references.get(reference) {
            return Ok(id);
        }
        let definitions = ["$defs", "definitions"].map(|key| self.root[key].members().len());
        self.terms.work.spend(definitions.iter().sum::<usize>() / 8)?;
        let missing = || Error::new(format!("the $ref '{reference}' is not within it"));
        let id = self.id(resolve_reference(self.root, reference).ok_or_else(missing)?)?;
        self.references.insert(reference, id);
        Ok(id)
    }

    fn scalar(&mut self, schema: &Value, keyword: &str, value: &Value) -> Result<Option<Term>> {
        let (count, text) =
            (value.as_f64().unwrap_or(0.0) as usize, value.as_str().unwrap_or_default());
        // Older drafts make a bound exclusive with a flag beside it.
        let bound = |flag: &str| {
            let is_open = keyword == flag || schema[flag] == Value::Bool(true);
            Decimal::of(value).map(|value| Bound { value, is_open })
        };
        Ok(match keyword {
            "type" => Some(Term::Kinds(kinds(schema, value)?)),
            "enum" => Some(Term::values(value.items().into())),
            "const" => Some(Term::values(vec![value.clone()])),
            "minimum" | "exclusiveMinimum" => bound("exclusiveMinimum").map(Term::Min),
            "maximum" | "exclusiveMaximum" => bound("exclusiveMaximum").map(Term::Max),
            "multipleOf" => match Decimal::of(value).as_ref().and_then(Step::new) {
                Some(step) => Some(Term::Multiple(step, true)),
                None => fail!("'multipleOf' must be positive, and have at most 37 digits"),
            },
            "minLength" => Some(Term::Size(STRING, count, usize::MAX)),
            "maxLength" => Some(Term::Size(STRING, 0, count)),
            "minItems" => Some(Term::Size(ARRAY, count, usize::MAX)),
            "maxItems" => Some(Term::Size(ARRAY, 0, count)),
            "minProperties" => Some(Term::Size(OBJECT, count, usize::MAX)),
            "maxProperties" => Some(Term::Size(OBJECT, 0, count)),
            "pattern" => self.source(text)?.map(|source| Term::Pattern(source, true)),
            "format" => formats::pattern(text).map(|pattern| {
                let pattern = Term::Pattern(Source::Pattern(pattern.into()), true);
                let length = Term::Size(STRING, 0, formats::max_chars(text));
                Term::All(vec![self.terms.add(pattern), self.terms.add(length)])
            }),
            _ => None,
        })
    }

    fn source(&mut self, pattern: &str) -> Result<Option<Source>> {
        let source = Source::Pattern(pattern.into());
        match self.terms.matches(&source, "") {
            Ok(_) => Ok(Some(source)),
            Err(cause) => self
                .terms
                .cannot_enforce(format_args!("the pattern '{pattern:.80}' ({cause})"))
                .map(|()| None),
        }
    }

    fn array(&mut self, schema: &'a Value, keyword: &str, value: &'a Value) -> Result<Vec<Term>> {
        let mut terms = match (keyword, value) {
            // Older drafts list the leading items under `items`.
            ("prefixItems" | "items", Value::Array(_)) => self
                .ids(value)?
                .into_iter()
                .enumerate()
                .map(|(at, id)| Term::Item(at, id))
                .collect(),
            ("items", _) => vec![Term::Items(schema["prefixItems"].items().len(), self.id(value)?)],
            ("additionalItems", _) if schema["items"].as_array().is_some() => {
                vec![Term::Items(schema["items"].items().len(), self.id(value)?)]
            }
            ("uniqueItems", Value::Bool(true)) => vec![Term::Unique],
            _ => Vec::new(),
        };
        terms.extend((keyword == "items").then_some(Term::Hint(ARRAY)));
        Ok(terms)
    }

    fn object(&mut self, schema: &'a Value, keyword: &str, value: &'a Value) -> Result<Vec<Term>> {
        let keys =
            |value: &Value| Vec::from_iter(value.members().iter().map(|(key, _)| key.clone()));
        let mut terms = Vec::new();
        match keyword {
            "properties" => {
                terms.extend([Term::Hint(OBJECT), Term::Lists(keys(value))]);
                for (name, property) in value.members() {
                    terms.push(Term::Property(name.clone(), self.id(property)?));
                }
            }
            "patternProperties" => {
                terms.push(Term::Lists(Vec::new()));
                for (pattern, property) in value.members() {
                    let id = self.id(property)?;
                    terms.extend(self.source(pattern)?.map(|source| Term::Matching(source, id)));
                }
            }
            "unevaluatedProperties" if schema.get("additionalProperties").is_some() => {}
            "unevaluatedProperties" if APPLICATORS.iter().any(|key| schema.get(key).is_some()) => {
                terms.push(Term::Unevaluated(self.id(value)?));
            }
            "additionalProperties" | "unevaluatedProperties" => {
                let mut sources = Vec::new();
                for pattern in keys(&schema["patternProperties"]) {
                    sources.extend(self.source(&pattern)?);
                }
                let names = keys(&schema["properties"]).into_iter().collect();
                terms.push(Term::Additional(names, sources, self.id(value)?));
            }
            "required" => terms.extend(required(value).chain([Term::Hint(OBJECT)])),
            // OpenAPI requires the tag of a union, and pydantic does even where it has a default.
            "discriminator" => {
                terms.extend(value["propertyName"].as_str().map(|name| Term::Required(name.into())))
            }
            "propertyNames" if value.members() != [("type".into(), "string".into())] => {
                terms.push(Term::Names(self.id(value)?));
            }
            _ => {}
        }
        Ok(terms)
    }
}

fn required(names: &Value) -> impl Iterator<Item = Term> {
    names.items().iter().filter_map(Value::as_str).map(|name| Term::Required(name.into()))
}

fn kinds(schema: &Value, given: &Value) -> Result<Kinds> {
    // OpenAPI's way to allow null.
    let mut kinds = if schema["nullable"] == Value::Bool(true) { NULL } else { 0 };
    for name in given.as_array().unwrap_or(std::slice::from_ref(given)) {
        match TYPES.iter().find(|(known, _)| name.as_str() == Some(known)) {
            Some((_, kind)) => kinds |= kind,
            None => fail!("there is no type {name}"),
        }
    }
    Ok(kinds)
}

/// A bound in quotes, say, must not pass for no bound.
fn is_well_typed(keyword: &str, value: &Value) -> bool {
    let is_number = value.as_f64().is_some();
    match keyword {
        "minimum" | "maximum" | "multipleOf" | "minLength" | "maxLength" | "minItems"
        | "maxItems" | "minProperties" | "maxProperties" => is_number,
        "exclusiveMinimum" | "exclusiveMaximum" => is_number || value.as_bool().is_some(),
        "allOf" | "anyOf" | "oneOf" | "enum" | "prefixItems" | "required" => {
            value.as_array().is_some()
        }
        "pattern" | "$ref" => value.as_str().is_some(),
        "uniqueItems" => value.as_bool().is_some(),
        "properties" | "patternProperties" | "dependencies" | "dependentRequired"
        | "dependentSchemas" => value.as_object().is_some(),
        _ => true,
    }
}
