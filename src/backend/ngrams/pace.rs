//! How many rows a prompt reads from the drive, and how many the drive gives in a second.

use std::time::{Duration, Instant};

use super::cache::Miss;
use super::reader::Reader;
use super::sizes;
use crate::error::Result;
use crate::experts::Io;
use crate::gguf::Gguf;
use crate::plan::{NgramTable, Plan};
use crate::util::Rng;

const PROBE_TIME: Duration = Duration::from_millis(250);
/// Rounds double up to a chunk's worth of rows, so that a slow drive is not timed for long.
const PROBE_ROWS: [u32; 2] = [128, 16_384];

/// With no n-gram repeated. `None` without a table, or with one that stays in its cache.
pub fn reads_per_token(plan: &Plan, step_rows: usize) -> Option<(NgramTable, usize)> {
    let ([wanted, slots], table) = (sizes(plan, step_rows)?, plan.ngram_ops().next()?.table);
    (slots < table.rows).then_some((table, wanted / step_rows))
}

/// Random rows a second, in the last and largest round.
pub fn read_rate(gguf: &Gguf, table: NgramTable, io: Io) -> Result<f64> {
    let mut reader = Reader::new(&gguf.shards()[table.shard], table, io)?;
    let [mut rows, most_rows] = PROBE_ROWS;
    let mut slots = vec![0; most_rows as usize * table.row_bytes()];
    let (mut rng, started) = (Rng::new(Rng::fresh_seed()), Instant::now());
    loop {
        let miss = |slot| Miss { row: rng.below(table.rows) as u32, slot };
        let (misses, round_started) = (Vec::from_iter((0..rows).map(miss)), Instant::now());
        reader.read(&misses, &mut slots)?;
        if started.elapsed() >= PROBE_TIME {
            return Ok(f64::from(rows) / round_started.elapsed().as_secs_f64());
        }
        rows = most_rows.min(2 * rows);
    }
}
