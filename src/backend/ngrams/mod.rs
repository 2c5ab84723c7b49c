//! The tier of an n-gram table, for any back end.
//!
//! Token ids alone say which rows a step needs. So all that the cache lacks are read together and
//! each once, and a thread reads those of a prompt's next chunk while this one is computed.

mod cache;
mod pace;
mod reader;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};

use self::cache::{Miss, RowCache};
pub use self::pace::{read_rate, reads_per_token};
use self::reader::Reader;
use super::{Phase, Step, with_rows};
use crate::error::Result;
use crate::experts::Io;
use crate::formats::decode;
use crate::gguf::Gguf;
use crate::plan::{MAX_NGRAM, Ngrams, Op, Plan, Value};
use crate::sys::workers::Workers;

/// The rows of some ten thousand tokens, among which a text's common n-grams stay.
const CACHE_BYTES: usize = 64 << 20;
/// Nothing hides the reads of a prompt's first chunk. Where the rest of a step is quick, it has only
/// so many tokens, and each later one half as many more, which take about as long to read as the
/// one before takes to compute.
const FIRST_CHUNK: usize = 1024;
/// Fewer tokens than this are not worth a step of their own.
const LEAST_CHUNK: usize = 512;
/// Rows that one worker decodes at a time.
const ROWS_PER_TASK: usize = 512;

pub struct NgramRows {
    shared: Arc<Mutex<Shared>>,
    /// The tokens to read ahead for, after the first `known`, which are only their context.
    upcoming: Vec<u32>,
    known: usize,
    /// The position of the first token after those.
    upcoming_start: usize,
    step_rows: usize,
    /// Whether a prompt starts with short chunks.
    ramps: bool,
    /// The positions that were last read ahead.
    ahead: Range<usize>,
    /// Of the plan's n-gram ops, those that the present step runs.
    due: Range<usize>,
    reading_ahead: Option<JoinHandle<()>>,
}

struct Shared {
    ops: Vec<Ngrams>,
    cache: RowCache,
    reader: Reader,
    /// Row numbers, which a fetch turns into slots.
    wanted: Vec<u32>,
    misses: Vec<Miss>,
}

/// The most rows that a step wants, and the cache's slots. `None` without a table.
fn sizes(plan: &Plan, step_rows: usize) -> Option<[usize; 2]> {
    let table = plan.ngram_ops().next()?.table;
    let wanted = step_rows * plan.ngram_ops().map(|op| op.heads.len()).sum::<usize>();
    Some([wanted, (CACHE_BYTES / table.row_bytes()).max(2 * wanted).min(table.rows)])
}

impl NgramRows {
    /// The memory that [`Self::open`] takes.
    pub fn bytes(plan: &Plan, step_rows: usize) -> usize {
        let both = plan.ngram_ops().next().zip(sizes(plan, step_rows));
        both.map_or(0, |(Ngrams { table, .. }, [wanted, slots])| {
            let lists = wanted * (size_of::<u32>() + size_of::<Miss>());
            RowCache::bytes(slots, table.row_bytes()) + Reader::bytes(table) + lists
        })
    }

    /// `None` if the plan has no table. `is_quick` says that a step takes little longer than reading
    /// its rows, and that its time follows their number.
    pub fn open(
        gguf: &Gguf,
        plan: &Plan,
        step_rows: usize,
        io: Io,
        is_quick: bool,
    ) -> Result<Option<Self>> {
        let Some([wanted, slots]) = sizes(plan, step_rows) else { return Ok(None) };
        let ops: Vec<Ngrams> = plan.ngram_ops().cloned().collect();
        let table = ops[0].table;
        let shared = Shared {
            ops,
            cache: RowCache::new(slots, table.row_bytes())?,
            reader: Reader::new(&gguf.shards()[table.shard], table, io)?,
            wanted: Vec::with_capacity(wanted),
            misses: Vec::with_capacity(wanted),
        };
        Ok(Some(Self {
            shared: Arc::new(Mutex::new(shared)),
            upcoming: Vec::with_capacity(step_rows + MAX_NGRAM),
            known: 0,
            upcoming_start: 0,
            step_rows,
            ramps: is_quick && slots < table.rows,
            ahead: 0..0,
            due: 0..0,
            reading_ahead: None,
        }))
    }

    /// See [`Backend::prefetch`](super::Backend::prefetch).
    pub fn prefetch(&mut self, tokens: &[u32], first: usize) {
        (self.known, self.upcoming_start) = (first.min(MAX_NGRAM - 1), first);
        self.upcoming.clear();
        self.upcoming.extend(&tokens[first - self.known..tokens.len().min(first + self.step_rows)]);
    }

