//! AVX-512 kernels for the formats that experts mostly come in.
//!
//! Two weight rows go at once, and each of their sixteen groups keeps to one 32-bit lane, so that
//! VNNI's sums are already those of groups. Activations are reordered to suit, once for each call.
//! Weights are unpacked once for all of them, so the work keeps pace with the memory that it reads.

mod unpack;

use std::arch::x86_64::*;
use std::mem::{MaybeUninit, transmute};
use std::ops::Range;

use super::activations::{CHUNK, Chunk};
use super::avx2::{PREFETCH_BYTES, code_sums};
use super::blocks::{Iq2Xxs, Q2K, Q4K, Q8_0, Quant};
use super::{Activations, Format, Output, Rows, WeightRows};

/// The most activation rows whose sums are kept at once.
const MAX_ROWS: usize = 16;

/// The reordered activations lie on the stack. Rows that do not fit there together take turns.
const MAX_CHUNKS: usize = 128;

/// With fewer rows in a turn, unpacking for each turn costs more than AVX2's panels do.
const LEAST_TURN_ROWS: usize = 4;

/// A constant vector of 16 lanes or 64 bytes, from an expression of the index.
macro_rules! vector {
    ($element:ty, |$i:ident| $value:expr) => {
        const {
            let (mut elements, mut $i) = ([0 as $element; 64 / size_of::<$element>()], 0);
            while $i < elements.len() {
                elements[$i] = ($value) as $element;
                $i += 1;
            }
            // SAFETY: any 64 bytes are a vector.
            unsafe {
                std::mem::transmute::<[$element; 64 / size_of::<$element>()], __m512i>(elements)
            }
        }
    };
}
use vector;

trait Unpack: Quant {
    /// Whether vector `i` holds each group's weights `i`, `i + 8`, `i + 16` and `i + 24`, rather
    /// than the four from `4 * i` on.
    const STRIDED: bool = false;
    /// What has been added to the codes to make them unsigned.
    const BIAS: u8 = 0;

    /// Unpacks a chunk of each row.
    ///
    /// # Safety
    /// The processor must have the features of `Simd::Avx512`.
    unsafe fn unpack_pair(blocks: [&[u8]; 2]) -> Unpacked;
}

struct Unpacked {
    codes: [__m512i; 8],
    /// How far up their bytes each lane's codes were left, which its sums are shifted back by.
    shifts: __m512i,
    scale: [__m512; 2],
    min: [__m512; 2],
}

/// Returns false, having done nothing, if there is no kernel for this product.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
pub fn product(weights: WeightRows, x: &Activations, rows: &Rows, output: &mut Output) -> bool {
    let chunks = weights.width / CHUNK;
    let fitting_rows = MAX_CHUNKS / chunks.max(1);
    if chunks * CHUNK != weights.width || fitting_rows < rows.count().min(LEAST_TURN_ROWS) {
        return false;
    }
    match weights.format {
        Format::Iq2Xxs => product_of::<Iq2Xxs>(weights, x, rows, output),
        Format::Q2K => product_of::<Q2K>(weights, x, rows, output),
        Format::Q4K => product_of::<Q4K>(weights, x, rows, output),
        // A lone row waits for memory either way, and AVX2 has less to unpack for it.
        Format::Q8_0 if rows.count() > 1 => product_of::<Q8_0>(weights, x, rows, output),
        _ => return false,
    }
    true
}

#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
fn product_of<Q: Unpack>(weights: WeightRows, x: &Activations, rows: &Rows, output: &mut Output) {
    let turn_rows = MAX_ROWS.min(MAX_CHUNKS / (weights.width / CHUNK).max(1)).max(1);
    for first in (0..rows.count()).step_by(turn_rows) {
        match turn_rows.min(rows.count() - first) {
            1 => multiply::<Q, 1>(weights, x, rows, first..first + 1, output),
            count => multiply::<Q, MAX_ROWS>(weights, x, rows, first..first + count, output),
        }
    }
}

/// Takes from one to `MOST` of the rows. A lone row's sums can stay in a register.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline(never)]
fn multiply<Q: Unpack, const MOST: usize>(
    weights: WeightRows,
    x: &Activations,
    rows: &Rows,
    turn: Range<usize>,
    output: &mut Output,
) {
    let (count, chunks, chunk_bytes) =
        (weights.count(), weights.width / CHUNK, Q::FORMAT.bytes(CHUNK));
    let taken = turn.len().clamp(1, MOST);
    // By chunk, then by row.
    let mut inputs = [const { MaybeUninit::uninit() }; MAX_CHUNKS];
    let mut output_rows = [0; MOST];
    for t in 0..taken {
        let (from, to) = rows.get(turn.start + t);
        output_rows[t] = to;
        for (c, chunk) in x.row(from)[..chunks].iter().enumerate() {
            inputs[c * taken + t].write(Reordered::new::<Q>(chunk));
        }
    }
    let mut sums = [_mm512_setzero_ps(); MOST];
    for first in (0..count).step_by(2) {
        // An odd last row is paired with itself.
        let row = |row: usize| &weights.bytes[row * chunks * chunk_bytes..][..chunks * chunk_bytes];
        let pair = [row(first), row((first + 1).min(count - 1))];
        let ahead = pair[1].as_ptr().wrapping_add(PREFETCH_BYTES);
        for c in 0..chunks {
            for line in 0..(2 * chunk_bytes).div_ceil(64) {
                let line = ahead.wrapping_add(2 * chunk_bytes * c + 64 * line);
                _mm_prefetch::<_MM_HINT_T0>(line.cast());
            }
            let chunk = |row: usize| &pair[row][c * chunk_bytes..(c + 1) * chunk_bytes];
            // SAFETY: this function has those features.
            let w = unsafe { Q::unpack_pair([chunk(0), chunk(1)]) };
            for (sums, x) in sums.iter_mut().zip(&inputs[c * taken..][..taken]) {
                // SAFETY: each chunk of each row was written above.
                let x = unsafe { x.assume_init_ref() };
                *sums = _mm512_fmadd_ps(group_dots::<Q>(&w, x), twice(&x.scales), *sums);
            }
        }
        for (sums, &to) in sums[..taken].iter_mut().zip(&output_rows) {
            let results = butterflies(std::mem::replace(sums, _mm512_setzero_ps()));
            if first + 1 < count {
                output.write(to, first, &results);
            } else {
                output.write(to, first, &results[..1]);
            }
        }
    }
}

