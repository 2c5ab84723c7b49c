//! What it takes for a value to fail a term, for `oneOf`, `not` and `if`.

use std::collections::HashSet;

use super::compile::{Branch, Compiler};
use super::decimal::Decimal;
use super::number::Bound;
use super::terms::{
    ANY, ARRAY, FALSE, Id, MAX_DEPTH, NUMBER, OBJECT, STRING, Source, TRUE, Term, canonical,
    kind_of,
};
use crate::error::Result;
use crate::json::Value;

/// An array that must not be all of one sort shows it within so many items.
const MAX_ITEMS_TO_DIFFER: usize = 8;

impl Compiler {
    /// Whether the alternatives are objects that a required key tells apart. That spares the usual
    /// union a comparison of each two.
    pub fn are_tagged(&mut self, ids: &[Id], branch: &Branch) -> Result<bool> {
        let terms = &self.terms;
        let tags = |id: Id, key: &str| {
            let parts = terms.plain_parts(id);
            let mut all = parts.iter().copied().chain(branch.facts.iter().map(|fact| &**fact));
            let is_required = all.any(|part| matches!(part, Term::Required(name) if name == key));
            let mut lists = parts.iter().filter_map(|part| match part {
                Term::Property(name, value) if name == key => terms.listed(*value),
                _ => None,
            });
            lists.next().filter(|_| is_required && terms.kinds(id) & branch.kinds == OBJECT)
        };
        let mut steps = 0;
        let is_tag = |part: &Term| {
            let (Term::Property(key, _), mut seen) = (part, HashSet::new()) else { return false };
            ids.iter().all(|&id| {
                let tags = tags(id, key);
                steps += 16 + branch.facts.len() + 4 * tags.map_or(0, <[Value]>::len);
                tags.is_some_and(|tags| tags.iter().all(|tag| seen.insert(canonical(tag))))
            })
        };
        let are_tagged = terms.plain_parts(ids[0]).into_iter().any(is_tag);
        self.terms.work.spend(steps).map(|()| are_tagged)
    }

    /// Whether all of the branch's values satisfy a term, or none does, if either is plain to see.
    pub fn verdict(&mut self, id: Id, branch: &Branch, depth: usize) -> Result<Option<bool>> {
        self.terms.work.spend(2)?;
        let term = self.terms.get(id);
        Ok(match &*term {
            _ if depth > MAX_DEPTH / 4 => None,
            term if term.subject() & branch.kinds == 0 => Some(true),
            Term::All(ids) | Term::Any(ids) => {
                let is_all = matches!(*term, Term::All(_));
                let mut joint = Some(is_all);
                for &id in ids {
                    match self.verdict(id, branch, depth + 1)? {
                        Some(verdict) if verdict != is_all => return Ok(Some(verdict)),
                        verdict => joint = joint.and(verdict),
                    }
                }
                joint
            }
            Term::Not(id) => self.verdict(*id, branch, depth + 1)?.map(|verdict| !verdict),
            Term::Kinds(kinds) if branch.kinds & kinds == 0 => Some(false),
            Term::Kinds(kinds) => (branch.kinds & !kinds == 0).then_some(true),
            Term::Values(values, _) => {
                self.terms.work.spend(values.len() / 8)?;
                values.iter().all(|value| kind_of(value) & branch.kinds == 0).then_some(false)
            }
            Term::Required(key) => self.presence(key, branch)?.0,
            Term::Property(key, id) => self.verdict_on_member(key, *id, branch)?,
            Term::Matching(..) | Term::Additional(..) => {
                let mut joint = (!branch.takes_other_keys()).then_some(true);
                for key in branch.named_keys() {
                    let Some(id) = self.terms.for_key(&term, key)? else { continue };
                    match self.verdict_on_member(key, id, branch)? {
                        Some(false) => return Ok(Some(false)),
                        verdict => joint = joint.and(verdict),
                    }
                }
                joint
            }
            _ => branch.facts.iter().any(|fact| std::rc::Rc::ptr_eq(fact, &term)).then_some(true),
        })
    }

    /// Whether the key is sure to be there or not to be, and the terms for its value.
    fn presence(&mut self, key: &str, branch: &Branch) -> Result<(Option<bool>, Vec<Id>)> {
        self.terms.work.spend(branch.facts.len() / 2)?;
        let mut ids = Vec::new();
        for fact in &branch.facts {
            ids.extend(self.terms.for_key(fact, key)?);
        }
        let is_required =
            branch.facts.iter().any(|fact| matches!(&**fact, Term::Required(name) if name == key));
        let is_barred = ids.contains(&FALSE) || !self.is_meant(key, branch)?;
        Ok((if is_barred { Some(false) } else { is_required.then_some(true) }, ids))
    }

    fn verdict_on_member(&mut self, key: &str, id: Id, branch: &Branch) -> Result<Option<bool>> {
        let (is_there, known) = self.presence(key, branch)?;
        if is_there == Some(false) || id == TRUE || known.contains(&id) {
            return Ok(Some(true));
        }
        let kinds = known
            .iter()
            .fold(self.terms.kinds(id), |kinds, &known| kinds & self.terms.kinds(known));
        let mut none_does = kinds == 0;
        if let Some(values) =
            known.iter().find_map(|&known| self.terms.listed(known)).map(<[Value]>::to_vec)
        {
            let held = values.iter().map(|value| self.terms.all_hold(&[id], value));
            let held = held.collect::<Result<Vec<_>>>()?;
            if !held.contains(&false) {
                return Ok(Some(true));
            }
            none_does = !held.contains(&true);
        }
        Ok((none_does && is_there == Some(true)).then_some(false))
    }

