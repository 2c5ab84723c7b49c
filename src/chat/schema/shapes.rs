//! Makes a shape of the facts that a branch has gathered.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::compile::{Branch, Compiler};
use super::decimal::Step;
use super::terms::{ARRAY, FALSE, FRACTION, INTEGER, Id, Kinds, OBJECT, STRING, Source, Term};
use super::{Arrays, Numbers, Objects, Others, Property, Shape, Strings};
use crate::error::{Context, Error, Result, ensure};
use crate::json::Value;

/// Each set of them that a key could match is a rule.
const MAX_KEY_PATTERNS: usize = 8;

impl Branch {
    fn sizes(&self) -> (usize, usize) {
        self.facts.iter().fold((0, usize::MAX), |(least, most), fact| match **fact {
            Term::Size(kind, min, max) if kind == self.kinds => (least.max(min), most.min(max)),
            _ => (least, most),
        })
    }

    fn stated(&self) -> impl Iterator<Item = &Term> {
        self.facts[..self.stated.unwrap_or(0)].iter().map(Rc::as_ref)
    }

    /// Whether keys are meant that the schema neither lists nor has a pattern for.
    fn is_open(&self) -> bool {
        self.stated().any(|fact| matches!(fact, Term::Additional(..) | Term::Unevaluated(_)))
            || !self.stated().any(|fact| matches!(fact, Term::Lists(_)))
    }

    pub fn takes_other_keys(&self) -> bool {
        let is_shut = |fact: &Term| match fact {
            Term::Additional(_, sources, id) => sources.is_empty() && *id == FALSE,
            _ => false,
        };
        let has_patterns = self.stated().any(|fact| matches!(fact, Term::Matching(..)));
        (self.is_open() || has_patterns) && !self.stated().any(is_shut)
    }

    /// Those that are listed, in their order, and then those that are only mentioned.
    pub fn named_keys(&self) -> Vec<&str> {
        let (mut keys, mut mentioned, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for fact in &self.facts {
            match &**fact {
                Term::Lists(names) => keys.extend(names),
                Term::Stranger(names, _) => mentioned.extend(names),
                Term::Property(name, _) | Term::Required(name) => mentioned.push(name),
                _ => {}
            }
        }
        keys.into_iter()
            .chain(mentioned)
            .map(String::as_str)
            .filter(|key| seen.insert(*key))
            .collect()
    }
}

/// The shapes of some values that are neither arrays nor objects.
pub fn of_scalars(values: &[&Value], kinds: Kinds) -> Vec<Shape> {
    let (mut texts, mut words) = (Vec::new(), Vec::new());
    for value in values {
        match value {
            Value::String(text) => texts.push(text.clone()),
            Value::Float(number) if kinds & FRACTION == 0 => words.push(format!("{number:.0}")),
            Value::Float(number) => {
                words.extend([value.to_string(), format!("{number:e}")]);
                words.extend((1e-9..1e15).contains(&number.abs()).then(|| number.to_string()));
                words.extend((*number == 0.0).then(|| "0".into()));
            }
            _ => words.push(value.to_string()),
        }
    }
    texts.sort_unstable();
    words.sort_unstable();
    let count = values.len() - texts.len();
    let texts = (!texts.is_empty()).then_some(Shape::Texts(texts));
    texts.into_iter().chain((count > 0).then_some(Shape::Words(words, count))).collect()
}

impl Compiler {
    pub fn shape(&mut self, branch: &Branch) -> Result<Shape> {
        self.terms.work.spend(4 * branch.facts.len())?;
        Ok(match branch.kinds {
            STRING => Shape::String(self.strings(branch)?),
            ARRAY => Shape::Array(self.arrays(branch)?),
            OBJECT => Shape::Object(self.objects(branch)?),
            _ => Shape::Number(self.numbers(branch)?),
        })
    }

