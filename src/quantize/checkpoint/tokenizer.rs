//! The tokenizer's files, the chat template and the generation settings, as GGUF keys.

use std::path::Path;

use super::config::{Config, unsupported};
use super::generation::{self, ids};
use super::pipeline::{Algorithm, Pipeline, is_set, kind, refusal, steps};
use super::vocabulary::{Vocabulary, content};
use super::{TOOL_TEMPLATE, read_json, read_text};
use crate::error::{Context, Error, Result, ensure};
use crate::gguf::Metadata;
use crate::json::Value;
use crate::tokenizer::keys;

const MAX_ROLES: usize = 256;

pub fn describe(folder: &Path, config: &Config, metadata: &mut Metadata) -> Result<()> {
    let tokenizer = read_json(folder, "tokenizer.json")?;
    if tokenizer.is_null() {
        let error = Error::new(format!("{} has no tokenizer.json", folder.display()));
        return Err(error.cure("download it from the same repository as the weights"));
    }
    let mut settings = read_json(folder, "tokenizer_config.json")?;
    let special = read_json(folder, "special_tokens_map.json")?;
    let (count, is_legacy) = (special.members().len(), settings["added_tokens_decoder"].is_null());
    ensure!(count <= MAX_ROLES, "special_tokens_map.json has {count} keys, over {MAX_ROLES}");
    for (role, token) in special.members() {
        if is_legacy || settings.get(role).is_none() {
            settings.set(role, token.clone());
        }
    }
    // Without its own file, generation is set up in config.json.
    let own = read_json(folder, "generation_config.json")?;
    let (generation, generation_file) = match own.is_null() {
        true => (&config.json, "config.json"),
        false => (&own, "generation_config.json"),
    };
    let legacy = read_json(folder, "added_tokens.json")?;
    let in_tokenizer = || format!("the tokenizer in {}", folder.display());
    let vocabulary = Vocabulary::read(&tokenizer, &settings, &legacy, config.vocabulary);
    let vocabulary = vocabulary.context(in_tokenizer)?;
    pipeline(&tokenizer, &settings, config)
        .and_then(|pipeline| vocabulary.describe(&pipeline, metadata))
        .context(in_tokenizer)?;

    let id_of = |role: &str| {
        let named = content(&settings[format!("{role}_token").as_str()]);
        let numbered = &config.json[format!("{role}_token_id").as_str()];
        named.and_then(|text| vocabulary.id(text)).or(ids(numbered, config.vocabulary).next())
    };
    let opener = opener(&tokenizer["post_processor"], &vocabulary).context(in_tokenizer)?;
    let ends = [generation, &config.json].map(|file| &file["eos_token_id"]);
    let ends = ends.into_iter().find(|ends| !ends.is_null()).unwrap_or(&Value::Null);
    let eos = id_of("eos");
    let others: Vec<u32> = ids(ends, config.vocabulary).filter(|&id| Some(id) != eos).collect();
    for (key, id) in [
        ("bos", opener.or(id_of("bos"))),
        ("eos", eos),
        ("eot", others.first().copied()),
        ("eom", others.get(1).copied()),
        ("unknown", id_of("unk")),
        ("padding", id_of("pad")),
    ] {
        if let Some(id) = id {
            metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id);
        }
    }
    if others.len() > 2 {
        metadata.set(keys::END_TOKENS, Vec::from_iter(eos.into_iter().chain(others)));
    }
    metadata.set("tokenizer.ggml.add_bos_token", opener.is_some());
    describe_templates(folder, &settings, metadata)?;
    generation::describe_limits(generation, config.vocabulary, metadata)
        .context(|| folder.join(generation_file).display().to_string())?;
    generation::describe_sampling(&own, metadata);
    Ok(())
}

fn pipeline(tokenizer: &Value, settings: &Value, config: &Config) -> Result<Pipeline> {
    let named = settings["tokenizer_class"].as_str().or(config.json["tokenizer_class"].as_str());
    // transformers heeds the class that a folder names only for these types.
    let class = match config.family.model_type {
        "llama" => named.unwrap_or(""),
        "qwen3_moe" => named.unwrap_or("Qwen2Tokenizer"),
        _ => "",
    };
    let pipeline = Pipeline::read(tokenizer, settings, class.trim_end_matches("Fast"))?;
    let is_tekken = pipeline.algorithm == Algorithm::ByteLevel("tekken");
    for (key, matters) in [("split_special_tokens", true), ("fix_mistral_regex", !is_tekken)] {
        if matters && is_set(settings, key) {
            return Err(unsupported(settings, key));
        }
    }
    Ok(pipeline)
}

/// The token that the post-processor puts before a text. `add_bos_token` has no say in this.
fn opener(processor: &Value, vocabulary: &Vocabulary) -> Result<Option<u32>> {
    let mut opener = None;
    for step in steps(processor, "processors").into_iter().filter(|step| kind(step) != "ByteLevel")
    {
        let id = |item: &Value| {
            let name = item["SpecialToken"]["id"].as_str()?;
            match step["special_tokens"][name]["ids"].items() {
                [] => vocabulary.id(name),
                [id] => id.as_usize()?.try_into().ok(),
                _ => None,
            }
        };
        match step["single"].items() {
            [text] if !text["Sequence"].is_null() => {}
            [first, text] if opener.is_none() && id(first).is_some() && id(text).is_none() => {
                opener = id(first);
            }
            _ => {
                let cause = "a post_processor that adds more than one token in front, or any after";
                return Err(refusal(format!("{cause}, is not supported")));
            }
        }
    }
    Ok(opener)
}

/// Templates in files of their own replace all those in the settings.
fn describe_templates(folder: &Path, settings: &Value, metadata: &mut Metadata) -> Result<()> {
    let mut templates =
        [read_text(folder, "chat_template.jinja")?, read_text(folder, TOOL_TEMPLATE)?];
    if templates == [None, None] {
        let inline = &settings["chat_template"];
        let named = |name: &str| {
            let listed = inline.items().iter().find(|entry| entry["name"].as_str() == Some(name));
            listed.map_or(&inline[name], |entry| &entry["template"]).as_str()
        };
        templates =
            [inline.as_str().or(named("default")), named("tool_use")].map(|it| it.map(Into::into));
    }
    let keys = ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"];
    for (key, template) in keys.into_iter().zip(templates) {
        if let Some(template) = template {
            metadata.set(key, template.as_str());
        }
    }
    Ok(())
}
