//! Patterns as graphs of states, on the way to an [`Automaton`](super::automaton::Automaton).

use std::collections::HashMap;

use super::pattern::{Class, Node};
use crate::error::{Result, ensure};

const MAX_STATES: usize = 100_000;

pub enum State {
    /// A match is complete, whatever follows.
    Match,
    /// One character of a class, by its index.
    Read(usize, usize),
    Fork(Vec<usize>),
    Start(usize),
    End(usize),
    Ahead {
        inner: usize,
        is_wanted: bool,
        next: usize,
    },
}

pub struct Nfa {
    pub states: Vec<State>,
    pub classes: HashMap<Class, usize>,
    /// For a state within `x{0,n}`, its twin in the last of the copies of `x`, once for each such
    /// repeat around it. Of two with a twin in common, the later state takes all that the other does.
    pub twins: Vec<Vec<usize>>,
}

impl Nfa {
    pub const MATCH: usize = 0;

    pub fn new() -> Self {
        Self { states: vec![State::Match], classes: HashMap::new(), twins: vec![Vec::new()] }
    }

    fn add(&mut self, state: State) -> Result<usize> {
        ensure!(self.states.len() < MAX_STATES, "it is too large");
        self.states.push(state);
        self.twins.push(Vec::new());
        Ok(self.states.len() - 1)
    }

    /// Builds backwards: returns the state that matches `node` and then goes on to `next`.
    pub fn build(&mut self, node: &Node, next: usize) -> Result<usize> {
        let state = match node {
            Node::Class(class) => {
                let known = self.classes.get(class).copied();
                let index = known.unwrap_or(self.classes.len());
                self.classes.extend(known.is_none().then(|| (class.clone(), index)));
                State::Read(index, next)
            }
            Node::Sequence(nodes) => {
                return nodes.iter().rev().try_fold(next, |next, node| self.build(node, next));
            }
            Node::Choice(nodes) => {
                State::Fork(nodes.iter().map(|node| self.build(node, next)).collect::<Result<_>>()?)
            }
            Node::Start => State::Start(next),
            Node::End => State::End(next),
            Node::Ahead(inner, is_wanted) => {
                State::Ahead { inner: self.build(inner, Self::MATCH)?, is_wanted: *is_wanted, next }
            }
            Node::Repeat(node, min, max) => {
                let optional = match max {
                    None => self.any_number(node, next)?,
                    Some(max) => self.at_most(max - min, node, next)?,
                };
                return (0..*min).try_fold(optional, |later, _| self.build(node, later));
            }
        };
        self.add(state)
    }

    fn any_number(&mut self, node: &Node, next: usize) -> Result<usize> {
        let head = self.add(State::Match)?;
        self.states[head] = State::Fork(vec![self.build(node, head)?, next]);
        Ok(head)
    }

    fn at_most(&mut self, count: usize, node: &Node, next: usize) -> Result<usize> {
        let last_copy = self.states.len();
        (0..count).try_fold(next, |later, _| {
            let copy = self.states.len();
            let once = self.build(node, later)?;
            if count > 1 {
                let twins = self.twins[copy..].iter_mut().zip(last_copy..);
                twins.for_each(|(twins, twin)| twins.push(twin));
            }
            self.add(State::Fork(vec![once, next]))
        })
    }
}
