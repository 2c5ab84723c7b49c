//! The keys of sparse attention, numbered from 0: first the window, then pooled or selected rows.

use std::ops::Range;

use crate::backend::cpu::states::Cache;
use crate::plan::Selection;

/// A [`Sparsity`](crate::plan::Sparsity) with its operands looked up.
#[derive(Clone, Copy)]
pub struct Sparse<'a> {
    /// With the positions that a row stands for.
    pub pooled: Option<(Cache<'a>, usize)>,
    pub selection: Option<(Selection, &'a [f32])>,
}

/// What the queries of one row and one key head see.
pub struct KeyList<'a> {
    window: Range<usize>,
    pooled: Option<Cache<'a>>,
    /// Without picks, every row is listed.
    picks: Option<&'a [f32]>,
    run: usize,
    pub len: usize,
}

impl<'a> Sparse<'a> {
    /// `positions` are those that the row would see in dense attention.
    pub fn list(&self, row: usize, kv_head: usize, positions: Range<usize>) -> KeyList<'a> {
        let (visible, window) = match self.pooled {
            Some((_, stride)) => (positions.end / stride, positions),
            None => (positions.end, 0..0),
        };
        let (mut picks, mut run, mut listed) = (None, 1, visible);
        if let Some((selection, all)) = self.selection
            && selection.narrows(visible)
        {
            let Selection { lists, top, .. } = selection;
            let list = &all[(row * lists + kv_head % lists) * top..][..top];
            (picks, run) = (Some(list), selection.run);
            listed = (top - 1) * run + run.min(visible - list[top - 1] as usize * run);
        }
        let pooled = self.pooled.map(|(cache, _)| cache);
        KeyList { len: window.len() + listed, window, pooled, picks, run }
    }
}

impl<'a> KeyList<'a> {
    #[inline(always)]
    pub fn row(&self, cache: &Cache<'a>, key: usize) -> &'a [u8] {
        let Some(listed) = key.checked_sub(self.window.len()) else {
            return cache.row(self.window.start + key);
        };
        let picked =
            |picks: &[f32]| picks[listed / self.run] as usize * self.run + listed % self.run;
        self.pooled.as_ref().unwrap_or(cache).row(self.picks.map_or(listed, picked))
    }
}
