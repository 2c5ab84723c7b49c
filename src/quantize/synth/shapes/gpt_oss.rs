//! gpt-oss-20b, whose widths are no multiple of 128 and whose experts have biases.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Shape};

pub const SHAPE: Shape = Shape {
    name: "gpt-oss",
    summary: "gpt-oss-20b",
    architecture: "gpt-oss",
    layers: 24,
    width: 2880,
    vocabulary: 201_088,
    experts: 32,
    top_k: 4,
    formats: &[("_exps.", Format::Mxfp4)],
    describe,
};

/// The weight that makes up for a clamped unit's output being larger than SwiGLU's.
const ROUTED_WEIGHT: f32 = 1.55;

fn describe(m: &mut Builder) {
    let (heads, kv_heads, head_width, hidden) = (64, 8, 64, 2880);
    m.count("context_length", 131_072);
    m.count("feed_forward_length", hidden);
    m.count("attention.sliding_window", 128);
    m.key("attention.layer_norm_rms_epsilon", 1e-5f32);
    m.key("rope.freq_base", 150_000f32);
    m.yarn(32.0, 4096);
    m.each_layer(|m, _| {
        m.attention(heads, kv_heads, head_width);
        m.bias("attn_q", &[heads * head_width]);
        m.bias("attn_k", &[kv_heads * head_width]);
        m.bias("attn_v", &[kv_heads * head_width]);
        m.bias("attn_output", &[m.width]);
        m.norm("attn_sinks", heads);
        m.norm("post_attention_norm", m.width);
        m.moe(hidden, ROUTED_WEIGHT, None);
        m.bias("ffn_gate_inp", &[m.experts]);
        m.bias("ffn_gate_exps", &[hidden, m.experts]);
        m.bias("ffn_up_exps", &[hidden, m.experts]);
        m.bias("ffn_down_exps", &[m.width, m.experts]);
    });
}
