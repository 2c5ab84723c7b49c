//! Gemma 4: windowed and global layers with heads of different widths, a norm before and after
//! each block, and a dense network that runs beside the experts.

use super::Architecture;
use super::builder::{Alternating, Attention, Builder, GlobalLayers, Residual, Rotation, SOFTMAX};
use crate::error::{Error, Result};
use crate::plan::{Activation::GeGlu, Formula, Linear, Pairing::Neox, Value};

pub const ARCHITECTURE: Architecture = Architecture { names: &["gemma4"], record };

fn record(m: &mut Builder) -> Result<()> {
    for key in ["attention.shared_kv_layers", "embedding_length_per_layer_input"] {
        if m.get(key)?.unwrap_or(0usize) > 0 {
            return Err(Error::new(format!("gemma4.{key} is not 0, which is not supported"))
                .cure("use Gemma 4 26B-A4B or 31B; E2B and E4B do not run"));
        }
    }
    let attention = attention(m)?;
    let x = m.embedding((m.width as f32).sqrt())?;
    let x = m.layers(x, |m, x| layer(m, &attention, x))?;
    let mut logits = m.logits_of(x, 1.0)?;
    if m.get("final_logit_softcapping")? != Some(0.0f32) {
        let cap = m.factor_or("final_logit_softcapping", 30.0)?;
        logits = m.pointwise(Formula::of(logits).capped(cap));
    }
    m.finish(logits);
    Ok(())
}

fn attention(m: &mut Builder) -> Result<Alternating> {
    let kind = |width, rope, window| Attention {
        qk_norm: true,
        value_norm: true,
        scale: 1.0,
        window,
        ..Attention::new(width, rope)
    };
    // These divisors hold most pairs of a global head still.
    m.expect(&["rope_freqs"])?;
    let (width, narrow) = (m.head_width()?, m.windowed_head_width()?);
    let rotation = Rotation::read(m, width)?;
    let rope = rotation.for_windows(m, narrow, 10_000.0)?.record(m, Neox);
    Ok(Alternating {
        global: kind(width, rotation.record(m, Neox), None),
        windowed: kind(narrow, rope, Some(m.count("attention.sliding_window")?)),
        usual: GlobalLayers::LastOfEvery(6),
    })
}

fn layer(m: &mut Builder, attention: &Alternating, x: Value) -> Result<Value> {
    let attention = attention.of_layer(m)?;
    let h = m.norm(x, "attn_norm")?;
    let attended = self_attention(m, attention, h)?;
    let x = add_normed(m, attended, "post_attention_norm", Some(x))?;
    let h = add_normed(m, x, "ffn_norm", None)?;
    let update = if m.is_moe() { both_networks(m, x, h)? } else { dense(m, h)? };
    let x = add_normed(m, update, "post_ffw_norm", Some(x))?;
    let scale = m.scalar_or("layer_output_scale", 1.0)?;
    Ok(m.pointwise(Formula::of(x).times(scale)))
}

/// `onto + norm(x)`, with the gains of that name.
fn add_normed(m: &mut Builder, x: Value, name: &str, onto: Option<Value>) -> Result<Value> {
    let rms = m.rms(name, x.width)?;
    Ok(m.pointwise(Formula::of(x).normed(rms).plus(onto)))
}

fn self_attention(m: &mut Builder, attention: &Attention, h: Value) -> Result<Value> {
    if m.has("attn_v") || m.has("attn_qkv") {
        return m.self_attention(h, attention, Residual::NONE);
    }
    // The values are the keys as they are before their gains and rotation.
    let [q_rows, kv_rows] = m.head_counts()?.map(|heads| heads * attention.head_width);
    let (q, k) = (m.project(h, "attn_q", q_rows)?, m.project(h, "attn_k", kv_rows)?);
    let heads = m.attend([q, k, k], attention)?;
    m.project(heads, "attn_output", m.width)
}

fn dense(m: &mut Builder, h: Value) -> Result<Value> {
    m.ffn(h, "", GeGlu, Residual::NONE)
}

/// The dense network reads `h`. The experts and the router each normalize `x` in their own way.
fn both_networks(m: &mut Builder, x: Value, h: Value) -> Result<Value> {
    let for_experts = add_normed(m, x, "pre_ffw_norm_2", None)?;
    let for_router = m.norm(x, "ffn_gate_inp.scale")?;
    let router = m.floats("ffn_gate_inp", &[m.width, m.expert_count()?])?;
    let router = Linear { scale: 1.0 / (m.width as f32).sqrt(), ..router.into() };
    let logits = m.matmul(for_router, router);
    m.expect(&["ffn_down_exps.scale"])?;
    let bank = m.expert_bank(m.width, GeGlu)?;
    let route = m.route(logits, SOFTMAX, bank, for_experts);

    let dense = dense(m, h)?;
    let routed = m.experts(route, 1.0, None);
    let dense = add_normed(m, dense, "post_ffw_norm_1", None)?;
    add_normed(m, routed, "post_ffw_norm_2", Some(dense))
}
