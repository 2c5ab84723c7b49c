//! Qwen3-30B-A3B, which fits in a large card's VRAM.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Shape};

pub const SHAPE: Shape = Shape {
    name: "a3b",
    summary: "Qwen3-30B-A3B",
    architecture: "qwen3moe",
    layers: 48,
    width: 2048,
    vocabulary: 151_936,
    experts: 128,
    top_k: 8,
    formats: &[("_exps.", Format::Q4K)],
    describe,
};

fn describe(m: &mut Builder) {
    m.count("context_length", 262_144);
    m.count("feed_forward_length", 6144);
    m.key("attention.layer_norm_rms_epsilon", 1e-6f32);
    m.key("rope.freq_base", 1e6f32);
    m.each_layer(|m, _| {
        m.attention(32, 4, 128);
        m.query_key_norms(128);
        m.norm("ffn_norm", m.width);
        m.moe(768, 1.0, None);
    });
}
