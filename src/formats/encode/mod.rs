//! Encoders: from f32 to the formats that we write.

use half::{bf16, f16};

use super::Format;

/// The formats that [`encode`] takes.
pub const ENCODABLE: &[Format] = &[Format::F32, Format::F16, Format::Bf16, Format::Q8_0];

/// Encodes whole rows. `importance` weighs each column's squared error, so it is one row long.
pub fn encode(format: Format, values: &[f32], _importance: Option<&[f32]>, out: &mut [u8]) {
    assert!(values.len().is_multiple_of(format.block_weights()));
    assert_eq!(out.len(), format.bytes(values.len()));
    match format {
        Format::F32 => each_block(values, out, |&[x]| x.to_le_bytes()),
        Format::F16 => each_block(values, out, |&[x]| f16::from_f32(x).to_le_bytes()),
        Format::Bf16 => each_block(values, out, |&[x]| bf16::from_f32(x).to_le_bytes()),
        Format::Q8_0 => each_block(values, out, q8_0),
        _ => unreachable!("{format} is not one of {ENCODABLE:?}"),
    }
}

fn each_block<const WEIGHTS: usize, const BYTES: usize>(
    values: &[f32],
    out: &mut [u8],
    encode_block: impl Fn(&[f32; WEIGHTS]) -> [u8; BYTES],
) {
    for (x, block) in values.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *block = encode_block(x);
    }
}

fn q8_0(x: &[f32; 32]) -> [u8; 34] {
    let scale = f16::from_f32(x.iter().fold(0f32, |peak, x| peak.max(x.abs())) / 127.0);
    let inverse = if scale.to_f32() > 0.0 { scale.to_f32().recip() } else { 0.0 };
    let mut block = [0; 34];
    block[..2].copy_from_slice(&scale.to_le_bytes());
    for (code, x) in block[2..].iter_mut().zip(x) {
        *code = (x * inverse).round().clamp(-127.0, 127.0) as i8 as u8;
    }
    block
}
