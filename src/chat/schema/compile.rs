//! Multiplies a schema's terms out into rules and shapes.
//!
//! A rule stands for a set of terms that must all hold. That one idea covers `allOf`, keywords
//! beside `$ref` or `anyOf`, and recursion, since a set that has been seen is not compiled again.
//! Its branches first make every choice, then take one kind each, and last see to what is denied:
//! by then most of that is plainly false, as the other alternatives of a `oneOf` usually are.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use super::terms::{
    ANY, ARRAY, BOOLEAN, Id, Kinds, NULL, NUMBER, OBJECT, STRING, TRUE, Term, Terms, canonical,
    kind_of,
};
use super::{Grammar, Rule, Shape, keywords, shapes};
use crate::error::{Context, Result, ensure};
use crate::json::Value;

pub struct Compiler {
    pub terms: Terms,
    grammar: Grammar,
    known: HashMap<Vec<Id>, Rule>,
    pending: Vec<(Rule, Vec<Id>)>,
}

/// One way to satisfy a rule, as far as it has been worked out.
#[derive(Clone)]
pub struct Branch {
    pub kinds: Kinds,
    /// The terms that hold and are not made of others.
    pub facts: Vec<Rc<Term>>,
    /// Once it has one kind, how many of the facts came before. Only those say which keys are meant.
    pub stated: Option<usize>,
    fact_ids: Vec<Id>,
    seen: HashSet<Id>,
    choices: Vec<Id>,
    denied: Vec<Id>,
    /// Terms that hold, and are yet to be looked at. The last is the next.
    added: Vec<Id>,
}

impl Grammar {
    /// Refuses a schema with a keyword that cannot be enforced.
    pub fn strict(schema: &Value) -> Result<Arc<Self>> {
        Self::new(schema, false).context(|| "cannot use the JSON schema")
    }

    /// For a call's arguments. It enforces the keywords that it can.
    pub fn lenient(schema: &Value) -> Result<Arc<Self>> {
        Self::new(schema, true)
    }

    fn new(schema: &Value, is_for_call: bool) -> Result<Arc<Self>> {
        let mut terms = Terms::new(is_for_call);
        let root = keywords::read(schema, &mut terms)?;
        let grammar = Self { follows_text: is_for_call, ..Self::default() };
        let mut compiler = Compiler { terms, grammar, known: HashMap::new(), pending: Vec::new() };
        compiler.rule(vec![root]);
        while let Some((rule, ids)) = compiler.pending.pop() {
            compiler.define(rule, ids)?;
        }
        let Compiler { mut terms, mut grammar, .. } = compiler;
        grammar.prune(&mut terms)?;
        let hint = if schema.get("not").is_some() { ", given its 'not'" } else { "" };
        ensure!(grammar.is_possible(0), "no value satisfies it{hint}");
        Ok(grammar.into())
    }
}

impl Branch {
    fn new(mut added: Vec<Id>) -> Self {
        added.reverse();
        let (facts, fact_ids, seen, choices, denied) = Default::default();
        Self { kinds: ANY, facts, stated: None, fact_ids, seen, choices, denied, added }
    }
}

impl Compiler {
    pub fn rule(&mut self, mut ids: Vec<Id>) -> Rule {
        let mut seen = HashSet::from([TRUE]);
        ids.retain(|&id| seen.insert(id));
        let mut key = ids.clone();
        key.sort_unstable();
        *self.known.entry(key).or_insert_with(|| {
            self.grammar.rules.push(Vec::new());
            self.pending.push((self.grammar.rules.len() - 1, ids));
            self.grammar.rules.len() - 1
        })
    }

    fn define(&mut self, rule: Rule, ids: Vec<Id>) -> Result<()> {
        let mut branches = vec![Branch::new(ids)];
        while let Some(mut branch) = branches.pop() {
            self.take_in(&mut branch)?;
            let listed =
                branch.facts.iter().find(|fact| matches!(***fact, Term::Values(..))).cloned();
            if branch.kinds == 0 {
                continue;
            } else if let Some(Term::Values(values, _)) = listed.as_deref() {
                self.enumerate(rule, &branch, values, &mut branches)?;
            } else if let Some(choice) = branch.choices.pop() {
                self.choose(branch, choice, &mut branches)?;
            } else if branch.stated.is_none() {
                self.split_by_kind(branch, &mut branches)?;
            } else if let Some(denied) = branch.denied.pop() {
                match self.verdict(denied, &branch, 0)? {
                    Some(true) => continue,
                    Some(false) => {}
                    None => branch.added.push(self.negation(denied, &branch)?),
                }
                branches.push(branch);
            } else {
                let shape = self.shape(&branch)?;
                self.add_shape(rule, shape)?;
            }
        }
        Ok(())
    }

    fn add_shape(&mut self, rule: Rule, shape: Shape) -> Result<()> {
        self.grammar.rules[rule].push(self.grammar.shapes.len());
        self.grammar.shapes.push(shape);
        self.grammar.owners.push(rule);
        self.terms.work.spend(64)
    }

