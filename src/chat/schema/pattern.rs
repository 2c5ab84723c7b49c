//! The regular expressions of `pattern`, as automata over characters.

use std::iter::Peekable;
use std::str::Chars;

use crate::error::{Result, ensure, fail};

const MAX_STATES: usize = 20_000;
const MAX_NESTING: usize = 32;
const LAST_CHAR: u32 = char::MAX as u32;

/// Inclusive ranges of code points.
type Class = Vec<(u32, u32)>;

enum Node {
    Class(Class),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeat(Box<Node>, usize, Option<usize>),
}

pub struct Pattern {
    states: Vec<State>,
    pub start: usize,
    /// States and ranges, as a measure of memory.
    size: usize,
}

struct State {
    /// What must be read to go on. A fork reads nothing.
    class: Option<Class>,
    next: Vec<usize>,
    /// The fewest and the most characters from here to the end.
    shortest: usize,
    longest: usize,
}

impl Pattern {
    pub const END: usize = 0;

    /// A pattern for the values of `format` that have a simple one. Others are only advice.
    pub fn of_format(name: &str) -> Option<&'static str> {
        macro_rules! date { () => { r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)" }; }
        macro_rules! time {
            () => {
                r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
            };
        }
        Some(match name {
            "date" => concat!("^", date!(), "$"),
            "time" => concat!("^", time!(), "$"),
            "date-time" => concat!("^", date!(), "T", time!(), "$"),
            "uuid" => r"^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$",
            "email" => r"^[\w+-]+(\.[\w+-]+)*@([a-zA-Z\d-]+\.)+[a-zA-Z]{2,}$",
            "ipv4" => {
                r"^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)$"
            }
            _ => return None,
        })
    }

    pub fn new(source: &str) -> Result<Self> {
        ensure!(source.len() <= MAX_STATES, "it is too long");
        let mut parser = Parser { chars: source.chars().peekable(), anchored: [false; 2] };
        let body = parser.choice(0)?;
        ensure!(parser.chars.next().is_none(), "a bracket is not matched");
        // Without anchors, a pattern may match anywhere in the string.
        let [before, after] = parser.anchored.map(|anchored| {
            Node::Repeat(Box::new(Node::Class(vec![(0, LAST_CHAR)])), 0, anchored.then_some(0))
        });
        let end = State { class: Some(Vec::new()), next: vec![Self::END], shortest: 0, longest: 0 };
        let mut pattern = Self { states: vec![end], start: Self::END, size: 0 };
        pattern.start = pattern.build(&Node::Sequence(vec![before, body, after]), Self::END)?;
        Ok(pattern)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether `state` takes some character from `low` to `high`.
    pub fn takes(&self, state: usize, low: u32, high: u32) -> bool {
        self.states[state].class.iter().flatten().any(|&(from, to)| from <= high && low <= to)
    }

    pub fn after(&self, state: usize) -> usize {
        self.states[state].next[0]
    }

    /// Reports the states that `state` forks into, with their distances from the end.
    pub fn for_each_reachable(&self, state: usize, report: &mut dyn FnMut(usize, usize, usize)) {
        for &state in self.reading(&state) {
            report(state, self.states[state].shortest, self.states[state].longest);
        }
    }

    /// Forks lead straight to states that read, so one level is all there is.
    fn reading<'a>(&'a self, state: &'a usize) -> &'a [usize] {
        let State { class, next, .. } = &self.states[*state];
        if class.is_some() { std::slice::from_ref(state) } else { next }
    }

    fn grow(&mut self, size: usize) -> Result<()> {
        self.size += size;
        ensure!(self.size <= 10 * MAX_STATES && self.states.len() < MAX_STATES, "it is too large");
        Ok(())
    }

    fn fork(&mut self, targets: &[usize]) -> Result<usize> {
        let mut next: Vec<usize> = targets.iter().flat_map(|t| self.reading(t)).copied().collect();
        self.grow(1 + next.len())?;
        next.sort_unstable();
        next.dedup();
        let states = || targets.iter().map(|&target| &self.states[target]);
        let shortest = states().map(|state| state.shortest).min().unwrap_or(0);
        let longest = states().map(|state| state.longest).max().unwrap_or(0);
        self.states.push(State { class: None, next, shortest, longest });
        Ok(self.states.len() - 1)
    }

    /// Builds backwards: returns the state that matches `node` and then goes on to `next`.
    fn build(&mut self, node: &Node, next: usize) -> Result<usize> {
        self.grow(1)?;
        match node {
            Node::Class(class) => {
                self.grow(class.len())?;
                let State { shortest, longest, .. } = self.states[next];
                let (shortest, longest) = (shortest + 1, longest.saturating_add(1));
                self.states.push(State {
                    class: Some(class.clone()),
                    next: vec![next],
                    shortest,
                    longest,
                });
                Ok(self.states.len() - 1)
            }
            Node::Sequence(nodes) => {
                nodes.iter().rev().try_fold(next, |next, node| self.build(node, next))
            }
            Node::Choice(nodes) => {
                let starts =
                    nodes.iter().map(|node| self.build(node, next)).collect::<Result<Vec<_>>>()?;
                self.fork(&starts)
            }
            Node::Repeat(node, min, max) => {
                let optional = match max {
                    None => self.build_loop(node, next)?,
                    Some(max) => (*min..*max).try_fold(next, |later, _| {
                        let once = self.build(node, later)?;
                        self.fork(&[once, next])
                    })?,
                };
                (0..*min).try_fold(optional, |later, _| self.build(node, later))
            }
        }
    }

    fn build_loop(&mut self, node: &Node, next: usize) -> Result<usize> {
        let head = self.fork(&[next])?;
        self.states[head].longest = usize::MAX;
        // Until the body exists, the head stands for itself in the forks that reach it.
        let exits = std::mem::replace(&mut self.states[head].next, vec![head]);
        let body = self.build(node, head)?;
        let mut entries = [self.reading(&body), &exits].concat();
        entries.retain(|&state| state != head);
        for fork in head..self.states.len() {
            let State { class, next, .. } = &mut self.states[fork];
            if let Some(at) = next.iter().position(|&to| to == head && class.is_none()) {
                next.splice(at..=at, entries.iter().copied());
                next.sort_unstable();
                next.dedup();
                self.grow(entries.len())?;
            }
        }
        Ok(head)
    }
}

struct Parser<'a> {
    chars: Peekable<Chars<'a>>,
    /// Whether there is a `^`, and a `$`.
    anchored: [bool; 2],
}

