//! Takes a position over one byte.

use super::character::Character;
use super::position::{Place, Position, Reading, Store};
use super::string::{continuations, position};
use super::terms::canonical;
use super::{Grammar, Objects, Shape};
use crate::json::{self, Value};

/// A line may be indented by so many spaces, or one tab, for each open bracket.
const INDENT: usize = 4;
const MAX_INDENT: usize = 64;

pub struct Stepper<'a> {
    pub grammar: &'a Grammar,
    pub store: &'a mut Store,
}

impl<'a> Stepper<'a> {
    /// None if no shape takes the byte.
    pub fn step(&mut self, at: Position, byte: u8) -> Option<Position> {
        let next = self.advance(at, byte);
        self.store.text.push(byte);
        next
    }

    /// Ends a number or word, as the byte after it does.
    pub fn end_word(&mut self, at: Position) -> Option<Position> {
        let start = self.store.outers[at.outer?].start;
        let whole = self.narrow(at, |this, reading| {
            let text = &this.store.text[start..];
            let is_whole = match this.shape(&reading) {
                Shape::Words(words, _) => position(words, str::from_utf8(text).ok()?).is_some(),
                Shape::Number(numbers) => numbers.has(text),
                _ => false,
            };
            is_whole.then_some(reading)
        });
        self.finish(whole?)
    }

