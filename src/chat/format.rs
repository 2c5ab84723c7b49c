//! A model's chat format: its template, what that can show, and the syntax of its replies.

use std::sync::Arc;

use super::builtin;
use super::conversation::{Conversation, Effort, Message, Role, Tool, ToolCall};
use super::dialect::{HERMES, Syntax};
use super::guide::Rules;
use super::history::{Abilities, Adapter};
use super::jinja::Template;
use super::reply::{Section, Start};
use crate::error::{Context, Error, Result, ensure};
use crate::gguf::Metadata;
use crate::json::{Value, object};
use crate::tokenizer::{Controls, Tokenizer};

pub struct Format {
    template: Template,
    pub syntax: Syntax,
    abilities: Abilities,
    /// Whether the template has words for how hard to reason.
    reads_effort: bool,
    /// `bos_token` and `eos_token`.
    tokens: Value,
}

/// A rendered conversation, and what its reply is bound to.
pub struct Prompt {
    pub tokens: Vec<u32>,
    pub rules: Arc<Rules>,
}

type Segments = Vec<(String, Controls)>;

impl Format {
    /// Takes the template given, or else the file's, or else one of ours.
    pub fn new(metadata: &Metadata, tokenizer: &Tokenizer, given: Option<&str>) -> Result<Self> {
        let text_of = |token: Option<u32>| {
            String::from_utf8_lossy(token.map_or(&[][..], |token| tokenizer.bytes(token)))
                .into_owned()
        };
        let tokens =
            object! {"bos_token": text_of(tokenizer.bos()), "eos_token": text_of(tokenizer.eos())};
        let stored = metadata.get::<&str>("tokenizer.chat_template")?;
        match given.or(stored.filter(|source| source.contains('{'))) {
            Some(source) => Self::from_source(source, None, tokens)
                .context(|| "cannot read the chat template")
                .map_err(|error| error.cure("give another with --template-file")),
            None => {
                let architecture = metadata.get_or("general.architecture", "")?;
                let (source, syntax) = builtin::for_model(architecture, tokenizer);
                Self::from_source(&source, Some(syntax), tokens)
            }
        }
    }

    fn from_source(source: &str, syntax: Option<Syntax>, tokens: Value) -> Result<Self> {
        let mut format = Self {
            template: Template::parse(source)?,
            syntax: Syntax { dialect: &HERMES, suffix: String::new() },
            abilities: Abilities::ALL,
            reads_effort: syntax.is_none() && source.contains("_effort"),
            tokens,
        };
        let sample;
        (format.abilities, sample) = format.probe();
        format.syntax = syntax.unwrap_or_else(|| Syntax::detect(&(sample + source)));
        Ok(format)
    }

    /// Finds what the template can show by trying it. Also returns its rendering of a call.
    fn probe(&self) -> (Abilities, String) {
        let render = |messages: &[&Message], tools: &[Tool]| {
            let messages: Vec<Message> = messages.iter().map(|&message| message.clone()).collect();
            let conversation = Conversation { tools: tools.into(), ..Conversation::default() };
            let segments =
                self.render(&conversation, &messages, Abilities::ALL).unwrap_or_default();
            segments.into_iter().map(|(text, _)| text).collect::<String>()
        };
        let shows = |text: &str, words: &[&str]| {
            words.iter().try_fold(text, |rest, word| Some(rest.split_once(word)?.1)).is_some()
        };
        let call = |id: &str, word: &str| ToolCall {
            id: id.into(),
            name: "probe".into(),
            arguments: object! {"word": word}.to_string(),
        };
        let calling = |calls| Message { calls, ..Message::new(Role::Assistant, "") };
        let (user, system) =
            (Message::new(Role::User, "#user"), Message::new(Role::System, "#system"));
        let (answer, result) =
            (Message::new(Role::Assistant, "#answer"), Message::new(Role::Tool, "#result"));
        let word = object! {"type": "string", "description": "-"};
        let parameters = object! {"type": "object", "properties": object! {"word": word}};
        let tools = [Tool {
            name: "probe".into(),
            description: "#tool".into(),
            parameters,
            ..Tool::default()
        }];

        let (first, second) = (call("probe0001", "#first"), call("probe0002", "#second"));
        let one = render(&[&user, &calling(vec![first.clone()]), &result], &tools);
        let two = render(&[&user, &calling(vec![first, second]), &result, &result], &tools);
        let late = render(&[&user, &answer, &system, &user], &[]);
        let abilities = Abilities {
            system: shows(&render(&[&system, &user], &[]), &["#system"]),
            late_system: shows(&late, &["#answer", "#system"]),
            tools: shows(&render(&[&user], &tools), &["#tool"]),
            calls: shows(&one, &["#first"]),
            parallel_calls: shows(&two, &["#first", "#second"]),
            // A template that knows nothing of tools may still echo any role that it is given.
            results: shows(&one, &["#result"]) && (shows(&one, &["#tool"]) || !self.echoes_roles()),
            any_order: true,
        };
        (abilities, one)
    }

    fn echoes_roles(&self) -> bool {
        let own = self.tokens.clone().with("messages", [object! {"role": "probe", "content": ""}]);
        self.template.render(&own, &Value::Null).is_ok_and(|out| out.text.contains("probe"))
    }

