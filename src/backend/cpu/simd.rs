//! One source for each kernel, compiled for AVX2 and for any processor. Both give the same bits.

pub const LANES: usize = 8;

/// Defines a function that picks its AVX2 build at run time. Plain loops in the body are vectorized
/// by the compiler; `fn name<V>(…)` also names the build's [`Vector`] type. What the body calls
/// must be `#[inline(always)]` to share in the build.
macro_rules! vectorized {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident $(<$vector:ident>)? ($($arg:ident: $type:ty),* $(,)?)
        $(-> $output:ty)? $body:block
    ) => {
        $(#[$attribute])*
        $visibility fn $name($($arg: $type),*) $(-> $output)? {
            #[cfg(target_arch = "x86_64")]
            if $crate::formats::Simd::best() >= $crate::formats::Simd::Avx2 {
                #[target_feature(enable = "avx2,fma,f16c")]
                fn avx2($($arg: $type),*) $(-> $output)? {
                    $(type $vector = $crate::backend::cpu::simd::x86::Avx2;)?
                    $body
                }
                // SAFETY: the processor has these features.
                return unsafe { avx2($($arg),*) };
            }
            $(type $vector = $crate::backend::cpu::simd::Portable;)?
            $body
        }
    };
}
pub(super) use vectorized;

/// [`LANES`] floats, for kernels whose register use cannot be left to the compiler.
pub trait Vector: Copy {
    fn splat(value: f32) -> Self;
    fn load(values: &[f32; LANES]) -> Self;
    fn from_f16(bytes: &[u8; 2 * LANES]) -> Self;
    fn splat_f16(bytes: [u8; 2]) -> Self;
    fn from_i8(bytes: &[u8; LANES]) -> Self;
    /// Each nibble less eight, the low one of a byte first.
    fn from_nibbles(bytes: &[u8; LANES / 2]) -> Self;
    fn to_f16(self) -> [u8; 2 * LANES];
    fn to_array(self) -> [f32; LANES];
    fn times(self, factor: Self) -> Self;
    /// `self * factor + add`, rounded once.
    fn mul_add(self, factor: Self, add: Self) -> Self;
    /// Each vector's [`sum`].
    fn sums(vectors: [Self; LANES]) -> Self;
}

#[inline(always)]
pub fn sum([a, b, c, d, e, f, g, h]: [f32; LANES]) -> f32 {
    ((a + b) + (c + d)) + ((e + f) + (g + h))
}

/// Summed in an order that depends only on the length.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (whole, mut lanes) = (a.len() / LANES, [0.0; LANES]);
    let chunks = [&a.as_chunks::<LANES>().0[..whole], &b.as_chunks().0[..whole]];
    for (index, a) in chunks[0].iter().enumerate() {
        for lane in 0..LANES {
            lanes[lane] = a[lane].mul_add(chunks[1][index][lane], lanes[lane]);
        }
    }
    (whole * LANES..a.len()).fold(sum(lanes), |total, at| a[at].mul_add(b[at], total))
}

/// Asks for bytes that will be read soon.
#[inline(always)]
pub fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytes.chunks(64) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: SSE is part of x86-64, and a prefetch changes nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = bytes;
}

#[derive(Clone, Copy)]
pub struct Portable([f32; LANES]);

impl Vector for Portable {
    fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    fn load(values: &[f32; LANES]) -> Self {
        Self(*values)
    }

    fn from_f16(bytes: &[u8; 2 * LANES]) -> Self {
        let halves = bytes.as_chunks().0;
        Self(std::array::from_fn(|lane| half::f16::from_le_bytes(halves[lane]).to_f32()))
    }

    fn splat_f16(bytes: [u8; 2]) -> Self {
        Self::splat(half::f16::from_le_bytes(bytes).to_f32())
    }

    fn from_i8(bytes: &[u8; LANES]) -> Self {
        Self(bytes.map(|byte| f32::from(byte as i8)))
    }

    fn from_nibbles(bytes: &[u8; LANES / 2]) -> Self {
        let nibbles = u32::from_le_bytes(*bytes);
        Self(std::array::from_fn(|lane| (nibbles >> (4 * lane) & 15) as f32 - 8.0))
    }

