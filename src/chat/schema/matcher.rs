//! Follows a grammar through a document's bytes.
//!
//! Where the bytes so far fit several shapes, each is a thread. A thread is its innermost frame
//! and a link to the frames around it, which are shared, so trying a token copies almost nothing.

use std::sync::Arc;

use super::string::ANY_STRING;
use super::{Grammar, Objects, Rule, Shape, number, string};

/// Each thread can finish the document alone, so dropping the excess only narrows the choice.
const MAX_THREADS: usize = 512;
/// How far back a thread looks for its twin. Twins arise together, and do no harm but cost time.
const TWIN_WINDOW: usize = 32;
/// White space between two tokens: a line feed or a space, then indentation.
const MAX_BLANK_BYTES: u8 = 33;

#[derive(Clone, Copy, PartialEq)]
enum Frame {
    Done,
    Value(Rule),
    Literal(usize, Candidates),
    String(usize, string::Progress),
    Number(usize, number::Progress),
    /// After `count` items.
    Array {
        shape: usize,
        count: usize,
    },
    Object(Members, Place),
}

#[derive(Clone, Copy, PartialEq)]
struct Members {
    shape: usize,
    /// The first property that may still come.
    next: usize,
    count: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// After the opening brace, or after a value.
    Between,
    AfterComma,
    /// Within the key of property `next`, this many bytes in.
    Key(usize),
    /// Within a key of the model's choosing, which must not turn out to be a declared one.
    OtherKey(string::Progress, Candidates),
    Colon(Rule),
}

/// The part of a sorted list that starts with the `len` bytes read so far.
#[derive(Clone, Copy, PartialEq)]
struct Candidates {
    start: usize,
    end: usize,
    len: usize,
}

impl Candidates {
    fn all(list: &[String]) -> Self {
        Self { start: 0, end: list.len(), len: 0 }
    }

    fn narrow(self, list: &[String], byte: u8) -> Self {
        let count = |before: fn(&Option<&u8>, &Option<&u8>) -> bool| {
            let part = &list[self.start..self.end];
            part.partition_point(|text| before(&text.as_bytes().get(self.len), &Some(&byte)))
        };
        Self {
            start: self.start + count(|a, b| a < b),
            end: self.start + count(|a, b| a <= b),
            len: self.len + 1,
        }
    }

    fn is_empty(self) -> bool {
        self.start == self.end
    }

