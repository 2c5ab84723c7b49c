//! Fetches codebook rows into vectors.
//!
//! Gather instructions are slow on many processors with AVX2. A broadcast and a blend for each row
//! are not, but the compiler turns those into shuffles and spills, so they are written in assembly.

use std::arch::asm;

use super::vector::Ints;

/// Reads the code at each position with `$load`, and puts its row in the lanes of that mask.
macro_rules! gather {
    ($load:literal, $broadcast:literal, $table:ident, $codes:ident, $($at:literal => $lanes:literal),*) => {{
        let rows;
        asm!(
            concat!("movzx {code:e}, ", $load, " [{codes}]"),
            ".if {masked}", "and {code:e}, {mask}", ".endif",
            concat!($broadcast, " {rows}, [{table} + {row_bytes} * {code}]"),
            $(
                concat!("movzx {code:e}, ", $load, " [{codes} + {code_bytes} * (", $at, ")]"),
                ".if {masked}", "and {code:e}, {mask}", ".endif",
                concat!($broadcast, " {row}, [{table} + {row_bytes} * {code}]"),
                concat!("vpblendd {rows}, {rows}, {row}, ", $lanes),
            )*
            table = in(reg) $table.as_ptr(),
            codes = in(reg) $codes.as_ptr(),
            rows = out(ymm_reg) rows,
            row = out(ymm_reg) _,
            code = out(reg) _,
            apart = const APART,
            row_bytes = const WIDTH,
            code_bytes = const size_of::<Code>(),
            mask = const ROWS - 1,
            masked = const (ROWS < 1 << (8 * size_of::<Code>())) as u8,
            options(pure, readonly, nostack),
        );
        Ints(rows)
    }};
}

/// 16 weights' rows from the first codes, and 16 weights' from the codes `APART` further on. A code
/// is a byte or a word, and its bits beyond the table's size are ignored.
#[inline(always)]
pub fn rows<const APART: usize, const WIDTH: usize, const ROWS: usize, Code>(
    table: &[[i8; WIDTH]; ROWS],
    codes: &[Code],
) -> Ints {
    const { assert!(ROWS.is_power_of_two() && matches!((WIDTH, size_of::<Code>()), (4 | 8, 1 | 2))) };
    assert!(codes.len() >= APART + 16 / WIDTH);
    // SAFETY: the assertions are what it asks, and this module runs only where there is AVX2.
    unsafe { fetch::<APART, WIDTH, ROWS, Code>(table, codes) }
}

/// # Safety
/// What `rows` asserts must hold.
#[target_feature(enable = "avx2")]
#[inline]
unsafe fn fetch<const APART: usize, const WIDTH: usize, const ROWS: usize, Code>(
    table: &[[i8; WIDTH]; ROWS],
    codes: &[Code],
) -> Ints {
    macro_rules! sized {
        ($load:literal) => {
            if WIDTH == 8 {
                gather!($load, "vpbroadcastq", table, codes, "1" => 0x0c, "{apart}" => 0x30, "{apart} + 1" => 0xc0)
            } else {
                gather!($load, "vpbroadcastd", table, codes, "1" => 0x02, "2" => 0x04, "3" => 0x08,
                    "{apart}" => 0x10, "{apart} + 1" => 0x20, "{apart} + 2" => 0x40, "{apart} + 3" => 0x80)
            }
        };
    }
    // SAFETY: every code read is inside `codes`, and once masked it names a row of the table.
    unsafe { if size_of::<Code>() == 1 { sized!("byte ptr") } else { sized!("word ptr") } }
}
