//! Turns one request's tokens into the parts of a message.
//!
//! A step may pick several tokens before any is heard of, and each must be sorted before the next
//! is picked. So the sorting is done in the request's constraint, and the reader follows behind.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::mem::{replace, take};
use std::rc::Rc;
use std::sync::Arc;

use super::conversation::{Message, Role, ToolCall};
use super::guide::Guide;
use super::recent::{Recent, Spelling};
use super::reply::Sorted;
use crate::engine::{Constraint, Finish, Outcome, Request, StopFilter, Token};
use crate::util::Rng;

pub struct ReplyReader {
    sorter: Rc<RefCell<Sorter>>,
    /// How much of the message has been given out.
    given: Mark,
    delta: Delta,
    spelling: Spelling,
    recent: Arc<Recent>,
}

/// What one token completes, which may be nothing. The order of the three is this one.
#[derive(Default)]
pub struct Delta {
    /// Whether the token itself belongs to the reasoning.
    pub is_reasoning: bool,
    pub reasoning: String,
    pub answer: String,
    pub calls: Vec<ToolCall>,
}

pub struct Reply {
    /// All that the deltas carried, ready to be added to the conversation.
    pub message: Message,
    pub outcome: Outcome,
    pub reasoning_tokens: usize,
}

struct Sorter {
    guide: Guide,
    stops: StopFilter,
    /// How many more tokens must come before a stop string counts.
    early_tokens: usize,
    ignore_end: bool,
    call_ids: HashSet<String>,
    message: Message,
    /// After each token that the reader has yet to be given.
    marks: VecDeque<Mark>,
    finish: Option<Finish>,
}

/// The lengths of the message's parts.
#[derive(Clone, Copy, Default)]
struct Mark {
    reasoning_tokens: usize,
    reasoning: usize,
    answer: usize,
    calls: usize,
}

impl ReplyReader {
    /// Takes over the request's stop strings, and sets its constraint.
    pub(super) fn new(
        guide: Guide,
        call_ids: HashSet<String>,
        recent: Arc<Recent>,
        request: &mut Request,
    ) -> Self {
        let sorter = Rc::new(RefCell::new(Sorter {
            guide,
            stops: StopFilter::new(&take(&mut request.stop)),
            early_tokens: request.min_tokens,
            ignore_end: request.ignore_end,
            call_ids,
            message: Message::new(Role::Assistant, ""),
            marks: VecDeque::new(),
            finish: None,
        }));
        request.constraint = Some(Box::new(Rc::clone(&sorter)));
        let spelling =
            Spelling { tokens: request.prompt.clone(), cache_salt: request.cache_salt.clone() };
        Self { sorter, given: Mark::default(), delta: Delta::default(), spelling, recent }
    }

    /// Must be given each of the request's tokens, in order.
    pub fn read(&mut self, token: &Token) -> &Delta {
        let sorter = &mut *self.sorter.borrow_mut();
        self.spelling.tokens.push(token.id);
        if sorter.finish.is_none() && token.finish.is_some() {
            sorter.sort(None, token.finish);
        }
        let mark = sorter.marks.pop_front().filter(|_| token.finish.is_none());
        let to = mark.unwrap_or_else(|| sorter.mark());
        let (from, message, delta) =
            (replace(&mut self.given, to), &sorter.message, &mut self.delta);
        delta.is_reasoning = to.reasoning_tokens > from.reasoning_tokens;
        message.reasoning[from.reasoning..to.reasoning].clone_into(&mut delta.reasoning);
        message.content[from.answer..to.answer].clone_into(&mut delta.answer);
        message.calls[from.calls..to.calls].clone_into(&mut delta.calls);
        delta
    }

    pub fn finish(self, outcome: Outcome) -> Reply {
        self.recent.remember(self.spelling);
        let sorter = &mut *self.sorter.borrow_mut();
        Reply {
            message: replace(&mut sorter.message, Message::new(Role::Assistant, "")),
            outcome: Outcome { finish: sorter.finish.unwrap_or(outcome.finish), ..outcome },
            reasoning_tokens: sorter.guide.reasoning_tokens,
        }
    }
}

impl Sorter {
    fn accept(&mut self, token: u32) {
        self.guide.accept(token);
        self.stops.is_armed = self.early_tokens == 0;
        self.early_tokens = self.early_tokens.saturating_sub(1);
        let control = self.stray_control(token);
        // By way of the parser, which may hold white space that comes before it.
        self.guide.parser.push(control.as_deref().unwrap_or_default());
        self.sort(control.as_deref(), self.guide.is_done().then_some(Finish::EndToken));
        self.marks.push_back(self.mark());
    }

    /// The text of a control token in the answer that only a stop string has a use for.
    fn stray_control(&self, token: u32) -> Option<String> {
        let Guide { tokenizer, parser, .. } = &self.guide;
        let is_text = self.ignore_end || !tokenizer.end_tokens().contains(&token);
        let is_candidate = is_text && tokenizer.is_control(token) && !parser.is_reasoning();
        let text = str::from_utf8(tokenizer.bytes(token)).ok()?;
        (is_candidate && !parser.knows(text) && self.stops.names(text)).then(|| text.into())
    }

    /// Moves what the parser has sorted into the message, as far as the stop strings let it.
    fn sort(&mut self, control: Option<&str>, finish: Option<Finish>) {
        if let Some(finish) = finish {
            self.guide.finish(finish);
        }
        let Sorted { reasoning, answer, calls } = &mut self.guide.parser.sorted;
        match control.and_then(|control| Some((answer.strip_suffix(control)?, control))) {
            Some((before, control)) => {
                self.stops.push(before);
                self.stops.push_control(control);
            }
            None => self.stops.push(answer),
        }
        let (shown, stop) = self.stops.release(finish.is_some() || !calls.is_empty());
        self.finish = stop.map(Finish::StopString).or(finish);
        calls.truncate(match stop {
            Some(_) => 0,
            None if self.guide.rules.single_call => usize::from(self.message.calls.is_empty()),
            None => usize::MAX,
        });
        calls.iter_mut().for_each(|call| identify(call, &mut self.call_ids));
        self.message.reasoning += reasoning;
        self.message.content += shown;
        self.message.calls.append(calls);
        reasoning.clear();
        answer.clear();
    }

    fn mark(&self) -> Mark {
        Mark {
            reasoning_tokens: self.guide.reasoning_tokens,
            reasoning: self.message.reasoning.len(),
            answer: self.message.content.len(),
            calls: self.message.calls.len(),
        }
    }
}

/// Agents drop a call whose id they have seen, so a model's own id is kept only if it is new.
fn identify(call: &mut ToolCall, taken: &mut HashSet<String>) {
    if call.id.is_empty() {
        call.id = format!("call_{:016x}", Rng::fresh_seed());
    }
    let mut number = taken.len();
    while !taken.insert(call.id.clone()) {
        call.id = format!("functions.{}:{number}", call.name);
        number += 1;
    }
}

impl Constraint for Rc<RefCell<Sorter>> {
    fn allows(&mut self, token: u32) -> bool {
        self.borrow_mut().guide.allows(token)
    }

    fn allows_first_pick(&mut self, token: u32) -> bool {
        self.borrow_mut().guide.allows_first_pick(token)
    }

    fn instead_of(&mut self, token: u32) -> u32 {
        self.borrow_mut().guide.instead_of(token)
    }

    fn accept(&mut self, token: u32) {
        self.borrow_mut().accept(token);
    }

    fn forced(&mut self) -> Option<u32> {
        self.borrow().guide.forced()
    }

    fn is_complete(&self) -> bool {
        self.borrow().finish.is_some()
    }
}
