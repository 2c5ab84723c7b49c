//! Feeds a parser damaged copies of sound inputs.
//!
//! Under `cargo test` that is a short, seeded run. `make fuzz` compiles with edge counters and sets
//! `PULSAR_FUZZ_SECONDS`, and then an input that reaches new code is kept and damaged further.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use super::{Rng, hash_bytes};
use crate::error::note;

const MAX_INPUT_BYTES: usize = 8 << 10;
const TOO_SLOW: Duration = Duration::from_secs(10);
#[rustfmt::skip]
const EDGES: [u64; 14] = [
    0, 1, 2, 3, 33, 255, 256, 65_536, 1 << 20, (1 << 31) - 1, (1 << 32) - 1, 1 << 42,
    u64::MAX >> 1, u64::MAX,
];
const VALUES: &str = "-1 0.5 1e-320 1e308 -9223372036854775808 null true [] {} \"\" é 😀 \u{301}";

/// The address and length of the edge counters, in a build that has them.
static COUNTERS: OnceLock<(usize, usize)> = OnceLock::new();

// SAFETY: only a sanitizer's runtime has this name too, and we link none.
#[unsafe(no_mangle)]
extern "C" fn __sanitizer_cov_8bit_counters_init(start: *mut u8, end: *mut u8) {
    COUNTERS.get_or_init(|| (start.expose_provenance(), end.addr() - start.addr()));
}

/// `read` says whether it accepted an input, and panics if a promise was broken. `sources` is the
/// folder under `src/` whose string literals are worth trying, and `rounds` is for the short run.
pub fn fuzz(
    sources: &str,
    rounds: usize,
    seeds: impl IntoIterator<Item = impl AsRef<[u8]>>,
    mut read: impl FnMut(&[u8]) -> bool,
) {
    let corpus = seeds.into_iter().map(|seed| seed.as_ref().to_vec()).collect();
    let values = VALUES.split(' ').map(String::from).chain(EDGES.map(|edge| edge.to_string()));
    let values = Vec::from_iter(values);
    let mut mutator = Mutator { rng: Rng::new(1), corpus, words: values.clone(), values };
    if let Ok(seconds) = env::var("PULSAR_FUZZ_SECONDS") {
        mutator.rng = Rng::new(Rng::fresh_seed());
        literals_in(&Path::new("src").join(sources), &mut mutator.words);
        return explore(mutator, Duration::from_secs(seconds.parse().unwrap()), &mut read);
    }
    let mut try_one = || {
        let input = mutator.next();
        attempt(&mut read, &input).unwrap_or_else(|_| panic!("on {}", input.escape_ascii()))
    };
    assert!((0..rounds).filter(|_| try_one()).count() > 0, "all were refused, so little was tried");
}

/// [`fuzz`] for a reader of text.
pub fn fuzz_text(
    sources: &str,
    rounds: usize,
    seeds: impl IntoIterator<Item = impl AsRef<str>>,
    mut read: impl FnMut(&str) -> bool,
) {
    let seeds = seeds.into_iter().map(|seed| seed.as_ref().to_owned());
    fuzz(sources, rounds, seeds, |bytes| read(&String::from_utf8_lossy(bytes)));
}

fn attempt(read: &mut dyn FnMut(&[u8]) -> bool, input: &[u8]) -> Result<bool, String> {
    catch_unwind(AssertUnwindSafe(|| read(input))).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or(panic.downcast_ref().copied()).unwrap_or_default().to_owned()
    })
}

