//! Settings and input that several commands share.

use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use super::{Args, Setting};
use crate::error::{Context, Result, ensure, note};
use crate::sys::files::unread_bytes;
use crate::util::{Size, decode_text, exact_text};

pub const MODEL: Setting = Setting::value(
    "--model",
    "FILE",
    "The GGUF model, any shard of a split one, or OWNER/REPO[:QUANT] on Hugging Face",
)
.short("-m")
.also("-hf -hfr --hf-repo");
pub const PROMPT: Setting = Setting::value("--prompt", "TEXT", "The prompt").short("-p");
pub const PROMPT_FILE: Setting =
    Setting::value("--file", "FILE", "Read the prompt from a file; - is stdin").short("-f");
pub const ESCAPE: Setting =
    Setting::switch("--escape", "Read \\n, \\t and their like in -p as what they stand for")
        .short("-e");
pub const BOS: Setting =
    Setting::switch("--bos", "Start with the BOS token, whatever the model says");
pub const NO_BOS: Setting = Setting::switch("--no-bos", "Do not add the BOS token");
pub const JSON: Setting = Setting::switch("--json", "Print the result and statistics as JSON");
pub const THREADS: Setting =
    Setting::value("--threads", "N", "Worker threads (default: one for each core)")
        .short("-t")
        .automatic("-1")
        .variable("PULSAR_THREADS");

/// Far more than any context holds, and little enough to refuse a model given by mistake.
const MAX_TEXT_BYTES: u64 = 64 << 20;

pub fn threads(args: &Args) -> Result<Option<usize>> {
    args.within(THREADS, 1..=1024)
}

/// The choice of `--bos` or `--no-bos`; without either, the model decides.
pub fn add_bos(args: &Args) -> Result<Option<bool>> {
    args.at_most_one(&[BOS, NO_BOS])?;
    Ok((args.has(BOS) || args.has(NO_BOS)).then(|| args.has(BOS)))
}

/// The text of `-p` or `-f`. A file reads the same with either kind of line ending.
pub fn prompt_text(args: &Args) -> Result<Option<String>> {
    args.at_most_one(&[PROMPT, PROMPT_FILE])?;
    match args.get::<PathBuf>(PROMPT_FILE)? {
        Some(path) => read_lines(&path).map(Some),
        None if args.has(ESCAPE) => Ok(args.get::<String>(PROMPT)?.as_deref().map(unescaped)),
        None => args.get(PROMPT),
    }
}

/// With `-p`, stdin may belong to the caller's loop or never close, so it is not read. Call this
/// late, when a pipe's writer has had time to start.
pub fn note_unread_stdin(args: &Args) {
    let has_data = || unread_bytes(stdin().as_fd()).is_some_and(|bytes| bytes > 0);
    if args.has(PROMPT) && !stdin().is_terminal() && has_data() {
        note!("note: with -p, stdin is not read; to use it, pipe the whole prompt and give -f -");
    }
}

fn unescaped(text: &str) -> String {
    let escapes = [("\\n", "\n"), ("\\r", "\r"), ("\\t", "\t"), ("\\'", "'"), ("\\\"", "\"")];
    let unescape = |part: &str| {
        escapes.iter().fold(part.to_owned(), |part, (escape, meant)| part.replace(escape, meant))
    };
    Vec::from_iter(text.split("\\\\").map(unescape)).join("\\")
}

/// [`read_text`], with either kind of line ending read as a line feed.
pub fn read_lines(path: &Path) -> Result<String> {
    read_text(path).map(without_carriage_returns)
}

/// In place, as the text may be large.
fn without_carriage_returns(text: String) -> String {
    let (mut bytes, mut kept) = (text.into_bytes(), 0);
    for at in 0..bytes.len() {
        if !bytes[at..].starts_with(b"\r\n") {
            bytes[kept] = bytes[at];
            kept += 1;
        }
    }
    bytes.truncate(kept);
    String::from_utf8(bytes).expect("only whole characters were dropped")
}

/// Reads a UTF-8 or UTF-16 file, or stdin for `-`, without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    read_decoded(path, decode_text)
}

/// Reads UTF-8 byte for byte.
pub fn read_exact_text(path: &Path) -> Result<String> {
    read_decoded(path, exact_text)
}

fn read_decoded(path: &Path, decode: fn(Vec<u8>) -> Result<String>) -> Result<String> {
    let read = || {
        let source: Box<dyn Read> =
            if path == Path::new("-") { Box::new(stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        let length = source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)? as u64;
        ensure!(length <= MAX_TEXT_BYTES, "it is over the limit of {}", Size(MAX_TEXT_BYTES));
        decode(bytes)
    };
    read().context(|| format!("cannot read {}", path.display()))
}
