//! A schema as a graph of simple terms, and whether a given value satisfies one.
//!
//! As in JSON Schema, a term about one kind of value holds for every value of another kind.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use super::automaton::Automaton;
use super::decimal::{Decimal, Step};
use super::number::Bound;
use super::pattern::Node;
use super::work::Work;
use crate::error::{Result, ensure};
use crate::json::Value;

/// Of terms within terms. Only a `$ref` that leads back to itself gets this far.
pub const MAX_DEPTH: usize = 400;

/// An index into [`Terms`].
pub type Id = usize;
pub const TRUE: Id = 0;
pub const FALSE: Id = 1;

/// A set of kinds of value.
pub type Kinds = u8;
pub const NULL: Kinds = 1;
pub const BOOLEAN: Kinds = 2;
pub const INTEGER: Kinds = 4;
pub const FRACTION: Kinds = 8;
pub const NUMBER: Kinds = INTEGER | FRACTION;
pub const STRING: Kinds = 16;
pub const ARRAY: Kinds = 32;
pub const OBJECT: Kinds = 64;
pub const ANY: Kinds = 127;

pub enum Term {
    All(Vec<Id>),
    Any(Vec<Id>),
    One(Vec<Id>),
    Not(Id),
    Kinds(Kinds),
    /// The kind that is meant, if no type is given. Any value satisfies it.
    Hint(Kinds),
    /// With the [`canonical`] form of each.
    Values(Vec<Value>, HashSet<String>),
    Min(Bound),
    Max(Bound),
    /// These two also say whether it must be so, or must not.
    Multiple(Step, bool),
    Pattern(Source, bool),
    /// The least and most characters, items or members, for that kind.
    Size(Kinds, usize, usize),
    Item(usize, Id),
    /// For the items from this one on.
    Items(usize, Id),
    Unique,
    /// A schema that lists its keys and says nothing of others is taken to want none, though any
    /// value satisfies it.
    Lists(Vec<String>),
    Property(String, Id),
    Required(String),
    /// For the values of the keys that match.
    Matching(Source, Id),
    /// For the values of all keys but these, and those that match.
    Additional(HashSet<String>, Vec<Source>, Id),
    /// For the values of the keys that no other term speaks of.
    Unevaluated(Id),
    /// There is a key that no term names, not these either, and such keys have such values.
    Stranger(Vec<String>, Id),
    Names(Id),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Source {
    Pattern(Rc<str>),
    /// The strings of a [`Term::Values`].
    Values(Id),
}

impl Term {
    pub fn values(values: Vec<Value>) -> Self {
        let mut forms = HashSet::new();
        let values = values.into_iter().filter(|value| forms.insert(canonical(value))).collect();
        Self::Values(values, forms)
    }

    /// The kinds of value that can fail it.
    pub fn subject(&self) -> Kinds {
        match self {
            Self::All(_) | Self::Any(_) | Self::One(_) | Self::Not(_) => ANY,
            Self::Kinds(_) | Self::Values(..) => ANY,
            Self::Hint(_) | Self::Lists(_) => 0,
            Self::Min(_) | Self::Max(_) | Self::Multiple(..) => NUMBER,
            Self::Pattern(..) => STRING,
            Self::Size(kind, ..) => *kind,
            Self::Item(..) | Self::Items(..) | Self::Unique => ARRAY,
            _ => OBJECT,
        }
    }
}

pub struct Terms {
    terms: Vec<Rc<Term>>,
    /// The [`Term::Not`] of each term that has one. There is only one, so recursion ends.
    nots: HashMap<Id, Id>,
    automata: HashMap<Vec<(Source, bool)>, Arc<Automaton>>,
    /// Whether to pass over what cannot be enforced.
    is_lenient: bool,
    pub work: Work,
}

impl Terms {
    pub fn new(is_lenient: bool) -> Self {
        let terms = vec![Rc::new(Term::All(Vec::new())), Rc::new(Term::Any(Vec::new()))];
        Self {
            terms,
            nots: HashMap::new(),
            automata: HashMap::new(),
            is_lenient,
            work: Work::for_a_schema(),
        }
    }

    pub fn get(&self, id: Id) -> Rc<Term> {
        Rc::clone(&self.terms[id])
    }

    pub fn set(&mut self, id: Id, term: Term) {
        self.terms[id] = Rc::new(term);
    }

