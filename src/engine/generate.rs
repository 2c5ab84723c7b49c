//! The loop that turns a prompt into a reply.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::sampler::{Constraint, SHORTLIST, Sampler, Sampling};
use super::speculation::Acceptance;
use super::stop::StopFilter;
use super::{Engine, Prefill};
use crate::backend::single::Backend;
use crate::error::Result;
use crate::tokenizer::{Decoder, Tokenizer};

#[derive(Default)]
pub struct Request<'a> {
    /// The whole prompt, including whatever the engine has seen before.
    pub prompt: &'a [u32],
    /// A ceiling, which may exceed the context.
    pub max_tokens: usize,
    /// Until there are this many, no end or stop token is picked, and no stop string counts.
    pub min_tokens: usize,
    pub sampling: Sampling,
    /// Texts that end the reply, and are left out of it. They may spell control tokens.
    pub stop: &'a [String],
    /// Tokens that do the same.
    pub stop_tokens: &'a [u32],
    /// Whether to compute the whole prompt, whatever is cached.
    pub skips_cache: bool,
    /// Whether to report log-probabilities, and of how many alternatives (at most 64).
    pub logprobs: Option<usize>,
    /// Whether to go on past end tokens.
    pub ignore_end: bool,
    /// Whether control tokens, such as `<|channel|>`, appear in the text. An end token never does.
    pub show_controls: bool,
    pub constraint: Option<&'a mut dyn Constraint>,
}

pub enum Event<'a> {
    /// Before the first chunk of the prompt, and after each.
    Prefill(Prefill),
    Token(Token<'a>),
}

pub struct Token<'a> {
    pub id: u32,
    /// Whole characters that are now safe to show. They may have waited since an earlier token.
    pub text: &'a str,
    /// By the model's own distribution, before any sampling setting.
    pub logprob: Option<f32>,
    /// The likeliest ids, with their log-probabilities.
    pub alternatives: &'a [(u32, f32)],
    /// Why this token is the last, if it is.
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    /// An index into [`Request::stop`].
    StopString(usize),
    /// One of [`Request::stop_tokens`].
    StopToken,
    MaxTokens,
    ContextFull,
    Cancelled,
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub finish: Finish,
    pub prefill: Prefill,
    /// An end token counts.
    pub generated: usize,
    pub prefill_time: Duration,
    pub decode_time: Duration,
    /// Unless speculation is off.
    pub acceptance: Option<Acceptance>,
}

impl Outcome {
    pub fn prefill_tokens_per_s(&self) -> f64 {
        rate(self.prefill.done - self.prefill.reused, self.prefill_time)
    }

    /// The first token comes with the prompt, so it is not counted.
    pub fn decode_tokens_per_s(&self) -> f64 {
        rate(self.generated.saturating_sub(1), self.decode_time)
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    tokens as f64 / time.as_secs_f64().max(1e-9)
}

pub type Listener<'a> = &'a mut dyn FnMut(Event) -> Result<ControlFlow<()>>;

impl Engine {
    /// `listen` cancels by breaking off or by failing. Either way, what was computed is kept for
    /// the next prompt that starts with it.
    pub fn generate(&mut self, request: Request, listen: Listener) -> Result<Outcome> {
        let started = Instant::now();
        let (prompt, report) = (request.prompt, &mut |prefill| listen(Event::Prefill(prefill)));
        self.model.check_prompt(prompt, self.context())?;
        let reusable = if request.skips_cache { 0 } else { prompt.len() };
        let prefill = self.archive.feed(&mut self.sequence, prompt, reusable, report)?;
        let prefill_time = started.elapsed();
        self.speculator.begin(request.prompt.len());
        let (finish, generated) = match request.max_tokens {
            _ if prefill.done < prefill.total => (Finish::Cancelled, 0),
            0 => (Finish::MaxTokens, 0),
            _ => {
                let decoded = self.decode(request, listen);
                self.speculator.end_round(&mut self.sequence).and(decoded)?
            }
        };
        let decode_time = started.elapsed() - prefill_time;
        let acceptance = self.speculator.acceptance();
        Ok(Outcome { finish, prefill, generated, prefill_time, decode_time, acceptance })
    }