    fn to_f16(self) -> [u8; 2 * LANES] {
        let halves = self.0.map(|value| half::f16::from_f32(value).to_le_bytes());
        std::array::from_fn(|byte| halves[byte / 2][byte % 2])
    }

    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    fn times(self, factor: Self) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane] * factor.0[lane]))
    }

    fn mul_add(self, factor: Self, add: Self) -> Self {
        Self(std::array::from_fn(|lane| self.0[lane].mul_add(factor.0[lane], add.0[lane])))
    }

    fn sums(vectors: [Self; LANES]) -> Self {
        Self(vectors.map(|vector| sum(vector.0)))
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{LANES, Vector};

    /// Only [`vectorized`](super::vectorized) may name this type, once it has checked the processor.
    #[derive(Clone, Copy)]
    pub struct Avx2(__m256);

    impl Vector for Avx2 {
        #[inline(always)]
        fn splat(value: f32) -> Self {
            Self::load(&[value; LANES])
        }

        #[inline(always)]
        fn load(values: &[f32; LANES]) -> Self {
            // SAFETY: both types are eight floats.
            Self(unsafe { transmute::<[f32; LANES], __m256>(*values) })
        }

        #[inline(always)]
        fn from_f16(bytes: &[u8; 2 * LANES]) -> Self {
            // SAFETY: F16C is available, and the load covers exactly `bytes`.
            Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().cast())) })
        }

        #[inline(always)]
        fn splat_f16(bytes: [u8; 2]) -> Self {
            // SAFETY: F16C is available.
            Self(unsafe { _mm256_cvtph_ps(_mm_set1_epi16(i16::from_le_bytes(bytes))) })
        }

        #[inline(always)]
        fn from_i8(bytes: &[u8; LANES]) -> Self {
            // SAFETY: AVX2 is available, and the load covers exactly `bytes`.
            Self(unsafe {
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes.as_ptr().cast())))
            })
        }

        #[inline(always)]
        fn from_nibbles(bytes: &[u8; LANES / 2]) -> Self {
            // SAFETY: AVX2 is available.
            unsafe {
                let all = _mm256_set1_epi32(i32::from_le_bytes(*bytes));
                let shifted =
                    _mm256_srlv_epi32(all, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
                let nibbles = _mm256_and_si256(shifted, _mm256_set1_epi32(15));
                Self(_mm256_cvtepi32_ps(_mm256_sub_epi32(nibbles, _mm256_set1_epi32(8))))
            }
        }

        #[inline(always)]
        fn to_f16(self) -> [u8; 2 * LANES] {
            // SAFETY: F16C is available, and any 16 bytes are a valid array.
            unsafe { transmute(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)) }
        }

        #[inline(always)]
        fn to_array(self) -> [f32; LANES] {
            // SAFETY: both types are eight floats.
            unsafe { transmute(self.0) }
        }

        #[inline(always)]
        fn times(self, factor: Self) -> Self {
            // SAFETY: AVX2 is available.
            Self(unsafe { _mm256_mul_ps(self.0, factor.0) })
        }

        #[inline(always)]
        fn mul_add(self, factor: Self, add: Self) -> Self {
            // SAFETY: FMA is available.
            Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, add.0) })
        }

        #[inline(always)]
        fn sums([a, b, c, d, e, f, g, h]: [Self; LANES]) -> Self {
            // SAFETY: AVX2 is available.
            unsafe {
                let front = _mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0));
                let back = _mm256_hadd_ps(_mm256_hadd_ps(e.0, f.0), _mm256_hadd_ps(g.0, h.0));
                let crossed = _mm256_permute2f128_ps::<0x21>(front, back);
                Self(_mm256_add_ps(_mm256_blend_ps::<0xf0>(front, back), crossed))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(always)]
    fn every_operation<V: Vector>(values: &[[f32; LANES]; LANES]) -> [f32; LANES] {
        let bytes = V::from_i8(&[0, 1, 2, 127, 128, 129, 254, 255]).times(V::splat_f16([7, 40]));
        let rounded = values.map(|row| V::from_f16(&V::load(&row).to_f16()));
        V::sums(
            rounded.map(|row| {
                row.mul_add(row, bytes.times(V::from_nibbles(&[0x01, 0x7f, 0x8a, 0xe9])))
            }),
        )
        .to_array()
    }

    vectorized! {
        fn chosen<V>(values: &[[f32; LANES]; LANES]) -> [f32; LANES] {
            every_operation::<V>(values)
        }
    }

    #[test]
    fn the_chosen_build_gives_the_portable_bits() {
        let values = std::array::from_fn(|i| std::array::from_fn(|j| ((i * 8 + j) as f32).tan()));
        assert_eq!(chosen(&values), every_operation::<Portable>(&values));
    }
}
