//! Models in which some layers see only a window of the past, and the others all of it.

use super::{Attention, Builder};
use crate::error::{Result, fail};

const PATTERN: &str = "attention.sliding_window_pattern";

/// Which layers are global, where the file gives a period or nothing in place of a list.
#[derive(Clone, Copy)]
pub enum GlobalLayers {
    FirstOfEvery(usize),
    LastOfEvery(usize),
    /// There is no usual pattern, so the file must have the list.
    Listed,
}

/// The two kinds of attention in such a model.
pub struct Alternating {
    pub global: Attention,
    pub windowed: Attention,
    pub usual: GlobalLayers,
}

impl Alternating {
    /// That of the layer being recorded.
    pub fn of_layer(&self, m: &mut Builder) -> Result<&Attention> {
        let global = self.is_global(m)?;
        m.attention_kind(global);
        Ok(if global { &self.global } else { &self.windowed })
    }

    fn is_global(&self, m: &Builder) -> Result<bool> {
        if m.is_per_layer(PATTERN) {
            return Ok(!m.require::<bool>(PATTERN)?);
        }
        let (usual, ahead) = match self.usual {
            GlobalLayers::FirstOfEvery(period) => (period, 0),
            GlobalLayers::LastOfEvery(period) => (period, 1),
            GlobalLayers::Listed => fail!("the key {PATTERN} must list the layers"),
        };
        let period = m.get(PATTERN)?.unwrap_or(usual);
        Ok(period > 0 && (m.layer() + ahead).is_multiple_of(period))
    }
}
