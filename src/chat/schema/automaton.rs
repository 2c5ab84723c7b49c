//! Turns patterns that must match, and patterns that must not, into one table of transitions.
//!
//! A state is a formula that says what the rest of the string must be: and, or and not, over the
//! states of an [`Nfa`]. So look-ahead costs nothing while decoding, and nor do several patterns.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::nfa::{Nfa, State};
use super::pattern::{LAST_CHAR, Node};
use super::work::Work;
use crate::error::{Result, ensure};

const MAX_DEPTH: usize = 200;
const SURROGATES: (u32, u32) = (0xd800, 0xdfff);

/// State 0 is the start.
pub struct Automaton {
    /// Runs of characters that the patterns do not tell apart: the first, the last, and their
    /// column in the table.
    runs: Vec<(u32, u32, usize)>,
    ascii_columns: [u32; 128],
    columns: usize,
    table: Vec<u32>,
    pub accepts: Vec<bool>,
}

impl Automaton {
    /// Each pattern comes with whether it must match.
    pub fn new(patterns: &[(Node, bool)], work: &mut Work) -> Result<Self> {
        let mut nfa = Nfa::new();
        let starts = patterns.iter().map(|(node, _)| nfa.build(node, Nfa::MATCH));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        work.spend(nfa.states.len())?;
        let (runs, members) = alphabet(&nfa, work)?;
        let mut formulas = Formulas::new(&nfa, &members, work);
        let mut demands = Vec::new();
        for (start, (_, is_wanted)) in starts.into_iter().zip(patterns) {
            let formula = formulas.closure(start, true, &mut Vec::new())?;
            demands.push(if *is_wanted { formula } else { formulas.not(formula)? });
        }

        let mut states = vec![formulas.join(true, demands)?];
        let (mut numbers, mut table) = (HashMap::from([(states[0], 0)]), Vec::new());
        while let Some(&state) = states.get(table.len() / members.len()) {
            for column in 0..members.len() {
                let next = formulas.after(state, column)?;
                table.push(*numbers.entry(next).or_insert_with(|| {
                    states.push(next);
                    states.len() as u32 - 1
                }));
            }
        }
        let accepts = states.iter().map(|&state| formulas.known[state].may_end).collect();
        let ascii_columns = std::array::from_fn(|code| column(&runs, code as u32) as u32);
        Ok(Self { runs, ascii_columns, columns: members.len(), table, accepts })
    }

    pub fn next(&self, state: u32, character: u32) -> u32 {
        let known = self.ascii_columns.get(character as usize).map(|&column| column as usize);
        self.row(state)[known.unwrap_or_else(|| column(&self.runs, character))]
    }

    pub fn row(&self, state: u32) -> &[u32] {
        &self.table[state as usize * self.columns..][..self.columns]
    }

    /// Where characters from `low` to `high` lead, and how many of them lead there.
    pub fn nexts(&self, state: u32, low: u32, high: u32) -> impl Iterator<Item = (u32, u32)> {
        let runs = self.runs[self.runs.partition_point(|run| run.1 < low)..].iter();
        runs.take_while(move |run| run.0 <= high).map(move |&(first, last, column)| {
            (self.row(state)[column], last.min(high) - first.max(low) + 1)
        })
    }

    pub fn matches(&self, text: &str) -> bool {
        self.accepts[text.chars().fold(0, |state, c| self.next(state, c.into())) as usize]
    }
}

fn column(runs: &[(u32, u32, usize)], character: u32) -> usize {
    runs[runs.partition_point(|run| run.1 < character)].2
}

/// The runs of characters, and for each column whether each of the classes has it.
type Alphabet = (Vec<(u32, u32, usize)>, Vec<Vec<bool>>);