    /// See [`Backend::chunk_rows`](super::Backend::chunk_rows).
    pub fn chunk_rows(&self, pending: Range<usize>) -> usize {
        match self.ramps {
            true if pending.start == self.ahead.start && !self.ahead.is_empty() => self.ahead.len(),
            true => chunk_after(0, pending.len()),
            false => pending.len(),
        }
    }

    /// Before a step that runs these ops of the plan.
    pub fn begin_step(&mut self, plan: &Plan, ops: Range<usize>) {
        let count = |ops: &[Op]| ops.iter().filter(|op| matches!(op, Op::Ngrams(_))).count();
        let first = count(&plan.ops[..ops.start]);
        self.due = first..first + count(&plan.ops[ops]);
    }

    /// Writes the step's rows of the op that makes `value`.
    pub fn look_up(
        &mut self,
        value: Value,
        step: Step,
        workers: &mut Workers,
        out: &mut [f32],
    ) -> Result<()> {
        self.await_read_ahead();
        let mut guard = lock(&self.shared);
        let shared = &mut *guard;
        let index = shared.ops.iter().position(|op| op.out == value).expect("a plan's op");
        shared.wanted.clear();
        for (span, rows) in with_rows(step.spans) {
            let before = span.before.into_iter().take(span.position);
            for row in rows.clone() {
                let own = step.tokens[rows.start..=row].iter().rev().copied();
                shared.ops[index].hash(own.chain(before.clone()), &mut shared.wanted);
            }
        }
        shared.fetch()?;

        let (Ngrams { table, scale, .. }, cache) = (&shared.ops[index], &shared.cache);
        let (slots, out) = (&shared.wanted, &mut out[..step.tokens.len() * value.width]);
        workers.run_chunks(out, ROWS_PER_TASK * table.cols, |task, out| {
            for (row, &slot) in out.chunks_exact_mut(table.cols).zip(&slots[task * ROWS_PER_TASK..])
            {
                decode(table.format, cache.row(slot), row);
                row.iter_mut().for_each(|x| *x *= scale);
            }
        });
        let is_last = index + 1 == self.due.end;
        drop(guard);
        if is_last && step.phase == Phase::Prefill && self.upcoming.len() > self.known {
            self.read_ahead(step.tokens.len());
        }
        Ok(())
    }

    /// Without the thread, or after a read that failed, the next step reads for itself.
    fn read_ahead(&mut self, step_tokens: usize) {
        let (shared, known, due) = (Arc::clone(&self.shared), self.known, self.due.clone());
        let pending = self.upcoming.len() - known;
        let count = if self.ramps { chunk_after(step_tokens, pending) } else { pending };
        let tokens = self.upcoming[..known + count].to_vec();
        self.ahead = self.upcoming_start..self.upcoming_start + count;
        self.upcoming.clear();
        let read = move || {
            let shared = &mut *lock(&shared);
            shared.wanted.clear();
            for op in &shared.ops[due] {
                for last in known..tokens.len() {
                    op.hash(tokens[..=last].iter().rev().copied(), &mut shared.wanted);
                }
            }
            let _ = shared.fetch();
        };
        self.reading_ahead = thread::Builder::new().name("pulsar-ngrams".into()).spawn(read).ok();
    }

    fn await_read_ahead(&mut self) {
        // A thread that panicked has already said so.
        let _ = self.reading_ahead.take().map(JoinHandle::join);
    }
}

impl Drop for NgramRows {
    fn drop(&mut self) {
        self.await_read_ahead();
    }
}

impl Shared {
    fn fetch(&mut self) -> Result<()> {
        self.cache.assign(&mut self.wanted, &mut self.misses);
        self.misses.sort_unstable_by_key(|miss| miss.row);
        let read = self.reader.read(&self.misses, self.cache.slots_mut());
        read.inspect_err(|_| self.cache.forget(&self.misses))
    }
}

/// The size of the chunk that follows one of `last` tokens.
fn chunk_after(last: usize, pending: usize) -> usize {
    let tokens = FIRST_CHUNK.max(last + last / 2);
    if pending < tokens + LEAST_CHUNK { pending } else { tokens }
}

fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().expect("a reader panicked")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompts_chunks_grow_by_half_and_leave_no_short_tail() {
        let chunks = |mut pending: usize| {
            let sizes = std::iter::successors(Some(0), |&last| {
                pending -= last;
                (pending > 0).then(|| chunk_after(last, pending))
            });
            sizes.skip(1).collect::<Vec<_>>()
        };
        assert_eq!(chunks(1500), [1500]);
        assert_eq!(chunks(8192), [1024, 1536, 2304, 3328]);
    }
}
