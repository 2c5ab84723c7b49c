//! What a sequence keeps between steps.

use std::ops::Range;

use super::DECODE_ROWS;

/// The positions in a page of the caches that grow.
pub const PAGE_POSITIONS: usize = 256;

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

/// What decides the size of each state and of scratch.
#[derive(Clone, Copy, Debug)]
pub struct StateShape {
    /// The most positions in one sequence.
    pub context: usize,
    /// The most rows in a prefill step.
    pub batch: usize,
    /// The most rows in a decode step, at least [`DECODE_ROWS`].
    pub decode_rows: usize,
    /// The rows that a windowed cache's ring has beyond its window: the batch or, on a card, down
    /// to [`Self::span_rows`]. A longer span's rows wait in one buffer that all slots share.
    pub slack: usize,
    pub kv: KvFormat,
    pub capacity: Capacity,
    /// The blocks with the lowest ids have memory of their own. The others borrow theirs from the
    /// expert cache while they are in use.
    pub reserved: Capacity,
}

/// A number of blocks of state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub slots: usize,
    pub pages: usize,
}

/// Where a state's rows are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// In the pages of a sequence, which others with the same prefix may share.
    Page,
    /// In its slot: a ring, or recurrent state.
    Slot,
    /// A port, which has a row for each row of a step.
    Step,
}

impl StateShape {
    /// Room for one sequence.
    pub fn single(context: usize, batch: usize, kv: KvFormat) -> Self {
        let capacity = Capacity { slots: 1, pages: context.div_ceil(PAGE_POSITIONS) };
        let (decode_rows, slack, reserved) = (DECODE_ROWS, batch, capacity);
        Self { context, batch, decode_rows, slack, kv, capacity, reserved }
    }

    /// The pages of a sequence that fills the context.
    pub fn context_pages(&self) -> usize {
        self.context.div_ceil(PAGE_POSITIONS)
    }

    /// The most rows that one sequence has in a decode step.
    pub fn span_rows(&self) -> usize {
        self.batch.min(DECODE_ROWS)
    }

    /// The most rows in a step of either phase.
    pub fn step_rows(&self) -> usize {
        self.batch.max(self.decode_rows)
    }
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

    /// A window that takes in most of the context is kept whole, as saved states have it.
    pub fn home(&self, shape: &StateShape) -> Home {
        match *self {
            Self::Cache { window: Some(window), .. } if window + shape.batch < shape.context => {
                Home::Slot
            }
            Self::Cache { .. } | Self::Pooled { .. } | Self::Index { .. } => Home::Page,
            Self::Recent { .. } | Self::Recurrent { .. } => Home::Slot,
            Self::Port { .. } => Home::Step,
        }
    }

    /// The rows of a paged state that lie in a sequence's `page`th page: those written there.
    pub fn rows_in_page(&self, page: usize) -> Range<usize> {
        page * PAGE_POSITIONS / self.stride()..(page + 1) * PAGE_POSITIONS / self.stride()
    }

    /// Which of a sequence's pages has this row of a paged state, and its index there.
    pub fn locate(&self, row: usize) -> (usize, usize) {
        let written_at = (row + 1) * self.stride() - 1;
        (written_at / PAGE_POSITIONS, written_at % PAGE_POSITIONS / self.stride())
    }

    /// Its size in one block of its [`Home`].
    pub fn block_bytes(&self, shape: &StateShape) -> usize {
        match self.home(shape) {
            Home::Page => PAGE_POSITIONS.div_ceil(self.stride()) * self.row_bytes(shape),
            Home::Slot => self.bytes(shape),
            Home::Step => shape.step_rows() * self.row_bytes(shape),
        }
    }

    /// For a sequence that fills the context.
    pub fn rows(&self, shape: &StateShape) -> usize {
        match *self {
            // A span writes all its rows before any attends, so the ring holds more than a window.
            Self::Cache { window: Some(window), .. } if self.home(shape) == Home::Slot => {
                window + shape.slack
            }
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
