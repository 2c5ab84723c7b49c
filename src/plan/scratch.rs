//! Lays values out in one scratch area, reusing the space of those that are no longer needed.

use std::ops::RangeInclusive;

use super::Plan;

/// The ops during which a buffer must keep its contents.
pub type Lifetime = RangeInclusive<usize>;

const ALIGNMENT: usize = 256;

impl Plan {
    /// Each value's lifetime, by id. A value outlives its last reader by one op, so that a back end
    /// may run two neighbours as one. The head can run many times, so its ends never die.
    pub fn lifetimes(&self) -> Vec<Lifetime> {
        let mut lifetimes = vec![0..=0; self.values.len()];
        for (index, op) in self.ops.iter().enumerate() {
            for value in op.writes() {
                lifetimes[value.id] = index..=index + 1;
            }
            for value in op.reads() {
                lifetimes[value.id] = *lifetimes[value.id].start()..=index + 1;
            }
        }
        for value in [self.hidden(), self.logits()] {
            lifetimes[value.id] = *lifetimes[value.id].start()..=self.ops.len();
        }
        lifetimes
    }
}

/// Gives each `(lifetime, bytes)` buffer an offset such that no two live ones overlap. Returns the
/// offsets and the total size.
pub fn pack(buffers: &[(Lifetime, usize)]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| *buffers[index].0.start());
    let mut offsets = vec![0; buffers.len()];
    // (offset, end, last op), sorted by offset.
    let mut live: Vec<(usize, usize, usize)> = Vec::new();
    let mut total = 0;
    for index in order {
        let (lifetime, bytes) = &buffers[index];
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        live.retain(|&(_, _, last)| last >= *lifetime.start());
        let (mut offset, mut place) = (0, 0);
        while let Some(&(start, end, _)) = live.get(place)
            && start < offset + bytes
        {
            (offset, place) = (end, place + 1);
        }
        live.insert(place, (offset, offset + bytes, *lifetime.end()));
        offsets[index] = offset;
        total = total.max(offset + bytes);
    }
    (offsets, total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_buffers_never_overlap_and_dead_ones_are_reused() {
        let buffers: Vec<_> = (0..200).map(|i| (i..=i + i * 7 % 5, 1 + i * 977 % 4000)).collect();
        let (offsets, total) = pack(&buffers);
        for (a, (life_a, bytes_a)) in buffers.iter().enumerate() {
            for (b, (life_b, bytes_b)) in buffers.iter().enumerate().skip(a + 1) {
                let apart =
                    offsets[a] + bytes_a <= offsets[b] || offsets[b] + bytes_b <= offsets[a];
                assert!(apart || life_a.end() < life_b.start(), "buffers {a} and {b} overlap");
            }
        }
        assert!(total < 10 * 4096, "{total} bytes for at most five live buffers");
    }
}
