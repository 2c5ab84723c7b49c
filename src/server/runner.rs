//! The loop around the engine: gives it each job's choices, and turns its events into updates.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::thread::Thread;
use std::time::Instant;

use super::job::{Job, Update};
use super::lock;
use super::refusal::Refusal;
use super::reply::{Candidate, Counts, Ending, Kind, Scored};
use super::stats::Stats;
use crate::chat::{Chat, ReplyReader, ToolCall};
use crate::engine::{
    Engine, Event, Events, Finish, LoadReport, Model, Outcome, Prefill, RequestId, Token,
};
use crate::error::{Error, Result, note};
use crate::experts::Snapshot;

pub struct Runner<'a> {
    chat: &'a Chat,
    stats: &'a Mutex<Stats>,
    log: fn(&Outcome, &Snapshot),
    /// By their order of arrival.
    jobs: BTreeMap<u64, Active>,
    arrivals: u64,
    choices: HashMap<RequestId, Choice>,
    /// The choice that started last.
    latest: Option<RequestId>,
    events: Events,
    due: Vec<Thread>,
}

struct Active {
    job: Job,
    /// How many of its choices the engine has been given, and those that it still has.
    added: usize,
    running: Vec<RequestId>,
    has_started: bool,
    has_tokens: bool,
    is_given_up: bool,
    /// Whether it has news that should not wait.
    is_due: bool,
}

struct Choice {
    job: u64,
    index: usize,
    reader: Option<ReplyReader>,
    counts: Counts,
    /// When it started, and what the expert tiers had done by then.
    started: Option<(Instant, Snapshot)>,
}

impl<'a> Runner<'a> {
    pub fn new(chat: &'a Chat, stats: &'a Mutex<Stats>, log: fn(&Outcome, &Snapshot)) -> Self {
        let (jobs, arrivals, choices, latest, events, due) = Default::default();
        Self { chat, stats, log, jobs, arrivals, choices, latest, events, due }
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn add(&mut self, job: Job) {
        let (added, running, has_started, has_tokens, is_given_up, is_due) = Default::default();
        let active = Active { job, added, running, has_started, has_tokens, is_given_up, is_due };
        self.jobs.insert(self.arrivals, active);
        self.arrivals += 1;
    }

    /// Cancels the jobs that have not started, or all. They end without a last update.
    pub fn give_up(&mut self, all: bool) {
        self.jobs.values_mut().for_each(|active| active.is_given_up |= all || !active.has_started);
    }

    /// Tells the jobs that are left why they will not finish.
    pub fn end(self, error: Option<&Error>) {
        for Active { job, .. } in self.jobs.into_values() {
            error.inspect(|error| job.send(0, failure(error)));
        }
    }

    /// Runs one step, and returns the threads to wake. Fails only if no job could run any more.
    pub fn step(&mut self, engine: &mut Engine) -> Result<&[Thread]> {
        self.feed(engine);
        let (started, before) = (Instant::now(), engine.usage.snapshot());
        if !engine.is_idle() {
            // A first step can take minutes, and the engine tells what runs only afterwards.
            let load = engine.load_report();
            lock(self.stats).load = LoadReport { running: load.running.max(1), ..load };
        }
        engine.step(&mut self.events)?;

        // Held until the last update, so that a client never finds the counts behind its reply.
        let stats = &mut *lock(self.stats);
        let (time, decoded) = (started.elapsed(), stats.totals.decoded_tokens);
        for (id, event) in self.events.iter() {
            let choice = self.choices.get_mut(&id).expect("a choice is listed until it finishes");
            let active = self.jobs.get_mut(&choice.job).expect("a job outlives its choices");
            active.is_due |= active.job.streams;
            match event {
                Event::Prefill(prefill) => {
                    if choice.started.is_none() {
                        (choice.started, self.latest) = (Some((started, before)), Some(id));
                    }
                    active.has_started = true;
                    choice.on_prefill(prefill, &active.job, stats);
                }
                Event::Token(token) => {
                    if !std::mem::replace(&mut active.has_tokens, true) {
                        stats.add_wait(active.job.arrived.elapsed());
                    }
                    choice.on_token(&token, &active.job, &engine.model, stats);
                }
                Event::Finished(outcome) => {
                    let choice = self.choices.remove(&id).expect("it was just found");
                    if let (Ok(outcome), Some((_, before))) = (outcome, choice.started) {
                        (self.log)(outcome, &(engine.usage.snapshot() - before));
                    }
                    active.running.retain(|other| *other != id);
                    active.is_given_up |= !choice.finish(outcome, &active.job, stats);
                    active.is_due = true;
                    continue;
                }
            }
            if self.latest == Some(id) {
                stats.latest = choice.counts;
            }
        }
        stats.load = engine.load_report();
        match stats.totals.decoded_tokens > decoded {
            true => stats.totals.decode_time += time,
            false => stats.totals.prefill_time += time,
        }

        self.due.clear();
        self.jobs.retain(|_, active| {
            self.due.extend(std::mem::take(&mut active.is_due).then(|| active.job.waiter.clone()));
            !active.running.is_empty() || !active.is_given_up && active.added < active.job.choices()
        });
        Ok(&self.due)
    }

    /// Cancels what is not wanted, and adds choices. A job has no more in the engine than can run
    /// at once, so that one with thousands keeps no other waiting for long. Each choice has a copy of
    /// its prompt, so in a long queue a job has only one.
    fn feed(&mut self, engine: &mut Engine) {
        let slots = engine.load_report().slots;
        for (&key, active) in &mut self.jobs {
            active.is_given_up |= active.job.claim.unfinished() == 0;
            while !active.is_given_up
                && active.added < active.job.choices()
                && active.running.len() < if self.choices.len() < 2 * slots { slots } else { 1 }
            {
                let index = active.added;
                let request = active.job.request(index, self.chat);
                match request.and_then(|(request, reader)| Ok((engine.add(request)?, reader))) {
                    Ok((id, reader)) => {
                        let prompt = active.job.prompt(index).len();
                        let counts = Counts { prompt, ..Counts::default() };
                        self.choices
                            .insert(id, Choice { job: key, index, reader, counts, started: None });
                        active.running.push(id);
                        active.added += 1;
                    }
                    Err(error) => {
                        active.job.send(index, failure(&error));
                        (active.is_given_up, active.is_due) = (true, true);
                    }
                }
            }
            if active.is_given_up {
                active.running.iter().for_each(|&id| engine.cancel(id));
            }
        }
    }
}

impl Choice {
    fn elapsed(&self) -> std::time::Duration {
        self.started.map(|(time, _)| time.elapsed()).unwrap_or_default()
    }

