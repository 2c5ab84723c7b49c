//! Gets logits to the host: a whole row, or only the parts that hold its likeliest ids.

use super::Gpu;
use super::args::{Candidate, GatherArgs, MAX_GATHERED, Rows, SEGMENT, SegmentArgs};
use super::encode::blocks;
use super::gpu::{Kernel, Launch};
use crate::backend::best::select;
use crate::error::Result;
use crate::plan::DECODE_ROWS;
use crate::sys::cuda::{Address, HostBuf};

const SEGMENT_IDS: usize = SEGMENT as usize;

/// Rows are counted within the head's last run, which must have ended.
pub struct Logits {
    device: Address,
    vocabulary: usize,
    /// Each segment's best, which the head leaves here.
    candidates: HostBuf,
    /// A whole row, or some of its segments.
    floats: HostBuf,
    maxima: Vec<f32>,
    gather: Launch,
}

impl Logits {
    pub fn new(gpu: &mut Gpu, rows: Rows) -> Result<Self> {
        let segments = (rows.width as usize).div_ceil(SEGMENT_IDS);
        let kernel = Kernel("logits", "gather_segments", None);
        Ok(Self {
            device: rows.floats,
            vocabulary: rows.width as usize,
            candidates: HostBuf::new(
                &gpu.context,
                DECODE_ROWS * segments * size_of::<Candidate>(),
            )?,
            floats: HostBuf::new(&gpu.context, segments * SEGMENT_IDS * 4)?,
            maxima: vec![0.0; segments],
            gather: gpu.prepare(kernel, blocks(1, 1, SEGMENT_IDS), &GatherArgs::default())?,
        })
    }

    pub fn segment_args(&self) -> SegmentArgs {
        let (logits, vocabulary, best) =
            (self.device, self.vocabulary as i32, self.candidates.address());
        SegmentArgs { logits, vocabulary, best, ..SegmentArgs::default() }
    }

    fn address(&self, row: usize) -> Address {
        self.device + (4 * row * self.vocabulary) as u64
    }

    pub fn row(&mut self, gpu: &Gpu, row: usize) -> Result<&[f32]> {
        let from = self.address(row);
        // SAFETY: only our own calls, which wait for it, use this buffer.
        let floats = unsafe { &mut self.floats.items()[..self.vocabulary] };
        gpu.stream.download(from, floats).map(|()| &*floats)
    }

    /// The best `n` ids lie in the `n` segments with the best maxima, or in one more if the last
    /// segment's best is past the limit.
    pub fn best(
        &mut self,
        gpu: &Gpu,
        row: usize,
        limit: usize,
        best: &mut [(u32, f32)],
    ) -> Result<()> {
        let limit = limit.min(self.vocabulary);
        let (segments, wanted) = (limit.div_ceil(SEGMENT_IDS), best.len() + 1);
        if wanted > segments.min(MAX_GATHERED as usize) || segments > usize::from(u16::MAX) {
            select(&self.row(gpu, row)?[..limit], best);
            return Ok(());
        }
        // SAFETY: a candidate is plain numbers, and the head has ended.
        let candidates: &[Candidate] =
            unsafe { &self.candidates.items()[row * self.maxima.len()..][..segments] };
        self.maxima.iter_mut().zip(candidates).for_each(|(maximum, found)| *maximum = found.logit);
        let chosen = &mut [(0, 0.0); MAX_GATHERED as usize][..wanted];
        select(&self.maxima[..segments], chosen);
        let top = candidates[chosen[0].0 as usize];
        if let [only] = best
            && (top.id as usize) < limit
        {
            *only = (top.id, top.logit);
            return Ok(());
        }

        chosen.sort_unstable_by_key(|&(segment, _)| segment);
        let (row, vocabulary, out) =
            (self.address(row), self.vocabulary as i32, self.floats.address());
        let mut argument = GatherArgs { row, vocabulary, out, ..GatherArgs::default() };
        argument.segments.iter_mut().zip(&*chosen).for_each(|(to, from)| *to = from.0 as u16);
        self.gather.set([wanted, 1, 1], &argument);
        gpu.queue(&self.gather, false)?;
        gpu.stream.synchronize()?;
        let last_ids = SEGMENT_IDS.min(limit - chosen[wanted - 1].0 as usize * SEGMENT_IDS);
        // SAFETY: the kernel has ended.
        select(unsafe { &self.floats.items()[..(wanted - 1) * SEGMENT_IDS + last_ids] }, best);
        for (id, _) in best {
            *id = chosen[(*id / SEGMENT) as usize].0 * SEGMENT + *id % SEGMENT;
        }
        Ok(())
    }
}
