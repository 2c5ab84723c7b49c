//! `config.json`, and the GGUF keys that follow from it.

use super::family::Family;
use super::pipeline::{is_set, refusal};
use super::rope::Rope;
use crate::error::{Error, Result, ensure, fail};
use crate::gguf::{self, Metadata};
use crate::json::Value;

/// Bounds every width and count, and so keeps their products from overflowing.
const MAX_COUNT: usize = 1 << 20;

pub struct Config {
    /// With the family's defaults for absent keys.
    pub json: Value,
    pub family: &'static Family,
    pub architecture: &'static str,
    pub layers: usize,
    pub width: usize,
    pub vocabulary: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_width: usize,
    /// Of the dense feed-forward network, or of one expert.
    pub ffn_width: usize,
    /// 0 in a dense model.
    pub experts: usize,
    pub shared_width: usize,
}

impl Config {
    pub fn parse(given: Value) -> Result<Self> {
        let family = Family::of(&given)?;
        let (architecture, defaults) = (family.architecture, family.defaults());
        // A family without a default for such a key does not read it.
        let [has_experts, has_shared] = ["num_local_experts", "shared_intermediate_size"]
            .map(|key| defaults.get(key).is_some());
        let experts = optional(&given, "num_local_experts")?.or(optional(&given, "num_experts")?);
        let mut whole = given;
        for (key, value) in defaults.members() {
            if whole.get(key).is_none() {
                whole.set(key, value.clone());
            }
        }
        let json = &whole;
        refuse_variants(json)?;
        let (width, heads) = (count(json, "hidden_size")?, count(json, "num_attention_heads")?);
        let experts = experts.or(optional(json, "num_local_experts")?).filter(|_| has_experts);
        let shared_width = optional(json, "shared_intermediate_size")?.filter(|_| has_shared);
        let ffn_key = match architecture {
            "qwen3moe" => "moe_intermediate_size",
            _ => "intermediate_size",
        };
        let config = Self {
            family,
            architecture,
            layers: count(json, "num_hidden_layers")?,
            width,
            vocabulary: count(json, "vocab_size")?,
            heads,
            kv_heads: optional(json, "num_key_value_heads")?.unwrap_or(heads),
            head_width: optional(json, "head_dim")?.unwrap_or(width / heads),
            ffn_width: count(json, ffn_key)?,
            experts: experts.unwrap_or(0),
            shared_width: shared_width.unwrap_or(0),
            json: whole,
        };
        let head_width = config.head_width;
        let valid = (2..=1024).contains(&head_width) && head_width.is_multiple_of(2);
        ensure!(valid, "heads cannot be {head_width} wide");
        Ok(config)
    }

