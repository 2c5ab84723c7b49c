//! The settings that turn speculative decoding on.

use super::generate::parse_ids;
use super::{Args, Group, Setting};
use crate::engine::{MAX_DRAFTS, Options, Speculation};
use crate::error::Result;
use crate::plan::DECODE_ROWS;

const NGRAM: Setting = Setting::value(
    "--ngram",
    "N",
    "Draft up to N tokens, at most 15, by finding the latest ones earlier in the text",
)
.variable("PULSAR_NGRAM");
const SCRIPT: Setting =
    Setting::value("--draft-script", "IDS", "For tests: draft these ids as the reply, at any cost");

pub const SPECULATION: Group = Group { title: "Speculation", settings: &[NGRAM, SCRIPT] };

/// Adds these settings to the others.
pub fn with_speculation(args: &Args, mut options: Options) -> Result<Options> {
    options.speculation = Speculation {
        ngram: args.within(NGRAM, 0..=MAX_DRAFTS)?.unwrap_or(0),
        script: args.get_with(SCRIPT, parse_ids)?.unwrap_or_default(),
    };
    if options.speculation.depth() > 0 {
        // Drafts need room in a step, and every chunk up to this size gives the same bits.
        options.batch = options.batch.map(|batch| batch.max(DECODE_ROWS));
    }
    Ok(options)
}
