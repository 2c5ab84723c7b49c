//! iq2_xxs: each 8 weights are a row of a codebook with an even number of minus signs, and each 32
//! share a 4-bit scale. All 256 rows are scored, so for a given scale the choice is the best one.

use super::lanes::{LANES, Lanes};
use super::{Span, half_scale};
use crate::formats::codebooks::IQ2_XXS;

const ROW_GROUPS: usize = IQ2_XXS.len() / LANES;
/// Scales to try for a run, as multiples of its weights' mean magnitude.
const TRIAL_SCALES: [f32; 5] = [0.040, 0.048, 0.057, 0.068, 0.082];

/// The codebook by column, eight rows to a vector.
static COLUMNS: [[Lanes; 8]; ROW_GROUPS] = {
    let mut columns = [[Lanes([0.0; LANES]); 8]; ROW_GROUPS];
    let mut at = 0;
    while at < 8 * IQ2_XXS.len() {
        let (row, column) = (at / 8, at % 8);
        columns[row / LANES][column].0[row % LANES] = IQ2_XXS[row][column] as f32;
        at += 1;
    }
    columns
};

/// For eight weights `x` and every row `t`, with the best signs allowed: the weighted sums of
/// `t * x` and `t * t`. The error at scale `s` is `s * (s * tt - 2 * tx)`, plus a constant.
#[derive(Clone, Copy, Default)]
struct Scores {
    tx: [Lanes; ROW_GROUPS],
    tt: [Lanes; ROW_GROUPS],
}

/// A row for each of a run's four parts, and their summed scores.
#[derive(Clone, Copy, Default)]
struct Choice {
    rows: [u8; 4],
    tx: f32,
    tt: f32,
}

impl Scores {
    fn compute(&mut self, values: &[f32; 8], costs: &[f32; 8]) {
        let pulls = (Lanes(*values).abs() * Lanes(*costs)).0;
        // With an odd number of negative weights, the one that matters least gets the wrong sign.
        let wrong_sign_loss = if signs_of(values).count_ones() % 2 == 1 { 2.0 } else { 0.0 };
        for (group, columns) in COLUMNS.iter().enumerate() {
            let [mut tx, mut tt, mut least] = [0.0, 0.0, f32::MAX].map(Lanes::from);
            for (index, &column) in columns.iter().enumerate() {
                let term = column * pulls[index];
                (tx, tt, least) = (tx + term, tt + column * column * costs[index], least.min(term));
            }
            (self.tx[group], self.tt[group]) = (tx - least * wrong_sign_loss, tt);
        }
    }

    fn best_row(&self, scale: f32) -> usize {
        let (mut least, mut best_groups) = (Lanes::from(f32::MAX), Lanes::default());
        for (group, (&tx, &tt)) in self.tx.iter().zip(&self.tt).enumerate() {
            let error = tt * (scale / 2.0) - tx;
            best_groups = best_groups.max(error.below(least).select(group as f32, 0.0));
            least = least.min(error);
        }
        let lane = position_of_least(least.0);
        best_groups.0[lane] as usize * LANES + lane
    }
}

impl Choice {
    fn at_scale(parts: &[Scores], scale: f32) -> Self {
        let mut choice = Self::default();
        for (part, scores) in parts.iter().enumerate() {
            let row = scores.best_row(scale);
            choice.rows[part] = row as u8;
            choice.tx += scores.tx[row / LANES].0[row % LANES];
            choice.tt += scores.tt[row / LANES].0[row % LANES];
        }
        choice
    }

    fn error(&self, scale: f32) -> f32 {
        scale * (scale * self.tt - 2.0 * self.tx)
    }
}

pub fn iq2_xxs(span: &Span, out: &mut [u8]) {
    let (values, costs) = (span.values.as_chunks().0, span.costs.as_chunks().0);
    let mut scores = [Scores::default(); 32];
    for (part, scores) in scores.iter_mut().enumerate() {
        scores.compute(&values[part], &costs[part]);
    }
    let mut free = [0.0; 8];
    for (run, scale) in free.iter_mut().enumerate() {
        let weights = span.values[32 * run..][..32].iter().zip(&span.costs[32 * run..]);
        let (pull, cost) = weights.fold((0.0, 0.0), |(a, b), (x, c)| (a + x.abs() * c, b + c));
        *scale = free_scale(&scores[4 * run..][..4], pull / cost);
    }
    // A run's scale is an odd number up to 31 times this.
    let unit = free.into_iter().fold(0.0, f32::max) / 31.0;
    let (mut tx, mut tt) = (0.0, 0.0);
    for (run, record) in out[2..].chunks_exact_mut(8).enumerate() {
        let (level, choice) = best_level(&scores[4 * run..][..4], free[run], unit);
        let multiple = (2 * level + 1) as f32;
        (tx, tt) = (tx + multiple * choice.tx, tt + multiple * multiple * choice.tt);
        let mut word = level << 28;
        for (part, row) in choice.rows.into_iter().enumerate() {
            word |= even_signs(&values[4 * run + part], &costs[4 * run + part], row) << (7 * part);
        }
        record[..4].copy_from_slice(&choice.rows);
        record[4..].copy_from_slice(&word.to_le_bytes());
    }
    out[..2].copy_from_slice(&half_scale(8.0 * tx / tt).to_le_bytes());
}

/// The best scale for a run, if it could have any.
fn free_scale(parts: &[Scores], mean_magnitude: f32) -> f32 {
    let (mut best, mut least) = (0.0, 0.0);
    for trial in TRIAL_SCALES {
        let choice = Choice::at_scale(parts, trial * mean_magnitude);
        let scale = choice.tx / choice.tt;
        if choice.error(scale) < least {
            (best, least) = (scale, choice.error(scale));
        }
    }
    best
}

fn best_level(parts: &[Scores], free_scale: f32, unit: f32) -> (u32, Choice) {
    let below = (((free_scale / unit - 1.0) / 2.0) as u32).min(14);
    let [low, high] = [1, 3].map(|odd| (2 * below + odd) as f32 * unit);
    let (lower, higher) = (Choice::at_scale(parts, low), Choice::at_scale(parts, high));
    if higher.error(high) < lower.error(low) { (below + 1, higher) } else { (below, lower) }
}

fn signs_of(values: &[f32; 8]) -> u32 {
    values.iter().rev().fold(0, |signs, &value| signs << 1 | u32::from(value < 0.0))
}

/// The seven stored signs, after the flip that [`Scores`] counted on.
fn even_signs(values: &[f32; 8], costs: &[f32; 8], row: u8) -> u32 {
    let levels = Lanes(IQ2_XXS[usize::from(row)].map(f32::from));
    let cheapest = position_of_least((Lanes(*values).abs() * Lanes(*costs) * levels).0);
    let signs = signs_of(values);
    (signs ^ (signs.count_ones() % 2) << cheapest) & 127
}

fn position_of_least(values: [f32; LANES]) -> usize {
    let lesser = |a: (usize, f32), b: (usize, f32)| if b.1 < a.1 { b } else { a };
    values.into_iter().enumerate().fold((0, f32::MAX), lesser).0
}
