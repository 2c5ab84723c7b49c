//! A string that remembers which of its parts came from outside the template, so that a control
//! token typed in a message can be told from one that the template wrote.

use std::fmt;
use std::ops::{Deref, Range};

use super::Rendered;
use super::budget::Lease;
use crate::error::{Error, Result};

#[derive(Default)]
pub struct Text {
    string: String,
    /// Sorted, not empty and not touching one another.
    foreign: Vec<Range<usize>>,
    lease: Lease,
}

impl Text {
    pub fn new(string: &str, foreign: bool) -> Result<Self> {
        let mut text = Self { lease: Lease::of(2 * size_of::<Self>())?, ..Self::default() };
        text.push_from(string, foreign)?;
        Ok(text)
    }

    pub fn has_foreign(&self) -> bool {
        !self.foreign.is_empty()
    }

    /// Appends text of the template's own.
    pub fn push_str(&mut self, string: &str) -> Result<()> {
        self.push_from(string, false)
    }

    pub fn push_from(&mut self, string: &str, foreign: bool) -> Result<()> {
        self.lease.grow(string.len())?;
        let start = self.string.len();
        self.string += string;
        if foreign && !string.is_empty() {
            match self.foreign.last_mut() {
                Some(last) if last.end == start => last.end = self.string.len(),
                _ => {
                    self.lease.grow(size_of::<Range<usize>>())?;
                    self.foreign.push(start..self.string.len());
                }
            }
        }
        Ok(())
    }

    pub fn push(&mut self, other: &Self) -> Result<()> {
        self.push_part(other, other)
    }

    /// Appends `part`, which must be a slice borrowed from `whole`.
    pub fn push_part(&mut self, whole: &Self, part: &str) -> Result<()> {
        if part.is_empty() {
            return Ok(());
        }
        let mut at = part.as_ptr().addr() - whole.as_ptr().addr();
        let end = at + part.len();
        let first = whole.foreign.partition_point(|span| span.end <= at);
        for span in whole.foreign[first..].iter().take_while(|span| span.start < end) {
            let span = span.start.max(at)..span.end.min(end);
            self.push_str(&whole[at..span.start])?;
            at = span.end;
            self.push_from(&whole[span], true)?;
        }
        self.push_str(&whole[at..end])
    }

    /// A copy of `part`, which must be a slice borrowed from this text.
    pub fn part(&self, part: &str) -> Result<Self> {
        let mut text = Self::new("", false)?;
        text.push_part(self, part)?;
        Ok(text)
    }

    /// A string computed from this one. With no way to trace its parts, all of it is suspect.
    pub fn derive(&self, string: &str) -> Result<Self> {
        Self::new(string, self.has_foreign())
    }

    pub fn finish(self) -> Rendered {
        Rendered { text: self.string, foreign: self.foreign }
    }
}

/// Writes into a text. The only failure is an exhausted budget.
pub struct Writer<'a> {
    pub text: &'a mut Text,
    pub foreign: bool,
}

impl fmt::Write for Writer<'_> {
    fn write_str(&mut self, string: &str) -> fmt::Result {
        self.text.push_from(string, self.foreign).map_err(|_| fmt::Error)
    }
}

impl Writer<'_> {
    pub fn run(mut self, write: impl FnOnce(&mut dyn fmt::Write) -> fmt::Result) -> Result<()> {
        write(&mut self).map_err(|_| Error::new("the template writes too much"))
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.string
    }
}
