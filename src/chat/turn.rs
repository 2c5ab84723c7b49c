//! Runs one turn of a conversation on the engine.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::conversation::{Conversation, Message, Role, ToolCall};
use super::format::{Format, Prompt};
use super::guide::{Guide, Rules};
use super::recent::Recent;
use super::reply::Sorted;
use crate::engine::{
    self, Constraint, Engine, Finish, Model, Outcome, Prefill, Request, Sampling, StopFilter, Token,
};
use crate::error::Result;
use crate::tokenizer::Tokenizer;
use crate::util::Rng;

/// A model's way of conversing. Threads can share it.
pub struct Chat {
    model: Arc<Model>,
    format: Format,
    recent: Mutex<Recent>,
}

/// A conversation that has been rendered and checked, ready to be answered.
pub struct Turn {
    pub prompt: Vec<u32>,
    rules: Arc<Rules>,
    call_ids: HashSet<String>,
}

pub enum Event<'a> {
    Prefill(Prefill),
    /// One for each token, with what it completes, which may be nothing. In order, that is:
    Token {
        token: &'a Token<'a>,
        /// Whether the token belongs to the reasoning.
        is_reasoning: bool,
        reasoning: &'a str,
        answer: &'a str,
        calls: &'a [ToolCall],
    },
}

pub struct Reply {
    /// All that the events carried, ready to be added to the conversation.
    pub message: Message,
    pub outcome: Outcome,
    pub reasoning_tokens: usize,
}

impl Chat {
    /// `template` is the source of one to use in place of the model's.
    pub fn new(model: Arc<Model>, template: Option<&str>) -> Result<Self> {
        let format = Format::new(&model.gguf.metadata, model.tokenizer()?, template)?;
        Ok(Self { model, format, recent: Mutex::default() })
    }

    /// What the model's makers recommend, where its file says; otherwise a cautious setting.
    pub fn usual_sampling(&self) -> Sampling {
        let number = |name: &str, range: std::ops::RangeInclusive<f32>| {
            let given = self.model.gguf.metadata.get::<f32>(&format!("general.sampling.{name}"));
            given.ok().flatten().filter(|number| range.contains(number))
        };
        let usual = Sampling::default();
        Sampling {
            temperature: number("temp", 0.0..=100.0).unwrap_or(0.7),
            top_k: number("top_k", 0.0..=1e9).map_or(usual.top_k, |count| count as usize),
            top_p: number("top_p", 0.0..=1.0).unwrap_or(0.95),
            min_p: number("min_p", 0.0..=1.0).unwrap_or(usual.min_p),
            repeat_penalty: number("penalty_repeat", 0.01..=100.0).unwrap_or(usual.repeat_penalty),
            ..usual
        }
    }

    /// Every error is the conversation's fault. Whether it fits the context is left to the caller.
    pub fn prepare(&self, conversation: &Conversation) -> Result<Turn> {
        let mut turn = self.prepare_anew(conversation)?;
        self.recent().respell(&mut turn.prompt, self.model.tokenizer()?);
        Ok(turn)
    }

    /// [`Self::prepare`], with tokens that do not depend on earlier replies. Fewer may be cached.
    pub fn prepare_anew(&self, conversation: &Conversation) -> Result<Turn> {
        let Prompt { tokens, rules } = self.format.prompt(conversation, self.model.tokenizer()?)?;
        let calls = conversation.messages.iter().flat_map(|message| &message.calls);
        let call_ids = calls.map(|call| call.id.clone()).collect();
        Ok(Turn { prompt: tokens, rules, call_ids })
    }

