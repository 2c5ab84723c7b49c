//! Where a document stands in a grammar.
//!
//! JSON's own syntax is the same under every shape, so there is one [`Position`], with a
//! [`Reading`] for each shape that the innermost value still fits. No shape is read twice, however
//! many alternatives led to it. All that a position refers to is in [`Store`], which only grows, so
//! trying a token copies next to nothing and is undone by cutting the store back.

use std::ops::Range;

use super::character::Character;
use super::{Grammar, Rule};
use crate::json::Value;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    BeforeValue,
    /// After `[` or `{`, and after a value within them.
    InArray,
    InObject,
    /// After a comma, and after the key.
    BeforeKey,
    BeforeColon,
    /// Within a string or key, whose contents so far start at this byte of [`Store::contents`].
    InString {
        is_key: bool,
        start: usize,
        chars: usize,
        last: Character,
    },
    /// Within a number or a word.
    InWord,
    Done,
}

#[derive(Clone, Copy)]
pub struct Position {
    pub place: Place,
    /// A range of [`Store::readings`].
    pub readings: (usize, usize),
    /// In [`Store::outers`], where this value began. None before and after the document.
    pub outer: Option<usize>,
    pub depth: usize,
    /// Items or members so far, and in [`Store::earlier`] the last key, or the last item of a set.
    pub count: usize,
    pub earlier: Option<usize>,
    /// For an outer position, the first byte of its value in [`Store::text`].
    pub start: usize,
    /// After white space, how much more there may be.
    pub blank_room: Option<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub shape: usize,
    /// Within an object's key, the shape of that string. None for the keys that the object names.
    pub key: Option<usize>,
    /// Within a string, that of its automaton.
    pub state: u32,
    /// For the next value within this array or object.
    pub inner: Rule,
    /// How many required keys there have been, and whether one of the model's choosing.
    pub required: usize,
    pub has_other: bool,
}

pub struct Earlier {
    pub value: Value,
    /// The key, or the item's canonical form.
    pub form: String,
    previous: Option<usize>,
}

#[derive(Default)]
pub struct Store {
    pub text: Vec<u8>,
    pub contents: String,
    pub readings: Vec<Reading>,
    pub outers: Vec<Position>,
    earlier: Vec<Earlier>,
    /// Room for a step to sort rules in.
    pub rules: Vec<Rule>,
}

/// The lengths of a store's lists.
pub struct Mark([usize; 5]);

impl Store {
    pub fn start(&mut self, grammar: &Grammar) -> Position {
        self.readings.push(Reading::default());
        let blank_room = (!grammar.follows_text).then_some(0);
        let place = Place::BeforeValue;
        Position {
            place,
            readings: (0, 1),
            outer: None,
            depth: 0,
            count: 0,
            earlier: None,
            start: 0,
            blank_room,
        }
    }

    pub fn mark(&self) -> Mark {
        Mark([
            self.text.len(),
            self.contents.len(),
            self.readings.len(),
            self.outers.len(),
            self.earlier.len(),
        ])
    }

    pub fn cut_back(&mut self, Mark([text, contents, readings, outers, earlier]): Mark) {
        self.text.truncate(text);
        self.contents.truncate(contents);
        self.readings.truncate(readings);
        self.outers.truncate(outers);
        self.earlier.truncate(earlier);
    }

    /// Drops the readings and outer positions that `at` no longer refers to.
    pub fn compact(&mut self, at: &mut Position) {
        let mut kept = self.outers.len();
        let mut next = at.outer;
        // The live ones gather at the end, innermost last. Each lies behind all that it refers to.
        while let Some(index) = next {
            kept -= 1;
            self.outers[kept] = self.outers[index];
            next = self.outers[kept].outer;
        }
        self.outers.drain(..kept);
        let mut len = 0;
        for (depth, position) in self.outers.iter_mut().chain([at]).enumerate() {
            let range = position.range();
            (position.outer, position.readings) = (depth.checked_sub(1), (len, len + range.len()));
            self.readings.copy_within(range, len);
            len = position.readings.1;
        }
        self.readings.truncate(len);
    }

    pub fn earlier(&self, at: &Position) -> impl Iterator<Item = &Earlier> + use<'_> {
        let get = |index: Option<usize>| index.map(|index| &self.earlier[index]);
        std::iter::successors(get(at.earlier), move |earlier| get(earlier.previous))
    }

    pub fn has_had(&self, at: &Position, form: &str) -> bool {
        self.earlier(at).any(|earlier| earlier.form == form)
    }

    pub fn note(&mut self, at: &mut Position, value: Value, form: String) {
        self.earlier.push(Earlier { value, form, previous: at.earlier });
        at.earlier = Some(self.earlier.len() - 1);
    }
}

impl Position {
    pub fn range(&self) -> Range<usize> {
        self.readings.0..self.readings.1
    }
}
