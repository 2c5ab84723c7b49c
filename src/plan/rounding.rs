//! Roundings to tiny floats that a model was trained with. What comes out is ordinary floats.

use super::{HeadSpec, KvFormat, Op, Plan};

/// Rounds a head's first `channels`. Each block of them shares a scale: the least power of two
/// that brings its peak within `largest`.
#[derive(Clone, Copy, Debug)]
pub struct Rounding {
    pub channels: usize,
    /// Whether the channels, a power of two of them, first pass through an orthonormal Hadamard
    /// matrix. That spreads outliers, and changes no dot product.
    pub hadamard: bool,
    pub block: usize,
    /// What a smaller peak counts as.
    pub least_peak: f32,
    pub largest: f32,
    pub least_normal: f32,
    /// The distance from 1 to the next number.
    pub epsilon: f32,
}

impl Rounding {
    /// To e4m3.
    pub fn fp8(channels: usize) -> Self {
        Self {
            channels,
            hadamard: false,
            block: 64,
            least_peak: 1e-4,
            largest: 448.0,
            least_normal: 1.0 / 64.0,
            epsilon: 0.125,
        }
    }

    /// To e2m1.
    pub fn fp4(channels: usize) -> Self {
        assert!(channels.is_power_of_two());
        Self {
            channels,
            hadamard: true,
            block: 32,
            least_peak: 6.0 * f32::MIN_POSITIVE,
            largest: 6.0,
            least_normal: 1.0,
            epsilon: 0.5,
        }
    }
}

impl Plan {
    /// Leaves every [`Rounding`] out, as most other engines do.
    pub fn skip_roundings(&mut self) {
        self.head_specs().for_each(|spec| spec.rounding = None);
    }

    /// Leaves [`HeadSpec::hadamard`] out, unless the caches hold integers.
    pub fn spread_only_for(&mut self, kv: KvFormat) {
        let integers = matches!(kv, KvFormat::Q8 | KvFormat::Q4);
        self.head_specs().for_each(|spec| spec.hadamard &= integers);
    }

    fn head_specs(&mut self) -> impl Iterator<Item = &mut HeadSpec> {
        let items = self.ops.iter_mut().flat_map(|op| match op {
            Op::Heads(items) => items.as_mut_slice(),
            _ => &mut [],
        });
        items.map(|item| &mut item.spec)
    }
}
