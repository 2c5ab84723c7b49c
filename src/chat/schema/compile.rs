//! Turns a schema into rules and shapes.
//!
//! A rule stands for a set of schemas that must all hold. That one idea covers `allOf`, keywords
//! beside `$ref` or `anyOf`, and recursion, since a set that has been seen is not compiled again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::number::Numbers;
use super::pattern::Pattern;
use super::string::Strings;
use super::{
    Arrays, Grammar, Matcher, Objects, Property, Rule, Shape, resolve_reference, type_name,
};
use crate::error::{Context, Error, Result, ensure, fail};
use crate::json::{Style, Value};

/// Schemas, keywords and listed values looked at in all.
const MAX_WORK: usize = 500_000;
const TYPES: [&str; 7] = ["object", "array", "string", "number", "integer", "boolean", "null"];
#[rustfmt::skip]
const UNSUPPORTED: [&str; 12] = [
    "not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "dependencies",
    "dependentRequired", "dependentSchemas", "unevaluatedItems", "$dynamicRef", "$recursiveRef",
];

/// What to do about a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq)]
enum Unsupported {
    Refuse,
    Skip,
}

/// Schemas that must all hold.
#[derive(Clone, Default)]
struct Demands<'a> {
    schemas: Vec<&'a Value>,
    /// The `anyOf` and `oneOf` lists that are still to be chosen from.
    choices: Vec<&'a [Value]>,
}

struct Compiler<'a> {
    root: &'a Value,
    unsupported: Unsupported,
    grammar: Grammar,
    known: HashMap<Vec<*const Value>, Rule>,
    pending: Vec<(Rule, Vec<&'a Value>)>,
    work: usize,
}

impl Grammar {
    /// Refuses a schema with a keyword that cannot be enforced.
    pub fn strict(schema: &Value) -> Result<Arc<Self>> {
        Self::new(schema, Unsupported::Refuse).context(|| "cannot use the JSON schema")
    }

    /// Enforces the keywords that it can.
    pub fn lenient(schema: &Value) -> Result<Arc<Self>> {
        Self::new(schema, Unsupported::Skip)
    }

    fn new(schema: &Value, unsupported: Unsupported) -> Result<Arc<Self>> {
        let grammar = Self { rules: Vec::new(), shapes: Vec::new() };
        let mut compiler = Compiler {
            root: schema,
            unsupported,
            grammar,
            known: HashMap::new(),
            pending: vec![],
            work: 0,
        };
        compiler.rule(vec![schema]);
        while let Some((rule, schemas)) = compiler.pending.pop() {
            compiler.define(rule, schemas)?;
        }
        compiler.prune()?;
        ensure!(compiler.grammar.is_possible(0), "no value satisfies it");
        Ok(compiler.grammar.into())
    }

    pub(super) fn is_possible(&self, rule: Rule) -> bool {
        !self.rules[rule].is_empty()
    }

    fn can_finish(&self, shape: usize) -> bool {
        match &self.shapes[shape] {
            Shape::Literals(values) => !values.is_empty(),
            Shape::String(strings) => strings.is_possible(),
            Shape::Number(numbers) => numbers.is_possible(),
            Shape::Array(arrays) => {
                let distinct = arrays.min.min(arrays.leading.len() + 1);
                arrays.min <= arrays.max
                    && (0..distinct).all(|at| self.is_possible(arrays.item(at)))
            }
            Shape::Object(objects) => {
                let required = || objects.properties.iter().filter(|property| property.required);
                let mut rules = objects.properties.iter().map(|p| p.rule).chain(objects.others);
                required().count() <= objects.max
                    && required().all(|property| self.is_possible(property.rule))
                    && (objects.may_be_empty
                        || objects.max > 0 && rules.any(|rule| self.is_possible(rule)))
            }
        }
    }
}

impl<'a> Compiler<'a> {
    fn spend(&mut self, work: usize) -> Result<()> {
        self.work = self.work.saturating_add(work);
        ensure!(self.work <= MAX_WORK, "it is too large, or has too many combinations");
        Ok(())
    }