impl Parser<'_> {
    fn eat(&mut self, c: char) -> bool {
        self.chars.next_if_eq(&c).is_some()
    }

    fn choice(&mut self, depth: usize) -> Result<Node> {
        ensure!(depth <= MAX_NESTING, "it is nested too deeply");
        let mut branches = Vec::new();
        while branches.is_empty() || self.eat('|') {
            let mut nodes = Vec::new();
            while let Some(c) = self.chars.next_if(|c| !"|)".contains(*c)) {
                let atom = self.atom(c, depth)?;
                nodes.push(self.repeated(atom)?);
            }
            branches.push(Node::Sequence(nodes));
        }
        Ok(Node::Choice(branches))
    }

    fn atom(&mut self, first: char, depth: usize) -> Result<Node> {
        Ok(Node::Class(match first {
            '^' | '$' => {
                self.anchored[usize::from(first == '$')] = true;
                return Ok(Node::Sequence(Vec::new()));
            }
            '(' => {
                ensure!(!self.eat('?') || self.eat(':'), "it looks around, or names a group");
                let group = self.choice(depth + 1)?;
                ensure!(self.eat(')'), "a bracket is not matched");
                return Ok(group);
            }
            '*' | '+' | '?' => fail!("'{first}' has nothing to repeat"),
            '.' => complement(class_of("\n\n\r\r\u{2028}\u{2029}")),
            '[' => self.bracket()?,
            _ => self.literal(first)?,
        }))
    }

    fn repeated(&mut self, atom: Node) -> Result<Node> {
        let (min, max) = match self.chars.next_if(|c| "*+?{".contains(*c)) {
            None => return Ok(atom),
            Some('*') => (0, None),
            Some('+') => (1, None),
            Some('?') => (0, Some(1)),
            Some(_) => {
                let counts: String = self.chars.by_ref().take_while(|c| *c != '}').collect();
                let (min, max) = counts.split_once(',').unwrap_or((&counts, &counts));
                match (min.parse(), max.parse()) {
                    (Ok(min), Ok(max)) if min <= max => (min, Some(max)),
                    (Ok(min), _) if max.is_empty() => (min, None),
                    _ => fail!("a count is malformed"),
                }
            }
        };
        self.eat('?');
        Ok(Node::Repeat(Box::new(atom), min, max))
    }

    fn bracket(&mut self) -> Result<Class> {
        let (negated, mut class) = (self.eat('^'), Class::new());
        while !self.eat(']') {
            let Some(first) = self.chars.next() else { fail!("a bracket is not matched") };
            let mut member = self.literal(first)?;
            let mut ahead = self.chars.clone();
            if let ([(low, high)], Some('-'), Some(last)) =
                (&mut member[..], ahead.next(), ahead.next())
                && low == high
                && last != ']'
            {
                self.chars = ahead;
                *high = self.literal(last)?[0].0;
            }
            class.extend(member);
        }
        let class = if negated { complement(class) } else { class };
        ensure!(class.iter().any(|(low, high)| low <= high), "a class is empty");
        Ok(class)
    }

    fn literal(&mut self, first: char) -> Result<Class> {
        let escaped = if first == '\\' { self.chars.next() } else { None };
        let code = match escaped {
            None => first.into(),
            Some(letter @ ('d' | 'w' | 's' | 'D' | 'W' | 'S')) => {
                let class = class_of(match letter.to_ascii_lowercase() {
                    'd' => "09",
                    'w' => "09AZ__az",
                    _ => "\t\r  \u{a0}\u{a0}\u{2000}\u{200a}\u{2028}\u{2029}\u{3000}\u{3000}",
                });
                return Ok(if letter.is_uppercase() { complement(class) } else { class });
            }
            Some('n') => '\n'.into(),
            Some('r') => '\r'.into(),
            Some('t') => '\t'.into(),
            Some(letter @ ('x' | 'u')) => {
                let digits: String =
                    self.chars.by_ref().take(if letter == 'x' { 2 } else { 4 }).collect();
                let Ok(code) = u32::from_str_radix(&digits, 16) else {
                    fail!("an escape is malformed")
                };
                code
            }
            Some(letter) if letter.is_ascii_alphanumeric() => fail!("it uses \\{letter}"),
            Some(other) => other.into(),
        };
        Ok(vec![(code, code)])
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
