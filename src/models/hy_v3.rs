//! Tencent's Hy3: Qwen3's attention, leading dense layers, then a biased sigmoid router and a
//! shared expert. Its two published spellings differ only in keys that are not needed.

use super::Architecture;
use super::builder::{Attention, Builder};
use crate::error::Result;
use crate::plan::{Activation::SwiGlu, Pairing, Scoring, Value};

pub const ARCHITECTURE: Architecture = Architecture { names: &["hy-v3"], record };

fn record(m: &mut Builder) -> Result<()> {
    let attention = Attention { qk_norm: true, ..Attention::read(m, Pairing::Neox)? };
    let x = m.embedding(1.0)?;
    let x = m.layers(x, |m, x| layer(m, &attention, x))?;
    m.head(x, 1.0)
}

fn layer(m: &mut Builder, attention: &Attention, x: Value) -> Result<Value> {
    let h = m.norm(x, "attn_norm")?;
    let x = m.self_attention(h, attention, x)?;
    let h = m.norm(x, "ffn_norm")?;
    if !m.is_moe() {
        return m.ffn(h, "", SwiGlu, x);
    }
    let routing = m.biased_routing(Scoring::Sigmoid)?;
    m.moe(h, routing, SwiGlu, x)
}
