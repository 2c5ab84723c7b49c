//! Kimi K2.7: latent attention under YaRN, and a trillion weights in experts.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Shape};

pub const SHAPE: Shape = Shape {
    name: "kimi-k2.7",
    summary: "Kimi K2.7, all 61 layers",
    architecture: "deepseek2",
    layers: 61,
    width: 7168,
    vocabulary: 163_840,
    experts: 384,
    top_k: 8,
    formats: &[("_exps.", Format::Q2K)],
    describe,
};

fn describe(m: &mut Builder) {
    m.count("context_length", 262_144);
    m.key("attention.layer_norm_rms_epsilon", 1e-5f32);
    m.key("rope.freq_base", 50_000f32);
    m.yarn(64.0, 4096);
    m.key("rope.scaling.yarn_log_multiplier", 0.1f32);
    m.each_layer(|m, layer| {
        m.latent_attention(64, 1536, [128, 128]);
        m.dense_then_sigmoid(layer, 1, [18_432, 2048], 2.827);
    });
}
