//! Joins neighbouring symbols, best pair first, in O(n log n).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A stretch of the piece being merged.
#[derive(Clone, Copy)]
pub struct Symbol {
    /// None for a character that the vocabulary lacks.
    pub token: Option<u32>,
    pub start: u32,
    pub end: u32,
}

/// What a pair becomes. The lowest rank goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Join {
    pub rank: u32,
    pub token: u32,
}

const NONE: u32 = u32::MAX;

struct Node {
    symbol: Symbol,
    previous: u32,
    next: u32,
    /// With the next node.
    join: Option<Join>,
}

/// Keeps its buffers from one piece to the next.
#[derive(Default)]
pub struct Merger {
    nodes: Vec<Node>,
    /// A rank and the pair's left node. Entries whose pair has since changed are skipped.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
}

impl Merger {
    pub fn merge(
        &mut self,
        symbols: impl Iterator<Item = Symbol>,
        join: impl Fn(Symbol, Symbol) -> Option<Join>,
    ) -> impl Iterator<Item = Symbol> {
        self.nodes.clear();
        self.nodes.extend(symbols.zip(0u32..).map(|(symbol, at)| Node {
            symbol,
            previous: at.checked_sub(1).unwrap_or(NONE),
            next: at + 1,
            join: None,
        }));
        for at in 0..self.nodes.len() as u32 {
            self.consider(at, &join);
        }
        while let Some(Reverse((rank, at))) = self.queue.pop() {
            let Node { previous, next, join: pending, .. } = self.nodes[at as usize];
            let Some(Join { token, .. }) = pending.filter(|join| join.rank == rank) else {
                continue;
            };
            let right = &mut self.nodes[next as usize];
            right.join = None;
            let (end, after) = (right.symbol.end, right.next);
            let left = &mut self.nodes[at as usize];
            left.symbol = Symbol { token: Some(token), end, ..left.symbol };
            left.next = after;
            if let Some(node) = self.nodes.get_mut(after as usize) {
                node.previous = at;
            }
            self.consider(previous, &join);
            self.consider(at, &join);
        }
        std::iter::successors(self.nodes.first(), |node| self.nodes.get(node.next as usize))
            .map(|node| node.symbol)
    }

    fn consider(&mut self, at: u32, join: impl Fn(Symbol, Symbol) -> Option<Join>) {
        let Some(left) = self.nodes.get(at as usize) else { return };
        let right = self.nodes.get(left.next as usize);
        let join = right.and_then(|right| join(left.symbol, right.symbol));
        self.nodes[at as usize].join = join;
        self.queue.extend(join.map(|join| Reverse((join.rank, at))));
    }
}
