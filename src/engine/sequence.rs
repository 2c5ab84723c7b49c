//! The tokens that a back end's state stands for, and the ways back to fewer of them.

use std::io::{Read, Write};

use super::layout::{Layout, Piece, bytes_of};
use super::speculation::Drafts;
use crate::backend::Wanted;
use crate::backend::single::{Backend, Step};
use crate::error::{Result, ensure};
use crate::plan::DECODE_ROWS;

/// How many checkpoints go with a saved sequence, besides the one at its end.
pub const SAVED_CHECKPOINTS: usize = 3;

pub struct Sequence {
    pub backend: Box<dyn Backend>,
    pub layout: Layout,
    tokens: Vec<u32>,
    /// How many of the tokens were given rather than generated.
    pub prompt_len: usize,
    /// Where the last step began.
    step_start: usize,
    /// Those that the last step ran, until it is settled.
    drafts: Option<Drafts>,
    /// The earliest position that the states can go on from as they are.
    floor: usize,
    /// By position.
    checkpoints: Vec<Checkpoint>,
    checkpoint_limit: usize,
}

/// The windowed and recurrent states at one position.
struct Checkpoint {
    position: usize,
    bytes: Vec<u8>,
}

/// What a sequence holds, without the state itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Outline {
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The positions of its checkpoints, rising. With none, it can go on from any position.
    pub checkpoints: Vec<usize>,
}

pub fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Outline {
    /// How many of `wanted`'s first tokens this would spare.
    pub fn reusable(&self, wanted: &[u32]) -> usize {
        let common = common_len(&self.tokens, wanted);
        match self.checkpoints.as_slice() {
            [] => common,
            positions => positions.iter().copied().rfind(|&at| at <= common).unwrap_or(0),
        }
    }

    /// The size of what [`Sequence::save`] writes.
    pub fn state_bytes(&self, layout: &Layout) -> usize {
        let checkpoints = self.checkpoints.iter().map(|&at| bytes_of(&layout.fleeting(at)));
        bytes_of(&layout.lasting(self.tokens.len())) + checkpoints.sum::<usize>()
    }
}

