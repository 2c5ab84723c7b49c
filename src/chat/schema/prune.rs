//! Keeps only the shapes that can be finished, so that the matcher never walks into a dead end.

use super::terms::Terms;
use super::{Arrays, Grammar, Objects, Rule, Shape};
use crate::error::Result;

/// How many distinct items or keys a schema may insist on.
const MAX_COUNTED: usize = 10_000;
/// Counting looks this far into nested values, and takes one for all beyond.
const MAX_COUNTED_DEPTH: usize = 3;

impl Grammar {
    pub(super) fn is_possible(&self, rule: Rule) -> bool {
        !self.rules[rule].is_empty()
    }

    pub(super) fn prune(&mut self, terms: &mut Terms) -> Result<()> {
        let emptied = vec![Vec::new(); self.rules.len()];
        let mut doubtful = std::mem::replace(&mut self.rules, emptied);
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for (rule, shapes) in doubtful.iter_mut().enumerate().rev() {
                terms.work.spend(1)?;
                for shape in std::mem::take(shapes) {
                    let is_possible = self.can_finish(shape, terms)?;
                    changed |= is_possible;
                    if is_possible { &mut self.rules[rule] } else { &mut *shapes }.push(shape);
                }
            }
        }
        for shape in self.rules.concat() {
            if let Shape::Array(Arrays { is_set: true, min: min @ 2.., rest, .. }) =
                self.shapes[shape]
                && self.count(rest, min.min(MAX_COUNTED), 0, terms)? < min
            {
                terms.cannot_enforce(format_args!(
                    "'uniqueItems', where {min} distinct items may not exist,"
                ))?;
                if let Shape::Array(arrays) = &mut self.shapes[shape] {
                    arrays.is_set = false;
                }
            }
        }
        Ok(())
    }

    fn can_finish(&self, shape: usize, terms: &mut Terms) -> Result<bool> {
        Ok(match &self.shapes[shape] {
            Shape::Array(arrays) => {
                let distinct = arrays.min.min(arrays.leading.len() + 1);
                terms.work.spend(1 + distinct / 8)?;
                arrays.min <= arrays.max
                    && (0..distinct).all(|at| self.is_possible(arrays.item(at)))
            }
            Shape::Object(objects) => self.can_finish_object(objects, terms)?,
            _ => self.count_shape(shape, 1, 0, terms)? > 0,
        })
    }

    fn can_finish_object(&self, objects: &Objects, terms: &mut Terms) -> Result<bool> {
        let Objects { properties, required, needs_other, min, max, .. } = objects;
        terms.work.spend(1 + properties.len() / 8)?;
        let named = properties.iter().filter(|property| self.is_possible(property.rule)).count();
        let mut missing = min.saturating_sub(named).max(usize::from(*needs_other));
        for others in objects.others.iter().filter(|others| self.is_possible(others.value)) {
            if missing > 0 {
                let keys =
                    self.count(others.key, missing.min(MAX_COUNTED) + others.named, 0, terms)?;
                missing = missing.saturating_sub(keys.saturating_sub(others.named));
            }
        }
        Ok(missing == 0
            && *min.max(&(required + usize::from(*needs_other))) <= *max
            && properties
                .iter()
                .all(|property| property.rank.is_none() || self.is_possible(property.rule)))
    }

    /// A rule has at least so many values. Counting may stop at `most`.
    fn count(&self, rule: Rule, most: usize, depth: usize, terms: &mut Terms) -> Result<usize> {
        // Shapes of one kind may have values in common.
        let mut by_kind = [0; 4];
        for &shape in &self.rules[rule] {
            let kind = match self.shapes[shape] {
                Shape::Words(..) | Shape::Number(_) => 0,
                Shape::Texts(_) | Shape::String(_) => 1,
                Shape::Array(_) => 2,
                Shape::Object(_) => 3,
            };
            by_kind[kind] = self.count_shape(shape, most, depth, terms)?.clamp(by_kind[kind], most);
        }
        Ok(by_kind.iter().sum())
    }

    fn count_shape(
        &self,
        shape: usize,
        most: usize,
        depth: usize,
        terms: &mut Terms,
    ) -> Result<usize> {
        terms.work.spend(16 * most)?;
        let mut product = |parts: &mut dyn Iterator<Item = (Rule, bool)>| {
            let mut product = 1usize;
            for (rule, may_lack) in parts {
                if product < most && depth < MAX_COUNTED_DEPTH {
                    product *=
                        (self.count(rule, most, depth + 1, terms)? + usize::from(may_lack)).max(1);
                }
            }
            Ok(product)
        };
        match &self.shapes[shape] {
            Shape::Words(_, count) => Ok(*count),
            Shape::Texts(texts) => Ok(texts.len()),
            Shape::String(strings) => Ok(strings.count(most)),
            Shape::Number(numbers) => Ok(numbers.count(most)),
            Shape::Array(arrays)
                if arrays.max == usize::MAX
                    && !arrays.is_set
                    && arrays.leading.is_empty()
                    && self.is_possible(arrays.rest) =>
            {
                Ok(most)
            }
            Shape::Array(arrays) => {
                let len = if arrays.is_set { 1 } else { arrays.min.clamp(1, 64) };
                product(&mut (0..len.min(arrays.max)).map(|at| (arrays.item(at), arrays.min == 0)))
            }
            Shape::Object(objects) => {
                let has_choice = objects.min <= objects.required && objects.max == usize::MAX;
                let named = objects
                    .properties
                    .iter()
                    .filter(|property| has_choice || property.rank.is_some());
                let usable = objects.others.iter().filter(|others| {
                    has_choice && others.named == 0 && self.is_possible(others.value)
                });
                let keys = usable.take(1).map(|others| (others.key, !objects.needs_other));
                product(
                    &mut named.map(|property| (property.rule, property.rank.is_none())).chain(keys),
                )
            }
        }
    }
}
