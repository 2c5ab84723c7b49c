//! Picks the next token, from a short list of the likeliest whenever that settles it.

#[cfg(test)]
mod tests;
mod weights;

use std::cmp::Ordering;
use std::collections::{HashMap, VecDeque};

use crate::backend::Backend;
use crate::backend::Draw;
use crate::error::{Error, Result};
use crate::util::Rng;
use weights::Weights;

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

    /// [`Self::allows`], for the token that the model picks before any is ruled out.
    fn allows_first_pick(&mut self, token: u32) -> bool {
        self.allows(token)
    }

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

    /// Whether the reply ends with the token just accepted, with no end token.
    fn is_complete(&self) -> bool {
        false
    }
}

/// An id and its logit, or its weight.
type Candidate = (u32, f32);
type Filter<'a> = Option<&'a mut dyn FnMut(u32) -> bool>;

/// What the settings do to one token's logit.
#[derive(Clone, Copy, Default)]
struct Adjustment {
    /// The bias, less the presence and frequency penalties so far.
    offset: f32,
    generated: bool,
    in_window: u32,
}

/// The buffers that are as long as the vocabulary. All requests share one.
#[derive(Default)]
pub struct Scratch {
    candidates: Vec<Candidate>,
    weights: Weights,
}

pub struct Sampler {
    sampling: Sampling,
    /// With a token's index, it decides that token's random numbers.
    key: u64,
    generated: usize,
    /// Only ids below this are picked.
    limit: usize,
    adjustments: HashMap<u32, Adjustment>,
    /// The tokens that a repeat penalty counts as recent.
    window: VecDeque<u32>,
    /// Whether a setting changes logits.
    adjusts: bool,
    /// Whether a setting can lift a token from outside the short list.
    raises: bool,
}

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn not_finite() -> Error {
    Error::new("the model's logits are not finite")
        .cure("the file may be damaged: compare its checksum with the publisher's")
}

fn none_allowed() -> Error {
    Error::new("no token of this model is allowed to come next")
}

impl Sampler {
    pub fn new(sampling: &Sampling, limit: usize, prompt: &[u32]) -> Self {
        let penalties =
            [sampling.presence_penalty, sampling.frequency_penalty, sampling.repeat_penalty - 1.0];
        let lowerings = sampling.logit_bias.iter().map(|(_, bias)| -bias).chain(penalties);
        let mut sampler = Self {
            sampling: sampling.clone(),
            key: Rng::new(sampling.seed.unwrap_or_else(Rng::fresh_seed)).next_u64(),
            generated: 0,
            limit,
            adjustments: HashMap::new(),
            window: VecDeque::new(),
            adjusts: lowerings.clone().any(|lowering| lowering != 0.0),
            raises: lowerings.clone().any(|lowering| lowering < 0.0),
        };
        for &(token, bias) in &sampling.logit_bias {
            sampler.adjustments.entry(token).or_default().offset += bias;
        }
        let recent = &prompt[prompt.len().saturating_sub(sampling.repeat_last_n)..];
        recent.iter().for_each(|&token| sampler.slide_window(token));
        sampler
    }

    /// Rules `tokens` out, whatever their bias.
    pub fn suppress(&mut self, tokens: &[u32]) {
        for &token in tokens {
            self.adjustments.entry(token).or_default().offset = f32::NEG_INFINITY;
        }
    }

    /// Notes that `token` was generated.
    pub fn accept(&mut self, token: u32) {
        self.generated += 1;
        if self.adjusts {
            let entry = self.adjustments.entry(token).or_default();
            let presence = if entry.generated { 0.0 } else { self.sampling.presence_penalty };
            entry.offset -= presence + self.sampling.frequency_penalty;
            entry.generated = true;
            self.slide_window(token);
        }
    }

    fn slide_window(&mut self, token: u32) {
        if self.sampling.repeat_penalty == 1.0 {
            return;
        }
        self.adjustments.entry(token).or_default().in_window += 1;
        self.window.push_back(token);
        if self.window.len() > self.sampling.repeat_last_n
            && let Some(left) = self.window.pop_front()
        {
            self.adjustments.entry(left).or_default().in_window -= 1;
        }
    }

