//! Eight floats with elementwise arithmetic, which the compiler turns into vector instructions.
//! There is no fused multiply-add, so every processor writes the same file.

use std::ops::{Add, Div, Mul, Sub};

pub const LANES: usize = 8;
/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy, Default)]
pub struct Lanes(pub [f32; LANES]);

impl From<f32> for Lanes {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self([value; LANES])
    }
}

impl Lanes {
    #[inline(always)]
    fn zip(mut self, other: impl Into<Self>, combine: impl Fn(f32, f32) -> f32) -> Self {
        let other = other.into();
        for lane in 0..LANES {
            self.0[lane] = combine(self.0[lane], other.0[lane]);
        }
        self
    }

    #[inline(always)]
    pub fn map(self, change: impl Fn(f32) -> f32) -> Self {
        self.zip(0.0, |value, _| change(value))
    }

    /// Gives `other` where `self` is NaN, as does [`Self::max`].
    #[inline(always)]
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.zip(other, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.zip(other, |a, b| if a > b { a } else { b })
    }

    /// The nearest whole number within `[lowest, highest]`.
    #[inline(always)]
    pub fn round_within(self, [lowest, highest]: [f32; 2]) -> Self {
        self.max(lowest).min(highest) + ROUNDER - ROUNDER
    }

    /// 0 where the divisor is 0.
    #[inline(always)]
    pub fn over(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self / divisor)
            .zip(divisor, |quotient, divisor| if divisor == 0.0 { 0.0 } else { quotient })
    }

    /// `then` where `self < limit`, and `otherwise` elsewhere.
    #[inline(always)]
    pub fn if_below(self, limit: Self, then: Self, mut otherwise: Self) -> Self {
        for lane in 0..LANES {
            let (then, kept) = (then.0[lane], otherwise.0[lane]);
            otherwise.0[lane] = if self.0[lane] < limit.0[lane] { then } else { kept };
        }
        otherwise
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    /// The low bytes of whole numbers.
    #[inline(always)]
    pub fn bytes(self) -> [u8; LANES] {
        let mut bytes = [0; LANES];
        for (byte, value) in bytes.iter_mut().zip((self + ROUNDER).0) {
            *byte = value.to_bits() as u8;
        }
        bytes
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident),*) => {$(
        impl<T: Into<Lanes>> $trait<T> for Lanes {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.zip(other, f32::$method)
            }
        }
    )*};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);
