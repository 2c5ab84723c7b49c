//! What reaches the model of a tool's schema, through a template that rewrites it.

use super::{asking, vocabulary};
use crate::chat::conversation::{Conversation, Tool};
use crate::chat::format::Format;
use crate::json;

/// Shows names, types and descriptions, and takes a parameter named `type` for the keyword.
const LOSSY: &str = "{# <tool_call> #}{% macro show(all) %}{% for name, p in all.items() if name != 'type' %}\
    {{ name }}:{{ p.type }}{{ '?' if p.nullable }}{{ p.description }}({{ show(p.properties or {}) }}){% endfor %}{% endmacro %}\
    {% for t in tools %}{{ show(t.function.parameters.properties) }} {{ t.function.description }}{% endfor %}";

fn shown(template: &str, parameters: &str) -> String {
    let (metadata, tokenizer) = vocabulary(&[]);
    let parameters = json::parse(parameters).unwrap();
    let tool =
        Tool { name: "f".into(), description: "Finds.".into(), parameters, ..Tool::default() };
    let format = Format::new(&metadata, &tokenizer, Some(template)).unwrap();
    let prompt =
        format.prompt(&Conversation { tools: vec![tool], ..asking("?") }, &tokenizer).unwrap();
    String::from_utf8(
        prompt.tokens.iter().flat_map(|&token| tokenizer.bytes(token).to_vec()).collect(),
    )
    .unwrap()
}

const OPTIONAL_FILTER: &str = r##"{"$defs": {"F": {"type": "object", "properties": {"age": {"type": "integer"}}}}, "properties": {"filter": {"anyOf": [{"$ref": "#/$defs/F"}, {"type": "null"}], "description": "Who"}}}"##;

#[test]
fn references_are_resolved_only_for_a_template_that_would_not_show_them() {
    assert_eq!(shown(LOSSY, OPTIONAL_FILTER), "filter:object?Who(age:integer()) Finds.");
    let whole = "{# <tool_call> #}{% for t in tools %}{{ t.function.description }}{{ t.function.parameters | tojson }}{% endfor %}";
    assert_eq!(shown(whole, OPTIONAL_FILTER), format!("Finds.{OPTIONAL_FILTER}"));
}

#[test]
fn what_the_template_leaves_out_is_added_to_the_description() {
    let parameters = r#"{"properties": {"a": {"type": "string"}, "type": {"type": "string"}, "n": {"type": "integer", "enum": [1, 2]}}}"#;
    assert_eq!(
        shown(LOSSY, parameters),
        "a:string()n:integer() Finds.\nThe parameter `type`, as JSON Schema: {\"type\": \"string\"}\n\
         The parameter `n`, as JSON Schema: {\"type\": \"integer\", \"enum\": [1, 2]}"
    );
}

#[test]
fn recursive_and_multiplying_references_stay_bounded_and_defined() {
    let level = |n| {
        format!(
            r##""{n}": {{"properties": {{"a": {{"$ref": "#/$defs/{0}"}}, "leaf{n}": {{"$ref": "#/$defs/{0}"}}}}}}"##,
            (n + 1) % 40
        )
    };
    let levels = Vec::from_iter((0..40).map(level)).join(", ");
    let text = shown(LOSSY, &format!(r##"{{"$ref": "#/$defs/0", "$defs": {{{levels}}}}}"##));
    assert!(text.contains("leaf39") && text.len() < 64 << 10, "{}", text.len());
}
