//! A hash that is the same in every build, for telling files apart.

/// FNV-1a. It is no defence against someone who wants a collision.
#[derive(Clone, Copy)]
pub struct StableHash(pub u64);

impl StableHash {
    pub const EMPTY: Self = Self(0xcbf2_9ce4_8422_2325);

    pub fn and(self, bytes: &[u8]) -> Self {
        let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self(bytes.iter().fold(self.0, step))
    }
}

pub fn hash_bytes(bytes: &[u8]) -> u64 {
    StableHash::EMPTY.and(bytes).0
}
