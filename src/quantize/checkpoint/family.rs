//! The model types that can be imported, and what transformers assumes of each.

use crate::error::{Error, Result};
use crate::json::{self, Value};

pub struct Family {
    pub model_type: &'static str,
    /// The name in `architectures`.
    class: &'static str,
    /// The GGUF's.
    pub architecture: &'static str,
    /// The values of absent keys, beyond [`COMMON_DEFAULTS`].
    defaults: &'static str,
}

const COMMON_DEFAULTS: &str = r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6,
    "rope_theta": 1e4, "tie_word_embeddings": false}"#;

const FAMILIES: &[Family] = &[
    Family {
        model_type: "llama",
        class: "LlamaForCausalLM",
        architecture: "llama",
        defaults: "{}",
    },
    Family {
        model_type: "mistral",
        class: "MistralForCausalLM",
        architecture: "llama",
        defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072,
            "sliding_window": 4096}"#,
    },
    Family {
        model_type: "mixtral",
        class: "MixtralForCausalLM",
        architecture: "llama",
        defaults: r#"{"num_key_value_heads": 8, "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8,
            "num_experts_per_tok": 2}"#,
    },
    Family {
        model_type: "granite",
        class: "GraniteForCausalLM",
        architecture: "granite",
        defaults: "{}",
    },
    Family {
        model_type: "granitemoe",
        class: "GraniteMoeForCausalLM",
        architecture: "granitemoe",
        defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2}"#,
    },
    Family {
        model_type: "granitemoeshared",
        class: "GraniteMoeSharedForCausalLM",
        architecture: "granitemoe",
        defaults: r#"{"num_local_experts": 8, "num_experts_per_tok": 2,
            "shared_intermediate_size": 0}"#,
    },
    Family {
        model_type: "qwen3_moe",
        class: "Qwen3MoeForCausalLM",
        architecture: "qwen3moe",
        defaults: r#"{"num_key_value_heads": 4, "max_position_embeddings": 32768,
            "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
            "norm_topk_prob": false}"#,
    },
];

impl Family {
    pub fn of(config: &Value) -> Result<&'static Self> {
        let name = config["model_type"].as_str().or(config["architectures"][0].as_str());
        let name = name.unwrap_or("");
        let known =
            FAMILIES.iter().find(|family| [family.model_type, family.class].contains(&name));
        known.ok_or_else(|| {
            let kinds: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            let cure =
                format!("the types are {}; for others, start from a bf16 GGUF", kinds.join(", "));
            Error::new(format!("models of type {name:?} cannot be read from safetensors"))
                .cure(cure)
        })
    }

    /// What absent keys mean. One that is null is not absent.
    pub fn defaults(&self) -> Value {
        let parse = |text| json::parse(text).expect("the table holds JSON");
        parse(COMMON_DEFAULTS).merged(parse(self.defaults))
    }
}
