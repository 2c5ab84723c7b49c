//! Sorts a model's output, as it arrives, into reasoning, answer and tool calls.
//!
//! A call that may only be a thought or an example is held back. It is made if the reply ends with
//! it, and is text if anything else follows.

use std::mem::take;
use std::sync::Arc;

use super::calls::{Edge, RECIPIENT, Read, Reader};
use super::conversation::{Tool, ToolCall};
use super::dialect::{Effect, Syntax};
use super::markup::starts_like;
use super::quoting::Quoting;

/// A call that quotes more markers than this is read only when the reply has ended.
const MAX_ATTEMPTS: usize = 32;
/// How often text without spaces is checked for being no call.
const JUDGE_BYTES: usize = 32;
/// A header that runs longer is an answer from a model that forgot its format.
const MAX_HEADER_BYTES: usize = 256;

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

struct Marker {
    text: String,
    effect: Effect,
    /// Whether the vocabulary has a token for it, so that in other tokens it is a quote.
    has_token: bool,
}

/// Its places are bytes of the output.
#[derive(Clone, Copy, Default)]
struct OpenCall {
    start: usize,
    /// Where reading resumes if it proves to be no call.
    opener_end: usize,
    last_closer_end: Option<usize>,
    /// Whether its opening marker is missing or misspelt.
    is_bare: bool,
    is_quoted: bool,
    has_head: bool,
    /// How far the output had been read when that was last checked.
    judged: usize,
    attempts: usize,
}

pub struct ReplyParser {
    reader: Reader,
    markers: Vec<Marker>,
    quotable: bool,
    output: String,
    /// The tokens that markers are made of, and where in the output those end.
    marker_tokens: Vec<String>,
    marker_ends: Vec<usize>,
    /// How much of the output has been read. The rest may yet prove to be a marker.
    at: usize,
    section: Section,
    call: Option<OpenCall>,
    /// Calls that are held back, and where the first starts.
    held: Option<(Vec<ToolCall>, usize)>,
    /// Whether a call could not be read, so that what follows may be one of its values.
    in_broken_call: bool,
    is_after_call: bool,
    quoting: Quoting,
    header: String,
    /// White space, which is shown only if more of the section follows it.
    blank: String,
    at_section_start: bool,
    has_reasoned: bool,
    has_answered: bool,
    /// Whether a call may cut reasoning short.
    pub calls_in_reasoning: bool,
    /// Whether the reply ends with its first call.
    pub single_call: bool,
    /// Whether the answer is data, in which nothing is a marker.
    pub verbatim: bool,
    pub call_count: usize,
    pub sorted: Sorted,
}

impl ReplyParser {
    pub fn new(syntax: &Syntax, tools: Arc<[Tool]>, start: Start) -> Self {
        let Start { section, may_reason, mid_answer } = start;
        let (dialect, has_tools) = (syntax.dialect, !tools.is_empty());
        let reader = Reader::new(syntax, tools);
        let reasoning = [
            (dialect.open_reasoning, Effect::Reasoning),
            (dialect.close_reasoning, Effect::Answer),
        ];
        let markers = (reasoning.iter().chain(dialect.markers))
            .filter(|(marker, effect)| !marker.is_empty() && (has_tools || !effect.opens_call()))
            .map(|&(marker, effect)| (syntax.spell(marker), effect))
            .chain(reader.bare_openers.iter().map(|opener| (opener.clone(), Effect::OpenBare)))
            .map(|(text, effect)| Marker { text, effect, has_token: false })
            .collect();
        Self {
            reader,
            markers,
            quotable: dialect.quotable,
            output: String::new(),
            marker_tokens: Vec::new(),
            marker_ends: Vec::new(),
            at: 0,
            section,
            call: None,
            held: None,
            in_broken_call: false,
            is_after_call: false,
            quoting: Quoting::default(),
            header: String::new(),
            blank: String::new(),
            // White space is padding after a marker, and otherwise part of the answer.
            at_section_start: !mid_answer && !may_reason && !dialect.open_reasoning.is_empty(),
            has_reasoned: false,
            has_answered: mid_answer,
            calls_in_reasoning: true,
            single_call: false,
            verbatim: false,
            call_count: 0,
            sorted: Sorted::default(),
        }
    }

