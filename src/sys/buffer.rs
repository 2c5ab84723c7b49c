//! An arena with a single owner, seen as bytes or as floats.

use std::ops::{Deref, DerefMut, Range};

use super::memory::Arena;
use crate::error::{Context, Result};
use crate::util::Size;

/// Starts as zeros, on a page boundary.
pub struct Buffer(Arena);

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        Arena::new(bytes).map(Self).context(|| format!("cannot allocate {}", Size(bytes as u64)))
    }

    /// Gives up a range's contents, so that it takes no memory until it is touched again.
    pub fn release(&mut self, range: Range<usize>) {
        // SAFETY: the borrow is exclusive, and the bytes stay initialized.
        unsafe { self.0.release(range) }
    }

    pub fn floats(&self) -> &[f32] {
        // SAFETY: as in `deref`; the start is aligned, and any four bytes are a float.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.len() / 4) }
    }

    pub fn floats_mut(&mut self) -> &mut [f32] {
        // SAFETY: as in `floats`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr().cast(), self.len() / 4) }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the arena's bytes are initialized, and are reached only through this owner.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.bytes()) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr(), self.0.bytes()) }
    }
}
