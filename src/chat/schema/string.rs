//! Sets of strings: those of some lengths that an automaton takes, and those of a list.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use super::automaton::Automaton;
use super::pattern::LAST_CHAR;
use super::work::Work;
use crate::error::Result;

const NEVER: u32 = u32::MAX;
/// How long a string [`Strings::count`] looks at.
const MAX_COUNTED_CHARS: usize = 1024;

pub struct Strings {
    automaton: Option<Arc<Automaton>>,
    min: usize,
    max: usize,
    /// By the number of characters that are owed, and by state: how many more than that the
    /// shortest way to the end has. The last row holds for all greater numbers.
    excess: Vec<Vec<u32>>,
}

impl Strings {
    pub fn new(
        automaton: Option<Arc<Automaton>>,
        min: usize,
        max: usize,
        work: &mut Work,
    ) -> Result<Self> {
        let mut excess = vec![vec![0]];
        if let Some(automaton) = &automaton {
            let (states, columns) = (automaton.accepts.len(), automaton.row(0).len());
            work.spend(states * columns / 4)?;
            excess = vec![distances_to_the_end(automaton)];
            while let Some(last) = excess.last().filter(|_| excess.len() <= min) {
                work.spend(states * columns / 8 + states / 4 + 4)?;
                let least =
                    |state| automaton.row(state).iter().map(|&next| last[next as usize]).min();
                let row: Vec<u32> = (0..states as u32).filter_map(least).collect();
                if row == *last {
                    break;
                }
                excess.push(row);
            }
        }
        Ok(Self { automaton, min, max, excess })
    }

    /// Whether any character will do, wherever one may come.
    pub fn has_no_pattern(&self) -> bool {
        self.automaton.is_none()
    }

    /// Whether a string can always be made longer.
    pub fn is_endless(&self) -> bool {
        self.has_no_pattern() && self.max == usize::MAX
    }

    /// Whether a string of `chars` characters that has led to `state` can be finished.
    pub fn is_alive(&self, state: u32, chars: usize) -> bool {
        let owed = self.min.saturating_sub(chars);
        let excess = self.excess[owed.min(self.excess.len() - 1)][state as usize];
        excess != NEVER && (chars + owed).saturating_add(excess as usize) <= self.max
    }

    pub fn may_end(&self, state: u32, chars: usize) -> bool {
        chars >= self.min && self.automaton.as_ref().is_none_or(|it| it.accepts[state as usize])
    }

    pub fn next(&self, state: u32, character: u32) -> u32 {
        self.automaton.as_ref().map_or(0, |automaton| automaton.next(state, character))
    }

    /// Whether some character from `low` to `high` may come next.
    pub fn takes(&self, state: u32, chars: usize, (low, high): (u32, u32)) -> bool {
        match &self.automaton {
            Some(it) => it.nexts(state, low, high).any(|(next, _)| self.is_alive(next, chars + 1)),
            None => self.is_alive(0, chars + 1),
        }
    }

    /// There are at least so many. Counting stops at `most`.
    pub fn count(&self, most: usize) -> usize {
        let Some(automaton) = self.automaton.as_ref().filter(|_| self.is_alive(0, 0)) else {
            return usize::from(self.is_alive(0, 0)) * if self.max > 0 { most } else { 1 };
        };
        // The strings that have ended, and by state the starts of one length that can go on.
        let (mut ended, mut starts) = (0usize, HashMap::from([(0, 1)]));
        let total = |ended, starts: &HashMap<u32, usize>| {
            starts.values().copied().fold(ended, usize::saturating_add)
        };
        for chars in 0..MAX_COUNTED_CHARS {
            if total(ended, &starts) >= most || starts.is_empty() {
                break;
            }
            for (state, count) in std::mem::take(&mut starts) {
                ended += if self.may_end(state, chars) { count } else { 0 };
                let nexts = automaton.nexts(state, 0, LAST_CHAR);
                for (next, ways) in nexts.filter(|(next, _)| self.is_alive(*next, chars + 1)) {
                    let sum = starts.entry(next).or_default();
                    *sum = count.saturating_mul(ways as usize).saturating_add(*sum);
                }
            }
        }
        total(ended, &starts)
    }
}

fn distances_to_the_end(automaton: &Automaton) -> Vec<u32> {
    let mut sources = vec![Vec::new(); automaton.accepts.len()];
    for state in 0..sources.len() {
        for &next in automaton.row(state as u32) {
            let sources = &mut sources[next as usize];
            sources.extend((sources.last() != Some(&state)).then_some(state));
        }
    }
    let mut distances: Vec<u32> =
        automaton.accepts.iter().map(|&ends| if ends { 0 } else { NEVER }).collect();
    let mut pending: VecDeque<usize> =
        (0..sources.len()).filter(|&state| distances[state] == 0).collect();
    while let Some(state) = pending.pop_front() {
        for &source in &sources[state] {
            if distances[source] == NEVER {
                distances[source] = distances[state] + 1;
                pending.push_back(source);
            }
        }
    }
    distances
}

/// The part of a sorted list that starts with `start`, and then a character from `low` to `high`.
pub fn continuations(list: &[String], start: &str, (low, high): (u32, u32)) -> Range<usize> {
    let count_below = |limit: u32| {
        list.partition_point(|text| match text.strip_prefix(start) {
            Some(rest) => rest.chars().next().is_none_or(|next| u32::from(next) < limit),
            None => text.as_str() < start,
        })
    };
    count_below(low)..count_below(high + 1)
}

pub fn position(list: &[String], text: &str) -> Option<usize> {
    list.binary_search_by(|listed| listed.as_str().cmp(text)).ok()
}
