//! The tokenizer's files, the chat template and the sampling defaults, as GGUF keys.

use std::collections::HashMap;
use std::path::Path;

use super::config::Config;
use super::{read_json, read_text};
use crate::error::{Context, Error, Result, ensure, fail};
use crate::gguf::{Metadata, Strings};
use crate::json::Value;

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// A GGUF names its split pattern instead of holding it. These two differ only in their digits.
const SPLIT_START: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}";
const SPLIT_END: &str = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub fn describe(folder: &Path, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let tokenizer = read_json(folder, "tokenizer.json")?;
    if tokenizer.is_null() {
        let error = Error::new(format!("{} has no tokenizer.json", folder.display()));
        return Err(error.cure("download it from the same repository as the weights"));
    }
    let settings = read_json(folder, "tokenizer_config.json")?;
    let generation = read_json(folder, "generation_config.json")?;
    let special = read_json(folder, "special_tokens_map.json")?;
    let tokens = describe_vocabulary(&tokenizer, config, metadata)
        .context(|| folder.join("tokenizer.json").display().to_string())?;

    let in_range = |id: &Value| id.as_usize().filter(|&id| id < tokens.len());
    let id_of = |role: &str| {
        let named = [&settings, &special].into_iter().find_map(|file| {
            let token = &file[format!("{role}_token").as_str()];
            let text = token.as_str().or(token["content"].as_str())?;
            tokens.iter().position(|token| token == text.as_bytes())
        });
        let numbered = &config.json[format!("{role}_token_id").as_str()];
        named.or(in_range(numbered)).or(in_range(&numbered[0]))
    };
    let ends = [&generation, config.json].map(|file| &file["eos_token_id"]);
    let ends = ends.into_iter().find(|ends| !ends.is_null()).unwrap_or(&Value::Null);
    let mut ends =
        ends.as_array().unwrap_or(std::slice::from_ref(ends)).iter().filter_map(in_range);
    let mut other_end = || ends.find(|&id| Some(id) != id_of("eos"));
    for (key, id) in [
        ("bos", id_of("bos")),
        ("eos", id_of("eos")),
        ("eot", other_end()),
        ("eom", other_end()),
        ("unknown", id_of("unk")),
        ("padding", id_of("pad")),
    ] {
        if let Some(id) = id {
            metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id as u32);
        }
    }
    let template_adds_bos = steps(&tokenizer["post_processor"], "processors")
        .any(|step| !step["single"][0]["SpecialToken"].is_null());
    let add_bos = template_adds_bos || settings["add_bos_token"].as_bool() == Some(true);
    metadata.set("tokenizer.ggml.add_bos_token", add_bos && id_of("bos").is_some());
    if let Some(template) = chat_template(folder, &settings)? {
        metadata.set("tokenizer.chat_template", template.as_str());
    }
    describe_sampling(&generation, metadata);
    Ok(())
}

/// Returns the tokens.
fn describe_vocabulary(json: &Value, config: &Config, metadata: &mut Metadata) -> Result<Strings> {
    let model = &json["model"];
    ensure!(!model["merges"].is_null(), "only BPE tokenizers are supported");
    let sentence_piece = model["byte_fallback"].as_bool() == Some(true);
    let mut entries: Vec<Option<(&str, i32)>> = vec![None; config.vocabulary];
    let plain = model["vocab"].members().iter().map(|(text, id)| {
        let is_byte = sentence_piece && text.len() == 6 && text.starts_with("<0x");
        (text.as_str(), id, if is_byte { BYTE } else { NORMAL })
    });
    let added = json["added_tokens"].items().iter().map(|token| {
        let text = token["content"].as_str().unwrap_or("");
        let marked = text.starts_with("<|") && text.ends_with("|>");
        let special = marked || token["special"].as_bool() == Some(true);
        (text, &token["id"], if special { CONTROL } else { USER_DEFINED })
    });
    for (text, id, kind) in plain.chain(added) {
        let Some(entry) = id.as_usize().and_then(|id| entries.get_mut(id)) else {
            fail!("token {text:?} has the id {id}, but vocab_size is {}", config.vocabulary);
        };
        *entry = Some((text, kind));
    }
    let text =
        |id: usize| entries[id].map_or_else(|| format!("[PAD{id}]"), |(text, _)| text.into());
    let tokens: Strings = (0..entries.len()).map(text).collect();
    let kinds: Vec<i32> =
        entries.iter().map(|entry| entry.map_or(UNUSED, |(_, kind)| kind)).collect();
    let merges = model["merges"].items().iter().map(|merge| match merge.as_str() {
        Some(joined) => joined.split_once(' '),
        None => merge[0].as_str().zip(merge[1].as_str()),
    });
    let Some(merges) = merges.collect::<Option<Vec<_>>>() else { fail!("a merge is not a pair") };

    if sentence_piece {
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.scores", scores(&tokens, &merges));
    } else {
        let merges: Strings =
            merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", split_name(json, config)?);
        metadata.set("tokenizer.ggml.merges", merges);
    }
    metadata.set("tokenizer.ggml.tokens", tokens.clone());
    metadata.set("tokenizer.ggml.token_type", kinds);
    metadata.set("tokenizer.ggml.add_space_prefix", sentence_piece);
    if steps(&json["normalizer"], "normalizers").any(|step| step["type"].as_str() == Some("NFC")) {
        metadata.set("tokenizer.ggml.normalizer.nfc", true);
    }
    Ok(tokens)
}