    /// A term that only those of the branch's values satisfy that fail this one.
    pub fn negation(&mut self, id: Id, branch: &Branch) -> Result<Id> {
        let flipped = |bound: &Bound| Bound { value: bound.value.clone(), is_open: !bound.is_open };
        let (term, terms) = (self.terms.get(id), &mut self.terms);
        let ways = match &*term {
            Term::All(ids) => ids.iter().map(|&id| terms.not(id)).collect(),
            Term::Any(ids) | Term::One(ids) => {
                let none = Term::All(ids.iter().map(|&id| terms.not(id)).collect());
                let mut ways = vec![terms.add(none)];
                for at in (1..ids.len()).filter(|_| matches!(*term, Term::One(_))) {
                    terms.work.spend(at)?;
                    let another = terms.add(Term::Any(ids[..at].into()));
                    ways.push(terms.add(Term::All(vec![ids[at], another])));
                }
                ways
            }
            Term::Not(id) => vec![*id],
            Term::Kinds(kinds) => vec![terms.add(Term::Kinds(ANY & !kinds))],
            Term::Values(values, _) => self.other_values(id, values, branch)?,
            Term::Min(bound) => vec![terms.add(Term::Max(flipped(bound)))],
            Term::Max(bound) => vec![terms.add(Term::Min(flipped(bound)))],
            Term::Multiple(step, is_wanted) => vec![terms.add(Term::Multiple(*step, !is_wanted))],
            Term::Pattern(source, is_wanted) => {
                vec![terms.add(Term::Pattern(source.clone(), !is_wanted))]
            }
            Term::Size(kind, min, max) => {
                let fewer = min.checked_sub(1).map(|most| Term::Size(*kind, 0, most));
                let more = max.checked_add(1).map(|least| Term::Size(*kind, least, usize::MAX));
                fewer.into_iter().chain(more).map(|way| terms.add(way)).collect()
            }
            Term::Item(at, id) => vec![self.failing_item(*at, *id)],
            Term::Items(from, id) => {
                (*from..from + MAX_ITEMS_TO_DIFFER).map(|at| self.failing_item(at, *id)).collect()
            }
            Term::Required(key) => vec![terms.add(Term::Property(key.clone(), FALSE))],
            Term::Property(key, id) => vec![self.failing_member(key, *id)],
            Term::Matching(..) | Term::Additional(..) => self.failing_members(&term, branch)?,
            Term::Unique => self.cannot_deny("uniqueItems")?,
            Term::Names(_) => self.cannot_deny("propertyNames")?,
            _ => self.cannot_deny("unevaluatedProperties")?,
        };
        self.terms.work.spend(8 * ways.len())?;
        Ok(if let [only] = ways[..] { only } else { self.terms.add(Term::Any(ways)) })
    }

    fn cannot_deny(&self, keyword: &str) -> Result<Vec<Id>> {
        let place = "within 'not', 'if' or a 'oneOf' whose alternatives overlap";
        self.terms.cannot_enforce(format_args!("'{keyword}' {place}")).map(|()| vec![TRUE])
    }

    fn other_values(&mut self, id: Id, values: &[Value], branch: &Branch) -> Result<Vec<Id>> {
        let terms = &mut self.terms;
        if branch.kinds == STRING {
            return Ok(vec![terms.add(Term::Pattern(Source::Values(id), false))]);
        } else if branch.kinds & NUMBER == 0 {
            let mut denied = Vec::new();
            for value in values.iter().filter(|value| kind_of(value) == branch.kinds) {
                let structure = terms.structure(value)?;
                denied.push(terms.not(structure));
            }
            return Ok(vec![terms.add(Term::All(denied))]);
        }
        let mut points: Vec<Decimal> = values.iter().filter_map(Decimal::of).collect();
        points.sort_unstable();
        let bound = |at: Option<usize>| points.get(at?).cloned().map(Bound::open);
        let gap = |at: usize| {
            bound(at.checked_sub(1))
                .map(Term::Min)
                .into_iter()
                .chain(bound(Some(at)).map(Term::Max))
        };
        Ok((0..=points.len()).map(|at| terms.all(gap(at))).collect())
    }

    fn failing_item(&mut self, at: usize, id: Id) -> Id {
        let item = Term::Item(at, self.terms.not(id));
        self.terms.all([Term::Size(ARRAY, at + 1, usize::MAX), item])
    }

    fn failing_member(&mut self, key: &str, id: Id) -> Id {
        let property = Term::Property(key.into(), self.terms.not(id));
        self.terms.all([Term::Required(key.into()), property])
    }

    /// A named key fails, or else all of the others do.
    fn failing_members(&mut self, term: &Term, branch: &Branch) -> Result<Vec<Id>> {
        let mut ways = Vec::new();
        for key in branch.named_keys() {
            ways.extend(self.terms.for_key(term, key)?.map(|id| self.failing_member(key, id)));
        }
        match term {
            _ if !branch.takes_other_keys() => {}
            Term::Additional(names, sources, id) if sources.is_empty() => {
                let stranger = Term::Stranger(names.iter().cloned().collect(), self.terms.not(*id));
                ways.push(self.terms.add(stranger));
            }
            _ => ways.extend(self.cannot_deny("patternProperties")?),
        }
        Ok(ways)
    }
}
