//! Steers a reply while it is decoded: caps its reasoning, and sees that it makes the call or
//! writes the JSON that was asked for. It owns the parser, which tells it where the reply stands.

use std::collections::VecDeque;
use std::sync::Arc;

use super::conversation::{Conversation, Tool, ToolChoice};
use super::dialect::{Arguments, Dialect, Effect, Syntax};
use super::history::short_id;
use super::markup;
use super::reply::{ReplyParser, Section, Start};
use super::schema::{Grammar, Matcher};
use crate::engine::Finish;
use crate::error::{Result, ensure};
use crate::json::{Value, object};
use crate::tokenizer::{Decoder, Tokenizer};

/// What a reply is bound to, worked out before the model runs.
pub struct Rules {
    syntax: Syntax,
    tools: Arc<[Tool]>,
    start: Start,
    reasoning: Reasoning,
    pub single_call: bool,
    /// The ways in which the reply may go on from its reasoning. With none, it is free.
    duties: Vec<Arc<Path>>,
    /// Where calls come in a list, what follows the arguments of one that is not the last.
    list_goes_on: Option<String>,
    /// The start of the answer's JSON, if the prompt ends with that.
    begun_json: Option<String>,
    reason: Arc<Path>,
    /// From the marker that closes reasoning to where a duty starts.
    after_reasoning: Vec<u32>,
    /// Ends reasoning; and for a model that opens it again, ends it and starts the answer.
    cuts: [Vec<u32>; 2],
}

/// How far a reply may reason.
#[derive(Clone, Copy)]
pub struct Reasoning {
    /// Without it, a duty cannot be put off by reasoning: the model would take that for a way out.
    pub is_known: bool,
    pub budget_tokens: Option<usize>,
}

/// Tokens to write, and what they lead to.
struct Path {
    tokens: Vec<u32>,
    goal: Goal,
    /// Whether it is taken only as the model's first pick. An opener such as a plain `<` is often
    /// likelier than JSON where the model wants prose, and would have it call for ever.
    is_optional: bool,
}

enum Goal {
    Reasoning,
    Answer(Arc<Grammar>),
    /// The schema of JSON arguments, and what closes the call. Of many tools, only the one called
    /// is compiled.
    Call(Value, Vec<u32>),
    RawCall,
}

impl Rules {
    pub fn new(
        conversation: &Conversation,
        syntax: &Syntax,
        start: Start,
        reasoning: Reasoning,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let fill = |pattern: &str, fields: &[(&str, &str)]| {
            tokenizer.encode_segments(&markup::fill(&syntax.spell(pattern), fields))
        };
        let encode = |text: &str| fill(text, &[]);
        let (dialect, tools) = (syntax.dialect, conversation.offered_tools());
        let must_call = !matches!(conversation.tool_choice, ToolChoice::Auto | ToolChoice::None);
        let schema = conversation.schema.as_ref().filter(|_| !must_call);
        let grammar = schema.map(Grammar::strict).transpose()?;
        let begun = conversation.split_begun().1;
        let begun_json = grammar.as_ref().map_or(Ok(None), |it| begun_json(it, begun))?;
        let callable: Vec<&Tool> = match &conversation.tool_choice {
            ToolChoice::Named(name) => tools.iter().filter(|tool| tool.name == *name).collect(),
            ToolChoice::Auto if schema.is_none() || begun_json.is_some() => Vec::new(),
            _ => tools.iter().collect(),
        };
        ensure!(
            !must_call || !callable.is_empty(),
            "tool_choice asks for a tool that is not among the tools"
        );

        let mut duties = Vec::new();
        if let Some(grammar) = grammar {
            duties.push(Path {
                tokens: encode(dialect.open_answer),
                goal: Goal::Answer(grammar),
                is_optional: false,
            });
        }
        let ([before, between, after], call) = (dialect.calls.section, dialect.calls.call);
        let (head, tail) = call.split_once("{arguments}").unwrap_or_default();
        // In a list, a call has no marker of its own with which the model could start another.
        let is_list = !after.is_empty() && call.trim_start().starts_with('{');
        // A space belongs to the token after it.
        let head = format!("{}{}", before.trim_start(), head.trim_end_matches(' '));
        // A model that is refused its own way to open a call answers instead, if it may.
        let heads = if must_call { vec![head] } else { with_each_opener(head, dialect) };
        let list_goes_on = is_list.then(|| format!("{tail}{}", between.trim_end()));
        let tail = format!("{tail}{}", if is_list { after } else { "" });
        let id = short_id(conversation.messages.iter().map(|message| message.calls.len()).sum());
        for tool in callable {
            let name = syntax.written_name(&tool.name);
            let fields = [("name", &*name), ("id", &id), ("index", "0"), ("number", "1")];
            for (index, head) in heads.iter().enumerate() {
                let goal = match dialect.calls.arguments {
                    Arguments::Json => {
                        Goal::Call(tool.schema().with("type", "object"), fill(&tail, &fields))
                    }
                    Arguments::Each(_) => Goal::RawCall,
                };
                duties.push(Path { tokens: fill(head, &fields), goal, is_optional: index > 0 });
            }
        }
        Ok(Self {
            syntax: syntax.clone(),
            tools: tools.into(),
            start,
            reasoning,
            single_call: conversation.single_call
                || matches!(conversation.tool_choice, ToolChoice::Named(_))
                || (is_list && must_call),
            duties: duties.into_iter().map(Arc::new).collect(),
            list_goes_on,
            begun_json: begun_json.map(String::from),
            reason: Arc::new(Path {
                tokens: encode(dialect.open_reasoning),
                goal: Goal::Reasoning,
                is_optional: false,
            }),
            after_reasoning: encode(dialect.after_reasoning),
            cuts: ["", dialect.open_answer].map(|then| encode(&(syntax.leave_reasoning() + then))),
        })
    }
}

