//! `pulsar bench`: speed on seeded random tokens, beside what the machine could do.

mod formats;
mod measure;
mod summary;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::common::{self, JSON, MODEL};
use super::loading::{self, ENGINE, EXPERTS, PARALLEL};
use super::{Args, Command, Group, Setting, report};
use crate::console::stdout;
use crate::engine::{
    Cards, ContextSize, Engine, Limits, MAX_CONTEXT, Parallel, Placement, open_gpu,
};
use crate::error::{Context, Error, Result};
use crate::experts::Trace;
use crate::json::object;
use crate::plan::DECODE_ROWS;
use measure::Workload;
use summary::Summary;

const PREFILL: Setting =
    Setting::value("--prefill", "N", "Tokens of prompt; 0 skips it (default: 512)").short("-p");
const DECODE: Setting =
    Setting::value("--decode", "N", "Tokens to decode; 0 skips it (default: 128)").short("-n");
const VERIFY: Setting = Setting::value(
    "--verify",
    "N",
    "Also time rounds of speculation that run N tokens, from 2 to 16, and take the drafts back",
);
const DEPTH: Setting =
    Setting::value("--depth", "N", "Tokens already in the context (default: 0)").short("-d");
const REPEAT: Setting =
    Setting::value("--repeat", "N", "Runs of each test, for the median (default: 3)").short("-r");
const WARM_UP: Setting =
    Setting::value("--warm-up", "N", "Other tokens to decode first; 0 starts cold (default: 64)");
const SEED: Setting = Setting::value("--seed", "N", "Seeds the random tokens (default: 0)");
const REPLAY: Setting =
    Setting::value("--replay", "TRACE", "Run only the cache policy, over a routing trace");
const CACHE_SHARE: Setting =
    Setting::value("--cache-share", "F", "The share of all experts that the replay's cache holds");
const FORMATS: Setting =
    Setting::switch("--formats", "Check and time each weight format, with no model");

pub const COMMAND: Command = Command {
    name: "bench",
    usage: "(-m FILE | --formats | --replay TRACE --cache-share F) [options]",
    summary: "Measure speed beside the machine's limits",
    groups: &[
        Group {
            title: "Benchmark",
            settings: &[
                PREFILL,
                DECODE,
                PARALLEL,
                VERIFY,
                DEPTH,
                REPEAT,
                WARM_UP,
                SEED,
                REPLAY,
                CACHE_SHARE,
                FORMATS,
                JSON,
            ],
        },
        ENGINE,
        EXPERTS,
    ],
    operand: Some(MODEL),
    run,
};

fn run(args: &Args) -> Result<()> {
    args.at_most_one(&[MODEL, REPLAY, FORMATS])?;
    args.at_most_one(&[MODEL, CACHE_SHARE, FORMATS])?;
    if args.has(FORMATS) {
        loading::cap_simd(args)?;
        return formats::run(open_gpu(loading::gpu(args)?)?, args.has(JSON));
    }
    if let Some(trace) = args.get::<PathBuf>(REPLAY)? {
        return replay(args, &trace);
    }
    let tokens =
        |setting, usual| args.within(setting, 0..=MAX_CONTEXT / 4).map(|n| n.unwrap_or(usual));
    args.at_most_one(&[PARALLEL, VERIFY])?;
    let workload = Workload {
        streams: loading::parallel(args)?.unwrap_or(1),
        prefill: tokens(PREFILL, 512)?,
        decode: tokens(DECODE, 128)?,
        verify: args.within(VERIFY, 2..=DECODE_ROWS)?.unwrap_or(0),
        depth: tokens(DEPTH, 0)?,
        warm_up: tokens(WARM_UP, 64)?,
        repeat: args.within(REPEAT, 1..=1000)?.unwrap_or(3),
        seed: args.get(SEED)?.unwrap_or(0),
    };
    let mut options = loading::single_run_options(args)?;
    options.parallel = Parallel::AtMost(workload.streams);
    options.batch = options.batch.map(|batch| batch.max(workload.verify));
    let needed = workload.context();
    match options.context {
        ContextSize::Exactly(context) if context < needed => {
            let error = Error::usage(format!("--ctx {context} is too small for this benchmark"));
            return Err(error.cure(format!("it needs --ctx {needed}")));
        }
        ContextSize::Exactly(_) => {}
        ContextSize::AtMost(usual) => options.context = ContextSize::Exactly(needed.max(usual)),
    }

    let model = loading::open_model(args)?;
    let plan = model.plan(&options)?;
    let mut cards = Cards::open(&options)?;
    let placement = Placement::new(&model, &plan, &cards.devices, &options)?;
    let limits = Limits::measure(&model, &placement, placement.main_gpu(&mut cards))?;
    let mut engine = Engine::load_on(cards, Arc::clone(&model), &options)?;
    engine.leave_census_alone();
    let tests = workload.run(&mut engine)?;
    report::profile(&mut engine);
    let summary = Summary { engine: &engine, plan: &plan, limits, tests };
    let out = &mut stdout().lock();
    Ok(if args.has(JSON) { writeln!(out, "{}", summary.json()) } else { summary.write(out) }?)
}

fn replay(args: &Args, path: &Path) -> Result<()> {
    args.within(CACHE_SHARE, 0.0..=1.0)?;
    let share: f64 = args.required(CACHE_SHARE)?;
    let trace = Trace::parse(&common::read_text(path)?).context(|| path.display())?;
    let (tokens, layers, experts) = (trace.tokens(), trace.layers, trace.experts);
    let (hit_rate, out) = (trace.hit_rate(share), &mut stdout().lock());
    if args.has(JSON) {
        let result = object! {"tokens": tokens, "cache_share": share, "hit_rate": hit_rate};
        return Ok(writeln!(out, "{result}")?);
    }
    writeln!(out, "{tokens} tokens, {layers} layers of {experts} experts, cache share {share}")?;
    Ok(writeln!(out, "hit rate {:.1}%", hit_rate * 100.0)?)
}
