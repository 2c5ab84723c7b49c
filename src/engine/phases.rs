//! The phase in which each position of a sequence is computed, which on a card decides its bits.

use crate::backend::Phase;

/// Runs of positions, each given by its first. The last has no end. A phase is `None` in a saved
/// state that does not tell it.
#[derive(Clone, Debug, PartialEq)]
pub struct Phases(Vec<(usize, Option<Phase>)>);

impl Phases {
    pub fn all(phase: Option<Phase>) -> Self {
        Self(vec![(0, phase)])
    }

    /// Makes `phase` that of every position from `start` on.
    pub fn set_from(&mut self, start: usize, phase: Option<Phase>) {
        self.0.truncate(self.0.partition_point(|run| run.0 < start));
        if self.0.last().is_none_or(|run| run.1 != phase) {
            self.0.push((start, phase));
        }
    }

    /// The phase to compute a position in, and where its run ends.
    pub fn at(&self, position: usize) -> (Option<Phase>, usize) {
        let next = self.0.partition_point(|run| run.0 <= position);
        (self.0[next - 1].1, self.0.get(next).map_or(usize::MAX, |run| run.0))
    }

    /// The first position at which the two differ. No later row has the same bits either.
    pub fn common_len(&self, other: &Self) -> usize {
        let same = self.0.iter().zip(&other.0).take_while(|(a, b)| a == b).count();
        let start = |phases: &Self| phases.0.get(same).map_or(usize::MAX, |run| run.0);
        start(self).min(start(other))
    }

    /// For a saved state of `end` positions: each run's start times four, plus a code.
    pub fn numbers(&self, end: usize) -> impl Iterator<Item = u32> {
        let known = self.0.iter().filter(move |&&run| run != (0, None) && run.0 < end);
        known.map(|&(start, phase)| {
            let code = phase.map_or(0, |phase| if phase == Phase::Decode { 1 } else { 2 });
            start as u32 * 4 + code
        })
    }

    pub fn from_numbers(numbers: &[u32]) -> Self {
        let mut phases = Self::all(None);
        for &number in numbers {
            let phase =
                [None, Some(Phase::Decode), Some(Phase::Prefill), None][number as usize % 4];
            phases.set_from(number as usize / 4, phase);
        }
        phases
    }
}
