//! Divides the host's memory once, at load, so that what loads never runs out later.

use std::fmt;

use super::options::{ContextSize, Options};
use super::sequence::SAVED_CHECKPOINTS;
use crate::error::{Error, Result};
use crate::plan::StateShape;
use crate::util::{GIB, Size};

/// The program itself: its code, stacks, tokenizer and buffers in transit.
const OVERHEAD_BYTES: usize = 128 << 20;
/// A context that may shrink does so down to this.
const LEAST_CONTEXT: usize = 256;
const MAX_CHECKPOINTS: usize = 16;

/// What a back end asks of the host's memory for one [`StateShape`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub weight_bytes: usize,
    pub state_bytes: usize,
    pub scratch_bytes: usize,
    /// The least cache that works, and the one that leaves no expert on disk.
    pub least_cache_bytes: usize,
    pub full_cache_bytes: usize,
    /// The size of one checkpoint and of one whole conversation, wherever the state itself is.
    pub checkpoint_bytes: usize,
    pub conversation_bytes: usize,
}

/// What is being loaded, and where.
pub struct Demand<'a> {
    pub available_bytes: usize,
    pub trained_context: usize,
    /// The back end's own prefill chunk.
    pub usual_batch: usize,
    pub needs: &'a dyn Fn(&StateShape) -> Needs,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub shape: StateShape,
    pub needs: Needs,
    pub available_bytes: usize,
    pub cache_bytes: usize,
    pub checkpoints: usize,
    pub parking_bytes: usize,
}

impl Needs {
    fn fixed_bytes(&self) -> usize {
        OVERHEAD_BYTES + self.weight_bytes + self.state_bytes + self.scratch_bytes
    }
}

impl Budget {
    /// A pure function of the description, so that any machine can be planned for or tested.
    pub fn new(options: &Options, demand: &Demand) -> Result<Self> {
        let context = match options.context {
            ContextSize::Exactly(context) => context,
            ContextSize::AtMost(context) => Self::comfortable_context(context, options, demand),
        };
        let budget = Self::divide(context, options, demand);
        if budget.fits() { Ok(budget) } else { Err(budget.refusal(options, demand)) }
    }

    /// The longest context whose state takes at most half of what the weights leave.
    fn comfortable_context(most: usize, options: &Options, demand: &Demand) -> usize {
        let comfortable = |&context: &usize| {
            let budget = Self::divide(context, options, demand);
            let left = demand.available_bytes.saturating_sub(budget.needs.weight_bytes);
            budget.fits() && budget.needs.state_bytes <= left / 2
        };
        let most = most.min(demand.trained_context);
        halvings(most).find(comfortable).unwrap_or(most.min(LEAST_CONTEXT))
    }

    fn divide(context: usize, options: &Options, demand: &Demand) -> Self {
        // The chunk decides the order of sums, so it must not depend on how much memory there is.
        let batch = options.batch.unwrap_or(demand.usual_batch).min(context);
        let shape = StateShape::single(context, batch, options.kv);
        let (needs, available_bytes) = ((demand.needs)(&shape), demand.available_bytes);
        let cache_within =
            |bytes: usize| bytes.min(needs.full_cache_bytes).max(needs.least_cache_bytes);
        let asked_cache = options.host_cache.map(|size| cache_within(size.0 as usize));

        // What is chosen for the user leaves room for the page cache and for other programs.
        let margin = (available_bytes / 10).min(8 * GIB as usize);
        let taken = needs.fixed_bytes() + asked_cache.unwrap_or(needs.least_cache_bytes);
        let spare = available_bytes.saturating_sub(margin + taken);
        let useful_reuse = 4 * needs.conversation_bytes + MAX_CHECKPOINTS * needs.checkpoint_bytes;
        let reuse_bytes = options.reuse.map_or(useful_reuse.min(spare / 8), |size| size.0 as usize);
        let least_checkpoints = match options.state_dir {
            Some(_) => SAVED_CHECKPOINTS,
            None => reuse_bytes.min(1),
        };
        let checkpoints = (reuse_bytes / 2 / needs.checkpoint_bytes.max(1))
            .clamp(least_checkpoints, MAX_CHECKPOINTS);
        let parking_bytes = reuse_bytes.saturating_sub(checkpoints * needs.checkpoint_bytes);

        let mut budget =
            Self { shape, needs, available_bytes, cache_bytes: 0, checkpoints, parking_bytes };
        let left = available_bytes.saturating_sub(margin + budget.total_bytes());
        budget.cache_bytes = asked_cache.unwrap_or(cache_within(left));
        budget
    }

    pub fn reuse_bytes(&self) -> usize {
        self.parking_bytes + self.checkpoints * self.needs.checkpoint_bytes
    }

    pub fn total_bytes(&self) -> usize {
        self.needs.fixed_bytes() + self.reuse_bytes() + self.cache_bytes
    }

    fn fits(&self) -> bool {
        self.total_bytes() <= self.available_bytes
    }