    fn has_whole(self, list: &[String]) -> bool {
        !self.is_empty() && list[self.start].len() == self.len
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Thread {
    frame: Frame,
    /// An index into the suspended threads: where to go on when this frame is finished.
    outer: usize,
    blank_bytes: u8,
}

pub struct Matcher {
    grammar: Arc<Grammar>,
    threads: Vec<Thread>,
    suspended: Vec<Thread>,
    /// The threads of a trial, before and after a byte.
    trial: [Vec<Thread>; 2],
    /// Which bytes may come next, where that is known. It spares most of a vocabulary a trial.
    first_bytes: [Option<bool>; 256],
}

impl Matcher {
    pub fn new(grammar: Arc<Grammar>) -> Self {
        let thread = |frame| Thread { frame, outer: 0, blank_bytes: 0 };
        let (threads, suspended) = (vec![thread(Frame::Value(0))], vec![thread(Frame::Done)]);
        Self { grammar, threads, suspended, trial: Default::default(), first_bytes: [None; 256] }
    }

    /// Whether the document can go on with these bytes.
    pub fn allows(&mut self, bytes: &[u8]) -> bool {
        let Some(&first) = bytes.first() else { return false };
        let known = self.first_bytes[usize::from(first)];
        let may_start = known.unwrap_or_else(|| self.tries(&[first], |_| true));
        self.first_bytes[usize::from(first)] = Some(may_start);
        may_start && self.tries(bytes, |_| true)
    }

    /// Whether these bytes would finish the document.
    pub fn is_document(&mut self, bytes: &[u8]) -> bool {
        self.tries(bytes, |this| this.trial[0].iter().any(|thread| this.may_end_at(thread)))
    }

    /// Goes on with bytes that are allowed.
    pub fn accept(&mut self, bytes: &[u8]) {
        self.run(bytes);
        std::mem::swap(&mut self.threads, &mut self.trial[0]);
        self.first_bytes = [None; 256];
    }

    pub fn may_end(&self) -> bool {
        self.threads.iter().any(|thread| self.may_end_at(thread))
    }

    /// Whether nothing more can follow.
    pub fn is_finished(&self) -> bool {
        self.threads.iter().all(|thread| thread.frame == Frame::Done)
    }

    fn may_end_at(&self, thread: &Thread) -> bool {
        thread.frame == Frame::Done || thread.outer == 0 && self.grammar.is_whole(thread.frame)
    }

    fn tries(&mut self, bytes: &[u8], judge: fn(&Self) -> bool) -> bool {
        let kept = self.suspended.len();
        self.run(bytes);
        let verdict = !self.trial[0].is_empty() && judge(self);
        self.suspended.truncate(kept);
        verdict
    }

    fn run(&mut self, bytes: &[u8]) {
        let [before, after] = &mut self.trial;
        before.clone_from(&self.threads);
        for &byte in bytes {
            after.clear();
            let mut step =
                Step { grammar: &self.grammar, suspended: &mut self.suspended, out: after, byte };
            before.iter().for_each(|&thread| step.advance(thread));
            std::mem::swap(before, after);
        }
    }
}

impl Grammar {
    /// Whether a value that has no closing mark may end here.
    fn is_whole(&self, frame: Frame) -> bool {
        match (frame, self.shape_of(frame)) {
            (Frame::Number(_, at), Some(Shape::Number(numbers))) => numbers.is_complete(at),
            (Frame::Literal(_, at), Some(Shape::Literals(list))) => at.has_whole(list),
            _ => false,
        }
    }

    fn shape_of(&self, frame: Frame) -> Option<&Shape> {
        match frame {
            Frame::Done | Frame::Value(_) => None,
            Frame::Literal(shape, _)
            | Frame::String(shape, _)
            | Frame::Number(shape, _)
            | Frame::Array { shape, .. }
            | Frame::Object(Members { shape, .. }, _) => Some(&self.shapes[shape]),
        }
    }
}

/// Takes threads over one byte.
struct Step<'a> {
    grammar: &'a Grammar,
    suspended: &'a mut Vec<Thread>,
    out: &'a mut Vec<Thread>,
    byte: u8,
}

impl Step<'_> {
    fn keep(&mut self, thread: Thread) {
        let recent = &self.out[self.out.len().saturating_sub(TWIN_WINDOW)..];
        if self.out.len() < MAX_THREADS && !recent.contains(&thread) {
            self.out.push(thread);
        }
    }

    fn go(&mut self, frame: Frame, outer: usize) {
        self.keep(Thread { frame, outer, blank_bytes: 0 });
    }

    fn finish(&mut self, outer: usize) {
        self.keep(self.suspended[outer]);
    }

    fn suspend(&mut self, frame: Frame, outer: usize) -> usize {
        self.suspended.push(Thread { frame, outer, blank_bytes: 0 });
        self.suspended.len() - 1
    }

    fn advance(&mut self, thread: Thread) {
        let (Thread { frame, outer, blank_bytes }, byte) = (thread, self.byte);
        let takes_blanks = matches!(
            frame,
            Frame::Value(_)
                | Frame::Array { .. }
                | Frame::Object(_, Place::Between | Place::AfterComma)
        );
        if takes_blanks && matches!(byte, b' ' | b'\t' | b'\n') {
            if blank_bytes < if byte == b'\n' { 1 } else { MAX_BLANK_BYTES } {
                self.keep(Thread { blank_bytes: blank_bytes + 1, ..thread });
            }
            return;
        }
        if self.grammar.is_whole(frame) {
            self.advance(self.suspended[outer]);
        }
        match (frame, self.grammar.shape_of(frame)) {
            (Frame::Value(rule), _) => self.begin(rule, outer),
            (Frame::Literal(shape, at), Some(Shape::Literals(list))) => {
                let at = at.narrow(list, byte);
                if at.has_whole(list) && at.end - at.start == 1 {
                    self.finish(outer);
                } else if !at.is_empty() {
                    self.go(Frame::Literal(shape, at), outer);
                }
            }
            (Frame::String(_, at), Some(Shape::String(strings))) if strings.closes(at, byte) => {
                self.finish(outer)
            }
            (Frame::String(shape, at), Some(Shape::String(strings))) => {
                strings.next(at, byte, &mut |at| self.go(Frame::String(shape, at), outer));
            }
            (Frame::Number(shape, at), Some(Shape::Number(numbers))) => {
                if let Some(at) = numbers.next(at, byte) {
                    self.go(Frame::Number(shape, at), outer);
                }
            }
            (Frame::Array { shape, count }, Some(Shape::Array(arrays))) => {
                let item = arrays.item(count);
                let has_room = count < arrays.max && self.grammar.is_possible(item);
                if byte == b']' && count >= arrays.min {
                    self.finish(outer);
                } else if has_room && (count == 0 || byte == b',') {
                    let array = self.suspend(Frame::Array { shape, count: count + 1 }, outer);
                    if count == 0 {
                        self.begin(item, array)
                    } else {
                        self.go(Frame::Value(item), array)
                    }
                }
            }
            (Frame::Object(members, place), Some(Shape::Object(objects))) => {
                self.object(objects, members, place, outer)
            }
            _ => {}
        }
    }

