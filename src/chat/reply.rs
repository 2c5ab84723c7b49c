//! Sorts a model's output, as it arrives, into reasoning, answer and tool calls.

use std::mem::take;
use std::sync::Arc;

use super::conversation::{Tool, ToolCall};
use super::dialect::{Effect, Syntax};

/// A call may quote its own closing marker this often before it is taken for text.
const MAX_FALSE_CLOSES: usize = 16;
/// A header that runs longer is an answer from a model that forgot its format.
const MAX_HEADER_BYTES: usize = 256;
/// In a header, this makes the message a call.
const RECIPIENT: &str = "to=";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Reasoning,
    Answer,
    Header,
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Start {
    pub section: Section,
    /// Whether it is up to the model to open its reasoning.
    pub may_reason: bool,
    pub mid_answer: bool,
}

/// What has been sorted since the reader last cleared it. The order of the three is this one.
#[derive(Debug, Default, PartialEq)]
pub struct Sorted {
    pub reasoning: String,
    pub answer: String,
    pub calls: Vec<ToolCall>,
}

struct OpenCall {
    /// From the opening marker on, so that all of it can be shown if it proves to be no call.
    text: String,
    opener_len: usize,
    /// Where the syntax's own reader starts.
    body_start: usize,
    false_closes: usize,
}

pub struct ReplyParser {
    syntax: Syntax,
    tools: Arc<[Tool]>,
    markers: Vec<(String, Effect)>,
    section: Section,
    call: Option<OpenCall>,
    header: String,
    /// Text that may yet prove to be the start of a marker.
    unread: String,
    /// White space, which is shown only if more of the section follows it.
    blank: String,
    at_section_start: bool,
    has_reasoned: bool,
    has_answered: bool,
    /// Whether a call may cut reasoning short.
    pub calls_in_reasoning: bool,
    /// Whether the answer is data, in which nothing is a marker.
    pub verbatim: bool,
    pub call_count: usize,
    pub sorted: Sorted,
}