impl Sequence {
    pub fn new(backend: Box<dyn Backend>, layout: Layout, checkpoint_limit: usize) -> Self {
        let (tokens, checkpoints) = (Vec::with_capacity(layout.shape.context), Vec::new());
        Self {
            backend,
            layout,
            tokens,
            prompt_len: 0,
            step_start: 0,
            drafts: None,
            floor: 0,
            checkpoints,
            checkpoint_limit,
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Appends valid ids, at most a batch of them. After a failure, rewind before the next step.
    pub fn step(&mut self, tokens: &[u32], wanted: Wanted) -> Result<()> {
        let (position, context) = (self.tokens.len(), self.layout.shape.context);
        let end = position + tokens.len();
        assert!(self.floor <= position, "the state was left by a failed step");
        assert!(self.drafts.is_none(), "a tentative step was not settled");
        ensure!(end <= context, "the context of {context} tokens is full");
        if let Some(reach) = self.layout.reach() {
            self.floor = self.floor.max(end.saturating_sub(reach));
        }
        self.backend.run(Step { tokens, position, wanted })?;
        self.tokens.extend(tokens);
        self.step_start = position;
        Ok(())
    }

    /// Appends `token`, and runs the `drafts` that may follow it in the same step. Then
    /// [`Self::accept`] appends them one by one at no cost, and [`Self::settle`] drops the rest.
    pub fn verify(&mut self, token: u32, drafts: Drafts) -> Result<()> {
        let mut tokens = [token; DECODE_ROWS];
        tokens[1..=drafts.len()].copy_from_slice(&drafts);
        self.step(&tokens[..=drafts.len()], Wanted::Tentative)?;
        self.tokens.truncate(self.step_start + 1);
        self.drafts = Some(drafts);
        Ok(())
    }

    /// Appends `token` if it is the next draft.
    pub fn accept(&mut self, token: u32) -> bool {
        let drafted = self.drafts.is_some_and(|drafts| drafts.get(self.last_row()) == Some(&token));
        self.tokens.extend(drafted.then_some(token));
        drafted
    }

    /// Takes back the drafts that were not accepted. Rings have room for a whole decode step, and
    /// other caches are simply overwritten, so only recurrent state has anything to do.
    pub fn settle(&mut self) -> Result<()> {
        if self.drafts.take().is_some() {
            let floor = std::mem::replace(&mut self.floor, usize::MAX);
            self.backend.keep(self.last_row() + 1)?;
            self.floor = floor.min(self.tokens.len());
        }
        Ok(())
    }

    /// The row of the last step whose logits predict the next token.
    pub fn last_row(&self) -> usize {
        self.tokens.len() - 1 - self.step_start
    }

    /// How many of `wanted`'s first tokens [`Self::rewind`] can keep.
    pub fn reusable(&self, wanted: &[u32]) -> usize {
        let common = common_len(&self.tokens, wanted);
        let mut positions = self.checkpoints.iter().map(|checkpoint| checkpoint.position);
        if common >= self.floor { common } else { positions.rfind(|&at| at <= common).unwrap_or(0) }
    }

    /// Goes back to 0, or to a position that [`Self::reusable`] gave.
    pub fn rewind(&mut self, position: usize) -> Result<()> {
        self.tokens.truncate(position);
        self.prompt_len = self.prompt_len.min(position);
        self.checkpoints.retain(|checkpoint| checkpoint.position <= position);
        if position < self.floor {
            let pieces = self.layout.fleeting(position);
            let backend = self.backend.as_mut();
            match self.checkpoints.last() {
                Some(checkpoint) => load(backend, &pieces, &mut checkpoint.bytes.as_slice())?,
                None => load(backend, &pieces, &mut std::io::repeat(0))?,
            }
            self.floor = position;
        }
        Ok(())
    }

    pub fn takes_checkpoints(&self) -> bool {
        self.checkpoint_limit > 0 && self.layout.reach().is_some()
    }

    /// Makes it possible to come back to `position`, if the states still reach it.
    pub fn checkpoint(&mut self, position: usize) -> Result<()> {
        let reachable = (self.floor.max(1)..=self.tokens.len()).contains(&position);
        let known = self.checkpoints.iter().any(|checkpoint| checkpoint.position == position);
        if !self.takes_checkpoints() || !reachable || known {
            return Ok(());
        }
        while self.checkpoints.len() >= self.checkpoint_limit {
            self.drop_least_useful_checkpoint(position);
        }
        let pieces = self.layout.fleeting(position);
        let mut bytes = Vec::with_capacity(bytes_of(&pieces));
        store(self.backend.as_mut(), &pieces, &mut bytes)?;
        let place = self.checkpoints.partition_point(|other| other.position < position);
        self.checkpoints.insert(place, Checkpoint { position, bytes });
        Ok(())
    }

    /// Edits are likeliest near the end, so gaps may grow with their distance from it.
    fn drop_least_useful_checkpoint(&mut self, end: usize) {
        let at = |index: usize| self.checkpoints.get(index).map_or(end, |found| found.position);
        let loss = |index: usize| {
            let gap = at(index) - index.checked_sub(1).map_or(0, at);
            gap as f64 / (end.abs_diff(at(index)) + 1) as f64
        };
        let least = (0..self.checkpoints.len()).min_by(|&a, &b| loss(a).total_cmp(&loss(b)));
        self.checkpoints.remove(least.unwrap_or(0));
    }

    /// What [`Self::save`] would write.
    pub fn outline(&self) -> Outline {
        let end = self.reusable(&self.tokens);
        let mut checkpoints: Vec<usize> = self.checkpoints.iter().map(|c| c.position).collect();
        checkpoints.retain(|&position| position < end);
        checkpoints.drain(..checkpoints.len().saturating_sub(SAVED_CHECKPOINTS));
        checkpoints.extend(self.layout.reach().map(|_| end));
        let (tokens, prompt_len) = (self.tokens[..end].to_vec(), self.prompt_len.min(end));
        Outline { tokens, prompt_len, checkpoints }
    }

    /// Writes the lasting rows, then each checkpoint of [`Self::outline`].
    pub fn save(&mut self, out: &mut dyn Write) -> Result<()> {
        let outline = self.outline();
        store(self.backend.as_mut(), &self.layout.lasting(outline.tokens.len()), out)?;
        for position in outline.checkpoints {
            match self.checkpoints.iter().find(|checkpoint| checkpoint.position == position) {
                Some(checkpoint) => out.write_all(&checkpoint.bytes)?,
                None => store(self.backend.as_mut(), &self.layout.fleeting(position), out)?,
            }
        }
        Ok(())
    }

    /// Becomes as much of what was saved as `wanted` starts with. A failure leaves it empty.
    pub fn restore(
        &mut self,
        outline: &Outline,
        wanted: &[u32],
        saved: &mut dyn Read,
    ) -> Result<()> {
        let end = outline.reusable(wanted);
        self.rewind(0)?;
        let pieces = self.layout.lasting(outline.tokens.len());
        let mut buffer = buffer_for(&pieces);
        for Piece { state, offset, bytes } in pieces {
            saved.read_exact(&mut buffer[..bytes])?;
            let kept = (end * self.layout.row_bytes(state)).saturating_sub(offset).min(bytes);
            if kept > 0 {
                self.backend.write_state(state, offset, &buffer[..kept])?;
            }
        }
        for &position in outline.checkpoints.iter().filter(|&&position| position <= end) {
            let mut bytes = vec![0; bytes_of(&self.layout.fleeting(position))];
            saved.read_exact(&mut bytes).inspect_err(|_| self.checkpoints.clear())?;
            self.checkpoints.push(Checkpoint { position, bytes });
        }
        self.tokens.extend(&outline.tokens[..end]);
        self.prompt_len = outline.prompt_len;
        if self.layout.reach().is_some() {
            self.floor = usize::MAX;
        }
        self.rewind(end)
    }
}

fn buffer_for(pieces: &[Piece]) -> Vec<u8> {
    vec![0; pieces.iter().map(|piece| piece.bytes).max().unwrap_or(0)]
}

fn store(backend: &mut dyn Backend, pieces: &[Piece], out: &mut dyn Write) -> Result<()> {
    let mut buffer = buffer_for(pieces);
    pieces.iter().try_for_each(|&Piece { state, offset, bytes }| {
        backend.read_state(state, offset, &mut buffer[..bytes])?;
        Ok(out.write_all(&buffer[..bytes])?)
    })
}

fn load(backend: &mut dyn Backend, pieces: &[Piece], saved: &mut dyn Read) -> Result<()> {
    let mut buffer = buffer_for(pieces);
    pieces.iter().try_for_each(|&Piece { state, offset, bytes }| {
        saved.read_exact(&mut buffer[..bytes])?;
        backend.write_state(state, offset, &buffer[..bytes])
    })
}
