//! Hy3, the model that the streaming tiers are measured on.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Fill, Shape};

pub const SHAPE: Shape = Shape {
    name: "hy3",
    summary: "Hy3 295B, cut to 24 of its 80 layers",
    architecture: "hy_v3",
    layers: 24,
    width: 4096,
    vocabulary: 120_832,
    experts: 192,
    top_k: 8,
    formats: &[("_exps.", Format::Iq2Xxs)],
    describe,
};

fn describe(m: &mut Builder) {
    let (dense_hidden, expert_hidden, routed_weight) = (13_312, 1536, 2.826f32);
    m.count("context_length", 262_144);
    m.count("feed_forward_length", dense_hidden);
    m.count("expert_feed_forward_length", expert_hidden);
    m.count("expert_shared_feed_forward_length", expert_hidden);
    m.count("expert_gating_func", 2);
    m.key("expert_weights_norm", true);
    m.key("expert_weights_scale", routed_weight);
    m.key("attention.layer_norm_rms_epsilon", 1e-5f32);
    m.key("rope.freq_base", 11_158_840f32);
    m.each_layer(|m, layer| {
        m.attention(64, 8, 128);
        m.query_key_norms(128);
        m.norm("ffn_norm", m.width);
        if layer == 0 {
            m.dense_ffn(dense_hidden);
        } else {
            m.tensor("exp_probs_b", &[m.experts], Fill::Constant(0.0));
            m.moe(expert_hidden, routed_weight, Some(expert_hidden));
        }
    });
}
