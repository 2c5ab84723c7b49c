use std::sync::Arc;

use super::{END, asking, start, syntax, vocabulary, weather};
use crate::chat::conversation::{Conversation, Tool, ToolChoice};
use crate::chat::dialect::*;
use crate::chat::guide::Guide;
use crate::chat::reply::Section::{self, Answer, Header, Reasoning};
use crate::chat::reply::{Sorted, Start};
use crate::chat::rules::{self, Rules};
use crate::engine::Finish;
use crate::json::{self, object};
use crate::tokenizer::{Controls, Tokenizer};
use crate::util::Rng;

#[rustfmt::skip]
const FAMILIES: [(&Dialect, Section); 13] = [
    (&HERMES, Answer), (&QWEN_XML, Reasoning), (&GLM, Reasoning), (&HY3, Reasoning),
    (&DEEPSEEK_V41, Reasoning),
    (&DEEPSEEK, Reasoning), (&KIMI_K2, Reasoning), (&KIMI_K3, Reasoning), (&MINIMAX, Answer),
    (&GEMMA, Answer), (&INKLING, Header), (&HARMONY, Header), (&GRANITE, Answer),
];

/// Plays a model that writes `wish` as far as it is let, then wants to stop, and else guesses.
fn play(
    dialect: &'static Dialect,
    section: Section,
    conversation: &Conversation,
    budget: Option<usize>,
    wish: &str,
) -> Sorted {
    let (syntax, (_, tokenizer)) = (
        syntax(dialect),
        vocabulary(&["<think>", "</think>", "<|channel|>", "<|end|>", "<|return|>"]),
    );
    let tokenizer = Arc::new(tokenizer);
    let may_reason = section != Reasoning && !dialect.open_reasoning.is_empty();
    let start = Start { section, may_reason, mid_answer: false };
    let reasoning = rules::Reasoning { is_known: true, budget_tokens: budget };
    let rules = Rules::new(conversation, &syntax, start, reasoning, &tokenizer).unwrap();
    let mut guide = Guide::new(Arc::new(rules), tokenizer.clone());
    let mut wish =
        tokenizer.encode(&syntax.spell(wish), Controls::Recognised).into_iter().peekable();
    let mut rng = Rng::new(7);
    for _ in 0..2000 {
        // It may be handed the opening marker that it was about to write.
        wish.next_if(|&token| guide.reasoning_tokens == 0 && guide.forced() == Some(token));
        let token = guide.forced().unwrap_or_else(|| {
            let guesses = (0..100_000).map(|_| rng.below(tokenizer.vocabulary_size()) as u32);
            let mut liked = wish.next().into_iter().chain([END]).chain(guesses);
            let picked = liked.find(|&token| guide.allows(token)).unwrap();
            guide.instead_of(picked)
        });
        guide.accept(token);
        if tokenizer.end_tokens().contains(&token) || guide.is_done() {
            guide.finish(Finish::EndToken);
            return guide.parser.sorted;
        }
    }
    panic!("the reply does not end: {:?}", guide.parser.sorted);
}

fn opener(dialect: &Dialect, section: Section) -> &'static str {
    if section == Reasoning { "" } else { dialect.open_reasoning }
}

/// Reasons "Hm." and closes the reasoning, if the family can.
fn thought(dialect: &Dialect, section: Section) -> String {
    let words = if dialect.open_reasoning.is_empty() { "" } else { "Hm." };
    format!("{}{words}{}", opener(dialect, section), dialect.close_reasoning)
}

