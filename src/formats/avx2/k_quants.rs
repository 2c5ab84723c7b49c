//! Unpackers for the K-quants and iq4_xs.

use super::small::nibbles;
use super::vector::{Bytes, Floats, Ints};
use super::{Codes, Indices, Scales, Sink, Unpack, put_each};
use crate::formats::blocks::{Iq4Xs, Q2K, Q3K, Q4K, Q5K, Q6K};
use crate::formats::codebooks::NON_LINEAR;

/// From 64 bytes in which four groups share each byte, moved to bit `to`.
#[inline(always)]
fn two_bits(b: Bytes, at: usize, k: usize, h: usize, to: usize) -> Ints {
    b.pair(at + 16 * h, 32).byte_field(2 * k, 2, to)
}

/// From 32 bytes that all eight groups share, moved to bit `to`.
#[inline(always)]
fn one_bit(b: Bytes, at: usize, k: usize, h: usize, to: usize) -> Ints {
    b.pair(at + 16 * h, 0).right_each([0, 0, 0, 0, 4, 4, 4, 4]).byte_field(k, 1, to)
}

/// From 128 bytes in which two groups share each byte.
#[inline(always)]
fn four_bits(b: Bytes, at: usize, k: usize, h: usize) -> Ints {
    b.pair(at + 32 * (k / 2) + 16 * h, 64).byte_field(4 * (k % 2), 4, 0)
}

/// The scales and minimums of q4_K and q5_K.
#[inline(always)]
fn six_bit_scales(b: Bytes) -> Scales {
    // Lanes 0 and 1 hold four scales and four minimums for groups 0 to 3; lanes 4 and 5 the rest.
    let head = b.vector(0);
    let low = head.permute([1, 2, 0, 0, 3, 3, 0, 0]).right_each([0, 0, 0, 0, 0, 4, 0, 0]);
    let high = head.permute([1, 2, 0, 0, 1, 2, 0, 0]).right_each([0, 0, 0, 0, 2, 2, 0, 0]);
    let fields = low & Ints::splat_byte(0x0f) | high & Ints::splat_byte(0x30);
    let scale = b.half(0) * fields.pick([0, 1, 2, 3, 0, 1, 2, 3]).to_floats();
    Scales::new(scale).less(b.half(2) * fields.pick([4, 5, 6, 7, 4, 5, 6, 7]).to_floats())
}

/// A scale from its low four bits and its high two, which together count from -32.
#[inline(always)]
fn centred(d: Floats, low: Ints, high: Ints) -> Floats {
    d * ((low.field(0, 4) | high.field(0, 2).left(4)) + Ints::splat(-32)).to_floats()
}

impl Unpack for Q2K {
    const LARGEST: usize = 3;

    #[inline(always)]
    fn codes(b: Bytes, _: &Indices, sink: &mut impl Sink) {
        put_each!(sink, |k, h| two_bits(b, 16, k, h, 0));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        let (fields, d, dmin) = (b.words(0), b.half(80), b.half(82));
        Scales {
            scale: [d * fields.field(0, 4).to_floats(), d * fields.field(8, 4).to_floats()],
            min: [dmin * fields.field(4, 4).to_floats(), dmin * fields.right(12).to_floats()],
        }
    }
}

impl Unpack for Q3K {
    const LARGEST: usize = 7;
    const BIAS: u8 = 4;

    #[inline(always)]
    fn codes(b: Bytes, _: &Indices, sink: &mut impl Sink) {
        put_each!(sink, |k, h| two_bits(b, 32, k, h, 0) | one_bit(b, 0, k, h, 2));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        // Each lane takes the pair of bytes that serve its group's two halves.
        let words = b.words(94);
        let low = words.permute([1, 2, 3, 4, 1, 2, 3, 4]).right_each([0, 0, 0, 0, 4, 4, 4, 4]);
        let high = words.permute([5, 6, 5, 6, 5, 6, 5, 6]).right_each([0, 0, 2, 2, 4, 4, 6, 6]);
        let d = b.half(108);
        Scales::split(centred(d, low, high), centred(d, low.right(8), high.right(8)))
    }
}

impl Unpack for Q4K {
    const LARGEST: usize = 15;

    #[inline(always)]
    fn codes(b: Bytes, _: &Indices, sink: &mut impl Sink) {
        put_each!(sink, |k, h| four_bits(b, 16, k, h));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        six_bit_scales(b)
    }
}

impl Unpack for Q5K {
    const LARGEST: usize = 31;

    #[inline(always)]
    fn codes(b: Bytes, _: &Indices, sink: &mut impl Sink) {
        put_each!(sink, |k, h| four_bits(b, 48, k, h) | one_bit(b, 16, k, h, 4));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        six_bit_scales(b)
    }
}

impl Unpack for Q6K {
    const LARGEST: usize = 63;
    const BIAS: u8 = 32;

    #[inline(always)]
    fn codes(b: Bytes, _: &Indices, sink: &mut impl Sink) {
        put_each!(sink, |k, h| {
            let low = b.pair(32 * (k % 2) + 16 * h, 64).byte_field(4 * (k / 2), 4, 0);
            low | two_bits(b, 128, k, h, 4)
        });
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        let (pairs, d) = (b.words(192), b.half(208));
        let (low, high) = (pairs.left(24).right_signed(24), pairs.left(16).right_signed(24));
        Scales::split(d * low.to_floats(), d * high.to_floats())
    }
}

impl Unpack for Iq4Xs {
    const LARGEST: usize = 127;
    const SIGNED: bool = true;

    #[inline(always)]
    fn codes(b: Bytes, _: &Indices, sink: &mut impl Sink) {
        put_each!(sink, |k, h| Codes::signed(nibbles(b, 8, 16, k, h).look_up(NON_LINEAR)));
    }

    #[inline(always)]
    fn scales(b: Bytes) -> Scales {
        let high = b.splat(0).right_each([16, 18, 20, 22, 24, 26, 28, 30]);
        Scales::new(centred(b.half(0), b.nibbles(4), high))
    }
}
