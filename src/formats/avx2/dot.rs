//! Products with a few activation rows: weights are multiplied as they are unpacked.

use super::vector::{Bytes, Floats, Ints, prefetch};
use super::{Codes, Indices, MAX_CHUNK_BYTES, PREFETCH_BYTES, Sink, Unpack, chunk, code_sums};
use crate::formats::activations::{CHUNK, Chunk};
use crate::formats::blocks::GROUP;
use crate::formats::{Activations, Output, Rows, WeightRows};

/// Weight rows that stay in the cache while each activation row takes its turn.
const TILE_ROWS: usize = 16;

#[target_feature(enable = "avx2,fma,f16c")]
pub fn product<Q: Unpack>(weights: WeightRows, x: &Activations, rows: &Rows, output: &mut Output) {
    let (count, row_bytes) = (weights.count(), weights.row_bytes());
    let mut padded = [0; MAX_CHUNK_BYTES];
    for first in (0..count).step_by(TILE_ROWS) {
        for i in 0..rows.count() {
            let (from, to) = rows.get(i);
            let x = x.row(from);
            for row in first..count.min(first + TILE_ROWS) {
                let rest = &weights.bytes[row * row_bytes..];
                output.write(to, row, &[row_dot::<Q>(rest, weights.width, x, &mut padded)]);
            }
        }
    }
}

#[inline(always)]
fn row_dot<Q: Unpack>(
    bytes: &[u8],
    width: usize,
    x: &[Chunk],
    padded: &mut [u8; MAX_CHUNK_BYTES],
) -> f32 {
    let (mut sums, chunk_bytes) = (Floats::splat(0.0), Q::FORMAT.bytes(CHUNK));
    let mut indices = [Q::indices(Bytes(bytes)); 2];
    for (c, x) in x.iter().enumerate() {
        let rest = &bytes[c * chunk_bytes..];
        if let Some(next) = rest.get(chunk_bytes..2 * chunk_bytes) {
            indices[(c + 1) % 2] = Q::indices(Bytes(next));
        }
        let b = chunk::<Q>(rest, padded);
        prefetch(rest.as_ptr().wrapping_add(PREFETCH_BYTES), b.0.len());
        let next =
            sums.plus_product(chunk_dot::<Q>(b, &indices[c % 2], x), Floats::load(&x.scales));
        let groups = (width - c * CHUNK) / GROUP;
        if Q::FORMAT.block_weights() < CHUNK && groups < CHUNK / GROUP {
            let inside =
                Ints::splat(groups as i32).exceeds(Ints::from_lanes([0, 1, 2, 3, 4, 5, 6, 7]));
            return sums.replace(inside, next).sum();
        }
        sums = next;
    }
    sums.sum()
}

/// Each group's product with the activation codes, in its own lane.
#[inline(always)]
fn chunk_dot<Q: Unpack>(b: Bytes, indices: &Indices, x: &Chunk) -> Floats {
    let zero = Sums::<Q>::new(Ints::splat(0), 0);
    let mut products = Products { x, sums: [[zero; 4]; 2] };
    Q::codes(b, indices, &mut products);
    let [low, high] = products.sums;
    let dots = [Sums::by_group(low), Sums::by_group(high)];
    let x_sums = code_sums::<Q>(x);
    Q::scales(b).apply::<Q>(dots, [Floats::load(x_sums[0]), Floats::load(x_sums[1])])
}

struct Products<'a, Q> {
    x: &'a Chunk,
    /// By half, if the format is `SPLIT`, and pair of groups.
    sums: [[Sums<Q>; 4]; 2],
}

impl<Q: Unpack> Sink for Products<'_, Q> {
    #[inline(always)]
    fn put(&mut self, k: usize, h: usize, codes: Codes) {
        let new = Sums::new(codes.times::<Q>(Ints::from_halves(&self.x.codes[k][h])), 2);
        if Q::SPLIT || h == 0 {
            self.sums[h][k] = new;
        } else {
            self.sums[0][k] = self.sums[0][k].merge(new, Merge::Straight);
        }
    }
}

/// Sums of `terms` products each, kept in words for as long as they cannot overflow. All the
/// bookkeeping folds away at compile time.
#[derive(Clone, Copy)]
struct Sums<Q> {
    values: Ints,
    terms: usize,
    format: std::marker::PhantomData<Q>,
}

#[derive(Clone, Copy)]
enum Merge {
    Straight,
    Zip,
    ZipPairs,
}

impl<Q: Unpack> Sums<Q> {
    #[inline(always)]
    fn new(values: Ints, terms: usize) -> Self {
        Self { values, terms, format: std::marker::PhantomData }
    }

    /// Turns four vectors, each with a group in either half, into one with a group in each lane.
    #[inline(always)]
    fn by_group([a, b, c, d]: [Self; 4]) -> Ints {
        let all = a.merge(b, Merge::Zip).merge(c.merge(d, Merge::Zip), Merge::ZipPairs);
        if all.terms <= Q::WORD_TERMS { all.values.widen_sums() } else { all.values }
    }

    #[inline(always)]
    fn merge(self, other: Self, how: Merge) -> Self {
        let (mut a, mut b, terms) = (self.values, other.values, 2 * self.terms);
        if self.terms <= Q::WORD_TERMS && terms > Q::WORD_TERMS {
            (a, b) = (a.widen_sums(), b.widen_sums());
        }
        let [a, b] = match how {
            Merge::Straight => [a, b],
            Merge::Zip => a.zip(b),
            Merge::ZipPairs => a.zip_pairs(b),
        };
        Self::new(if terms <= Q::WORD_TERMS { a.add_words(b) } else { a + b }, terms)
    }
}