    fn begin(&mut self, rule: Rule, outer: usize) {
        for &shape in &self.grammar.rules[rule] {
            let inside = |frame| Thread { frame, outer, blank_bytes: 0 };
            match (&self.grammar.shapes[shape], self.byte) {
                (Shape::Literals(list), _) => {
                    self.advance(inside(Frame::Literal(shape, Candidates::all(list))))
                }
                (Shape::Number(_), _) => {
                    self.advance(inside(Frame::Number(shape, Default::default())))
                }
                (Shape::String(strings), b'"') => {
                    strings.start(&mut |at| self.go(Frame::String(shape, at), outer))
                }
                (Shape::Array(_), b'[') => self.go(Frame::Array { shape, count: 0 }, outer),
                (Shape::Object(_), b'{') => {
                    self.go(
                        Frame::Object(Members { shape, next: 0, count: 0 }, Place::Between),
                        outer,
                    );
                }
                _ => {}
            }
        }
    }

    fn object(&mut self, objects: &Objects, members: Members, place: Place, outer: usize) {
        let (byte, grammar, any) = (self.byte, self.grammar, &ANY_STRING);
        let later = &objects.properties[members.next..];
        let owed =
            later.first().map_or(0, |first| first.required_after + usize::from(first.required));
        let has_room = members.count + owed < objects.max;
        // Optional properties may be skipped, up to the next required one.
        let reach =
            || later.iter().position(|property| property.required).map_or(later.len(), |at| at + 1);
        let keys = || {
            let fits = |&at: &usize| {
                (later[at].required || has_room) && grammar.is_possible(later[at].rule)
            };
            (0..reach()).filter(fits).map(|at| members.next + at)
        };
        let others = objects.others.filter(|&rule| has_room && grammar.is_possible(rule));
        let at = |place| Frame::Object(members, place);

        match (place, byte) {
            (Place::Between, b'}') if owed == 0 && (members.count > 0 || objects.may_be_empty) => {
                self.finish(outer)
            }
            (Place::Between, b',')
                if members.count > 0 && (others.is_some() || keys().next().is_some()) =>
            {
                self.go(at(Place::AfterComma), outer);
            }
            (Place::Between | Place::AfterComma, b'"')
                if members.count == 0 || place == Place::AfterComma =>
            {
                keys().for_each(|next| {
                    self.go(Frame::Object(Members { next, ..members }, Place::Key(1)), outer)
                });
                if others.is_some() && owed == 0 {
                    let declared = Candidates::all(&objects.keys).narrow(&objects.keys, byte);
                    any.start(&mut |text| self.go(at(Place::OtherKey(text, declared)), outer));
                }
            }
            (Place::Key(len), _) if later[0].key.as_bytes()[len] == byte => {
                let after = Members { next: members.next + 1, ..members };
                let colon = Frame::Object(after, Place::Colon(later[0].rule));
                self.go(
                    if len + 1 == later[0].key.len() { colon } else { at(Place::Key(len + 1)) },
                    outer,
                );
            }
            // An escape could spell a declared key another way.
            (Place::OtherKey(text, declared), _) if byte != b'\\' || declared.is_empty() => {
                let declared = declared.narrow(&objects.keys, byte);
                match others.filter(|_| any.closes(text, byte) && declared.is_empty()) {
                    Some(rule) => self.go(at(Place::Colon(rule)), outer),
                    None => any.next(text, byte, &mut |text| {
                        self.go(at(Place::OtherKey(text, declared)), outer)
                    }),
                }
            }
            (Place::Colon(rule), b':') => {
                let after =
                    Frame::Object(Members { count: members.count + 1, ..members }, Place::Between);
                let object = self.suspend(after, outer);
                self.go(Frame::Value(rule), object);
            }
            _ => {}
        }
    }
}