    fn numbers(&mut self, branch: &Branch) -> Result<Numbers> {
        let (one, is_whole) = (Step::power_of_ten(0), branch.kinds == INTEGER);
        let mut step = is_whole.then_some(one);
        let mut avoided = Vec::from_iter((branch.kinds == FRACTION).then_some(one));
        let (mut mins, mut maxes) = (Vec::new(), Vec::new());
        for fact in &branch.facts {
            match &**fact {
                Term::Min(bound) => mins.push(bound.clone()),
                Term::Max(bound) => maxes.push(bound.clone()),
                Term::Multiple(other, false) => avoided.push(*other),
                Term::Multiple(other, true) => {
                    let too_long = || {
                        Error::new(
                            "the values of 'multipleOf' have no common multiple of 37 digits",
                        )
                    };
                    step = Some(step.unwrap_or(*other).common(*other).ok_or_else(too_long)?);
                }
                _ => {}
            }
        }
        self.terms.work.spend(64 + 4096 * avoided.len())?;
        Ok(Numbers::new([mins, maxes], step, avoided, is_whole))
    }

    fn strings(&mut self, branch: &Branch) -> Result<Strings> {
        let sources = Vec::from_iter(branch.facts.iter().filter_map(|fact| match &**fact {
            Term::Pattern(source, is_wanted) => Some((source.clone(), *is_wanted)),
            _ => None,
        }));
        let automaton = (!sources.is_empty()).then(|| self.terms.automaton(&sources)).transpose();
        let (min, max) = branch.sizes();
        let strings =
            automaton.and_then(|automaton| Strings::new(automaton, min, max, &mut self.terms.work));
        strings.context(|| "a string's 'pattern', with its format and lengths")
    }

    fn arrays(&mut self, branch: &Branch) -> Result<Arrays> {
        let leading = |fact: &Rc<Term>| match **fact {
            Term::Item(at, _) => at + 1,
            Term::Items(from, _) => from,
            _ => 0,
        };
        let count = branch.facts.iter().map(leading).max().unwrap_or(0);
        self.terms.work.spend(count * (16 + branch.facts.len() / 8))?;
        let mut is_set = branch.facts.iter().any(|fact| matches!(**fact, Term::Unique));
        let (min, max) = branch.sizes();
        // An early item could take the only value that is left for a later one.
        if is_set && count > 0 && min > 1 {
            self.terms.cannot_enforce("'uniqueItems' beside both 'prefixItems' and 'minItems'")?;
            is_set = false;
        }
        let mut item = |index: usize| {
            let ids = branch.facts.iter().filter_map(|fact| match **fact {
                Term::Item(at, id) if at == index => Some(id),
                Term::Items(from, id) if from <= index => Some(id),
                _ => None,
            });
            self.rule(ids.collect())
        };
        Ok(Arrays {
            leading: (0..count).map(&mut item).collect(),
            rest: item(count),
            min,
            max,
            is_set,
        })
    }

    /// Whether the schema means objects to have this key at all.
    pub fn is_meant(&mut self, key: &str, branch: &Branch) -> Result<bool> {
        for fact in branch.stated() {
            let is_named = matches!(fact, Term::Required(name) if name == key);
            if is_named || self.terms.for_key(fact, key)?.is_some() {
                return Ok(true);
            }
        }
        Ok(branch.is_open())
    }

    fn objects(&mut self, branch: &Branch) -> Result<Objects> {
        let (mut own, mut required) = (HashMap::<&str, Vec<Id>>::new(), HashSet::new());
        let (mut general, mut key_ids) = (Vec::new(), Vec::new());
        for fact in &branch.facts {
            match &**fact {
                Term::Property(key, id) => own.entry(key).or_default().push(*id),
                Term::Required(key) => _ = required.insert(key.as_str()),
                Term::Names(id) => key_ids.push(*id),
                Term::Matching(..)
                | Term::Additional(..)
                | Term::Unevaluated(_)
                | Term::Stranger(..) => general.push(&**fact),
                _ => {}
            }
        }
        let listed = self.listed_keys(&key_ids)?;
        let mut keys = branch.named_keys();
        let named: HashSet<&str> = keys.iter().copied().collect();
        keys.extend(listed.iter().flatten().map(String::as_str).filter(|key| !named.contains(key)));
        let is_allowed: Option<HashSet<&str>> =
            listed.as_ref().map(|keys| keys.iter().map(String::as_str).collect());

        let (mut properties, mut ranks) = (Vec::new(), 0..);
        for &key in &keys {
            self.terms.work.spend(32 + key.len() / 8 + general.len() + branch.facts.len() / 16)?;
            let mut ids = own.remove(key).unwrap_or_default();
            for fact in &general {
                ids.extend(self.terms.for_key(fact, key)?);
            }
            ids.extend(leftover(&general, ids.is_empty()));
            let fits = match &is_allowed {
                Some(allowed) => allowed.contains(key),
                None => self.terms.all_hold(&key_ids, &key.into())?,
            };
            let ids = if fits && self.is_meant(key, branch)? { ids } else { vec![FALSE] };
            let rule = self.rule(ids);
            let rank = required.contains(key).then(|| ranks.next()).flatten();
            properties.push((key.to_owned(), Property { rule, rank }));
        }
        properties.sort_unstable_by(|a, b| a.0.cmp(&b.0));

        let others = match listed {
            None if branch.takes_other_keys() => self.others(branch, &general, key_ids, &keys)?,
            _ => Vec::new(),
        };
        let needs_other = general.iter().any(|fact| matches!(fact, Term::Stranger(..)));
        let ((keys, properties), (min, max)) = (properties.into_iter().unzip(), branch.sizes());
        Ok(Objects { keys, properties, required: required.len(), others, needs_other, min, max })
    }