    fn refusal(&self, options: &Options, demand: &Demand) -> Error {
        let available = Size::from(self.available_bytes);
        let error = Error::new(format!("not enough RAM: {self}, but {available} is available"));
        let context = self.shape.context;
        let relaxed = Options { host_cache: None, reuse: Some(Size(0)), ..options.clone() };
        let batches = [options.batch, Some(64.min(self.shape.batch))];
        let candidates = batches.into_iter().flat_map(|batch| {
            let options = Options { batch, ..relaxed.clone() };
            halvings(context).map(move |context| Self::divide(context, &options, demand))
        });
        let Some(fitting) = candidates.into_iter().find(Self::fits) else {
            let flag = if options.dense_format.is_none() { " or --dense-type" } else { "" };
            return error.cure(format!("free some memory, or use a smaller quantization{flag}"));
        };
        let cache_gib = (fitting.cache_bytes as f64 / GIB as f64 * 100.0).floor() / 100.0;
        let shape = fitting.shape;
        let changes = [
            (shape.context < context).then(|| format!("--ctx {}", shape.context)),
            (shape.batch < self.shape.batch.min(shape.context))
                .then(|| format!("--batch {}", shape.batch)),
            (options.host_cache.is_some() && fitting.cache_bytes < self.cache_bytes)
                .then(|| format!("--cache-gb {cache_gib}")),
            (self.reuse_bytes() > fitting.reuse_bytes()).then(|| "--reuse-gb 0".to_owned()),
        ];
        let changes: Vec<String> = changes.into_iter().flatten().collect();
        error.cure(format!("try {}", changes.join(" ")))
    }

    /// The parts, which add up to [`Self::total_bytes`].
    pub fn parts(&self) -> [(&'static str, usize); 5] {
        [
            ("weights", self.needs.weight_bytes),
            ("KV cache", self.needs.state_bytes),
            ("scratch", self.needs.scratch_bytes + OVERHEAD_BYTES),
            ("prompt reuse", self.reuse_bytes()),
            ("expert cache", self.cache_bytes),
        ]
    }
}

/// `context`, then each half of it that is still of use.
pub(super) fn halvings(context: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(context), |context| {
        Some(context / 2).filter(|&c| c >= LEAST_CONTEXT)
    })
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_sum(f, &self.parts())
    }
}

pub(super) fn write_sum(f: &mut fmt::Formatter<'_>, parts: &[(&str, usize)]) -> fmt::Result {
    let used = parts.iter().filter(|part| part.1 > 0);
    let terms: Vec<_> =
        used.map(|&(name, bytes)| format!("{name} {}", Size::from(bytes))).collect();
    let total: usize = parts.iter().map(|part| part.1).sum();
    write!(f, "{} = {}", terms.join(" + "), Size::from(total))
}

#[cfg(test)]
mod tests {
    use super::*;

    const G: usize = GIB as usize;

    /// 9 GiB of weights, 70 GiB of experts, and 1 GiB of state for each 4096 tokens.
    fn plan(available_gib: usize, options: Options) -> Result<Budget> {
        let needs = |shape: &StateShape| Needs {
            weight_bytes: 9 * G,
            state_bytes: shape.context << 18,
            scratch_bytes: shape.batch << 18,
            least_cache_bytes: G / 25,
            full_cache_bytes: 70 * G,
            checkpoint_bytes: 0,
            conversation_bytes: shape.context << 18,
        };
        let available_bytes = available_gib * G;
        let demand =
            Demand { available_bytes, trained_context: 1 << 18, usual_batch: 512, needs: &needs };
        Budget::new(&options, &demand)
    }

    fn exactly(context: usize) -> Options {
        Options::new(ContextSize::Exactly(context))
    }

    fn streams(budget: &Budget) -> bool {
        budget.cache_bytes < budget.needs.full_cache_bytes
    }

    #[test]
    fn the_cache_takes_what_is_left_and_the_chunk_stays_the_same() {
        for available_gib in [12, 32, 64, 512] {
            let budget = plan(available_gib, exactly(4096)).unwrap();
            let used = budget.total_bytes() as f64 / (available_gib * G) as f64;
            assert!(used < 0.91 && (used > 0.89 || !streams(&budget)), "{available_gib}: {budget}");
            assert_eq!(streams(&budget), available_gib < 512);
            assert_eq!(budget.shape.batch, 512);
        }
    }

    #[test]
    fn a_refusal_has_the_numbers_and_a_setting_that_fits() {
        let error = plan(16, exactly(131_072)).unwrap_err().to_string();
        assert!(error.contains("weights 9.0 GiB + KV cache 32.0 GiB"), "{error}");
        assert!(error.ends_with("16.0 GiB is available\n  try --ctx 16384"), "{error}");
        assert!(plan(16, exactly(16_384)).is_ok());

        let greedy = Options { host_cache: Some(Size(60 * GIB)), ..exactly(4096) };
        let error = plan(16, greedy).unwrap_err().to_string();
        let cache = error.split_once("try --cache-gb ").expect(&error).1.parse().ok();
        assert!(plan(16, Options { host_cache: cache, ..exactly(4096) }).is_ok());

        assert!(plan(8, exactly(4096)).unwrap_err().to_string().contains("smaller quantization"));
    }

    #[test]
    fn an_open_context_shrinks_to_fit() {
        let context =
            |gib| plan(gib, Options::new(ContextSize::AtMost(32_768))).unwrap().shape.context;
        assert_eq!([context(64), context(16)], [32_768, 8192]);
    }
}