    fn decode(&mut self, mut request: Request, listen: Listener) -> Result<(Finish, usize)> {
        let (sequence, limit) = (&mut self.sequence, self.model.token_limit());
        let tokenizer = self.model.tokenizer().ok();
        let ends = tokenizer.filter(|_| !request.ignore_end).map_or(&[][..], Tokenizer::end_tokens);
        let mut sampler = Sampler::new(&request.sampling, limit, request.prompt);
        sampler.suppress(tokenizer.map_or(&[], Tokenizer::suppressed_tokens));
        let (mut decoder, mut stops) = (Decoder::default(), StopFilter::new(request.stop));
        let mut alternatives =
            vec![(0, 0.0); request.logprobs.unwrap_or(0).min(SHORTLIST).min(limit)];
        let mut generated = 0;
        loop {
            let (row, backend) = (sequence.last_row(), sequence.backend.as_mut());
            let is_early = generated < request.min_tokens;
            let is_stop = |id| request.stop_tokens.contains(&id);
            let is_timely = |id| !(is_early && (ends.contains(&id) || is_stop(id)));
            let id = match &mut request.constraint {
                Some(constraint) => {
                    let id = pick_within(*constraint, is_timely, &mut sampler, backend, row)?;
                    // A stop token is no part of the text.
                    if !is_stop(id) {
                        constraint.accept(id);
                    }
                    id
                }
                None => sampler.sample(backend, row, Some(&mut |id| is_timely(id)))?,
            };
            self.speculator.picked();
            self.model.check_tokens(&[id])?;
            let logprob = match request.logprobs {
                Some(_) => Some(logprobs(backend, row, limit, id, &mut alternatives)?),
                None => None,
            };
            sampler.accept(sequence.tokens(), id);
            generated += 1;

            let full = sequence.tokens().len() == sequence.layout.shape.context;
            let finish = (ends.contains(&id).then_some(Finish::EndToken))
                .or(is_stop(id).then_some(Finish::StopToken))
                .or((generated == request.max_tokens).then_some(Finish::MaxTokens))
                .or(full.then_some(Finish::ContextFull));
            match tokenizer
                .filter(|_| !matches!(finish, Some(Finish::EndToken | Finish::StopToken)))
            {
                Some(tokenizer) if tokenizer.is_control(id) && !request.show_controls => {
                    stops.push_control(&String::from_utf8_lossy(tokenizer.bytes(id)));
                }
                Some(tokenizer) => stops.push(decoder.push(tokenizer.bytes(id))),
                None => {}
            }
            stops.is_armed = !is_early;
            if finish.is_some() {
                stops.push(decoder.finish());
            }
            let (text, stop) = stops.release(finish.is_some());
            let finish = stop.map(Finish::StopString).or(finish);

            let token = Token { id, text, logprob, alternatives: &alternatives, finish };
            let cancelled = listen(Event::Token(token))?.is_break();
            if let Some(finish) = finish.or(cancelled.then_some(Finish::Cancelled)) {
                return Ok((finish, generated));
            }
            self.speculator.append(sequence, id, request.max_tokens - generated)?;
        }
    }
}

fn pick_within(
    constraint: &mut dyn Constraint,
    is_timely: impl Fn(u32) -> bool,
    sampler: &mut Sampler,
    backend: &mut dyn Backend,
    row: usize,
) -> Result<u32> {
    if let Some(id) = constraint.forced() {
        return Ok(id);
    }
    let mut allows = |id| is_timely(id) && constraint.allows(id);
    let picked = sampler.sample(backend, row, Some(&mut allows))?;
    Ok(constraint.instead_of(picked))
}

/// The log-probability of `id`. Also fills in the likeliest `alternatives`.
fn logprobs(
    backend: &mut dyn Backend,
    row: usize,
    limit: usize,
    id: u32,
    alternatives: &mut [(u32, f32)],
) -> Result<f32> {
    let logits = backend.logits(row)?;
    let best = logits[..limit].iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits[..limit].iter().map(|logit| f64::from((logit - best).exp())).sum();
    let log_total = best + sum.ln() as f32;
    let logprob = logits[id as usize] - log_total;
    if !alternatives.is_empty() {
        backend.best(row, limit, alternatives)?;
        alternatives.iter_mut().for_each(|(_, logit)| *logit -= log_total);
    }
    Ok(logprob)
}
