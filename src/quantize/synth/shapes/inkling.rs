//! Inkling, whose experts are 18 MB each.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Fill, Shape};

pub const SHAPE: Shape = Shape {
    name: "inkling",
    summary: "Inkling 975B",
    architecture: "inkling",
    layers: 66,
    width: 6144,
    vocabulary: 201_024,
    experts: 256,
    top_k: 6,
    formats: &[
        ("down_exps.", Format::Iq3Xxs),
        ("_exps.", Format::Iq2Xs),
        ("attn_r.", Format::Q8_0),
        (".weight", Format::Q5K),
    ],
    describe,
};

const HEADS: usize = 64;
const HEAD_WIDTH: usize = 128;
/// Key heads and the bias's extent: in a windowed layer, then in a global one.
const KINDS: [(usize, usize); 2] = [(16, 512), (8, 1024)];
const PROFILES: usize = 16;
const TAPS: usize = 4;
const DENSE_HIDDEN: usize = 24_576;
const EXPERT_HIDDEN: usize = 3072;
const SHARED: usize = 2;
const TOTAL_WEIGHT: f32 = 8.0;
const LOGIT_DIVISOR: f32 = 24.0;

fn describe(m: &mut Builder) {
    let (is_global, dense_layers) = (m.last_of_every(6), 2.min(m.layers - 1));
    let kind = |layer| KINDS[usize::from(is_global(layer))];
    m.count("context_length", 1 << 20);
    m.count("dense_block_count", dense_layers);
    m.count("feed_forward_length", DENSE_HIDDEN);
    m.count("expert_feed_forward_length", EXPERT_HIDDEN);
    m.count("expert_shared_count", SHARED);
    m.key("expert_weights_scale", TOTAL_WEIGHT);
    m.count("attention.sliding_window", KINDS[0].1);
    m.per_layer("attention.sliding_window_pattern", |layer| !is_global(layer));
    m.key("attention.layer_norm_rms_epsilon", 1e-6f32);
    m.count("d_rel", PROFILES);
    m.count("rel_extent_swa", KINDS[0].1);
    m.count("rel_extent", KINDS[1].1);
    m.count("shortconv_kernel", TAPS);
    m.count("log_scaling_n_floor", 128_000);
    m.key("log_scaling_alpha", 0.1f32);
    m.key("logit_scale_denom", LOGIT_DIVISOR);
    m.head_gain = LOGIT_DIVISOR;
    m.norm("token_embd_norm", m.width);
    m.each_layer(|m, layer| {
        attention(m, kind(layer));
        m.norm("ffn_norm", m.width);
        m.norm("ffn_gscale", 1);
        if layer < dense_layers {
            m.dense_ffn(DENSE_HIDDEN)
        } else {
            experts(m)
        }
        small_floats(m, "shortconv_mlp", [TAPS, m.width]);
    });
    m.per_layer("attention.head_count_kv", |layer| kind(layer).0 as i32);
}

fn attention(m: &mut Builder, (kv_heads, extent): (usize, usize)) {
    m.attention(HEADS, kv_heads, HEAD_WIDTH);
    m.query_key_norms(HEAD_WIDTH);
    m.matrix("attn_r", &[m.width, HEADS * PROFILES]);
    small_floats(m, "attn_rel_proj", [extent, PROFILES]);
    small_floats(m, "shortconv_k", [TAPS, kv_heads * HEAD_WIDTH]);
    small_floats(m, "shortconv_v", [TAPS, kv_heads * HEAD_WIDTH]);
    small_floats(m, "shortconv_attn", [TAPS, m.width]);
}

fn experts(m: &mut Builder) {
    let combined = TOTAL_WEIGHT / ((m.top_k + SHARED) as f32).sqrt();
    m.router_beside(SHARED);
    m.tensor("exp_probs_b.bias", &[m.experts], Fill::Constant(0.0));
    m.gated_unit("_exps", EXPERT_HIDDEN, &[m.experts], combined);
    m.gated_unit("_shexp", EXPERT_HIDDEN, &[SHARED], combined);
}

fn small_floats(m: &mut Builder, name: &str, shape: [usize; 2]) {
    m.tensor(&format!("{name}.weight"), &shape, Fill::RandomRows(vec![0.1; shape[1]]));
}
