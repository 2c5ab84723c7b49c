//! Which instruction set the products use.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, Ordering};

use super::Format;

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

    /// Zen 4 runs a 512-bit instruction as two halves, and there q4_K is a tenth faster in AVX2.
    pub(super) fn fastest_for(format: Format) -> Self {
        static HALVED: LazyLock<bool> = LazyLock::new(is_zen_3_or_4);
        if format == Format::Q4K && *HALVED { Self::best().min(Self::Avx2) } else { Self::best() }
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

/// AMD's family 0x19. No other maker has used that number.
fn is_zen_3_or_4() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "older compilers need it")]
    // SAFETY: every x86-64 processor has this leaf.
    return unsafe { std::arch::x86_64::__cpuid(1) }.eax & 0x0ff0_0f00 == 0x00a0_0f00;
    #[cfg(not(target_arch = "x86_64"))]
    false
}