/// SentencePiece makes the token of the highest score first, so an earlier merge scores higher.
fn scores(tokens: &Strings, merges: &[(&str, &str)]) -> Vec<f32> {
    let joined = merges.iter().map(|(left, right)| [*left, right].concat().into_bytes());
    let ranks: HashMap<Vec<u8>, usize> = joined.zip(0..merges.len()).rev().collect();
    tokens.iter().map(|token| -(*ranks.get(token).unwrap_or(&merges.len()) as f32)).collect()
}

/// The steps of a stage that may be one step, a sequence under `key`, or null.
fn steps<'a>(stage: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    let steps = stage[key].as_array().unwrap_or(std::slice::from_ref(stage));
    steps.iter().filter(|step| !step.is_null())
}

fn split_name(json: &Value, config: &Config) -> Result<&'static str> {
    let splits =
        steps(&json["pre_tokenizer"], "pretokenizers").filter_map(|step| {
            match step["type"].as_str() {
                Some("ByteLevel") if step["use_regex"].as_bool() == Some(false) => None,
                Some("Split") => step["pattern"]["Regex"].as_str().or(Some("Split")),
                kind => kind,
            }
        });
    let splits: Vec<&str> = splits.collect();
    let digits = |pattern: &'_ str| {
        Some(pattern.strip_prefix(SPLIT_START)?.strip_suffix(SPLIT_END)?.to_owned())
    };
    let whole_pieces = json["model"]["ignore_merges"].as_bool() == Some(true);
    Ok(match (&splits[..], splits.first().and_then(|first| digits(first)).as_deref()) {
        // Granite's published GGUFs go by this name.
        (["ByteLevel"], _) if config.is_granite() => "refact",
        (["ByteLevel"], _) => "gpt-2",
        (["Digits", "ByteLevel"], _) => "smollm",
        ([_], Some("")) => "qwen2",
        ([_], Some("{1,3}")) if whole_pieces => "llama-bpe",
        ([_], Some("{1,3}")) => "dbrx",
        _ => {
            let error = Error::new(format!("the pre-tokenizer {splits:?} is not a known one"));
            return Err(error.cure("start from a bf16 GGUF of this model"));
        }
    })
}

fn chat_template(folder: &Path, settings: &Value) -> Result<Option<String>> {
    let listed = &settings["chat_template"];
    let default = listed.items().iter().find(|entry| entry["name"].as_str() == Some("default"));
    let inline = default.map_or(listed, |entry| &entry["template"]).as_str();
    Ok(read_text(folder, "chat_template.jinja")?.or(inline.map(Into::into)))
}

fn describe_sampling(generation: &Value, metadata: &mut Metadata) {
    for (key, source) in [("temp", "temperature"), ("top_p", "top_p"), ("min_p", "min_p")] {
        if let Some(value) = generation[source].as_f64() {
            metadata.set(&format!("general.sampling.{key}"), value as f32);
        }
    }
    if let Some(top_k) = generation["top_k"].as_i64().and_then(|k| i32::try_from(k).ok()) {
        metadata.set("general.sampling.top_k", top_k);
    }
}
