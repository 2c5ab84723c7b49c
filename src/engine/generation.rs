//! One request's reply: picks its tokens from rows of logits, and tells its events. It knows
//! nothing of slots, pages or other requests.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::request::{Event, Events, Finish, Outcome, PromptToken, Request, RequestId, Token};
use super::sampler::{SHORTLIST, Sampler, Scratch};
use super::stop::StopFilter;
use super::{Acceptance, Prefill};
use crate::backend::{Backend, Draw, Span};
use crate::error::{Result, ensure};
use crate::tokenizer::{Decoder, Tokenizer};

pub struct Generation {
    pub id: RequestId,
    /// Its prompt is not looked at again, so the scheduler may take it.
    pub request: Request,
    tokenizer: Option<Arc<Tokenizer>>,
    token_limit: usize,
    sampler: Sampler,
    decoder: Decoder,
    stops: StopFilter,
    /// The tokens that the context has room for. The last is never run, and takes none.
    room: usize,
    generated: usize,
    /// The positions whose logits the scorer has yet to see.
    unscored: Range<usize>,
    prefill: Prefill,
    pub encode_time: Duration,
    started: Option<Instant>,
    prefilled: Option<Instant>,
}

impl Generation {
    /// Only ids below `token_limit` are picked. The prompt must fit the context.
    pub fn new(
        id: RequestId,
        request: Request,
        tokenizer: Option<Arc<Tokenizer>>,
        token_limit: usize,
        context: usize,
    ) -> Self {
        let mut sampler = Sampler::new(&request.sampling, token_limit, &request.prompt);
        sampler.suppress(tokenizer.as_deref().map_or(&[], Tokenizer::suppressed_tokens));
        Self {
            id,
            tokenizer,
            token_limit,
            sampler,
            decoder: Decoder::default(),
            stops: StopFilter::new(&request.stop),
            room: context + 1 - request.prompt.len(),
            generated: 0,
            unscored: (request.scorer.as_ref())
                .map_or(0..0, |scorer| scorer.first() - 1..request.prompt.len() - 1),
            prefill: Prefill { total: request.prompt.len(), ..Prefill::default() },
            encode_time: Duration::ZERO,
            started: None,
            prefilled: None,
            request,
        }
    }

    /// The most tokens that may still be picked. If there are none from the start, the request
    /// ends after its prompt with [`Finish::MaxTokens`].
    pub fn remaining(&self) -> usize {
        self.request.max_tokens.min(self.room) - self.generated
    }

    /// Tells how far the prompt has got: before its first chunk, and after each. Nothing is told
    /// once it has been whole, as when a request that was set aside is computed again.
    pub fn progress(&mut self, prefill: Prefill, events: &mut Events) {
        if self.prefilled.is_none() {
            let now = Instant::now();
            self.started.get_or_insert(now);
            (self.prefill, self.prefilled) =
                (prefill, (prefill.done == prefill.total).then_some(now));
            events.push(self.id, Event::Prefill(prefill));
        }
    }

    /// Whether the logits of a position before `end` are still to be scored.
    pub fn scores_before(&self, end: usize) -> bool {
        self.unscored.start < self.unscored.end.min(end)
    }

    /// Shows the scorer what is new to it of `span`, which starts at `first_row` of the last step.
    pub fn score(
        &mut self,
        backend: &mut dyn Backend,
        (span, first_row): (Span, usize),
        tokens: &[u32],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let Some(scorer) = &mut self.request.scorer else { return Ok(()) };
        let (limit, mut alternatives) = (self.token_limit, [(0, 0.0); SHORTLIST]);
        let count = self.request.logprobs.unwrap_or(0).min(SHORTLIST).min(limit);
        let alternatives = &mut alternatives[..count];
        for before in self.unscored.start..self.unscored.end.min(span.position + span.rows) {
            let (row, position) = (first_row + before - span.position, before + 1);
            let id = tokens[position];
            let logprob = scratch.logprobs(backend, row, limit, id, alternatives)?;
            let logits = &backend.logits(row)?[..limit];
            scorer.score(PromptToken { position, id, logprob, alternatives, logits })?;
            self.unscored.start = position;
        }
        Ok(())
    }

