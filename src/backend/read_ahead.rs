//! Keeps the disk busy with the resident weights while a back end is still pinning its memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use crate::gguf::Gguf;
use crate::plan::{Plan, Source, Tensor};

/// Linux reads no more for one piece of advice than the drive's read-ahead, which may be this small.
const PIECE_BYTES: usize = 128 << 10;

pub struct ReadAhead<'a> {
    gguf: &'a Gguf,
    /// Each one's shard, offset and length, in the order in which they are loaded.
    extents: Vec<(usize, u64, usize)>,
}

impl<'a> ReadAhead<'a> {
    /// For the first weights, up to `most_bytes` of page cache.
    pub fn new(gguf: &'a Gguf, plan: &Plan, mut most_bytes: usize) -> Self {
        let extent = |tensor: &Tensor| match tensor.source {
            Source::File { shard, offset, stored } => {
                let bytes = (tensor.rows * stored.bytes(tensor.cols)).min(most_bytes);
                most_bytes -= bytes;
                (bytes > 0).then_some((shard, offset, bytes))
            }
            _ => None,
        };
        Self { gguf, extents: plan.tensors.iter().filter_map(extent).collect() }
    }

    /// Runs `load`. The caller drops what is then left in the page cache.
    pub fn during<T>(self, load: impl FnOnce() -> T) -> T {
        let (shards, done) = (self.gguf.shards(), AtomicBool::new(false));
        let ask = || {
            for &(shard, offset, bytes) in &self.extents {
                for start in (0..bytes).step_by(PIECE_BYTES).take_while(|_| !done.load(Relaxed)) {
                    shards[shard].expect(offset + start as u64, PIECE_BYTES.min(bytes - start));
                }
            }
        };
        thread::scope(|scope| {
            // Without the thread, loading is only slower.
            let _ = thread::Builder::new().name("read-ahead".into()).spawn_scoped(scope, ask);
            let loaded = load();
            done.store(true, Relaxed);
            loaded
        })
    }
}
