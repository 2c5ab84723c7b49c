//! Which card runs which ops. Card 0 is the main one: it has the embeddings, the routers, the
//! expert caches and the head.

use crate::plan::{Cut, Op, Plan, StateId, Weight};

/// The default leaves everything on the main card.
#[derive(Clone, Debug, Default)]
pub struct Split {
    pub cut: Cut,
    /// The card of each of the plan's sections.
    pub sections: Vec<usize>,
    /// By card: the size of its resident set of experts.
    pub spare_bytes: Vec<usize>,
}

/// One card's part of a plan.
pub struct Share {
    card: usize,
    /// By op.
    sites: Vec<usize>,
    is_spare: bool,
}

impl Split {
    /// Each op's card.
    pub fn sites(&self, plan: &Plan) -> Vec<usize> {
        let mut sites = vec![0; plan.ops.len()];
        if !self.sections.is_empty() {
            let sections = plan.sections(self.cut);
            assert_eq!(sections.len(), self.sections.len(), "the split is of another plan");
            sections.into_iter().zip(&self.sections).for_each(|(ops, &card)| sites[ops].fill(card));
        }
        sites
    }

    pub fn share(&self, plan: &Plan, card: usize) -> Share {
        let is_spare = self.spare_bytes.get(card).is_some_and(|&bytes| bytes > 0);
        Share { card, sites: self.sites(plan), is_spare }
    }
}

impl Share {
    /// Whether the whole op runs here.
    pub fn runs(&self, op: usize) -> bool {
        self.sites[op] == self.card
    }

    /// Whether any of it does. A resident set takes part only in decode.
    pub fn works_on(&self, plan: &Plan, op: usize, prefill: bool) -> bool {
        self.runs(op) || (self.is_spare && !prefill && matches!(plan.ops[op], Op::Experts(_)))
    }

    pub fn prefills(&self) -> bool {
        self.sites.contains(&self.card)
    }

    /// Each once, in order of first use.
    pub fn weights(&self, plan: &Plan) -> Vec<Weight> {
        let mut needed = vec![false; plan.tensors.len()];
        for op in (0..plan.ops.len()).filter(|&op| self.works_on(plan, op, false)) {
            plan.ops[op].weights(plan).iter().for_each(|weight| needed[weight.0] = true);
        }
        plan.resident_weights().into_iter().filter(|weight| needed[weight.0]).collect()
    }

    pub fn states(&self, plan: &Plan) -> Vec<StateId> {
        let mut cards = vec![0; plan.states.len()];
        for (op, &card) in plan.ops.iter().zip(&self.sites) {
            op.states().iter().for_each(|state| cards[state.0] = card);
        }
        (0..cards.len()).filter(|&state| cards[state] == self.card).map(StateId).collect()
    }
}