/// The text with which the reply was begun, if it is the start of the JSON, and not words before it.
fn begun_json<'a>(grammar: &Arc<Grammar>, begun: &'a str) -> Result<Option<&'a str>> {
    let start = begun.trim_ascii();
    let fits = !start.is_empty() && Matcher::after(Arc::clone(grammar), begun).is_some();
    ensure!(
        fits || !start.starts_with(['{', '[']),
        "the assistant's last message is to be continued, but no JSON that the schema allows \
         starts with it; give only the start of that JSON, with its required keys in the \
         schema's order, or leave the message out"
    );
    Ok(fits.then_some(begun))
}

/// The start of a call as the template writes it, and from each other marker that opens one.
fn with_each_opener(head: String, dialect: &Dialect) -> Vec<String> {
    let markers = dialect.markers.iter().filter(|(_, effect)| *effect == Effect::OpenCall);
    let openers = markers.map(|(marker, _)| *marker);
    let unopened = openers.clone().find_map(|opener| head.strip_prefix(opener)).unwrap_or(&head);
    let others = openers.filter_map(|opener| match head.find(opener) {
        Some(0) => None,
        Some(at) => Some(head[at..].to_owned()),
        None => Some(format!("{opener}{unopened}")),
    });
    [head.clone()].into_iter().chain(others).collect()
}

/// Tools are not refused for their schemas: what can be enforced is.
fn arguments_grammar(schema: &Value) -> Arc<Grammar> {
    let any_object = |_| Grammar::strict(&object! {"type": "object"});
    Grammar::lenient(schema).or_else(any_object).expect("any object is a sound schema")
}

enum Stage {
    Free,
    Reasoning,
    /// This many tokens into one of these paths.
    Choosing(Vec<Arc<Path>>, usize),
    /// The answer, or a call's arguments.
    Json {
        /// For a call, what closes it.
        close_call: Option<Vec<u32>>,
    },
    /// Arguments in a syntax other than JSON, which must be finished.
    RawCall,
    Done,
}

pub struct Guide {
    pub rules: Arc<Rules>,
    pub tokenizer: Arc<Tokenizer>,
    pub parser: ReplyParser,
    decoder: Decoder,
    stage: Stage,
    /// Tokens that come before the stage takes effect.
    forced: VecDeque<u32>,
    matcher: Option<Matcher>,
    cut_count: usize,
    pub reasoning_tokens: usize,
}

impl Guide {
    pub fn new(rules: Arc<Rules>, tokenizer: Arc<Tokenizer>) -> Self {
        let start = rules.start;
        let mut parser = ReplyParser::new(&rules.syntax, rules.tools.clone(), start);
        parser.calls_in_reasoning = rules.duties.is_empty();
        parser.single_call = rules.single_call;
        parser.expect_tokens(|text| tokenizer.token(text).is_some());
        let mut guide = Self {
            rules,
            tokenizer,
            parser,
            decoder: Decoder::default(),
            stage: Stage::Free,
            forced: VecDeque::new(),
            matcher: None,
            cut_count: 0,
            reasoning_tokens: 0,
        };
        if guide.parser.is_reasoning() {
            guide.stage = Stage::Reasoning;
        } else {
            let may_reason = start.may_reason
                && guide.rules.reasoning.is_known
                && guide.rules.reasoning.budget_tokens != Some(0);
            guide.take_up_duty(may_reason, start.section == Section::Header);
        }
        guide
    }

