//! Gets logits to the host: a whole row, its likeliest ids, or a token sampled on the card.

use super::Gpu;
use super::args::{self, *};
use super::encode::blocks;
use super::gpu::{Kernel, Launch};
use crate::backend::Draw;
use crate::backend::best::select;
use crate::error::Result;
use crate::sys::cuda::{Address, HostBuf};

const SEGMENT_IDS: usize = SEGMENT as usize;
const LIST_IDS: usize = SHORTLIST as usize;
const THREADS: usize = SAMPLER_THREADS as usize;

/// Rows are counted within the head's last run, which must have ended.
pub struct Logits {
    device: Address,
    vocabulary: usize,
    /// Each segment's best, which the head leaves here.
    candidates: HostBuf,
    row: HostBuf,
    lists: HostBuf,
    draws: HostBuf,
    maxima: Vec<f32>,
    shortlist: Launch,
    draw: Launch,
    rows: usize,
    /// The limit for which every row's short list has been made, if there is one.
    listed_below: Option<usize>,
}

impl Logits {
    pub fn new(gpu: &mut Gpu, logits: Rows, most_rows: usize) -> Result<Self> {
        let vocabulary = logits.width as usize;
        let (segments, size) = (vocabulary.div_ceil(SEGMENT_IDS), blocks(1, 1, THREADS));
        let kernel = |name| Kernel("logits", name, None);
        let each_row = |bytes: usize| HostBuf::new(&gpu.context, most_rows * bytes);
        Ok(Self {
            device: logits.floats,
            vocabulary,
            candidates: each_row(segments * size_of::<Candidate>())?,
            lists: each_row(LIST_IDS * size_of::<Candidate>())?,
            draws: each_row(size_of::<args::Draw>())?,
            row: HostBuf::new(&gpu.context, vocabulary * size_of::<f32>())?,
            maxima: vec![0.0; segments],
            shortlist: gpu.prepare(kernel("shortlist"), size, &ShortlistArgs::default())?,
            draw: gpu.prepare(kernel("draw"), size, &DrawArgs::default())?,
            rows: 0,
            listed_below: None,
        })
    }

    pub fn segment_args(&self) -> SegmentArgs {
        let (logits, vocabulary, best) =
            (self.device, self.vocabulary as i32, self.candidates.address());
        SegmentArgs { logits, vocabulary, best, ..SegmentArgs::default() }
    }

    /// The head has run on so many rows.
    pub fn renew(&mut self, rows: usize) {
        (self.rows, self.listed_below) = (rows, None);
    }

    pub fn row(&mut self, gpu: &Gpu, row: usize) -> Result<&[f32]> {
        let from = self.device + (4 * row * self.vocabulary) as u64;
        // SAFETY: only our own calls, which wait for it, use this buffer.
        let floats = unsafe { &mut self.row.items()[..self.vocabulary] };
        gpu.stream.download(from, floats).map(|()| &*floats)
    }

    pub fn best(
        &mut self,
        gpu: &Gpu,
        row: usize,
        limit: usize,
        best: &mut [(u32, f32)],
    ) -> Result<()> {
        let limit = limit.min(self.vocabulary);
        if let [only] = best
            && let Some(top) = self.top(row, limit)
        {
            *only = top;
        } else if best.len() <= LIST_IDS.min(limit)
            && let Some(list) = self.list(gpu, row, limit)?
        {
            best.iter_mut().zip(list).for_each(|(to, from)| *to = (from.id, from.logit));
        } else {
            select(&self.row(gpu, row)?[..limit], best);
        }
        Ok(())
    }

    /// The best of the segments' best, unless that is past the limit.
    fn top(&mut self, row: usize, limit: usize) -> Option<(u32, f32)> {
        let segments = limit.div_ceil(SEGMENT_IDS);
        // SAFETY: a candidate is plain numbers, and the head has ended.
        let candidates: &[Candidate] =
            unsafe { &self.candidates.items()[row * self.maxima.len()..][..segments] };
        self.maxima.iter_mut().zip(candidates).for_each(|(maximum, found)| *maximum = found.logit);
        let mut segment = [(0, 0.0)];
        select(&self.maxima[..segments], &mut segment);
        let top = candidates[segment[0].0 as usize];
        ((top.id as usize) < limit).then_some((top.id, top.logit))
    }

    /// One launch serves all rows, since the others are likely to be asked for next.
    fn list(&mut self, gpu: &Gpu, row: usize, limit: usize) -> Result<Option<&[Candidate]>> {
        if self.listed_below != Some(limit) {
            let argument = ShortlistArgs {
                control: Control::default(),
                logits: self.device,
                vocabulary: self.vocabulary as i32,
                limit: limit as i32,
                segments: self.candidates.address(),
                lists: self.lists.address(),
            };
            self.shortlist.set([self.rows, 1, 1], &argument);
            gpu.queue(&self.shortlist, false)?;
            gpu.stream.synchronize()?;
            self.listed_below = Some(limit);
        }
        // SAFETY: a candidate is plain numbers, and the kernel has ended.
        let list: &[Candidate] = unsafe { &self.lists.items()[row * LIST_IDS..][..LIST_IDS] };
        Ok((list[0].id != NO_TOKEN as u32).then_some(list))
    }

    /// At most one for each of the head's rows, the first of which is the step's row `first`.
    pub fn draw(
        &mut self,
        gpu: &Gpu,
        first: usize,
        limit: usize,
        draws: &mut [Draw],
    ) -> Result<()> {
        let limit = limit.min(self.vocabulary);
        // The kernel picks a thread, and then gives each of that one's ids a thread.
        if limit > THREADS * THREADS {
            return Ok(());
        }
        // SAFETY: a draw is plain numbers, and only the kernel below shares them.
        for (to, from) in unsafe { &mut self.draws.items()[..draws.len()] }.iter_mut().zip(&*draws)
        {
            let Draw { temperature, top_p, min_p, random, .. } = *from;
            let (row, token) = ((from.row - first) as i32, NO_TOKEN);
            *to = args::Draw { random, row, temperature, top_p, min_p, token, padding: 0 };
        }
        let argument = DrawArgs {
            control: Control::default(),
            logits: self.device,
            vocabulary: self.vocabulary as i32,
            limit: limit as i32,
            draws: self.draws.address(),
        };
        self.draw.set([draws.len(), 1, 1], &argument);
        gpu.queue(&self.draw, false)?;
        gpu.stream.synchronize()?;
        // SAFETY: the kernel has ended.
        for (to, from) in draws.iter_mut().zip(unsafe { self.draws.items::<args::Draw>() }) {
            to.token = u32::try_from(from.token).ok();
        }
        Ok(())
    }
}
