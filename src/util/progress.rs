//! A progress line on stderr that appears only when the work turns out to be long.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use super::Size;
use crate::console::is_command;

/// A terminal's line is redrawn in place and erased at the end; a log gets a line now and then.
pub struct Progress {
    label: String,
    total: u64,
    /// What is counted, or `None` for bytes.
    unit: Option<&'static str>,
    terminal: bool,
    started: Instant,
    shown: Option<Instant>,
}

impl Progress {
    pub fn bytes(label: impl Into<String>, total: u64) -> Self {
        let (label, terminal) = (label.into(), stderr().is_terminal());
        Self { label, total, unit: None, terminal, started: Instant::now(), shown: None }
    }

    pub fn count(label: impl Into<String>, total: u64, unit: &'static str) -> Self {
        let mut progress = Self::bytes(label, total);
        progress.unit = Some(unit);
        progress
    }

    /// Cheap enough to call for every piece of work.
    pub fn update(&mut self, done: u64) {
        if done > 0 {
            self.estimate(done, done as f64 / self.total as f64);
        }
    }

    /// [`Self::update`], where the `share` of this run that is over is better known than by `done`.
    pub fn estimate(&mut self, done: u64, share: f64) {
        self.show(done, share, None);
    }

    /// [`Self::update`] with the rate, where this run has moved only `moved` of the bytes done.
    pub fn transfer(&mut self, done: u64, moved: u64) {
        let share = moved as f64 / (moved + self.total.saturating_sub(done)) as f64;
        self.show(done, share, Some(moved));
    }

    fn show(&mut self, done: u64, share: f64, moved: Option<u64>) {
        let pause = Duration::from_millis(if self.terminal { 500 } else { 5000 });
        if done >= self.total || self.shown.unwrap_or(self.started).elapsed() < pause {
            return;
        }
        self.shown = Some(Instant::now());
        let amounts = match self.unit {
            Some(unit) => format!("{done} of {} {unit}", self.total),
            None => format!("{} of {}", Size(done), Size(self.total)),
        };
        let mut line =
            format!("{}: {amounts} ({:.0}%)", self.label, 100.0 * done as f64 / self.total as f64);
        if let Some(moved) = moved {
            line += &format!(
                ", {}/s",
                Size((moved as f64 / self.started.elapsed().as_secs_f64()) as u64)
            );
        }
        if share > 0.0 {
            line += &match (self.started.elapsed().as_secs_f64() * (1.0 / share - 1.0)) as u64 {
                seconds @ ..120 => format!(", {seconds} s left"),
                seconds @ ..7200 => format!(", {} min left", seconds / 60),
                seconds => format!(", {} h {} min left", seconds / 3600, seconds / 60 % 60),
            };
        }
        let (before, after) = if self.terminal { ("\r", "\x1b[K") } else { ("", "\n") };
        let line = line.replace(is_command, "\u{fffd}");
        let _ = write!(stderr(), "{before}{line}{after}");
    }

    /// Erases the line, so that other output can take its place.
    pub fn clear(&mut self) {
        if self.terminal && self.shown.take().is_some() {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
