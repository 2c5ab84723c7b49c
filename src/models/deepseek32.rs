//! DeepSeek-V3.2: GLM-5's layer, with an indexer in every one. The indexer pairs its rotary
//! channels in halves, though attention pairs neighbours.

use super::builder::{Builder, Latent};
use super::{Architecture, deepseek2, glm_dsa};
use crate::error::Result;
use crate::plan::{Pairing, Scoring};

pub const ARCHITECTURE: Architecture = Architecture { names: &["deepseek32"], record };

fn record(m: &mut Builder) -> Result<()> {
    let latent = Latent::read_rotated(m)?;
    let x = m.embedding(1.0)?;
    let x = m.layers(x, |m, x| {
        let h = m.norm(x, "attn_norm")?;
        let heads = glm_dsa::indexed_heads(m, h, &latent, Pairing::Neox, &mut None)?;
        let x = m.project_onto(heads, "attn_output", m.width, x)?;
        let h = m.norm(x, "ffn_norm")?;
        deepseek2::feed_forward(m, Scoring::Sigmoid, h, x)
    })?;
    m.head(x, 1.0)
}
