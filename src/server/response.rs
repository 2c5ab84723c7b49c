//! The waiting side of a job: builds its replies from updates, and sends them while it watches the
//! client. A client that stalls holds up only this thread, and no more memory than its replies.

use std::io;
use std::mem::{replace, take};
use std::sync::mpsc::TryRecvError;
use std::thread;
use std::time::{Duration, Instant};

use super::alignment::Alignment;
use super::api::{Step, Writer};
use super::http::{Connection, EventStream};
use super::job::{Job, Ticket, Update, Work};
use super::refusal::{Outcome, Refusal};
use super::reply::{Block, Counts, Events, Kind, Reply};
use crate::json::Value;

/// How soon a client that has gone is noticed.
const POLL: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(2);
/// A stream that has fallen behind catches up in writes of about this size.
const WRITE_BYTES: usize = 64 << 10;

/// Dropping it cancels the job.
pub struct Response {
    ticket: Ticket,
    choices: Vec<Choice>,
    unended: usize,
    writer: Box<dyn Writer>,
    /// What a stream has yet to send.
    events: Option<Events>,
}

struct Choice {
    reply: Reply,
    /// For a chat, where only some tokens are the answer's.
    alignment: Option<Alignment>,
    has_started: bool,
}

impl Response {
    pub fn new(job: &Job, ticket: Ticket, model: &str, writer: Box<dyn Writer>) -> Self {
        let Reply { id, created, .. } = Reply::new(model, 0);
        let choice = |index| Choice {
            reply: Reply {
                id: id.clone(),
                created,
                index,
                prompt_index: index / job.decoding.choices,
                ..Reply::new(model, job.prompt(index).len())
            },
            alignment: matches!(job.work, Work::Chat(_)).then(Alignment::default),
            has_started: false,
        };
        let (choices, unended) = ((0..job.choices()).map(choice).collect(), job.choices());
        Self { ticket, choices, unended, writer, events: job.streams.then(Events::default) }
    }

    /// How many choices the engine has yet to finish.
    pub fn unfinished(&self) -> usize {
        self.ticket.unfinished()
    }

    /// Takes in the updates that have come, and gives the body if that is all of them.
    pub fn poll(&mut self) -> Outcome<Option<Value>> {
        self.take_in()?;
        Ok((self.unended == 0).then(|| self.whole()))
    }

    /// A refusal has sent nothing yet. An I/O error means that the client has gone.
    pub fn send(mut self, connection: &mut Connection) -> Outcome<io::Result<()>> {
        if self.events.is_some() {
            return Ok(connection.event_stream().and_then(|stream| self.stream(stream)));
        }
        while !connection.client_has_gone() {
            match self.poll()? {
                Some(body) => return Ok(connection.respond_json(200, &body)),
                None => thread::park_timeout(POLL),
            }
        }
        Ok(Err(io::ErrorKind::ConnectionAborted.into()))
    }