    pub fn metadata(&self, name: &str) -> Result<Metadata> {
        let json = &self.json;
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", self.architecture);
        metadata.set("general.type", "model");
        metadata.set("general.name", name);
        let mut counts = vec![
            ("block_count", self.layers),
            ("embedding_length", self.width),
            ("feed_forward_length", optional(json, "intermediate_size")?.unwrap_or(self.ffn_width)),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_width),
            ("attention.value_length", self.head_width),
            ("rope.dimension_count", self.head_width),
            ("vocab_size", self.vocabulary),
            ("context_length", self.context_length()?),
        ];
        if self.experts > 0 {
            counts.push(("expert_count", self.experts));
            counts.push(("expert_used_count", count(json, "num_experts_per_tok")?));
            counts.push(("expert_feed_forward_length", self.ffn_width));
        }
        if self.shared_width > 0 {
            counts.push(("expert_shared_feed_forward_length", self.shared_width));
        }
        let mut keys: Vec<(&str, gguf::Value)> =
            counts.into_iter().map(|(key, count)| (key, (count as u32).into())).collect();
        let epsilon = positive(json, "rms_norm_eps")?.unwrap_or(1e-6);
        keys.push(("attention.layer_norm_rms_epsilon", (epsilon as f32).into()));
        keys.extend(Rope::new(json)?.keys()?);
        if self.architecture == "qwen3moe" && !is_set(json, "norm_topk_prob") {
            keys.push(("expert_weights_norm", false.into()));
        }
        if self.architecture.starts_with("granite") {
            for (key, source) in [
                ("embedding_scale", "embedding_multiplier"),
                ("attention.scale", "attention_multiplier"),
                ("residual_scale", "residual_multiplier"),
                ("logit_scale", "logits_scaling"),
            ] {
                keys.push((key, (positive(json, source)?.unwrap_or(1.0) as f32).into()));
            }
        }
        for (key, value) in keys {
            metadata.set(&format!("{}.{key}", self.architecture), value);
        }
        Ok(metadata)
    }

    /// These GGUFs have no windows, so they match a model that has only as far as the window goes.
    fn context_length(&self) -> Result<usize> {
        let json = &self.json;
        // Qwen's is idle without `use_sliding_window`, which is refused.
        let slides = self.architecture != "qwen3moe";
        let windows =
            ["attention_chunk_size"].into_iter().chain(slides.then_some("sliding_window"));
        let trained = context(json, "max_position_embeddings")?;
        windows
            .filter(|&key| !json[key].is_null())
            .try_fold(trained, |least, key| Ok(least.min(context(json, key)?)))
    }
}

/// Settings that a GGUF of these architectures cannot express, and would silently get wrong.
fn refuse_variants(json: &Value) -> Result<()> {
    if !json["quantization_config"].is_null() {
        let error = Error::new("the checkpoint is already quantized");
        return Err(error.cure("use the model's bf16 release"));
    }
    let is_attention =
        |kind: &Value| matches!(kind.as_str(), Some("full_attention" | "sliding_attention"));
    let variants = [
        ("hidden_act", !matches!(json["hidden_act"].as_str(), None | Some("silu" | "swish"))),
        ("mlp_only_layers", !json["mlp_only_layers"].items().is_empty()),
        ("decoder_sparse_step", json["decoder_sparse_step"].as_i64().is_some_and(|step| step != 1)),
        ("use_sliding_window", is_set(json, "use_sliding_window")),
        ("layer_types", !json["layer_types"].items().iter().all(is_attention)),
        ("per_layer_config", !json["per_layer_config"].members().is_empty()),
        ("is_causal", json["is_causal"].as_bool() == Some(false)),
    ];
    match variants.into_iter().find(|&(_, present)| present) {
        Some((key, _)) => Err(unsupported(json, key)),
        None => Ok(()),
    }
}

pub fn unsupported(json: &Value, key: &str) -> Error {
    refusal(format!("{key} = {} is not supported", json[key]))
}

/// 0 counts as absent.
fn optional(json: &Value, key: &str) -> Result<Option<usize>> {
    match json[key].as_usize() {
        Some(count @ 0..=MAX_COUNT) => Ok(Some(count).filter(|&count| count > 0)),
        _ if json[key].is_null() => Ok(None),
        _ => fail!("{key} must be a whole number up to {MAX_COUNT}"),
    }
}

fn count(json: &Value, key: &str) -> Result<usize> {
    optional(json, key)?.ok_or_else(|| Error::new(format!("{key} is missing or 0")))
}

pub fn context(json: &Value, key: &str) -> Result<usize> {
    let tokens = json[key].as_usize().filter(|tokens| (1..=u32::MAX as usize).contains(tokens));
    tokens.ok_or_else(|| Error::new(format!("{key} must be a number of tokens")))
}

pub fn positive(json: &Value, key: &str) -> Result<Option<f64>> {
    match json[key].as_f64() {
        Some(number) if number > 0.0 => Ok(Some(number)),
        _ if json[key].is_null() => Ok(None),
        _ => fail!("{key} must be a number above 0"),
    }
}
