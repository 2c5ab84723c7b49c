//! Fetches codebook rows into vectors.
//!
//! Gather instructions are slow on many processors with AVX2. A broadcast and a blend for each row
//! are not, but the compiler turns those into shuffles and spills, so they are written in assembly.

use std::arch::asm;

use super::vector::Ints;

/// Reads the code at each position with `$load`, and puts its row in the lanes of that mask.
macro_rules! gather {
    ($load:literal, $broadcast:literal, $table:ident, $codes:ident,
     $($at:literal => $lanes:literal),*) => {{
        let rows;
        asm!(
            concat!("movzx {code:e}, ", $load, " [{codes}]"),
            concat!($broadcast, " {rows}, [{table} + {row_bytes} * {code}]"),
            $(
                concat!("movzx {code:e}, ", $load, " [{codes} + {code_bytes} * (", $at, ")]"),
                concat!($broadcast, " {row}, [{table} + {row_bytes} * {code}]"),
                concat!("vpblendd {rows}, {rows}, {row}, ", $lanes),
            )*
            table = in(reg) $table,
            codes = in(reg) $codes,
            rows = out(ymm_reg) rows,
            row = out(ymm_reg) _,
            code = out(reg) _,
            apart = const APART,
            row_bytes = const WIDTH,
            code_bytes = const size_of::<Code>(),
            options(pure, readonly, nostack),
        );
        Ints(rows)
    }};
}

/// The rows of 16 weights from the first codes, and of 16 more from the codes `APART` further on.
///
/// # Safety
/// Codes are bytes or words, all of those must be readable, and each must name a row of the table.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn fetch<const APART: usize, const WIDTH: usize, Code>(
    table: *const [i8; WIDTH],
    codes: *const Code,
) -> Ints {
    const { assert!(WIDTH == 4 || WIDTH == 8) };
    macro_rules! sized {
        ($load:literal) => {
            if WIDTH == 8 {
                gather!($load, "vpbroadcastq", table, codes,
                    "1" => 0x0c, "{apart}" => 0x30, "{apart} + 1" => 0xc0)
            } else {
                gather!($load, "vpbroadcastd", table, codes,
                    "1" => 0x02, "2" => 0x04, "3" => 0x08, "{apart}" => 0x10,
                    "{apart} + 1" => 0x20, "{apart} + 2" => 0x40, "{apart} + 3" => 0x80)
            }
        };
    }
    // SAFETY: the caller vouches for every address that is read.
    unsafe { if size_of::<Code>() == 1 { sized!("byte ptr") } else { sized!("word ptr") } }
}

/// The rows for the one-byte codes at the start of `codes`, and for those 32 bytes further on.
#[inline(always)]
pub fn by_bytes<const WIDTH: usize>(table: &[[i8; WIDTH]; 256], codes: &[u8]) -> Ints {
    assert!(codes.len() >= 32 + 16 / WIDTH);
    // SAFETY: the codes are in bounds, any byte names a row, and this module runs only with AVX2.
    unsafe { fetch::<32, WIDTH, u8>(table.as_ptr(), codes.as_ptr()) }
}

/// A block's codes for a table of more than 256 rows, sixteen to a vector.
#[derive(Clone, Copy)]
pub struct Indices {
    vectors: [Ints; 4],
    /// Every code is below this.
    rows: usize,
}

impl Indices {
    /// For formats that have no such table.
    #[inline(always)]
    pub fn none() -> Self {
        Self { vectors: [Ints::splat(0); 4], rows: 1 }
    }

    /// Bits of a word beyond the table's size are ignored.
    #[inline(always)]
    pub fn new<const WIDTH: usize, const ROWS: usize, const N: usize>(
        _table: &[[i8; WIDTH]; ROWS],
        codes: [Ints; N],
    ) -> Self {
        const { assert!(ROWS.is_power_of_two() && 16 * N * WIDTH == 256) };
        let mut indices = Self { rows: ROWS, ..Self::none() };
        for (vector, codes) in indices.vectors.iter_mut().zip(codes) {
            *vector = codes & Ints::splat_word(ROWS as u16 - 1);
        }
        indices
    }

    /// Half `h` of group `k` and of group `k + 4`.
    #[inline(always)]
    pub fn rows<const WIDTH: usize>(&self, table: &[[i8; WIDTH]], k: usize, h: usize) -> Ints {
        assert!(k < 4 && h < 2 && self.rows <= table.len());
        let codes = self.vectors.as_ptr().cast::<u16>().wrapping_add((2 * k + h) * 16 / WIDTH);
        // SAFETY: the codes start in the block's first half and those apart lie in its second, each
        // is below the table's size, and this module runs only with AVX2.
        unsafe {
            if WIDTH == 8 {
                fetch::<16, WIDTH, u16>(table.as_ptr(), codes)
            } else {
                fetch::<32, WIDTH, u16>(table.as_ptr(), codes)
            }
        }
    }
}
