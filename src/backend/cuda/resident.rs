//! The weights that every token reads.

use std::ops::Range;

use super::Gpu;
use super::split::Share;
use crate::backend::weights;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::plan::{BlockLayout, Cut, Op, Plan, StateShape, Weight};
use crate::sys::cuda::{Address, DeviceBuf, HostBuf};
use crate::util::Progress;

/// Each item starts on a boundary and is followed by bytes that a wide load may run into.
fn padded(bytes: usize) -> usize {
    (bytes + 16).next_multiple_of(256)
}

pub fn dense_bytes(plan: &Plan) -> usize {
    plan.resident_weights().iter().map(|&weight| padded(plan.tensor(weight).bytes())).sum()
}

/// What leaves the main card with a section.
#[derive(Clone, Copy, Debug, Default)]
pub struct SectionBytes {
    pub dense_bytes: usize,
    pub state_bytes: usize,
}

impl SectionBytes {
    pub fn total(&self) -> usize {
        self.dense_bytes + self.state_bytes
    }
}

/// Leaves out the weights that other ops read too: small tables, which each card copies.
pub fn section_bytes(plan: &Plan, cut: Cut, shape: &StateShape) -> Vec<SectionBytes> {
    let mut readers = vec![None::<[usize; 2]>; plan.tensors.len()];
    for (index, op) in plan.ops.iter().enumerate() {
        op.weights(plan).iter().for_each(|id| readers[id.0].get_or_insert([index; 2])[1] = index);
    }
    let measure = |ops: Range<usize>| {
        let own = |readers: &Option<[usize; 2]>| {
            readers.is_some_and(|ends| ends.iter().all(|end| ops.contains(end)))
        };
        let tensors = plan.tensors.iter().zip(&readers).filter(|(_, readers)| own(readers));
        let mut states: Vec<_> = plan.ops[ops.clone()].iter().flat_map(Op::states).collect();
        states.sort_unstable_by_key(|state| state.0);
        states.dedup();
        SectionBytes {
            dense_bytes: tensors.map(|(tensor, _)| padded(tensor.bytes())).sum(),
            state_bytes: BlockLayout::new(plan, shape, states).bytes(shape.capacity),
        }
    };
    plan.sections(cut).into_iter().map(measure).collect()
}

/// One card's. To ask it for another card's weight is a bug, and panics.
pub struct Resident {
    _dense: DeviceBuf,
    _overflow: HostBuf,
    /// By weight: where prefill brings one that overflowed, since it reads each many times.
    staging: Vec<Option<Address>>,
    addresses: Vec<Option<Address>>,
}

impl Resident {
    /// Weights beyond `vram_bytes` stay in pinned host memory, where kernels read them in place.
    pub fn load(
        gpu: &Gpu,
        gguf: &Gguf,
        plan: &Plan,
        share: &Share,
        vram_bytes: usize,
    ) -> Result<Self> {
        // The largest overflow, since they cross the bus in the fewest, longest reads.
        let mut order = share.weights(plan);
        let total_bytes: usize = order.iter().map(|&weight| plan.tensor(weight).bytes()).sum();
        order.sort_by_key(|&weight| plan.tensor(weight).bytes());
        let trunk = plan.ops[..plan.head_start].iter().flat_map(|op| op.weights(plan));
        let largest = trunk.map(|weight| padded(plan.tensor(weight).bytes())).max().unwrap_or(0);
        let needed = order.iter().map(|&weight| padded(plan.tensor(weight).bytes())).sum();
        let staged = (largest..needed).contains(&vram_bytes);
        let mut ends = [if staged { largest } else { 0 }, 0];
        let mut place = |weight: Weight| {
            let bytes = padded(plan.tensor(weight).bytes());
            let overflows = ends[0] + bytes > vram_bytes;
            let end = &mut ends[usize::from(overflows)];
            *end += bytes;
            (weight, overflows, *end - bytes)
        };
        let mut places: Vec<_> = order.into_iter().map(&mut place).collect();
        places.sort_by_key(|(weight, ..)| weight.0);

        let dense = DeviceBuf::new(&gpu.context, ends[0])?;
        let mut overflow = HostBuf::new(&gpu.context, ends[1])?;
        let mut addresses = vec![None; plan.tensors.len()];
        let mut staging = vec![None; plan.tensors.len()];
        let mut progress = Progress::bytes("loading weights", total_bytes as u64);
        let mut done = 0;
        for (weight, overflows, offset) in places {
            let tensor = plan.tensor(weight);
            if overflows {
                // SAFETY: no kernel knows of the buffer yet.
                weights::read(gguf, tensor, unsafe {
                    &mut overflow.items()[offset..][..tensor.bytes()]
                })?;
                addresses[weight.0] = Some(overflow.address() + offset as u64);
                staging[weight.0] = staged.then(|| dense.address());
            } else {
                weights::read_pieces(gguf, tensor, |at, piece| {
                    gpu.stream.upload(&dense, offset + at, piece)
                })?;
                addresses[weight.0] = Some(dense.at(offset, tensor.bytes()));
            }
            done += tensor.bytes();
            progress.update(done as u64);
        }

        Ok(Self { _dense: dense, _overflow: overflow, staging, addresses })
    }

    /// Null for `None`.
    pub fn weight(&self, weight: impl Into<Option<Weight>>) -> Address {
        weight.into().map_or(0, |weight| self.addresses[weight.0].expect("a weight of this card"))
    }

    pub fn staging(&self, weight: Weight) -> Option<Address> {
        self.staging[weight.0]
    }
}
