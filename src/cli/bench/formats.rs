//! `pulsar bench --formats`: how fast each weight format is multiplied.

use std::io::{Write, stdout};

use crate::error::Result;
use crate::formats::{Format, Simd, bytes_per_second, check_kernels, weight_formats};
use crate::json::{Value, object};

pub fn run(json: bool) -> Result<()> {
    check_kernels()?;
    let out = &mut stdout().lock();
    if json {
        let row = |format: Format| {
            let named = object! {"format": format.name()};
            rates(format).fold(named, |row, (column, rate)| row.with(column, rate))
        };
        let rows: Value = weight_formats().map(row).collect();
        return Ok(writeln!(out, "{}", object! {"gb_per_second": rows})?);
    }
    writeln!(out, "GB/s of weights from memory, times one row; the CPU uses one thread\n")?;
    write!(out, "{:8}", "format")?;
    Simd::available().try_for_each(|simd| write!(out, "{:>9}", simd.name()))?;
    for format in weight_formats() {
        write!(out, "\n{format:8}")?;
        rates(format).try_for_each(|(_, rate)| write!(out, "{rate:9.2}"))?;
    }
    Ok(writeln!(out)?)
}

/// Each column's name and GB/s.
fn rates(format: Format) -> impl Iterator<Item = (&'static str, f64)> {
    Simd::available().map(move |simd| (simd.name(), bytes_per_second(format, simd) / 1e9))
}
