//! The settings that decide how tokens are picked.

use super::args::Limit;
use super::{Args, Group, Setting};
use crate::engine::Sampling;
use crate::error::Result;

const TEMPERATURE: Setting =
    Setting::value("--temp", "T", "Temperature; 0 is greedy (default: 0, or in chat the model's)")
        .also("--temperature");
const TOP_K: Setting =
    Setting::value("--top-k", "K", "Pick among the K likeliest tokens; 0 is all");
const TOP_P: Setting =
    Setting::value("--top-p", "P", "Pick among the fewest tokens whose probability adds up to P");
const MIN_P: Setting =
    Setting::value("--min-p", "P", "Pick among tokens at least P times as likely as the best");
const SEED: Setting = Setting::value("--seed", "N", "Makes sampling repeatable (default: random)")
    .short("-s")
    .automatic("-1");
const REPEAT: Setting =
    Setting::value("--repeat-penalty", "X", "Divide the logits of recent tokens by X");
const RECENT: Setting =
    Setting::value("--repeat-last-n", "N", "How many tokens are recent; -1 is all (default: 64)");
const PRESENCE: Setting =
    Setting::value("--presence-penalty", "X", "Subtract X from the logits of generated tokens");
const FREQUENCY: Setting =
    Setting::value("--frequency-penalty", "X", "Subtract X for each time that one was generated");

pub const SAMPLING: Group = Group {
    title: "Sampling",
    settings: &[TEMPERATURE, TOP_K, TOP_P, MIN_P, SEED, REPEAT, RECENT, PRESENCE, FREQUENCY],
};

/// `usual` holds wherever no flag is given.
pub fn sampling(args: &Args, usual: Sampling) -> Result<Sampling> {
    Ok(Sampling {
        temperature: args.within(TEMPERATURE, 0.0..=100.0)?.unwrap_or(usual.temperature),
        top_k: args.get(TOP_K)?.map_or(usual.top_k, |Limit(k)| if k == usize::MAX { 0 } else { k }),
        top_p: args.within(TOP_P, 0.0..=1.0)?.unwrap_or(usual.top_p),
        min_p: args.within(MIN_P, 0.0..=1.0)?.unwrap_or(usual.min_p),
        seed: args.get(SEED)?.or(usual.seed),
        repeat_penalty: args.within(REPEAT, 0.01..=100.0)?.unwrap_or(usual.repeat_penalty),
        repeat_last_n: args.get(RECENT)?.map_or(usual.repeat_last_n, |Limit(count)| count),
        presence_penalty: args.within(PRESENCE, -100.0..=100.0)?.unwrap_or(usual.presence_penalty),
        frequency_penalty: args
            .within(FREQUENCY, -100.0..=100.0)?
            .unwrap_or(usual.frequency_penalty),
        ..usual
    })
}
