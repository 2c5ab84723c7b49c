//! Picks the next token, from a short list of the likeliest whenever that settles it.

use std::cmp::Ordering;

use crate::backend::single::Backend;
use crate::error::{Error, Result};
use crate::util::Rng;

/// The most candidates that are asked of [`Backend::best`].
pub const SHORTLIST: usize = 64;

/// Bias and penalties apply first, then the temperature, top-k, top-p and min-p. The default is
/// greedy.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// Whether top-p and min-p see the odds from before the temperature, as in llama.cpp.
    pub temperature_last: bool,
    /// 0 is no limit.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Without one, each generation differs.
    pub seed: Option<u64>,
    /// Subtracted from the logit of a token that has been generated.
    pub presence_penalty: f32,
    /// Subtracted once for each time that it has been.
    pub frequency_penalty: f32,
    /// Divides the positive logits of recent tokens, and multiplies the negative ones.
    pub repeat_penalty: f32,
    /// How many tokens are recent, the prompt's included.
    pub repeat_last_n: usize,
    pub logit_bias: Vec<(u32, f32)>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            temperature_last: false,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repeat_penalty: 1.0,
            repeat_last_n: 64,
            logit_bias: Vec::new(),
        }
    }
}

/// Limits what may be generated. It sees end tokens too, and should allow one when it is content.
pub trait Constraint {
    /// Whether `token` may come next. It may be asked about the whole vocabulary.
    fn allows(&mut self, token: u32) -> bool;

    /// What is generated when the model picks `token`, which was allowed.
    fn instead_of(&mut self, token: u32) -> u32 {
        token
    }

    /// Told of each token that is generated, forced or not.
    fn accept(&mut self, token: u32);

    /// A token that must come next, whatever the model thinks.
    fn forced(&mut self) -> Option<u32> {
        None
    }
}

/// An id and its logit, or its weight.
type Candidate = (u32, f32);
type Filter<'a> = Option<&'a mut dyn FnMut(u32) -> bool>;

#[derive(Clone, Copy, Default)]
struct History {
    /// The bias, less the presence and frequency penalties so far.
    offset: f32,
    generated: bool,
    in_window: u32,
}

pub struct Sampler<'a> {
    sampling: &'a Sampling,
    rng: Rng,
    /// Only ids below this are picked.
    limit: usize,
    /// By id. Empty if no setting changes a logit.
    history: Vec<History>,
    /// Whether a setting can lift a token from outside the short list.
    raises: bool,
    candidates: Vec<Candidate>,
}

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

impl<'a> Sampler<'a> {
    pub fn new(sampling: &'a Sampling, limit: usize, prompt: &[u32]) -> Self {
        let penalties =
            [sampling.presence_penalty, sampling.frequency_penalty, sampling.repeat_penalty - 1.0];
        let lowerings = sampling.logit_bias.iter().map(|(_, bias)| -bias).chain(penalties);
        let changes = lowerings.clone().any(|lowering| lowering != 0.0);
        let mut history = vec![History::default(); if changes { limit } else { 0 }];
        for &(token, bias) in &sampling.logit_bias {
            history.get_mut(token as usize).into_iter().for_each(|entry| entry.offset += bias);
        }
        for &token in prompt.iter().rev().take(sampling.repeat_last_n) {
            history.get_mut(token as usize).into_iter().for_each(|entry| entry.in_window += 1);
        }
        Self {
            sampling,
            rng: Rng::new(sampling.seed.unwrap_or_else(Rng::fresh_seed)),
            limit,
            history,
            raises: lowerings.clone().any(|lowering| lowering < 0.0),
            candidates: Vec::with_capacity(limit),
        }
    }

    /// Rules `tokens` out, whatever their bias.
    pub fn suppress(&mut self, tokens: &[u32]) {
        for &token in tokens.iter().filter(|&&token| (token as usize) < self.limit) {
            self.history.resize(self.limit, History::default());
            self.history[token as usize].offset = f32::NEG_INFINITY;
        }
    }

    /// Notes that `token` was generated after `earlier`.
    pub fn accept(&mut self, earlier: &[u32], token: u32) {
        if let Some(entry) = self.history.get_mut(token as usize) {
            let presence = if entry.generated { 0.0 } else { self.sampling.presence_penalty };
            entry.offset -= presence + self.sampling.frequency_penalty;
            entry.generated = true;
            entry.in_window += 1;
        }
        let left = earlier.iter().chain([&token]).nth_back(self.sampling.repeat_last_n);
        if let Some(entry) = left.and_then(|&left| self.history.get_mut(left as usize)) {
            entry.in_window -= 1;
        }
    }

    /// Samples from one row of the back end's last step.
    pub fn sample(&mut self, backend: &mut dyn Backend, row: usize, allows: Filter) -> Result<u32> {
        // Drawing again only after a refusal gives the allowed tokens the same odds among
        // themselves, and seldom needs the whole vocabulary checked.
        let token = self.draw(backend, row, None)?;
        match allows {
            Some(allows) => {
                if allows(token) {
                    Ok(token)
                } else {
                    self.draw(backend, row, Some(allows))
                }
            }
            None => Ok(token),
        }
    }