    /// The random numbers of the token that comes `ahead` tokens after the next, and a back end's.
    fn random(&self, ahead: usize) -> (Rng, u64) {
        let mut rng = Rng::new(Rng::new(self.key ^ (self.generated + ahead) as u64).next_u64());
        let first = rng.next_u64();
        (rng, first)
    }

    /// How a back end could sample that token, if the settings are plain enough.
    pub fn draw(&self, row: usize, ahead: usize) -> Option<Draw> {
        let Sampling { temperature, top_p, min_p, .. } = self.sampling;
        let (_, random) = self.random(ahead);
        let draw = Draw { row, temperature, top_p, min_p, random, token: None };
        (self.needs_no_sort() && !self.adjusts).then_some(draw)
    }

    /// Samples from one row of the back end's last step, unless the back end has `drawn` from it.
    /// `allows` is asked first about the pick from all tokens.
    pub fn sample(
        &self,
        backend: &mut dyn Backend,
        row: usize,
        drawn: Option<u32>,
        allows: &mut dyn FnMut(u32) -> bool,
        scratch: &mut Scratch,
    ) -> Result<u32> {
        let (mut rng, _) = self.random(0);
        let token = match drawn.filter(|&token| self.adjusted(token, 0.0) > f32::NEG_INFINITY) {
            Some(token) => token,
            None => self.sample_within(backend, row, None, &mut rng, scratch)?,
        };
        // Drawing again only after a refusal gives the allowed tokens the same odds among
        // themselves, and seldom needs the whole vocabulary checked.
        match allows(token) {
            true => Ok(token),
            false => self.sample_within(backend, row, Some(allows), &mut rng, scratch),
        }
    }

    fn sample_within(
        &self,
        backend: &mut dyn Backend,
        row: usize,
        mut allows: Filter,
        rng: &mut Rng,
        Scratch { candidates, weights }: &mut Scratch,
    ) -> Result<u32> {
        if !self.gather_shortlist(backend, row, &mut allows, candidates)? {
            let logits = &backend.logits(row)?[..self.limit];
            if allows.is_none() && self.needs_no_sort() {
                return self.sample_from_all(logits, rng, weights);
            }
            candidates.clear();
            candidates.extend((0..).zip(logits.iter().copied()));
            check_finite(candidates)?;
            for (token, logit) in self.adjusted_logits(logits) {
                candidates[token].1 = logit;
            }
            keep_allowed(candidates, &mut allows);
        }
        if candidates.is_empty() { Err(none_allowed()) } else { Ok(self.choose(candidates, rng)) }
    }

    fn sample_from_all(&self, logits: &[f32], rng: &mut Rng, weights: &mut Weights) -> Result<u32> {
        let loaded = weights.load(logits);
        self.adjusted_logits(logits).for_each(|(token, logit)| loaded[token] = logit);
        match weights.weigh(self.sampling.temperature) {
            f32::NEG_INFINITY => Err(none_allowed()),
            best if !best.is_finite() => Err(not_finite()),
            _ => Ok(weights.draw(self.sampling.top_p, self.sampling.min_p, rng)),
        }
    }

    /// How many of the best can be picked, if the settings limit that.
    fn top_k(&self) -> Option<usize> {
        let Sampling { temperature, top_k, .. } = self.sampling;
        if temperature > 0.0 { (top_k > 0).then_some(top_k) } else { Some(1) }
    }

    /// The temperature at which top-p and min-p weigh the candidates.
    fn filter_temperature(&self) -> f32 {
        if self.sampling.temperature_last { 1.0 } else { self.sampling.temperature }
    }

    /// Whether one softmax both filters and draws.
    fn needs_no_sort(&self) -> bool {
        let Sampling { temperature, top_p, min_p, .. } = self.sampling;
        let filters = top_p < 1.0 || min_p > 0.0;
        self.top_k().is_none() && (!filters || self.filter_temperature() == temperature)
    }

