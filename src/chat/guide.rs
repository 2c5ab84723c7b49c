//! Steers a reply while it is decoded: caps its reasoning, and sees that it makes the call or
//! writes the JSON that was asked for. It owns the parser, which tells it where the reply stands.

use std::collections::VecDeque;
use std::sync::Arc;

use super::reply::{ReplyParser, Section};
use super::rules::{Goal, Path, Rules};
use super::schema::{Grammar, Matcher};
use crate::engine::Finish;
use crate::json::{Value, object};
use crate::tokenizer::{Decoder, Tokenizer};

/// So much of `<tool_call>` tells it from the tags that prose may start with.
const TELLING_BYTES: usize = 5;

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
    /// The start of an optional path, which is dropped unseen if the model leaves it.
    held: Vec<u32>,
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
            held: Vec::new(),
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
        self.is_on_optional_path(token) || self.allows(token)
    }

    fn is_on_optional_path(&self, token: u32) -> bool {
        let Stage::Choosing(paths, at) = &self.stage else { return false };
        let rests = paths.iter().filter(|path| path.is_optional).map(|path| &path.tokens[*at..]);
        rests
            .filter_map(|rest| rest.strip_prefix(&self.held[..]))
            .any(|it| it.starts_with(&[token]))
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
        let is_optional = self.forced.is_empty() && self.is_on_optional_path(token);
        if is_optional && !(self.held.is_empty() && self.allows(token)) {
            self.held.push(token);
            let bytes: usize = self.held.iter().map(|&it| self.tokenizer.bytes(it).len()).sum();
            if bytes >= TELLING_BYTES {
                std::mem::take(&mut self.held).into_iter().for_each(|it| self.advance(it));
            }
            return;
        }
        if !std::mem::take(&mut self.held).is_empty()
            && let Stage::Choosing(paths, _) = &mut self.stage
        {
            paths.retain(|path| !path.is_optional);
        }
        self.advance(token);
    }

    fn advance(&mut self, token: u32) {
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
