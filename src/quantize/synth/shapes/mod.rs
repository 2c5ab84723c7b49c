//! A file for each benchmark model.

mod a3b;
mod gemma4;
mod gpt_oss;
mod hy3;
mod laguna;
mod qwen35;

use super::Shape;

#[rustfmt::skip]
pub const SHAPES: &[&Shape] = &[
    &a3b::SHAPE,
    &gemma4::SHAPE,
    &gpt_oss::SHAPE,
    &hy3::SHAPE,
    &laguna::SHAPE,
    &qwen35::MOE,
    &qwen35::DENSE,
];
