//! Finds what a template can show, and the form of its replies, by trying it on samples.

use super::conversation::{Conversation, Message, Role, Tool, ToolCall};
use super::dialect::{HERMES, LLAMA, MIMO, MIMO_PARAMETER, MISTRAL, MISTRAL_REASONING, Syntax};
use super::format::Format;
use super::history::Abilities;
use super::learn::{Samples, learn_reasoning};
use super::tool_schemas::shows_whole_schemas;
use crate::json::{Value, object};

fn tools() -> [Tool; 1] {
    let word = object! {"type": "string", "description": "-"};
    let parameters = object! {"type": "object", "properties": object! {"word": word}};
    [Tool { name: "probe".into(), description: "#tool".into(), parameters, ..Tool::default() }]
}

fn user() -> Message {
    Message::new(Role::User, "#user")
}

/// A call with each of these ids and words, and their results.
fn round(calls: &[(&str, &str)]) -> Vec<Message> {
    let call = |&(id, word): &(&str, &str)| ToolCall {
        id: id.into(),
        name: "probe".into(),
        arguments: object! {"word": word}.to_string(),
    };
    let calling =
        Message { calls: calls.iter().map(call).collect(), ..Message::new(Role::Assistant, "") };
    let results = calls.iter().map(|_| Message::new(Role::Tool, "#result"));
    [user(), calling].into_iter().chain(results).collect()
}

fn shows(text: &str, words: &[&str]) -> bool {
    words.iter().try_fold(text, |rest, word| Some(rest.split_once(word)?.1)).is_some()
}

impl Format {
    fn try_on(
        &self,
        messages: &[Message],
        tools: &[Tool],
        can: Abilities,
        variables: Value,
    ) -> Option<String> {
        let conversation = Conversation { variables, ..Conversation::default() };
        let segments = self.render(&conversation, messages, tools, can).ok()?;
        Some(segments.into_iter().map(|(text, _)| text).collect())
    }

    /// A prompt with these tools, which the template lists itself.
    pub(super) fn try_tools(&self, tools: &[Tool]) -> Option<String> {
        self.try_on(&[user()], tools, Abilities::ALL, Value::Null)
    }

    /// Also returns what the template renders for a call.
    pub(super) fn probe(&self) -> (Abilities, String) {
        let (first, second) = (("probe0001", "#first"), ("probe0002", "#second"));
        let tried = |messages: &[Message], can| {
            self.try_on(messages, &tools(), can, Value::Null).unwrap_or_default()
        };
        let as_object = tried(&round(&[first]), Abilities::ALL);
        let as_text =
            tried(&round(&[first]), Abilities { object_arguments: false, ..Abilities::ALL });
        let wants_text = as_object.is_empty() || as_object.contains("{'word'");
        let can = Abilities {
            object_arguments: !(wants_text && as_text.contains("{\"word\"")),
            ..Abilities::ALL
        };

        // A template that is meant for tools may fail without them.
        let plain = |messages: &[Message]| {
            self.try_on(messages, &[], can, Value::Null).unwrap_or_else(|| tried(messages, can))
        };
        let (system, answer) =
            (Message::new(Role::System, "#system"), Message::new(Role::Assistant, "#answer"));
        let (early, late) =
            (plain(&[system.clone(), user()]), plain(&[user(), answer, system, user()]));
        let one = tried(&round(&[first]), can);
        let abilities = Abilities {
            system: shows(&early, &["#system"]),
            late_system: shows(&late, &["#answer", "#system"]),
            tools: shows(&tried(&[user()], can), &["#tool"]),
            whole_schemas: shows_whole_schemas(&|tools| self.try_tools(tools)),
            calls: shows(&one, &["#first"]),
            parallel_calls: shows(&tried(&round(&[first, second]), can), &["#first", "#second"]),
            long_ids: one.is_empty()
                || !tried(&round(&[("call_0123456789abcdef", "#first")]), can).is_empty(),
            // A template that knows nothing of tools may still echo any role that it is given.
            results: shows(&one, &["#result"]) && (shows(&one, &["#tool"]) || !self.echoes_roles()),
            ..can
        };
        (abilities, one)
    }

    /// Whether it renders the same whatever the user says. One that refuses the samples may not.
    pub(super) fn ignores_the_user(&self) -> bool {
        let tools = tools();
        let render = |text: &str| {
            let messages = [Message::new(Role::System, "#system"), Message::new(Role::User, text)];
            [(&messages[1..], &tools[..0]), (&messages, &[]), (&messages, &tools)]
                .map(|(messages, tools)| self.try_on(messages, tools, Abilities::ALL, Value::Null))
        };
        let first = render("#user");
        first.iter().any(Option::is_some) && first == render("Something else")
    }

    pub(super) fn shows_only_parts(&self) -> bool {
        let shows = |content: Value| {
            let messages = object! {"messages": [object! {"role": "user", "content": content}]};
            self.render_variables(&messages).is_ok_and(|text| text.contains("#user"))
        };
        !shows("#user".into()) && shows([object! {"type": "text", "text": "#user"}].into())
    }

    pub(super) fn shows_effort(&self) -> bool {
        let variables = object! {"reasoning_effort": "#effort", "enable_thinking": true};
        let text = self.try_on(&[user()], &[], Abilities::ALL, variables);
        text.is_some_and(|text| text.contains("#effort"))
    }

    fn echoes_roles(&self) -> bool {
        let messages = object! {"messages": [object! {"role": "probe", "content": ""}]};
        self.render_variables(&messages).is_ok_and(|text| text.contains("probe"))
    }

    /// The syntax of replies, and whether the template gives any sign of how calls are written.
    /// `evidence` is what it rendered, then its source, and `ends` are the end tokens' texts.
    pub(super) fn find_syntax(&self, evidence: &str, ends: &[String]) -> (Syntax, bool) {
        let named = Syntax::detect(evidence);
        let (is_named, mut syntax) = (named.is_some(), named.unwrap_or_default());
        let signature = syntax.dialect.signature;
        if !syntax.dialect.open_answer.is_empty() {
            return (syntax, true); // Calls are messages of their own, and not part of a turn.
        }
        let render = |message| {
            let can =
                Abilities { object_arguments: self.abilities.object_arguments, ..Abilities::ALL };
            self.try_on(&[user(), message], &tools(), can, object! {"add_generation_prompt": false})
        };
        let samples = Samples::new(&render, ends);
        if samples.as_ref().is_some_and(|it| it.have_argument(MIMO_PARAMETER))
            && signature == MIMO.signature
        {
            syntax.dialect = &MIMO;
        }
        if signature == MISTRAL.signature && evidence.contains(MISTRAL_REASONING.open_reasoning) {
            syntax.dialect = &MISTRAL_REASONING;
        } else if syntax.dialect.quotable && !evidence.contains("<think") {
            syntax = learn_reasoning(&render, &syntax).unwrap_or(syntax);
        }
        // These two signatures are also found in templates that have a form of their own.
        let is_common = [HERMES.signature, LLAMA.signature].contains(&signature);
        samples
            .filter(|it| !it.are_in(&syntax) && (is_common || it.contains(signature)))
            .and_then(|samples| samples.learn(&syntax))
            .map_or((syntax, is_named), |learned| (learned, true))
    }
}