fn alphabet(nfa: &Nfa, work: &mut Work) -> Result<Alphabet> {
    let ranges = nfa.classes.keys().flatten().chain([&(0, LAST_CHAR), &SURROGATES]);
    let mut edges: Vec<u32> = ranges.flat_map(|&(low, high)| [low, high + 1]).collect();
    let size = edges.len();
    edges.sort_unstable();
    edges.dedup();
    work.spend(edges.len() * size / 8)?;
    let (mut runs, mut members, mut columns) = (Vec::new(), Vec::new(), HashMap::new());
    for run in edges.windows(2).filter(|run| !(SURROGATES.0..=SURROGATES.1).contains(&run[0])) {
        let mut has = vec![false; nfa.classes.len()];
        for (class, &index) in &nfa.classes {
            has[index] = class.iter().any(|&(low, high)| (low..=high).contains(&run[0]));
        }
        let column = columns.entry(has).or_insert_with_key(|has| {
            members.push(has.clone());
            members.len() - 1
        });
        runs.push((run[0], run[1] - 1, *column));
    }
    Ok((runs, members))
}

/// A set of strings. The numbers in `Join` and `Not` are those of other formulas.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Formula {
    Empty,
    /// What a state that reads takes.
    Read(usize),
    /// What all of these take, or else what any does.
    Join {
        is_all: bool,
        parts: Rc<[usize]>,
    },
    Not(usize),
}

const NOTHING: usize = 0;
const ANYTHING: usize = 1;
const EMPTY: usize = 2;

struct Known {
    formula: Formula,
    /// Whether the string may end here.
    may_end: bool,
    depth: usize,
}

struct Formulas<'a> {
    nfa: &'a Nfa,
    members: &'a [Vec<bool>],
    work: &'a mut Work,
    known: Vec<Known>,
    numbers: HashMap<Formula, usize>,
    /// By state of the graph.
    closures: Vec<Option<usize>>,
}

impl<'a> Formulas<'a> {
    fn new(nfa: &'a Nfa, members: &'a [Vec<bool>], work: &'a mut Work) -> Self {
        let [nothing, anything] =
            [false, true].map(|is_all| Formula::Join { is_all, parts: [].into() });
        let first = [(nothing, false), (anything, true), (Formula::Empty, true)];
        let numbers = first.iter().map(|(formula, _)| formula.clone()).zip(0..).collect();
        let known = first.map(|(formula, may_end)| Known { formula, may_end, depth: 0 });
        Self {
            nfa,
            members,
            work,
            known: known.into(),
            numbers,
            closures: vec![None; nfa.states.len()],
        }
    }

    fn number(&mut self, formula: Formula) -> Result<usize> {
        if let Some(&number) = self.numbers.get(&formula) {
            return Ok(number);
        }
        let (may_end, depth) = match &formula {
            Formula::Empty | Formula::Read(_) => (formula == Formula::Empty, 0),
            Formula::Not(part) => (!self.known[*part].may_end, self.known[*part].depth),
            Formula::Join { is_all, parts } => {
                let parts = || parts.iter().map(|&part| &self.known[part]);
                let differs = parts().any(|part| part.may_end != *is_all);
                (*is_all != differs, parts().map(|part| part.depth).max().unwrap_or(0))
            }
        };
        ensure!(depth < MAX_DEPTH, "it looks ahead too often");
        self.work.spend(16)?;
        self.numbers.insert(formula.clone(), self.known.len());
        self.known.push(Known { formula, may_end, depth: depth + 1 });
        Ok(self.known.len() - 1)
    }

    fn not(&mut self, part: usize) -> Result<usize> {
        match self.known[part].formula {
            _ if part == NOTHING => Ok(ANYTHING),
            _ if part == ANYTHING => Ok(NOTHING),
            Formula::Not(inner) => Ok(inner),
            _ => self.number(Formula::Not(part)),
        }
    }

