//! Runs requests in the order in which they came, one at a time.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use super::generation::Generation;
use super::request::{Events, Finish, LoadReport, Request, RequestId};
use super::sampler::Scratch;
use super::{Engine, Prefill};
use crate::error::{Kind, Result};
use crate::plan::PAGE_POSITIONS;

#[derive(Default)]
pub struct Scheduler {
    /// The first one runs.
    queue: VecDeque<Generation>,
    stage: Stage,
    cancelled: Vec<RequestId>,
    added: u64,
    scratch: Scratch,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Waiting,
    Prefill(Prefill),
    /// With the token that was picked last.
    Decode(u32),
}

impl Engine {
    /// Fails if the prompt is empty, has a bad id or does not fit the context.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        let id = RequestId(self.scheduler.added);
        self.model.check_prompt(&request.prompt, self.context())?;
        let (tokenizer, limit) = (self.model.shared_tokenizer().ok(), self.model.token_limit());
        let generation = Generation::new(id, request, tokenizer, limit, self.context());
        self.scheduler.queue.push_back(generation);
        self.scheduler.added += 1;
        Ok(id)
    }

    /// The next step finishes the request, unless it has finished already. What was computed is
    /// kept for the next prompt that starts with it.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancelled.push(id);
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.queue.is_empty()
    }

    pub fn load_report(&self) -> LoadReport {
        let running = usize::from(!self.is_idle());
        let pages = self.sequence.tokens().len().div_ceil(PAGE_POSITIONS);
        LoadReport {
            running,
            waiting: self.scheduler.queue.len() - running,
            slots: 1,
            used_pages: pages * running,
            cached_pages: pages * (1 - running),
            total_pages: self.context().div_ceil(PAGE_POSITIONS),
        }
    }

    /// Replaces `events` with those of one step. It fails only if no request could run any more.
    pub fn step(&mut self, events: &mut Events) -> Result<()> {
        events.clear();
        let Scheduler { queue, cancelled, .. } = &mut self.scheduler;
        let mut stops_first = false;
        for id in cancelled.drain(..) {
            match queue.iter().position(|generation| generation.id == id) {
                Some(0) => stops_first = true,
                Some(at) => queue.remove(at).into_iter().for_each(|generation| {
                    generation.finish(Ok(Finish::Cancelled), None, events);
                }),
                None => {}
            }
        }
        let Some(mut generation) = queue.pop_front() else { return Ok(()) };
        let advanced = match stops_first {
            true => Ok(Some(Finish::Cancelled)),
            false => self.advance(&mut generation, events),
        };
        let Some(finish) = advanced.transpose() else {
            self.scheduler.queue.push_front(generation);
            return Ok(());
        };
        self.scheduler.stage = Stage::Waiting;
        match self.speculator.end_round(&mut self.sequence).and(finish) {
            Err(error) if error.kind == Kind::Fatal => return Err(error),
            finish => generation.finish(finish, self.speculator.acceptance(), events),
        }
        Ok(())
    }

    fn advance(
        &mut self,
        generation: &mut Generation,
        events: &mut Events,
    ) -> Result<Option<Finish>> {
        match self.scheduler.stage {
            Stage::Decode(token) => {
                self.speculator.append(&mut self.sequence, token, generation.remaining())?;
            }
            stage => {
                let Request { prompt, skips_cache, .. } = &generation.request;
                let earlier =
                    if let Stage::Prefill(earlier) = stage { Some(earlier) } else { None };
                let fresh = if *skips_cache { 0 } else { prompt.len() };
                let reusable = earlier.map_or(fresh, |earlier| earlier.done);
                let mut chunks = 0..usize::from(earlier.is_some());
                let mut flow = |_| {
                    Ok(chunks.next().map_or(ControlFlow::Break(()), |_| ControlFlow::Continue(())))
                };
                let fed = self.archive.feed(&mut self.sequence, prompt, reusable, &mut flow)?;
                let prefill = Prefill { reused: earlier.unwrap_or(fed).reused, ..fed };
                self.speculator.begin(prompt.len());
                self.scheduler.stage = Stage::Prefill(prefill);
                generation.progress(prefill, events);
                if prefill.done < prefill.total {
                    return Ok(None);
                } else if generation.remaining() == 0 {
                    return Ok(Some(Finish::MaxTokens));
                }
            }
        }
        let (row, backend) = (self.sequence.last_row(), self.sequence.backend.as_mut());
        let (token, finish) =
            generation.pick(backend, row, None, &mut self.scheduler.scratch, events)?;
        self.speculator.picked();
        self.scheduler.stage = Stage::Decode(token);
        Ok(finish)
    }
}
