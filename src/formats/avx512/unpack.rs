//! Unpackers that give each group of two chunks a lane: lane `i` is group `i % 8` of chunk `i / 8`.

// A function that names its features cannot be forced inline, and a call costs as much as it does.
#![allow(unsafe_op_in_unsafe_fn, reason = "all that an unpacker needs is its caller's features")]

use std::arch::x86_64::*;

use super::{Unpack, Unpacked, look_up, vector};
use crate::formats::blocks::{Iq2Xxs, Q2K, Q4K, Q8_0};
use crate::formats::codebooks::{IQ2_LEVELS, IQ2_XXS_PACKED};

#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn load(block: &[u8], at: usize) -> __m512i {
    // SAFETY: the slice has 64 bytes.
    unsafe { _mm512_loadu_si512(block[at..at + 64].as_ptr().cast()) }
}

/// The first 16 bytes of both blocks.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn heads([a, b]: [&[u8]; 2]) -> __m256i {
    // SAFETY: both slices have 16 bytes.
    unsafe { _mm256_loadu2_m128i(b[..16].as_ptr().cast(), a[..16].as_ptr().cast()) }
}

/// Two neighbouring f16 values of each block, in all of that block's lanes.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn halves([a, b]: [&[u8]; 2], at: usize) -> [__m512; 2] {
    let both = |b: &[u8]| i32::from_le_bytes([b[at], b[at + 1], b[at + 2], b[at + 3]]);
    let four = _mm512_castps128_ps512(_mm_cvtph_ps(_mm_setr_epi32(both(a), both(b), 0, 0)));
    [
        _mm512_permutexvar_ps(vector!(i32, |i| 2 * (i / 8)), four),
        _mm512_permutexvar_ps(vector!(i32, |i| 2 * (i / 8) + 1), four),
    ]
}

#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn scaled(d: __m512, fields: __m512i, mask: i32) -> __m512 {
    _mm512_mul_ps(d, _mm512_cvtepi32_ps(_mm512_and_si512(fields, _mm512_set1_epi32(mask))))
}

/// The low nibble of each of `low`'s bytes under the high nibble of `high`'s.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn join_nibbles(low: __m512i, high: __m512i) -> __m512i {
    _mm512_ternarylogic_epi32::<0xe4>(low, high, _mm512_set1_epi8(0x0f))
}

/// Gives each lane the word of `a` or `b` that is `step` after the one in `firsts`, masked.
#[target_feature(enable = "avx512bw,avx512vbmi,avx512vnni,gfni")]
#[inline]
fn pick([a, b]: [__m512i; 2], firsts: __m512i, step: usize, masks: __m512i) -> __m512i {
    let words = _mm512_add_epi32(firsts, _mm512_set1_epi32(step as i32));
    _mm512_and_si512(_mm512_permutex2var_epi32(a, words, b), masks)
}

impl Unpack for Q2K {
    #[inline(always)]
    unsafe fn unpack_pair(blocks: [&[u8]; 2]) -> Unpacked {
        let bytes = [load(blocks[0], 16), load(blocks[1], 16)];
        let masks = vector!(u8, |i| 3 << (2 * (i / 4 % 4)));
        let mut codes = [masks; 8];
        for (i, codes) in codes.iter_mut().enumerate() {
            *codes = pick(bytes, vector!(i32, |i| 8 * (i / 4)), i, masks);
        }
        let (low, [d, dmin]) = (_mm512_cvtepu16_epi32(heads(blocks)), halves(blocks, 80));
        let high = _mm512_srli_epi32::<8>(low);
        Unpacked {
            codes,
            shifts: vector!(i32, |i| 2 * (i % 4)),
            scale: [scaled(d, low, 15), scaled(d, high, 15)],
            min: [
                scaled(dmin, _mm512_srli_epi32::<4>(low), 15),
                scaled(dmin, _mm512_srli_epi32::<4>(high), 15),
            ],
        }
    }
}

