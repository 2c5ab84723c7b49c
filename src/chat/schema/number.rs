//! Numbers, digit by digit. A byte is refused as soon as no allowed number starts that way.

use std::iter::successors;

use super::decimal::{Decimal, Step};

/// Digits that only an exponent could bring into range end here, as more would change no float.
const MAX_SCALED_DIGITS: usize = 20;
/// A fraction ends after so many significant digits, and a run of zeros after so many in all.
const MAX_SIGNIFICANT_DIGITS: usize = 40;
const MAX_DIGITS: usize = 400;
const MAX_EXPONENT_DIGITS: usize = 3;
/// Of so many multiples in a row one is allowed, or else next to none is.
const MAX_AVOIDED_IN_A_ROW: usize = 64;

#[derive(Clone)]
pub struct Bound {
    pub value: Decimal,
    pub is_open: bool,
}

impl Bound {
    pub fn closed(value: Decimal) -> Self {
        Self { value, is_open: false }
    }

    pub fn open(value: Decimal) -> Self {
        Self { value, is_open: true }
    }

    pub fn is_below(&self, number: &Decimal) -> bool {
        if self.is_open { self.value < *number } else { self.value <= *number }
    }

    pub fn is_above(&self, number: &Decimal) -> bool {
        if self.is_open { self.value > *number } else { self.value >= *number }
    }

    fn negated(&self) -> Self {
        Self { value: self.value.negated(), ..*self }
    }

    /// As a lower bound. An open one must still hold when a number is read back as a float.
    fn for_floats(self) -> Self {
        let next = Decimal::of(&self.value.to_f64().next_up().into());
        next.filter(|_| self.is_open).map_or(self, Self::closed)
    }
}

/// The sizes that numbers of one sign may have.
struct Sizes {
    low: Bound,
    high: Bound,
}

pub struct Numbers {
    /// For positive and for negative numbers, if there are any.
    sizes: [Option<Sizes>; 2],
    has_zero: bool,
    /// Only multiples of this are allowed, and none of those.
    step: Option<Step>,
    avoided: Vec<Step>,
    /// Whether to write only digits, which is all that many readers take for an integer.
    is_whole: bool,
}

/// The start of a JSON number.
struct Spelling<'a> {
    negative: bool,
    whole: &'a [u8],
    fraction: Option<&'a [u8]>,
    /// Its sign, if it has one yet, and its digits.
    exponent: Option<(Option<u8>, &'a [u8])>,
}

impl<'a> Spelling<'a> {
    fn read(mut text: &'a [u8]) -> Option<Self> {
        let mark = |text: &mut &[u8], marks: &[u8]| {
            marks.contains(text.first()?).then(|| text.split_off_first().copied())?
        };
        let digits = |text: &mut &'a [u8]| {
            let len = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
            text.split_off(..len).unwrap_or_default()
        };
        let (negative, whole) = (mark(&mut text, b"-").is_some(), digits(&mut text));
        let fraction = mark(&mut text, b".").map(|_| digits(&mut text));
        let exponent = mark(&mut text, b"eE").map(|_| (mark(&mut text, b"+-"), digits(&mut text)));
        let is_sound = text.is_empty()
            && !matches!(whole, [b'0', _, ..])
            && (!whole.is_empty() || fraction.is_none() && exponent.is_none())
            && exponent.is_none_or(|(_, digits)| {
                digits.len() <= MAX_EXPONENT_DIGITS && fraction != Some(b"")
            });
        is_sound.then_some(Self { negative, whole, fraction, exponent })
    }

    fn places(&self) -> i32 {
        self.fraction.map_or(0, |fraction| fraction.len() as i32)
    }

    /// From the first that is not 0.
    fn significant_digits(&self) -> Vec<u8> {
        let digits = self.whole.iter().chain(self.fraction.unwrap_or_default());
        digits.copied().skip_while(|&digit| digit == b'0').collect()
    }
}

fn value_of(digits: &[u8]) -> i32 {
    digits.iter().fold(0, |value, digit| value * 10 + i32::from(digit - b'0'))
}

impl Numbers {
    /// For whole numbers, `step` is whole too.
    pub fn new(
        bounds: [Vec<Bound>; 2],
        step: Option<Step>,
        avoided: Vec<Step>,
        is_whole: bool,
    ) -> Self {
        let [mins, maxes] = bounds;
        // The least number, and the least negated one.
        let [min, negated_max] = [mins, maxes.iter().map(Bound::negated).collect()].map(|bounds| {
            let least = Bound::closed(Decimal::of(&f64::MIN.into()).expect("it is finite"));
            let bounds =
                bounds.into_iter().map(|bound| if is_whole { bound } else { bound.for_floats() });
            bounds.fold(least, |a, b| if a.is_below(&b.value) { b } else { a })
        });
        let zero = Decimal::default();
        let has_zero = min.is_below(&zero) && negated_max.is_below(&zero) && avoided.is_empty();
        let mut numbers = Self { sizes: [None, None], has_zero, step, avoided, is_whole };
        numbers.sizes = [(&min, &negated_max), (&negated_max, &min)].map(|(low, negated_high)| {
            // Anything less would be read back as zero.
            let tiny = Decimal::new(false, b"5", -324);
            let low = if low.is_below(&tiny) { Bound::closed(tiny) } else { low.clone() };
            let sizes = Sizes { low, high: negated_high.negated() };
            let low = Bound::closed(numbers.within(&sizes.low, &sizes.high)?);
            Some(Sizes { low, ..sizes })
        });
        numbers
    }

