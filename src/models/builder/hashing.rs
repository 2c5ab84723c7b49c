//! Experts that a table picks for each token.

use super::Builder;
use crate::error::{Result, fail};
use crate::plan::{BankId, Value};

impl Builder<'_> {
    /// The token's row of `ffn_gate_tid2eid`, as picks for a router to weigh.
    pub fn picks_by_token(&mut self, bank: BankId, vocabulary: usize) -> Result<Value> {
        let (experts, top_k) = (self.bank(bank).experts, self.bank(bank).top_k);
        let info = self.take_any("ffn_gate_tid2eid", &[top_k, vocabulary])?;
        let ids = self.values_of(&info, 0.0)?;
        let valid = |id: f32| id.fract() == 0.0 && (0.0..experts as f32).contains(&id);
        if let Some(id) = ids.iter().find(|&&id| !valid(id)) {
            fail!("tensor {} names expert {id}, but there are {experts}", info.name);
        }
        let mut picks = vec![0.0; 2 * ids.len()];
        let rows = ids.chunks_exact(top_k).zip(picks.chunks_exact_mut(2 * top_k));
        rows.for_each(|(ids, picks)| lay_out(ids, picks));
        let table = self.table(&info.name, 2 * top_k, &picks);
        Ok(self.embed(table, 1.0))
    }
}

/// Picks must be distinct, and a pruned model's table repeats experts. So a repeat adds to the
/// weight of the first, and leaves its place to some other expert, with no weight.
fn lay_out(ids: &[f32], picks: &mut [f32]) {
    let (indices, weights) = picks.split_at_mut(ids.len());
    let mut spare = (0u16..).map(f32::from).filter(|expert| !ids.contains(expert));
    for (at, id) in ids.iter().enumerate() {
        let first = ids[..at].iter().position(|other| other == id);
        indices[at] = first.and_then(|_| spare.next()).unwrap_or(*id);
        weights[first.unwrap_or(at)] += 1.0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_expert_is_picked_once_and_weighs_more() {
        let mut picks = [0.0; 8];
        lay_out(&[5.0, 0.0, 5.0, 5.0], &mut picks);
        assert_eq!(picks, [5.0, 0.0, 1.0, 2.0, 3.0, 1.0, 0.0, 0.0]);
    }
}