    fn draw(&mut self, backend: &mut dyn Backend, row: usize, mut allows: Filter) -> Result<u32> {
        if !self.gather_shortlist(backend, row, &mut allows)? {
            self.candidates.clear();
            self.candidates.extend((0..).zip(backend.logits(row)?[..self.limit].iter().copied()));
            self.adjust(&mut allows)?;
        }
        if self.candidates.is_empty() {
            return Err(Error::new("no token of this model is allowed to come next"));
        }
        Ok(self.choose())
    }

    /// How many of the best can be picked, if the settings limit that.
    fn top_k(&self) -> Option<usize> {
        let Sampling { temperature, top_k, .. } = *self.sampling;
        if temperature > 0.0 { (top_k > 0).then_some(top_k) } else { Some(1) }
    }

    /// The temperature at which top-p and min-p weigh the candidates.
    fn filter_temperature(&self) -> f32 {
        if self.sampling.temperature_last { 1.0 } else { self.sampling.temperature }
    }

    /// Whether the candidates now hold every token that could be picked.
    fn gather_shortlist(
        &mut self,
        backend: &mut dyn Backend,
        row: usize,
        allows: &mut Filter,
    ) -> Result<bool> {
        let Sampling { top_p, min_p, .. } = *self.sampling;
        let temperature = self.filter_temperature();
        let top_k = self.top_k().filter(|&top_k| top_k <= SHORTLIST);
        // Top-p is a share of the whole, which a short list does not know.
        if self.raises || (top_k.is_none() && (top_p < 1.0 || min_p <= 0.0)) {
            return Ok(false);
        }
        let untouched = self.history.is_empty() && allows.is_none();
        let count = top_k.filter(|_| untouched).unwrap_or(SHORTLIST).min(self.limit);
        self.candidates.resize(count, (0, 0.0));
        backend.best(row, self.limit, &mut self.candidates)?;
        let outsider = self.candidates[count - 1].1;
        self.adjust(allows)?;
        let logits = self.candidates.iter().map(|candidate| candidate.1);
        Ok(match top_k {
            Some(top_k) => logits.filter(|&logit| logit >= outsider).count() >= top_k,
            None => logits
                .reduce(f32::max)
                .is_some_and(|best| ((outsider - best) / temperature).exp() < min_p),
        })
    }

    /// Applies bias and penalties, and drops what is not allowed.
    fn adjust(&mut self, allows: &mut Filter) -> Result<()> {
        if self.candidates.iter().any(|(_, logit)| logit.is_nan() || *logit == f32::INFINITY) {
            return Err(Error::new("the model's logits are not finite")
                .cure("the file may be damaged: compare its checksum with the publisher's"));
        }
        let repeat = self.sampling.repeat_penalty;
        self.candidates.retain_mut(|(token, logit)| {
            if let Some(entry) = self.history.get(*token as usize) {
                if entry.in_window > 0 {
                    *logit = if *logit > 0.0 { *logit / repeat } else { *logit * repeat };
                }
                *logit = (*logit + entry.offset).min(f32::MAX);
            }
            *logit > f32::NEG_INFINITY && allows.as_mut().is_none_or(|allows| allows(*token))
        });
        Ok(())
    }

    fn choose(&mut self) -> u32 {
        let Sampling { top_p, min_p, .. } = *self.sampling;
        let (top_k, temperature) = (self.top_k(), self.filter_temperature());
        let candidates = &mut self.candidates;
        if let Some(top_k) = top_k.filter(|&top_k| top_k < candidates.len()) {
            candidates.select_nth_unstable_by(top_k - 1, best_first);
            candidates.truncate(top_k);
        }
        if let [(only, _)] = candidates[..] {
            return only;
        }
        let best = candidates.iter().map(|candidate| candidate.1).fold(f32::MIN, f32::max);
        candidates.iter_mut().for_each(|(_, logit)| *logit = ((*logit - best) / temperature).exp());
        let total = total_weight(candidates);

        // All tokens lighter than this weigh less together than top-p cuts off.
        let beyond_top_p = (1.0 - top_p) * total as f32 / candidates.len() as f32;
        let least = min_p.max(beyond_top_p).min(1.0);
        if least > 0.0 || top_k.is_some() {
            candidates.retain(|&(_, weight)| weight >= least);
            candidates.sort_unstable_by(best_first);
        }
        if top_p < 1.0 {
            candidates.truncate(reaching(candidates, f64::from(top_p) * total) + 1);
        }
        if self.sampling.temperature_last {
            let power = self.sampling.temperature.recip();
            candidates.iter_mut().for_each(|(_, weight)| *weight = weight.powf(power));
        }
        let drawn = f64::from(1.0 - self.rng.unit()) * total_weight(candidates);
        candidates[reaching(candidates, drawn)].0
    }
}

fn total_weight(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.1)).sum()
}

