//! A file for each benchmark model.

mod a3b;
mod hy3;

use super::Shape;

#[rustfmt::skip]
pub const SHAPES: &[&Shape] = &[
    &a3b::SHAPE,
    &hy3::SHAPE,
];
