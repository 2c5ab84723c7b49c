mod instances;

use std::sync::Arc;

use super::automaton::Automaton;
use super::pattern::Node;
use super::terms::Terms;
use super::work::Work;
use super::{Grammar, Matcher, keywords};
use crate::json::{self, Value, object};
use crate::util::{Rng, fuzz_text};

fn grammar(schema: &str) -> crate::error::Result<Arc<Grammar>> {
    Grammar::strict(&json::parse(schema).unwrap())
}

/// Whether the document can be written, in tokens of up to `most` bytes.
fn takes(grammar: &Arc<Grammar>, document: &str, most: usize) -> bool {
    let mut matcher = Matcher::new(grammar.clone());
    let mut tokens = document.as_bytes().chunks(most);
    tokens.all(|token| matcher.allows(token).then(|| matcher.accept(token)).is_some())
        && matcher.may_end()
}

const TREE: &str = r##"{"$ref": "#/$defs/node", "$defs": {"node": {"type": "object",
    "required": ["n"], "properties": {"n": {"type": "integer"},
    "kids": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/node"}}}}}}"##;

/// A schema, documents that it takes, and documents that it does not.
#[rustfmt::skip]
const CASES: &[(&str, &[&str], &[&str])] = &[
    ("{}", &["null", "-0.5e+10", "1e-100", r#"[1, {"a": [true], "": "\u00e9\ud83d\ude00é\u0041"}]"#],
        &["", "01", "1.", "1e999", "[1,]", r#"{"a":1,}"#, r#""\ud83d""#, r#""\ude00""#, "\"\n\"", "1 1", r#"{"a":1,"\u0061":2}"#]),
    // White space.
    ("true", &["{\n    \"a\": [\n\t\t1\n  ]\n}", "[ 1 ]"], &[" 1", "\n1", "\t{}", "[\n\n]", "[  ]", "[\t]", "[\n     1]", "[\n\t\t1]"]),
    (r#"{"type": ["boolean", "null"]}"#, &["true", "null"], &["0", "tru"]),
    // Numbers.
    (r#"{"type": "integer", "minimum": -12, "exclusiveMaximum": 130}"#, &["-12", "0", "129"], &["-13", "130", "1.5"]),
    (r#"{"type": "integer", "minimum": 95, "maximum": 120, "multipleOf": 7}"#, &["98", "119"], &["91", "99"]),
    (r#"{"type": "integer", "maximum": 18446744073709551615}"#, &["18446744073709551615", "-123456789012345678901234567890123456789012345"],
        &["18446744073709551616"]),
    (r#"{"type": "number", "exclusiveMinimum": 0.1, "maximum": 1}"#, &["0.11", "1", "1.00", "25e-2", "0.1E+1"],
        &["0.1", "1e-1", "1.01", "1e9", "0.10000000000000000001"]),
    (r#"{"type": "number", "exclusiveMinimum": 0}"#, &["3e-5", "3e-05", "5e-324", "1.7976931348623157e308"], &["0", "0e1", "-3e-5", "1e-999"]),
    (r#"{"type": "number", "multipleOf": 0.01}"#, &["19.99", "0.070", "1e-2", "1.2345e3"], &["19.999", "19.999e1", "1e-3"]),
    (r#"{"allOf": [{"type": "number", "minimum": 3}, {"type": "integer", "maximum": 4}]}"#, &["3", "4"], &["3.5", "5"]),
    // Lists of values.
    (r#"{"enum": [1, 12, 1e-5, "a", "aé", [1, 2]]}"#, &["1", "12", "1e-5", "0.00001", r#""a""#, r#""a\u00e9""#, "[1, 2]", "[\n  1,\n  2\n]"],
        &["2", r#""b""#, "[1]"]),
    (r#"{"type": "string", "maxLength": 1, "enum": [1, "a", "ab"]}"#, &[r#""a""#], &["1", r#""ab""#]),
    (r#"{"enum": [{"a": 1}, {"b": 2}, [1], [1, 1]], "required": ["a"], "uniqueItems": true}"#, &[r#"{"a":1}"#, "[1]"], &[r#"{"b":2}"#, "[1,1]"]),
    // Arrays, and pydantic's sets.
    (r#"{"type": "array", "prefixItems": [{"const": 1}], "items": {"type": "null"}, "minItems": 2, "maxItems": 3}"#,
        &["[1,null]", "[1, null, null]"], &["[1]", "[null,null]", "[1,null,null,null]"]),
    (r#"{"type": "array", "uniqueItems": true}"#, &[r#"["a","ab",1,12,[1],true,{"a":1},{"a":2}]"#],
        &[r#"["a","\u0061"]"#, "[1,10e-1]", r#"[{"a":1,"b":2},{"b":2, "a":1}]"#]),
    (r#"{"items": {"type": "integer", "minimum": 1000000000}, "uniqueItems": true}"#, &["[1700000000,1700000001]"], &["[1700000000,1700000000]"]),
    (r#"{"items": {"enum": ["ab", "ac", 1]}, "uniqueItems": true, "minItems": 3}"#, &[r#"["ac",1,"ab"]"#], &[r#"["ab",1,"ab"]"#]),
    (r#"{"items": {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.5}, "uniqueItems": true}"#, &["[0,1,0.5]"], &["[0.5,5e-1]"]),
    (r#"{"items": {"items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}, "uniqueItems": true, "minItems": 4}"#,
        &["[[true,true],[true,false],[false,true],[false,false]]"], &["[[true,true],[true,false],[false,true],[true,true]]"]),
    // Objects, and keyed dicts.
    (r#"{"properties": {"a": {"type": "null"}, "b": {"const": 2}, "c": false, "d": {}, "e": {}}, "required": ["e", "b"]}"#,
        &[r#"{"b":2,"e":1}"#, r#"{"d":0,"b":2,"e":1,"a":null}"#],
        &["{}", r#"{"e":1,"b":2}"#, r#"{"b":2,"e":1,"c":1}"#, r#"{"b":2,"b":2,"e":1}"#, r#"{"d":0,"b":2,"d":0,"e":1}"#]),
    (r#"{"properties": {"a": {"const": 1}}, "additionalProperties": {"const": 2}, "maxProperties": 2}"#,
        &[r#"{"ab":2,"a":1}"#, r#"{"":2}"#], &[r#"{"a":2}"#, r#"{"\u0061":2}"#, r#"{"x":2,"y":2,"z":2}"#]),
    (r#"{"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "null"}, "minProperties": 2}"#,
        &[r#"{"b":null,"a":null}"#], &[r#"{"a":null}"#, r#"{"a":null,"c":null}"#]),
    (r#"{"type": "object", "propertyNames": {"maxLength": 1}, "patternProperties": {"^[ab]": {"const": 1}, "b": {"type": "integer"}}}"#,
        &[r#"{"b":1,"a":1}"#], &[r#"{"b":2}"#, r#"{"ab":1}"#, r#"{"a":1,"a":1}"#]),
    (TREE, &[r#"{"n":1,"kids":[{"n":2,"kids":[]},{"n":3}]}"#], &[r#"{"n":1,"kids":[{}]}"#]),
    // Exactly one, and other denials.
    (r#"{"properties": {"k": {"enum": [1, 2]}}, "required": ["k"], "oneOf": [
        {"properties": {"k": {"const": 1}, "x": {"type": "null"}}, "required": ["x"]}, {"properties": {"k": {"const": 2}}}]}"#,
        &[r#"{"k":1,"x":null}"#, r#"{"k":2}"#], &[r#"{"k":1}"#, r#"{"k":3}"#]),
    (r#"{"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}"#,
        &[r#"{"a":1}"#, r#"{"b":1}"#], &["{}", r#"{"a":1,"b":1}"#]),
    (r#"{"oneOf": [{"type": "number", "maximum": 5}, {"type": "integer"}, {"enum": [0.5, "a"]}, {"type": "string", "pattern": "^a"}]}"#,
        &["1.5", "6", r#""ab""#], &["1", "1.0", "0.5", "5.5", r#""a""#]),
    (r#"{"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, 3]}]}"#, &["1", "3"], &["2", "2.0"]),
    (r#"{"oneOf": [{"items": {"type": "number"}}, {"items": {"type": "integer"}}]}"#, &["[1,1.5]"], &["[]", "[1]"]),
    (r#"{"type": "object", "oneOf": [{"additionalProperties": {"type": "null"}}, {"additionalProperties": {"type": "string"}}]}"#,
        &[r#"{"a":null,"b":null}"#, r#"{"a":""}"#], &["{}", r#"{"a":null,"b":""}"#]),
    (r#"{"properties": {"a": {"type": "boolean"}, "b": {"not": {"type": "null"}}, "c": {"not": {}}}, "dependentRequired": {"b": ["a"]},
        "if": {"properties": {"a": {"const": true}}, "required": ["a"]}, "then": {"required": ["b"]}}"#,
        &["{}", r#"{"a":false}"#, r#"{"a":true,"b":1}"#], &[r#"{"a":true}"#, r#"{"b":1}"#, r#"{"a":true,"b":null}"#, r#"{"c":1}"#]),
    // Strings.
    (r#"{"type": "string", "minLength": 2, "maxLength": 3}"#, &[r#""é\n""#, r#""😀漢a""#], &[r#""é""#, r#""abcd""#]),
    (r#"{"type": "string", "pattern": "^(a|b?c*)*[^a-y\"]{2}\\.é$", "maxLength": 7}"#,
        &[r#""zz.é""#, r#""acbz\n.\u00e9""#], &[r#""za.é""#, r#""aaaazz.é""#]),
    (r#"{"type": "string", "pattern": "^(abc)*$|^x$", "minLength": 2, "maxLength": 5}"#, &[r#""abc""#], &[r#""x""#, r#""abcabc""#]),
    (r#"{"type": "string", "pattern": "^a|\\d-|z$"}"#, &[r#""b1-b""#, r#""ab""#, r#""bz""#], &[r#""b-1""#, r#""za""#]),
    (r#"{"type": "string", "pattern": "^(\\w{1,2}\\s?){2,4}$"}"#, &[r#""ab""#, r#""abcdefgh ""#, r#""a b cde""#], &[r#""a""#, r#""a b c def""#]),
    (r#"{"type": "string", "pattern": "^((?!ab).)*$"}"#, &[r#""aacb""#], &[r#""aab""#]),
    (r#"{"type": "string", "format": "date-time"}"#, &[r#""2024-02-29T23:59:00Z""#], &[r#""2024-04-31T00:00:00Z""#, r#""2100-02-29T00:00:00Z""#]),
    (r#"{"type": "string", "format": "date", "pattern": "^2[0-9-]{9}$"}"#, &[r#""2000-02-29""#], &[r#""1999-01-01""#, r#""2222222222""#]),
    (r#"{"type": "string", "format": "email"}"#, &[r#""o'brien@example.org""#], &[r#""a..b@example.org""#, r#""a@-b.org""#]),
    (r#"{"type": "string", "pattern": "^(?!\\.)(?!.*\\.\\.)[\\w.']+@[a-z.]+$"}"#, &[r#""a.b@c.d""#], &[r#"".a@b""#, r#""a@b..c""#]),
    (r#"{"type": "string", "pattern": "^(?!^[-+.]*$)[+-]?0*(?:\\d{0,3}|(?=[\\d.]{1,6}0*$)\\d{0,3}\\.\\d{0,2}0*)$"}"#,
        &[r#""-123.450""#, r#"".5""#], &[r#""-.""#, r#""""#, r#""1234.5""#, r#""1.234""#]),
    (r#"{"anyOf": [{"type": "string", "format": "ipv6"}, {"type": "string", "format": "duration"}]}"#,
        &[r#""::1""#, r#""1:2:3:4:5:6:7::""#, r#""::FFFF:1.2.3.4""#, r#""P1DT1.5S""#], &[r#""1::2::3""#, r#""1:2:3""#, r#""P""#, r#""P1DT""#]),
    (r#"{"type": "string", "format": "uri"}"#, &[r#""https://a.org:80/b%20?c=d#e""#, r#""mailto:a@b.org""#, r#""file:///a""#],
        &[r#""a.org""#, r#""https://""#, r#""http://a b""#]),
];

#[test]
fn documents_are_taken_or_refused_as_the_schema_says() {
    for (schema, good, bad) in CASES {
        let grammar = grammar(schema).unwrap_or_else(|error| panic!("{schema}: {error}"));
        for (documents, wanted) in [(good, true), (bad, false)] {
            for (document, most) in documents.iter().flat_map(|text| [(text, 1), (text, 4)]) {
                assert_eq!(takes(&grammar, document, most), wanted, "{schema}: {document}");
            }
        }
    }
}

/// Writes what the grammar allows, which must never be a dead end. Returns it if it is whole.
fn walk(grammar: &Arc<Grammar>, seed: u64, most_bytes: usize) -> Option<Value> {
    let (mut rng, mut matcher) = (Rng::new(seed), Matcher::new(grammar.clone()));
    let mut text = Vec::new();
    while !(matcher.is_finished() || matcher.may_end() && rng.below(3) == 0) {
        if text.len() == most_bytes {
            return None;
        }
        // Favouring the bytes that close things keeps documents short.
        let mut bytes = Vec::from_iter((0..=255).chain(b"\"]},".repeat(20)));
        let draw = || (!bytes.is_empty()).then(|| bytes.swap_remove(rng.below(bytes.len())));
        let allowed = std::iter::from_fn(draw).find(|&byte| matcher.allows(&[byte]));
        text.push(
            allowed.unwrap_or_else(|| panic!("a dead end, seed {seed}: {}", text.escape_ascii())),
        );
        matcher.accept(&text[text.len() - 1..]);
    }
    Some(json::parse(str::from_utf8(&text).unwrap()).unwrap())
}

/// By the terms themselves, which share nothing with the shapes that the matcher follows.
fn is_valid(schema: &Value, value: &Value) -> bool {
    let mut terms = Terms::new(false);
    let root = keywords::read(schema, &mut terms).unwrap();
    terms.all_hold(&[root], value).unwrap()
}

#[test]
fn a_random_walk_meets_no_dead_end_and_writes_a_valid_value() {
    for (text, ..) in CASES {
        let (schema, grammar) = (json::parse(text).unwrap(), grammar(text).unwrap());
        for value in (0..6).filter_map(|seed| walk(&grammar, seed, 120)) {
            assert!(is_valid(&schema, &value), "{text}: {value}");
        }
    }
}

#[test]
fn a_fuzzed_schema_is_refused_or_can_be_walked() {
    fuzz_text("chat/schema", 300, CASES.iter().map(|case| case.0), |text| {
        let grammar = json::parse(text).and_then(|schema| Grammar::strict(&schema));
        grammar.inspect(|grammar| _ = walk(grammar, 0, 24)).is_ok()
    });
}

#[test]
fn the_last_of_thousands_of_alternatives_is_kept() {
    let constant = |number: usize| object! {"const": format!("v{number}")};
    let tagged = |number| object! {"type": "object", "properties": object! {"k": constant(number)}, "required": ["k"]};
    let keyed =
        |number: usize| object! {"properties": object! {}, "required": [format!("v{number}")]};
    let cases: [(&dyn Fn(usize) -> Value, _, _); 3] = [
        (&constant, 5000, r#""v4999""#),
        (&tagged, 2000, r#"{"k":"v1999"}"#),
        (&keyed, 100, r#"{"v99":1}"#),
    ];
    for (alternative, count, last) in cases {
        for keyword in ["anyOf", "oneOf"] {
            let schema = object! {}.with(keyword, Value::from_iter((0..count).map(alternative)));
            assert!(takes(&Grammar::strict(&schema).unwrap(), last, 3), "{keyword}: {last}");
        }
    }
}

#[test]
fn an_ambiguous_pattern_has_few_states() {
    let pattern = Node::search(r"^(\w+\s?){1,90}$").unwrap();
    let automaton = Automaton::new(&[(pattern, true)], &mut Work::for_a_schema()).unwrap();
    assert!(automaton.accepts.len() < 3 * 90, "{}", automaton.accepts.len());
}

#[test]
fn only_a_calls_arguments_may_start_with_a_space() {
    let grammar = Grammar::lenient(&object! {"type": "object", "contains": 1}).unwrap();
    assert_eq!([" {}", "  {}"].map(|text| takes(&grammar, text, 1)), [true, false]);
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name() {
    let doubling = format!(r#"{{"allOf": [{}true]}}"#, r#"{"anyOf": [{}, {}]},"#.repeat(40));
    for (schema, cause) in [
        (r#"{"items": {"contains": {}}}"#, "'contains'"),
        (r#"{"type": "array", "not": {"uniqueItems": true}}"#, "'uniqueItems'"),
        (r#"{"items": {"type": "boolean"}, "uniqueItems": true, "minItems": 3}"#, "'uniqueItems'"),
        (r#"{"pattern": "(?<=a)"}"#, "looks behind"),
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