/// The index at which the running sum of weights reaches `target`, or the last.
fn reaching(candidates: &[Candidate], target: f64) -> usize {
    let mut sum = 0.0;
    let reached = candidates.iter().position(|candidate| {
        sum += f64::from(candidate.1);
        sum >= target
    });
    reached.unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::toy::Toy;

    /// Each token's share of many draws, and how often all logits were read for them.
    fn shares(logits: &[f32], sampling: Sampling, allowed: fn(u32) -> bool) -> (Vec<f32>, usize) {
        const DRAWS: usize = 4000;
        let mut backend = Toy::with_logits(logits);
        let sampling = Sampling { seed: Some(1), ..sampling };
        let mut sampler = Sampler::new(&sampling, logits.len(), &[]);
        let mut shares = vec![0.0; logits.len()];
        for _ in 0..DRAWS {
            let token = sampler.sample(&mut backend, 0, Some(&mut |id| allowed(id))).unwrap();
            shares[token as usize] += 1.0 / DRAWS as f32;
        }
        (shares, backend.full_reads)
    }

    fn assert_near(shares: &[f32], weights: &[f32]) {
        let total: f32 = weights.iter().sum();
        for (token, share) in shares.iter().enumerate() {
            let want = weights.get(token).map_or(0.0, |weight| weight / total);
            let tolerance = if want > 0.0 { 0.03 } else { 0.0 };
            assert!((share - want).abs() <= tolerance, "token {token}: {share}, not {want}");
        }
    }

    /// Four likely tokens, then a long tail with next to no weight.
    fn logits() -> Vec<f32> {
        [0.4f32, 0.3, 0.2, 0.1].map(f32::ln).into_iter().chain([-40.0; 96]).collect()
    }

    fn warm() -> Sampling {
        Sampling { temperature: 1.0, ..Sampling::default() }
    }

    #[test]
    fn each_setting_gives_its_distribution() {
        let cases: [(Sampling, &[f32]); 8] = [
            (Sampling::default(), &[1.0]),
            (warm(), &[0.4, 0.3, 0.2, 0.1]),
            (Sampling { temperature: 0.5, ..warm() }, &[0.16, 0.09, 0.04, 0.01]),
            (Sampling { top_k: 2, ..warm() }, &[0.4, 0.3]),
            (Sampling { top_p: 0.75, ..warm() }, &[0.4, 0.3, 0.2]),
            (Sampling { top_p: 0.0, ..warm() }, &[1.0]),
            (Sampling { min_p: 0.6, ..warm() }, &[0.4, 0.3]),
            (
                Sampling { min_p: 0.6, temperature: 0.5, temperature_last: true, ..warm() },
                &[0.16, 0.09],
            ),
        ];
        for (sampling, weights) in cases {
            assert_near(&shares(&logits(), sampling, |_| true).0, weights);
        }
    }

    #[test]
    fn allowed_tokens_keep_their_odds_even_far_down_the_list() {
        assert_near(&shares(&logits(), warm(), |id| id != 1).0, &[0.4, 0.0, 0.2, 0.1]);
        assert!(shares(&logits(), Sampling::default(), |id| id == 99).0[99] > 0.99);
    }

    #[test]
    fn the_vocabulary_is_read_only_when_a_short_list_cannot_do() {
        let reads = |sampling| shares(&logits(), sampling, |_| true).1;
        assert_eq!(reads(Sampling::default()), 0);
        assert_eq!(reads(Sampling { top_k: 40, top_p: 0.9, ..warm() }), 0);
        assert_eq!(reads(Sampling { min_p: 0.05, presence_penalty: 1.0, ..warm() }), 0);
        let lifted = Sampling { logit_bias: vec![(99, 50.0)], ..Sampling::default() };
        assert!(shares(&logits(), lifted, |_| true).0[99] > 0.99);
    }

    #[test]
    fn penalties_push_greedy_decoding_off_its_tokens() {
        let generate = |sampling: Sampling| {
            let (mut backend, mut tokens) = (Toy::with_logits(&[4.0, 3.5, 2.2]), Vec::new());
            let mut sampler = Sampler::new(&sampling, 3, &[]);
            for _ in 0..5 {
                let token = sampler.sample(&mut backend, 0, None).unwrap();
                sampler.accept(&tokens, token);
                tokens.push(token);
            }
            tokens
        };
        let greedy = Sampling::default;
        assert_eq!(generate(Sampling { presence_penalty: 1.0, ..greedy() }), [0, 1, 0, 0, 0]);
        assert_eq!(generate(Sampling { frequency_penalty: 1.0, ..greedy() }), [0, 1, 0, 1, 2]);
        assert_eq!(generate(Sampling { repeat_penalty: 2.0, ..greedy() }), [0, 1, 2, 0, 0]);
        let window = |repeat_last_n| Sampling { repeat_penalty: 2.0, repeat_last_n, ..greedy() };
        assert_eq!(generate(window(1)), [0, 1, 0, 1, 0]);
        assert_eq!(generate(window(0)), [0; 5]);
    }
}
