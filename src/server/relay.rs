//! The connection's side of a generation: passes on what the engine reports, and watches the client.

use std::io;
use std::mem::take;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::alignment::Alignment;
use super::api::{Step, Writer};
use super::http::{Connection, EventStream};
use super::job::Update;
use super::queue::Ticket;
use super::refusal::{Outcome, Refusal};
use super::reply::{Block, Events, Kind, Reply};

/// How soon a client that has gone is noticed.
const POLL: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(2);

/// A job in the queue. Dropping this cancels it.
pub struct Pending {
    pub _ticket: Ticket,
    pub updates: Receiver<Update>,
    pub reply: Reply,
    /// For a chat, where only some tokens are the answer's.
    pub alignment: Option<Alignment>,
    pub writer: Box<dyn Writer>,
    pub streams: bool,
}

pub fn respond(pending: Pending, connection: &mut Connection) -> Outcome<io::Result<()>> {
    let mut relay = Relay { pending, events: Events::default(), has_started: false };
    if relay.pending.streams {
        return Ok(connection.event_stream().and_then(|stream| relay.stream(stream)));
    }
    while relay.pending.reply.ending.is_none() {
        if connection.client_has_gone() {
            return Ok(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        relay.advance()?;
    }
    let Pending { writer, reply, .. } = relay.pending;
    Ok(connection.respond_json(200, &writer.whole(&reply)))
}

struct Relay {
    pending: Pending,
    events: Events,
    has_started: bool,
}

impl Relay {
    fn stream(mut self, stream: EventStream) -> io::Result<()> {
        self.tell(Step::Queued);
        let mut last_sent = Instant::now();
        while self.pending.reply.ending.is_none() {
            if !self.events.text.is_empty() {
                stream.send(&take(&mut self.events.text))?;
                last_sent = Instant::now();
            }
            if stream.client_has_gone() {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            if let Err(refusal) = self.advance() {
                self.tell(Step::Failed(&refusal));
                break;
            }
            if self.events.text.is_empty() && last_sent.elapsed() >= HEARTBEAT {
                self.comment_on_progress();
                self.tell(Step::Heartbeat);
            }
        }
        stream.end(&self.events.text)
    }

    /// Takes in one update, if it comes soon.
    fn advance(&mut self) -> Outcome<()> {
        match self.pending.updates.recv_timeout(POLL) {
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Err(Refusal::shutting_down()),
            Ok(Update::Prefill(counts)) => {
                self.pending.reply.counts = counts;
                if !std::mem::replace(&mut self.has_started, true) {
                    self.tell(Step::Started);
                }
                // A prompt that is read within a moment needs no report.
                if counts.read < counts.prompt && counts.prefill_time > POLL {
                    self.comment_on_progress();
                }
            }
            Ok(Update::Scored(scored)) => match &mut self.pending.alignment {
                Some(alignment) => alignment.push(scored),
                None => self.pending.reply.logprobs.push(scored),
            },
            Ok(Update::Piece(kind, text)) => self.add(kind, &text),
            Ok(Update::Ended(ending, counts)) => {
                (self.pending.reply.ending, self.pending.reply.counts) = (Some(ending), counts);
                self.close_block();
                self.tell(Step::End);
            }
            Ok(Update::Failed(refusal)) => return Err(refusal),
        }
        Ok(())
    }

    /// A call arrives whole, and is a block of its own.
    fn add(&mut self, kind: Kind, text: &str) {
        if !self
            .pending
            .reply
            .blocks
            .last()
            .is_some_and(|last| last.kind == kind && !last.is_call())
        {
            self.close_block();
            self.pending.reply.blocks.push(Block::new(kind, self.pending.reply.logprobs.len()));
            self.tell(Step::Open);
        }
        let Pending { reply, alignment, .. } = &mut self.pending;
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
        self.tell(Step::Delta(text));
        if self.pending.streams {
            self.pending.reply.sent_logprobs = self.pending.reply.logprobs.len();
        }
    }

    fn close_block(&mut self) {
        let Pending { reply, alignment, .. } = &mut self.pending;
        let Some(block) = reply.blocks.last_mut() else { return };
        reply.logprobs.extend(alignment.as_mut().and_then(Alignment::take_begun));
        block.logprobs.end = reply.logprobs.len();
        self.tell(Step::Close);
    }

    fn tell(&mut self, step: Step) {
        if self.pending.streams {
            self.pending.writer.stream(step, &self.pending.reply, &mut self.events);
        }
    }

    /// The page reads these.
    fn comment_on_progress(&mut self) {
        let counts = self.pending.reply.counts;
        if !self.has_started {
            self.events.comment("queued");
        } else if counts.read < counts.prompt {
            self.events.comment(format_args!("prompt {}/{}", counts.read, counts.prompt));
        } else {
            self.events.comment("generating");
        }
    }
}
