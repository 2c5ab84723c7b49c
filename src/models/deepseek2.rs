//! DeepSeek-V3 and Kimi K2: latent attention under YaRN, leading dense layers, then routed experts
//! and a shared one.

use super::Architecture;
use super::builder::{Builder, Latent};
use crate::error::{Result, ensure};
use crate::plan::{Activation::SwiGlu, Routing, Scoring, Value};

pub const ARCHITECTURE: Architecture = Architecture { names: &["deepseek2"], record };

/// GLM-4.7-Flash has this architecture too, and its first files fail to say that it uses a sigmoid.
const GLM_VOCABULARY: usize = 154_880;

fn record(m: &mut Builder) -> Result<()> {
    let tempered = m.get("attention.temperature_scale")?.is_some_and(|scale: f32| scale != 0.0);
    ensure!(!tempered, "attention.temperature_scale, as in Mistral Large 3, is not supported");
    let latent = Latent::read_rotated(m)?;
    let usual =
        if m.rows("token_embd")? == GLM_VOCABULARY { Scoring::Sigmoid } else { Scoring::Softmax };
    let x = m.embedding(1.0)?;
    let x = m.layers(x, |m, x| {
        let h = m.norm(x, "attn_norm")?;
        let heads = m.latent_heads(h, &latent, None)?;
        let x = m.project_onto(heads, "attn_output", m.width, x)?;
        let h = m.norm(x, "ffn_norm")?;
        feed_forward(m, usual, h, x)
    })?;
    m.head(x, 1.0)
}

/// A layer's second half, from its normalized input. `usual` holds if the file names no scoring.
pub(super) fn feed_forward(m: &mut Builder, usual: Scoring, h: Value, x: Value) -> Result<Value> {
    if !m.is_moe() {
        return m.ffn(h, "", SwiGlu, x);
    }
    let biased = m.has("exp_probs_b.bias") || m.has("exp_probs_b");
    let routing = if biased { m.biased_routing(usual)? } else { m.unbiased_routing(usual)? };
    let normalize = m.get("expert_weights_norm")?.unwrap_or(false);
    m.moe(h, Routing { normalize, ..routing }, SwiGlu, x)
}
