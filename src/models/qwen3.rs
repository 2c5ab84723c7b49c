//! The dense Qwen3: the standard block, with a norm on each query and key head.

use super::builder::{Attention, Builder};
use super::{Architecture, llama};
use crate::error::Result;
use crate::plan::Pairing;

pub const ARCHITECTURE: Architecture = Architecture { names: &["qwen3"], record };

fn record(m: &mut Builder) -> Result<()> {
    let attention = Attention { qk_norm: true, ..Attention::read(m, Pairing::Neox)? };
    llama::standard(m, &attention)
}
