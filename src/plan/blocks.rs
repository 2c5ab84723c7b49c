//! Where each state lies in a page, a slot or the ports.

use super::{Capacity, Home, Plan, StateId, StateShape};

/// Each state starts on such a boundary.
const ALIGNMENT: usize = 256;
/// What a card's wide load may run into after a state.
const GAP_BYTES: usize = 16;

/// Of some of a plan's states: those of one device.
#[derive(Clone, Debug)]
pub struct BlockLayout {
    offsets: Vec<Option<usize>>,
    /// By [`Home`].
    bytes: [usize; 3],
}

impl BlockLayout {
    pub fn new(plan: &Plan, shape: &StateShape, ids: impl IntoIterator<Item = StateId>) -> Self {
        Self::with_gap(plan, shape, ids, GAP_BYTES)
    }

    /// Of all states, for the CPU, which reads nothing past a row.
    pub fn packed(plan: &Plan, shape: &StateShape) -> Self {
        Self::with_gap(plan, shape, (0..plan.states.len()).map(StateId), 0)
    }

    fn with_gap(
        plan: &Plan,
        shape: &StateShape,
        ids: impl IntoIterator<Item = StateId>,
        gap_bytes: usize,
    ) -> Self {
        let (mut offsets, mut bytes) = (vec![None; plan.states.len()], [0; 3]);
        for id in ids {
            let end = &mut bytes[plan.state(id).home(shape) as usize];
            offsets[id.0] = Some(*end);
            *end += (plan.state(id).block_bytes(shape) + gap_bytes).next_multiple_of(ALIGNMENT);
        }
        Self { offsets, bytes }
    }

    pub fn of_all(plan: &Plan, shape: &StateShape) -> Self {
        Self::new(plan, shape, (0..plan.states.len()).map(StateId))
    }

    /// Within a block of its home, unless it is another device's.
    pub fn offset(&self, state: StateId) -> Option<usize> {
        self.offsets[state.0]
    }

    pub fn block_bytes(&self, home: Home) -> usize {
        self.bytes[home as usize]
    }

    /// Of so many slots and pages, and the ports.
    pub fn bytes(&self, Capacity { slots, pages }: Capacity) -> usize {
        let [page, slot, ports] = self.bytes;
        pages * page + slots * slot + ports
    }
}
