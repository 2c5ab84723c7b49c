//! What a sequence keeps between steps.

use super::DECODE_ROWS;

/// An index into [`Plan::states`](super::Plan::states).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(pub usize);

#[derive(Clone, Copy, Debug)]
pub enum State {
    /// `width` numbers for each position, in the [`KvFormat`]. With a window it is a ring, in which
    /// position `p` is row `p % rows`.
    Cache { width: usize, window: Option<usize> },
    /// `width` numbers for each `stride` positions, in the [`KvFormat`]. Row `n` is written at the
    /// last of its positions, and is visible from there on.
    Pooled { width: usize, stride: usize },
    /// An indexer's keys: like `Pooled`, but always f16, since their rounding changes what is picked.
    Index { width: usize, stride: usize },
    /// `width` f32 for each of the latest positions, of which a token reads `depth` before its own.
    /// A ring with room for one decode step more, so that such a step can be taken back.
    Recent { width: usize, depth: usize },
    /// `width` f32 for each position of the last step and of a decode step before it, in a ring.
    /// They are only passing through, so they are never saved.
    Port { width: usize },
    /// Floats that every token updates, zero at position 0. After them comes room for `journal`
    /// more, where a tentative step notes its updates instead of making them.
    Recurrent { floats: usize, journal: usize },
}

/// How caches store their numbers. The scaled formats keep a row's codes first, then one f16 scale
/// for each 32 of them, then padding to 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvFormat {
    F32,
    F16,
    /// e4m3 codes.
    Fp8,
    Q8,
    Q4,
}

/// What decides the size of each state.
#[derive(Clone, Copy, Debug)]
pub struct StateShape {
    pub context: usize,
    /// The most rows in one step.
    pub batch: usize,
    pub kv: KvFormat,
}

impl KvFormat {
    pub fn row_bytes(self, width: usize) -> usize {
        let scales = width.div_ceil(32) * 2;
        let bytes = match self {
            Self::F32 => width * 4,
            Self::F16 => width * 2,
            Self::Fp8 | Self::Q8 => width + scales,
            Self::Q4 => width / 2 + scales,
        };
        bytes.next_multiple_of(16)
    }
}

impl State {
    /// The numbers in a row.
    pub fn width(&self) -> usize {
        match *self {
            Self::Cache { width, .. }
            | Self::Pooled { width, .. }
            | Self::Index { width, .. }
            | Self::Recent { width, .. }
            | Self::Port { width } => width,
            Self::Recurrent { floats, .. } => floats,
        }
    }

    /// The positions that a row stands for.
    pub fn stride(&self) -> usize {
        match *self {
            Self::Pooled { stride, .. } | Self::Index { stride, .. } => stride,
            Self::Cache { .. }
            | Self::Recent { .. }
            | Self::Port { .. }
            | Self::Recurrent { .. } => 1,
        }
    }

    /// How it stores its numbers when `kv` is asked for.
    pub fn format(&self, kv: KvFormat) -> KvFormat {
        match self {
            Self::Cache { .. } | Self::Pooled { .. } => kv,
            Self::Index { .. } => KvFormat::F16,
            Self::Recent { .. } | Self::Port { .. } | Self::Recurrent { .. } => KvFormat::F32,
        }
    }

    pub fn rows(&self, shape: &StateShape) -> usize {
        match *self {
            // A step writes all its rows before any attends, so the ring holds a batch more.
            Self::Cache { window: Some(window), .. } => shape.context.min(window + shape.batch),
            Self::Cache { .. } | Self::Pooled { .. } | Self::Index { .. } => {
                shape.context.div_ceil(self.stride())
            }
            Self::Recent { depth, .. } => depth + DECODE_ROWS,
            Self::Port { .. } => shape.batch + DECODE_ROWS,
            Self::Recurrent { .. } => 1,
        }
    }

    pub fn row_bytes(&self, shape: &StateShape) -> usize {
        match *self {
            Self::Recent { .. } | Self::Port { .. } | Self::Recurrent { .. } => self.width() * 4,
            _ => self.format(shape.kv).row_bytes(self.width()),
        }
    }

    pub fn bytes(&self, shape: &StateShape) -> usize {
        let journal = if let Self::Recurrent { journal, .. } = *self { journal } else { 0 };
        self.rows(shape) * self.row_bytes(shape) + journal * 4
    }
}
