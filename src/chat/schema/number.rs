//! Numbers, digit by digit. A digit is refused as soon as no number in range starts that way.

use crate::error::{Result, ensure};
use crate::json::Value;

/// Digits on each side of the point. Values are held exactly, in units of the last.
const DIGITS: u8 = 19;
const ONE: i128 = 10i128.pow(18);
const LARGEST: i128 = i64::MAX as i128 * ONE;

pub struct Numbers {
    min: i128,
    max: i128,
    /// Only multiples of this are allowed.
    step: i128,
    whole: bool,
    /// An exponent is allowed only where there are no bounds to keep.
    exponent: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Progress {
    part: Part,
    negative: bool,
    /// How many digits the current part has.
    digits: u8,
    size: i128,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Part {
    #[default]
    Whole,
    Fraction,
    ExponentSign,
    Exponent,
}

/// By way of its shortest digits, so that 0.1 is exactly a tenth.
fn scaled(number: &Value) -> Option<i128> {
    if let Value::Int(whole) = number {
        return Some(i128::from(*whole) * ONE);
    }
    let text = number.as_f64()?.clamp(-1e19, 1e19).to_string();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    format!("{whole}{fraction:0<18.18}").parse().ok()
}

impl Numbers {
    pub fn new(whole: bool, schemas: &[&Value]) -> Result<Self> {
        let (mut min, mut max, mut step) = (-LARGEST, LARGEST, if whole { ONE } else { 1 });
        // A margin that survives being read back as a float.
        let margin = |bound: i128| if whole { 1 } else { 1 + bound.abs() / 10i128.pow(15) };
        for schema in schemas {
            let bounds = |inclusive: &str, exclusive: &str| match schema[exclusive] {
                Value::Bool(true) => (None, scaled(&schema[inclusive])),
                _ => (scaled(&schema[inclusive]), scaled(&schema[exclusive])),
            };
            let (from, above) = bounds("minimum", "exclusiveMinimum");
            let (to, below) = bounds("maximum", "exclusiveMaximum");
            min = from.into_iter().chain(above.map(|n| n + margin(n))).fold(min, i128::max);
            max = to.into_iter().chain(below.map(|n| n - margin(n))).fold(max, i128::min);
            if let Some(factor) = scaled(&schema["multipleOf"]) {
                ensure!(factor > 0, "'multipleOf' must be positive");
                step = (step / gcd(step, factor)).saturating_mul(factor).min(2 * LARGEST);
            }
        }
        Ok(Self { min, max, step, whole, exponent: (min, max, step) == (-LARGEST, LARGEST, 1) })
    }

    pub fn is_possible(&self) -> bool {
        [false, true].into_iter().any(|negative| self.reaches(negative, 0, LARGEST))
    }

    /// Whether an allowed number of this sign has a size from `low` to `high`.
    fn reaches(&self, negative: bool, low: i128, high: i128) -> bool {
        let (min, max) = if negative { (-self.max, -self.min) } else { (self.min, self.max) };
        let high = high.min(max);
        high >= 0 && high - high % self.step >= low.max(min)
    }

    pub fn is_complete(&self, at: Progress) -> bool {
        at.digits > 0 && self.reaches(at.negative, at.size, at.size)
    }

    pub fn next(&self, at: Progress, byte: u8) -> Option<Progress> {
        let digit = i128::from(byte.wrapping_sub(b'0'));
        let longer = Progress { digits: at.digits + 1, ..at };
        let starts = |part| Progress { part, digits: 0, ..at };
        let next = match (at.part, byte) {
            (Part::Whole, b'-') if at == Progress::default() => Progress { negative: true, ..at },
            (Part::Whole, b'0'..=b'9') if at.digits == 0 || at.size > 0 && at.digits < DIGITS => {
                Progress { size: at.size * 10 + digit * ONE, ..longer }
            }
            (Part::Whole, b'.') if at.digits > 0 && !self.whole => starts(Part::Fraction),
            (Part::Fraction, b'0'..=b'9') if longer.digits < DIGITS => Progress {
                size: at.size + digit * ONE / 10i128.pow(longer.digits.into()),
                ..longer
            },
            (Part::Whole | Part::Fraction, b'e' | b'E') if at.digits > 0 && self.exponent => {
                starts(Part::ExponentSign)
            }
            (Part::ExponentSign, b'+' | b'-') => starts(Part::Exponent),
            (Part::ExponentSign | Part::Exponent, b'0'..=b'9') if at.digits < 2 => {
                Progress { part: Part::Exponent, ..longer }
            }
            _ => return None,
        };
        self.can_go_on(next).then_some(next)
    }

    fn can_go_on(&self, at: Progress) -> bool {
        let within = |low, width| self.reaches(at.negative, low, low + width - 1);
        match at.part {
            Part::Whole if at.digits == 0 => self.reaches(at.negative, 1, LARGEST),
            Part::Whole if at.size == 0 => within(0, ONE),
            Part::Whole => (0..=DIGITS - at.digits)
                .map(|more| 10i128.pow(more.into()))
                .any(|scale| within(at.size * scale, ONE * scale)),
            Part::Fraction => within(at.size, ONE / 10i128.pow(at.digits.into())),
            Part::ExponentSign | Part::Exponent => true,
        }
    }
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { gcd(b, a % b) }
}
