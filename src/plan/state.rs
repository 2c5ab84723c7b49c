//! What a sequence keeps between steps.

/// An index into [`Plan::states`](super::Plan::states).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(pub usize);

#[derive(Clone, Copy, Debug)]
pub enum State {
    /// `width` numbers for each position, in the [`KvFormat`]. With a window it is a ring, in which
    /// position `p` is row `p % rows`.
    Cache { width: usize, window: Option<usize> },
    /// Floats that every token updates, zero at position 0.
    Recurrent { floats: usize },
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
    pub fn rows(&self, shape: &StateShape) -> usize {
        match *self {
            // A step writes all its rows before any attends, so the ring holds a batch more.
            Self::Cache { window: Some(window), .. } => shape.context.min(window + shape.batch),
            Self::Cache { window: None, .. } => shape.context,
            Self::Recurrent { .. } => 1,
        }
    }

    pub fn row_bytes(&self, shape: &StateShape) -> usize {
        match *self {
            Self::Cache { width, .. } => shape.kv.row_bytes(width),
            Self::Recurrent { floats } => floats * 4,
        }
    }

    pub fn bytes(&self, shape: &StateShape) -> usize {
        self.rows(shape) * self.row_bytes(shape)
    }
}
