//! A file for each benchmark model.

mod a3b;
mod gemma4;
mod glm;
mod gpt_oss;
mod hy3;
mod inkling;
mod kimi_k2;
mod kimi_k3;
mod laguna;
mod minimax_m3;
mod qwen35;
mod v4;

use super::Shape;

#[rustfmt::skip]
pub const SHAPES: &[&Shape] = &[
    &a3b::SHAPE,
    &gemma4::SHAPE,
    &glm::SHAPE,
    &gpt_oss::SHAPE,
    &hy3::SHAPE,
    &kimi_k2::SHAPE,
    &inkling::SHAPE,
    &kimi_k3::SHAPE,
    &laguna::SHAPE,
    &minimax_m3::SHAPE,
    &qwen35::MOE,
    &qwen35::DENSE,
    &v4::SHAPE,
];
