//! Blocks of 256 weights whose groups have small integer scales under one f16 scale, `d`.

use super::{Block, Group, Quant};
use crate::formats::Format;
use crate::formats::codebooks::NON_LINEAR;

/// Two bits of weight `i` of group `s`, from 64 bytes in which four groups share each byte.
fn two_bits(b: Block, at: usize, s: usize, i: usize) -> i32 {
    b.bits(at + 32 * (s / 4) + i, 2 * (s % 4), 2)
}

/// Four bits of weight `i` of group `s`, from 128 bytes in which two groups share each byte.
fn four_bits(b: Block, at: usize, s: usize, i: usize) -> i32 {
    b.bits(at + 32 * (s / 2) + i, 4 * (s % 2), 4)
}

/// A group of q4_K or q5_K, which begin alike. 0: d; 2: dmin; 4: 6-bit scales and minimums.
fn six_bit_scaled(b: Block, s: usize, code: impl Fn(usize) -> i32) -> Group {
    let [scale, min] = [0, 1].map(|which| match s {
        0..4 => b.bits(4 + 4 * which + s, 0, 6),
        _ => b.bits(8 + s, 4 * which, 4) + 16 * b.bits(4 * which + s, 6, 2),
    });
    Group::new(b.half(0) * scale as f32, code).less(b.half(2) * min as f32)
}

/// 0: a scale and a minimum for each half; 16: 2-bit codes; 80: d; 82: dmin.
#[derive(Clone, Copy)]
pub struct Q2K;

impl Quant for Q2K {
    const FORMAT: Format = Format::Q2K;
    const SPLIT: bool = true;
    const MINS: bool = true;

    fn unpack(b: Block, s: usize) -> Group {
        let scale = |half| b.half(80) * b.bits(2 * s + half, 0, 4) as f32;
        let min = [0, 1].map(|half| b.half(82) * b.bits(2 * s + half, 4, 4) as f32);
        Group { min, ..Group::split(scale, |i| two_bits(b, 16, s, i)) }
    }
}

/// 0: high bits; 32: low bits; 96: 6-bit scales; 108: d.
#[derive(Clone, Copy)]
pub struct Q3K;

impl Quant for Q3K {
    const FORMAT: Format = Format::Q3K;
    const SPLIT: bool = true;

    fn unpack(b: Block, s: usize) -> Group {
        let scale =
            |u| b.bits(96 + u % 8, 4 * (u / 8), 4) + 16 * b.bits(104 + u % 4, 2 * (u / 4), 2);
        Group::split(
            |half| b.half(108) * (scale(2 * s + half) - 32) as f32,
            |i| two_bits(b, 32, s, i) + 4 * b.bits(i, s, 1) - 4,
        )
    }
}

/// 0: scales; 16: nibbles.
#[derive(Clone, Copy)]
pub struct Q4K;

impl Quant for Q4K {
    const FORMAT: Format = Format::Q4K;
    const MINS: bool = true;

    fn unpack(b: Block, s: usize) -> Group {
        six_bit_scaled(b, s, |i| four_bits(b, 16, s, i))
    }
}

/// 0: scales; 16: fifth bits; 48: nibbles.
#[derive(Clone, Copy)]
pub struct Q5K;

impl Quant for Q5K {
    const FORMAT: Format = Format::Q5K;
    const MINS: bool = true;

    fn unpack(b: Block, s: usize) -> Group {
        six_bit_scaled(b, s, |i| four_bits(b, 48, s, i) + 16 * b.bits(16 + i, s, 1))
    }
}

/// 0: nibbles; 128: top bits; 192: signed scales; 208: d.
#[derive(Clone, Copy)]
pub struct Q6K;

impl Quant for Q6K {
    const FORMAT: Format = Format::Q6K;
    const SPLIT: bool = true;

    fn unpack(b: Block, s: usize) -> Group {
        let low = |i| b.bits(64 * (s / 4) + 32 * (s % 2) + i, 4 * (s / 2 % 2), 4);
        Group::split(
            |half| b.half(208) * f32::from(b.byte(192 + 2 * s + half) as i8),
            |i| low(i) + 16 * two_bits(b, 128, s, i) - 32,
        )
    }
}

/// 0: d; 2: high scale bits; 4: low scale nibbles; 8: nibbles that index the non-linear levels.
#[derive(Clone, Copy)]
pub struct Iq4Xs;

impl Quant for Iq4Xs {
    const FORMAT: Format = Format::Iq4Xs;

    fn unpack(b: Block, s: usize) -> Group {
        let scale = b.bits(4, 4 * s, 4) + 16 * b.bits(2, 2 * s, 2) - 32;
        Group::new(b.half(0) * scale as f32, |i| {
            NON_LINEAR[b.nibble(8 + 16 * s, i) as usize].into()
        })
    }
}
