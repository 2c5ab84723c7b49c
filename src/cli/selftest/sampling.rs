//! Checks what a back end makes of a row's logits against a sort of them.

use crate::backend::{Backend, Draw};
use crate::error::{Result, ensure};
use crate::util::Rng;

const DRAWS: usize = 300;
/// Temperature, top-p and min-p.
const SETTINGS: [[f32; 3]; 4] =
    [[1.0, 1.0, 0.0], [0.3, 0.6, 0.0], [0.5, 1.0, 0.1], [1.0, 0.0, 0.0]];

/// The ids below a limit that leaves some out, likeliest first.
fn sorted(backend: &mut dyn Backend, row: usize) -> Result<Vec<(u32, f32)>> {
    let logits = backend.logits(row)?;
    let limit = logits.len() - logits.len() / 7;
    let mut sorted: Vec<(u32, f32)> = (0..).zip(logits[..limit].iter().copied()).collect();
    sorted.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)));
    Ok(sorted)
}

pub fn check_best(backend: &mut dyn Backend, row: usize) -> Result<()> {
    let sorted = sorted(backend, row)?;
    for count in [1, sorted.len().min(64)] {
        let mut best = vec![(0, 0.0); count];
        backend.best(row, sorted.len(), &mut best)?;
        ensure!(best == sorted[..count], "the best ids are {best:?}, not {:?}", &sorted[..count]);
    }
    Ok(())
}

/// Drawn tokens must be among those that the settings leave, and spread as their weights are.
pub fn check_draws(backend: &mut dyn Backend, row: usize) -> Result<()> {
    let (sorted, mut rng) = (sorted(backend, row)?, Rng::new(4));
    for settings @ [temperature, top_p, min_p] in SETTINGS {
        let weight =
            |&(_, logit): &(u32, f32)| f64::from((logit - sorted[0].1) / temperature).exp();
        let (total, mut before) = (sorted.iter().map(weight).sum::<f64>(), vec![0.0]);
        for weight in sorted.iter().map(weight).take_while(|&weight| weight >= min_p.into()) {
            before.push(before[before.len() - 1] + weight);
            if before[before.len() - 1] >= f64::from(top_p) * total {
                break;
            }
        }
        let draw = |_| Draw { row, temperature, top_p, min_p, random: rng.next_u64(), token: None };
        let mut draws: Vec<Draw> = (0..if top_p > 0.0 { DRAWS } else { 4 }).map(draw).collect();
        backend.draw(sorted.len(), &mut draws)?;
        let mut counts = vec![0; before.len() - 1];
        for Draw { token, .. } in &draws {
            let rank = sorted[..counts.len()].iter().position(|&(id, _)| Some(id) == *token);
            ensure!(rank.is_some(), "{settings:?} rule out {token:?}, which was drawn");
            rank.into_iter().for_each(|rank| counts[rank] += 1);
        }
        // Kolmogorov and Smirnov's test, which a right sampler fails once in a thousand seeds.
        let (mut drawn, limit) = (0, 1.95 / (draws.len() as f64).sqrt());
        for (count, share) in counts.iter().zip(&before[1..]) {
            drawn += count;
            let gap = (f64::from(drawn) / draws.len() as f64 - share / before[counts.len()]).abs();
            let is_close = gap <= limit;
            ensure!(is_close, "with {settings:?} the draws are {gap:.2} off their odds");
        }
    }
    Ok(())
}
