//! Numbers every expert, and says where it is in the files and how it lies in a cache slot.
//!
//! A slot has three parts, one for each matrix. A part starts on a sector boundary and holds a read
//! widened to whole sectors, so the disk writes straight into it. Every tier uses this layout.

use std::ops::Range;

use crate::formats::Format;
use crate::plan::{Activation, Bank, BankId, BankMatrix};
use crate::sys::files::SECTOR_BYTES;

/// Kernels load this many bytes at a time, and may read as far past a matrix's end.
const LOAD_BYTES: usize = 16;

/// Counts through the experts of all banks, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExpertId(pub u32);

impl ExpertId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The experts whose slots have one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub slot_bytes: usize,
    pub experts: usize,
    /// The most that one row picks in one layer.
    pub top_k: usize,
}

/// One matrix of one expert.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub shard: usize,
    pub file_offset: u64,
    pub bytes: usize,
    pub part_start: usize,
}

impl Extent {
    /// How far into its first sector the matrix starts.
    pub fn lead_bytes(&self) -> usize {
        (self.file_offset % SECTOR_BYTES as u64) as usize
    }

    /// Where the matrix is in a slot that is ready.
    pub fn slot_offset(&self) -> usize {
        self.part_start + self.lead_bytes() / LOAD_BYTES * LOAD_BYTES
    }
}

#[derive(Clone)]
struct Entry {
    bank: Bank,
    first: usize,
    class: usize,
    matrix_bytes: [usize; 3],
    part_starts: [usize; 3],
}

#[derive(Clone)]
pub struct Catalog {
    entries: Vec<Entry>,
    classes: Vec<Class>,
    bank_of: Vec<u32>,
}

impl Catalog {
    pub fn new(banks: &[Bank]) -> Self {
        let mut catalog = Self { entries: Vec::new(), classes: Vec::new(), bank_of: Vec::new() };
        for (index, bank) in banks.iter().enumerate() {
            let matrix_bytes = bank.matrices.map(|matrix| matrix.bytes());
            // The spare sector takes the lead and the bytes that a last load runs over.
            let [gate, up, down] =
                matrix_bytes.map(|bytes| bytes.next_multiple_of(SECTOR_BYTES) + SECTOR_BYTES);
            let class = catalog.join_class(bank, gate + up + down);
            let (first, part_starts) = (catalog.len(), [0, gate, gate + up]);
            let bank = bank.clone();
            catalog.bank_of.resize(first + bank.experts, index as u32);
            catalog.entries.push(Entry { bank, first, class, matrix_bytes, part_starts });
        }
        catalog
    }

    /// Equal banks that are in no file, for running the policy alone.
    pub fn uniform(layers: usize, experts: usize, top_k: usize) -> Self {
        Self::new(&Vec::from_iter((0..layers).map(|layer| byte_bank(layer, experts, top_k, 4, 0))))
    }

    fn join_class(&mut self, bank: &Bank, slot_bytes: usize) -> usize {
        let known = self.classes.iter().position(|class| class.slot_bytes == slot_bytes);
        let index = known.unwrap_or_else(|| {
            self.classes.push(Class { slot_bytes, experts: 0, top_k: 0 });
            self.classes.len() - 1
        });
        let class = &mut self.classes[index];
        class.experts += bank.experts;
        class.top_k = class.top_k.max(bank.top_k);
        index
    }

