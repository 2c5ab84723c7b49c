//! Exact decimal numbers of any size, with as much arithmetic as bounds and `multipleOf` need.

use std::cmp::Ordering;
use std::fmt;

use crate::json::Value;

/// `digits` times ten to the `exponent`. The digits neither start nor end with 0, and zero has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decimal {
    pub negative: bool,
    digits: Vec<u8>,
    exponent: i32,
}

impl Decimal {
    /// The digits are ASCII.
    pub fn new(negative: bool, digits: &[u8], exponent: i32) -> Self {
        let Some(first) = digits.iter().position(|&digit| digit != b'0') else {
            return Self::default();
        };
        let zeros = digits.iter().rev().take_while(|&&digit| digit == b'0').count();
        let digits = digits[first..digits.len() - zeros].to_vec();
        Self { negative, digits, exponent: exponent + zeros as i32 }
    }

    /// A float stands for its shortest digits, so that 0.1 is exactly a tenth.
    pub fn of(value: &Value) -> Option<Self> {
        let text = match value {
            Value::Int(_) | Value::BigInt(_) => format!("{value}e0"),
            Value::Float(number) => format!("{number:e}"),
            _ => return None,
        };
        let (mantissa, exponent) = text.split_once('e')?;
        let places = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i32);
        let digits: Vec<u8> = mantissa.bytes().filter(u8::is_ascii_digit).collect();
        Some(Self::new(text.starts_with('-'), &digits, exponent.parse::<i32>().ok()? - places))
    }

    pub fn digits(&self) -> &[u8] {
        &self.digits
    }

    pub fn is_zero(&self) -> bool {
        self.digits.is_empty()
    }

    /// How many digits stand before the point: 1 for 5, and -1 for 0.05.
    pub fn order(&self) -> i32 {
        self.digits.len() as i32 + self.exponent
    }

    pub fn negated(&self) -> Self {
        Self { negative: !self.negative && !self.is_zero(), ..self.clone() }
    }

    pub fn to_f64(&self) -> f64 {
        self.to_string().parse().expect("it is written as a float")
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.negative { "-" } else { "" };
        write!(f, "{sign}0{}e{}", self.digits.escape_ascii(), self.exponent)
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let size = |number: &Self| (!number.is_zero(), number.order());
        let by_size = size(self).cmp(&size(other)).then_with(|| self.digits.cmp(&other.digits));
        let by_sign = other.negative.cmp(&self.negative);
        by_sign.then(if self.negative { by_size.reverse() } else { by_size })
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// A positive number to take multiples of: `factor` times ten to the `exponent`.
#[derive(Clone, Copy)]
pub struct Step {
    factor: u128,
    exponent: i32,
}

/// Leaves room for one more digit in 128 bits.
const MAX_FACTOR: u128 = 10u128.pow(37);

impl Step {
    pub fn power_of_ten(exponent: i32) -> Self {
        Self { factor: 1, exponent }
    }

    /// None unless it is positive, with at most 37 digits.
    pub fn new(number: &Decimal) -> Option<Self> {
        let factor = str::from_utf8(&number.digits).ok()?.parse().ok()?;
        (!number.negative && factor < MAX_FACTOR)
            .then_some(Self { factor, exponent: number.exponent })
    }

    /// The least common multiple, unless it has too many digits.
    pub fn common(self, other: Self) -> Option<Self> {
        let ((a, a_twos, a_fives), (b, b_twos, b_fives)) = (self.factored(), other.factored());
        let (twos, fives) = (a_twos.max(b_twos), a_fives.max(b_fives));
        let exponent = twos.min(fives);
        let factor = (a / gcd(a, b))
            .checked_mul(b)?
            .checked_mul(2u128.checked_pow(twos.abs_diff(exponent))?)?
            .checked_mul(5u128.checked_pow(fives.abs_diff(exponent))?)?;
        (factor < MAX_FACTOR).then_some(Self { factor, exponent })
    }

    /// The part that is prime to ten, and the powers of two and five.
    fn factored(self) -> (u128, i32, i32) {
        let twos = self.factor.trailing_zeros() as i32;
        let (mut rest, mut fives) = (self.factor >> twos, 0);
        while rest % 5 == 0 {
            (rest, fives) = (rest / 5, fives + 1);
        }
        (rest, self.exponent + twos, self.exponent + fives)
    }

    pub fn divides(self, number: &Decimal) -> bool {
        number.is_zero()
            || number.exponent >= self.exponent && self.remainder(&self.units(number)) == 0
    }

    /// The first multiple that is greater than the size of `number`.
    pub fn above(self, number: &Decimal) -> Decimal {
        let mut digits = self.units(number);
        let mut carry = self.factor - self.remainder(&digits);
        for digit in digits.iter_mut().rev() {
            carry += u128::from(*digit - b'0');
            (*digit, carry) = (b'0' + (carry % 10) as u8, carry / 10);
        }
        Decimal::new(false, &[carry.to_string().as_bytes(), &digits].concat(), self.exponent)
    }

    /// The digits of `number` down to the place of this step's last.
    fn units(self, number: &Decimal) -> Vec<u8> {
        let mut digits = number.digits.clone();
        digits.resize((number.order() - self.exponent).max(0) as usize, b'0');
        digits
    }

    fn remainder(self, digits: &[u8]) -> u128 {
        match self.factor {
            1 => 0,
            factor => {
                digits.iter().fold(0, |rest, digit| (rest * 10 + u128::from(digit - b'0')) % factor)
            }
        }
    }
}

fn gcd(a: u128, b: u128) -> u128 {
    if b == 0 { a } else { gcd(b, a % b) }
}
