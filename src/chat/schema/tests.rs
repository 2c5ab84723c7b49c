use std::sync::Arc;

use super::{Grammar, Matcher};
use crate::json;
use crate::util::{Rng, fuzz_text};

fn grammar(schema: &str) -> crate::error::Result<Arc<Grammar>> {
    Grammar::strict(&json::parse(schema).unwrap())
}

const TREE: &str = r##"{"$ref": "#/$defs/node", "$defs": {"node": {"type": "object",
    "required": ["n"], "properties": {"n": {"type": "integer"},
    "kids": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/node"}}}}}}"##;

/// A schema, documents that it takes, and documents that it does not.
#[rustfmt::skip]
const CASES: &[(&str, &[&str], &[&str])] = &[
    ("{}", &["null", "-0.5e+10", r#"[1, {"a": [true], "": "\u00e9\ud83d\ude00é"}]"#, "{\n  \"a\": 1\n}"],
        &["", "01", "1.", "[1,]", r#"{"a":1,}"#, r#""\ud83d""#, r#""\ude00""#, "\"\n\"", "[\n\n]", "1 1"]),
    (r#"{"type": ["boolean", "null"]}"#, &["true", "null"], &["0", "tru"]),
    (r#"{"type": "integer", "minimum": -12, "exclusiveMaximum": 130}"#, &["-12", "0", "129"], &["-13", "130", "1.5"]),
    (r#"{"type": "integer", "minimum": 95, "maximum": 120, "multipleOf": 7}"#, &["98", "119"], &["91", "99"]),
    (r#"{"type": "number", "exclusiveMinimum": 0.1, "maximum": 1}"#, &["0.11", "1", "1.00"], &["0.1", "1.01", "1e9"]),
    (r#"{"type": "string", "minLength": 2, "maxLength": 3}"#, &[r#""é\n""#, r#""😀漢a""#], &[r#""é""#, r#""abcd""#]),
    (r#"{"enum": [1, 12, "a", "ab", [1, 2]]}"#, &["1", "12", r#""a""#, "[1, 2]"], &["2", r#""b""#]),
    (r#"{"type": "string", "maxLength": 1, "enum": [1, "a", "ab"]}"#, &[r#""a""#], &["1", r#""ab""#]),
    (r#"{"type": "array", "prefixItems": [{"const": 1}], "items": {"type": "null"}, "minItems": 2, "maxItems": 3}"#,
        &["[1,null]", "[1, null, null]"], &["[1]", "[null,null]", "[1,null,null,null]"]),
    (r#"{"properties": {"a": {"type": "null"}, "b": {"const": 2}, "c": false}, "required": ["b"]}"#,
        &[r#"{"b":2}"#, r#"{"a":null,"b":2}"#], &["{}", r#"{"a":null}"#, r#"{"b":2,"c":1}"#, r#"{"b":2,"b":2}"#]),
    (r#"{"properties": {"a": {"const": 1}}, "additionalProperties": {"const": 2}, "maxProperties": 2}"#,
        &[r#"{"a":1,"ab":2}"#, r#"{"":2}"#], &[r#"{"a":2}"#, r#"{"\u0061":2}"#, r#"{"x":2,"y":2,"z":2}"#]),
    (r#"{"properties": {"k": {"enum": [1, 2]}}, "required": ["k"], "oneOf": [
        {"properties": {"k": {"const": 1}, "x": {"type": "null"}}, "required": ["x"]}, {"properties": {"k": {"const": 2}}}]}"#,
        &[r#"{"k":1,"x":null}"#, r#"{"k":2}"#], &[r#"{"k":1}"#, r#"{"k":3}"#]),
    (r#"{"allOf": [{"type": "number", "minimum": 3}, {"type": "integer", "maximum": 4}]}"#, &["3", "4"], &["3.5", "5"]),
    (TREE, &[r#"{"n":1,"kids":[{"n":2,"kids":[]},{"n":3}]}"#], &[r#"{"n":1,"kids":[{}]}"#]),
    (r#"{"type": "string", "pattern": "^(a|b?c*)*[^a-y\"]{2}\\.é$", "maxLength": 7}"#,
        &[r#""zz.é""#, r#""acbz\n.é""#], &[r#""za.é""#, r#""aaaazz.é""#]),
    (r#"{"type": "string", "pattern": "\\d-"}"#, &[r#""a1-b""#], &[r#""a-1""#]),
    (r#"{"type": "string", "format": "date-time"}"#, &[r#""2024-02-29T23:59:00Z""#], &[r#""2024-04-31T00:00:00Z""#]),
];

#[test]
fn documents_are_taken_or_refused_as_the_schema_says() {
    for (schema, good, bad) in CASES {
        let mut matcher = Matcher::new(grammar(schema).unwrap());
        for (documents, wanted) in [(good, true), (bad, false)] {
            for document in *documents {
                assert_eq!(
                    matcher.is_document(document.as_bytes()),
                    wanted,
                    "{schema}: {document}"
                );
            }
        }
    }
}

/// Writes what the grammar allows, which must never be a dead end, and must be JSON at its end.
fn walk(grammar: &Arc<Grammar>, seed: u64, most_bytes: usize) {
    let (mut rng, mut matcher) = (Rng::new(seed), Matcher::new(grammar.clone()));
    let mut text = Vec::new();
    while !(matcher.is_finished() || matcher.may_end() && rng.below(3) == 0)
        && text.len() < most_bytes
    {
        // Favouring the bytes that close things keeps documents short.
        let bytes = (0..=255).chain(b"\"]}".repeat(20));
        let allowed: Vec<u8> = bytes.filter(|&byte| matcher.allows(&[byte])).collect();
        if allowed.is_empty() {
            assert!(matcher.may_end(), "a dead end with seed {seed}: {}", text.escape_ascii());
            break;
        }
        text.push(allowed[rng.below(allowed.len())]);
        matcher.accept(&text[text.len() - 1..]);
    }
    let parses = str::from_utf8(&text).is_ok_and(|text| json::parse(text).is_ok());
    assert!(parses || !matcher.may_end(), "not JSON with seed {seed}: {}", text.escape_ascii());
}

#[test]
fn a_random_walk_meets_no_dead_end_and_writes_json() {
    for (schema, ..) in CASES {
        let grammar = grammar(schema).unwrap();
        (0..6).for_each(|seed| walk(&grammar, seed, 200));
    }
}

#[test]
fn a_fuzzed_schema_is_refused_or_can_be_walked() {
    fuzz_text("chat/schema", 300, CASES.iter().map(|case| case.0), |text| {
        let grammar = json::parse(text).and_then(|schema| Grammar::strict(&schema));
        grammar.inspect(|grammar| walk(grammar, 0, 24)).is_ok()
    });
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    let doubling = format!(r#"{{"allOf": [{}true]}}"#, r#"{"anyOf": [{}, {}]},"#.repeat(40));
    for (schema, cause) in [
        (r#"{"items": {"not": {}}}"#, "'not'"),
        (r#"{"type": "array", "uniqueItems": true}"#, "'uniqueItems'"),
        (r#"{"pattern": "(?=a)"}"#, "looks around"),
        (r#"{"pattern": "((a{999}){999}){999}"}"#, "too large"),
        (r#"{"$ref": "other.json"}"#, "other.json"),
        (r#"{"type": "text"}"#, "text"),
        (r#"{"type": "integer", "maximum": "15"}"#, "'maximum' is a string"),
        (r#"{"required": "a"}"#, "'required' is a string"),
        (r#"{"type": "integer", "minimum": 1.2, "maximum": 1.8}"#, "no value"),
        (r##"{"properties": {"a": {"$ref": "#"}}, "required": ["a"]}"##, "no value"),
        (&doubling, "too many combinations"),
    ] {
        let error = grammar(schema).err().expect(schema).to_string();
        assert!(error.contains(cause), "{schema}: {error}");
    }
}