    fn on_prefill(&mut self, prefill: Prefill, job: &Job, stats: &mut Stats) {
        let (counts, totals) = (self.counts, &mut stats.totals);
        totals.prompt_tokens = totals.prompt_tokens + prefill.done - counts.read;
        totals.cached_tokens = totals.cached_tokens + prefill.reused - counts.cached;
        let (cached, read, prefill_time) = (prefill.reused, prefill.done, self.elapsed());
        self.counts = Counts { cached, read, prefill_time, ..counts };
        job.send(self.index, Update::Prefill(self.counts));
    }

    fn on_token(&mut self, token: &Token, job: &Job, model: &Model, stats: &mut Stats) {
        stats.totals.generated_tokens += 1;
        stats.totals.decoded_tokens += usize::from(self.counts.generated > 0);
        self.counts.generated += 1;
        self.counts.decode_time = self.elapsed() - self.counts.prefill_time;
        let send = |update| job.send(self.index, update);
        if let Some(logprob) = token.logprob.filter(|_| !token.is_end || job.decoding.scores_prompt)
        {
            let candidate = |&(id, logprob): &(u32, f32)| Candidate {
                bytes: model.tokenizer().map_or(&[][..], |tokenizer| tokenizer.bytes(id)).into(),
                logprob,
            };
            let alternatives = token.alternatives.iter().map(candidate).collect();
            send(Update::Scored(Scored { token: candidate(&(token.id, logprob)), alternatives }));
        }
        let (reasoning, answer, calls) = match self.reader.as_mut().map(|reader| reader.read(token))
        {
            Some(delta) => {
                self.counts.reasoning += usize::from(delta.is_reasoning);
                (&*delta.reasoning, &*delta.answer, &*delta.calls)
            }
            None => ("", token.text, &[][..]),
        };
        for (kind, text) in [(Kind::Reasoning, reasoning), (Kind::Text, answer)] {
            if !text.is_empty() {
                send(Update::Delta(kind, text.into()));
            }
        }
        for ToolCall { id, name, arguments } in calls.iter().cloned() {
            send(Update::Delta(Kind::Call { id, name }, arguments));
        }
    }

    /// Whether it was completed. One that was cancelled ends without a last update.
    fn finish(self, outcome: &Result<Outcome>, job: &Job, stats: &mut Stats) -> bool {
        let (finish, has_calls) = match (outcome, self.reader) {
            (Ok(outcome), Some(reader)) => {
                let reply = reader.finish(*outcome);
                (reply.outcome.finish, !reply.message.calls.is_empty())
            }
            (Ok(outcome), None) => (outcome.finish, false),
            (Err(error), _) => {
                note!("a request failed: {error}");
                stats.totals.failed += 1;
                job.send(self.index, failure(error));
                return false;
            }
        };
        let ending = match finish {
            Finish::Cancelled => {
                stats.totals.cancelled += 1;
                return false;
            }
            Finish::MaxTokens => Ending::Length,
            Finish::ContextFull => Ending::ContextFull,
            _ if has_calls => Ending::Calls,
            Finish::EndToken => Ending::Natural,
            _ if job.decoding.is_json => Ending::Length,
            Finish::StopToken => Ending::Natural,
            Finish::StopString(index) => Ending::StopString(job.decoding.stop[index].clone()),
        };
        stats.totals.completed += 1;
        job.send(self.index, Update::Ended(ending, self.counts));
        true
    }
}

fn failure(error: &Error) -> Update {
    Update::Failed(Refusal::new(500, error.to_string()))
}
