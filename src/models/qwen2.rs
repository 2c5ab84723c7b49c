//! Qwen2 and 2.5: the standard block, with biases on queries, keys and values.

use super::builder::{Attention, Builder};
use super::{Architecture, llama};
use crate::error::Result;
use crate::plan::Pairing;

pub const ARCHITECTURE: Architecture = Architecture { names: &["qwen2"], record };

fn record(m: &mut Builder) -> Result<()> {
    let attention = Attention::read(m, Pairing::Neox)?;
    llama::standard(m, &attention)
}
