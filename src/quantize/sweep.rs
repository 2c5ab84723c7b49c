//! Spreads the tasks of a file over threads, and shows their progress.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use super::transcode::{Scratch, Task};
use crate::error::{Context, Result};
use crate::sys::workers::Workers;
use crate::util::Progress;

/// Tasks for each thread between two reports.
const BATCH_TASKS: usize = 128;
/// Keeps the threads' buffers under 1 GiB.
const MAX_THREADS: usize = 256;

/// Returns the sum of the digests that `work` gives. `report` hears of each finished batch: its
/// number of tasks, and their sum.
pub fn sweep<'a>(
    label: String,
    threads: usize,
    mut tasks: impl Iterator<Item = Task<'a>> + Clone,
    work: impl Fn(&Task, &mut Scratch) -> Result<u64> + Sync,
    mut report: impl FnMut(usize, u64) -> Result<()>,
) -> Result<u64> {
    let mut workers = Workers::new(threads.min(MAX_THREADS), Duration::ZERO)?;
    let mut scratch: Vec<_> = (0..workers.count()).map(|_| Scratch::default()).collect();
    let total_bytes = tasks.clone().map(|task| task.source_bytes() as u64).sum();
    // The line, the bytes done and their digest.
    let state = Mutex::new((Progress::bytes(label, total_bytes), 0, 0u64));
    let mut digest = 0;
    loop {
        let batch: Vec<Task> = tasks.by_ref().take(BATCH_TASKS * workers.count()).collect();
        if batch.is_empty() {
            return Ok(digest);
        }
        let failure = OnceLock::new();
        workers.run_with(&mut scratch, batch.len(), |index, scratch| {
            let task = &batch[index];
            let done = work(task, scratch).context(|| format!("tensor {}", task.piece.tensor.name));
            match (done, state.lock().as_deref_mut()) {
                (Ok(digest), Ok((line, bytes, sum))) => {
                    *sum = sum.wrapping_add(digest);
                    *bytes += task.source_bytes() as u64;
                    line.update(*bytes);
                }
                (Err(error), _) => _ = failure.set(error),
                (_, Err(_)) => {}
            }
        });
        failure.into_inner().map_or(Ok(()), Err)?;
        let sum = state.lock().expect("no task panics").2;
        report(batch.len(), sum.wrapping_sub(digest))?;
        digest = sum;
    }
}