#[test]
fn a_schema_binds_the_answer_and_not_the_reasoning() {
    let conversation = Conversation { schema: Some(weather().parameters), ..asking("?") };
    for (dialect, section) in FAMILIES {
        let wish = thought(dialect, section);
        let sorted =
            play(dialect, section, &conversation, None, &(wish.clone() + r#"{"city": "<think>"}"#));
        assert_eq!(sorted.reasoning == "Hm.", !wish.is_empty(), "{sorted:?}");
        assert_eq!(json::parse(&sorted.answer).unwrap()["city"].kind(), "a string", "{sorted:?}");
        for budget in [None, Some(0)] {
            let sorted =
                play(dialect, section, &conversation, budget.or(Some(5)), "I would rather not.");
            assert!(json::parse(&sorted.answer).unwrap().get("city").is_some(), "{sorted:?}");
        }
    }
}

#[test]
fn a_model_that_would_only_talk_is_made_to_call() {
    let other = Tool { name: "get_time".into(), ..weather() };
    for (dialect, section) in FAMILIES {
        for (tool_choice, rest_of_name) in
            [(ToolChoice::Named("get_weather".into()), ""), (ToolChoice::Required, "w")]
        {
            let conversation =
                Conversation { tools: vec![other.clone(), weather()], tool_choice, ..asking("?") };
            let closer = dialect.calls.call.split("{arguments}").last().unwrap();
            let rest = if dialect.calls.arguments == Arguments::Json { "No." } else { closer };
            let wish = format!("{}{rest_of_name}{rest}", thought(dialect, section));
            let sorted = play(dialect, section, &conversation, None, &wish);
            assert_eq!((&*sorted.answer, sorted.calls.len()), ("", 1), "{wish}: {sorted:?}");
            assert!(sorted.calls[0].name == "get_weather" || !rest_of_name.is_empty());
            let has_city = sorted.calls[0].parsed_arguments().get("city").is_some();
            assert!(has_city || dialect.calls.arguments != Arguments::Json, "{sorted:?}");
        }
    }
}

#[test]
fn a_model_that_would_stop_within_its_reasoning_goes_on_to_its_duty() {
    let conversation = Conversation { schema: Some(object! {"const": 12}), ..asking("?") };
    for (dialect, section) in &FAMILIES[..11] {
        let wish = format!("{}Hm.", opener(dialect, *section));
        let sorted = play(dialect, *section, &conversation, None, &wish);
        assert_eq!((&*sorted.reasoning, &*sorted.answer), ("Hm.", "12"), "{wish}");
    }
}

#[test]
fn reasoning_is_closed_for_the_model_when_its_budget_is_spent() {
    for (dialect, section) in &FAMILIES[..11] {
        let wish = format!("{}123{}456", opener(dialect, *section), dialect.open_answer);
        let sorted = play(dialect, *section, &asking("?"), Some(3), &wish);
        assert_eq!((&*sorted.reasoning, &*sorted.answer), ("123", "456"), "{wish}");
    }
}

#[test]
fn a_model_that_reasons_again_past_its_budget_is_put_in_its_answer() {
    let wish = format!("{0}1{0}2", HARMONY.open_reasoning);
    let sorted = play(&HARMONY, Header, &asking("?"), Some(1), &wish);
    assert_eq!((&*sorted.reasoning, &*sorted.answer), ("1", "2"));
}

fn tool_or_twelve() -> Conversation {
    Conversation { tools: vec![weather()], schema: Some(object! {"const": 12}), ..asking("?") }
}

#[test]
fn with_both_tools_and_a_schema_the_model_may_do_either() {
    let conversation = tool_or_twelve();
    assert_eq!(play(&HERMES, Answer, &conversation, None, "1").answer, "12");
    assert_eq!(play(&HERMES, Answer, &conversation, None, "<").calls.len(), 1);
}

fn answering(
    dialect: &'static Dialect,
    conversation: &Conversation,
    tokenizer: &Arc<Tokenizer>,
) -> Guide {
    let reasoning = rules::Reasoning { is_known: false, budget_tokens: None };
    let rules = Rules::new(conversation, &syntax(dialect), start(Answer), reasoning, tokenizer);
    Guide::new(Arc::new(rules.unwrap()), tokenizer.clone())
}

#[test]
fn beside_a_schema_a_call_may_open_with_any_marker_that_the_parser_reads() {
    let conversation = tool_or_twelve();
    let controls = [
        "<|tool_call|>",
        "<|python_tag|>",
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
    ];
    let tokenizer = Arc::new(vocabulary(&controls).1);
    for dialect in [&GRANITE, &LLAMA, &KIMI_K2, &DEEPSEEK_V3] {
        for (opener, _) in dialect.markers.iter().filter(|marker| marker.1 == Effect::OpenCall) {
            let mut guide = answering(dialect, &conversation, &tokenizer);
            for text in [opener, r#"{"city": "Rome"}"#] {
                for token in tokenizer.encode(text, Controls::Recognised) {
                    assert!(guide.allows_first_pick(token), "{opener}");
                    guide.accept(token);
                }
                while let Some(token) = guide.forced() {
                    guide.accept(token);
                }
            }
            guide.finish(Finish::EndToken);
            let Sorted { answer, calls, .. } = guide.parser.sorted;
            assert_eq!((&*answer, calls.len()), ("", 1), "{opener}");
            assert_eq!(calls[0].arguments, r#"{"city": "Rome"}"#);
        }
    }
}

/// Plays a model that ends its first call's last string with the one token `ending`, and goes on
/// with `rest`. Returns the calls' arguments.
fn end_call_with(
    dialect: &'static Dialect,
    conversation: &Conversation,
    ending: &str,
    rest: &str,
) -> Vec<String> {
    const ENDING: u32 = END + 2;
    let (mut metadata, _) = vocabulary(&["<|tool_call|>", ending]);
    let types = (0..END + 4).map(|token| if (END..ENDING).contains(&token) { 3 } else { 1 });
    metadata.set("tokenizer.ggml.token_type", types.collect::<Vec<i32>>());
    let tokenizer = Arc::new(Tokenizer::new(&metadata).unwrap());
    let mut guide = answering(dialect, conversation, &tokenizer);
    let opener = guide.forced().is_none().then_some(END + 1);
    let [arguments, rest] = [r#"{"city": "Rome"#, rest].map(|text| text.bytes().map(u32::from));
    let mut wish = opener.into_iter().chain(arguments).chain([ENDING]).chain(rest);
    while !guide.is_done() {
        let picked = guide.forced().or_else(|| {
            let wanted = wish.next()?;
            assert!(guide.allows(wanted), "{wanted}");
            Some(guide.instead_of(wanted))
        });
        let Some(token) = picked else { break };
        guide.accept(token);
    }
    guide.finish(Finish::EndToken);
    assert_eq!(guide.parser.sorted.answer, "");
    guide.parser.sorted.calls.into_iter().map(|call| call.arguments).collect()
}

#[test]
fn one_token_may_end_both_the_arguments_and_the_call() {
    let [rome, oslo] = [r#"{"city": "Rome"}"#, r#"{"city": "Oslo"}"#];
    let offered = Conversation { tools: vec![weather()], ..asking("?") };
    let required = Conversation { tool_choice: ToolChoice::Required, ..offered };
    for dialect in [&GRANITE, &HERMES] {
        assert_eq!(end_call_with(dialect, &required, "\"}}]", "}"), [rome]);
    }
    let either = tool_or_twelve();
    assert_eq!(end_call_with(&GRANITE, &either, "\"}}]", "} and prose"), [rome]);
    let second = format!(r#" {{"name": "get_weather", "arguments": {oslo}}}]"#);
    assert_eq!(end_call_with(&GRANITE, &either, "\"}},", &second), [rome, oslo]);
}

fn granite_choosing() -> Guide {
    answering(&GRANITE, &tool_or_twelve(), &Arc::new(vocabulary(&["<|tool_call|>"]).1))
}

#[test]
fn a_model_that_wants_prose_is_not_pushed_into_another_opener() {
    let mut guide = granite_choosing();
    assert!(!guide.allows_first_pick(b'T'.into()));
    assert_eq!([b'<'.into(), b'1'.into(), END + 1].map(|it| guide.allows(it)), [false, true, true]);
}

#[test]
fn a_tag_that_only_starts_as_an_opener_does_gives_way_to_the_answer() {
    let mut guide = granite_choosing();
    for token in b"<t".map(u32::from) {
        assert!(guide.allows_first_pick(token));
        guide.accept(token);
        assert_eq!(guide.forced(), None);
    }
    assert!(!guide.allows_first_pick(b'h'.into()) && !guide.allows(b'o'.into()));
    b"12".map(u32::from).into_iter().for_each(|token| guide.accept(token));
    guide.finish(Finish::EndToken);
    assert_eq!((&*guide.parser.sorted.answer, guide.parser.sorted.calls.len()), ("12", 0));
}
