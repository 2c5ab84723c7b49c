//! `generation_config.json`: where a reply ends, what it may not hold, and how it is sampled.

use std::collections::HashSet;

use crate::error::{Error, Result};
use crate::gguf::Metadata;
use crate::json::Value;

/// Settings of `generate` that no GGUF can carry, each with the number that means off.
const UNSUPPORTED: &[(&str, f64)] = &[
    ("begin_suppress_tokens", f64::NAN),
    ("constraints", f64::NAN),
    ("dola_layers", f64::NAN),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("exponential_decay_length_penalty", f64::NAN),
    ("force_words_ids", f64::NAN),
    ("forced_bos_token_id", f64::NAN),
    ("forced_eos_token_id", f64::NAN),
    ("guidance_scale", 1.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("sequence_bias", f64::NAN),
    ("stop_strings", f64::NAN),
    ("token_healing", 0.0),
    ("top_h", f64::NAN),
    ("typical_p", 1.0),
    ("watermarking_config", f64::NAN),
];

/// One id or a list of them, without those that the vocabulary lacks.
pub fn ids(value: &Value, vocabulary: usize) -> impl Iterator<Item = u32> {
    let listed = value.as_array().unwrap_or(std::slice::from_ref(value));
    listed.iter().filter_map(Value::as_usize).filter(move |&id| id < vocabulary).map(|id| id as u32)
}

/// Carries over what binds every reply, or refuses it.
pub fn describe_limits(json: &Value, vocabulary: usize, metadata: &mut Metadata) -> Result<()> {
    let is_on = |&&(key, off): &&(&str, f64)| match &json[key] {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        value => value.as_f64() != Some(off),
    };
    let words = json["bad_words_ids"].items();
    let phrases = words.iter().any(|word| word.items().len() > 1).then_some("bad_words_ids");
    if let Some(key) = UNSUPPORTED.iter().find(is_on).map(|&(key, _)| key).or(phrases) {
        let error = Error::new(format!("{key} = {} is not supported", json[key]));
        return Err(error.cure("delete that key, to convert the model without it"));
    }
    // transformers never takes an end token for a bad word.
    let ends: HashSet<u32> = ids(&json["eos_token_id"], vocabulary).collect();
    let words = words.iter().flat_map(|word| ids(word, vocabulary)).filter(|id| !ends.contains(id));
    let suppressed = ids(&json["suppress_tokens"], vocabulary).chain(words);
    let suppressed: Vec<i32> = suppressed.map(|id| id as i32).collect();
    if !suppressed.is_empty() {
        metadata.set("tokenizer.ggml.suppress_tokens", suppressed);
    }
    Ok(())
}

pub fn describe_sampling(json: &Value, metadata: &mut Metadata) {
    let greedy = (json["do_sample"].as_bool() == Some(false)).then_some(0.0);
    for (key, value) in [
        ("temp", greedy.or(json["temperature"].as_f64())),
        ("top_p", json["top_p"].as_f64()),
        ("min_p", json["min_p"].as_f64()),
        ("penalty_repeat", json["repetition_penalty"].as_f64().filter(|&penalty| penalty != 1.0)),
    ] {
        if let Some(value) = value {
            metadata.set(&format!("general.sampling.{key}"), value as f32);
        }
    }
    if let Some(top_k) = json["top_k"].as_i64().and_then(|k| i32::try_from(k).ok()) {
        metadata.set("general.sampling.top_k", top_k);
    }
}
