//! The one place where a text file's bytes become text.

use crate::error::{Error, Result};

/// UTF-8, or the UTF-16 that a byte order mark announces. The mark is dropped.
pub fn decode_text(mut bytes: Vec<u8>) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
        text.ok().filter(|_| rest.is_empty()).ok_or_else(|| not_text("it is damaged UTF-16".into()))
    };
    let text: String = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, ..] => {
            bytes.drain(..3);
            exact_text(bytes)?
        }
        _ => exact_text(bytes)?,
    };
    // Wider encodings can pass for either of the two, with a NUL between letters.
    match memchr::memchr(0, text.as_bytes()) {
        Some(at) => {
            let line = line_after(&text.as_bytes()[..at]);
            Err(not_text(format!("line {line} has a NUL character, so it is not UTF-8 text")))
        }
        None => Ok(text),
    }
}

/// UTF-8, byte for byte.
pub fn exact_text(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).map_err(|error| {
        let line = line_after(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
        not_text(format!("line {line} is not UTF-8"))
    })
}

fn line_after(before: &[u8]) -> usize {
    1 + memchr::memchr_iter(b'\n', before).count()
}

fn not_text(cause: String) -> Error {
    Error::new(cause).cure("save it as UTF-8, or convert it: iconv -f ENCODING -t UTF-8")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str) -> [Vec<u8>; 2] {
        [u16::to_le_bytes, u16::to_be_bytes]
            .map(|unit| text.encode_utf16().flat_map(unit).collect())
    }

    #[test]
    fn text_reads_the_same_in_every_marked_encoding() {
        let text = "Grüße 🌍\r\nbye";
        let marked = format!("\u{feff}{text}");
        for bytes in utf16(&marked).into_iter().chain([marked.into_bytes(), text.into()]) {
            assert_eq!(decode_text(bytes).unwrap(), text);
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line_and_the_cure() {
        let error = decode_text(b"fine\ncaf\xe9\n".to_vec()).unwrap_err();
        assert!(error.to_string().starts_with("line 2 is not UTF-8"), "{error}");
        let (utf32, half) = (b"\xff\xfe\0\0a\0\0\0".to_vec(), b"\xff\xfea".to_vec());
        for bytes in utf16("unmarked").into_iter().chain([utf32, half]) {
            assert!(decode_text(bytes).unwrap_err().to_string().contains("iconv"));
        }
    }
}