/// What is kept in the test's folder is tried first the next time. After an abort or a hang, the
/// file `last` there holds the cause.
fn explore(mut mutator: Mutator, time: Duration, read: &mut dyn FnMut(&[u8]) -> bool) {
    let folder = Path::new("target/fuzz").join(thread::current().name().unwrap());
    fs::create_dir_all(&folder).unwrap();
    let kept = fs::read_dir(&folder).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    let mut untried: Vec<_> = kept.chain(mutator.corpus.clone()).collect();
    let last = fs::File::create(folder.join("last")).unwrap();
    let mut seen = vec![0; COUNTERS.get().expect("run `make fuzz`").1];
    let (started, mut runs, mut failures) = (Instant::now(), 0, BTreeMap::new());
    while started.elapsed() < time {
        let input = untried.pop().unwrap_or_else(|| mutator.next());
        last.write_all_at(&input, 0).and_then(|()| last.set_len(input.len() as u64)).unwrap();
        let began = Instant::now();
        let failure = attempt(read, &input).err();
        let failure = failure.or((began.elapsed() > TOO_SLOW).then(|| "too slow".into()));
        runs += 1;
        if collect_edges(&mut seen) || failure.is_some() {
            let path = folder.join(format!("{:016x}", hash_bytes(&input)));
            fs::write(&path, &input).unwrap();
            match failure {
                Some(message) => {
                    let kind = message.chars().take_while(|c| !c.is_ascii_digit()).take(40);
                    failures.entry(String::from_iter(kind)).or_insert(path);
                }
                None => mutator.corpus.push(input),
            }
        }
    }
    let edges = seen.iter().filter(|&&classes| classes != 0).count();
    note!("{runs} inputs reached {edges} edges");
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Resets the counters, and says whether any had reached a power of two that it never had before.
fn collect_edges(seen: &mut [u8]) -> bool {
    const SPAN: usize = 256;
    let start = std::ptr::with_exposed_provenance::<u8>(COUNTERS.get().unwrap().0).cast_mut();
    let (mut counts, mut is_new) = ([0; SPAN], false);
    for (index, seen) in seen.chunks_mut(SPAN).enumerate() {
        let (counters, counts) = (start.wrapping_add(index * SPAN), &mut counts[..seen.len()]);
        // SAFETY: `seen` is as long as the counters, and no other thread runs. This code is counted
        // too, so they are copied rather than borrowed.
        unsafe {
            counters.copy_to(counts.as_mut_ptr(), counts.len());
            counters.write_bytes(0, counts.len());
        }
        if counts != &[0; SPAN][..counts.len()] {
            for (classes, count) in seen.iter_mut().zip(counts) {
                let class = count.checked_ilog2().map_or(0, |power| 1 << power);
                is_new |= *classes & class != class;
                *classes |= class;
            }
        }
    }
    is_new
}

fn literals_in(path: &Path, words: &mut Vec<String>) {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.for_each(|entry| literals_in(&entry.unwrap().path(), words));
    }
    let text = fs::read_to_string(path).unwrap();
    let literals = text.lines().flat_map(|line| line.split('"').skip(1).step_by(2));
    words.extend(literals.filter(|word| word.len() < 48 && !word.contains(' ')).map(String::from));
}

struct Mutator {
    rng: Rng,
    corpus: Vec<Vec<u8>>,
    /// The values, and in a long run the parser's own words too.
    words: Vec<String>,
    values: Vec<String>,
}

impl Mutator {
    fn next(&mut self) -> Vec<u8> {
        let mut input = pick(&mut self.rng, &self.corpus).clone();
        let most = 1 << self.rng.below(3);
        (0..=self.rng.below(most)).for_each(|_| self.change(&mut input));
        input.truncate(MAX_INPUT_BYTES);
        input
    }

    fn change(&mut self, input: &mut Vec<u8>) {
        let Self { rng, corpus, words, values } = self;
        let (at, longest) = (rng.below(input.len() + 1), 2 << rng.below(7));
        let end = (at + 1 + rng.below(longest)).min(input.len());
        let over = |bytes: &[u8]| (at..(at + bytes.len()).min(input.len()), bytes.to_vec());
        let (range, bytes) = match rng.below(12) {
            0 => over(&[rng.next_u64() as u8]),
            1 | 2 => over(&pick(rng, &EDGES).to_le_bytes()[..1 << rng.below(4)]),
            3 => (at..end, Vec::new()),
            4 => (at..at, input[at..end].repeat(1 << rng.below(longest.ilog2() as usize))),
            5 => (at..at, pick(rng, words).clone().into_bytes()),
            kind @ 6..9 => {
                let in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
                let before = input[..at].iter().rev().take_while(in_word).count();
                let after = input[at..].iter().take_while(in_word).count();
                let words = if kind == 6 { values } else { words };
                (at - before..at + after, pick(rng, words).clone().into_bytes())
            }
            _ => {
                // A piece of another input that starts and ends with the same bytes often fits.
                let other = pick(rng, corpus);
                let next = |wanted: Option<&u8>, from: usize| {
                    let found = wanted.and_then(|&byte| memchr::memchr(byte, &other[from..]));
                    found.map_or(other.len(), |offset| from + offset)
                };
                let from = next(input.get(at), rng.below(other.len() + 1));
                let to = next(input.get(end), (from + rng.below(longest)).min(other.len()));
                (at..end, other[from..to].to_vec())
            }
        };
        input.splice(range, bytes);
    }
}

fn pick<'a, T>(rng: &mut Rng, items: &'a [T]) -> &'a T {
    &items[rng.below(items.len())]
}