    fn recent(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The turn supplies the request's prompt and constraint. Stop strings count in the answer
    /// only, not in reasoning or calls. `listen` cancels by breaking off.
    pub fn reply(
        &self,
        engine: &mut Engine,
        turn: &Turn,
        request: Request,
        listen: &mut dyn FnMut(Event) -> Result<ControlFlow<()>>,
    ) -> Result<Reply> {
        let Turn { prompt, rules, call_ids } = turn;
        let mut call_ids = call_ids.clone();
        let guide = RefCell::new(Guide::new(rules.clone(), self.model.shared_tokenizer()?));
        let (mut stops, tokenizer) = (StopFilter::new(request.stop), self.model.tokenizer()?);
        let armed_after = prompt.len().saturating_add(request.min_tokens);
        let mut tokens = prompt.clone();
        tokens.reserve(request.max_tokens.min(engine.context()));
        let mut message = Message::new(Role::Assistant, "");
        let (mut finish, mut reasoning_tokens) = (None, 0);

        let mut on_token =
            |token: &Token, listen: &mut dyn FnMut(Event) -> Result<ControlFlow<()>>| {
                let guide = &mut *guide.borrow_mut();
                tokens.push(token.id);
                let control =
                    stray_control(token, tokenizer, guide).filter(|text| stops.names(text));
                // By way of the parser, which may hold white space that comes before it.
                guide.parser.push(control.unwrap_or_default());
                finish = guide.is_done().then_some(Finish::EndToken).or(token.finish);
                if let Some(finish) = finish {
                    guide.finish(finish);
                }
                let Sorted { reasoning, answer, calls } = &mut guide.parser.sorted;
                match control.and_then(|control| Some((answer.strip_suffix(control)?, control))) {
                    Some((before, control)) => {
                        stops.push(before);
                        stops.push_control(control);
                    }
                    None => stops.push(answer),
                }
                stops.is_armed = tokens.len() > armed_after;
                let (shown, stop) = stops.release(finish.is_some() || !calls.is_empty());
                finish = stop.map(Finish::StopString).or(finish);
                calls.truncate(match stop {
                    Some(_) => 0,
                    None if rules.single_call => 1,
                    None => usize::MAX,
                });
                calls.iter_mut().for_each(|call| identify(call, &mut call_ids));
                let is_reasoning = guide.reasoning_tokens > reasoning_tokens;
                reasoning_tokens = guide.reasoning_tokens;
                let flow =
                    listen(Event::Token { token, is_reasoning, reasoning, answer: shown, calls })?;
                message.reasoning += reasoning;
                message.content += shown;
                message.calls.append(calls);
                reasoning.clear();
                answer.clear();
                Ok(if finish.is_some() { ControlFlow::Break(()) } else { flow })
            };
        let constraint: Option<&mut dyn Constraint> = Some(&mut &guide);
        let request = Request { prompt, stop: &[], constraint, ..request };
        let outcome = engine.generate(request, &mut |event| match event {
            engine::Event::Prefill(prefill) => listen(Event::Prefill(prefill)),
            engine::Event::Token(token) => on_token(&token, listen),
        });
        self.recent().remember(tokens);
        let outcome = outcome?;
        Ok(Reply {
            message,
            outcome: Outcome { finish: finish.unwrap_or(outcome.finish), ..outcome },
            reasoning_tokens,
        })
    }
}

/// The text of a control token within the answer that means nothing to the parser.
fn stray_control<'a>(token: &Token, tokenizer: &'a Tokenizer, guide: &Guide) -> Option<&'a str> {
    let is_text = !matches!(token.finish, Some(Finish::EndToken | Finish::StopToken));
    let is_candidate = is_text && tokenizer.is_control(token.id) && !guide.parser.is_reasoning();
    let text = str::from_utf8(tokenizer.bytes(token.id)).ok()?;
    (is_candidate && !guide.parser.knows(text)).then_some(text)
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

/// The engine consults the guide, and the listener reads from it, but never both at once.
impl Constraint for &RefCell<Guide> {
    fn allows(&mut self, token: u32) -> bool {
        self.borrow_mut().allows(token)
    }

    fn instead_of(&mut self, token: u32) -> u32 {
        self.borrow_mut().instead_of(token)
    }

    fn accept(&mut self, token: u32) {
        self.borrow_mut().accept(token);
    }

    fn forced(&mut self) -> Option<u32> {
        self.borrow().forced()
    }
}