    /// The least allowed size between the bounds, or with no step their lower one.
    fn within(&self, low: &Bound, high: &Bound) -> Option<Decimal> {
        let Some(step) = self.step else {
            let is_point = low.value == high.value && !high.is_open && !self.avoids(&low.value);
            return (low.value < high.value || is_point && !low.is_open).then(|| low.value.clone());
        };
        let is_first = !low.is_open && step.divides(&low.value);
        let first = if is_first { low.value.clone() } else { step.above(&low.value) };
        let multiples =
            successors(Some(first), |size| Some(step.above(size))).take(MAX_AVOIDED_IN_A_ROW);
        multiples.take_while(|size| high.is_above(size)).find(|size| !self.avoids(size))
    }

    fn avoids(&self, size: &Decimal) -> bool {
        self.avoided.iter().any(|step| step.divides(size))
    }

    /// How many numbers are allowed, counting no further than `most`.
    pub fn count(&self, most: usize) -> usize {
        let count = |sizes: &Sizes| {
            let next = |size: &Decimal| self.within(&Bound::open(size.clone()), &sizes.high);
            successors(Some(sizes.low.value.clone()), next).take(most).count()
        };
        usize::from(self.has_zero) + self.sizes.iter().flatten().map(count).sum::<usize>()
    }

    /// Whether `text` is all of an allowed number.
    pub fn has(&self, text: &[u8]) -> bool {
        let Some(spelling) = Spelling::read(text) else { return false };
        let (sign, digits) = spelling.exponent.unwrap_or((None, b"0"));
        let exponent = if sign == Some(b'-') { -value_of(digits) } else { value_of(digits) };
        let size =
            Decimal::new(false, &spelling.significant_digits(), exponent - spelling.places());
        text.last().is_some_and(u8::is_ascii_digit) && self.has_size(spelling.negative, &size)
    }

    fn has_size(&self, negative: bool, size: &Decimal) -> bool {
        let is_within = |sizes: &Sizes| sizes.low.is_below(size) && sizes.high.is_above(size);
        if size.is_zero() {
            return self.has_zero;
        }
        self.sizes[usize::from(negative)].as_ref().is_some_and(is_within)
            && self.step.is_none_or(|step| step.divides(size))
            && !self.avoids(size)
    }

    /// Whether an allowed number starts with `text`, given that one starts with all but its last byte.
    pub fn may_start_with(&self, text: &[u8]) -> bool {
        let Some(spelling) = Spelling::read(text) else { return false };
        let Spelling { whole, fraction, exponent, .. } = spelling;
        let sizes = self.sizes[usize::from(spelling.negative)].as_ref();
        let digits = spelling.significant_digits();
        if self.is_whole && (fraction.is_some() || exponent.is_some()) {
            return false;
        } else if whole.is_empty() {
            return sizes.is_some();
        } else if exponent.is_some() {
            return self.has_exponent_for(&spelling, &digits);
        }

        let count = whole.len() + spelling.places() as usize;
        let Some(sizes) = sizes else {
            return digits.is_empty() && self.has_zero && count <= MAX_DIGITS;
        };
        // Whether the digits lead to a number when the last of them stands in this place.
        let leads = |place: i32| {
            let from = Decimal::new(false, &digits, place);
            let to = Step::power_of_ten(place).above(&from);
            let high = if sizes.high.is_above(&to) { &Bound::open(to) } else { &sizes.high };
            let low = if sizes.low.is_below(&from) { &Bound::closed(from) } else { &sizes.low };
            self.within(low, high).is_some()
        };
        let len = digits.len() as i32;
        let mut places = sizes.low.value.order() - len..=sizes.high.value.order() - len;
        let as_written = match fraction {
            _ if digits.is_empty() => self.has_zero || leads(-spelling.places()),
            Some(_) => leads(-spelling.places()),
            None => (0.max(*places.start())..=*places.end()).any(leads),
        };
        if self.is_whole || !as_written && !digits.is_empty() && !places.any(leads) {
            return as_written;
        }
        let is_short =
            count <= MAX_DIGITS && (fraction.is_none() || digits.len() <= MAX_SIGNIFICANT_DIGITS);
        let could_have_ended = || {
            let before = &text[..text.len() - 1];
            digits.is_empty() || self.has(before) || self.may_start_with(&[before, b"e"].concat())
        };
        // A price of 19.999 should stop at its cents, and not go on to be 19.999e1.
        let may_be_scaled = match (self.step, whole, fraction) {
            (None, ..) => count <= MAX_SCALED_DIGITS,
            (_, [b'1'..=b'9'], _) | (_, _, None | Some([])) => count <= f64::DIGITS as usize,
            _ => false,
        };
        may_be_scaled || as_written && is_short || !could_have_ended()
    }

    /// Whether an exponent that starts as the spelling's does makes an allowed number of `digits`.
    fn has_exponent_for(&self, spelling: &Spelling, digits: &[u8]) -> bool {
        let (sign, written) = spelling.exponent.unwrap_or_default();
        let sizes = match &self.sizes[usize::from(spelling.negative)] {
            _ if digits.is_empty() => return self.has_zero,
            Some(sizes) => sizes,
            None => return false,
        };
        let starts_so = |exponent: &i32| {
            let has_sign = match sign {
                Some(b'-') => *exponent <= 0,
                _ => *exponent >= 0 || sign.is_none() && written.is_empty(),
            };
            let mut to_come = 0..=(MAX_EXPONENT_DIGITS - written.len()) as u32;
            has_sign && to_come.any(|more| exponent.abs() / 10i32.pow(more) == value_of(written))
        };
        let order = digits.len() as i32 - spelling.places();
        let exponents = sizes.low.value.order() - order..=sizes.high.value.order() - order;
        exponents.filter(starts_so).any(|exponent| {
            let size = Decimal::new(false, digits, exponent - spelling.places());
            self.has_size(spelling.negative, &size)
        })
    }
}
