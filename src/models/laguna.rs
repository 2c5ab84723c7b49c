//! poolside's Laguna: a global layer, then three windowed ones with their own head count and
//! rotation. Attention has a softplus gate, and the experts a biased sigmoid router.

use super::Architecture;
use super::builder::{Alternating, Attention, Builder, GlobalLayers, Rotation};
use crate::error::Result;
use crate::plan::{Activation::SwiGlu, Curve, Formula, Pairing::Neox, Value};

pub const ARCHITECTURE: Architecture = Architecture { names: &["laguna"], record };

fn record(m: &mut Builder) -> Result<()> {
    let attention = attention(m)?;
    let x = m.embedding(1.0)?;
    let x = m.layers(x, |m, x| {
        let attention = attention.of_layer(m)?;
        let x = gated_attention(m, attention, x)?;
        if m.is_moe() {
            m.expect(&["ffn_gate_shexp"])?;
        }
        m.dense_or_biased_moe(x, SwiGlu)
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
    let h = m.norm(x, "attn_norm")?;
    let qkv = m.project_heads(h, attention)?;
    let (channels, [heads, _]) = (qkv[0].width, m.head_counts()?);
    // Only its shape tells a gate for each channel from one for each head.
    let gates = if m.rows("attn_gate")? == channels { channels } else { heads };
    let gate = m.project(h, "attn_gate", gates)?;
    let attended = m.attend(qkv, attention)?;
    let gated = m.pointwise(Formula::of(attended).gated(gate, Curve::Softplus));
    m.project_onto(gated, "attn_output", m.width, x)
}
