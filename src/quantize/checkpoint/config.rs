//! `config.json`, and the GGUF keys that follow from it.

use std::f64::consts::TAU;

use crate::error::{Error, Result, ensure, fail};
use crate::gguf::{self, Metadata};
use crate::json::Value;

/// Bounds every width and count, and so keeps their products from overflowing.
const MAX_COUNT: usize = 1 << 20;

/// `model_type`, the class in `architectures`, and the GGUF architecture.
const MODEL_TYPES: &[(&str, &str, &str)] = &[
    ("llama", "LlamaForCausalLM", "llama"),
    ("mistral", "MistralForCausalLM", "llama"),
    ("mixtral", "MixtralForCausalLM", "llama"),
    ("granite", "GraniteForCausalLM", "granite"),
    ("granitemoe", "GraniteMoeForCausalLM", "granitemoe"),
    ("granitemoeshared", "GraniteMoeSharedForCausalLM", "granitemoe"),
    ("qwen3_moe", "Qwen3MoeForCausalLM", "qwen3moe"),
];

pub struct Config<'a> {
    pub json: &'a Value,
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

impl<'a> Config<'a> {
    pub fn parse(json: &'a Value) -> Result<Self> {
        let architecture = architecture(json)?;
        refuse_variants(json)?;
        let (width, heads) = (count(json, "hidden_size")?, count(json, "num_attention_heads")?);
        let experts = optional(json, "num_local_experts")?.or(optional(json, "num_experts")?);
        let ffn_key = match architecture {
            "qwen3moe" => "moe_intermediate_size",
            _ => "intermediate_size",
        };
        let config = Self {
            json,
            architecture,
            layers: count(json, "num_hidden_layers")?,
            width,
            vocabulary: count(json, "vocab_size")?,
            heads,
            kv_heads: optional(json, "num_key_value_heads")?.unwrap_or(heads),
            head_width: optional(json, "head_dim")?.unwrap_or(width / heads),
            ffn_width: count(json, ffn_key)?,
            experts: experts.unwrap_or(0),
            shared_width: optional(json, "shared_intermediate_size")?.unwrap_or(0),
        };
        let head_width = config.head_width;
        let valid = (2..=1024).contains(&head_width) && head_width.is_multiple_of(2);
        ensure!(valid, "heads cannot be {head_width} wide");
        Ok(config)
    }

    pub fn is_granite(&self) -> bool {
        self.architecture.starts_with("granite")
    }