    /// Tells the parser which texts are tokens. A marker that has one is a quote without it.
    pub fn expect_tokens(&mut self, is_token: impl Fn(&str) -> bool) {
        for marker in self.markers.iter_mut().filter(|marker| marker.effect != Effect::OpenBare) {
            let text = marker.text.as_str();
            let tags = text
                .split_inclusive('>')
                .chain([text])
                .filter(|tag| tag.starts_with(['<', '[']) && tag.ends_with(['>', ']']));
            let tokens = Vec::from_iter(tags.filter(|tag| is_token(tag)).map(String::from));
            marker.has_token = !tokens.is_empty();
            self.marker_tokens.extend(tokens);
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning
    }

    /// Whether the output so far ends in what may be a call.
    pub fn is_calling(&self) -> bool {
        self.call.is_some_and(|call| !call.is_quoted) || self.held.is_some()
    }

    /// Whether the reply would have a call if it ended here.
    pub fn is_in_whole_call(&self) -> bool {
        self.held.is_some() || self.read_call(self.output.len(), Edge::End).is_some()
    }

    /// Whether a control token with this text has a meaning here. Others are not shown.
    pub fn knows(&self, control: &str) -> bool {
        self.call.is_some()
            || self.section == Section::Header
            || self.markers.iter().any(|marker| marker.text.contains(control))
    }

    pub fn push(&mut self, text: &str) {
        self.output += text;
        self.read(false);
    }

    /// [`Self::push`] for one token. What the model `is_guided` to write is never a quote.
    pub fn push_token(&mut self, text: &str, is_guided: bool) {
        // The bytes of a broken character may come before a token's own.
        let own = text.trim_start_matches(char::REPLACEMENT_CHARACTER);
        if is_guided || self.marker_tokens.iter().any(|token| token == own) {
            self.marker_ends.push(self.output.len() + text.len());
        }
        self.push(text);
    }

    /// Sorts all that was held back. The token that ends a reply may also close a call, but a
    /// limit that cuts the reply does not.
    pub fn finish(&mut self, is_cut: bool) {
        self.read(true);
        while let Some(call) = self.call {
            let is_made = match call.last_closer_end {
                _ if !is_cut => self.close_call(self.at, Edge::End),
                Some(end) => self.close_call(end, Edge::Marker),
                None => !self.reader.has_closer && self.close_call(self.at, Edge::Cut),
            };
            if !is_made {
                self.in_broken_call |= is_cut && call.has_head;
                self.abandon_call(!is_cut);
            }
            self.read(true);
        }
        if is_cut {
            self.release_held(self.at);
        } else if let Some((calls, _)) = self.held.take() {
            self.make(calls);
        }
        if self.section == Section::Header && !self.header.contains("<|") && !self.has_reasoned {
            self.abandon_header();
        }
        if self.section == Section::Answer && self.call_count == 0 {
            self.sorted.answer += &take(&mut self.blank);
        }
    }

    fn is_active(&self, effect: Effect) -> bool {
        let (reasoning, in_call) = (self.is_reasoning(), self.call.is_some());
        match effect {
            _ if self.verbatim => false,
            Effect::CloseCall => in_call,
            // Reasoning that merely mentions a call goes on to its own end.
            Effect::Answer if in_call => reasoning,
            Effect::Reasoning | Effect::Body if in_call => false,
            Effect::Reasoning if self.header.contains(RECIPIENT) => false,
            Effect::Reasoning | Effect::Answer => {
                reasoning || !(self.quotable && self.has_answered)
            }
            Effect::OpenCall => self.calls_in_reasoning || !reasoning,
            Effect::OpenBare => {
                self.section == Section::Answer && !in_call && !self.quoting.is_quoting()
            }
            Effect::Header | Effect::Body | Effect::Drop => true,
        }
    }

    fn read(&mut self, at_end: bool) {
        while let Some(first) = self.output[self.at..].chars().next() {
            if self.single_call && self.call_count > 0 {
                self.at = self.output.len();
                return;
            }
            let Some(marker) = self.next_marker(first, at_end) else { return };
            let start = self.at;
            self.at += marker.map_or(first.len_utf8(), |(_, len, _)| len);
            match (marker, self.call) {
                (Some((effect, _, is_spelt)), None) => self.act(effect, start, is_spelt),
                (Some((effect, ..)), Some(call)) => self.act_in_call(effect, start, call),
                (None, Some(call))
                    if !call.has_head && (first == ' ' || self.at >= call.judged + JUDGE_BYTES) =>
                {
                    self.judge(call)
                }
                (None, Some(_)) => {}
                (None, None) => self.text(start),
            }
        }
    }

    /// The effect and length of the marker that is next, if one is, and whether it is spelt out
    /// although it has a token. `None` if only more output can tell.
    fn next_marker(&self, first: char, at_end: bool) -> Option<Option<(Effect, usize, bool)>> {
        let rest = &self.output[self.at..];
        let is_possible =
            |marker: &&Marker| marker.text.starts_with(first) && self.is_active(marker.effect);
        let possible = || self.markers.iter().filter(is_possible);
        if !at_end && possible().any(|m| m.text.len() > rest.len() && m.text.starts_with(rest)) {
            return None;
        }
        let found =
            possible().filter(|marker| rest.starts_with(&marker.text)).filter_map(|marker| {
                let later = self.marker_ends.partition_point(|&end| end <= self.at);
                let is_token = self
                    .marker_ends
                    .get(later)
                    .is_some_and(|&end| end <= self.at + marker.text.len());
                let is_spelt = marker.has_token && !is_token;
                let counts = match marker.effect {
                    Effect::OpenBare => !(first.is_alphanumeric() && self.quoting.is_in_word()),
                    Effect::OpenCall | Effect::CloseCall => true,
                    _ => !is_spelt,
                };
                counts.then_some((marker.effect, marker.text.len(), is_spelt))
            });
        let longest = found.max_by_key(|&(effect, len, _)| (len, effect == Effect::CloseCall));
        if longest.is_some() || !self.is_active(Effect::OpenBare) {
            return Some(longest);
        }
        // A tag right after a call is one closing tag too many, or the start of another call.
        let mut may_open = self.is_after_call && matches!(first, '<' | '[' | ']');
        for opener in possible().filter(|m| m.effect == Effect::OpenCall && !rest.starts_with("</"))
        {
            may_open |= starts_like(rest, &opener.text).or(at_end.then_some(false))?;
        }
        Some(may_open.then_some((Effect::OpenBare, first.len_utf8(), false)))
    }

    /// Acts on the marker from `start` to here.
    fn act(&mut self, effect: Effect, start: usize, is_spelt: bool) {
        if !effect.opens_call() && effect != Effect::Drop {
            self.release_held(start);
        }
        match effect {
            // A stray marker in the middle of an answer does not cut it.
            Effect::Answer if self.section == Section::Answer && self.has_answered => {}
            Effect::Answer => {
                self.in_broken_call = false;
                self.enter(Section::Answer);
            }
            Effect::Reasoning if self.section == Section::Reasoning => {}
            Effect::Reasoning => self.enter(Section::Reasoning),
            Effect::Header => self.enter(Section::Header),
            Effect::Body if self.header.contains(RECIPIENT) => self.open_header_call(start),
            Effect::Body if self.header.contains("analysis") => self.enter(Section::Reasoning),
            Effect::Body => self.enter(Section::Answer),
            Effect::OpenCall | Effect::OpenBare => {
                self.call = Some(OpenCall {
                    start,
                    opener_end: self.at,
                    judged: self.at,
                    is_bare: effect == Effect::OpenBare,
                    is_quoted: is_spelt || self.quoting.is_quoting(),
                    ..OpenCall::default()
                });
            }
            Effect::CloseCall | Effect::Drop => {}
        }
    }

    fn is_in_call_header(&self) -> bool {
        let first_word = self.header.split('<').next();
        self.header.contains(RECIPIENT) || self.reader.names().any(|name| Some(name) == first_word)
    }

    /// Opens a call that starts with the header, which ended at `end`.
    fn open_header_call(&mut self, end: usize) {
        let start = end - take(&mut self.header).len();
        self.call =
            Some(OpenCall { start, opener_end: self.at, has_head: true, ..OpenCall::default() });
    }

    fn act_in_call(&mut self, effect: Effect, start: usize, mut call: OpenCall) {
        let closes = matches!(effect, Effect::CloseCall | Effect::Drop);
        call.has_head = call.has_head
            || self.reader.judge(&self.output[call.start..start], call.is_bare) == Some(true);
        // The reasoning ends, so the call was a thought; or the call was a mention of its marker.
        let is_mention = call.is_quoted
            && !call.has_head
            && !self.output[call.opener_end..start].trim().is_empty();
        if effect == Effect::Answer || (!closes && is_mention) {
            return self.abandon_call(false);
        }
        // Bare values can quote every closing tag, so there is no hurry unless something waits.
        let is_urgent =
            !self.reader.is_tagged || self.single_call || call.is_quoted || self.is_reasoning();
        let is_due = (is_urgent || !closes) && call.attempts < MAX_ATTEMPTS;
        call.attempts += usize::from(is_due);
        call.is_bare &= call.has_head || effect != Effect::OpenCall;
        call.last_closer_end = closes.then_some(self.at).or(call.last_closer_end);
        self.call = Some(call);
        let is_made = is_due && self.close_call(if closes { self.at } else { start }, Edge::Marker);
        if !is_made && closes && call.is_quoted && self.is_reasoning() {
            self.abandon_call(false);
        }
    }

    /// Gives up on a call as soon as its start shows it to be prose, which then streams on.
    fn judge(&mut self, call: OpenCall) {
        match self.reader.judge(&self.output[call.start..self.at], call.is_bare) {
            Some(true) => self.call = Some(OpenCall { has_head: true, ..call }),
            Some(false) => self.abandon_call(false),
            None => self.call = Some(OpenCall { judged: self.at, ..call }),
        }
    }

    fn enter(&mut self, section: Section) {
        (self.section, self.at_section_start) = (section, true);
        self.quoting = Quoting::default();
        self.header.clear();
        self.blank.clear();
    }

    /// Sorts the output from `start` to here as text.
    fn text(&mut self, start: usize) {
        let text = self.output[start..self.at].to_owned();
        if self.section != Section::Header {
            if !text.trim().is_empty() {
                self.release_held(start);
            }
            if self.held.is_none() {
                self.show(&text);
            }
        } else if text == "{" && self.is_in_call_header() {
            self.open_header_call(start);
        } else {
            self.header += &text;
            if self.header.len() > MAX_HEADER_BYTES {
                self.abandon_header();
            }
        }
    }

    fn show(&mut self, text: &str) {
        for c in text.chars() {
            self.quoting.push(c);
            if !c.is_whitespace() {
                let (out, resumed) = match self.section {
                    Section::Reasoning => (&mut self.sorted.reasoning, &mut self.has_reasoned),
                    _ => (&mut self.sorted.answer, &mut self.has_answered),
                };
                *out +=
                    if take(&mut self.at_section_start) && *resumed { "\n\n" } else { &self.blank };
                out.push(c);
                (*resumed, self.is_after_call) = (true, false);
                self.blank.clear();
            } else if !self.at_section_start {
                self.blank.push(c);
            }
        }
    }

    /// The open call, if the output up to `end` makes it one.
    fn read_call(&self, end: usize, edge: Edge) -> Option<Read> {
        let call = self.call.filter(|_| self.reader.names().next().is_some())?;
        self.reader.read(&self.output[call.start..end], edge).filter(|read| {
            let is_marked =
                !call.is_bare || (read.is_known && (read.is_closed || !self.reader.has_closer));
            is_marked && (read.is_sound || !call.is_quoted)
        })
    }

    fn close_call(&mut self, end: usize, edge: Edge) -> bool {
        let Some((read, call)) = self.read_call(end, edge).zip(self.call) else { return false };
        (self.call, self.at, self.is_after_call) = (None, call.start + read.len, true);
        let (mut calls, start) = self.held.take().unwrap_or((Vec::new(), call.start));
        calls.extend(read.calls);
        let is_unmarked = call.is_bare && !read.is_closed && self.has_answered;
        if call.is_quoted
            || is_unmarked
            || !read.is_known
            || self.in_broken_call
            || self.is_reasoning()
        {
            if self.section == Section::Header {
                self.enter(Section::Answer);
            }
            self.held = Some((calls, start));
        } else {
            self.make(calls);
        }
        true
    }

    fn make(&mut self, calls: Vec<ToolCall>) {
        self.call_count += calls.len();
        self.sorted.calls.extend(calls);
        self.enter(Section::Answer);
    }

    /// The held calls, which reach to `end`, were text.
    fn release_held(&mut self, end: usize) {
        if let Some((_, start)) = self.held.take() {
            let text = self.output[start..end].to_owned();
            self.show(&text);
        }
    }

    /// What looked like a call is text after all, so nothing that the model wrote is lost. Only
    /// markup that trails a call is dropped.
    fn abandon_call(&mut self, is_last: bool) {
        let Some(call) = self.call.take() else { return };
        if self.section == Section::Header {
            self.enter(Section::Answer);
        }
        let rest = self.reader.past_closers(&self.output[call.start..self.at]).0;
        if self.is_after_call && rest.len() < self.at - call.start {
            self.at -= rest.len();
        } else if !(self.is_after_call
            && is_last
            && self.output[call.opener_end..].trim().is_empty()
            && !call.is_bare)
        {
            self.in_broken_call |= call.has_head && !call.is_quoted;
            self.at = call.opener_end;
            self.text(call.start);
        }
    }

    fn abandon_header(&mut self) {
        let header = take(&mut self.header);
        self.enter(Section::Answer);
        self.show(&header);
    }
}
