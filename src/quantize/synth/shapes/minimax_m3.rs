//! MiniMax M3, with its indexer.

use crate::formats::Format;
use crate::quantize::synth::{Builder, Shape};

pub const SHAPE: Shape = Shape {
    name: "minimax-m3",
    summary: "MiniMax M3, all 60 layers",
    architecture: "minimax-m3",
    layers: 60,
    width: 6144,
    vocabulary: 200_064,
    experts: 128,
    top_k: 4,
    formats: &[
        ("down_exps.", Format::Iq3Xxs),
        ("_exps.", Format::Iq2Xs),
        ("indexer.", Format::F32),
    ],
    describe,
};

fn describe(m: &mut Builder) {
    let (kv_heads, index_width) = (4, 128);
    m.count("context_length", 1 << 20);
    m.key("attention.layer_norm_rms_epsilon", 1e-6f32);
    m.count("rope.dimension_count", 64);
    m.key("rope.freq_base", 5e6f32);
    m.count("attention.indexer.head_count", kv_heads);
    m.count("attention.indexer.key_length", index_width);
    m.count("attention.indexer.block_size", 128);
    m.count("attention.indexer.top_k", 16);
    m.count("attention.indexer.local_blocks", 1);
    m.each_layer(|m, layer| {
        m.attention(64, kv_heads, 128);
        m.query_key_norms(128);
        if layer >= m.dense_layers(3) {
            m.matrix("indexer.q_proj", &[m.width, kv_heads * index_width]);
            m.matrix("indexer.k_proj", &[m.width, index_width]);
            m.norm("indexer.q_norm", index_width);
            m.norm("indexer.k_norm", index_width);
        }
        m.dense_then_sigmoid(layer, 3, [12_288, 3072], 2.0);
    });
}
