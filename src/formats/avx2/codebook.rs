//! Unpackers for the codebook formats.

use super::gather::rows;
use super::vector::{Bytes, Floats, Ints};
use super::{Codes, Scales, Sink, Unpack, put_each};
use crate::formats::blocks::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
use crate::formats::codebooks::{IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

#[inline(always)]
fn joined<const N: usize>(codes: &[[u16; 16]; N]) -> &[u16] {
    // SAFETY: nested arrays are contiguous. Unlike `as_flattened`, this is always inlined.
    unsafe { std::slice::from_raw_parts(codes.as_ptr().cast(), 16 * N) }
}

/// Sixteen codes: their low bytes, and high bits that each of `high`'s words has at its own place.
/// Multiplying by `factors` brings those to bit `top`, and `mask` selects them at bit 8.
#[inline(always)]
fn with_high_bits(low: Ints, high: Ints, factors: Ints, top: usize, mask: u16) -> [u16; 16] {
    (low | high.multiply_words(factors).right(top - 8) & Ints::splat_word(mask)).to_words()
}

/// Gives each of four groups' four words a copy of that group's lane, from group `first` on.
#[inline(always)]
fn per_row(lanes: Ints, first: i32) -> Ints {
    let [a, b, c, d] = [first, first + 1, first + 2, first + 3];
    (lanes | lanes.left(16)).permute([a, a, b, b, c, c, d, d])
}

/// `signs` has each group's 32 sign bits in its lane.
#[inline(always)]
fn signed(unsigned: Ints, signs: Ints, k: usize, h: usize) -> Codes {
    // Any bit at all carries the sum into the sign.
    Codes { unsigned, signs: signs.spread_bits(4 * k + 2 * h).add_bytes(Ints::splat_byte(127)) }
}

/// Completes each byte's seven sign bits.
#[inline(always)]
fn with_parity(sevens: Ints) -> Ints {
    const ODD: i8 = i8::MIN;
    let folded = (sevens ^ sevens.right(4)).byte_field(0, 4, 0);
    sevens | folded.look_up([0, ODD, ODD, 0, ODD, 0, 0, ODD, ODD, 0, 0, ODD, 0, ODD, ODD, 0])
}

/// The signs in lanes that begin with four fields of seven bits.
#[inline(always)]
fn packed_signs(lanes: Ints) -> Ints {
    let pairs = lanes.field(0, 14) | lanes.left(2) & Ints::splat(0x3fff_0000);
    with_parity(pairs & Ints::splat_word(0x007f) | pairs.left(1) & Ints::splat_word(0x7f00))
}

/// `d * unit * (2 * field + 1)`.
#[inline(always)]
fn odd(d: Floats, unit: f32, fields: Ints) -> Floats {
    d * Floats::splat(unit).plus_product(Floats::splat(2.0 * unit), fields.to_floats())
}

/// The scales of iq2_xs and iq2_s: a nibble for each half.
#[inline(always)]
fn nibble_scales(b: Bytes, at: usize) -> Scales {
    let (d, pairs) = (b.half(0), b.bytes(at));
    Scales::split(odd(d, 0.125, pairs.field(0, 4)), odd(d, 0.125, pairs.right(4)))
}

/// The word of signs and scale in each of iq2_xxs's records.
#[inline(always)]
fn record_words(b: Bytes) -> Ints {
    b.pair(2, 32).odd_lanes(b.pair(18, 32))
}

/// Makes the codes of iq1 positive: rows hold -8, 0 or 8, and are shifted by 1 either way.
const IQ1_BIAS: u8 = 9;

/// `shifts` has a byte for each row: the bias, plus or minus one.
#[inline(always)]
fn shifted(rows: Ints, shifts: Ints, k: usize, h: usize) -> Ints {
    rows.add_bytes(shifts.spread_bytes(4 * k + 2 * h))
}

/// The shifts for rows whose bytes are 1 if the shift is downwards, and otherwise 0.
#[inline(always)]
fn shifts(down: Ints) -> Ints {
    Ints::splat_byte(IQ1_BIAS + 1) ^ down.left(1)
}

impl Unpack for Iq2Xxs {
    const LARGEST: usize = 43;
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes(b: Bytes, sink: &mut impl Sink) {
        let signs = packed_signs(record_words(b));
        put_each!(sink, |k, h| signed(
            rows::<32, 8, _, _>(&IQ2_XXS, &b.0[2 + 8 * k + 2 * h..]),
            signs,
            k,
            h
        ));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        Scales::new(odd(b.half(0), 0.125, record_words(b).right(28)))
    }
}

impl Unpack for Iq2Xs {
    const LARGEST: usize = 43;
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes(b: Bytes, sink: &mut impl Sink) {
        let words = [b.vector(2).to_words(), b.vector(34).to_words()];
        let codes = joined(&words);
        let sevens = Ints::splat_word(127);
        let signs = with_parity(
            (b.pair(2, 32).right(9) & sevens).narrow_words(b.pair(18, 32).right(9) & sevens),
        );
        put_each!(sink, |k, h| signed(
            rows::<16, 8, _, _>(&IQ2_XS, &codes[4 * k + 2 * h..]),
            signs,
            k,
            h
        ));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        nibble_scales(b, 66)
    }
}

impl Unpack for Iq2S {
    const LARGEST: usize = 43;
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes(b: Bytes, sink: &mut impl Sink) {
        let (high, factors) = (b.bytes(66), Ints::from_eights([0x0004_0010_0040_0100; 4]));
        let words = [
            with_high_bits(b.bytes_as_words(2), per_row(high, 0), factors, 8, 0x300),
            with_high_bits(b.bytes_as_words(18), per_row(high, 4), factors, 8, 0x300),
        ];
        let (codes, signs) = (joined(&words), b.vector(34));
        put_each!(sink, |k, h| signed(
            rows::<16, 8, _, _>(&IQ2_S, &codes[4 * k + 2 * h..]),
            signs,
            k,
            h
        ));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        nibble_scales(b, 74)
    }
}

impl Unpack for Iq3Xxs {
    const LARGEST: usize = 62;
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes(b: Bytes, sink: &mut impl Sink) {
        let signs = packed_signs(b.vector(66));
        put_each!(sink, |k, h| signed(
            rows::<32, 4, _, _>(&IQ3_XXS, &b.0[2 + 8 * k + 4 * h..]),
            signs,
            k,
            h
        ));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        Scales::new(odd(b.half(0), 0.25, b.vector(66).right(28)))
    }
}

impl Unpack for Iq3S {
    const LARGEST: usize = 15;
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes(b: Bytes, sink: &mut impl Sink) {
        let (first, last) = (0x0020_0040_0080_0100, 0x0002_0004_0008_0010);
        let (high, factors) = (b.bytes(66), Ints::from_eights([first, last, first, last]));
        let mut words = [[0; 16]; 4];
        for (i, words) in words.iter_mut().enumerate() {
            let (a, c) = (2 * i as i32, 2 * i as i32 + 1);
            let high = (high | high.left(16)).permute([a, a, a, a, c, c, c, c]);
            *words = with_high_bits(b.bytes_as_words(2 + 16 * i), high, factors, 8, 0x100);
        }
        let (codes, signs) = (joined(&words), b.vector(74));
        put_each!(sink, |k, h| signed(
            rows::<32, 4, _, _>(&IQ3_S, &codes[8 * k + 4 * h..]),
            signs,
            k,
            h
        ));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        Scales::new(odd(b.half(0), 1.0, b.nibbles(106).field(0, 4)))
    }
}

impl Unpack for Iq1S {
    const LARGEST: usize = 18;
    const BIAS: u8 = IQ1_BIAS;

    #[inline(always)]
    fn codes(b: Bytes, sink: &mut impl Sink) {
        let (high, factors) = (b.words(34), Ints::from_eights([0x0001_0008_0040_0200; 4]));
        let words = [
            with_high_bits(b.bytes_as_words(2), per_row(high, 0), factors, 9, 0x700),
            with_high_bits(b.bytes_as_words(18), per_row(high, 4), factors, 9, 0x700),
        ];
        let codes = joined(&words);
        let shifts = shifts(high.left(16).right_signed(31) & Ints::splat_byte(1));
        put_each!(sink, |k, h| shifted(
            rows::<16, 8, _, _>(&IQ1, &codes[4 * k + 2 * h..]),
            shifts,
            k,
            h
        ));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        Scales::new(odd(b.half(0), 0.125, b.words(34).field(12, 3)))
    }
}

impl Unpack for Iq1M {
    const LARGEST: usize = 18;
    const BIAS: u8 = IQ1_BIAS;

    #[inline(always)]
    fn codes(b: Bytes, sink: &mut impl Sink) {
        let (high, factors) = (b.words(32), Ints::from_eights([0x0001_0010_0100_1000; 4]));
        let words = [
            with_high_bits(b.bytes_as_words(0), per_row(high, 0), factors, 12, 0x700),
            with_high_bits(b.bytes_as_words(16), per_row(high, 4), factors, 12, 0x700),
        ];
        let (codes, pairs) = (joined(&words), b.bytes_as_words(32));
        let shifts = shifts(
            (pairs.right(3) | pairs.left(1) & Ints::splat_word(0x100)) & Ints::splat_byte(1),
        );
        put_each!(sink, |k, h| shifted(
            rows::<16, 8, _, _>(&IQ1, &codes[4 * k + 2 * h..]),
            shifts,
            k,
            h
        ));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        // One multiplication gathers the four top nibbles at the top.
        let tops = u64::from_le_bytes(b.array(48)) >> 12 & 0x000f_000f_000f_000f;
        let d = Bytes(&tops.wrapping_mul(0x0001_0010_0100_1000).to_le_bytes()).half(6);
        let fields =
            b.words(40).permute([4, 4, 5, 5, 6, 6, 7, 7]).right_each([0, 6, 0, 6, 0, 6, 0, 6]);
        Scales::split(odd(d, 0.125, fields.field(0, 3)), odd(d, 0.125, fields.field(3, 3)))
    }
}