impl Unpack for Q4K {
    #[inline(always)]
    unsafe fn unpack_pair(blocks: [&[u8]; 2]) -> Unpacked {
        let [a, b] = [
            [load(blocks[0], 16), load(blocks[0], 80)],
            [load(blocks[1], 16), load(blocks[1], 80)],
        ];
        let by_half = [
            [_mm512_shuffle_i32x4::<0x88>(a[0], a[1]), _mm512_shuffle_i32x4::<0x88>(b[0], b[1])],
            [_mm512_shuffle_i32x4::<0xdd>(a[0], a[1]), _mm512_shuffle_i32x4::<0xdd>(b[0], b[1])],
        ];
        let masks = vector!(u8, |i| 15 << (4 * (i / 4 % 2)));
        let mut codes = [masks; 8];
        for i in 0..8 {
            codes[i] = pick(by_half[i / 4], vector!(i32, |i| 4 * (i / 2)), i % 4, masks);
        }

        // The low four and the high two bits of scales, in byte 0 of a lane, and minimums, in byte 2.
        const fn source(i: usize, high: bool) -> usize {
            let (block, s, which) = (i / 32, i / 4 % 8, i % 4 / 2);
            16 * block
                + if s < 4 {
                    4 + 4 * which + s
                } else if high {
                    4 * which + s
                } else {
                    8 + s
                }
        }
        let head = _mm512_castsi256_si512(heads(blocks));
        let low = _mm512_permutexvar_epi8(vector!(u8, |i| source(i, false)), head);
        let low = _mm512_srlv_epi16(low, vector!(u16, |i| 4 * (i / 8 % 2) * (i % 2)));
        let high = _mm512_permutexvar_epi8(vector!(u8, |i| source(i, true)), head);
        let fields = join_nibbles(low, _mm512_srlv_epi16(high, vector!(u16, |i| 2 * (i / 8 % 2))));
        let [d, dmin] = halves(blocks, 0);
        Unpacked {
            codes,
            shifts: vector!(i32, |i| 4 * (i % 2)),
            scale: [scaled(d, fields, 63); 2],
            min: [scaled(dmin, _mm512_srli_epi32::<16>(fields), 63); 2],
        }
    }
}

/// A group is a block of 34 bytes, whose eight words of codes are transposed into its lane.
impl Unpack for Q8_0 {
    const BIAS: u8 = 128;

    #[inline(always)]
    unsafe fn unpack_pair(chunks: [&[u8]; 2]) -> Unpacked {
        let mut groups = [_mm512_set1_epi8(Self::BIAS as i8); 8];
        for (g, group) in groups.iter_mut().enumerate() {
            let [a, b] = [&chunks[0][34 * g + 2..][..32], &chunks[1][34 * g + 2..][..32]];
            // SAFETY: both slices have 32 bytes.
            let (a, b) = unsafe {
                (_mm256_loadu_si256(a.as_ptr().cast()), _mm256_loadu_si256(b.as_ptr().cast()))
            };
            *group =
                _mm512_xor_si512(*group, _mm512_inserti64x4::<1>(_mm512_castsi256_si512(a), b));
        }
        let mut codes = groups;
        for four in [0, 4] {
            let [a, b, c, d] = [groups[four], groups[four + 1], groups[four + 2], groups[four + 3]];
            let low = [_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)];
            let high = [_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)];
            for (i, [ab, cd]) in [(four, low), (four + 2, high)] {
                (groups[i], groups[i + 1]) =
                    (_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
            }
        }
        // Each 16 bytes now hold one word of four groups.
        let firsts = vector!(i64, |i| i % 2 + 8 * (i / 2 % 2) + 4 * (i / 4));
        let seconds = _mm512_add_epi64(firsts, _mm512_set1_epi64(2));
        for i in 0..4 {
            codes[i] = _mm512_permutex2var_epi64(groups[i], firsts, groups[i + 4]);
            codes[i + 4] = _mm512_permutex2var_epi64(groups[i], seconds, groups[i + 4]);
        }