/// What a product reads of a [`Chunk`].
struct Reordered {
    codes: [__m256i; 8],
    scales: [f32; 8],
    code_sums: [[f32; 8]; 2],
}

impl Reordered {
    #[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
    #[inline]
    fn new<Q: Unpack>(x: &Chunk) -> Self {
        let [low, high] = code_sums::<Q>(x);
        Self { codes: reorder::<Q>(x), scales: x.scales, code_sums: [*low, *high] }
    }
}

/// `scalar::group_dot` in each lane.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn group_dots<Q: Unpack>(w: &Unpacked, x: &Reordered) -> __m512 {
    const { assert!(!Q::SPLIT || !Q::STRIDED && Q::BIAS == 0) };
    let mut dots = [_mm512_setzero_si512(); 2];
    for i in 0..8 {
        dots[i / 4] =
            _mm512_dpbusd_epi32(dots[i / 4], w.codes[i], _mm512_broadcast_i64x4(x.codes[i]));
    }
    let float = |dots| _mm512_cvtepi32_ps(_mm512_srav_epi32(dots, w.shifts));
    let x_sums = x.code_sums.each_ref();
    let mut dot = if Q::SPLIT {
        _mm512_fmadd_ps(w.scale[1], float(dots[1]), _mm512_mul_ps(w.scale[0], float(dots[0])))
    } else {
        let mut whole = float(_mm512_add_epi32(dots[0], dots[1]));
        if Q::BIAS != 0 {
            whole = _mm512_fnmadd_ps(_mm512_set1_ps(Q::BIAS.into()), twice(x_sums[0]), whole);
        }
        _mm512_mul_ps(w.scale[0], whole)
    };
    if Q::MINS {
        dot = _mm512_fnmadd_ps(w.min[0], twice(x_sums[0]), dot);
    }
    if Q::MINS && Q::SPLIT {
        dot = _mm512_fnmadd_ps(w.min[1], twice(x_sums[1]), dot);
    }
    dot
}

/// Activation codes in the order of `Unpacked::codes`, for one row's eight lanes.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn reorder<Q: Unpack>(x: &Chunk) -> [__m256i; 8] {
    /// Where in `Chunk::codes` the result's byte `at` comes from.
    const fn source(strided: bool, at: usize) -> usize {
        let (i, group, byte) = (at / 32, at / 4 % 8, at % 4);
        let weight = if strided { i + 8 * byte } else { 4 * i + byte };
        64 * (group % 4) + 32 * (weight / 16) + 16 * (group / 4) + weight % 16
    }
    // SAFETY: both are 256 plain bytes.
    let codes = unsafe { transmute::<[[[[u8; 16]; 2]; 2]; 4], [__m512i; 4]>(x.codes) };
    let reordered = [
        look_up(&codes, vector!(u8, |i| source(Q::STRIDED, i))),
        look_up(&codes, vector!(u8, |i| source(Q::STRIDED, 64 + i))),
        look_up(&codes, vector!(u8, |i| source(Q::STRIDED, 128 + i))),
        look_up(&codes, vector!(u8, |i| source(Q::STRIDED, 192 + i))),
    ];
    // SAFETY: as above.
    unsafe { transmute::<[__m512i; 4], [__m256i; 8]>(reordered) }
}

/// Replaces each byte by that entry of a table of 256.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn look_up(table: &[__m512i; 4], indices: __m512i) -> __m512i {
    let high = _mm512_movepi8_mask(indices);
    let odd = _mm512_movepi8_mask(_mm512_add_epi8(indices, indices));
    let mut found = _mm512_permutexvar_epi8(indices, table[0]);
    found = _mm512_mask_permutexvar_epi8(found, odd, indices, table[1]);
    found = _mm512_mask_permutexvar_epi8(found, high, indices, table[2]);
    _mm512_mask_permutexvar_epi8(found, high & odd, indices, table[3])
}

/// The same eight values for both rows.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn twice(values: &[f32; 8]) -> __m512 {
    // SAFETY: both are 32 plain bytes.
    let values = unsafe { transmute::<[f32; 8], __m256i>(*values) };
    _mm512_castsi512_ps(_mm512_broadcast_i64x4(values))
}

/// `scalar::butterfly` of each row's accumulators.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn butterflies(mut sums: __m512) -> [f32; 2] {
    for partners in [vector!(i32, |i| i ^ 4), vector!(i32, |i| i ^ 2), vector!(i32, |i| i ^ 1)] {
        sums = _mm512_add_ps(sums, _mm512_permutexvar_ps(partners, sums));
    }
    // SAFETY: a vector is sixteen floats.
    let lanes = unsafe { transmute::<__m512, [f32; 16]>(sums) };
    [lanes[0], lanes[8]]
}