    pub fn len(&self) -> usize {
        self.bank_of.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bank_of.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = ExpertId> + use<> {
        (0..self.len() as u32).map(ExpertId)
    }

    pub fn banks(&self) -> impl Iterator<Item = (BankId, &Bank)> {
        self.entries.iter().enumerate().map(|(index, entry)| (BankId(index), &entry.bank))
    }

    /// The indices of a bank's experts.
    pub fn span(&self, bank: BankId) -> Range<usize> {
        let entry = &self.entries[bank.0];
        entry.first..entry.first + entry.bank.experts
    }

    pub fn id(&self, bank: BankId, expert: usize) -> ExpertId {
        let span = self.span(bank);
        assert!(expert < span.len(), "bank {} has no expert {expert}", bank.0);
        ExpertId((span.start + expert) as u32)
    }

    pub fn locate(&self, id: ExpertId) -> (BankId, usize) {
        (BankId(self.bank_of[id.index()] as usize), id.index() - self.entry(id).first)
    }

    fn entry(&self, id: ExpertId) -> &Entry {
        &self.entries[self.bank_of[id.index()] as usize]
    }

    /// The size of the three matrices, without padding.
    pub fn bytes(&self, id: ExpertId) -> usize {
        self.entry(id).matrix_bytes.iter().sum()
    }

    pub fn class(&self, id: ExpertId) -> usize {
        self.entry(id).class
    }

    pub fn slot_bytes(&self, id: ExpertId) -> usize {
        self.classes[self.class(id)].slot_bytes
    }

    pub fn bank(&self, bank: BankId) -> &Bank {
        &self.entries[bank.0].bank
    }

    pub fn classes(&self) -> &[Class] {
        &self.classes
    }

    pub fn part_starts(&self, bank: BankId) -> [usize; 3] {
        self.entries[bank.0].part_starts
    }

    pub fn extents(&self, id: ExpertId) -> [Extent; 3] {
        let entry = self.entry(id);
        let expert = (id.index() - entry.first) as u64;
        std::array::from_fn(|part| {
            let matrix = &entry.bank.matrices[part];
            Extent {
                shard: matrix.shard,
                file_offset: matrix.offset + expert * matrix.stride,
                bytes: entry.matrix_bytes[part],
                part_start: entry.part_starts[part],
            }
        })
    }

    /// Where gate, up and down start in the expert's slot: multiples of 16.
    pub fn offsets(&self, id: ExpertId) -> [usize; 3] {
        self.extents(id).map(|extent| extent.slot_offset())
    }

    /// The lookups that one token makes.
    pub fn picks_per_token(&self) -> usize {
        self.entries.iter().map(|entry| entry.bank.top_k).sum()
    }

    /// The size of a cache that holds every expert.
    pub fn total_slot_bytes(&self) -> usize {
        self.classes.iter().map(|class| class.experts * class.slot_bytes).sum()
    }

    /// The size of a cache with this many slots in each class.
    pub fn bytes_of(&self, slots: &[usize]) -> usize {
        self.classes.iter().zip(slots).map(|(class, slots)| slots * class.slot_bytes).sum()
    }

    /// Slots for each class, in proportion to its experts. With `floor`, a class gets one row's
    /// picks first, even if that exceeds the budget.
    pub fn slots_for(&self, budget_bytes: usize, floor: bool) -> Vec<usize> {
        let mut slots = vec![0; self.classes.len()];
        self.share_out(budget_bytes, floor, &mut slots);
        slots
    }

    /// As [`Self::slots_for`], without allocating.
    pub fn share_out(&self, budget_bytes: usize, floor: bool, slots: &mut [usize]) {
        let least = |class: &Class| if floor { class.top_k.min(class.experts) } else { 0 };
        slots.iter_mut().zip(&self.classes).for_each(|(slots, class)| *slots = least(class));
        let floor_bytes = self.bytes_of(slots);
        let wanted_bytes = self.total_slot_bytes() - floor_bytes;
        let granted_bytes = budget_bytes.saturating_sub(floor_bytes).min(wanted_bytes);
        for (class, slots) in self.classes.iter().zip(&mut *slots) {
            let share = (class.experts - *slots) as u128 * granted_bytes as u128;
            *slots += (share / wanted_bytes.max(1) as u128) as usize;
        }
        let mut spare_bytes = budget_bytes.saturating_sub(self.bytes_of(slots));
        for (class, slots) in self.classes.iter().zip(slots) {
            if *slots < class.experts && class.slot_bytes <= spare_bytes {
                *slots += 1;
                spare_bytes -= class.slot_bytes;
            }
        }
    }
}

/// A bank of matrices of `bytes` each, a multiple of 4, that lie end to end from `offset` on.
pub(super) fn byte_bank(
    layer: usize,
    experts: usize,
    top_k: usize,
    bytes: usize,
    offset: u64,
) -> Bank {
    let matrix = |role: usize| BankMatrix {
        format: Format::F32,
        cols: bytes / 4,
        rows: 1,
        shard: 0,
        offset: offset + (role * experts * bytes) as u64,
        stride: bytes as u64,
        scales: None,
        biases: None,
    };
    Bank { layer, experts, top_k, matrices: [0, 1, 2].map(matrix), activation: Activation::SwiGlu }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_part_holds_its_widened_read_and_a_load_past_its_matrix() {
        for bytes in [4, 4080, 4092, 4096, 4100, 8188] {
            let catalog = Catalog::new(&[byte_bank(0, 1100, 1, bytes, 3)]);
            let [_, up, down] = catalog.part_starts(BankId(0));
            let ends = [up, down, catalog.classes()[0].slot_bytes];
            for (extent, end) in
                catalog.ids().flat_map(|id| catalog.extents(id).into_iter().zip(ends))
            {
                assert_eq!((end % SECTOR_BYTES, extent.slot_offset() % LOAD_BYTES), (0, 0));
                assert!(extent.part_start + extent.lead_bytes() + bytes <= end);
                assert!(extent.slot_offset() + bytes + LOAD_BYTES <= end);
            }
        }
    }

    #[test]
    fn a_budget_is_shared_in_proportion_and_exceeded_only_for_the_floor() {
        let small = |layer| byte_bank(layer, 100, 2, 4096, 0);
        let catalog = Catalog::new(&[small(0), byte_bank(1, 100, 4, 40960, 0), small(2)]);
        let total_bytes = catalog.total_slot_bytes();
        assert_eq!(catalog.slots_for(0, false), [0, 0]);
        assert_eq!(catalog.slots_for(0, true), [2, 4]);
        assert_eq!(catalog.slots_for(total_bytes / 4, false), [50, 25]);
        assert_eq!(catalog.slots_for(usize::MAX, true), [200, 100]);
        for budget_bytes in (catalog.bytes_of(&[2, 4])..total_bytes).step_by(99_991) {
            let unused_bytes =
                budget_bytes - catalog.bytes_of(&catalog.slots_for(budget_bytes, true));
            assert!(unused_bytes < catalog.classes()[1].slot_bytes, "budget {budget_bytes}");
        }
    }
}
