//! Eight floats with elementwise arithmetic. It uses only what every x86-64 has, and no fused
//! multiply-add, so that every processor writes the same file.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

pub const LANES: usize = 8;
/// Adding this leaves a small number's nearest integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

#[derive(Clone, Copy, Default)]
#[repr(align(16))]
pub struct Lanes(pub [f32; LANES]);

impl From<f32> for Lanes {
    #[inline]
    fn from(value: f32) -> Self {
        Self([value; LANES])
    }
}

/// Defines a method of two operands by its SSE instruction and by what that does to one lane.
macro_rules! elementwise {
    ($(#[$doc:meta])* $visibility:vis fn $name:ident($other:ty), $sse:ident, $lane:expr) => {
        $(#[$doc])*
        #[inline]
        $visibility fn $name(self, other: $other) -> Self {
            let other: Self = other.into();
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 has SSE, and any 32 bytes are valid as either type.
            unsafe {
                use std::mem::transmute;
                let [a, b, c, d] = transmute::<[Self; 2], [__m128; 4]>([self, other]);
                transmute::<[__m128; 2], Self>([$sse(a, c), $sse(b, d)])
            }
            #[cfg(not(target_arch = "x86_64"))]
            Self(std::array::from_fn(|lane| $lane(self.0[lane], other.0[lane])))
        }
    };
}

impl Lanes {
    elementwise! {
        /// Gives `other` where either is NaN, as does [`Self::max`].
        pub fn min(impl Into<Self>), _mm_min_ps, |a, b| if a < b { a } else { b }
    }
    elementwise!(pub fn max(impl Into<Self>), _mm_max_ps, |a, b| if a > b { a } else { b });
    elementwise! {
        /// A mask for [`Self::select`].
        pub fn below(impl Into<Self>), _mm_cmplt_ps, |a, b| f32::from_bits(u32::from(a < b) * !0)
    }
    elementwise! {
        fn and(impl Into<Self>), _mm_and_ps, |a: f32, b: f32| f32::from_bits(a.to_bits() & b.to_bits())
    }
    elementwise! {
        fn xor(impl Into<Self>), _mm_xor_ps, |a: f32, b: f32| f32::from_bits(a.to_bits() ^ b.to_bits())
    }

    #[inline]
    pub fn select(self, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        let otherwise = otherwise.into();
        otherwise.xor(self.and(otherwise.xor(then)))
    }

    #[inline]
    pub fn abs(self) -> Self {
        self.and(f32::from_bits(u32::MAX >> 1))
    }

    /// The nearest whole number within `[lowest, highest]`.
    #[inline]
    pub fn round_within(self, [lowest, highest]: [f32; 2]) -> Self {
        self.max(lowest).min(highest) + ROUNDER - ROUNDER
    }

    /// 0 where the divisor is 0.
    #[inline]
    pub fn over(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        Self::from(0.0).below(divisor.abs()).and(self / divisor)
    }

    #[inline]
    pub fn sum(self) -> f32 {
        self.0.iter().sum()
    }

    /// The low byte of each nearest whole number, with ties to even.
    #[inline]
    pub fn bytes(self) -> [u8; LANES] {
        (self + ROUNDER).0.map(|value| value.to_bits() as u8)
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident = $sse:ident),*) => {$(
        impl<T: Into<Lanes>> $trait<T> for Lanes {
            type Output = Self;
            elementwise!(fn $method(T), $sse, f32::$method);
        }
    )*};
}

operators!(
    Add::add = _mm_add_ps,
    Sub::sub = _mm_sub_ps,
    Mul::mul = _mm_mul_ps,
    Div::div = _mm_div_ps
);