    fn stream(mut self, stream: EventStream) -> io::Result<()> {
        self.tell(0, Step::Queued);
        let (mut last_sent, mut last_checked) = (Instant::now(), Instant::now());
        loop {
            let taken = self.take_in().inspect_err(|refusal| self.tell(0, Step::Failed(refusal)));
            if taken.is_err() || self.unended == 0 {
                return stream.end(&self.take_events());
            }
            if self.unsent_bytes() == 0 && last_sent.elapsed() >= HEARTBEAT {
                let unended = |choice: &Choice| choice.reply.ending.is_none();
                let index = self.choices.iter().position(unended).unwrap_or(0);
                self.comment_on_progress(index);
                self.tell(index, Step::Heartbeat);
            }
            let text = self.take_events();
            if !text.is_empty() {
                stream.send(&text)?;
                last_sent = Instant::now();
            }
            if last_checked.elapsed() >= POLL {
                if stream.client_has_gone() {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                last_checked = Instant::now();
            }
            if text.len() < WRITE_BYTES {
                thread::park_timeout(POLL);
            }
        }
    }

    fn unsent_bytes(&self) -> usize {
        self.events.as_ref().map_or(0, |events| events.text.len())
    }

    fn take_events(&mut self) -> String {
        self.events.as_mut().map(|events| take(&mut events.text)).unwrap_or_default()
    }

    fn take_in(&mut self) -> Outcome<()> {
        while self.unended > 0 && self.unsent_bytes() < WRITE_BYTES {
            match self.ticket.updates.try_recv() {
                Ok((index, update)) => self.apply(index, update)?,
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return Err(Refusal::shutting_down()),
            }
        }
        Ok(())
    }

    fn apply(&mut self, index: usize, update: Update) -> Outcome<()> {
        let Choice { reply, alignment, has_started } = &mut self.choices[index];
        match update {
            Update::Prefill(counts) => {
                reply.counts = counts;
                if !replace(has_started, true) {
                    self.tell(index, Step::Started);
                }
                // A prompt that is read within a moment needs no report.
                if counts.read < counts.prompt && counts.prefill_time > POLL {
                    self.comment_on_progress(index);
                }
            }
            Update::Scored(scored) => match alignment {
                Some(alignment) => alignment.push(scored),
                None => reply.logprobs.push(scored),
            },
            Update::Delta(kind, text) => self.add(index, kind, &text),
            Update::Ended(ending, counts) => {
                (reply.ending, reply.counts) = (Some(ending), counts);
                self.unended -= 1;
                self.choices[index].reply.totals = (self.unended == 0).then(|| self.totals());
                self.close_block(index);
                self.tell(index, Step::End);
            }
            Update::Failed(refusal) => return Err(refusal),
        }
        Ok(())
    }

    /// A prompt counts once, however many choices it has. They ran together, so times do not add.
    pub fn totals(&self) -> Counts {
        let (mut totals, mut last_prompt) = (Counts::default(), None);
        for Choice { reply: Reply { counts, prompt_index, .. }, .. } in &self.choices {
            if last_prompt.replace(prompt_index) != Some(prompt_index) {
                totals.prompt += counts.prompt;
                totals.cached += counts.cached;
                totals.read += counts.read;
            }
            totals.generated += counts.generated;
            totals.reasoning += counts.reasoning;
            totals.prefill_time = totals.prefill_time.max(counts.prefill_time);
            totals.decode_time = totals.decode_time.max(counts.decode_time);
        }
        totals
    }

    fn whole(&self) -> Value {
        let replies = || self.choices.iter().map(|choice| &choice.reply);
        let last = replies().find(|reply| reply.totals.is_some()).expect("all have ended");
        let body = self.writer.whole(last);
        if self.choices.len() == 1 {
            return body;
        }
        let choices = replies().map(|reply| self.writer.whole(reply)["choices"][0].clone());
        body.with("choices", choices.collect::<Value>())
    }

    /// A call arrives whole, and is a block of its own.
    fn add(&mut self, index: usize, kind: Kind, text: &str) {
        let last = self.choices[index].reply.blocks.last();
        if !last.is_some_and(|last| last.kind == kind && !last.is_call()) {
            self.close_block(index);
            let reply = &mut self.choices[index].reply;
            reply.blocks.push(Block::new(kind, reply.logprobs.len()));
            self.tell(index, Step::Open);
        }
        let Choice { reply, alignment, .. } = &mut self.choices[index];
        let block = reply.blocks.last_mut().expect("a block is open");
        block.text.push_str(text);
        match alignment {
            Some(alignment) if block.kind == Kind::Text => {
                alignment.spell(text, &mut reply.logprobs)
            }
            Some(alignment) => alignment.pass_over(text),
            None => {}
        }
        block.logprobs.end = reply.logprobs.len();
        self.tell(index, Step::Delta(text));
        if self.events.is_some() {
            let reply = &mut self.choices[index].reply;
            reply.sent_logprobs = reply.logprobs.len();
        }
    }

    fn close_block(&mut self, index: usize) {
        let Choice { reply, alignment, .. } = &mut self.choices[index];
        let Some(block) = reply.blocks.last_mut() else { return };
        reply.logprobs.extend(alignment.as_mut().and_then(Alignment::take_begun));
        block.logprobs.end = reply.logprobs.len();
        self.tell(index, Step::Close);
    }

    fn tell(&mut self, index: usize, step: Step) {
        if let Some(events) = &mut self.events {
            self.writer.stream(step, &self.choices[index].reply, events);
        }
    }

    /// The page reads these.
    fn comment_on_progress(&mut self, index: usize) {
        let Some(events) = &mut self.events else { return };
        let Choice { reply: Reply { counts, .. }, has_started, .. } = &self.choices[index];
        if !has_started {
            events.comment("queued");
        } else if counts.read < counts.prompt {
            events.comment(format_args!("prompt {}/{}", counts.read, counts.prompt));
        } else {
            events.comment("generating");
        }
    }
}
