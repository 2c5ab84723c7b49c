//! Products with many activation rows.
//!
//! Sixteen weight rows at a time are unpacked and transposed, so that each has a lane to itself.
//! Activations are then broadcast four bytes at a time, and no sum ever crosses lanes.

use std::cell::RefCell;

use super::vector::{Bytes, Floats, Ints, prefetch};
use super::{Codes, MAX_CHUNK_BYTES, Scales, Sink, Unpack, chunk, code_sums};
use crate::formats::activations::{CHUNK, Chunk, LANES};
use crate::formats::blocks::GROUP;
use crate::formats::scalar::butterfly;
use crate::formats::{Activations, Output, Rows, WeightRows};

const STRIPS: usize = 2;
const PANEL_ROWS: usize = STRIPS * LANES;

/// Activation rows multiplied at once, whose sums take half of the registers.
const TILE_ROWS: usize = 4;

/// One group of eight weight rows.
#[derive(Clone, Copy)]
struct Strip {
    /// Four codes of each row in a vector.
    codes: [Ints; 8],
    scales: Scales,
}

thread_local! {
    /// Grows to the widest matrix that the thread has met, 24 bytes a column, and is then reused.
    static PANEL: RefCell<Vec<[Strip; STRIPS]>> = const { RefCell::new(Vec::new()) };
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn product<Q: Unpack>(weights: WeightRows, x: &Activations, rows: &Rows, output: &mut Output) {
    let mut panel = PANEL.take();
    let whole_chunks = weights.width.next_multiple_of(CHUNK) / GROUP;
    let empty = Strip { codes: [Ints::splat(0); 8], scales: Scales::new(Floats::splat(0.0)) };
    panel.resize(panel.len().max(whole_chunks), [empty; STRIPS]);

    let count = weights.count();
    for first in (0..count).step_by(PANEL_ROWS) {
        fill::<Q>(&mut panel[..whole_chunks], weights, first);
        let (panel, columns) = (&panel[..weights.width / GROUP], PANEL_ROWS.min(count - first));
        let mut write = |i: usize, results: &[[[f32; LANES]; STRIPS]]| {
            for (i, results) in (i..).zip(results) {
                output.write(rows.get(i).1, first, &results.as_flattened()[..columns]);
            }
        };
        let x = |i: usize| x.row(rows.get(i).0);
        let tiled = rows.count() / TILE_ROWS * TILE_ROWS;
        for i in (0..tiled).step_by(TILE_ROWS) {
            write(i, &multiply::<Q, TILE_ROWS>(panel, std::array::from_fn(|t| x(i + t))));
        }
        for i in tiled..rows.count() {
            write(i, &multiply::<Q, 1>(panel, [x(i)]));
        }
    }
    PANEL.set(panel);
}

/// A chunk of each of eight rows, before it is transposed.
struct Unpacked<Q> {
    row: usize,
    /// By pair of groups, half and row. Signed if the format is.
    codes: [[[Ints; LANES]; 2]; 4],
    format: std::marker::PhantomData<Q>,
}

impl<Q: Unpack> Sink for Unpacked<Q> {
    #[inline(always)]
    fn put(&mut self, k: usize, h: usize, Codes { unsigned, signs }: Codes) {
        self.codes[k][h][self.row] = if Q::SIGNED { unsigned.with_signs(signs) } else { unsigned };
    }
}

/// Unpacks the rows from `first` on. Past the matrix's end, its last row is repeated.
#[target_feature(enable = "avx2,fma,f16c")]
fn fill<Q: Unpack>(panel: &mut [[Strip; STRIPS]], weights: WeightRows, first: usize) {
    let (last, row_bytes) = (weights.count() - 1, weights.row_bytes());
    let zeros = [Ints::splat(0); LANES];
    let mut padded = [0; MAX_CHUNK_BYTES];
    let mut unpacked = Unpacked::<Q> { row: 0, codes: [[zeros; 2]; 4], format: Default::default() };
    let (mut scales, mut mins) = ([zeros; 2], [zeros; 2]);
    for strip in 0..STRIPS {
        for (c, groups) in panel.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            for lane in 0..LANES {
                let row = last.min(first + strip * LANES + lane);
                let rest = &weights.bytes[row * row_bytes + c * Q::FORMAT.bytes(CHUNK)..];
                let b = chunk::<Q>(rest, &mut padded);
                prefetch(rest.as_ptr().wrapping_add(PANEL_ROWS * row_bytes), b.0.len());
                unpacked.row = lane;
                Q::codes(b, &Q::indices(b), &mut unpacked);
                let Scales { scale, min } = Q::scales(b);
                for h in 0..2 {
                    (scales[h][lane], mins[h][lane]) = (scale[h].as_ints(), min[h].as_ints());
                }
            }
            for (k, halves) in unpacked.codes.iter().enumerate() {
                for (h, &rows) in halves.iter().enumerate() {
                    let columns = Ints::transpose(rows);
                    for i in 0..8 {
                        groups[k + i / 4 * 4][strip].codes[4 * h + i % 4] = columns[i];
                    }
                }
            }
            for h in 0..1 + usize::from(Q::SPLIT) {
                let (scales, mins) = (Ints::transpose(scales[h]), Ints::transpose(mins[h]));
                for (g, group) in groups.iter_mut().enumerate() {
                    group[strip].scales.scale[h] = scales[g].as_floats();
                    if Q::MINS {
                        group[strip].scales.min[h] = mins[g].as_floats();
                    }
                }
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline(never)]
fn multiply<Q: Unpack, const N: usize>(
    panel: &[[Strip; STRIPS]],
    x: [&[Chunk]; N],
) -> [[[f32; LANES]; STRIPS]; N] {
    let mut sums = [[[Floats::splat(0.0); STRIPS]; N]; LANES];
    for c in 0..panel.len().div_ceil(LANES) {
        let mut chunks = [&x[0][c]; N];
        for t in 1..N {
            chunks[t] = &x[t][c];
        }
        let x = chunks;
        for g in 0..LANES.min(panel.len() - c * LANES) {
            let (strips, sums) = (&panel[c * LANES + g], &mut sums[g]);
            let dots = if Q::SPLIT {
                [integer_sums::<Q, N>(strips, x, g, 0, 4), integer_sums::<Q, N>(strips, x, g, 4, 4)]
            } else {
                [integer_sums::<Q, N>(strips, x, g, 0, 8); 2]
            };
            for t in 0..N {
                let x_sums = code_sums::<Q>(x[t]);
                let x_sums = [Floats::splat(x_sums[0][g]), Floats::splat(x_sums[1][g])];
                for s in 0..STRIPS {
                    let dot = strips[s].scales.apply::<Q>([dots[0][t][s], dots[1][t][s]], x_sums);
                    sums[t][s] = sums[t][s].plus_product(dot, Floats::splat(x[t].scales[g]));
                }
            }
        }
    }
    let mut results = [[[0.0; LANES]; STRIPS]; N];
    for t in 0..N {
        for s in 0..STRIPS {
            results[t][s] = butterfly(|lane| sums[lane][t][s]).to_array();
        }
    }
    results
}

/// The sums of products over `count` of a group's eight vectors, by activation row and strip.
#[inline(always)]
fn integer_sums<Q: Unpack, const N: usize>(
    strips: &[Strip; STRIPS],
    x: [&Chunk; N],
    g: usize,
    first: usize,
    count: usize,
) -> [[Ints; STRIPS]; N] {
    // As many vectors as possible are summed in words, which saves multiplications.
    let run = count.min(1 << (Q::WORD_TERMS / 2).ilog2());
    let mut sums = [[Ints::splat(0); STRIPS]; N];
    for start in 0..count / run {
        let mut words = [[Ints::splat(0); STRIPS]; N];
        for i in first + start * run..first + (start + 1) * run {
            for t in 0..N {
                let four = Bytes(x[t].half(g, i / 4)).splat(4 * (i % 4));
                for s in 0..STRIPS {
                    let codes = strips[s].codes[i];
                    let codes = if Q::SIGNED { Codes::signed(codes) } else { codes.into() };
                    words[t][s] = words[t][s].add_words(codes.times::<Q>(four));
                }
            }
        }
        for t in 0..N {
            for s in 0..STRIPS {
                sums[t][s] = sums[t][s] + words[t][s].widen_sums();
            }
        }
    }
    sums
}