    /// In one spelling, so that there are only so many.
    fn join(&mut self, is_all: bool, given: Vec<usize>) -> Result<usize> {
        let decisive = if is_all { NOTHING } else { ANYTHING };
        let mut parts = Vec::new();
        for part in given {
            match &self.known[part].formula {
                _ if part == decisive => return Ok(decisive),
                Formula::Join { is_all: kind, parts: inner } if *kind == is_all => {
                    parts.extend(inner.iter())
                }
                _ => parts.push(part),
            }
        }
        self.work.spend(parts.len())?;
        parts.sort_unstable();
        parts.dedup();
        if !is_all {
            self.drop_weaker_twins(&mut parts);
        }
        match parts[..] {
            [] => Ok(if is_all { ANYTHING } else { NOTHING }),
            [only] => Ok(only),
            _ => self.number(Formula::Join { is_all, parts: parts.into() }),
        }
    }

    /// Without this, `(\w+\s?){1,90}` would have a state for each range of counts so far.
    fn drop_weaker_twins(&self, parts: &mut Vec<usize>) {
        let twins = |part: usize| match self.known[part].formula {
            Formula::Read(state) => (state, &self.nfa.twins[state][..]),
            _ => (0, &[][..]),
        };
        let mut claims = Vec::new();
        for (state, twins) in parts.iter().map(|&part| twins(part)) {
            claims.extend(
                twins.iter().rev().enumerate().map(|(level, &twin)| ((level, twin), state)),
            );
        }
        claims.sort_unstable();
        let outdone = claims.windows(2).filter(|pair| pair[0].0 == pair[1].0);
        let mut weaker: Vec<usize> = outdone.map(|pair| pair[0].1).collect();
        weaker.sort_unstable();
        parts.retain(|&part| weaker.binary_search(&twins(part).0).is_err());
    }

    /// What `from` takes. `open` holds the assertions whose formulas wait for this one.
    fn closure(&mut self, from: usize, at_start: bool, open: &mut Vec<usize>) -> Result<usize> {
        ensure!(open.len() < MAX_DEPTH, "it looks ahead too often");
        let (mut parts, mut pending) = (Vec::new(), vec![from]);
        let mut seen: HashSet<usize> = open.iter().copied().collect();
        while let Some(state) = pending.pop() {
            self.work.spend(1)?;
            if !seen.insert(state) {
                continue;
            }
            open.push(state);
            match &self.nfa.states[state] {
                State::Match => parts.push(ANYTHING),
                State::Read(..) => parts.push(self.number(Formula::Read(state))?),
                State::Fork(nexts) => pending.extend(nexts),
                State::Start(next) => pending.extend(at_start.then_some(next)),
                State::End(next) => {
                    let rest = self.closure(*next, at_start, open)?;
                    parts.extend(self.known[rest].may_end.then_some(EMPTY));
                }
                State::Ahead { inner, is_wanted, next } => {
                    let inner = self.closure(*inner, at_start, open)?;
                    let ahead = if *is_wanted { inner } else { self.not(inner)? };
                    let rest = self.closure(*next, at_start, open)?;
                    parts.push(self.join(true, vec![ahead, rest])?);
                }
            }
            open.pop();
        }
        self.join(false, parts)
    }

    /// What is left of a formula's strings that start with a character of this column.
    fn after(&mut self, number: usize, column: usize) -> Result<usize> {
        self.work.spend(1)?;
        match self.known[number].formula.clone() {
            Formula::Empty => Ok(NOTHING),
            Formula::Read(state) => match self.nfa.states[state] {
                State::Read(class, next) if self.members[column][class] => {
                    if self.closures[next].is_none() {
                        self.closures[next] = Some(self.closure(next, false, &mut Vec::new())?);
                    }
                    Ok(self.closures[next].unwrap_or(NOTHING))
                }
                _ => Ok(NOTHING),
            },
            Formula::Not(part) => self.after(part, column).and_then(|part| self.not(part)),
            Formula::Join { is_all, parts } => {
                let parts =
                    parts.iter().map(|&part| self.after(part, column)).collect::<Result<_>>()?;
                self.join(is_all, parts)
            }
        }
    }
}
