//! Sizes as people read and type them.

use std::fmt;
use std::str::FromStr;

pub const GIB: u64 = 1 << 30;

/// A number of bytes. It prints as `1.5 GiB`, and a bare number parses as GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl From<usize> for Size {
    fn from(bytes: usize) -> Self {
        Self(bytes as u64)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = (self.0.max(1).ilog2() / 10).min(4);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][step as usize];
        let amount = self.0 as f64 / (1u64 << (10 * step)) as f64;
        f.pad(&format!("{amount:.*} {unit}", usize::from(step > 0)))
    }
}

impl FromStr for Size {
    /// What was expected instead.
    type Err = &'static str;

    /// `G`, `GB` and `GiB` all mean GiB, as the names of the settings have it.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "a size in GiB, such as 8, 0.5 or 512MiB";
        let text = text.trim().to_ascii_lowercase();
        let number = text.trim_end_matches(char::is_alphabetic);
        let shift = match &text[number.len()..] {
            "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "" | "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(EXPECTED),
        };
        if number.contains(',') {
            return Err("a size with a decimal point and no comma, such as 1.5");
        }
        let bytes = number.trim().parse::<f64>().map_err(|_| EXPECTED)? * (1u64 << shift) as f64;
        match bytes {
            0.0..=1e15 => Ok(Self(bytes as u64)),
            1e15.. => Err("a size in GiB, not in bytes"),
            _ => Err(EXPECTED),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_the_usual_spellings() {
        for text in ["1.5", " 1.5 GiB", "1.5G", "1.5gb", "1536M", "1536 MiB", "15e-1"] {
            assert_eq!(text.parse(), Ok(Size(GIB * 3 / 2)), "{text}");
        }
        for text in ["", "1,5", "-1", "nan", "inf", "8 gigs", "50%", "8589934592"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_in_the_largest_whole_unit() {
        let printed = [0, 1023, 1536, GIB * 9].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "1.5 KiB", "9.0 GiB"]);
    }
}
