//! Reads the regular expressions of `pattern`, which are JavaScript's.

use crate::error::{Result, ensure, fail};

const MAX_BYTES: usize = 20_000;
const MAX_NESTING: usize = 32;
pub const LAST_CHAR: u32 = char::MAX as u32;

/// Inclusive ranges of code points.
pub type Class = Vec<(u32, u32)>;

pub enum Node {
    Class(Class),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeat(Box<Node>, usize, Option<usize>),
    Start,
    End,
    /// Reads nothing, but what follows must start with a match, or must not.
    Ahead(Box<Node>, bool),
}

impl Node {
    /// Strings with a match anywhere in them.
    pub fn search(source: &str) -> Result<Self> {
        ensure!(source.len() <= MAX_BYTES, "it is too long");
        let mut parser = Parser { rest: source };
        let body = parser.choice(0)?;
        ensure!(parser.rest.is_empty(), "a bracket is not matched");
        let skipped = Self::Repeat(Box::new(Self::Class(vec![(0, LAST_CHAR)])), 0, None);
        Ok(Self::Sequence(vec![skipped, body]))
    }

    /// These strings, and no longer ones.
    pub fn one_of<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let character = |c: char| Self::Class(vec![(c.into(), c.into())]);
        let whole =
            |text: &str| Self::Sequence(text.chars().map(character).chain([Self::End]).collect());
        Self::Choice(texts.map(whole).collect())
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Result<char> {
        let Some(first) = self.rest.chars().next() else { fail!("it ends too soon") };
        self.rest = &self.rest[first.len_utf8()..];
        Ok(first)
    }

