//! Every valid instance can be written. Each is drawn first, and then a schema that is true of it.

use super::{is_valid, takes, walk};
use crate::chat::schema::{Grammar, type_name};
use crate::json::{self, Style, Value, object};
use crate::util::Rng;

struct Draw(Rng);

impl Draw {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.below(choices.len())].clone()
    }

    fn maybe(&mut self, schema: &mut Value, keyword: &str, value: impl Into<Value>) {
        if self.0.below(2) == 0 {
            schema.set(keyword, value);
        }
    }

    fn text(&mut self) -> String {
        let characters = [
            'a', 'b', 'Z', '7', ' ', '\'', '"', '\\', '/', '\n', '\u{1}', '\u{7f}', 'é', '漢', '😀',
        ];
        (0..self.0.below(5)).map(|_| self.pick(&characters)).collect()
    }

    fn value(&mut self, depth: usize) -> Value {
        let len = self.0.below(4);
        match self.0.below(if depth == 0 { 6 } else { 10 }) {
            0 => self.pick(&[
                Value::Null,
                true.into(),
                false.into(),
                u64::MAX.into(),
                i64::MIN.into(),
            ]),
            1 => (self.0.next_u64() as i64 >> self.0.below(64)).into(),
            2 => {
                Some(f64::from_bits(self.0.next_u64())).filter(|number| number.abs() < 1e300).into()
            }
            3 => self.pick(&[3e-5, 1e-100, -2.5, 19.99, 1e16, 0.0, 5e-324]).into(),
            4 | 5 => self.text().into(),
            6 | 7 => (0..len).map(|_| self.value(depth - 1)).collect(),
            _ => (0..len)
                .fold(object! {}, |members, _| members.with(&self.text(), self.value(depth - 1))),
        }
    }

    fn schema(&mut self, value: &Value) -> Value {
        let mut schema = object! {"type": type_name(value)};
        match value {
            Value::String(text) => self.bound_string(&mut schema, text),
            Value::Array(items) => self.bound_array(&mut schema, items),
            Value::Object(members) => self.bound_object(&mut schema, members),
            _ if value.as_f64().is_some() => self.bound_number(&mut schema, value),
            _ => {}
        }
        let other = object! {"type": if value.is_null() { "string" } else { "null" }};
        match self.0.below(10) {
            0 => schema.with("enum", [value.clone(), "other".into()]),
            1 => object! {"oneOf": [other, schema]},
            2 => {
                object! {"oneOf": [object! {"const": "other"}, schema, object! {"const": [["other"]]}]}
            }
            3 => {
                object! {"anyOf": [object! {"type": type_name(value), "not": object! {"const": value}}, schema]}
            }
            4 => object! {"allOf": [schema, object! {"not": other}]},
            _ => schema,
        }
    }

    fn bound_number(&mut self, schema: &mut Value, value: &Value) {
        let number = value.as_f64().unwrap();
        let margin = number.abs() * self.pick(&[1e-9, 0.5, 3.0]) + 1e-300;
        self.maybe(schema, "minimum", value);
        self.maybe(schema, "maximum", value);
        self.maybe(schema, "exclusiveMinimum", number - margin);
        self.maybe(schema, "exclusiveMaximum", number + margin);
        // Spelt as a float, a long integer would be rounded when the test reads it back.
        if !matches!(value, Value::Float(_)) && (number.abs() > 1e15 || self.0.below(2) == 0) {
            schema.set("type", "integer");
        }
        if let Value::Int(whole) = value {
            self.maybe(schema, "multipleOf", (1..10).rfind(|factor| whole % factor == 0));
        }
    }

    fn bound_string(&mut self, schema: &mut Value, text: &str) {
        let piece = |character: char| {
            let literal = format!(r"\u{{{:x}}}", u32::from(character));
            let forms = ["C", "C+", "[^q]", "(C|q){1,3}", "(?=C)[^]", "(?!q)Cq*", r"[\s\S]{0,2}"];
            self.pick(&forms).replace('C', &literal)
        };
        let body: String = text.chars().map(piece).collect();
        let pattern = format!("{}{body}{}", self.pick(&["^", ""]), self.pick(&["$", ""]));
        self.maybe(schema, "pattern", pattern);
        self.maybe(schema, "minLength", text.chars().count());
        self.maybe(schema, "maxLength", text.chars().count());
    }

    fn bound_array(&mut self, schema: &mut Value, items: &[Value]) {
        let schemas = Value::from_iter(items.iter().map(|item| self.schema(item)));
        self.maybe(schema, "maxItems", items.len());
        let same =
            |a: &Value, b: &Value| a == b || a.as_f64().is_some() && a.as_f64() == b.as_f64();
        let are_distinct =
            (0..items.len()).all(|at| !items[..at].iter().any(|other| same(other, &items[at])));
        match self.0.below(3) {
            0 => {
                *schema =
                    schema.clone().merged(object! {"prefixItems": schemas, "minItems": items.len()})
            }
            _ => {
                *schema = schema.clone().merged(
                    object! {"items": object! {"anyOf": schemas}, "uniqueItems": are_distinct},
                )
            }
        }
    }

    fn bound_object(&mut self, schema: &mut Value, members: &[(String, Value)]) {
        let (mut properties, mut required, mut others) = (Vec::new(), Vec::new(), Vec::new());
        for (key, member) in members {
            let property = (key.clone(), self.schema(member));
            match self.0.below(3) {
                0 => others.push(property.1),
                1 => properties.insert(self.0.below(properties.len() + 1), property),
                _ => {
                    required.push(key);
                    properties.push(property);
                }
            }
        }
        schema.set("properties", Value::Object(properties));
        schema.set("required", required);
        schema.set("additionalProperties", object! {"anyOf": others});
        self.maybe(schema, "propertyNames", object! {"maxLength": 4});
        self.maybe(schema, "minProperties", members.len());
        self.maybe(schema, "maxProperties", members.len());
    }
}

#[test]
fn every_valid_instance_can_be_written_and_all_that_is_written_is_valid() {
    for seed in 0..600 {
        let mut draw = Draw(Rng::new(seed));
        let value = draw.value(2);
        let schema = json::parse(&draw.schema(&value).to_string()).unwrap();
        let grammar = Grammar::strict(&schema).unwrap_or_else(|error| panic!("{schema}: {error}"));
        let indented = Style { indent: Some(draw.pick(&["    ", "\t"])), ..Style::PRETTY };
        for style in [Style::COMPACT, Style { ensure_ascii: true, ..Style::SPACED }, indented] {
            let document = style.format(&value);
            assert!(takes(&grammar, &document, 1 + draw.0.below(6)), "{schema}: {document}");
        }
        if let Some(written) = walk(&grammar, seed, 60) {
            assert!(is_valid(&schema, &written), "{schema}: {written}");
        }
    }
}
