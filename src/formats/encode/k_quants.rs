//! The K-quants: 256 weights in runs, whose scales and minimums are small integers times two f16.

use half::f16;

use super::fit::{Best, Line, Runs};
use super::lanes::{LANES, Lanes};
use super::{Span, half_scale, pack};

struct Design {
    codes: [f32; 2],
    /// Signed scales mean that there are no minimums. Otherwise they have this range too.
    scales: [f32; 2],
    /// Peak codes for [`Runs::fit_scale`], or overhangs for [`Runs::fit_line`].
    trials: &'static [f32],
}

const Q2: Design = Design { codes: [0.0, 3.0], scales: [0.0, 15.0], trials: &[-0.3, 0.1, 0.5] };
const Q3: Design = Design {
    codes: [-4.0, 3.0],
    scales: [-32.0, 31.0],
    trials: &[-4.9, -4.55, -4.25, -3.95, -3.65, -3.3, 2.9, 3.3, 3.7],
};
const Q4: Design =
    Design { codes: [0.0, 15.0], scales: [0.0, 63.0], trials: &[-0.6, -0.3, 0.0, 0.3, 0.6] };
const Q5: Design = Design { codes: [0.0, 31.0], scales: [0.0, 63.0], ..Q4 };
const Q6: Design = Design {
    codes: [-32.0, 31.0],
    scales: [-128.0, 127.0],
    trials: &[
        -32.6, -32.2, -31.8, -31.4, -31.0, -30.5, -30.0, -29.5, -29.0, -28.5, -28.0, -27.5, -27.0,
        -26.5, -26.0, -25.0,
    ],
};

/// A block before its bits are packed. Codes count from the lowest.
struct Fitted {
    /// The bytes of `d` and `dmin`.
    units: [u8; 4],
    scales: [u8; 16],
    minimums: [u8; 16],
    codes: [u8; 256],
}

/// What one step of a run's integer scale and minimum is worth.
#[derive(Clone, Copy)]
struct Units {
    scale: f32,
    offset: f32,
}

impl Units {
    fn stored(scale: f32, offset: f32) -> Self {
        Self { scale: half_scale(scale).to_f32(), offset: half_scale(offset).to_f32() }
    }

    fn times(self, steps: Line) -> Line {
        Line { scale: steps.scale * self.scale, offset: steps.offset * self.offset }
    }
}

impl Design {
    fn has_minimums(&self) -> bool {
        self.scales[0] == 0.0
    }

    /// Fits each run freely, takes units from the largest, and then searches the integers nearby
    /// by their true error. `G` groups of eight runs of `N` make the block.
    fn fit<const N: usize, const G: usize>(&self, groups: [Runs<N>; G]) -> Fitted {
        let mut free = [Line::default(); G];
        let (mut peak, mut lowest) = (0f32, 0f32);
        for (line, runs) in free.iter_mut().zip(&groups) {
            *line = match self.has_minimums() {
                true => runs.fit_line(self.trials),
                false => runs.fit_scale(self.trials),
            };
            peak =
                line.scale.0.into_iter().fold(peak, |a, b| if b.abs() > a.abs() { b } else { a });
            lowest = line.offset.0.into_iter().fold(lowest, f32::min);
        }
        let widest = self.scales[usize::from(self.has_minimums())];
        let units = Units::stored(peak / widest, lowest / self.scales[1]);
        let mut steps = free;
        for (steps, runs) in steps.iter_mut().zip(&groups) {
            *steps = self.nearby_steps(runs, *steps, units);
        }
        let units = refit_units(&groups, &steps, units);

        let [d, dmin] = [units.scale, -units.offset].map(|unit| f16::from_f32(unit).to_le_bytes());
        let (units_bytes, zeros) = ([d[0], d[1], dmin[0], dmin[1]], [0; 16]);
        let mut fitted =
            Fitted { units: units_bytes, scales: zeros, minimums: zeros, codes: [0; 256] };
        for (group, (runs, &steps)) in groups.iter().zip(&steps).enumerate() {
            fitted.scales[group * LANES..][..LANES].copy_from_slice(&steps.scale.bytes());
            fitted.minimums[group * LANES..][..LANES].copy_from_slice(&steps.offset.bytes());
            runs.write_codes(units.times(steps), &mut fitted.codes[group * LANES * N..]);
        }
        fitted
    }