    fn choice(&mut self, depth: usize) -> Result<Node> {
        ensure!(depth <= MAX_NESTING, "it is nested too deeply");
        let mut branches = Vec::new();
        while branches.is_empty() || self.eat("|") {
            let mut nodes = Vec::new();
            while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
                let atom = self.atom(depth)?;
                nodes.push(self.repeated(atom)?);
            }
            branches.push(Node::Sequence(nodes));
        }
        Ok(Node::Choice(branches))
    }

    fn atom(&mut self, depth: usize) -> Result<Node> {
        // Python and Rust have these names for the two ends.
        if self.eat("^") || self.eat(r"\A") {
            return Ok(Node::Start);
        } else if self.eat("$") || self.eat(r"\z") || self.eat(r"\Z") {
            return Ok(Node::End);
        }
        Ok(Node::Class(match self.next()? {
            '(' => return self.group(depth),
            first @ ('*' | '+' | '?') => fail!("'{first}' has nothing to repeat"),
            '.' => complement(class_of("\n\n\r\r\u{2028}\u{2029}")),
            '[' => self.bracket()?,
            first => self.literal(first)?,
        }))
    }

    fn group(&mut self, depth: usize) -> Result<Node> {
        let ahead = [("?=", true), ("?!", false)].into_iter().find(|(mark, _)| self.eat(mark));
        if ahead.is_none() && !self.eat("?:") {
            ensure!(!self.eat("?<=") && !self.eat("?<!"), "it looks behind");
            if self.eat("?<") || self.eat("?P<") {
                while self.next()? != '>' {}
            }
            ensure!(!self.eat("?"), "it sets flags, or has a group of an unknown kind");
        }
        let group = self.choice(depth + 1)?;
        ensure!(self.eat(")"), "a bracket is not matched");
        Ok(match ahead {
            Some((_, is_wanted)) => Node::Ahead(Box::new(group), is_wanted),
            None => group,
        })
    }

    fn repeated(&mut self, atom: Node) -> Result<Node> {
        let marks = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
        let marked = marks.into_iter().find(|(mark, _)| self.eat(mark)).map(|(_, counts)| counts);
        let Some((min, max)) = marked.or_else(|| self.counts()) else { return Ok(atom) };
        ensure!(max.is_none_or(|max| min <= max), "a count is malformed");
        self.eat("?");
        Ok(Node::Repeat(Box::new(atom), min, max))
    }

    /// A brace that starts no count is a character like any other.
    fn counts(&mut self) -> Option<(usize, Option<usize>)> {
        let (counts, rest) = self.rest.strip_prefix('{')?.split_once('}')?;
        let counts = match counts.split_once(',').unwrap_or((counts, counts)) {
            ("", max) => (0, Some(max.parse().ok()?)),
            (min, "") => (min.parse().ok()?, None),
            (min, max) => (min.parse().ok()?, Some(max.parse().ok()?)),
        };
        self.rest = rest;
        Some(counts)
    }

    fn bracket(&mut self) -> Result<Class> {
        let (negated, mut class) = (self.eat("^"), Class::new());
        while !self.eat("]") {
            ensure!(!self.rest.is_empty(), "a bracket is not matched");
            let mut member = self.next().and_then(|first| self.literal(first))?;
            let is_one = matches!(member[..], [(low, high)] if low == high);
            if is_one && !self.rest.starts_with("-]") && self.eat("-") {
                match self.next().and_then(|last| self.literal(last))?[..] {
                    [(last, same)] if last == same => {
                        ensure!(member[0].0 <= last, "a range runs backwards");
                        member[0].1 = last;
                    }
                    ref others => member.extend(class_of("--").iter().chain(others)),
                }
            }
            class.extend(member);
        }
        Ok(if negated { complement(class) } else { class })
    }

    fn literal(&mut self, first: char) -> Result<Class> {
        let escaped = if first == '\\' { Some(self.next()?) } else { None };
        let code = match escaped {
            None => first.into(),
            Some(letter @ ('d' | 'w' | 's' | 'D' | 'W' | 'S')) => {
                let class = class_of(match letter.to_ascii_lowercase() {
                    'd' => "09",
                    'w' => "09AZ__az",
                    _ => {
                        "\t\r  \u{a0}\u{a0}\u{1680}\u{1680}\u{2000}\u{200a}\u{2028}\u{2029}\
                         \u{202f}\u{202f}\u{205f}\u{205f}\u{3000}\u{3000}\u{feff}\u{feff}"
                    }
                });
                return Ok(if letter.is_uppercase() { complement(class) } else { class });
            }
            Some('0') => 0,
            Some('t') => 9,
            Some('n') => 10,
            Some('v') => 11,
            Some('f') => 12,
            Some('r') => 13,
            Some('x' | 'u') if self.eat("{") => {
                let code = self.hex(self.rest.find('}').unwrap_or(0))?;
                self.eat("}");
                code
            }
            Some('x') => self.hex(2)?,
            Some('u') => match self.hex(4)? {
                high @ 0xd800..0xdc00 if self.eat(r"\u") => {
                    0x10000 + ((high & 0x3ff) << 10) + (self.hex(4)? & 0x3ff)
                }
                code => code,
            },
            Some(letter) if letter.is_ascii_alphanumeric() => fail!("it uses \\{letter}"),
            Some(other) => other.into(),
        };
        Ok(vec![(code, code)])
    }

    fn hex(&mut self, len: usize) -> Result<u32> {
        let code = self.rest.get(..len).and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let Some(code @ ..=LAST_CHAR) = code else { fail!("an escape is malformed") };
        self.rest = &self.rest[len..];
        Ok(code)
    }
}

/// Each two characters are the ends of a range.
fn class_of(ends: &str) -> Class {
    let ends: Vec<u32> = ends.chars().map(u32::from).collect();
    ends.chunks(2).map(|pair| (pair[0], pair[1])).collect()
}

fn complement(mut class: Class) -> Class {
    class.sort_unstable();
    let (mut gaps, mut from) = (Class::new(), 0);
    for (low, high) in class.into_iter().chain([(LAST_CHAR + 1, LAST_CHAR + 1)]) {
        gaps.extend((from < low).then(|| (from, low - 1)));
        from = from.max(high + 1);
    }
    gaps
}