    pub fn add(&mut self, term: Term) -> Id {
        self.terms.push(Rc::new(term));
        self.terms.len() - 1
    }

    pub fn all(&mut self, terms: impl IntoIterator<Item = Term>) -> Id {
        let ids = terms.into_iter().map(|term| self.add(term)).collect();
        self.add(Term::All(ids))
    }

    pub fn not(&mut self, id: Id) -> Id {
        let not = self.nots.get(&id).copied().unwrap_or_else(|| self.add(Term::Not(id)));
        self.nots.insert(id, not);
        not
    }

    pub fn cannot_enforce(&self, what: impl std::fmt::Display) -> Result<()> {
        ensure!(self.is_lenient, "{what} cannot be enforced");
        Ok(())
    }

    /// For strings that match some sources, and do not match others.
    pub fn automaton(&mut self, sources: &[(Source, bool)]) -> Result<Arc<Automaton>> {
        if let Some(known) = self.automata.get(sources) {
            return Ok(Arc::clone(known));
        }
        let node = |source: &Source| match source {
            Source::Pattern(pattern) => Node::search(pattern),
            Source::Values(id) => Ok(Node::one_of(
                self.listed(*id).unwrap_or_default().iter().filter_map(Value::as_str),
            )),
        };
        let nodes = sources.iter().map(|(source, is_wanted)| Ok((node(source)?, *is_wanted)));
        let automaton =
            Arc::new(Automaton::new(&nodes.collect::<Result<Vec<_>>>()?, &mut self.work)?);
        self.automata.insert(sources.into(), Arc::clone(&automaton));
        Ok(automaton)
    }

    pub fn matches(&mut self, source: &Source, text: &str) -> Result<bool> {
        self.work.spend(4 + text.len() / 8)?;
        Ok(self.automaton(&[(source.clone(), true)])?.matches(text))
    }

    /// A list that holds every value of this term, if one is plain to see.
    pub fn listed(&self, id: Id) -> Option<&[Value]> {
        self.plain_parts(id).into_iter().find_map(|part| match part {
            Term::Values(values, _) => Some(&values[..]),
            _ => None,
        })
    }

    /// The kinds that its values can have, as far as is plain to see.
    pub fn kinds(&self, id: Id) -> Kinds {
        self.plain_parts(id).into_iter().fold(ANY, |kinds, part| match part {
            Term::Kinds(allowed) => kinds & allowed,
            Term::Any(choices) if choices.is_empty() => 0,
            _ => kinds,
        })
    }

    /// The first few of the terms that must hold for this one to.
    pub fn plain_parts(&self, id: Id) -> Vec<&Term> {
        const MOST: usize = 128;
        let (mut parts, mut at) = (vec![&*self.terms[id]], 0);
        while let Some(part) = parts.get(at) {
            if let Term::All(ids) = part {
                parts.extend(ids.iter().take(MOST - parts.len()).map(|&id| &*self.terms[id]));
            }
            at += 1;
        }
        parts
    }

    /// The term that this one sets for the value under `key`.
    pub fn for_key(&mut self, term: &Term, key: &str) -> Result<Option<Id>> {
        Ok(match term {
            Term::Property(name, id) => (name == key).then_some(*id),
            Term::Matching(source, id) => self.matches(source, key)?.then_some(*id),
            Term::Additional(names, sources, id) if !names.contains(key) => {
                let matched = sources.iter().map(|source| self.matches(source, key));
                (!matched.collect::<Result<Vec<_>>>()?.contains(&true)).then_some(*id)
            }
            _ => None,
        })
    }

    pub fn all_hold(&mut self, ids: &[Id], value: &Value) -> Result<bool> {
        self.each_holds(ids.iter().map(|&id| (id, value)), 0)
    }

