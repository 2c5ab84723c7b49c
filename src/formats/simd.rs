//! Which instruction set the products use.

use std::sync::atomic::{AtomicU8, Ordering};

/// Each level includes those before it, and all give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Simd {
    Scalar,
    /// With FMA and F16C.
    Avx2,
    /// With BW, VBMI, VNNI and GFNI.
    Avx512,
}

static CAP: AtomicU8 = AtomicU8::new(u8::MAX);

impl Simd {
    pub const ALL: [Self; 3] = [Self::Scalar, Self::Avx2, Self::Avx512];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// Keeps the whole process at or below this level.
    pub fn cap(self) {
        CAP.store(self as u8, Ordering::Relaxed);
    }

    /// The levels that this processor has and the cap allows, lowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let cap = CAP.load(Ordering::Relaxed);
        Self::ALL.into_iter().take_while(move |&level| level as u8 <= cap && level.detected())
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::Scalar)
    }

    #[cfg(target_arch = "x86_64")]
    fn detected(self) -> bool {
        use std::is_x86_feature_detected as has;
        match self {
            Self::Scalar => true,
            Self::Avx2 => has!("avx2") && has!("fma") && has!("f16c"),
            Self::Avx512 => {
                has!("avx512bw") && has!("avx512vbmi") && has!("avx512vnni") && has!("gfni")
            }
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn detected(self) -> bool {
        self == Self::Scalar
    }
}