    /// How a back end could sample `row` for the token that comes `ahead` tokens after the next.
    pub fn draw(&self, row: usize, ahead: usize) -> Option<Draw> {
        self.sampler.draw(row, ahead)
    }

    /// Picks the next token from `row` of the back end's last step, and tells of it. `drawn` is
    /// what the back end made of this token's [`Self::draw`].
    pub fn pick(
        &mut self,
        backend: &mut dyn Backend,
        row: usize,
        drawn: Option<u32>,
        scratch: &mut Scratch,
        events: &mut Events,
    ) -> Result<(u32, Option<Finish>)> {
        let (request, tokenizer) = (&mut self.request, self.tokenizer.as_deref());
        let ends = tokenizer.filter(|_| !request.ignore_end).map_or(&[][..], Tokenizer::end_tokens);
        let ending = |id| {
            (ends.contains(&id).then_some(Finish::EndToken))
                .or(request.stop_tokens.contains(&id).then_some(Finish::StopToken))
        };
        let is_early = self.generated < request.min_tokens;
        let constraint = &mut request.constraint;
        let id = match constraint.as_mut().and_then(|constraint| constraint.forced()) {
            Some(id) => id,
            None => {
                let mut is_first_pick = true;
                let mut allows = |id| {
                    let is_first = std::mem::take(&mut is_first_pick);
                    !(is_early && ending(id).is_some())
                        && constraint.as_mut().is_none_or(|constraint| match is_first {
                            true => constraint.allows_first_pick(id),
                            false => constraint.allows(id),
                        })
                };
                let picked = self.sampler.sample(backend, row, drawn, &mut allows, scratch)?;
                constraint.as_mut().map_or(picked, |constraint| constraint.instead_of(picked))
            }
        };
        ensure!((id as usize) < self.token_limit, "the token id {id} is out of range");
        let ending = ending(id);
        let is_complete = constraint.as_mut().is_some_and(|constraint| {
            // A stop token is no part of the text.
            if !request.stop_tokens.contains(&id) {
                constraint.accept(id);
            }
            constraint.is_complete()
        });
        self.sampler.accept(id);
        self.generated += 1;

        let (limit, mut alternatives) = (self.token_limit, [(0, 0.0); SHORTLIST]);
        let count = request.logprobs.unwrap_or(0).min(SHORTLIST).min(limit);
        let alternatives = &mut alternatives[..count];
        let logprob = match request.logprobs {
            Some(_) => Some(scratch.logprobs(backend, row, limit, id, alternatives)?),
            None => None,
        };

        let finish = (is_complete.then_some(Finish::EndToken).or(ending))
            .or((self.generated == request.max_tokens).then_some(Finish::MaxTokens))
            .or((self.generated == self.room).then_some(Finish::ContextFull));
        match tokenizer.filter(|_| ending.is_none()) {
            Some(tokenizer) if tokenizer.is_control(id) && !request.show_controls => {
                self.stops.push_control(&String::from_utf8_lossy(tokenizer.bytes(id)));
            }
            Some(tokenizer) => self.stops.push(self.decoder.push(tokenizer.bytes(id))),
            None => {}
        }
        self.stops.is_armed = !is_early;
        if finish.is_some() {
            self.stops.push(self.decoder.finish());
        }
        let (text, stop) = self.stops.release(finish.is_some());
        let finish = stop.map(Finish::StopString).or(finish);
        let token = Token { id, text, logprob, alternatives, is_end: ending.is_some(), finish };
        events.push(self.id, Event::Token(token));
        Ok((id, finish))
    }

    /// Tells the last event.
    pub fn finish(
        self,
        finish: Result<Finish>,
        acceptance: Option<Acceptance>,
        events: &mut Events,
    ) {
        let now = Instant::now();
        let (started, prefilled) = (self.started.unwrap_or(now), self.prefilled.unwrap_or(now));
        let outcome = finish.map(|finish| Outcome {
            finish,
            prefill: self.prefill,
            generated: self.generated,
            prefill_time: prefilled - started,
            decode_time: now - prefilled,
            encode_time: self.encode_time,
            acceptance,
        });
        events.push(self.id, Event::Finished(&outcome));
    }
}
