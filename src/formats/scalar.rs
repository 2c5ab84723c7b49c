//! The arithmetic of products, spelled out. Every SIMD and CUDA kernel gives these bits.

use std::array::from_fn;
use std::ops::Add;

use super::activations::{Chunk, LANES, Quantized};
use super::blocks::{GROUP, Group, Quant};
use super::{Activations, Format, Output, Rows, WeightRows, decode};

/// For a group of activations with this largest magnitude. One that is all but zero becomes zeros.
/// One that is not finite gets zero codes and that scale, so every product with it is NaN.
#[inline(always)]
pub fn scale_and_inverse(largest: f32) -> (f32, f32) {
    if largest < 1e-30 { (0.0, 0.0) } else { (largest / 127.0, 127.0 / largest) }
}

pub fn quantize(values: &[f32; GROUP]) -> Quantized {
    // As integers, magnitudes keep their order and NaN is the greatest.
    let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
    let (scale, inverse) = scale_and_inverse(f32::from_bits(largest));
    let code = |i: usize| (values[i] * inverse).round_ties_even() as i8;
    let codes: [[i8; 16]; 2] = from_fn(|half| from_fn(|i| code(16 * half + i)));
    let half_sums = codes.map(|half| half.into_iter().map(i32::from).sum());
    Quantized { codes: codes.map(|half| half.map(i8::cast_unsigned)), scale, half_sums }
}

pub fn product<Q: Quant>(weights: WeightRows, x: &Activations, rows: &Rows, output: &mut Output) {
    for_each_result(weights, rows, output, |row, from| {
        let mut sums = [0.0; LANES];
        for g in 0..weights.width / GROUP {
            let (chunk, lane) = (&x.row(from)[g / LANES], g % LANES);
            let dot = group_dot::<Q>(&Q::group(row, g), chunk, lane);
            sums[lane] = dot.mul_add(chunk.scales[lane], sums[lane]);
        }
        sums
    });
}

/// A group's product with activation codes, before their scale.
fn group_dot<Q: Quant>(group: &Group, x: &Chunk, lane: usize) -> f32 {
    let Group { codes, scale, min } = group;
    let [low, high] = [0, 1].map(|half| {
        let pairs = codes[16 * half..].iter().zip(x.half(lane, half));
        pairs.map(|(&w, &x)| i32::from(w) * i32::from(x.cast_signed())).sum::<i32>()
    });
    let less = |dot: f32, min: f32, sum: f32| if Q::MINS { (-min).mul_add(sum, dot) } else { dot };
    if Q::SPLIT {
        let dot = scale[1].mul_add(high as f32, scale[0] * low as f32);
        less(less(dot, min[0], x.half_sums[0][lane]), min[1], x.half_sums[1][lane])
    } else {
        less(scale[0] * (low + high) as f32, min[0], x.sums[lane])
    }
}

pub fn float_product<'a>(
    weights: WeightRows,
    x: impl Fn(usize) -> &'a [f32],
    rows: &Rows,
    output: &mut Output,
) {
    for_each_result(weights, rows, output, |row, from| {
        let eights = row.chunks(weights.format.bytes(LANES)).zip(x(from).chunks(LANES));
        eights.fold([0.0; LANES], |sums, (w, x)| add_floats(sums, weights.format, w, x))
    });
}

/// Adds the products of up to eight columns, one to each accumulator.
pub fn add_floats(mut sums: [f32; LANES], format: Format, bytes: &[u8], x: &[f32]) -> [f32; LANES] {
    let mut w = [0.0; LANES];
    decode(format, bytes, &mut w[..x.len()]);
    for (lane, &x) in x.iter().enumerate() {
        sums[lane] = w[lane].mul_add(x, sums[lane]);
    }
    sums
}

/// `accumulate` takes a weight row and the number of an input row.
fn for_each_result(
    weights: WeightRows,
    rows: &Rows,
    output: &mut Output,
    accumulate: impl Fn(&[u8], usize) -> [f32; LANES],
) {
    for column in 0..weights.count() {
        for (from, to) in (0..rows.count()).map(|i| rows.get(i)) {
            let sums = accumulate(weights.row(column), from);
            output.write(to, column, &[butterfly(|lane| sums[lane])]);
        }
    }
}

/// Adds accumulators in the order of a warp's shuffles: four apart, then two, then one.
#[inline(always)]
pub fn butterfly<T: Add<Output = T>>(s: impl Fn(usize) -> T) -> T {
    ((s(0) + s(4)) + (s(2) + s(6))) + ((s(1) + s(5)) + (s(3) + s(7)))
}
