//! MiniMax M3: the standard block with clamped gated units, in which each key head attends only to
//! the blocks of positions that an indexer picks.

use super::Architecture;
use super::builder::{Attention, Builder};
use crate::error::{Result, ensure};
use crate::plan::{
    Activation::ClampGlu, HeadSpec, Pairing, Ranking, Rms, Scoring, Selection, Value,
};

pub const ARCHITECTURE: Architecture = Architecture { names: &["minimax-m3"], record };

/// Up to here, the published indexer keeps every block.
const DENSE_POSITIONS: usize = 2048;

fn record(m: &mut Builder) -> Result<()> {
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
    let sparse = indexed && m.get("attention.indexer.types")?.unwrap_or(m.is_moe());
    let selection = sparse.then(|| pick_blocks(m, attention, h)).transpose()?;
    let x = m.self_attention(h, &Attention { selection, ..*attention }, x)?;
    let h = m.norm(x, "ffn_norm")?;
    if !m.is_moe() {
        return m.ffn(h, "", ClampGlu, x);
    }
    let routing = m.biased_routing(Scoring::Sigmoid)?;
    m.moe(h, routing, ClampGlu, x)
}

fn pick_blocks(m: &mut Builder, attention: &Attention, h: Value) -> Result<Selection> {
    let [_, kv_heads] = m.head_counts()?;
    let heads = m.count_or("attention.indexer.head_count", kv_heads)?;
    ensure!(heads == kv_heads, "the indexer has {heads} heads for {kv_heads} key heads");
    let width = m.index_width(attention.rope.map_or(0, |rope| 2 * rope.pairs))?;
    let top = m.count("attention.indexer.top_k")?;
    let run = m.count("attention.indexer.block_size")?;
    let recent = top.min(m.require("attention.indexer.local_blocks")?);

    let q = m.project(h, "indexer.q_proj", heads * width)?;
    let key = m.project(h, "indexer.k_proj", width)?;
    let mut spec = |norm| -> Result<HeadSpec> {
        let rms = Some(Rms { weight: Some(m.vector(norm, width)?), eps: m.eps });
        Ok(HeadSpec { rms, rope: attention.rope, ..HeadSpec::plain(width) })
    };
    let (q_spec, key_spec) = (spec("indexer.q_norm")?, spec("indexer.k_norm")?);
    let (q, keys) = (m.heads(q, q_spec), m.index_cache(key, key_spec));
    Ok(m.select(q, keys, Ranking::Runs { run, recent }, top))
}
