//! The likeliest ids of a row of logits.

/// Fills `best` with `(id, logit)`, best first and the lower id on a tie. NaN ranks as
/// infinity, so that it reaches the sampler, which stops the run.
pub fn select(logits: &[f32], best: &mut [(u32, f32)]) {
    let rank = |logit: f32| if logit.is_nan() { f32::INFINITY } else { logit };
    let Some(last) = best.len().checked_sub(1) else { return };
    best.fill((0, f32::NEG_INFINITY));
    let mut least = f32::NEG_INFINITY;
    for (id, &logit) in logits.iter().enumerate() {
        if rank(logit) > least || id <= last {
            let kept = &mut best[..=id.min(last)];
            let place = kept[..kept.len() - 1].partition_point(|kept| rank(kept.1) >= rank(logit));
            kept[place..].rotate_right(1);
            kept[place] = (id as u32, logit);
            least = rank(best[last].1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_come_first_and_the_lower_id_wins_a_tie() {
        let logits = [f32::NAN, 1.0, 3.0, f32::NEG_INFINITY, 3.0, 1.0, 2.0];
        let order = [0, 2, 4, 6, 1, 5, 3];
        for count in 0..=logits.len() {
            let mut best = vec![(9, 9.0); count];
            select(&logits, &mut best);
            assert_eq!(best.iter().map(|best| best.0).collect::<Vec<_>>(), order[..count]);
        }
    }
}
