//! Standard streams on which a model's or a file's text cannot drive the terminal.

use std::io::{self, IsTerminal, Write};

/// Whether a terminal would obey this character rather than show it.
pub fn is_command(c: char) -> bool {
    c.is_control() && !matches!(c, '\n' | '\t')
}

/// On a terminal, spells control characters as JSON does (`\u001b`), so that JSON stays JSON.
/// Anything else gets the bytes as they are. A write must not end within a character.
pub struct Harmless<W: Write> {
    out: W,
    is_terminal: bool,
    is_dim: bool,
    /// A carriage return waits to see whether it only ends a line.
    holds_return: bool,
}

pub fn stdout() -> Harmless<io::Stdout> {
    Harmless::new(io::stdout(), io::stdout().is_terminal())
}

pub fn stderr() -> Harmless<io::Stderr> {
    Harmless::new(io::stderr(), io::stderr().is_terminal())
}

impl Harmless<io::Stdout> {
    pub fn lock(self) -> Harmless<io::StdoutLock<'static>> {
        Harmless::new(self.out.lock(), self.is_terminal)
    }
}

impl<W: Write> Harmless<W> {
    pub fn new(out: W, is_terminal: bool) -> Self {
        Self { out, is_terminal, is_dim: false, holds_return: false }
    }

    /// Makes the text faint on a terminal.
    pub fn dim(self) -> Self {
        Self { is_dim: true, ..self }
    }

    fn write_text(&mut self, text: &str) -> io::Result<()> {
        for piece in text.split_inclusive(is_command) {
            if std::mem::take(&mut self.holds_return) && !piece.starts_with('\n') {
                self.out.write_all(br"\u000d")?;
            }
            let plain = piece.trim_end_matches(is_command);
            self.out.write_all(plain.as_bytes())?;
            match piece[plain.len()..].chars().next() {
                Some('\r') => self.holds_return = true,
                Some(command) => write!(self.out, "\\u{:04x}", command as u32)?,
                None => {}
            }
        }
        Ok(())
    }
}

impl<W: Write> Write for Harmless<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_terminal {
            return self.out.write(bytes);
        }
        let (dim, plain) = if self.is_dim { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
        self.out.write_all(dim.as_bytes())?;
        self.write_text(&String::from_utf8_lossy(bytes))?;
        self.out.write_all(plain.as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(pieces: &[&[u8]], is_terminal: bool) -> Vec<u8> {
        let mut out = Harmless::new(Vec::new(), is_terminal);
        pieces.iter().for_each(|piece| out.write_all(piece).unwrap());
        out.out
    }

    #[test]
    fn a_terminal_gets_controls_spelled_out_and_a_pipe_gets_every_byte() {
        let pieces: [&[u8]; 4] = [b"a\x1b]0;t\x07\tb\r", b"\nc\r", b"\r\xc2\x9b\x7f", b"\x9b\n"];
        let spelled = "a\\u001b]0;t\\u0007\tb\nc\\u000d\\u000d\\u009b\\u007f\u{fffd}\n";
        assert_eq!(shown(&pieces, true), spelled.as_bytes());
        assert_eq!(shown(&pieces, false), pieces.concat());
    }
}
