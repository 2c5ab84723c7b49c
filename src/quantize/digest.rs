//! Hashes of whole sources, fast enough to take while converting. Journals store them, so a change
//! needs a new journal version.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Context, Result};
use crate::util::StableHash;

/// It is no defence against someone who wants a collision.
pub fn digest(seed: StableHash, bytes: &[u8]) -> StableHash {
    let (blocks, tail) = bytes.as_chunks::<32>();
    let mut lanes = [seed.0; 4];
    for block in blocks {
        for (lane, word) in lanes.iter_mut().zip(block.as_chunks::<8>().0) {
            let spread = u64::from_le_bytes(*word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            *lane = (*lane ^ spread).rotate_left(31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        }
    }
    seed.and(lanes.map(u64::to_le_bytes).as_flattened()).and(tail)
}

/// Of the file's first `len` bytes, or all if it has fewer.
pub fn digest_file(mut hash: StableHash, path: &Path, len: u64) -> Result<StableHash> {
    const CHUNK_BYTES: u64 = 1 << 20;
    let mut rest = File::open(path).context(|| path.display())?.take(len);
    let mut chunk = Vec::new();
    while rest.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk).context(|| path.display())? > 0 {
        hash = digest(hash, &chunk);
        chunk.clear();
    }
    Ok(hash)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_flipped_bits_cancel() {
        let mut seen = HashSet::new();
        for second in 0..70 * 8 {
            for first in 0..=second {
                let mut bytes = [0u8; 70];
                bytes[first / 8] |= 1 << (first % 8);
                bytes[second / 8] |= 1 << (second % 8);
                assert!(seen.insert(digest(StableHash::EMPTY, &bytes).0), "{first}, {second}");
            }
        }
    }
}