    /// Whether the reply is complete, so that no end token need be waited for.
    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done) && self.forced.is_empty()
    }

    /// Sorts what is still held back.
    pub fn finish(&mut self, finish: Finish) {
        self.parser.push(self.decoder.finish());
        self.parser.finish(!matches!(finish, Finish::EndToken | Finish::StopToken));
    }

    pub fn forced(&self) -> Option<u32> {
        match &self.stage {
            Stage::Choosing(paths, at) if self.forced.is_empty() && self.matcher.is_none() => {
                let next = paths[0].tokens.get(*at)?;
                paths.iter().all(|path| path.tokens.get(*at) == Some(next)).then_some(*next)
            }
            _ => self.forced.front().copied(),
        }
    }

    pub fn allows_first_pick(&mut self, token: u32) -> bool {
        let is_on_a_path = matches!(&self.stage, Stage::Choosing(paths, at)
            if paths.iter().any(|path| path.tokens.get(*at) == Some(&token)));
        is_on_a_path || self.allows(token)
    }

    pub fn allows(&mut self, token: u32) -> bool {
        let is_end = self.tokenizer.end_tokens().contains(&token);
        let mut is_json = |may_end| match &mut self.matcher {
            Some(matcher) if is_end => may_end && matcher.may_end(),
            Some(matcher) => matcher.allows(self.tokenizer.visible_bytes(token)),
            None => false,
        };
        match &self.stage {
            Stage::Free | Stage::Reasoning => true,
            Stage::Choosing(paths, at) => {
                let is_taken = paths.iter().all(|path| path.is_optional);
                let mut open = paths.iter().filter(|path| is_taken || !path.is_optional);
                open.any(|path| path.tokens.get(*at) == Some(&token)) || is_json(false)
            }
            Stage::Json { close_call } => {
                is_json(close_call.is_none()) || self.past_arguments(token).is_some()
            }
            Stage::RawCall => !is_end || self.parser.is_in_whole_call(),
            Stage::Done => is_end,
        }
    }

    /// If a token runs on past the end of a call's arguments, how many of its bytes are theirs.
    fn past_arguments(&mut self, token: u32) -> Option<usize> {
        let Stage::Json { close_call: Some(_) } = self.stage else { return None };
        let bytes = self.tokenizer.visible_bytes(token);
        self.matcher.as_mut()?.object_end(bytes).filter(|&end| end < bytes.len())
    }

    /// Models end the arguments and the call in one token, such as `"}}]`. Refused that, they
    /// would write on within the last string. So it is cut to what belongs to the arguments,
    /// unless it leads to a further call of a list.
    fn cut_to_arguments(&mut self, token: u32) -> Option<u32> {
        let end = self.past_arguments(token)?;
        let bytes = |token| self.tokenizer.visible_bytes(token);
        let goes_on = self.rules.list_goes_on.as_ref().filter(|_| !self.rules.single_call);
        if goes_on.is_some_and(|text| bytes(token)[end..].starts_with(text.as_bytes())) {
            return None;
        }
        let tokens = 0..self.tokenizer.vocabulary_size() as u32;
        let starts = tokens.filter(|&other| bytes(token)[..end].starts_with(bytes(other)));
        starts.max_by_key(|&other| bytes(other).len())
    }

    /// A model that would stop within its reasoning has that closed, and goes on to its duty.
    /// Merely refused its end token, it could ramble until the context is full.
    pub fn instead_of(&mut self, token: u32) -> u32 {
        let is_early = matches!(self.stage, Stage::Reasoning) && !self.rules.duties.is_empty();
        if is_early && self.tokenizer.end_tokens().contains(&token) {
            self.cut_reasoning();
        }
        self.forced.front().copied().or_else(|| self.cut_to_arguments(token)).unwrap_or(token)
    }

    pub fn accept(&mut self, token: u32) {
        self.reasoning_tokens += usize::from(self.parser.is_reasoning());
        if self.forced.pop_front().is_some() {
            self.show(token, true);
            self.parser.verbatim =
                self.forced.is_empty() && matches!(self.stage, Stage::Json { .. });
            return;
        }
        if let Stage::Choosing(paths, at) = &mut self.stage {
            paths.retain(|path| path.tokens.get(*at) == Some(&token));
            *at += 1;
            let reached = paths.iter().find(|path| path.tokens.len() == *at).cloned();
            if !paths.is_empty() {
                // A call with no marker starts as an answer may, so both stay open for a while.
                let bytes = self.tokenizer.visible_bytes(token);
                self.matcher.take_if(|matcher| !matcher.allows(bytes));
                self.matcher.iter_mut().for_each(|matcher| matcher.accept(bytes));
                self.show(token, true);
                if let Some(path) = reached {
                    self.pursue(&path.goal);
                }
                return self.cap_reasoning();
            }
            // The answer has no marker, and this token belongs to it.
            self.stage = Stage::Json { close_call: None };
            self.parser.verbatim = true;
        }
        self.show(token, false);
        if self.past_arguments(token).is_some() {
            (self.parser.verbatim, self.stage) = (false, Stage::Free);
        }
        match (&self.stage, &mut self.matcher) {
            (Stage::Json { close_call }, Some(matcher)) => {
                matcher.accept(self.tokenizer.visible_bytes(token));
                if matcher.is_finished() {
                    self.parser.verbatim = false;
                    self.forced.extend(close_call.iter().flatten());
                    let may_go_on = close_call.is_some()
                        && !self.rules.single_call
                        && self.rules.list_goes_on.is_none();
                    self.stage = if may_go_on { Stage::Free } else { Stage::Done };
                }
            }
            _ if self.parser.call_count > 0 => {
                self.stage = if self.rules.single_call { Stage::Done } else { Stage::Free };
            }
            (Stage::Reasoning, _) if !self.parser.is_reasoning() => {
                if !self.rules.duties.is_empty() {
                    self.forced.extend(&self.rules.after_reasoning);
                }
                self.take_up_duty(false, true);
            }
            _ => {}
        }
        self.cap_reasoning();
    }

    fn show(&mut self, token: u32, is_guided: bool) {
        let bytes = self.tokenizer.bytes(token);
        let is_stray =
            self.tokenizer.is_control(token) && !self.parser.knows(&String::from_utf8_lossy(bytes));
        if is_stray || self.tokenizer.end_tokens().contains(&token) {
            return;
        }
        self.parser.push_token(self.decoder.push(bytes), is_guided);
    }

    fn cap_reasoning(&mut self) {
        let spent = self
            .rules
            .reasoning
            .budget_tokens
            .is_some_and(|budget| self.reasoning_tokens >= budget);
        if spent && self.parser.is_reasoning() && !self.parser.is_calling() {
            self.cut_reasoning();
        }
    }

    fn cut_reasoning(&mut self) {
        self.forced.extend(&self.rules.cuts[self.cut_count.min(1)]);
        self.cut_count += 1;
        self.take_up_duty(false, true);
    }

    /// Starts choosing among the duties. Without `needs_opener`, the answer is open already.
    fn take_up_duty(&mut self, may_reason: bool, needs_opener: bool) {
        let mut paths = self.rules.duties.clone();
        match &paths[..] {
            [] => self.stage = Stage::Free,
            [only]
                if !may_reason
                    && matches!(only.goal, Goal::Answer(_))
                    && (only.tokens.is_empty() || !needs_opener) =>
            {
                self.pursue(&only.goal);
            }
            [first, ..] => {
                if let (Goal::Answer(grammar), []) = (&first.goal, &first.tokens[..]) {
                    self.matcher = Some(Matcher::new(grammar.clone()));
                }
                paths.extend(may_reason.then(|| self.rules.reason.clone()));
                self.stage = Stage::Choosing(paths, 0);
            }
        }
    }

    fn pursue(&mut self, goal: &Goal) {
        let (grammar, stage) = match goal {
            Goal::Reasoning => (None, Stage::Reasoning),
            Goal::Answer(grammar) => (Some(grammar.clone()), Stage::Json { close_call: None }),
            Goal::Call(schema, close) => {
                (Some(arguments_grammar(schema)), Stage::Json { close_call: Some(close.clone()) })
            }
            Goal::RawCall => (None, Stage::RawCall),
        };
        self.parser.verbatim = grammar.is_some() && self.forced.is_empty();
        let begun = self.rules.begun_json.as_deref().unwrap_or_default();
        self.matcher = grammar.and_then(|grammar| Matcher::after(grammar, begun));
        let is_whole = self.matcher.as_ref().is_some_and(Matcher::is_finished);
        self.stage = if is_whole { Stage::Done } else { stage };
    }
}
