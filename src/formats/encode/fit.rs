//! Finds the line `scale * code + offset` that gives a run of weights the least weighted squared
//! error. Eight runs are fitted at once, one in each lane, so a wide search stays cheap.

use super::lanes::{LANES, Lanes};

/// Eight runs of `N` weights.
pub struct Runs<const N: usize> {
    values: [Lanes; N],
    costs: [Lanes; N],
    /// The lowest and highest code.
    codes: [f32; 2],
    least: Lanes,
    greatest: Lanes,
    cost_sum: Lanes,
    value_sum: Lanes,
}

#[derive(Clone, Copy, Default)]
pub struct Line {
    pub scale: Lanes,
    pub offset: Lanes,
}

/// Sums over a run, each term times its cost, of codes `q` and values `x`.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub one: Lanes,
    pub x: Lanes,
    pub q: Lanes,
    pub qq: Lanes,
    pub qx: Lanes,
}

impl Sums {
    /// The squared error, less a part that no choice changes.
    pub fn error(&self, Line { scale, offset }: Line) -> Lanes {
        scale * (scale * self.qq + (offset * self.q - self.qx) * 2.0)
            + offset * (offset * self.one - self.x * 2.0)
    }

    fn line_through_zero(&self) -> Line {
        Line { scale: self.qx.over(self.qq), offset: 0.0.into() }
    }

    /// The formats store no offset above 0.
    fn line(&self) -> Line {
        let determinant = self.one * self.qq - self.q * self.q;
        let offset = (self.qq * self.x - self.q * self.qx).over(determinant);
        // With all codes equal the determinant is rounding noise. Only the offset can go below 0.
        let sound = (self.one * self.qq * 1e-5).below(determinant);
        let offset = sound.select(offset, self.x.over(self.one)).min(0.0);
        Line { scale: (self.qx - offset * self.q).over(self.qq).max(0.0), offset }
    }
}

/// The line of least error so far, in each lane.
pub struct Best {
    pub line: Line,
    pub error: Lanes,
}

impl Best {
    pub fn new() -> Self {
        Self { line: Line::default(), error: f32::INFINITY.into() }
    }

    pub fn offer(&mut self, line: Line, error: Lanes) {
        let better = error.below(self.error);
        self.line.scale = better.select(line.scale, self.line.scale);
        self.line.offset = better.select(line.offset, self.line.offset);
        self.error = error.min(self.error);
    }
}

impl<const N: usize> Runs<N> {
    /// Takes the first `8 * N` values and costs.
    pub fn new(values: &[f32], costs: &[f32], codes: [f32; 2]) -> Self {
        let (values, costs) = (transpose(values), transpose(costs));
        let [mut least, mut greatest, mut cost_sum, mut value_sum] = [Lanes::default(); 4];
        for (&value, &cost) in values.iter().zip(&costs) {
            (least, greatest) = (least.min(value), greatest.max(value));
            (cost_sum, value_sum) = (cost_sum + cost, value_sum + cost * value);
        }
        Self { values, costs, codes, least, greatest, cost_sum, value_sum }
    }

    /// Rounds every value to its nearest code on the line. Inlined, a zero offset costs nothing.
    #[inline(always)]
    pub fn sums(&self, line: Line) -> Sums {
        let inverse = Lanes::from(1.0).over(line.scale);
        let [mut q, mut qq, mut qx] = [Lanes::default(); 3];
        for (&value, &cost) in self.values.iter().zip(&self.costs) {
            let code = ((value - line.offset) * inverse).round_within(self.codes);
            let weighted = cost * code;
            (q, qq, qx) = (q + weighted, qq + weighted * code, qx + weighted * value);
        }
        Sums { one: self.cost_sum, x: self.value_sum, q, qq, qx }
    }

    /// Writes each value's code, counted from the lowest, in the values' own order.
    pub fn write_codes(&self, line: Line, out: &mut [u8]) {
        let (inverse, out) = (Lanes::from(1.0).over(line.scale), &mut out[..LANES * N]);
        for (index, &value) in self.values.iter().enumerate() {
            let code = ((value - line.offset) * inverse).round_within(self.codes) - self.codes[0];
            for (lane, byte) in code.bytes().into_iter().enumerate() {
                out[lane * N + index] = byte;
            }
        }
    }

    /// Tries lines through 0 that put the value of greatest magnitude at each of `peak_codes`.
    pub fn fit_scale(&self, peak_codes: &[f32]) -> Line {
        let peak = (self.least + self.greatest).below(0.0).select(self.least, self.greatest);
        let mut best = Best::new();
        for &code in peak_codes {
            let sums = self.sums(Line { scale: peak * code.recip(), offset: 0.0.into() });
            let line = sums.line_through_zero();
            best.offer(line, line.scale * sums.qx * -1.0);
        }
        best.line
    }

    /// Tries lines that put the least and the greatest value each of `overhangs` beyond the codes.
    pub fn fit_line(&self, overhangs: &[f32]) -> Line {
        let mut best = Best::new();
        for &below in overhangs {
            for &above in overhangs {
                let scale = (self.greatest - self.least) * (self.codes[1] + below + above).recip();
                let sums = self.sums(Line { scale, offset: self.least + scale * below });
                let line = sums.line();
                best.offer(line, sums.error(line));
            }
        }
        let sums = self.sums(best.line);
        let line = sums.line();
        best.offer(line, sums.error(line));
        best.line
    }
}

fn transpose<const N: usize>(values: &[f32]) -> [Lanes; N] {
    let (values, mut columns) = (&values[..LANES * N], [Lanes::default(); N]);
    for (index, column) in columns.iter_mut().enumerate() {
        for lane in 0..LANES {
            column.0[lane] = values[lane * N + index];
        }
    }
    columns
}
