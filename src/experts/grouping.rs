//! Groups one layer's picks by expert, so that each expert is fetched once for all its rows.

use std::ops::Range;

use crate::plan::Bank;

/// A pair is one pick of one row, numbered `row * top_k + rank`. Grouping allocates nothing.
pub struct PicksByExpert {
    /// Every pair and its row, by expert and then in rising order.
    pairs: Vec<u32>,
    rows: Vec<u32>,
    /// By expert, its part of those lists.
    ranges: Vec<Range<usize>>,
}

impl PicksByExpert {
    /// For up to `rows` rows of any of these banks.
    pub fn new(banks: &[Bank], rows: usize) -> Self {
        let most = |of: fn(&Bank) -> usize| banks.iter().map(of).max().unwrap_or(0);
        let pairs = rows * most(|bank| bank.top_k);
        let ranges = vec![0..0; most(|bank| bank.experts)];
        Self { pairs: vec![0; pairs], rows: vec![0; pairs], ranges }
    }

    /// A counting sort. `picks` gives the expert of each pair in turn.
    pub fn group(&mut self, top_k: usize, picks: impl Iterator<Item = usize> + Clone) {
        self.ranges.fill(0..0);
        picks.clone().for_each(|expert| self.ranges[expert].end += 1);
        let mut start = 0;
        for range in &mut self.ranges {
            (*range, start) = (start..start, start + range.end);
        }
        for (pair, expert) in picks.enumerate() {
            let at = self.ranges[expert].end;
            (self.pairs[at], self.rows[at]) = (pair as u32, (pair / top_k) as u32);
            self.ranges[expert].end += 1;
        }
    }

    /// The experts that were picked, in rising order, which is their order in the file.
    pub fn experts(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.ranges.len()).filter(|&expert| !self.ranges[expert].is_empty())
    }

    pub fn pairs(&self, expert: usize) -> &[u32] {
        &self.pairs[self.ranges[expert].clone()]
    }

    /// The row of each of the expert's pairs.
    pub fn rows(&self, expert: usize) -> &[u32] {
        &self.rows[self.ranges[expert].clone()]
    }
}

/// The expert of each pair, from picks as [`Route`](crate::plan::Route) lays them out.
pub fn picked_experts(picks: &[f32], top_k: usize) -> impl Iterator<Item = usize> + Clone {
    picks.chunks_exact(2 * top_k).flat_map(move |row| &row[..top_k]).map(|&expert| expert as usize)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experts::catalog::byte_bank;

    #[test]
    fn each_picked_expert_has_its_pairs_in_order_and_nothing_of_the_last_layer() {
        let mut groups = PicksByExpert::new(&[byte_bank(0, 6, 2, 4, 0)], 4);
        groups.group(2, [0, 2, 3, 5, 2, 0, 3, 2].into_iter());
        let picks = [4.0, 1.0, 0.5, 0.5, 1.0, 5.0, 0.9, 0.1, 4.0, 5.0, 0.3, 0.7];
        groups.group(2, picked_experts(&picks, 2));
        let got =
            groups.experts().map(|expert| (expert, groups.pairs(expert), groups.rows(expert)));
        let want: [(usize, &[u32], &[u32]); 3] =
            [(1, &[1, 2], &[0, 1]), (4, &[0, 4], &[0, 2]), (5, &[3, 5], &[1, 2])];
        assert_eq!(got.collect::<Vec<_>>(), want);
    }
}
