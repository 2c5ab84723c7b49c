//! Short convolutions and the delta rule.

use crate::cli::selftest::lab::Case;
use crate::formats::Format;

/// Steps of both paths after each other, some of them shorter than a convolution.
const STEPS: &[usize] = &[1, 2, 37, 1, 16, 18, 5];

fn convolution(width: usize, length: usize, adds: bool) -> Case {
    Case::new(format!("convolution {width} by {length}"), [Case::EXACT; 2], move |lab| {
        let (x, add) = (lab.input(width), adds.then(|| lab.input(width)));
        let taps = lab.matrix(Format::F32, length, width);
        lab.plan.convolve(x, taps, add)
    })
}

pub fn cases() -> Vec<Case> {
    vec![
        Case { steps: STEPS, ..convolution(300, 4, false) },
        Case { steps: STEPS, ..convolution(64, 7, true) },
        convolution(6144, 4, true).large(),
    ]
}
