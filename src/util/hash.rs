//! A hash that is the same in every build, for telling files apart.

/// FNV-1a. It is no defence against someone who wants a collision.
pub fn hash_bytes(bytes: &[u8]) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}
