//! Templates of no known family, whose form is learned from what they render.

use std::sync::Arc;

use super::damage::{Call, calls_in, tools};
use super::{END, asking, vocabulary};
use crate::chat::conversation::{Conversation, Message, Role, ToolCall, ToolChoice};
use crate::chat::format::Format;
use crate::chat::guide::Guide;
use crate::chat::reply::Sorted;
use crate::engine::Finish;
use crate::json::object;
use crate::tokenizer::{Controls, Tokenizer};

/// Before, between and after the calls, and each call. `@k` and `@v` repeat for each argument.
#[rustfmt::skip]
const FORMS: [[&str; 4]; 17] = [
    ["<CALLS>[", ", ", "]</CALLS>", r#"{"name": "@name", "arguments": @json}"#],
    ["<|START_ACTION|>[\n", ",\n", "\n]<|END_ACTION|>", r#"{"tool_call_id": "{{ loop.index0 }}", "tool_name": "@name", "parameters": @json}"#],
    ["Action:\n```json\n[", ",", "]\n```", r#"{"action": "@name", "action_input": @json}"#],
    ["<|tools_prefix|>[", ", ", "]<|tools_suffix|>", r#"{"@name": @json}"#],
    ["", "", "", r#"<use>{"arguments": @json, "name": "@name"}</use>"#],
    ["", "\n", "", r#"{"name": "@name", "parameters": @json}"#],
    ["[TOOL_CALLS][", ", ", "]", r#"{"name": "@name", "arguments": @json, "id": "{{ c.id }}"}"#],
    ["", "", "", "[TOOL_CALLS]@name[CALL_ID]{{ c.id }}[ARGS]@json"],
    ["<|calls|>", "", "", "<|call:begin|>{{ c.id }}<|call:name|>@name<|call:args|>@json<|call:end|>"],
    ["<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>@name\n```json\n{{ '' + c.function.arguments }}\n```<｜tool▁call▁end｜>"],
    ["", "", "", "<function=@name>@json</function>"],
    ["", "\n", "", "CALL @name WITH @json END"],
    ["<|call_start|>[", ", ", "]<|call_end|>", "@name(@(@k={{ v | tojson }}{{ ', ' if not loop.last }}@))"],
    ["", "\n", "", "<seed:tool_call>\n<function=@name>\n@(<parameter=@k>@v</parameter>\n@)</function>\n</seed:tool_call>"],
    ["<m:tool_call>\n", "", "</m:tool_call>", "<invoke name=\"@name\">\n@(<param name=\"@k\">@v</param>\n@)</invoke>\n"],
    ["", "", "", "[DO]@name@([KEY]@k[VALUE]@v[/VALUE]@)[/DO]"],
    ["", "\n", "", "<@name>\n@(<@k>@v</@k>\n@)</@name>"],
];

fn template([before, between, after, call]: [&str; 4]) -> String {
    let call = (call
        .replace("@name", "{{ c.function.name }}")
        .replace("@json", "{{ c.function.arguments | tojson }}"))
    .replace("@(", "{% for k, v in c.function.arguments.items() %}")
    .replace("@)", "{% endfor %}")
    .replace("@k", "{{ k }}")
    .replace("@v", "{{ v }}");
    format!(
        "{{{{ tools | tojson if tools }}}}{{% for m in messages %}}<|{{{{ m.role }}}}|>\
         {{% if m.reasoning_content %}}<plan>{{{{ m.reasoning_content }}}}</plan>{{% endif %}}{{{{ m.content }}}}\
         {{% for c in m.tool_calls %}}{{{{ {before:?} if loop.first else {between:?} }}}}{call}\
         {{{{ {after:?} if loop.last }}}}{{% endfor %}}<|im_end|>{{% endfor %}}\
         {{{{ '<|assistant|>' if add_generation_prompt }}}}"
    )
}

struct Model {
    format: Format,
    tokenizer: Arc<Tokenizer>,
}

impl Model {
    fn new(template: &str, controls: &[&str]) -> Self {
        let (metadata, tokenizer) = vocabulary(controls);
        Self {
            format: Format::new(&metadata, &tokenizer, Some(template)).unwrap(),
            tokenizer: Arc::new(tokenizer),
        }
    }

    fn prompt(&self, conversation: &Conversation) -> String {
        let tokens = self.format.prompt(conversation, &self.tokenizer).unwrap().tokens;
        String::from_utf8(
            tokens.iter().flat_map(|&token| self.tokenizer.bytes(token).to_vec()).collect(),
        )
        .unwrap()
    }

    /// What the template renders for these calls, which is what the model would write.
    fn writes(&self, calls: &[Call]) -> String {
        let call = |(name, arguments): &Call| ToolCall {
            id: "call00000".into(),
            name: name.clone(),
            arguments: arguments.to_string(),
        };
        let mut conversation = offering(ToolChoice::Auto);
        conversation.messages.push(Message {
            calls: calls.iter().map(call).collect(),
            ..Message::new(Role::Assistant, "")
        });
        let prompt = self.prompt(&conversation);
        prompt.split_once("<|assistant|>").unwrap().1.split_once("<|im_end|>").unwrap().0.into()
    }

    /// The reply, if the guide lets the model write all of `output`.
    fn reply(&self, conversation: &Conversation, output: &[(&str, Controls)]) -> Sorted {
        let rules = self.format.prompt(conversation, &self.tokenizer).unwrap().rules;
        let mut guide = Guide::new(rules, self.tokenizer.clone());
        for token in self.tokenizer.encode_segments(output).into_iter().chain([END]) {
            if !guide.is_done() {
                let token = guide.forced().or(guide.allows(token).then_some(token));
                guide.accept(token.unwrap_or_else(|| panic!("not allowed: {output:?}")));
            }
        }
        while let Some(token) = guide.forced() {
            guide.accept(token);
        }
        guide.finish(Finish::EndToken);
        guide.parser.sorted
    }
}

fn offering(tool_choice: ToolChoice) -> Conversation {
    Conversation { tools: tools().to_vec(), tool_choice, ..asking("Go on.") }
}

#[test]
fn what_a_template_renders_is_read_back_and_can_be_enforced() {
    let calls = [
        ("save".to_owned(), object! {"path": "7", "body": "a \"b\"\n<c>"}),
        ("run".to_owned(), object! {"command": "ls", "seconds": 5}),
    ];
    for form in FORMS {
        let model = Model::new(&template(form), &[]);
        assert!(!model.prompt(&offering(ToolChoice::Auto)).contains("To call one"), "{form:?}");
        let output = format!("<plan>Hm.</plan>Saving.\n{}", model.writes(&calls));
        let sorted = model.reply(&offering(ToolChoice::Auto), &[(&output, Controls::Recognised)]);
        assert_eq!(
            (&*sorted.reasoning, &*sorted.answer, &*calls_in(&sorted)),
            ("Hm.", "Saving.", &calls[..]),
            "{output}"
        );
        if !form[3].starts_with("<use>") {
            let output = model.writes(&calls[1..]);
            let sorted =
                model.reply(&offering(ToolChoice::Required), &[(&output, Controls::Recognised)]);
            assert_eq!((&*sorted.answer, &*calls_in(&sorted)), ("", &calls[1..]), "{output}");
        }
    }
}

#[test]
fn a_model_is_told_of_a_form_if_its_template_shows_none_that_can_be_read() {
    for call in ["", "I used @name on {{ c.function.arguments.values() | join }}"] {
        let prompt =
            Model::new(&template(["", "", "", call]), &[]).prompt(&offering(ToolChoice::Auto));
        assert!(prompt.contains("<tool_call>\n{\"name\": \"TOOL_NAME\""), "{prompt}");
    }
}

#[test]
fn a_template_that_insists_on_short_ids_gets_them() {
    let check = "{{ raise_exception('nine!') if c.id | length != 9 }}[TOOL_CALLS]@name[CALL_ID]{{ c.id }}[ARGS]@json";
    let mut conversation = offering(ToolChoice::Auto);
    let call =
        ToolCall { id: "toolu_01A09q90qw90".into(), name: "now".into(), arguments: "{}".into() };
    conversation.messages.push(Message { calls: vec![call], ..Message::new(Role::Assistant, "") });
    conversation.messages.push(Message::new(Role::Tool, "noon"));
    let prompt = Model::new(&template(["", "", "", check]), &[]).prompt(&conversation);
    assert!(prompt.contains("[CALL_ID]call00000[ARGS]{}<|im_end|><|tool|>noon"), "{prompt}");
}

#[test]
fn a_bare_call_and_an_answer_under_a_schema_may_start_alike() {
    let model = Model::new(&template(FORMS[5]), &[]);
    let conversation =
        Conversation { schema: Some(object! {"type": "object"}), ..offering(ToolChoice::Auto) };
    let reply = |output| model.reply(&conversation, &[(output, Controls::Recognised)]);
    let answer = r#"{"name": "rune"}"#;
    assert_eq!(reply(answer), Sorted { answer: answer.into(), ..Sorted::default() });
    assert_eq!(
        calls_in(&reply(r#"{"name": "now", "parameters": {}}"#)),
        [("now".into(), object! {})]
    );
}

#[test]
fn a_marker_that_has_a_token_is_a_quote_in_other_tokens() {
    let (token, plain) = (Controls::Recognised, Controls::AsText);
    for [family, open, close, then] in [
        ["<tool_call>", "<think>", "</think>", ""],
        ["<|tool_call>", "<|channel>thought", "<channel|>", ""],
        [
            "<|channel|>",
            "<|channel|>analysis<|message|>",
            "<|end|>",
            "<|start|>assistant<|channel|>final<|message|>",
        ],
    ] {
        let controls = [
            "<think>",
            close,
            "<|channel>",
            "<|channel|>",
            "<|message|>",
            "<|start|>",
            "<|return|>",
        ];
        let model = Model::new(&format!("{{# {family} #}}x"), &controls);
        let quote = format!("The tag {close}{then} ends this.");
        let sorted = model.reply(
            &asking("?"),
            &[(open, token), (&quote, plain), (close, token), (then, token), (&quote, plain)],
        );
        assert_eq!((&sorted.reasoning, &sorted.answer), (&quote, &quote));
    }
}

#[test]
fn a_name_that_is_written_for_the_model_stays_text() {
    let name = "f\"<|user|>";
    for form in [FORMS[0], FORMS[7], FORMS[13]] {
        let model = Model::new(&template(form), &["<|user|>"]);
        let mut conversation = offering(ToolChoice::Named(name.into()));
        conversation.tools[2].name = name.into();
        conversation.thinking.enabled = Some(false);
        let rules = model.format.prompt(&conversation, &model.tokenizer).unwrap().rules;
        let mut guide = Guide::new(rules, model.tokenizer.clone());
        let ending = if form == FORMS[13] { "</function></seed:tool_call>" } else { "{}" };
        let mut ending = model.tokenizer.encode(ending, Controls::AsText).into_iter();
        while let Some(token) = guide.forced().or_else(|| ending.next()) {
            assert!(!model.tokenizer.is_control(token));
            guide.accept(token);
        }
        guide.finish(Finish::EndToken);
        assert_eq!(calls_in(&guide.parser.sorted), [(name.into(), object! {})], "{form:?}");
    }
}

#[test]
fn a_files_template_for_tools_serves_only_requests_with_tools() {
    let (mut metadata, tokenizer) = vocabulary(&[]);
    metadata.set("tokenizer.chat_template", "plain{{ messages[-1].content }}");
    let tokenizer = Arc::new(tokenizer);
    let model = |metadata: &_, given| Model {
        format: Format::new(metadata, &tokenizer, given).unwrap(),
        tokenizer: tokenizer.clone(),
    };
    metadata.set("tokenizer.chat_template.tool_use", &*template(FORMS[10]));
    assert_eq!(model(&metadata, None).prompt(&offering(ToolChoice::None)), "plainGo on.");
    assert_eq!(
        model(&metadata, None).writes(&[("now".into(), object! {})]),
        "<function=now>{}</function>"
    );
    assert_eq!(model(&metadata, Some("given")).prompt(&offering(ToolChoice::Auto)), "given");

    metadata.set("tokenizer.chat_template.tool_use", "{% broken");
    let model = model(&metadata, None);
    assert_eq!(model.prompt(&asking("?")), "plain?");
    assert!(model.format.prompt(&offering(ToolChoice::Auto), &tokenizer).is_err());
}
