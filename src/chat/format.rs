//! A model's chat format: its template, what that can show, and the syntax of its replies.

use std::sync::Arc;

use super::builtin;
use super::conversation::{Conversation, Effort, Message, Tool};
use super::dialect::Syntax;
use super::history::{Abilities, Adapter};
use super::jinja::Template;
use super::pictures;
use super::reply::{Section, Start};
use super::rules::{Reasoning, Rules};
use super::tool_schemas;
use crate::engine::Placed;
use crate::error::{Context, Error, Result, ensure};
use crate::gguf::Metadata;
use crate::json::{Value, object};
use crate::tokenizer::{Controls, Tokenizer};

pub struct Format {
    template: Template,
    pub source: String,
    pub syntax: Syntax,
    pub(super) abilities: Abilities,
    /// Whether the template has words for how hard to reason.
    reads_effort: bool,
    efforts: Option<[&'static str; 6]>,
    /// Whether it shows a content only if that is a list of parts.
    needs_parts: bool,
    /// Whether there is any sign that the model writes its dialect's markers of reasoning.
    knows_reasoning: bool,
    /// `bos_token` and `eos_token`.
    tokens: Value,
    /// Some files have a second template for requests with tools. Only those depend on it.
    for_tools: Option<Result<Box<Format>>>,
}

/// A rendered conversation, and what its reply is bound to.
pub struct Prompt {
    pub text: String,
    pub tokens: Vec<u32>,
    pub tiles: Vec<Placed>,
    pub rules: Arc<Rules>,
}

pub type Segments = Vec<(String, Controls)>;

impl Format {
    /// Takes the template given, or else the file's, or else one of ours.
    pub fn new(metadata: &Metadata, tokenizer: &Tokenizer, given: Option<&str>) -> Result<Self> {
        let stored = |key| -> Result<_> {
            Ok(metadata.get::<&str>(key)?.filter(|source| source.contains('{')))
        };
        let (usual, for_tools) =
            (stored("tokenizer.chat_template")?, stored("tokenizer.chat_template.tool_use")?);
        let Some(source) = given.or(usual).or(for_tools) else {
            let architecture = metadata.get_or("general.architecture", "")?;
            let (source, syntax) = builtin::for_model(architecture, tokenizer);
            return Self::from_source(&source, Some(syntax), tokenizer);
        };
        let read = |source, which: &str| {
            let format = Self::from_source(source, None, tokenizer)
                .context(|| format!("cannot read the {which}"));
            format.map_err(|error| error.cure("give another with --template-file"))
        };
        let for_tools = for_tools.filter(|_| given.is_none() && usual.is_some());
        let for_tools =
            for_tools.map(|source| read(source, "chat template for tools").map(Box::new));
        Ok(Self { for_tools, ..read(source, "chat template")? })
    }

    fn from_source(source: &str, syntax: Option<Syntax>, tokenizer: &Tokenizer) -> Result<Self> {
        let text_of = |token: &u32| String::from_utf8_lossy(tokenizer.bytes(*token)).into_owned();
        let [bos, eos] = [tokenizer.bos(), tokenizer.eos()]
            .map(|token| token.iter().map(text_of).collect::<String>());
        let mut format = Self {
            template: Template::parse(source)?,
            source: source.into(),
            syntax: Syntax::default(),
            abilities: Abilities::ALL,
            reads_effort: source.contains("_effort"),
            efforts: None,
            needs_parts: false,
            knows_reasoning: true,
            tokens: object! {"bos_token": bos, "eos_token": eos},
            for_tools: None,
        };
        format.needs_parts = format.shows_only_parts();
        // Our own templates serve several families, and only some of those have an effort.
        format.reads_effort &= syntax.is_none() || format.shows_effort();
        let sample;
        (format.abilities, sample) = format.probe();
        let ends = Vec::from_iter(
            tokenizer.end_tokens().iter().map(text_of).filter(|end| !end.is_empty()),
        );
        let (syntax, is_shown) = syntax
            .map_or_else(|| format.find_syntax(&(sample + source), &ends), |syntax| (syntax, true));
        // With no sign of a form that we can read, the model must be told of one.
        format.abilities.tools &= is_shown;
        format.abilities.calls &= is_shown;
        // Every model is assumed to write the default markers, so only they need evidence.
        let close = syntax.dialect.close_reasoning;
        let knows_reasoning = close != Syntax::default().dialect.close_reasoning
            || source.contains(close)
            || tokenizer.token(close).is_some();
        Ok(Self { efforts: syntax.efforts(source), syntax, knows_reasoning, ..format })
    }

    /// The format for a request with tools, or without.
    fn for_request(&self, has_tools: bool) -> Result<&Self> {
        match self.for_tools.as_ref().filter(|_| has_tools) {
            Some(format) => format.as_deref().map_err(Error::clone),
            None => Ok(self),
        }
    }