    fn nearby_steps<const N: usize>(&self, runs: &Runs<N>, free: Line, units: Units) -> Line {
        let middle_code = (self.codes[0] + self.codes[1]) / 2.0;
        let mut best = Best::new();
        for scale_step in [0.0, -1.0, 1.0] {
            let scale = (free.scale.over(units.scale) + scale_step).round_within(self.scales);
            // The offset makes up for the rounded scale, so that the middle of the line stays put.
            let offset = free.offset + (free.scale - scale * units.scale) * middle_code;
            let offset_steps: &[f32] = if self.has_minimums() { &[0.0, -1.0, 1.0] } else { &[0.0] };
            for &offset_step in offset_steps {
                let offset = (offset.over(units.offset) + offset_step).round_within(self.scales);
                let line = units.times(Line { scale, offset });
                best.offer(Line { scale, offset }, runs.sums(line).error(line));
            }
        }
        best.line
    }
}

/// Least squares for the two units, with the integers and the codes held.
fn refit_units<const N: usize>(groups: &[Runs<N>], steps: &[Line], units: Units) -> Units {
    let [mut aa, mut ab, mut bb, mut ax, mut bx] = [Lanes::default(); 5];
    for (runs, &steps) in groups.iter().zip(steps) {
        let (sums, Line { scale: a, offset: b }) = (runs.sums(units.times(steps)), steps);
        (aa, ab, bb) = (aa + a * a * sums.qq, ab + a * b * sums.q, bb + b * b * sums.one);
        (ax, bx) = (ax + a * sums.qx, bx + b * sums.x);
    }
    let [aa, ab, bb, ax, bx] = [aa, ab, bb, ax, bx].map(|sum| f64::from(sum.sum()));
    let error = |units: Units| {
        let (a, b) = (f64::from(units.scale), f64::from(units.offset));
        a * (a * aa + 2.0 * (b * ab - ax)) + b * (b * bb - 2.0 * bx)
    };
    let offset = if bb > 0.0 { (aa * bx - ab * ax) / (aa * bb - ab * ab) } else { 0.0 };
    let refitted = Units::stored(((ax - offset * ab) / aa) as f32, offset as f32);
    if error(refitted) < error(units) { refitted } else { units }
}

fn runs_of_16(design: &Design, Span { values, costs }: &Span) -> Fitted {
    let codes = design.codes;
    design.fit::<16, 2>([
        Runs::new(values, costs, codes),
        Runs::new(&values[128..], &costs[128..], codes),
    ])
}

fn runs_of_32(design: &Design, span: &Span) -> Fitted {
    design.fit::<32, 1>([Runs::new(&span.values, &span.costs, design.codes)])
}

pub fn q2(span: &Span, out: &mut [u8]) {
    let Fitted { units, scales, minimums, codes } = runs_of_16(&Q2, span);
    pack::<16, 4>([scales, minimums].as_flattened(), 0, &mut out[..16]);
    pack::<32, 2>(&codes, 0, &mut out[16..80]);
    out[80..].copy_from_slice(&units);
}

pub fn q3(span: &Span, out: &mut [u8]) {
    let Fitted { units, scales, codes, .. } = runs_of_16(&Q3, span);
    let scales = scales.map(|scale| scale.wrapping_add(32));
    pack::<32, 1>(&codes, 2, &mut out[..32]);
    pack::<32, 2>(&codes, 0, &mut out[32..96]);
    pack::<8, 4>(&scales, 0, &mut out[96..104]);
    pack::<4, 2>(&scales, 4, &mut out[104..108]);
    out[108..].copy_from_slice(&units[..2]);
}

pub fn q4(span: &Span, out: &mut [u8]) {
    let fitted = runs_of_32(&Q4, span);
    pack_six_bit_scales(&fitted, out);
    pack::<32, 4>(&fitted.codes, 0, &mut out[16..]);
}

pub fn q5(span: &Span, out: &mut [u8]) {
    let fitted = runs_of_32(&Q5, span);
    pack_six_bit_scales(&fitted, out);
    pack::<32, 1>(&fitted.codes, 4, &mut out[16..48]);
    pack::<32, 4>(&fitted.codes, 0, &mut out[48..]);
}

pub fn q6(span: &Span, out: &mut [u8]) {
    let Fitted { units, scales, codes, .. } = runs_of_16(&Q6, span);
    pack::<64, 4>(&codes, 0, &mut out[..128]);
    pack::<32, 2>(&codes, 4, &mut out[128..192]);
    out[192..208].copy_from_slice(&scales);
    out[208..].copy_from_slice(&units[..2]);
}

/// The first 16 bytes of q4_K and q5_K. The last four runs put their top bits beside the first's.
fn pack_six_bit_scales(Fitted { units, scales, minimums, .. }: &Fitted, out: &mut [u8]) {
    out[..4].copy_from_slice(units);
    for run in 0..4 {
        out[4 + run] = scales[run] | scales[4 + run] >> 4 << 6;
        out[8 + run] = minimums[run] | minimums[4 + run] >> 4 << 6;
        out[12 + run] = scales[4 + run] & 15 | minimums[4 + run] << 4;
    }
}
