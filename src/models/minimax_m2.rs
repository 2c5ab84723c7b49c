//! MiniMax M2: one norm over all query heads and one over all key heads, a rotation of half of
//! each, and a biased sigmoid router.

use super::Architecture;
use super::builder::{Attention, Builder};
use crate::error::Result;
use crate::plan::{Activation::SwiGlu, Pairing};

pub const ARCHITECTURE: Architecture = Architecture { names: &["minimax-m2"], record };

fn record(m: &mut Builder) -> Result<()> {
    m.expect(&["output"])?;
    let attention = Attention { joint_qk_norm: true, ..Attention::read(m, Pairing::Neox)? };
    let x = m.embedding(1.0)?;
    let x = m.layers(x, |m, x| {
        let h = m.norm(x, "attn_norm")?;
        let x = m.self_attention(h, &attention, x)?;
        m.dense_or_biased_moe(x, SwiGlu)
    })?;
    m.head(x, 1.0)
}