    pub fn prompt(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Prompt> {
        ensure!(!conversation.messages.is_empty(), "there are no messages");
        let (messages, begun) = match conversation.messages.split_last() {
            Some((last, earlier))
                if conversation.continues
                    && last.role == Role::Assistant
                    && last.calls.is_empty() =>
            {
                (earlier, last.content.as_str())
            }
            _ => (&conversation.messages[..], ""),
        };
        let render = |abilities| self.render(conversation, messages, abilities);
        let mut segments = render(self.abilities).or_else(|refusal| {
            // A template that spells out schemas may trip on one, such as an enum of numbers.
            let unlisted = (!conversation.offered_tools().is_empty())
                .then_some(Abilities { tools: false, ..self.abilities });
            let mut others = [self.abilities.plainest()].into_iter().chain(unlisted);
            (others.find_map(|abilities| render(abilities).ok()))
                .ok_or_else(|| Error::new(format!("the chat template fails at {refusal}")))
        })?;

        let dialect = self.syntax.dialect;
        let mut start = self.start_after(segments.last().map_or("", |(text, _)| text));
        if start.section == Section::Reasoning
            && (!begun.is_empty() || self.reasoning_budget(conversation) == Some(0))
        {
            let leave = self.syntax.leave_reasoning();
            start = self.start_after(&leave);
            segments.push((leave, Controls::Recognised));
        }
        let must_answer = conversation.offered_tools().is_empty()
            && self.reasoning_budget(conversation) == Some(0);
        if must_answer || !begun.is_empty() {
            let opener = if start.section == Section::Header { dialect.open_answer } else { "" };
            segments
                .extend([(opener.into(), Controls::Recognised), (begun.into(), Controls::AsText)]);
            start = Start {
                section: Section::Answer,
                may_reason: false,
                mid_answer: !begun.is_empty(),
            };
        }

        let segments: Vec<_> =
            segments.iter().map(|(text, controls)| (text.as_str(), *controls)).collect();
        let mut tokens = tokenizer.encode_segments(&segments);
        if tokenizer.adds_bos() && tokens.first().copied() != tokenizer.bos() {
            tokens.splice(..0, tokenizer.bos());
        }
        ensure!(!tokens.is_empty(), "the chat template renders nothing for these messages");
        let budget_tokens = self.reasoning_budget(conversation);
        let rules = Rules::new(conversation, &self.syntax, start, budget_tokens, tokenizer)?;
        Ok(Prompt { tokens, rules: Arc::new(rules) })
    }

    /// How many tokens the reply may spend on reasoning, if there is a limit.
    pub fn reasoning_budget(&self, conversation: &Conversation) -> Option<usize> {
        let thinking = conversation.thinking;
        let has_words = self.reads_effort && self.syntax.dialect.efforts.is_some();
        match conversation.wants_thinking() {
            Some(false) => Some(0),
            _ => thinking
                .budget_tokens
                .or(thinking.effort.filter(|_| !has_words).and_then(Effort::budget_tokens)),
        }
    }

    /// Where a reply starts, given the template's own text at the end of the prompt.
    fn start_after(&self, tail: &str) -> Start {
        let dialect = self.syntax.dialect;
        let ends_with = |marker: &str| {
            let marker = self.syntax.spell(marker.trim());
            !marker.is_empty() && tail.trim_end().ends_with(&marker)
        };
        let (section, may_reason) = if ends_with(dialect.open_reasoning) {
            (Section::Reasoning, false)
        } else if !dialect.open_answer.is_empty() {
            (Section::Header, true)
        } else {
            let closed = ends_with(dialect.close_reasoning) || ends_with(dialect.after_reasoning);
            (Section::Answer, !closed && !dialect.open_reasoning.is_empty())
        };
        Start { section, may_reason, mid_answer: false }
    }

    fn render(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        abilities: Abilities,
    ) -> Result<Segments> {
        let (adapter, tools) = (Adapter::new(&self.syntax, abilities), conversation.listed_tools());
        let mut foreign = object! {"messages": adapter.messages(messages, &tools)};
        if abilities.tools && !tools.is_empty() {
            foreign.set("tools", tools.into_iter().map(Tool::to_json).collect::<Value>());
        }
        let mut own = self.tokens.clone().with("add_generation_prompt", true);
        if let Some(thinks) = conversation.wants_thinking() {
            own.set("enable_thinking", thinks);
            own.set("thinking", thinks);
            own.set("thinking_mode", if thinks { "enabled" } else { "disabled" });
            // Hy3 has no switch but its effort.
            let implied =
                (self.syntax.effort_word(Effort::None) == Some("no_think")).then_some(Effort::High);
            let effort =
                if thinks { conversation.thinking.effort.or(implied) } else { Some(Effort::None) };
            if let Some(word) = effort.and_then(|effort| self.syntax.effort_word(effort)) {
                own.set("reasoning_effort", word);
                own.set("thinking_effort", word);
            }
        }
        // Of two variables with one name, the earlier counts.
        if let Value::Object(variables) = &mut foreign {
            variables.extend_from_slice(conversation.variables.members());
        }
        Ok(adapter.segments(&self.template.render(&own, &foreign)?))
    }

    /// Renders variables as they are, adding only the texts of BOS and EOS.
    pub fn render_variables(&self, variables: &Value) -> Result<String> {
        Ok(self.template.render(&self.tokens, variables)?.text)
    }
}
