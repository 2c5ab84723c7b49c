//! `pulsar tokenize`: the ids that a model reads for a text.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use super::common::{self, BOS, JSON, MODEL, NO_BOS, PROMPT, PROMPT_FILE};
use super::{Args, Command, Group};
use crate::console::stdout;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::json::{Value, object};
use crate::tokenizer::Tokenizer;

pub const COMMAND: Command = Command {
    name: "tokenize",
    usage: "-m FILE (-p TEXT | -f FILE) [options]",
    summary: "Print the token ids of a text",
    groups: &[Group {
        title: "Tokenizing",
        settings: &[MODEL, PROMPT, PROMPT_FILE, BOS, NO_BOS, JSON],
    }],
    operand: Some(PROMPT),
    run,
};

fn run(args: &Args) -> Result<()> {
    args.required::<PathBuf>(MODEL)?;
    let add_bos = common::add_bos(args)?;
    args.at_most_one(&[PROMPT, PROMPT_FILE])?;
    let text = match args.get::<PathBuf>(PROMPT_FILE)? {
        Some(path) => common::read_exact_text(&path)?,
        None => args.required(PROMPT)?,
    };
    let tokenizer = Tokenizer::new(&Gguf::open_headers(&super::pull::model_path(args)?)?.metadata)?;
    let tokens = tokenizer.encode_prompt(&text, add_bos);

    let mut out = BufWriter::new(stdout().lock());
    if args.has(JSON) {
        let piece = |&token| String::from_utf8_lossy(tokenizer.bytes(token)).into_owned();
        let pieces: Value = tokens.iter().map(piece).collect();
        writeln!(out, "{}", object! {"tokens": tokens, "pieces": pieces})?;
    } else {
        writeln!(out, "{}", tokens.iter().map(u32::to_string).collect::<Vec<_>>().join(","))?;
    }
    Ok(out.flush()?)
}