    fn take_in(&mut self, branch: &mut Branch) -> Result<()> {
        while let Some(id) = branch.added.pop() {
            self.terms.work.spend(2)?;
            let term = self.terms.get(id);
            match &*term {
                _ if !branch.seen.insert(id) => {}
                Term::All(ids) => branch.added.extend(ids.iter().rev()),
                Term::Any(ids) | Term::One(ids) if ids.is_empty() => branch.kinds = 0,
                Term::Any(_) | Term::One(_) => branch.choices.push(id),
                Term::Not(denied) => branch.denied.push(*denied),
                fact => {
                    branch.kinds &= if let Term::Kinds(kinds) = fact { *kinds } else { ANY };
                    branch.facts.push(Rc::clone(&term));
                    branch.fact_ids.push(id);
                }
            }
        }
        Ok(())
    }

    fn copy(&mut self, branch: &Branch) -> Result<Branch> {
        self.terms.work.spend(16 + branch.seen.len() + branch.denied.len())?;
        Ok(branch.clone())
    }

    /// Of the values in a list, keeps those that satisfy all else.
    fn enumerate(
        &mut self,
        rule: Rule,
        branch: &Branch,
        values: &[Value],
        branches: &mut Vec<Branch>,
    ) -> Result<()> {
        let mut ids = [&branch.fact_ids[..], &branch.choices].concat();
        ids.extend(branch.denied.iter().map(|&denied| self.terms.not(denied)));
        let mut scalars = Vec::new();
        for value in values {
            if kind_of(value) & branch.kinds == 0 || !self.terms.all_hold(&ids, value)? {
                continue;
            } else if kind_of(value) & (ARRAY | OBJECT) != 0 {
                branches.push(Branch::new(vec![self.terms.structure(value)?]));
            } else {
                scalars.push(value);
            }
        }
        shapes::of_scalars(&scalars, branch.kinds)
            .into_iter()
            .try_for_each(|shape| self.add_shape(rule, shape))
    }

    fn choose(&mut self, mut branch: Branch, choice: Id, branches: &mut Vec<Branch>) -> Result<()> {
        let term = self.terms.get(choice);
        let (Term::Any(ids) | Term::One(ids)) = &*term else {
            unreachable!("only these are choices")
        };
        let is_exclusive = matches!(*term, Term::One(_));
        if let Some(values) = self.merged_lists(ids, is_exclusive)? {
            branch.added.push(self.terms.add(Term::values(values)));
            branches.push(branch);
            return Ok(());
        }
        let mut open = Vec::new();
        for (at, &id) in ids.iter().enumerate().rev() {
            match branch.stated.map_or(Ok(None), |_| self.verdict(id, &branch, 0))? {
                Some(true) if !is_exclusive => {
                    branches.push(branch);
                    return Ok(());
                }
                Some(false) => {}
                _ => open.push((at, id)),
            }
        }
        let may_overlap = is_exclusive && !self.are_tagged(ids, &branch)?;
        for &(at, id) in &open {
            let mut chosen = self.copy(&branch)?;
            chosen.added.push(id);
            if may_overlap {
                self.terms.work.spend(open.len())?;
                chosen
                    .denied
                    .extend(open.iter().filter(|other| other.0 != at).map(|other| other.1));
            }
            branches.push(chosen);
        }
        Ok(())
    }

    /// The values of a choice among lists, as one list.
    fn merged_lists(&mut self, ids: &[Id], is_exclusive: bool) -> Result<Option<Vec<Value>>> {
        self.terms.work.spend(4 * ids.len())?;
        let lists = ids.iter().map(|&id| self.terms.listed(id).map(<[Value]>::to_vec));
        let Some(lists) = lists.collect::<Option<Vec<_>>>() else { return Ok(None) };
        let (mut values, mut counts) = (Vec::new(), HashMap::<String, usize>::new());
        for (&id, list) in ids.iter().zip(lists) {
            for value in list {
                if self.terms.all_hold(&[id], &value)? {
                    *counts.entry(canonical(&value)).or_default() += 1;
                    values.push(value);
                }
            }
        }
        values.retain(|value| !is_exclusive || counts[&canonical(value)] == 1);
        Ok(Some(values))
    }

    fn split_by_kind(&mut self, mut branch: Branch, branches: &mut Vec<Branch>) -> Result<()> {
        let hints = branch.facts.iter().filter_map(|fact| match **fact {
            Term::Hint(kind) => Some(kind),
            _ => None,
        });
        if !branch.facts.iter().any(|fact| matches!(**fact, Term::Kinds(_))) {
            branch.kinds = hints.max().unwrap_or(ANY);
        }
        branch.stated = Some(branch.facts.len());
        for kind in [NULL, BOOLEAN, NUMBER, STRING, ARRAY, OBJECT] {
            if branch.kinds & kind != 0 {
                let mut part = Branch { kinds: branch.kinds & kind, ..self.copy(&branch)? };
                let few = match kind {
                    NULL => vec![Value::Null],
                    BOOLEAN => vec![false.into(), true.into()],
                    _ => Vec::new(),
                };
                part.added.extend((!few.is_empty()).then(|| self.terms.add(Term::values(few))));
                branches.push(part);
            }
        }
        Ok(())
    }
}
