//! `pulsar bench --formats`: how fast each weight format is multiplied.

use std::io::{Write, stdout};

use crate::backend::cuda::Gpu;
use crate::cli::selftest::product_bytes_per_s;
use crate::error::Result;
use crate::formats::{Format, Simd, bytes_per_second, check_kernels, weight_formats};
use crate::json::{Value, object};

pub fn run(mut gpu: Option<Gpu>, json: bool) -> Result<()> {
    check_kernels()?;
    let out = &mut stdout().lock();
    let vram_rate = gpu.as_mut().map(Gpu::rates).transpose()?.map(|r| r.vram_bytes_per_s / 1e9);
    if json {
        let row = |format: Format| {
            let named = object! {"format": format.name()};
            let rates = rates(format, gpu.as_ref())?.into_iter();
            Ok(rates.fold(named, |row, (column, rate)| row.with(column, rate)))
        };
        let rows: Value = weight_formats().map(row).collect::<Result<_>>()?;
        return Ok(writeln!(out, "{}", object! {"gb_per_second": rows, "vram": vram_rate})?);
    }
    writeln!(out, "GB/s of weights from memory, times one row; the CPU uses one thread")?;
    if let Some((gpu, rate)) = gpu.as_ref().zip(vram_rate) {
        writeln!(out, "{} copies VRAM at {rate:.0} GB/s", gpu.name)?;
    }
    write!(out, "\n{:8}", "format")?;
    let mut columns = Simd::available().map(|simd| simd.name()).chain(gpu.as_ref().map(|_| "gpu"));
    columns.try_for_each(|name| write!(out, "{name:>9}"))?;
    for format in weight_formats() {
        write!(out, "\n{format:8}")?;
        rates(format, gpu.as_ref())?.iter().try_for_each(|(_, rate)| write!(out, "{rate:9.2}"))?;
    }
    Ok(writeln!(out)?)
}

/// Each column's name and GB/s.
fn rates(format: Format, gpu: Option<&Gpu>) -> Result<Vec<(&'static str, f64)>> {
    let on_cpu = Simd::available().map(|simd| (simd.name(), bytes_per_second(format, simd)));
    let on_gpu = gpu.map(|gpu| product_bytes_per_s(format, gpu.index)).transpose()?;
    let rates = on_cpu.chain(on_gpu.map(|rate| ("gpu", rate)));
    Ok(rates.map(|(name, rate)| (name, rate / 1e9)).collect())
}
