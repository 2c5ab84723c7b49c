//! `pulsar imatrix`: collects an importance matrix from a text.

use std::path::PathBuf;

use super::common::{self, MODEL, THREADS};
use super::loading::{self, EXPERTS};
use super::{Args, Command, Group, Setting, outputs};
use crate::engine::{ContextSize, Engine, Gpu, MAX_CONTEXT, Options};
use crate::error::{Context, Result, ensure, note};
use crate::quantize::imatrix::Collected;
use crate::sys::files::write_atomically;
use crate::tokenizer::Tokenizer;
use crate::util::Size;

const TEXT: Setting =
    Setting::value("--file", "FILE", "The calibration text; - is stdin").short("-f");
const OUTPUT: Setting = Setting::value(
    "--output",
    "FILE",
    "The file to write: GGUF, or the older form if its name ends in .dat",
)
.short("-o");
const CHUNK_TOKENS: Setting =
    Setting::value("--ctx", "N", "Tokens in each chunk of the text (default: 512)").short("-c");
const CHUNKS: Setting = Setting::value("--chunks", "N", "Stop after this many chunks");

pub const COMMAND: Command = Command {
    name: "imatrix",
    usage: "-m FILE -f TEXT -o FILE [options]",
    summary: "Collect an importance matrix for quant, on the CPU",
    groups: &[
        Group { title: "Options", settings: &[MODEL, TEXT, OUTPUT, CHUNK_TOKENS, CHUNKS, THREADS] },
        EXPERTS,
    ],
    operand: None,
    run,
};

fn run(args: &Args) -> Result<()> {
    let (text_path, output): (PathBuf, PathBuf) = (args.required(TEXT)?, args.required(OUTPUT)?);
    let chunk_tokens = args.within(CHUNK_TOKENS, 2..=MAX_CONTEXT)?.unwrap_or(512);
    let most_chunks = args.within(CHUNKS, 1..=u32::MAX as usize)?.unwrap_or(usize::MAX);
    let options = loading::options(args, ContextSize::Exactly(chunk_tokens))?;
    let model = loading::open_model(args)?;
    outputs::refuse_overwriting_inputs(&output, args, &model.gguf)?;

    let mut chunks = cut(model.tokenizer()?, &common::read_lines(&text_path)?, chunk_tokens);
    ensure!(!chunks.is_empty(), "{} holds no text", text_path.display());
    chunks.truncate(most_chunks);
    let mut engine =
        Engine::load(model, &Options { gpu: Gpu::Off, reuse: Some(Size(0)), ..options })?;
    engine.leave_census_alone();

    // The file is opened first, so that a wrong path does not show only after hours.
    let collect = |out: &mut _| {
        let collected = Collected::new(engine, &chunks)?;
        note_unseen(&collected.unseen_experts());
        let dataset = text_path.file_name().unwrap_or_default().to_string_lossy();
        match output.extension() {
            Some(end) if end == "dat" => collected.write_legacy(&dataset, out),
            _ => collected.write_gguf(&dataset, out),
        }
    };
    write_atomically(&output, collect).context(|| format!("cannot make {}", output.display()))?;
    let tokens: usize = chunks.iter().map(Vec::len).sum();
    note!("wrote {} from {tokens} tokens in {} chunks", output.display(), chunks.len());
    Ok(())
}

/// Each chunk starts as a prompt would.
fn cut(tokenizer: &Tokenizer, text: &str, chunk_tokens: usize) -> Vec<Vec<u32>> {
    let start = tokenizer.encode_prompt("", None);
    let tokens = tokenizer.encode_prompt(text, Some(false));
    tokens.chunks(chunk_tokens - start.len()).map(|chunk| [&start, chunk].concat()).collect()
}

fn note_unseen(unseen: &[(usize, Vec<usize>)]) {
    let count: usize = unseen.iter().map(|(_, experts)| experts.len()).sum();
    if count > 0 {
        note!("warning: {count} experts were never seen, and will be quantized unweighted");
        for (layer, experts) in unseen {
            let numbers: Vec<_> = experts.iter().map(usize::to_string).collect();
            note!("  layer {layer}: {}", numbers.join(", "));
        }
        note!("  a longer or more varied text would reach more of them");
    }
}
