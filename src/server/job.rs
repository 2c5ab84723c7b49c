//! A generation: prepared on its connection's thread, and run on the engine's.

use std::ops::ControlFlow;
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use super::alignment::Alignment;
use super::api::{Ask, Decoding, Field, Input, Prompt, Reader};
use super::queue::Claim;
use super::refusal::{Outcome, Refusal};
use super::relay::Pending;
use super::reply::{Candidate, Counts, Ending, Kind, Reply, Scored};
use super::{Service, lock, oversize};
use crate::chat::{self, JsonOnly, Turn};
use crate::engine::{self, Constraint, Engine, Finish, Prefill, Request, Token};
use crate::error::{self, Result, note};
use crate::json::Value;

pub struct Job {
    work: Work,
    decoding: Decoding,
    updates: Sender<Update>,
}

enum Work {
    Chat(Box<Turn>),
    Plain { tokens: Vec<u32>, schema: Option<Value> },
}

pub enum Update {
    Prefill(Counts),
    /// Comes before the pieces that its token completes.
    Scored(Scored),
    Piece(Kind, String),
    Ended(Ending, Counts),
    Failed(Refusal),
}

impl Work {
    fn prompt(&self) -> &[u32] {
        match self {
            Self::Chat(turn) => &turn.prompt,
            Self::Plain { tokens, .. } => tokens,
        }
    }
}

impl Service {
    pub fn count_tokens(&self, request: &Field, read: Reader) -> Outcome<usize> {
        let (ask, decoding) = self.read(request, read)?;
        match self.oversize(&ask.input) {
            Some(estimate) => Ok(estimate),
            None => Ok(self.prepare(ask.input, &decoding)?.prompt().len()),
        }
    }

    fn read(&self, request: &Field, read: Reader) -> Outcome<(Ask, Decoding)> {
        let ask = read(request, &self.items)?;
        let decoding =
            Decoding::read(request, &ask, &self.config.sampling, self.model.token_limit())?;
        Ok((ask, decoding))
    }

    fn oversize(&self, input: &Input) -> Option<usize> {
        oversize::estimate(input, self.model.tokenizer().ok()?, self.context_tokens)
    }

    fn prepare(&self, input: Input, decoding: &Decoding) -> Result<Work> {
        let is_repeatable = decoding.sampling.seed.is_some() || decoding.skips_cache;
        Ok(match input {
            Input::Chat(conversation) if is_repeatable => {
                Work::Chat(Box::new(self.chat.prepare_anew(&conversation)?))
            }
            Input::Chat(conversation) => Work::Chat(Box::new(self.chat.prepare(&conversation)?)),
            Input::Plain(prompt, schema) => {
                self.json_only(schema.as_ref())?;
                let tokens = match prompt {
                    Prompt::Text(text) => self.model.tokenizer()?.encode_prompt(&text, None),
                    Prompt::Tokens(tokens) => tokens,
                };
                Work::Plain { tokens, schema }
            }
        })
    }

    fn json_only(&self, schema: Option<&Value>) -> Result<Option<JsonOnly<'_>>> {
        schema.map(|schema| JsonOnly::new(schema, self.model.tokenizer()?)).transpose()
    }

    /// Finds all that can be wrong with a request before it waits, while a status can still say so.
    pub fn submit(&self, request: &Field, read: Reader) -> Outcome<Pending> {
        let (ask, decoding) = self.read(request, read)?;
        let streams = request.at("stream").flag()?.unwrap_or(false);
        if let Some(estimate) = self.oversize(&ask.input) {
            return Err(Refusal::too_long(estimate, self.context_tokens));
        }
        let work = self.prepare(ask.input, &decoding)?;
        let prompt = work.prompt();
        if prompt.len() >= self.context_tokens {
            return Err(Refusal::too_long(prompt.len(), self.context_tokens));
        }
        self.model.check_prompt(prompt, self.context_tokens)?;
        let reply = Reply::new(&self.config.name, prompt.len());
        let alignment = matches!(work, Work::Chat(_)).then(Alignment::default);
        let (sender, updates) = mpsc::channel();
        let _ticket = self.queue.submit(Job { work, decoding, updates: sender })?;
        Ok(Pending { _ticket, updates, reply, alignment, writer: ask.writer, streams })
    }

    /// A job that is cancelled ends without a last update. Fails only if no other job could run.
    pub fn run(&self, job: &Job, claim: &Claim, engine: &mut Engine) -> Result<()> {
        let counts = Counts { prompt: job.work.prompt().len(), ..Counts::default() };
        let mut run =
            Run { service: self, job, claim, counts, started: Instant::now(), has_calls: false };
        lock(&self.stats).start_generation(counts);
        let before = self.usage.snapshot();
        let result = run.generate(engine);
        match &result {
            Ok(outcome) => (self.config.log)(outcome, &(self.usage.snapshot() - before)),
            Err(error) if error.kind == error::Kind::Fatal => {}
            Err(error) => note!("a request failed: {error}"),
        }
        let ending = result.map(|outcome| run.ending(outcome.finish));
        lock(&self.stats).end_generation(&ending);
        match ending {
            Ok(Some(ending)) => run.send(Update::Ended(ending, run.counts)),
            Ok(None) => {}
            Err(error) => {
                let failed = Update::Failed(Refusal::new(500, error.to_string()));
                if error.kind == error::Kind::Fatal {
                    // First, so that a client that hears of the failure finds `/health` agreeing.
                    self.queue.close();
                    run.send(failed);
                    return Err(error);
                }
                run.send(failed);
            }
        }
        Ok(())
    }
}

