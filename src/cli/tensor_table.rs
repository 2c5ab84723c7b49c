//! Lists of tensors and their sizes, as `inspect`, `quant` and `synth` print them.

use std::io::{self, Write};

use crate::console::stdout;
use crate::formats::Format;
use crate::gguf::TensorInfo;
use crate::util::Size;

pub fn write_tensors(tensors: &[TensorInfo], out: &mut impl Write) -> io::Result<()> {
    let name_width = tensors.iter().map(|tensor| tensor.name.len()).max().unwrap_or(0);
    for tensor in tensors {
        let TensorInfo { name, format, .. } = tensor;
        let (shape, size) =
            (format!("{:?}", tensor.shape()), Size(tensor.bytes() as u64).to_string());
        writeln!(out, "{name:name_width$}  {format:7}  {shape:22}  {size:>10}")?;
    }
    Ok(())
}

/// A line for each format in use, and one for all.
pub fn write_totals(tensors: &[TensorInfo], out: &mut impl Write) -> io::Result<()> {
    for &format in Format::ALL {
        write_total(format.name(), tensors.iter().filter(|tensor| tensor.format == format), out)?;
    }
    write_total("experts", tensors.iter().filter(|tensor| tensor.name.contains("_exps.")), out)?;
    write_total("total", tensors.iter(), out)
}

fn write_total<'a>(
    label: &str,
    tensors: impl Iterator<Item = &'a TensorInfo>,
    out: &mut impl Write,
) -> io::Result<()> {
    let (count, weights, bytes) = tensors.fold((0, 0, 0), |(count, weights, bytes), tensor| {
        (count + 1, weights + tensor.weights(), bytes + tensor.bytes())
    });
    if count == 0 {
        return Ok(());
    }
    let (size, bits) = (Size(bytes as u64).to_string(), 8.0 * bytes as f64 / weights as f64);
    writeln!(
        out,
        "{label:8} {count:5} tensors {weights:14} weights {size:>10} {bits:6.2} bits each"
    )
}

/// What a command would write.
pub fn write_dry_run(tensors: &[TensorInfo], file_bytes: u64) -> io::Result<()> {
    let mut out = io::BufWriter::new(stdout().lock());
    write_tensors(tensors, &mut out)?;
    writeln!(out)?;
    write_totals(tensors, &mut out)?;
    writeln!(out, "\nThe file would take {} ({file_bytes} bytes).", Size(file_bytes))?;
    out.flush()
}