    /// Whether the candidates now hold every token that could be picked.
    fn gather_shortlist(
        &self,
        backend: &mut dyn Backend,
        row: usize,
        allows: &mut Filter,
        candidates: &mut Vec<Candidate>,
    ) -> Result<bool> {
        let Sampling { top_p, min_p, .. } = self.sampling;
        let temperature = self.filter_temperature();
        let top_k = self.top_k().filter(|&top_k| top_k <= SHORTLIST);
        // Top-p is a share of the whole, which a short list does not know.
        if self.raises || (top_k.is_none() && (top_p < 1.0 || min_p <= 0.0)) {
            return Ok(false);
        }
        let untouched = !self.adjusts && allows.is_none();
        let count = top_k.filter(|_| untouched).unwrap_or(SHORTLIST).min(self.limit);
        candidates.resize(count, (0, 0.0));
        backend.best(row, self.limit, candidates)?;
        let outsider = candidates[count - 1].1;
        check_finite(candidates)?;
        candidates.iter_mut().for_each(|(token, logit)| *logit = self.adjusted(*token, *logit));
        keep_allowed(candidates, allows);
        let logits = candidates.iter().map(|candidate| candidate.1);
        Ok(match top_k {
            Some(top_k) => logits.filter(|&logit| logit >= outsider).count() >= top_k,
            None => logits
                .reduce(f32::max)
                .is_some_and(|best| ((outsider - best) / temperature).exp() < min_p),
        })
    }

    /// A logit after bias and penalties. One that is not finite stays as it is.
    fn adjusted(&self, token: u32, logit: f32) -> f32 {
        let Some(entry) = self.adjustments.get(&token).filter(|_| logit.is_finite()) else {
            return logit;
        };
        let repeat = if entry.in_window > 0 { self.sampling.repeat_penalty } else { 1.0 };
        let logit = if logit > 0.0 { logit / repeat } else { logit * repeat };
        (logit.min(f32::MAX) + entry.offset).min(f32::MAX)
    }

    /// The ids whose logits the settings change, with what those become.
    fn adjusted_logits(&self, logits: &[f32]) -> impl Iterator<Item = (usize, f32)> {
        self.adjustments.keys().filter_map(|&token| {
            Some((token as usize, self.adjusted(token, *logits.get(token as usize)?)))
        })
    }

    fn choose(&self, candidates: &mut Vec<Candidate>, rng: &mut Rng) -> u32 {
        let Sampling { top_p, min_p, .. } = self.sampling;
        let (top_k, temperature) = (self.top_k(), self.filter_temperature());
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
        let drawn = f64::from(1.0 - rng.unit()) * total_weight(candidates);
        candidates[reaching(candidates, drawn)].0
    }
}

impl Scratch {
    /// The log-probability of `id`. Also fills in the likeliest `alternatives`.
    pub fn logprobs(
        &mut self,
        backend: &mut dyn Backend,
        row: usize,
        limit: usize,
        id: u32,
        alternatives: &mut [Candidate],
    ) -> Result<f32> {
        let logits = backend.logits(row)?;
        self.weights.load(&logits[..limit]);
        let log_total = self.weights.weigh(1.0) + self.weights.total().ln() as f32;
        let logprob = logits[id as usize] - log_total;
        if !alternatives.is_empty() {
            backend.best(row, limit, alternatives)?;
            alternatives.iter_mut().for_each(|(_, logit)| *logit -= log_total);
        }
        Ok(logprob)
    }
}

fn check_finite(candidates: &[Candidate]) -> Result<()> {
    let is_bad = |&(_, logit): &Candidate| logit.is_nan() || logit == f32::INFINITY;
    if candidates.iter().any(is_bad) { Err(not_finite()) } else { Ok(()) }
}

fn keep_allowed(candidates: &mut Vec<Candidate>, allows: &mut Filter) {
    candidates.retain(|&(token, logit)| {
        logit > f32::NEG_INFINITY && allows.as_mut().is_none_or(|allows| allows(token))
    });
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