    fn cannot_enforce(&self, what: impl std::fmt::Display) -> Result<()> {
        ensure!(self.unsupported == Unsupported::Skip, "{what} cannot be enforced");
        Ok(())
    }

    fn rule(&mut self, schemas: Vec<&'a Value>) -> Rule {
        let key = schemas.iter().map(|&schema| std::ptr::from_ref(schema)).collect();
        *self.known.entry(key).or_insert_with(|| {
            self.grammar.rules.push(Vec::new());
            self.pending.push((self.grammar.rules.len() - 1, schemas));
            self.grammar.rules.len() - 1
        })
    }

    fn define(&mut self, rule: Rule, schemas: Vec<&'a Value>) -> Result<()> {
        let mut branches = vec![(Demands::default(), schemas)];
        while let Some((mut demands, added)) = branches.pop() {
            if !self.add(&mut demands, added)? {
                continue;
            }
            if let Some(choices) = demands.choices.pop() {
                self.spend(choices.len() * (1 + demands.schemas.len()))?;
                branches.extend(choices.iter().rev().map(|choice| (demands.clone(), vec![choice])));
                continue;
            }
            for shape in self.shapes(&demands)? {
                self.grammar.rules[rule].push(self.grammar.shapes.len());
                self.grammar.shapes.push(shape);
            }
        }
        Ok(())
    }

    /// Adds schemas and all that they refer to. False if one of them is `false`.
    fn add(&mut self, demands: &mut Demands<'a>, mut added: Vec<&'a Value>) -> Result<bool> {
        added.reverse();
        while let Some(schema) = added.pop() {
            self.spend(1 + schema.members().len() + demands.schemas.len() / 8)?;
            match schema {
                Value::Bool(true) => continue,
                Value::Bool(false) => return Ok(false),
                Value::Object(_) if demands.schemas.iter().any(|&s| std::ptr::eq(s, schema)) => {
                    continue;
                }
                Value::Object(_) => demands.schemas.push(schema),
                _ => fail!("a schema must be an object, not {}", schema.kind()),
            }
            for (keyword, value) in schema.members() {
                let idle = match keyword.as_str() {
                    "uniqueItems" => *value == Value::Bool(false),
                    "propertyNames" => value.members().iter().all(|(key, _)| key == "type"),
                    keyword => !UNSUPPORTED.contains(&keyword),
                };
                if !idle {
                    self.cannot_enforce(format_args!("the keyword '{keyword}'"))?;
                }
                if !is_well_typed(keyword, value) {
                    self.cannot_enforce(format_args!("'{keyword}' is {}, so it", value.kind()))?;
                }
            }
            added.extend(schema["allOf"].items().iter().rev());
            if let Some(reference) = schema["$ref"].as_str() {
                self.spend(
                    (self.root["$defs"].members().len() + self.root["definitions"].members().len())
                        / 16,
                )?;
                let missing = || Error::new(format!("the $ref '{reference}' is not within it"));
                added.push(resolve_reference(self.root, reference).ok_or_else(missing)?);
            }
            demands
                .choices
                .extend(["anyOf", "oneOf"].iter().filter_map(|key| schema[*key].as_array()));
        }
        Ok(true)
    }

    fn shapes(&mut self, demands: &Demands<'a>) -> Result<Vec<Shape>> {
        let types = demands.types()?;
        let mut lists = (demands.values("enum").map(Value::items))
            .chain(demands.values("const").map(std::slice::from_ref));
        if let Some(first) = lists.next() {
            let others: Vec<_> = lists.collect();
            self.spend(first.len() * (1 + others.iter().map(|list| list.len()).sum::<usize>()))?;
            let shared =
                first.iter().filter(|value| others.iter().all(|list| list.contains(value)));
            return Ok(vec![self.literals(shared, &types, demands)?]);
        }
        types.iter().map(|kind| self.shape(kind, demands)).collect()
    }

