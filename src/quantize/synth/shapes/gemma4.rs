//! Gemma 4 26B-A4B, whose global layers have heads of 512 channels.

use crate::formats::Format;
use crate::quantize::synth::builder::{ATTENTION_UPDATE, FEED_FORWARD_UPDATE};
use crate::quantize::synth::{Builder, Fill, Shape};

pub const SHAPE: Shape = Shape {
    name: "gemma4",
    summary: "Gemma 4 26B-A4B",
    architecture: "gemma4",
    layers: 30,
    width: 2816,
    vocabulary: 262_144,
    experts: 128,
    top_k: 8,
    formats: &[("gate_up_exps.", Format::Q4K), ("down_exps.", Format::Q5_1)],
    describe,
};

const HEADS: usize = 16;
/// Key heads and their width: in a windowed layer, then in a global one.
const KEYS: [(usize, usize); 2] = [(8, 256), (2, 512)];
const DENSE_HIDDEN: usize = 2112;
const EXPERT_HIDDEN: usize = 704;

fn describe(m: &mut Builder) {
    let is_global = m.last_of_every(6);
    m.count("context_length", 262_144);
    m.count("feed_forward_length", DENSE_HIDDEN);
    m.count("expert_feed_forward_length", EXPERT_HIDDEN);
    m.count("embedding_length_per_layer_input", 0);
    m.key("final_logit_softcapping", 30f32);
    m.count("attention.head_count", HEADS);
    m.per_layer("attention.head_count_kv", |layer| KEYS[usize::from(is_global(layer))].0 as i32);
    m.per_layer("attention.sliding_window_pattern", |layer| !is_global(layer));
    m.count("attention.sliding_window", 1024);
    m.key("attention.layer_norm_rms_epsilon", 1e-6f32);
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        m.count(&format!("{key}_swa"), KEYS[0].1);
        m.count(key, KEYS[1].1);
    }
    m.key("rope.freq_base_swa", 10_000f32);
    m.key("rope.freq_base", 1e6f32);
    m.norm("rope_freqs", KEYS[1].1 / 2);
    m.tie_head();
    m.each_layer(|m, layer| {
        attention(m, is_global(layer));
        feed_forward(m);
    });
}

fn attention(m: &mut Builder, global: bool) {
    let (kv_heads, width) = KEYS[usize::from(global)];
    m.norm("attn_norm", m.width);
    m.matrix("attn_q", &[m.width, HEADS * width]);
    m.matrix("attn_k", &[m.width, kv_heads * width]);
    if !global {
        m.matrix("attn_v", &[m.width, kv_heads * width]);
    }
    m.norm("attn_q_norm", width);
    // Nothing else scales the scores.
    m.tensor("attn_k_norm.weight", &[width], Fill::Constant(1.0 / (width as f32).sqrt()));
    m.matrix("attn_output", &[HEADS * width, m.width]);
    m.closing_norm("post_attention_norm", ATTENTION_UPDATE);
}

fn feed_forward(m: &mut Builder) {
    for name in ["ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"] {
        m.norm(name, m.width);
    }
    m.dense_ffn(DENSE_HIDDEN);
    m.router();
    m.tensor("ffn_gate_inp.scale", &[m.width], Fill::Constant((m.width as f32).sqrt()));
    m.matrix("ffn_gate_up_exps", &[m.width, 2 * EXPERT_HIDDEN, m.experts]);
    m.matrix("ffn_down_exps", &[EXPERT_HIDDEN, m.width, m.experts]);
    m.tensor("ffn_down_exps.scale", &[m.experts], Fill::Constant(1.0));
    m.closing_norm("post_ffw_norm", FEED_FORWARD_UPDATE);
    m.norm("layer_output_scale", 1);
}
