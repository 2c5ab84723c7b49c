//! GLM-5.2: latent attention over an indexer's picks. At full depth it has its draft block too.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Fill, Shape};

pub const SHAPE: Shape = Shape {
    name: "glm-5.2",
    summary: "GLM-5.2, all 78 layers",
    architecture: "glm-dsa",
    layers: 78,
    width: 6144,
    vocabulary: 154_880,
    experts: 256,
    top_k: 8,
    formats: &[
        ("blk.78.ffn_gate_exps.", Format::Q2K),
        ("blk.78.ffn_up_exps.", Format::Q2K),
        ("blk.78.ffn_down_exps.", Format::Q2K),
        ("_exps.", Format::Iq2Xxs),
        ("indexer.proj.", Format::F32),
    ],
    describe,
};

const QUERY_RANK: usize = 2048;
const INDEX_HEADS: usize = 32;
const INDEX_WIDTH: usize = 128;

fn describe(m: &mut Builder) {
    m.count("context_length", 1 << 20);
    m.key("attention.layer_norm_rms_epsilon", 1e-5f32);
    m.key("rope.freq_base", 8e6f32);
    m.count("attention.indexer.head_count", INDEX_HEADS);
    m.count("attention.indexer.key_length", INDEX_WIDTH);
    m.count("attention.indexer.top_k", 2048);
    m.each_layer(layer);
    if m.layers == SHAPE.layers {
        m.draft_block(layer);
    }
}

/// As in the published files, layers that reuse a selection have an indexer's tensors too.
fn layer(m: &mut Builder, layer: usize) {
    m.latent_attention(64, QUERY_RANK, [192, 256]);
    m.matrix("indexer.attn_q_b", &[QUERY_RANK, INDEX_HEADS * INDEX_WIDTH]);
    m.matrix("indexer.attn_k", &[m.width, INDEX_WIDTH]);
    m.norm("indexer.k_norm", INDEX_WIDTH);
    m.tensor("indexer.k_norm.bias", &[INDEX_WIDTH], Fill::Constant(0.0));
    m.matrix("indexer.proj", &[m.width, INDEX_HEADS]);
    m.dense_then_sigmoid(layer, 3, [12_288, 2048], 2.5);
}