    fn shape(&mut self, kind: &str, demands: &Demands<'a>) -> Result<Shape> {
        Ok(match kind {
            "null" => Shape::Literals(vec!["null".into()]),
            "boolean" => Shape::Literals(vec!["false".into(), "true".into()]),
            "string" => Shape::String(self.strings(demands)?),
            "array" => Shape::Array(self.arrays(demands)?),
            "object" => Shape::Object(self.objects(demands)?),
            _ => Shape::Number(Numbers::new(kind == "integer", &demands.schemas)?),
        })
    }

    /// The listed values that are of the right type and, if scalars, within bounds.
    fn literals(
        &mut self,
        values: impl Iterator<Item = &'a Value>,
        types: &[&str],
        demands: &Demands<'a>,
    ) -> Result<Shape> {
        let mut scalars = Grammar { rules: vec![Vec::new()], shapes: Vec::new() };
        for kind in types.iter().filter(|kind| !matches!(**kind, "array" | "object")) {
            scalars.rules[0].push(scalars.shapes.len());
            scalars.shapes.push(self.shape(kind, demands)?);
        }
        let mut matcher = Matcher::new(scalars.into());
        let mut literals = Vec::new();
        for value in values {
            let texts = [value.to_string(), Style::SPACED.format(value)];
            self.spend(texts[0].len() / 8)?;
            let fits = match value {
                Value::Array(_) | Value::Object(_) => types.contains(&type_name(value)),
                _ => matcher.is_document(texts[0].as_bytes()),
            };
            literals.extend(texts.into_iter().filter(|_| fits));
        }
        literals.sort_unstable();
        literals.dedup();
        Ok(Shape::Literals(literals))
    }

    fn strings(&mut self, demands: &Demands) -> Result<Strings> {
        let mut sources = demands.values("pattern").filter_map(Value::as_str);
        let format =
            || demands.values("format").find_map(|name| Pattern::of_format(name.as_str()?));
        let mut pattern = None;
        if let Some(source) = sources.next().or_else(format) {
            match Pattern::new(source) {
                Ok(compiled) => pattern = Some(compiled),
                Err(cause) => {
                    self.cannot_enforce(format_args!("the pattern '{source:.80}' ({cause})"))?
                }
            }
            if sources.any(|other| other != source) {
                self.cannot_enforce("a second 'pattern' for one string")?;
            }
        }
        self.spend(pattern.as_ref().map_or(0, Pattern::size))?;
        let (min, max) = demands.bounds("minLength", "maxLength");
        Ok(Strings { pattern, min, max })
    }

    fn arrays(&mut self, demands: &Demands<'a>) -> Result<Arrays> {
        // Older drafts list the leading items under `items`.
        let split = |schema: &'a Value| match schema.get("items") {
            Some(Value::Array(leading)) => (&leading[..], schema.get("additionalItems")),
            rest => (schema["prefixItems"].items(), rest),
        };
        let parts: Vec<_> = demands.schemas.iter().copied().map(split).collect();
        let count = parts.iter().map(|(leading, _)| leading.len()).max().unwrap_or(0);
        self.spend(count * parts.len())?;
        let mut item = |at| {
            self.rule(
                parts.iter().filter_map(|&(leading, rest)| leading.get(at).or(rest)).collect(),
            )
        };
        let (min, max) = demands.bounds("minItems", "maxItems");
        Ok(Arrays { leading: (0..count).map(&mut item).collect(), rest: item(count), min, max })
    }

    fn objects(&mut self, demands: &Demands<'a>) -> Result<Objects> {
        let required: Vec<&str> =
            demands.values("required").flat_map(Value::items).filter_map(Value::as_str).collect();
        let declared = demands.values("properties").flat_map(Value::members);
        let mut names: Vec<&str> =
            declared.map(|(name, _)| name.as_str()).chain(required.clone()).collect();
        self.spend(names.len() * demands.schemas.len() * (1 + names.len() / 256))?;
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(*name));

        let mut properties = Vec::new();
        let mut required_after = 0;
        for name in names.into_iter().rev() {
            let governing = |schema: &&'a Value| {
                schema["properties"].get(name).or(schema.get("additionalProperties"))
            };
            let rule = self.rule(demands.schemas.iter().filter_map(governing).collect());
            let (key, required) = (Value::from(name).to_string(), required.contains(&name));
            self.spend(key.len() / 8)?;
            properties.push(Property { key, rule, required, required_after });
            required_after += usize::from(required);
        }
        properties.reverse();
        let mut keys: Vec<String> =
            properties.iter().map(|property| property.key.clone()).collect();
        keys.sort_unstable();

        // A schema that lists properties and says nothing of others is taken to want none.
        let others: Vec<_> = demands
            .values("additionalProperties")
            .chain(demands.values("unevaluatedProperties"))
            .collect();
        let is_open = !others.is_empty() || demands.values("properties").next().is_none();
        let (min, max) = demands.bounds("minProperties", "maxProperties");
        if min > required_after.max(1) {
            self.cannot_enforce("the keyword 'minProperties', beyond the required ones,")?;
        }
        let may_be_empty = min == 0 && required_after == 0;
        Ok(Objects {
            properties,
            keys,
            others: is_open.then(|| self.rule(others)),
            may_be_empty,
            max,
        })
    }

    /// Keeps only shapes that can be finished, so that the matcher never walks into a dead end.
    fn prune(&mut self) -> Result<()> {
        let emptied = vec![Vec::new(); self.grammar.rules.len()];
        let candidates = std::mem::replace(&mut self.grammar.rules, emptied);
        let mut changed = true;
        while std::mem::take(&mut changed) {
            self.spend(self.grammar.shapes.len() / 8)?;
            for (rule, shapes) in candidates.iter().enumerate().rev() {
                let possible: Vec<_> =
                    shapes.iter().copied().filter(|&s| self.grammar.can_finish(s)).collect();
                changed |= possible.len() > self.grammar.rules[rule].len();
                self.grammar.rules[rule] = possible;
            }
        }
        Ok(())
    }
}

