//! Cuts a template into tokens, applying `trim_blocks`, `lstrip_blocks` and the `-` and `+` marks.

use crate::error::{Context, Error, Result, ensure, fail};

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    Text(String),
    OpenOutput,
    OpenBlock,
    CloseTag,
    Name(String),
    Str(String),
    Int(i64),
    Float(f64),
    Symbol(&'static str),
    End,
}

pub const MAX_NAME_BYTES: usize = 256;
/// Longer symbols come before their prefixes.
const SYMBOLS: [&str; 25] = [
    "**", "//", "==", "!=", "<=", ">=", "+", "-", "*", "/", "%", "~", "<", ">", "=", "(", ")", "[",
    "]", "{", "}", ",", ".", ":", "|",
];

/// Returns each token with its line. The last is `Token::End`.
pub fn tokens(source: &str) -> Result<Vec<(Token, u32)>> {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rest = source.strip_suffix('\n').unwrap_or(&source);
    let mut lexer = Lexer { rest, line: 1, at_line_start: true, tokens: Vec::new() };
    lexer.run().context(|| format!("line {}", lexer.line))?;
    lexer.push(Token::End);
    Ok(lexer.tokens)
}

struct Lexer<'a> {
    rest: &'a str,
    line: u32,
    at_line_start: bool,
    tokens: Vec<(Token, u32)>,
}

impl<'a> Lexer<'a> {
    fn run(&mut self) -> Result<()> {
        loop {
            let opens = |pair: &[u8]| pair[0] == b'{' && b"{%#".contains(&pair[1]);
            let Some(at) = self.rest.as_bytes().windows(2).position(opens) else {
                self.push(Token::Text(self.rest.into()));
                return Ok(());
            };
            self.text_before_tag(at);
            if let Some(len) = bare_tag(self.rest, "raw") {
                self.raw(len)?;
                continue;
            }
            let opener = self.take(2);
            self.take(usize::from(self.rest.starts_with(['-', '+'])));
            match opener {
                "{{" => self.tag(Token::OpenOutput, "}}")?,
                "{%" => self.tag(Token::OpenBlock, "%}")?,
                _ => {
                    let Some(end) = self.rest.find("#}") else { fail!("a comment is not closed") };
                    self.take(end - usize::from(self.rest[..end].ends_with(['-', '+'])));
                    self.close("#}");
                }
            }
        }
    }

