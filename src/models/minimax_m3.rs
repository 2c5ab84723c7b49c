//! MiniMax M3: the standard block with clamped gated units, in which each key head attends only to
//! the blocks of positions that an indexer picks.

use super::Architecture;
use super::builder::{Attention, Builder};
use crate::error::{Result, ensure};
use crate::plan::{Activation::ClampGlu, HeadSpec, Pairing, Ranking, Sparsity, Value};

pub const ARCHITECTURE: Architecture = Architecture { names: &["minimax-m3"], record };

/// Up to here, the published indexer keeps every block.
const DENSE_POSITIONS: usize = 2048;

fn record(m: &mut Builder) -> Result<()> {
    m.expect(&["output"])?;
    let attention = Attention { qk_norm: true, ..Attention::read(m, Pairing::Neox)? };
    let indexed = m.get::<usize>("attention.indexer.top_k")?.is_some();
    if !indexed {
        m.caveat(DENSE_POSITIONS, "this file was converted without its indexer");
    }
    let x = m.embedding(1.0)?;
    let x = m.layers(x, |m, x| layer(m, &attention, indexed, x))?;
    m.head(x, 1.0)
}

fn layer(m: &mut Builder, attention: &Attention, indexed: bool, x: Value) -> Result<Value> {
    let h = m.norm(x, "attn_norm")?;
    let x = if indexed && m.get("attention.indexer.types")?.unwrap_or(m.is_moe()) {
        indexed_attention(m, h, attention, x)?
    } else {
        m.self_attention(h, attention, x)?
    };
    m.dense_or_biased_moe(x, ClampGlu)
}

/// Each of the indexer's steps stands beside attention's own, so that the two share launches.
fn indexed_attention(m: &mut Builder, h: Value, attention: &Attention, x: Value) -> Result<Value> {
    let [_, kv_heads] = m.head_counts()?;
    let lists = m.count_or("attention.indexer.head_count", kv_heads)?;
    ensure!(lists == kv_heads, "the indexer has {lists} heads for {kv_heads} key heads");
    let width = m.index_width(attention.rope.map_or(0, |rope| 2 * rope.pairs))?;

    let qkv = m.project_heads(h, attention)?;
    let index_q = m.project(h, "indexer.q_proj", lists * width)?;
    let index_key = m.project(h, "indexer.k_proj", width)?;

    let (q, spec) = m.prepare_heads(qkv, attention)?;
    let rotated = HeadSpec { rope: attention.rope, ..HeadSpec::plain(width) };
    let (q_norm, key_norm) = (m.rms("indexer.q_norm", width)?, m.rms("indexer.k_norm", width)?);
    let index_q = m.heads(index_q, HeadSpec { rms: Some(q_norm), ..rotated });
    let index_keys = m.index_cache(index_key, HeadSpec { rms: Some(key_norm), ..rotated });

    let top = m.count("attention.indexer.top_k")?;
    let ranking = Ranking::Runs {
        run: m.count("attention.indexer.block_size")?,
        recent: top.min(m.require("attention.indexer.local_blocks")?),
    };
    let selection = Some(m.indexer_top_k(index_q, index_keys, ranking, top));
    let mixed = m.sparse_attention(q, spec, Sparsity { pooled: None, selection });
    m.project_onto(mixed, "attn_output", m.width, x)
}
