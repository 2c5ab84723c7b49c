//! `pulsar quant`: converts and quantizes a model.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::common::{self, THREADS};
use super::tensor_table::write_dry_run;
use super::{Args, Command, Group, Setting};
use crate::error::{Error, Result, note};
use crate::formats::{ENCODABLE, Format};
use crate::quantize::imatrix::Imatrix;
use crate::quantize::{Conversion, Fetcher, Recipe, Rule};
use crate::sys::workers::Workers;
use crate::util::Size;

const INPUT: Setting = Setting::value(
    "--input",
    "SOURCE",
    "An f32, f16 or bf16 GGUF, any shard of one, or a safetensors folder",
)
.short("-i");
pub const OUTPUT: Setting = Setting::value("--output", "FILE", "The file to write").short("-o");
pub const MAP: Setting = Setting::value(
    "--map",
    "PATTERN=TYPE",
    "The type of tensors whose name contains PATTERN, or starts with ^PATTERN. Repeat it, or \
     separate rules by commas; the first match wins",
);
const DEFAULT: Setting = Setting::value(
    "--default",
    "TYPE",
    "The type of other matrices: f32, f16, bf16, q8_0 (default), q5_0, q4_0, q6_K, q5_K, q4_K, \
     q3_K, q2_K or iq2_xxs",
);
const IMATRIX: Setting = Setting::value(
    "--imatrix",
    "FILE",
    "An importance matrix, GGUF or .dat. It improves types below q8_0, and iq2_xxs needs it",
);
const ALLOW_REQUANTIZE: Setting =
    Setting::switch("--allow-requantize", "Accept a quantized source, at a cost in quality");
pub const DRY_RUN: Setting = Setting::switch("--dry-run", "Print the sizes and write nothing");
const FETCH_CMD: Setting = Setting::value(
    "--fetch-cmd",
    "COMMAND",
    "Run this for each shard that is missing or damaged, with {} as the path to save it at",
);
const DELETE_SHARDS: Setting =
    Setting::switch("--delete-shards", "Delete each source shard once it is durably converted");

pub const COMMAND: Command = Command {
    name: "quant",
    usage: "-i SOURCE -o FILE [--map PATTERN=TYPE] [--default TYPE] [options]",
    summary: "Convert or quantize a model; run it again to resume",
    groups: &[
        Group { title: "Files", settings: &[INPUT, OUTPUT, DRY_RUN, THREADS] },
        Group { title: "Recipe", settings: &[MAP, DEFAULT, IMATRIX, ALLOW_REQUANTIZE] },
        Group { title: "A source larger than the disk", settings: &[FETCH_CMD, DELETE_SHARDS] },
    ],
    operand: None,
    run,
};

fn run(args: &Args) -> Result<()> {
    let input = args.required(INPUT)?;
    let default = args.get_with(DEFAULT, |text| format(text, ENCODABLE))?;
    let recipe =
        Recipe { rules: rules(args, ENCODABLE)?, default: default.unwrap_or(Format::Q8_0) };
    let output: Option<PathBuf> =
        if args.has(DRY_RUN) { None } else { Some(args.required(OUTPUT)?) };
    let imatrix = args.get::<PathBuf>(IMATRIX)?;
    if recipe.uses(Format::Iq2Xxs) && imatrix.is_none() && output.is_some() {
        let error = Error::usage("iq2_xxs needs an importance matrix");
        return Err(error.cure("add --imatrix FILE (pulsar imatrix makes one), or use q2_K"));
    }
    let conversion = Conversion {
        input,
        recipe,
        imatrix: imatrix.as_deref().map(Imatrix::open).transpose()?,
        allow_requantize: args.has(ALLOW_REQUANTIZE),
        fetcher: args.get::<String>(FETCH_CMD)?.as_deref().map(Fetcher::new),
        delete_shards: args.has(DELETE_SHARDS),
        threads: threads(args)?,
    };
    let Some(output) = output else {
        let (tensors, file_bytes) = conversion.dry_run()?;
        return Ok(write_dry_run(&tensors, file_bytes)?);
    };
    let started = Instant::now();
    let file_bytes = conversion.run(&output)?;
    note_written(&output, file_bytes, started);
    Ok(())
}

/// Encoding gains from every hardware thread, unlike inference.
pub fn threads(args: &Args) -> Result<usize> {
    let all = || std::thread::available_parallelism().map_or(Workers::default_count(), usize::from);
    Ok(common::threads(args)?.unwrap_or_else(all))
}

pub fn note_written(path: &Path, file_bytes: u64, started: Instant) {
    let seconds = started.elapsed().as_secs_f64();
    note!("wrote {}: {} in {seconds:.1} s", path.display(), Size(file_bytes));
}

/// Fails with what was expected.
pub fn format(text: &OsStr, allowed: &[Format]) -> Result<Format, String> {
    let format = Format::from_name(text.to_string_lossy().trim());
    format.filter(|format| allowed.contains(format)).ok_or_else(|| {
        let names: Vec<_> = allowed.iter().map(|format| format.name()).collect();
        format!("one of {}", names.join(", "))
    })
}

pub fn rules(args: &Args, allowed: &[Format]) -> Result<Vec<Rule>> {
    let parse = |rule: &str| {
        let wrong = |expected| Error::usage(format!("--map takes {expected}, not '{rule}'"));
        let (pattern, name) = rule
            .split_once('=')
            .filter(|(pattern, _)| !pattern.trim().is_empty())
            .ok_or_else(|| wrong("PATTERN=TYPE, such as _exps.=q2_K".into()))?;
        let format = format(name.as_ref(), allowed)
            .map_err(|expected| wrong(format!("as its TYPE {expected}")))?;
        Ok(Rule { pattern: pattern.trim().into(), format })
    };
    let lists = args.all::<String>(MAP)?;
    lists.iter().flat_map(|list| list.trim().trim_end_matches(',').split(',')).map(parse).collect()
}
