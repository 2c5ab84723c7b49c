//! Granite, dense or with experts: Llama's block and four multipliers.

use super::Architecture;
use super::builder::{Attention, Builder, Residual, SOFTMAX};
use crate::error::Result;
use crate::plan::{Activation::SwiGlu, Pairing};

pub const ARCHITECTURE: Architecture = Architecture { names: &["granite", "granitemoe"], record };

fn record(m: &mut Builder) -> Result<()> {
    let mut attention = Attention::read(m, Pairing::Adjacent)?;
    attention.scale = m.factor_or("attention.scale", attention.scale)?;
    let factor = m.factor_or("residual_scale", 1.0)?;
    let onto = |x| Residual { add: Some(x), factor };

    let x = m.embedding(m.factor_or("embedding_scale", 1.0)?)?;
    let x = m.layers(x, |m, x| {
        let h = m.norm(x, "attn_norm")?;
        let x = m.self_attention(h, &attention, onto(x))?;
        let h = m.norm(x, "ffn_norm")?;
        if m.is_moe() { m.moe(h, SOFTMAX, SwiGlu, onto(x)) } else { m.ffn(h, "", SwiGlu, onto(x)) }
    })?;
    m.head(x, 1.0 / m.positive("logit_scale")?)
}
