//! Laguna S 2.1, whose query heads come in groups of 6 and of 9.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Fill, Shape};

pub const SHAPE: Shape = Shape {
    name: "laguna",
    summary: "Laguna S 2.1 118B",
    architecture: "laguna",
    layers: 48,
    width: 3072,
    vocabulary: 100_352,
    experts: 256,
    top_k: 10,
    formats: &[("_exps.", Format::Iq2Xxs)],
    describe,
};

fn describe(m: &mut Builder) {
    let (dense_hidden, expert_hidden, routed_weight) = (12_288, 1024, 2.5f32);
    let heads = |layer: usize| if layer.is_multiple_of(4) { 48 } else { 72 };
    m.count("context_length", 262_144);
    m.count("leading_dense_block_count", 1);
    m.count("feed_forward_length", dense_hidden);
    m.count("expert_feed_forward_length", expert_hidden);
    m.count("expert_shared_feed_forward_length", expert_hidden);
    m.count("expert_gating_func", 2);
    m.key("expert_weights_norm", true);
    m.key("expert_weights_scale", routed_weight);
    m.count("attention.sliding_window", 512);
    m.key("attention.layer_norm_rms_epsilon", 1e-6f32);
    m.count("rope.dimension_count", 64);
    m.count("rope.dimension_count_swa", 128);
    m.key("rope.freq_base", 500_000f32);
    m.key("rope.freq_base_swa", 10_000f32);
    m.yarn(32.0, 8192);
    m.each_layer(|m, layer| {
        m.attention(heads(layer), 8, 128);
        m.query_key_norms(128);
        m.matrix("attn_gate", &[m.width, heads(layer)]);
        m.norm("ffn_norm", m.width);
        if layer == 0 {
            m.dense_ffn(dense_hidden);
        } else {
            m.tensor("exp_probs_b.bias", &[m.experts], Fill::Constant(0.0));
            m.moe(expert_hidden, routed_weight, Some(expert_hidden));
        }
    });
    m.per_layer("attention.head_count", |layer| heads(layer) as i32);
}
