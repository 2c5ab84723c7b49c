//! poolside's Laguna: a global layer, then three windowed ones with their own head count and
//! rotation. Attention has a softplus gate, and the experts a biased sigmoid router.

use super::Architecture;
use super::builder::{Alternating, Attention, Builder, GlobalLayers, Rotation};
use crate::error::Result;
use crate::plan::{Activation::SwiGlu, Curve, Formula, Pairing::Neox, Scoring, Value};

pub const ARCHITECTURE: Architecture = Architecture { names: &["laguna"], record };

fn record(m: &mut Builder) -> Result<()> {
    let attention = attention(m)?;
    let x = m.embedding(1.0)?;
    let x = m.layers(x, |m, x| {
        let x = gated_attention(m, attention.of_layer(m)?, x)?;
        let h = m.norm(x, "ffn_norm")?;
        if !m.is_moe() {
            return m.ffn(h, "", SwiGlu, x);
        }
        m.expect(&["ffn_gate_shexp"])?;
        let routing = m.biased_routing(Scoring::Sigmoid)?;
        m.moe(h, routing, SwiGlu, x)
    })?;
    m.head(x, 1.0)
}

fn attention(m: &mut Builder) -> Result<Alternating> {
    let width = m.head_width()?;
    let rotation = Rotation::read(m, width)?;
    let global = Attention { qk_norm: true, ..Attention::new(width, rotation.record(m, Neox)) };
    let mut windowed = global;
    if m.get("attention.sliding_window")?.unwrap_or(0usize) > 0 {
        windowed.window = Some(m.count("attention.sliding_window")?);
        windowed.rope = Some(rotation.for_windows(m, width, rotation.base)?.record(m, Neox));
    }
    Ok(Alternating { global, windowed, usual: GlobalLayers::FirstOfEvery(4) })
}

fn gated_attention(m: &mut Builder, attention: &Attention, x: Value) -> Result<Value> {
    let [heads, kv_heads] = m.head_counts()?;
    let [q_rows, kv_rows] = [heads, kv_heads].map(|count| count * attention.head_width);
    let h = m.norm(x, "attn_norm")?;
    let qkv = m.qkv(h, [q_rows, kv_rows, kv_rows])?;
    // Only its shape tells a gate for each channel from one for each head.
    let gates = if m.rows("attn_gate")? == q_rows { q_rows } else { heads };
    let gate = m.project(h, "attn_gate", gates)?;
    let attended = m.attend(qkv, attention)?;
    let gated = m.pointwise(Formula::of(attended).gated(gate, Curve::Softplus));
    m.project_onto(gated, "attn_output", m.width, x)
}