struct Run<'a> {
    service: &'a Service,
    job: &'a Job,
    claim: &'a Claim,
    counts: Counts,
    started: Instant,
    has_calls: bool,
}

impl Run<'_> {
    fn generate(&mut self, engine: &mut Engine) -> Result<engine::Outcome> {
        let Job { work, decoding, .. } = self.job;
        let request = Request {
            prompt: work.prompt(),
            max_tokens: decoding.max_tokens,
            min_tokens: decoding.min_tokens,
            sampling: decoding.sampling.clone(),
            stop: &decoding.stop,
            stop_tokens: &decoding.stop_tokens,
            skips_cache: decoding.skips_cache,
            show_controls: decoding.show_controls,
            logprobs: decoding.logprobs,
            ignore_end: decoding.ignore_end,
            ..Request::default()
        };
        match work {
            Work::Chat(turn) => self.answer(engine, request, turn),
            Work::Plain { schema, .. } => self.complete(engine, request, schema.as_ref()),
        }
    }

    fn complete(
        &mut self,
        engine: &mut Engine,
        request: Request,
        schema: Option<&Value>,
    ) -> Result<engine::Outcome> {
        let mut json_only = self.service.json_only(schema)?;
        let constraint = json_only.as_mut().map(|json_only| json_only as &mut dyn Constraint);
        engine.generate(Request { constraint, ..request }, &mut |event| {
            match event {
                engine::Event::Prefill(prefill) => self.on_prefill(prefill),
                engine::Event::Token(token) => self.on_token(&token, "", token.text)?,
            }
            Ok(self.flow())
        })
    }

    fn answer(
        &mut self,
        engine: &mut Engine,
        request: Request,
        turn: &Turn,
    ) -> Result<engine::Outcome> {
        let reply = self.service.chat.reply(engine, turn, request, &mut |event| {
            match event {
                chat::Event::Prefill(prefill) => self.on_prefill(prefill),
                chat::Event::Token { token, is_reasoning, reasoning, answer, calls } => {
                    self.counts.reasoning += usize::from(is_reasoning);
                    self.on_token(token, reasoning, answer)?;
                    for chat::ToolCall { id, name, arguments } in calls.iter().cloned() {
                        self.has_calls = true;
                        self.send(Update::Piece(Kind::Call { id, name }, arguments));
                    }
                }
            }
            Ok(self.flow())
        })?;
        Ok(reply.outcome)
    }

    fn on_prefill(&mut self, prefill: Prefill) {
        (self.counts.cached, self.counts.read) = (prefill.reused, prefill.done);
        self.counts.prefill_time = self.started.elapsed();
        self.send(Update::Prefill(self.counts));
    }

    fn on_token(&mut self, token: &Token, reasoning: &str, answer: &str) -> Result<()> {
        self.counts.generated += 1;
        self.counts.decode_time = self.started.elapsed() - self.counts.prefill_time;
        let is_text = !matches!(token.finish, Some(Finish::EndToken | Finish::StopToken));
        if let Some(logprob) = token.logprob.filter(|_| is_text) {
            let tokenizer = self.service.model.tokenizer()?;
            let candidate = |&(id, logprob): &(u32, f32)| Candidate {
                bytes: tokenizer.bytes(id).into(),
                logprob,
            };
            let alternatives = token.alternatives.iter().map(candidate).collect();
            self.send(Update::Scored(Scored {
                token: candidate(&(token.id, logprob)),
                alternatives,
            }));
        }
        for (kind, text) in [(Kind::Reasoning, reasoning), (Kind::Text, answer)] {
            if !text.is_empty() {
                self.send(Update::Piece(kind, text.into()));
            }
        }
        Ok(())
    }

    /// Publishes the counts, and says whether to go on.
    fn flow(&self) -> ControlFlow<()> {
        lock(&self.service.stats).latest = self.counts;
        let goes_on = self.claim.is_wanted() && !self.service.is_out_of_grace();
        if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    }

    fn ending(&self, finish: Finish) -> Option<Ending> {
        Some(match finish {
            Finish::Cancelled => return None,
            Finish::MaxTokens => Ending::Length,
            Finish::ContextFull => Ending::ContextFull,
            _ if self.has_calls => Ending::Calls,
            Finish::EndToken => Ending::Natural,
            _ if self.job.decoding.is_json => Ending::Length,
            Finish::StopToken => Ending::Natural,
            Finish::StopString(index) => Ending::StopString(self.job.decoding.stop[index].clone()),
        })
    }

    /// If nobody listens any more, the claim says so too.
    fn send(&self, update: Update) {
        let _ = self.job.updates.send(update);
    }
}
