//! Copies parts of values side by side.

use super::Context;
use super::rows::each_row;
use crate::plan::Concat;

pub fn concat(cx: &mut Context, op: &Concat) {
    let (out, head_width) = (cx.values.write(op.out), op.out.width / op.parts[0].heads);
    let mut first = 0;
    for part in &op.parts {
        let x = cx.values.read(part.x);
        each_row(cx.workers, out, op.out.width, |row, out| {
            for (head, out) in out.chunks_exact_mut(head_width).enumerate() {
                out[first..][..part.width].copy_from_slice(&x[part.floats(row, head)]);
            }
        });
        first += part.width;
    }
}