    pub fn metadata(&self, name: &str) -> Result<Metadata> {
        let json = self.json;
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
        keys.push(("rope.freq_base", (self.rope_base()? as f32).into()));
        keys.extend(self.rope_scaling_keys()?);
        if self.is_granite() {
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

    /// A `llama` GGUF has no sliding window, so it matches Mistral only as far as the window goes.
    fn context_length(&self) -> Result<usize> {
        let trained = context(self.json, "max_position_embeddings")?;
        if self.architecture != "llama" || self.json["sliding_window"].is_null() {
            return Ok(trained);
        }
        Ok(trained.min(context(self.json, "sliding_window")?))
    }

    /// Newer files move `rope_theta` and `rope_scaling` into `rope_parameters`.
    fn rope(&self) -> &Value {
        let scaling = &self.json["rope_scaling"];
        if scaling.is_null() { &self.json["rope_parameters"] } else { scaling }
    }

    fn rope_base(&self) -> Result<f64> {
        let nested = positive(&self.json["rope_parameters"], "rope_theta")?;
        Ok(nested.or(positive(self.json, "rope_theta")?).unwrap_or(1e4))
    }

    fn rope_type(&self) -> &str {
        self.rope()["rope_type"].as_str().or(self.rope()["type"].as_str()).unwrap_or("default")
    }

    fn rope_number(&self, key: &str) -> Result<f64> {
        positive(self.rope(), key)?.ok_or_else(|| Error::new(format!("rope_scaling lacks {key}")))
    }

    fn rope_scaling_keys(&self) -> Result<Vec<(&'static str, gguf::Value)>> {
        let (rope, kind) = (self.rope(), self.rope_type());
        match kind {
            "default" | "llama3" => return Ok(Vec::new()),
            "linear" | "yarn" => {}
            _ => fail!("rope scaling of type {kind:?} is not supported"),
        }
        let factor = self.rope_number("factor")?;
        let mut keys = vec![
            ("rope.scaling.type", kind.into()),
            ("rope.scaling.factor", (factor as f32).into()),
        ];
        if !rope["original_max_position_embeddings"].is_null() {
            let original = context(rope, "original_max_position_embeddings")? as u32;
            keys.push(("rope.scaling.original_context_length", original.into()));
        }
        // The file's factor multiplies YaRN's usual one, which the configuration's replaces.
        let magnitude = positive(rope, "attention_factor")?.map(|m| m / (1.0 + 0.1 * factor.ln()));
        for (key, value) in [
            ("rope.scaling.attn_factor", magnitude),
            ("rope.scaling.yarn_beta_fast", positive(rope, "beta_fast")?),
            ("rope.scaling.yarn_beta_slow", positive(rope, "beta_slow")?),
        ] {
            keys.extend(value.map(|value| (key, (value as f32).into())));
        }
        Ok(keys)
    }

    /// Llama 3's scaling, as what each rotary frequency is divided by.
    pub fn rope_divisors(&self) -> Result<Option<Vec<f32>>> {
        if self.rope_type() != "llama3" {
            return Ok(None);
        }
        let (base, factor) = (self.rope_base()?, self.rope_number("factor")?);
        let (low, high) =
            (self.rope_number("low_freq_factor")?, self.rope_number("high_freq_factor")?);
        let context = self.rope_number("original_max_position_embeddings")?;
        let divisor = |pair: usize| {
            let turns = context / (TAU * base.powf(2.0 * pair as f64 / self.head_width as f64));
            let kept = ((turns - low) / (high - low).max(1e-9)).clamp(0.0, 1.0);
            ((1.0 - kept) / factor + kept).recip() as f32
        };
        Ok(Some((0..self.head_width / 2).map(divisor).collect()))
    }
}

fn architecture(json: &Value) -> Result<&'static str> {
    let name = json["model_type"].as_str().or(json["architectures"][0].as_str()).unwrap_or("");
    let known = MODEL_TYPES.iter().find(|&&(kind, class, _)| name == kind || name == class);
    known.map(|&(_, _, architecture)| architecture).ok_or_else(|| {
        let kinds: Vec<_> = MODEL_TYPES.iter().map(|&(kind, ..)| kind).collect();
        Error::new(format!("models of type {name:?} cannot be read from safetensors"))
            .cure(format!("the types are {}; for others, start from a bf16 GGUF", kinds.join(", ")))
    })
}

/// Settings that a GGUF of these architectures cannot express, and would silently get wrong.
fn refuse_variants(json: &Value) -> Result<()> {
    if !json["quantization_config"].is_null() {
        let error = Error::new("the checkpoint is already quantized");
        return Err(error.cure("use the model's bf16 release"));
    }
    let unsupported = [
        ("hidden_act", json["hidden_act"].as_str().is_some_and(|name| name != "silu")),
        ("norm_topk_prob", json["norm_topk_prob"].as_bool() == Some(false)),
        ("mlp_only_layers", !json["mlp_only_layers"].items().is_empty()),
        ("decoder_sparse_step", json["decoder_sparse_step"].as_i64().is_some_and(|step| step != 1)),
        ("use_sliding_window", json["use_sliding_window"].as_bool() == Some(true)),
    ];
    match unsupported.into_iter().find(|&(_, present)| present) {
        Some((key, _)) => fail!("{key} = {} is not supported", json[key]),
        None => Ok(()),
    }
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

fn context(json: &Value, key: &str) -> Result<usize> {
    let tokens = json[key].as_usize().filter(|tokens| (1..=u32::MAX as usize).contains(tokens));
    tokens.ok_or_else(|| Error::new(format!("{key} must be a number of tokens")))
}

fn positive(json: &Value, key: &str) -> Result<Option<f64>> {
    match json[key].as_f64() {
        Some(number) if number > 0.0 => Ok(Some(number)),
        _ if json[key].is_null() => Ok(None),
        _ => fail!("{key} must be a number above 0"),
    }
}
