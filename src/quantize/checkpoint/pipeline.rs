//! What `tokenizer.json` does to a text before merging. A GGUF only names such a pipeline, so each
//! step is held to one that has a name.

use super::config::unsupported;
use crate::error::{Error, Result};
use crate::json::Value;

const APOS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const SPACE_MARK: &str = "▁";

#[derive(Clone, Copy, PartialEq)]
pub enum Algorithm {
    /// With the value of `tokenizer.ggml.pre`.
    ByteLevel(&'static str),
    /// With Metaspace's `prepend_scheme`, or `None` where a normalizer puts a space before every text.
    SentencePiece(Option<&'static str>),
}

pub struct Pipeline {
    pub algorithm: Algorithm,
    pub nfc: bool,
    /// Whether a normalizer rewrites spaces, and so the added tokens that are `normalized`.
    pub normalizes_spaces: bool,
}

impl Pipeline {
    /// `class` is the `tokenizer_class`, which says how transformers applies `settings`.
    pub fn read(json: &Value, settings: &Value, class: &str) -> Result<Self> {
        let model = &json["model"];
        if model["merges"].is_null() || model["type"].as_str().is_some_and(|kind| kind != "BPE") {
            return Err(refusal("only BPE tokenizers are supported".into()));
        }
        for key in ["dropout", "continuing_subword_prefix", "end_of_word_suffix"] {
            let value = &model[key];
            if !(value.is_null() || value.as_str() == Some("") || value.as_f64() == Some(0.0)) {
                return Err(unsupported(model, key));
            }
        }
        let splits = steps(&json["pre_tokenizer"], "pretokenizers");
        let is_byte_level = splits.last().is_some_and(|step| kind(step) == "ByteLevel");
        let (mut nfc, mut prepends, mut replaces) = (false, false, false);
        for step in steps(&json["normalizer"], "normalizers") {
            let is = |value: &Value, text| !is_byte_level && value.as_str() == Some(text);
            match kind(step) {
                "NFC" => nfc = true,
                "Prepend" if is(&step["prepend"], SPACE_MARK) && !prepends => prepends = true,
                "Replace"
                    if is(&step["pattern"]["String"], " ") && is(&step["content"], SPACE_MARK) =>
                {
                    replaces = true;
                }
                _ => {
                    return Err(refusal(format!(
                        "the normalizer {} is not supported",
                        brief(step)
                    )));
                }
            }
        }
        if is_byte_level {
            let takes_setting =
                ["GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"].contains(&class);
            if takes_setting && is_set(settings, "add_prefix_space") {
                return Err(unsupported(settings, "add_prefix_space"));
            }
            let algorithm = Algorithm::ByteLevel(split_name(&splits, model)?);
            return Ok(Self { algorithm, nfc, normalizes_spaces: false });
        }

        if !is_set(model, "byte_fallback") {
            return Err(refusal("a tokenizer needs ByteLevel or byte_fallback".into()));
        } else if is_set(model, "ignore_merges") {
            return Err(unsupported(model, "ignore_merges"));
        }
        let mut scheme = match splits[..] {
            [step] if kind(step) == "Metaspace" => Some(prepend_scheme(step, model)?),
            // After `Replace` there is no space left to split at.
            [step] if replaces && step["pattern"]["String"].as_str() == Some(" ") => Some("never"),
            [] if replaces || class == "LlamaTokenizer" => Some("never"),
            _ => return Err(unknown_split(&splits)),
        };
        // This class builds its own pipeline, from two settings.
        if class == "LlamaTokenizer" {
            let usual = if is_set(settings, "legacy") { "always" } else { "first" };
            let is_off = settings["add_prefix_space"].as_bool() == Some(false);
            (scheme, nfc) = (Some(if is_off { "never" } else { usual }), false);
            (prepends, replaces) = (false, false);
        }
        let algorithm = Algorithm::SentencePiece(scheme.filter(|_| !prepends));
        Ok(Self { algorithm, nfc, normalizes_spaces: prepends || replaces })
    }
}

fn prepend_scheme(step: &Value, model: &Value) -> Result<&'static str> {
    if step["replacement"].as_str() != Some(SPACE_MARK) {
        return Err(unsupported(step, "replacement"));
    }
    // Cutting before each space changes nothing unless a token reaches across one.
    let crosses = |token: &str| token.rfind(SPACE_MARK).is_some_and(|at| at > 0);
    if step["split"].as_bool() != Some(false)
        && model["vocab"].members().iter().any(|(token, _)| crosses(token))
    {
        return Err(refusal("Metaspace with split = true is not supported".into()));
    }
    match step["prepend_scheme"].as_str() {
        _ if step["add_prefix_space"].as_bool() == Some(false) => Ok("never"),
        None | Some("always") => Ok("always"),
        Some("first") => Ok("first"),
        Some("never") => Ok("never"),
        Some(_) => Err(unsupported(step, "prepend_scheme")),
    }
}

fn split_name(splits: &[&Value], model: &Value) -> Result<&'static str> {
    let mut patterns = Vec::new();
    for &step in splits {
        let (key, is_usual) = match kind(step) {
            "ByteLevel" => ("add_prefix_space", !is_set(step, "add_prefix_space")),
            "Digits" => ("individual_digits", is_set(step, "individual_digits")),
            // These patterns match all of a text, so keeping only the matches is the same.
            "Split" if is_set(step, "invert") => {
                ("invert", step["behavior"].as_str() == Some("Removed"))
            }
            "Split" => ("behavior", step["behavior"].as_str().is_none_or(|it| it == "Isolated")),
            _ => return Err(unknown_split(splits)),
        };
        if !is_usual {
            return Err(unsupported(step, key));
        } else if step["use_regex"].as_bool() != Some(false) {
            patterns.push(step["pattern"]["Regex"].as_str().unwrap_or(kind(step)));
        }
    }
    let plain = |digits| {
        format!(r"{APOS}|{LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACE}")
    };
    let cased = |apos: &str, digits| {
        let word = format!("{LEAD}{UPPER}*{LOWER}+{apos}|{LEAD}{UPPER}+{LOWER}*{apos}");
        format!(r"{word}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACE}")
    };
    // Without `ignore_merges`, and with it.
    let names = match patterns[..] {
        ["ByteLevel"] => [Some("gpt-2"), None],
        ["Digits", "ByteLevel"] => [Some("smollm"), None],
        [only] if only == plain("") => [Some("qwen2"), None],
        [only] if only == plain("{1,3}") => [Some("dbrx"), Some("llama-bpe")],
        [only] if only == cased("", "") => [None, Some("tekken")],
        [only] if only == cased(&format!("{APOS}?"), "{1,3}") => [Some("gpt-4o"), Some("inkling2")],
        _ => return Err(unknown_split(splits)),
    };
    let name = names[usize::from(is_set(model, "ignore_merges"))];
    name.ok_or_else(|| unsupported(model, "ignore_merges"))
}

/// The steps of a stage that may be one step, sequences of them under `key`, or null.
pub fn steps<'a>(stage: &'a Value, key: &str) -> Vec<&'a Value> {
    match stage[key].as_array() {
        Some(sequence) => sequence.iter().flat_map(|step| steps(step, key)).collect(),
        None => Vec::from_iter((!stage.is_null()).then_some(stage)),
    }
}

pub fn kind(step: &Value) -> &str {
    step["type"].as_str().unwrap_or("")
}

pub fn is_set(json: &Value, key: &str) -> bool {
    json[key].as_bool() == Some(true)
}

/// A step's type and pattern. Some steps hold whole tables besides.
fn brief(step: &Value) -> String {
    match &step["pattern"] {
        Value::Null => step["type"].to_string(),
        pattern => format!("{} {pattern}", step["type"]),
    }
}

fn unknown_split(splits: &[&Value]) -> Error {
    let splits: Vec<String> = splits.iter().map(|step| brief(step)).collect();
    refusal(format!("the pre_tokenizer [{}] is not a known one", splits.join(", ")))
}

pub fn refusal(cause: String) -> Error {
    Error::new(cause).cure("start from a bf16 GGUF of this model")
}