    fn each_holds<'a>(
        &mut self,
        pairs: impl Iterator<Item = (Id, &'a Value)>,
        depth: usize,
    ) -> Result<bool> {
        for (id, value) in pairs {
            if !self.holds(id, value, depth + 1)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn holds(&mut self, id: Id, value: &Value, depth: usize) -> Result<bool> {
        ensure!(depth < MAX_DEPTH, "a $ref leads back to itself");
        self.work.spend(2)?;
        let (term, kind) = (self.get(id), kind_of(value));
        let number = || Decimal::of(value).unwrap_or_default();
        Ok(match &*term {
            term if term.subject() & kind == 0 => true,
            Term::All(ids) => self.each_holds(ids.iter().map(|&id| (id, value)), depth)?,
            Term::Any(ids) | Term::One(ids) => {
                let held = ids.iter().map(|&id| self.holds(id, value, depth + 1).map(usize::from));
                let count = held.sum::<Result<usize>>()?;
                count == 1 || count > 1 && matches!(*term, Term::Any(_))
            }
            Term::Not(id) => !self.holds(*id, value, depth + 1)?,
            Term::Kinds(kinds) => kinds & kind != 0,
            Term::Values(_, forms) => {
                let form = canonical(value);
                self.work.spend(form.len() / 4)?;
                forms.contains(&form)
            }
            Term::Min(bound) => bound.is_below(&number()),
            Term::Max(bound) => bound.is_above(&number()),
            Term::Multiple(step, is_wanted) => step.divides(&number()) == *is_wanted,
            Term::Pattern(source, is_wanted) => {
                self.matches(source, value.as_str().unwrap_or_default())? == *is_wanted
            }
            Term::Size(_, min, max) => {
                let chars = value.as_str().map_or(0, |text| text.chars().count());
                self.work.spend(chars / 64)?;
                (*min..=*max).contains(&(chars + value.items().len() + value.members().len()))
            }
            Term::Item(at, id) => {
                self.each_holds(value.items().get(*at).map(|item| (*id, item)).into_iter(), depth)?
            }
            Term::Items(from, id) => {
                self.each_holds(value.items().iter().skip(*from).map(|item| (*id, item)), depth)?
            }
            Term::Unique => {
                let forms: HashSet<String> = value.items().iter().map(canonical).collect();
                self.work.spend(forms.iter().map(String::len).sum())?;
                forms.len() == value.items().len()
            }
            Term::Required(name) => value.get(name).is_some(),
            Term::Names(id) => {
                let keys: Vec<Value> = value.members().iter().map(|(key, _)| key.into()).collect();
                self.each_holds(keys.iter().map(|key| (*id, key)), depth)?
            }
            Term::Unevaluated(_) | Term::Stranger(..) => self
                .cannot_enforce("'unevaluatedProperties' beside 'enum' or 'const'")
                .map(|()| true)?,
            term => {
                self.work.spend(value.members().len() / 4)?;
                let mut pairs = Vec::new();
                for (key, member) in value.members() {
                    pairs.extend(self.for_key(term, key)?.map(|id| (id, member)));
                }
                self.each_holds(pairs.into_iter(), depth)?
            }
        })
    }

    /// A term that only this array or object satisfies, in terms of its parts.
    pub fn structure(&mut self, value: &Value) -> Result<Id> {
        let (kind, len) = (kind_of(value), value.items().len() + value.members().len());
        self.work.spend(16 * len + value.to_string().len() / 4)?;
        let mut terms = vec![Term::Kinds(kind), Term::Size(kind, len, len)];
        let mut constant = |value: &Value| self.add(Term::values(vec![value.clone()]));
        terms.extend(
            value.items().iter().enumerate().map(|(at, item)| Term::Item(at, constant(item))),
        );
        for (key, member) in value.members() {
            terms.extend([
                Term::Required(key.clone()),
                Term::Property(key.clone(), constant(member)),
            ]);
        }
        Ok(self.all(terms))
    }
}

pub fn kind_of(value: &Value) -> Kinds {
    match value {
        Value::Null => NULL,
        Value::Bool(_) => BOOLEAN,
        Value::Float(number) if number.fract() != 0.0 => FRACTION,
        Value::Int(_) | Value::BigInt(_) | Value::Float(_) => INTEGER,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        Value::Object(_) => OBJECT,
    }
}

/// One text for all values that are equal: 1 and 1.0, or objects in any order.
pub fn canonical(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(canonical)).join(","))
        }
        Value::Object(members) => {
            let mut members = Vec::from_iter(
                members.iter().map(|(key, value)| format!("{key:?}:{}", canonical(value))),
            );
            members.sort_unstable();
            format!("{{{}}}", members.join(","))
        }
        _ => Decimal::of(value).map_or_else(|| value.to_string(), |number| number.to_string()),
    }
}
