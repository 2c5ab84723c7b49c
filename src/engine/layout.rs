//! Which bytes of a back end's state stand for a position.

use std::ops::Range;

use crate::plan::{KvFormat, State, StateId, StateShape};

/// Bounds the buffer through which state is copied.
const PIECE_BYTES: usize = 4 << 20;

pub struct Layout {
    states: Vec<State>,
    pub shape: StateShape,
}

/// A run of bytes of one state.
#[derive(Clone, Copy)]
pub struct Piece {
    pub state: StateId,
    pub offset: usize,
    pub bytes: usize,
}

impl Layout {
    pub fn new(states: &[State], shape: StateShape) -> Self {
        Self { states: states.to_vec(), shape }
    }

    /// How many positions a state can go back and still have what it needs, unless it is any.
    fn reach_of(&self, state: &State) -> Option<usize> {
        let rows = state.rows(&self.shape);
        match *state {
            State::Cache { window, .. } => {
                window.filter(|_| rows < self.shape.context).map(|window| rows - window)
            }
            State::Pooled { .. } | State::Index { .. } | State::Port { .. } => None,
            State::Recent { depth, .. } => Some(rows - depth),
            State::Recurrent { .. } => Some(0),
        }
    }

    /// How many positions all states can go back without a checkpoint, unless it is any.
    pub fn reach(&self) -> Option<usize> {
        self.states.iter().filter_map(|state| self.reach_of(state)).min()
    }

    pub fn row_bytes(&self, state: StateId) -> usize {
        self.states[state.0].row_bytes(&self.shape)
    }

    fn pieces(&self, index: usize, rows: Range<usize>) -> impl Iterator<Item = Piece> + use<> {
        let row_bytes = self.row_bytes(StateId(index));
        let (state, end) = (StateId(index), rows.end * row_bytes);
        let offsets = (rows.start * row_bytes..end).step_by(PIECE_BYTES);
        offsets.map(move |offset| Piece { state, offset, bytes: PIECE_BYTES.min(end - offset) })
    }

    /// The rows before `position` of the states that keep every position.
    pub fn lasting(&self, position: usize) -> Vec<Piece> {
        let indices = (0..self.states.len())
            .filter(|&index| !matches!(self.states[index], State::Port { .. }));
        let lasting = indices.filter(|&index| self.reach_of(&self.states[index]).is_none());
        lasting
            .flat_map(|index| self.pieces(index, 0..position / self.states[index].stride()))
            .collect()
    }

    /// What the other states hold at `position`, oldest first, whatever the size of their rings.
    pub fn fleeting(&self, position: usize) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (index, state) in self.states.iter().enumerate() {
            let Some(reach) = self.reach_of(state) else { continue };
            let rows = state.rows(&self.shape);
            let kept = match state {
                State::Recurrent { .. } => rows,
                _ => position.min(rows - reach),
            };
            let first = position.saturating_sub(kept) % rows;
            pieces.extend(self.pieces(index, first..rows.min(first + kept)));
            pieces.extend(self.pieces(index, 0..(first + kept).saturating_sub(rows)));
        }
        pieces
    }

    pub fn total_bytes(&self) -> usize {
        self.states.iter().map(|state| state.bytes(&self.shape)).sum()
    }

    /// The size of the largest checkpoint.
    pub fn checkpoint_bytes(&self) -> usize {
        bytes_of(&self.fleeting(self.shape.context))
    }

    /// Equal for two layouts exactly when one can read what the other saved. It goes into the names
    /// of users' files, so its wording must not change.
    pub fn describe(&self) -> String {
        let kv = match self.shape.kv {
            KvFormat::F32 => "f32",
            KvFormat::F16 => "f16",
            KvFormat::Fp8 => "fp8",
            KvFormat::Q8 => "q8",
            KvFormat::Q4 => "q4",
        };
        let describe = |state: &State| {
            let (kind, extent) = match *state {
                State::Cache { window, .. } => ("cache", window.unwrap_or(0)),
                State::Pooled { stride, .. } => ("pooled", stride),
                State::Index { stride, .. } => ("index", stride),
                State::Recent { depth, .. } => ("recent", depth),
                State::Port { .. } => ("port", 0),
                State::Recurrent { journal, .. } => ("recurrent", journal),
            };
            let kept = if self.reach_of(state).is_none() { "all" } else { "some" };
            format!(", {kind} {} {extent} {kept}", state.width())
        };
        self.states.iter().map(describe).fold(kv.into(), |text: String, more| text + &more)
    }
}

pub fn bytes_of(pieces: &[Piece]) -> usize {
    pieces.iter().map(|piece| piece.bytes).sum()
}