        let mut halves = _mm512_setzero_si512();
        for quarter in 0..4 {
            let (chunk, at) = (chunks[quarter / 2], 4 * 34 * (quarter % 2));
            let (lanes, words) = (0xf << (4 * quarter), vector!(i16, |i| 17 * (i % 4)));
            let found = _mm512_maskz_permutex2var_epi16(
                lanes,
                load(chunk, at),
                words,
                load(chunk, at + 64),
            );
            halves = _mm512_or_si512(halves, found);
        }
        let scale = [_mm512_cvtph_ps(_mm512_castsi512_si256(halves)); 2];
        Unpacked { codes, shifts: _mm512_setzero_si512(), scale, min: [_mm512_setzero_ps(); 2] }
    }
}

/// One byte of each packed codebook row: the levels of four weights.
macro_rules! iq2_xxs_plane {
    ($shift:literal) => {
        [
            vector!(u8, |i| IQ2_XXS_PACKED[i] >> $shift),
            vector!(u8, |i| IQ2_XXS_PACKED[64 + i] >> $shift),
            vector!(u8, |i| IQ2_XXS_PACKED[128 + i] >> $shift),
            vector!(u8, |i| IQ2_XXS_PACKED[192 + i] >> $shift),
        ]
    };
}

/// The biased code of one of two weights, from their levels in bits 0 to 3 and signs in 4 and 5.
const fn iq2_code(bits: usize, which: usize) -> i8 {
    let level = IQ2_LEVELS[(bits >> (2 * which) & 3) % 3];
    Iq2Xxs::BIAS as i8 + if bits >> (4 + which) & 1 == 0 { level } else { -level }
}

/// The whole codebook fits in eight registers, so nothing is gathered from memory.
impl Unpack for Iq2Xxs {
    const STRIDED: bool = true;
    const BIAS: u8 = 43;

    #[inline(always)]
    unsafe fn unpack_pair(blocks: [&[u8]; 2]) -> Unpacked {
        let (a, b) = (load(blocks[0], 2), load(blocks[1], 2));
        let rows = _mm512_permutex2var_epi32(a, vector!(i32, |i| 2 * i), b);
        let words = _mm512_permutex2var_epi32(a, vector!(i32, |i| 2 * i + 1), b);
        let (low, high) = (look_up(&iq2_xxs_plane!(0), rows), look_up(&iq2_xxs_plane!(8), rows));
        let signs =
            _mm512_multishift_epi64_epi8(vector!(u8, |i| 32 * (i / 4 % 2) + 7 * (i % 4)), words);
        // A bit matrix that puts the seventh sign in bit 4, and the parity of all seven in bit 5.
        let last_signs = _mm512_gf2p8affine_epi64_epi8::<0>(signs, _mm512_set1_epi64(0x407f_0000));
        let pairs = [
            join_nibbles(low, _mm512_slli_epi32::<4>(signs)),
            join_nibbles(_mm512_srli_epi32::<4>(low), _mm512_slli_epi32::<2>(signs)),
            join_nibbles(high, signs),
            join_nibbles(_mm512_srli_epi32::<4>(high), last_signs),
        ];
        let tables = [vector!(i8, |i| iq2_code(i, 0)), vector!(i8, |i| iq2_code(i, 1))];
        let mut codes = [rows; 8];
        for i in 0..8 {
            codes[i] = _mm512_permutexvar_epi8(pairs[i / 2], tables[i % 2]);
        }

        let odd_eighths = vector!(f32, |i| (2 * i + 1) as f32 / 8.0);
        let scale =
            _mm512_permutexvar_ps(_mm512_srli_epi32::<28>(words), _mm512_castsi512_ps(odd_eighths));
        let scale = [_mm512_mul_ps(halves(blocks, 0)[0], scale); 2];
        Unpacked { codes, shifts: _mm512_setzero_si512(), scale, min: [_mm512_setzero_ps(); 2] }
    }
}
