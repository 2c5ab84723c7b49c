//! JSON schemas as grammars that are followed byte by byte, while decoding.
//!
//! Whatever the matcher lets through can be finished as a valid document. It does not let every
//! valid document through: properties come in the schema's order, for one.

mod compile;
mod matcher;
mod number;
mod pattern;
mod string;
#[cfg(test)]
mod tests;

pub use matcher::Matcher;
use number::Numbers;
use string::Strings;

use crate::json::Value;

/// An index into [`Grammar::rules`]. The whole document is rule 0.
type Rule = usize;

pub struct Grammar {
    /// For each rule, the shapes that its value may take. None, if nothing satisfies it.
    rules: Vec<Vec<usize>>,
    shapes: Vec<Shape>,
}

enum Shape {
    /// Whole values as JSON, sorted.
    Literals(Vec<String>),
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
}

struct Objects {
    properties: Vec<Property>,
    /// The properties' keys again, sorted.
    keys: Vec<String>,
    /// For values under any other key, if there may be such.
    others: Option<Rule>,
    may_be_empty: bool,
    max: usize,
}

struct Property {
    /// As JSON, quotes included.
    key: String,
    rule: Rule,
    required: bool,
    /// How many of the later properties are required.
    required_after: usize,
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
