//! JSON schemas as grammars that are followed byte by byte, while decoding.
//!
//! A schema is read into [`terms`], which [`compile`] multiplies out into rules and shapes. Whatever
//! the [`Matcher`] lets through can be finished as a valid document, and it lets every valid value
//! through in some spelling, but for the few that docs/chat.md lists.

mod automaton;
mod character;
mod compile;
mod decimal;
mod distinct;
mod formats;
mod keywords;
mod matcher;
mod negate;
mod nfa;
mod number;
mod pattern;
mod position;
mod prune;
mod shapes;
mod step;
mod string;
mod terms;
#[cfg(test)]
mod tests;
mod work;

pub use matcher::Matcher;
use number::Numbers;
use string::Strings;

use crate::json::Value;

/// An index into [`Grammar::rules`]. The whole document is rule 0.
type Rule = usize;

#[derive(Default)]
pub struct Grammar {
    /// For each rule, the shapes that its value may take. None, if nothing satisfies it.
    rules: Vec<Vec<usize>>,
    shapes: Vec<Shape>,
    /// For each shape, the rule that has it.
    owners: Vec<Rule>,
    /// Whether the document goes on a line of text, and so may start with a space.
    follows_text: bool,
}

enum Shape {
    /// `true`, `false`, `null` or numbers: their spellings, sorted, and how many values they spell.
    Words(Vec<String>, usize),
    /// The contents of strings, sorted.
    Texts(Vec<String>),
    String(Strings),
    Number(Numbers),
    Array(Arrays),
    Object(Objects),
}

struct Arrays {
    leading: Vec<Rule>,
    rest: Rule,
    min: usize,
    max: usize,
    is_set: bool,
}

struct Objects {
    /// The keys that the schema names, sorted, and their properties in the same order.
    keys: Vec<String>,
    properties: Vec<Property>,
    required: usize,
    /// For keys of the model's choosing. No key fits two of these.
    others: Vec<Others>,
    needs_other: bool,
    min: usize,
    max: usize,
}

struct Property {
    rule: Rule,
    /// Its place among the required ones, which keep the schema's order.
    rank: Option<usize>,
}

struct Others {
    key: Rule,
    value: Rule,
    /// How many of the named keys fit `key`, and so are not for the model to choose.
    named: usize,
}

impl Arrays {
    fn item(&self, index: usize) -> Rule {
        self.leading.get(index).copied().unwrap_or(self.rest)
    }
}

/// Follows a `$ref` within one document, such as `#/$defs/node`.
pub fn resolve_reference<'a>(root: &'a Value, reference: &str) -> Option<&'a Value> {
    let pointer =
        reference.strip_prefix('#').filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
    pointer.split('/').skip(1).try_fold(root, |parent, step| {
        let step = step.replace("~1", "/").replace("~0", "~").replace("%20", " ");
        parent.get(&step).or_else(|| parent.items().get(step.parse::<usize>().ok()?))
    })
}

/// JSON Schema's name for a value's type.
pub fn type_name(value: &Value) -> &'static str {
    value.kind().rsplit(' ').next().unwrap_or_default()
}