    /// The keys that `propertyNames` allows, if it lists them. pydantic lists an enum's numbers there.
    fn listed_keys(&mut self, ids: &[Id]) -> Result<Option<Vec<String>>> {
        let values = ids.iter().find_map(|&id| self.terms.listed(id)).map(<[Value]>::to_vec);
        let (Some(values), mut keys) = (values, Vec::new()) else { return Ok(None) };
        for value in values {
            if self.terms.all_hold(ids, &value)? {
                keys.push(value.as_str().map_or_else(|| value.to_string(), String::from));
            }
        }
        keys.sort_unstable();
        keys.dedup();
        Ok(Some(keys))
    }

    /// The rules for keys of the model's choosing, by the patterns that they match.
    fn others(
        &mut self,
        branch: &Branch,
        general: &[&Term],
        mut key_ids: Vec<Id>,
        named: &[&str],
    ) -> Result<Vec<Others>> {
        let mut sources: Vec<&Source> = Vec::new();
        for fact in general {
            if let Term::Matching(source, _) = fact
                && !sources.contains(&source)
            {
                sources.push(source);
                ensure!(
                    sources.len() <= MAX_KEY_PATTERNS,
                    "'patternProperties' may have {MAX_KEY_PATTERNS} patterns"
                );
            }
        }
        key_ids.push(self.terms.add(Term::Kinds(STRING)));
        let mut others = Vec::new();
        for set in usize::from(!branch.is_open())..1 << sources.len() {
            self.terms.work.spend(general.len() * (1 + sources.len()))?;
            let matches = |source: &Source| {
                sources
                    .iter()
                    .position(|known| *known == source)
                    .is_some_and(|at| set >> at & 1 == 1)
            };
            let mut ids = Vec::from_iter(general.iter().filter_map(|fact| match fact {
                Term::Matching(source, id) if matches(source) => Some(*id),
                Term::Additional(_, sources, id) if !sources.iter().any(matches) => Some(*id),
                _ => None,
            }));
            ids.extend(leftover(general, ids.is_empty()));
            ids.extend(general.iter().filter_map(|fact| match fact {
                Term::Stranger(_, id) => Some(*id),
                _ => None,
            }));
            let patterns =
                sources.iter().map(|&source| Term::Pattern(source.clone(), matches(source)));
            let key_ids = [&key_ids[..], &[self.terms.all(patterns)]].concat();
            let fitting = named
                .iter()
                .map(|&key| self.terms.all_hold(&key_ids, &key.into()).map(usize::from));
            let named = fitting.sum::<Result<usize>>()?;
            others.push(Others { key: self.rule(key_ids), value: self.rule(ids), named });
        }
        Ok(others)
    }
}

/// The terms for a value, if it is one that no other term speaks of.
fn leftover(facts: &[&Term], is_unevaluated: bool) -> Vec<Id> {
    let ids = facts.iter().filter_map(|fact| match fact {
        Term::Unevaluated(id) if is_unevaluated => Some(*id),
        _ => None,
    });
    ids.collect()
}