/// A bound in quotes, say, must not pass for no bound. Generators write null for what is unset.
fn is_well_typed(keyword: &str, value: &Value) -> bool {
    let is_number = value.as_f64().is_some();
    value.is_null()
        || match keyword {
            "minimum" | "maximum" | "multipleOf" | "minLength" | "maxLength" | "minItems"
            | "maxItems" | "minProperties" | "maxProperties" => is_number,
            "exclusiveMinimum" | "exclusiveMaximum" => is_number || value.as_bool().is_some(),
            "allOf" | "anyOf" | "oneOf" | "enum" | "prefixItems" | "required" => {
                value.as_array().is_some()
            }
            "pattern" | "$ref" => value.as_str().is_some(),
            "properties" => value.as_object().is_some(),
            _ => true,
        }
}

impl<'a> Demands<'a> {
    fn values(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> {
        self.schemas.iter().filter_map(move |schema| schema.get(keyword))
    }

    fn bounds(&self, min: &'static str, max: &'static str) -> (usize, usize) {
        let counts = |keyword| self.values(keyword).filter_map(Value::as_f64).map(|n| n as usize);
        (counts(min).max().unwrap_or(0), counts(max).min().unwrap_or(usize::MAX))
    }

    fn types(&self) -> Result<Vec<&'static str>> {
        let mut types = TYPES.to_vec();
        for schema in &self.schemas {
            let Some(given) = schema.get("type") else { continue };
            let mut names = Vec::new();
            for name in given.as_array().unwrap_or(std::slice::from_ref(given)) {
                match name.as_str().filter(|name| TYPES.contains(name)) {
                    Some(name) => names.push(name),
                    None => fail!("there is no type {name}"),
                }
            }
            // OpenAPI's way to allow null.
            names.extend((schema["nullable"] == Value::Bool(true)).then_some("null"));
            types.retain(|kind| {
                names.contains(kind) || *kind == "integer" && names.contains(&"number")
            });
        }
        if types.contains(&"number") {
            types.retain(|kind| *kind != "integer");
        }
        // Without a type, such keywords show which one is meant.
        let implied = [("properties", "object"), ("required", "object"), ("items", "array")];
        let implied =
            implied.into_iter().find(|(keyword, _)| self.values(keyword).next().is_some());
        Ok(match implied {
            Some((_, kind)) if self.values("type").next().is_none() => vec![kind],
            _ => types,
        })
    }
}