    fn shape(&self, reading: &Reading) -> &'a Shape {
        &self.grammar.shapes[reading.key.unwrap_or(reading.shape)]
    }

    fn objects(&self, reading: &Reading) -> &'a Objects {
        match &self.grammar.shapes[reading.shape] {
            Shape::Object(objects) => objects,
            _ => unreachable!("only objects are read within braces"),
        }
    }

    /// With the readings that were added to the store from `first` on, if there are any.
    fn with_new_readings(&self, at: Position, first: usize) -> Option<Position> {
        let end = self.store.readings.len();
        (first < end).then_some(Position { readings: (first, end), ..at })
    }

    fn narrow(
        &mut self,
        at: Position,
        next: impl Fn(&Self, Reading) -> Option<Reading>,
    ) -> Option<Position> {
        let first = self.store.readings.len();
        for index in at.range() {
            let reading = next(self, self.store.readings[index]);
            self.store.readings.extend(reading);
        }
        self.with_new_readings(at, first)
    }

    fn advance(&mut self, mut at: Position, byte: u8) -> Option<Position> {
        let room = at.blank_room.take();
        match (at.place, byte) {
            (Place::InString { .. }, _) => self.in_string(at, byte),
            (Place::InWord, b',' | b']' | b'}' | b' ' | b'\n') => {
                self.end_word(at).and_then(|at| self.advance(at, byte))
            }
            (Place::InWord, _) => self.in_word(at, byte),
            (Place::BeforeColon, b':') => Some(Position { place: Place::BeforeValue, ..at }),
            (Place::BeforeColon | Place::Done, _) => None,
            (_, b' ' | b'\t' | b'\n') => {
                let room = match (room, byte) {
                    (None, b' ') => 0,
                    (None, b'\n') => (INDENT * at.depth).min(MAX_INDENT),
                    (Some(room), b' ') => room.checked_sub(1)?,
                    (Some(room), b'\t') => room.checked_sub(INDENT)?,
                    _ => return None,
                };
                Some(Position { blank_room: Some(room), ..at })
            }
            (Place::BeforeValue, _) => self.begin(at, byte),
            (Place::InArray, b']') | (Place::InObject, b'}') => self.close(at),
            (Place::InArray, _) if at.count == 0 => {
                self.before_item(at).and_then(|at| self.begin(at, byte))
            }
            (Place::InArray, b',') => self.before_item(at),
            (Place::InObject, b',') if at.count > 0 => {
                let mark = self.store.mark();
                let has_key = self.begin_key(at).is_some();
                self.store.cut_back(mark);
                has_key.then_some(Position { place: Place::BeforeKey, ..at })
            }
            (Place::InObject, b'"') if at.count == 0 => self.begin_key(at),
            (Place::BeforeKey, b'"') => self.begin_key(at),
            _ => None,
        }
    }

    fn string_start(&self, is_key: bool) -> Place {
        Place::InString {
            is_key,
            start: self.store.contents.len(),
            chars: 0,
            last: Character::Whole('"'),
        }
    }

    /// The first byte of a value.
    fn begin(&mut self, at: Position, byte: u8) -> Option<Position> {
        let place = match byte {
            b'"' => self.string_start(false),
            b'[' => Place::InArray,
            b'{' => Place::InObject,
            b'-' | b'0'..=b'9' | b't' | b'f' | b'n' => Place::InWord,
            _ => return None,
        };
        let Store { readings, rules, outers, text, .. } = &mut *self.store;
        rules.clear();
        rules.extend(readings[at.range()].iter().map(|reading| reading.inner));
        rules.sort_unstable();
        rules.dedup();
        let starts_so = |&&shape: &&usize| match self.grammar.shapes[shape] {
            Shape::Words(..) | Shape::Number(_) => place == Place::InWord,
            Shape::Texts(_) | Shape::String(_) => byte == b'"',
            Shape::Array(_) => byte == b'[',
            Shape::Object(_) => byte == b'{',
        };
        let first = readings.len();
        let shapes = rules.iter().flat_map(|&rule| &self.grammar.rules[rule]).filter(starts_so);
        readings.extend(shapes.map(|&shape| Reading { shape, ..Reading::default() }));
        outers.push(Position { start: text.len(), ..at });
        let outer = Some(outers.len() - 1);
        let inner = Position { place, outer, depth: at.depth + 1, count: 0, earlier: None, ..at };
        let inner = self.with_new_readings(inner, first)?;
        if place == Place::InWord { self.in_word(inner, byte) } else { Some(inner) }
    }

    /// Goes on around a value that has ended, with the readings that asked for one of its shapes.
    fn finish(&mut self, inner: Position) -> Option<Position> {
        let mut at = self.store.outers[inner.outer?];
        if at.outer.is_none() {
            return Some(Position { place: Place::Done, ..at });
        }
        let Store { readings, rules, .. } = &mut *self.store;
        rules.clear();
        rules.extend(
            readings[inner.range()].iter().map(|reading| self.grammar.owners[reading.shape]),
        );
        rules.sort_unstable();
        let is_object = matches!(self.shape(&self.store.readings[at.readings.0]), Shape::Object(_));
        let mut is_repeat = false;
        if self.is_in_set(&at) {
            let value = self.item(at.start, inner.place);
            let form = canonical(&value);
            is_repeat = self.store.has_had(&at, &form);
            self.store.note(&mut at, value, form);
        }
        (at.place, at.count) =
            (if is_object { Place::InObject } else { Place::InArray }, at.count + 1);
        self.narrow(at, |this, reading| {
            let is_spoilt = is_repeat && this.is_set(&reading);
            (this.store.rules.binary_search(&reading.inner).is_ok() && !is_spoilt)
                .then_some(reading)
        })
    }

    /// The value from `start` on, whose closing mark is not in the text yet.
    fn item(&self, start: usize, place: Place) -> Value {
        let text = String::from_utf8_lossy(&self.store.text[start..]);
        let mark = match place {
            Place::InArray => "]",
            Place::InObject => "}",
            Place::InWord => "",
            _ => "\"",
        };
        // What is nested too deeply to parse is compared as text.
        json::parse(&format!("{text}{mark}")).unwrap_or_else(|_| text.as_ref().into())
    }

    fn is_set(&self, reading: &Reading) -> bool {
        matches!(self.shape(reading), Shape::Array(arrays) if arrays.is_set)
    }

    pub fn is_in_set(&self, at: &Position) -> bool {
        at.outer.is_some()
            && self.store.readings[at.range()].iter().any(|reading| self.is_set(reading))
    }

    fn in_word(&mut self, at: Position, byte: u8) -> Option<Position> {
        let start = self.store.outers[at.outer?].start;
        if !b"0123456789-+.Eaeflnrstu".contains(&byte) {
            return None;
        }
        self.store.text.push(byte);
        let next = self.narrow(at, |this, reading| {
            let text = &this.store.text[start..];
            let goes_on = match this.shape(&reading) {
                Shape::Words(words, _) => {
                    let before = str::from_utf8(&text[..text.len() - 1]).ok()?;
                    !continuations(words, before, (byte.into(), byte.into())).is_empty()
                }
                Shape::Number(numbers) => numbers.may_start_with(text),
                _ => false,
            };
            goes_on.then_some(reading)
        });
        self.store.text.pop();
        next
    }

    fn before_item(&mut self, at: Position) -> Option<Position> {
        self.narrow(Position { place: Place::BeforeValue, ..at }, |this, reading| {
            let Shape::Array(arrays) = this.shape(&reading) else { return None };
            let inner = arrays.item(at.count);
            (at.count < arrays.max && this.grammar.is_possible(inner))
                .then_some(Reading { inner, ..reading })
        })
    }

    fn close(&mut self, at: Position) -> Option<Position> {
        let whole = self.narrow(at, |this, reading| match this.shape(&reading) {
            Shape::Array(arrays) => (at.count >= arrays.min).then_some(reading),
            Shape::Object(objects) => {
                (at.count >= objects.min && this.owed(&reading) == 0).then_some(reading)
            }
            _ => None,
        });
        self.finish(whole?)
    }

    fn owes_other(&self, reading: &Reading) -> bool {
        self.objects(reading).needs_other && !reading.has_other
    }

    /// How many keys an object must still get.
    fn owed(&self, reading: &Reading) -> usize {
        self.objects(reading).required - reading.required + usize::from(self.owes_other(reading))
    }

    fn has_room(&self, at: &Position, reading: &Reading) -> bool {
        at.count + self.owed(reading) < self.objects(reading).max
    }

    /// Whether one of the keys that the object names may come next.
    fn may_come(&self, at: &Position, reading: &Reading, index: usize) -> bool {
        let objects = self.objects(reading);
        match objects.properties[index].rank {
            Some(rank) => rank == reading.required,
            None => {
                self.has_room(at, reading)
                    && self.grammar.is_possible(objects.properties[index].rule)
                    && !self.store.has_had(at, &objects.keys[index])
            }
        }
    }

    fn begin_key(&mut self, at: Position) -> Option<Position> {
        let first = self.store.readings.len();
        for index in at.range() {
            let reading = self.store.readings[index];
            let (grammar, objects) = (self.grammar, self.objects(&reading));
            let has_named = (0..objects.keys.len()).any(|key| self.may_come(&at, &reading, key));
            self.store.readings.extend(has_named.then_some(reading));
            let has_room = self.has_room(&at, &reading) || self.owes_other(&reading);
            for others in
                objects.others.iter().filter(|others| has_room && grammar.is_possible(others.value))
            {
                let keyed =
                    |&key| Reading { key: Some(key), state: 0, inner: others.value, ..reading };
                self.store.readings.extend(grammar.rules[others.key].iter().map(keyed));
            }
        }
        self.with_new_readings(Position { place: self.string_start(true), ..at }, first)
    }

    fn in_string(&mut self, at: Position, byte: u8) -> Option<Position> {
        let Place::InString { is_key, start, chars, last } = at.place else { return None };
        if byte == b'"' && matches!(last, Character::Whole(_)) {
            return self.end_string(at, is_key, start, chars);
        }
        let next = last.next(byte)?;
        let is_plain_in_hex =
            matches!((last, next), (Character::Hex { .. }, Character::Whole(' '..='~')));
        let narrowed = self.narrow(at, |this, reading| {
            let text = &this.store.contents[start..];
            let goes_on = match (this.shape(&reading), next) {
                (Shape::String(strings), Character::Whole(character)) => {
                    let state = strings.next(reading.state, character.into());
                    let goes_on = strings.is_alive(state, chars + 1)
                        && (!is_plain_in_hex || strings.has_no_pattern());
                    return goes_on.then_some(Reading { state, ..reading });
                }
                (Shape::String(strings), _) => next.may_be(!strings.has_no_pattern(), |range| {
                    strings.takes(reading.state, chars, range)
                }),
                (Shape::Texts(texts), _) => {
                    next.may_be(true, |range| !continuations(texts, text, range).is_empty())
                }
                (Shape::Object(objects), _) => next.may_be(true, |range| {
                    continuations(&objects.keys, text, range)
                        .any(|key| this.may_come(&at, &reading, key))
                }),
                _ => false,
            };
            (goes_on && !is_plain_in_hex).then_some(reading)
        })?;
        let whole = if let Character::Whole(character) = next { Some(character) } else { None };
        self.store.contents.extend(whole);
        let chars = chars + usize::from(whole.is_some());
        Some(Position { place: Place::InString { is_key, start, chars, last: next }, ..narrowed })
    }

    fn end_string(
        &mut self,
        at: Position,
        is_key: bool,
        start: usize,
        chars: usize,
    ) -> Option<Position> {
        let mut whole = self.narrow(at, |this, reading| {
            let text = &this.store.contents[start..];
            let is_whole = match this.shape(&reading) {
                Shape::String(strings) => strings.may_end(reading.state, chars),
                Shape::Texts(texts) => position(texts, text).is_some(),
                Shape::Object(objects) => {
                    let key = position(&objects.keys, text)
                        .filter(|&key| this.may_come(&at, &reading, key))?;
                    let (inner, rank) =
                        (objects.properties[key].rule, objects.properties[key].rank);
                    let required = reading.required + usize::from(rank.is_some());
                    return Some(Reading { inner, required, ..reading });
                }
                _ => false,
            };
            let is_taken = || {
                position(&this.objects(&reading).keys, text).is_some()
                    || this.store.has_had(&at, text)
            };
            (is_whole && !(is_key && is_taken())).then_some(Reading {
                key: None,
                has_other: is_key,
                ..reading
            })
        })?;
        if !is_key {
            return self.finish(whole);
        }
        let key = self.store.contents[start..].to_owned();
        self.store.note(&mut whole, Value::Null, key);
        // An object that read the key in two ways goes on once.
        let mut last = None;
        let first = self.store.readings.len();
        for index in whole.range() {
            let reading = self.store.readings[index];
            self.store
                .readings
                .extend((last.replace(reading.shape) != Some(reading.shape)).then_some(reading));
        }
        self.with_new_readings(Position { place: Place::BeforeColon, ..whole }, first)
    }
}