impl ReplyParser {
    pub fn new(syntax: &Syntax, tools: Arc<[Tool]>, start: Start) -> Self {
        let Start { section, may_reason, mid_answer } = start;
        let dialect = syntax.dialect;
        let reasoning = [
            (dialect.open_reasoning, Effect::Reasoning),
            (dialect.close_reasoning, Effect::Answer),
        ];
        let markers = (reasoning.iter().chain(dialect.markers))
            .filter(|(marker, _)| !marker.is_empty())
            .map(|&(marker, effect)| (syntax.spell(marker), effect))
            .collect();
        Self {
            syntax: syntax.clone(),
            tools,
            markers,
            section,
            call: None,
            header: String::new(),
            unread: String::new(),
            blank: String::new(),
            // White space is padding after a marker, and otherwise part of the answer.
            at_section_start: !mid_answer && !may_reason && !dialect.open_reasoning.is_empty(),
            has_reasoned: false,
            has_answered: mid_answer,
            calls_in_reasoning: true,
            verbatim: false,
            call_count: 0,
            sorted: Sorted::default(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning && self.call.is_none()
    }

    /// Whether a call is open that lacks only its closing marker.
    pub fn is_in_whole_call(&self) -> bool {
        self.read_open_call().is_some()
    }

    /// Whether a control token with this text has a meaning here. Others are not shown.
    pub fn knows(&self, control: &str) -> bool {
        self.call.is_some()
            || self.section == Section::Header
            || self.markers.iter().any(|(marker, effect)| {
                marker.contains(control) && (*effect != Effect::OpenCall || !self.tools.is_empty())
            })
    }

    pub fn push(&mut self, text: &str) {
        self.unread += text;
        self.read(false);
    }

    /// Sorts all that was held back. The token that ends a reply may also close a call, but a
    /// limit that cuts the reply does not.
    pub fn finish(&mut self, is_cut: bool) {
        self.read(true);
        while self.call.is_some() {
            if is_cut || !self.close_call() {
                self.abandon_call();
                self.read(true);
            }
        }
        if self.section == Section::Header && !self.header.contains("<|") && !self.has_reasoned {
            self.abandon_header();
        }
        if self.section == Section::Answer && self.call_count == 0 {
            self.sorted.answer += &take(&mut self.blank);
        }
    }

    fn is_active(&self, effect: Effect) -> bool {
        let reasoning = self.section == Section::Reasoning;
        match effect {
            _ if self.verbatim => false,
            Effect::CloseCall => self.call.is_some(),
            // Reasoning that merely mentions a call goes on to its own end.
            Effect::Answer if self.call.is_some() => reasoning && self.syntax.dialect.quotable,
            _ if self.call.is_some() => false,
            Effect::Reasoning if self.header.contains(RECIPIENT) => false,
            Effect::Reasoning | Effect::Answer => {
                reasoning || !(self.syntax.dialect.quotable && self.has_answered)
            }
            Effect::OpenCall => !self.tools.is_empty() && (self.calls_in_reasoning || !reasoning),
            Effect::Header | Effect::Body | Effect::Drop => true,
        }
    }

    fn read(&mut self, at_end: bool) {
        let mut unread = take(&mut self.unread);
        let mut at = 0;
        while let Some(first) = unread[at..].chars().next() {
            let rest = &unread[at..];
            let active = || self.markers.iter().filter(|(_, effect)| self.is_active(*effect));
            if let Some((marker, effect)) = active().find(|(marker, _)| rest.starts_with(marker)) {
                let len = marker.len();
                self.act(*effect, &rest[..len]);
                at += len;
            } else if !at_end && active().any(|(marker, _)| marker.starts_with(rest)) {
                break;
            } else {
                self.text(&rest[..first.len_utf8()]);
                at += first.len_utf8();
            }
            // An abandoned call hands its text back, to be read again.
            if !self.unread.is_empty() {
                unread.replace_range(..take(&mut at), &take(&mut self.unread));
            }
        }
        unread.drain(..at);
        self.unread = unread;
    }

    fn act(&mut self, effect: Effect, marker: &str) {
        match effect {
            Effect::Answer if self.call.is_some() => {
                if !self.close_call() {
                    self.text(marker);
                    self.abandon_call();
                }
            }
            // A stray marker in the middle of an answer does not cut it.
            Effect::Answer if self.section == Section::Answer && self.has_answered => {}
            Effect::Answer => self.enter(Section::Answer),
            Effect::Reasoning if self.section == Section::Reasoning => {}
            Effect::Reasoning => self.enter(Section::Reasoning),
            Effect::Header => self.enter(Section::Header),
            Effect::Body if self.header.contains(RECIPIENT) => {
                let text = take(&mut self.header) + marker;
                self.call =
                    Some(OpenCall { opener_len: text.len(), text, body_start: 0, false_closes: 0 });
            }
            Effect::Body if self.header.contains("analysis") => self.enter(Section::Reasoning),
            Effect::Body => self.enter(Section::Answer),
            Effect::OpenCall => {
                let len = marker.len();
                self.call = Some(OpenCall {
                    text: marker.into(),
                    opener_len: len,
                    body_start: len,
                    false_closes: 0,
                });
            }
            Effect::CloseCall => {
                if !self.close_call()
                    && let Some(call) = &mut self.call
                {
                    call.text += marker;
                    call.false_closes += 1;
                    if call.false_closes > MAX_FALSE_CLOSES {
                        self.abandon_call();
                    }
                }
            }
            Effect::Drop => {}
        }
    }

    fn enter(&mut self, section: Section) {
        (self.section, self.at_section_start) = (section, true);
        self.header.clear();
        self.blank.clear();
    }

    fn text(&mut self, text: &str) {
        if let Some(call) = &mut self.call {
            call.text += text;
        } else if self.section == Section::Header {
            self.header += text;
            if self.header.len() > MAX_HEADER_BYTES {
                self.abandon_header();
            }
        } else if !text.trim().is_empty() {
            let (out, resumed) = match self.section {
                Section::Reasoning => (&mut self.sorted.reasoning, &mut self.has_reasoned),
                _ => (&mut self.sorted.answer, &mut self.has_answered),
            };
            *out += if take(&mut self.at_section_start) && *resumed { "\n\n" } else { &self.blank };
            *out += text;
            *resumed = true;
            self.blank.clear();
        } else if !self.at_section_start {
            self.blank += text;
        }
    }

    fn read_open_call(&self) -> Option<Vec<ToolCall>> {
        let call = self.call.as_ref()?;
        (self.syntax.dialect.read_calls)(&call.text[call.body_start..], &self.tools)
    }

    /// Ends the open call, if what it holds so far is a whole one.
    fn close_call(&mut self) -> bool {
        let Some(calls) = self.read_open_call() else { return false };
        self.call = None;
        self.call_count += calls.len();
        self.sorted.calls.extend(calls);
        self.enter(Section::Answer);
        true
    }

    /// What looked like a call is text after all, so nothing that the model wrote is lost.
    fn abandon_call(&mut self) {
        let Some(call) = self.call.take() else { return };
        let (opener, body) = call.text.split_at(call.opener_len);
        if self.section == Section::Header {
            self.enter(Section::Answer);
        }
        self.text(opener);
        self.unread.insert_str(0, body);
    }

    fn abandon_header(&mut self) {
        let header = take(&mut self.header);
        self.enter(Section::Answer);
        self.text(&header);
    }
}