    fn push(&mut self, token: Token) {
        self.tokens.push((token, self.line));
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.line += taken.matches('\n').count() as u32;
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        self.take(self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len()))
    }

    fn text_before_tag(&mut self, len: usize) {
        let mut text = self.take(len);
        let mark = self.rest.as_bytes().get(2);
        if mark == Some(&b'-') {
            text = text.trim_end();
        } else if mark != Some(&b'+') && !self.rest.starts_with("{{") {
            let line_start = text.rfind('\n').map_or(0, |at| at + 1);
            if (line_start > 0 || self.at_line_start) && text[line_start..].trim().is_empty() {
                text = &text[..line_start];
            }
        }
        if !text.is_empty() {
            self.push(Token::Text(text.into()));
        }
    }

    /// Takes the end of a tag, if it is next, and the white space that goes with it.
    fn close(&mut self, closer: &str) -> bool {
        let after_mark = self.rest.strip_prefix(['-', '+']).unwrap_or(self.rest);
        if !after_mark.starts_with(closer) {
            return false;
        }
        let mark = self.take(self.rest.len() - after_mark.len());
        self.take(closer.len());
        let trimmed = match mark {
            "-" => self.take_while(char::is_whitespace),
            "" if closer != "}}" && self.rest.starts_with('\n') => self.take(1),
            _ => "",
        };
        self.at_line_start = trimmed.ends_with('\n');
        true
    }

    fn raw(&mut self, opening_len: usize) -> Result<()> {
        self.at_line_start = false;
        if self.take(opening_len).ends_with("-%}") {
            self.take_while(char::is_whitespace);
        }
        let end = (self.rest.match_indices("{%"))
            .find_map(|(at, _)| Some((at, bare_tag(&self.rest[at..], "endraw")?)));
        let Some((at, len)) = end else { fail!("a raw block is not closed") };
        self.text_before_tag(at);
        self.take(self.rest[..len - 2].trim_end_matches(['-', '+']).len());
        self.close("%}");
        Ok(())
    }

    fn tag(&mut self, opener: Token, closer: &str) -> Result<()> {
        self.push(opener);
        let mut open_brackets = 0u32;
        loop {
            self.take_while(char::is_whitespace);
            if open_brackets == 0 && self.close(closer) {
                self.push(Token::CloseTag);
                return Ok(());
            }
            let token = match self.rest.chars().next() {
                None => fail!("a tag is not closed with {closer}"),
                Some(quote @ ('\'' | '"')) => self.string(quote)?,
                Some('0'..='9') => self.number()?,
                Some(c) if c.is_alphabetic() || c == '_' => {
                    let name = self.take_while(|c| c.is_alphanumeric() || c == '_');
                    ensure!(
                        name.len() <= MAX_NAME_BYTES,
                        "a name is longer than {MAX_NAME_BYTES} bytes"
                    );
                    Token::Name(name.into())
                }
                Some(c) => {
                    let Some(symbol) = SYMBOLS.iter().find(|s| self.rest.starts_with(**s)) else {
                        fail!("unexpected character {c:?}")
                    };
                    match c {
                        '(' | '[' | '{' => open_brackets += 1,
                        ')' | ']' | '}' => open_brackets = open_brackets.saturating_sub(1),
                        _ => {}
                    }
                    self.take(symbol.len());
                    Token::Symbol(symbol)
                }
            };
            self.push(token);
        }
    }

    fn number(&mut self) -> Result<Token> {
        let radix = match self.rest.get(..2) {
            Some("0x" | "0X") => 16,
            Some("0o" | "0O") => 8,
            Some("0b" | "0B") => 2,
            _ => 10,
        };
        self.take(if radix == 10 { 0 } else { 2 });
        let is_digit = |c: char| c.is_digit(radix) || c == '_';
        let mut digits = self.take_while(is_digit).to_owned();
        let whole_len = digits.len();
        // In `a.0.1` the numbers are indices.
        if radix == 10 && !matches!(self.tokens.last(), Some((Token::Symbol("."), _))) {
            for leads in [&["."][..], &["e", "E", "e-", "E-", "e+", "E+"]] {
                let follows = |lead: &&&str| {
                    let after = self.rest.strip_prefix(**lead);
                    after.is_some_and(|after| after.starts_with(|c: char| c.is_ascii_digit()))
                };
                if let Some(lead) = leads.iter().find(follows) {
                    digits += self.take(lead.len());
                    digits += self.take_while(is_digit);
                }
            }
        }
        let plain = digits.replace('_', "");
        let token = match digits.len() == whole_len {
            true => i64::from_str_radix(&plain, radix).ok().map(Token::Int),
            false => plain.parse().ok().map(Token::Float),
        };
        token.ok_or_else(|| Error::new("a number is malformed or does not fit in 64 bits"))
    }

    fn string(&mut self, quote: char) -> Result<Token> {
        self.take(1);
        let mut text = String::new();
        loop {
            text += self.take_while(|c| c != quote && c != '\\');
            match self.rest.chars().next() {
                None => fail!("a string is not closed"),
                Some('\\') => self.escape(&mut text)?,
                Some(_) => break,
            }
        }
        self.take(1);
        Ok(Token::Str(text))
    }

    /// Python's escapes. An unknown one keeps its backslash.
    fn escape(&mut self, text: &mut String) -> Result<()> {
        self.take(1);
        let Some(letter) = self.rest.chars().next() else { return Ok(()) };
        let (skip, len, radix) = match letter {
            'x' => (1, 2, 16),
            'u' => (1, 4, 16),
            'U' => (1, 8, 16),
            '0'..='7' => (0, self.rest.chars().take(3).take_while(|c| c.is_digit(8)).count(), 8),
            _ => {
                self.take(letter.len_utf8());
                match "ntr\\'\"abfv".find(letter) {
                    Some(at) => text.push(b"\n\t\r\\'\"\x07\x08\x0c\x0b"[at].into()),
                    None if letter == '\n' => {}
                    None => text.extend(['\\', letter]),
                }
                return Ok(());
            }
        };
        let code = self.rest.get(skip..skip + len).and_then(|d| u32::from_str_radix(d, radix).ok());
        let Some(c) = code.and_then(char::from_u32) else { fail!("a bad \\{letter} escape") };
        self.take(skip + len);
        text.push(c);
        Ok(())
    }
}

/// The length of the tag `{% word %}` at the start of `text`.
fn bare_tag(text: &str, word: &str) -> Option<usize> {
    fn unmarked(text: &str) -> &str {
        text.strip_prefix(['-', '+']).unwrap_or(text)
    }
    let after_word = unmarked(text.strip_prefix("{%")?).trim_start().strip_prefix(word)?;
    Some(text.len() - unmarked(after_word.trim_start()).strip_prefix("%}")?.len())
}