    pub fn prompt(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Prompt> {
        self.for_request(!conversation.offered_tools().is_empty())?
            .own_prompt(conversation, tokenizer)
    }

    fn own_prompt(&self, conversation: &Conversation, tokenizer: &Tokenizer) -> Result<Prompt> {
        ensure!(!conversation.messages.is_empty(), "there are no messages");
        let (messages, begun) = conversation.split_begun();
        let render = |abilities: Abilities| {
            let listed = conversation.listed_tools();
            let tools = if abilities.tools && !abilities.whole_schemas && !listed.is_empty() {
                tool_schemas::fit(&listed, &|tools| self.try_tools(tools))
            } else {
                listed.into_iter().cloned().collect()
            };
            self.render(conversation, messages, &tools, abilities)
        };
        let mut segments = render(self.abilities).or_else(|refusal| {
            // A template that spells out schemas may trip on one, such as an enum of numbers.
            let unlisted = (!conversation.offered_tools().is_empty())
                .then_some(Abilities { tools: false, ..self.abilities });
            let mut others = [self.abilities.plainest()].into_iter().chain(unlisted);
            (others.find_map(|abilities| render(abilities).ok()))
                .ok_or_else(|| Error::new(format!("the chat template fails at {refusal}")))
        })?;

        let dialect = self.syntax.dialect;
        let tail = segments.last().map_or("", |(text, _)| text);
        let mut start = self.start_after(tail);
        // Inkling 2's template leaves the header to the model, but what we force must follow one.
        if start.section == Section::Header && tail.ends_with(dialect.close_reasoning) {
            segments.push((dialect.after_reasoning.into(), Controls::Recognised));
        }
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

        let (text, mut tokens, mut tiles) =
            pictures::encode(&segments, &conversation.pictures, tokenizer);
        if tokenizer.adds_bos() && tokens.first().copied() != tokenizer.bos() {
            tokens.splice(..0, tokenizer.bos());
            tiles.iter_mut().for_each(|(first, _)| *first += tokenizer.bos().iter().len());
        }
        ensure!(!tokens.is_empty(), "the chat template renders nothing for these messages");
        let budget_tokens = self.reasoning_budget(conversation);
        let reasoning = Reasoning { is_known: self.knows_reasoning, budget_tokens };
        let rules = Rules::new(conversation, &self.syntax, start, reasoning, tokenizer)?;
        Ok(Prompt { text, tokens, tiles, rules: Arc::new(rules) })
    }

    /// How many tokens the reply may spend on reasoning, if there is a limit.
    fn reasoning_budget(&self, conversation: &Conversation) -> Option<usize> {
        let thinking = conversation.thinking;
        let has_words = self.reads_effort && self.efforts.is_some();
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

    pub(super) fn render(
        &self,
        conversation: &Conversation,
        messages: &[Message],
        tools: &[Tool],
        abilities: Abilities,
    ) -> Result<Segments> {
        let adapter = Adapter::new(&self.syntax, abilities);
        let (mut messages, tools) =
            (adapter.messages(messages, tools), if abilities.tools { tools } else { &[] });
        // A template that knows of pictures may have words or spaces of its own around them.
        if let Some(picture) = conversation.pictures.first() {
            let mut typed = messages.clone();
            let order = pictures::into_parts(&mut typed, true, self.needs_parts);
            let segments = self.render_fitted(conversation, typed, tools, &adapter).ok();
            if let Some(segments) = segments.and_then(|it| pictures::retag(it, picture.mark, order))
            {
                return Ok(segments);
            }
        }
        pictures::into_parts(&mut messages, false, self.needs_parts);
        self.render_fitted(conversation, messages, tools, &adapter)
    }

    fn render_fitted(
        &self,
        conversation: &Conversation,
        messages: Value,
        tools: &[Tool],
        adapter: &Adapter,
    ) -> Result<Segments> {
        let mut foreign = object! {"messages": messages};
        if !tools.is_empty() {
            foreign.set("tools", tools.iter().map(Tool::to_json).collect::<Value>());
        }
        let mut own = self.tokens.clone().with("add_generation_prompt", true);
        if let Some(thinks) = conversation.wants_thinking() {
            own.set("enable_thinking", thinks);
            own.set("thinking", thinks);
            // DeepSeek's templates raise an error for other words than their own.
            let modes = if self.source.contains("｜DSML｜") {
                ["chat", "thinking"]
            } else {
                ["disabled", "enabled"]
            };
            own.set("thinking_mode", modes[usize::from(thinks)]);
            let word = |effort: Effort| self.efforts.map(|words| words[effort as usize]);
            let implied = self.syntax.reasons_by_effort().then_some(Effort::High);
            let effort =
                if thinks { conversation.thinking.effort.or(implied) } else { Some(Effort::None) };
            if let Some(word) = effort.and_then(word) {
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
        let format = self.for_request(!variables["tools"].items().is_empty())?;
        Ok(format.template.render(&self.tokens, variables)?.text)
    }
}
