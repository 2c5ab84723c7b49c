//! The arithmetic of attention, for a block of queries that share a key head. Each tile of keys or
//! values is read from the cache and widened once for the whole block.

use std::ops::Range;

use crate::backend::cpu::kv;
use crate::backend::cpu::simd::{self, LANES, Vector, vectorized};
use crate::backend::cpu::states::Cache;
use crate::plan::{AttentionSpec, exp};

const BLOCK_QUERIES: usize = 64;
const TILE_KEYS: usize = 64;
const SEGMENT_KEYS: usize = 4 * TILE_KEYS;
/// Rows are padded with zeros to a whole number of strips.
const STRIP: usize = 4 * LANES;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Strip([[f32; LANES]; 4]);

fn floats(strips: &[Strip]) -> &[f32] {
    // SAFETY: a strip is `STRIP` floats without padding.
    unsafe { std::slice::from_raw_parts(strips.as_ptr().cast(), strips.len() * STRIP) }
}

fn floats_mut(strips: &mut [Strip]) -> &mut [f32] {
    // SAFETY: a strip is `STRIP` floats without padding, and we hold the only borrow.
    unsafe { std::slice::from_raw_parts_mut(strips.as_mut_ptr().cast(), strips.len() * STRIP) }
}

fn strips(rows: usize, width: usize) -> Vec<Strip> {
    vec![Strip::default(); rows * width.div_ceil(STRIP)]
}

/// One attention op at one step.
pub struct Layer<'a> {
    pub spec: &'a AttentionSpec,
    pub q: &'a [f32],
    pub key_width: usize,
    pub keys: Cache<'a>,
    pub values: Cache<'a>,
    pub sinks: Option<&'a [f32]>,
    pub position: usize,
    pub rows: usize,
}

/// For each query of a block, a softmax over some of its keys that is not yet normalized.
pub struct Partials {
    /// The highest score, by which all were lowered.
    peaks: [f32; BLOCK_QUERIES],
    sums: [f32; BLOCK_QUERIES],
    outputs: Vec<Strip>,
}

pub struct Scratch {
    tiles: Tiles,
    segment: Partials,
    total: Partials,
}

struct Tiles {
    queries: Vec<Strip>,
    /// A tile of keys, then one of values.
    rows: Vec<Strip>,
    scores: Vec<[f32; TILE_KEYS]>,
}

impl Partials {
    pub fn new(width: usize) -> Self {
        let zeros = [0.0; BLOCK_QUERIES];
        Self { peaks: zeros, sums: zeros, outputs: strips(BLOCK_QUERIES, width) }
    }

    pub fn bytes(width: usize) -> usize {
        size_of::<Self>() + BLOCK_QUERIES * width.div_ceil(STRIP) * size_of::<Strip>()
    }
}

impl Scratch {
    pub fn new(width: usize) -> Self {
        let (queries, rows) = (strips(BLOCK_QUERIES, width), strips(TILE_KEYS, width));
        let tiles = Tiles { queries, rows, scores: vec![[0.0; TILE_KEYS]; BLOCK_QUERIES] };
        Self { tiles, segment: Partials::new(width), total: Partials::new(width) }
    }

    pub fn bytes(width: usize) -> usize {
        let rows = (BLOCK_QUERIES + TILE_KEYS) * width.div_ceil(STRIP) * size_of::<Strip>();
        rows + BLOCK_QUERIES * size_of::<[f32; TILE_KEYS]>() + 2 * Partials::bytes(width)
    }
}

impl Layer<'_> {
    fn group(&self) -> usize {
        self.spec.heads / self.spec.kv_heads
    }

    pub fn blocks(&self) -> usize {
        (self.rows * self.group()).div_ceil(BLOCK_QUERIES) * self.spec.kv_heads
    }

    pub fn block(&self, index: usize) -> Block<'_> {
        let first = index / self.spec.kv_heads * BLOCK_QUERIES;
        let len = BLOCK_QUERIES.min(self.rows * self.group() - first);
        Block { layer: self, kv_head: index % self.spec.kv_heads, first, len }
    }

    /// The segments that any row sees.
    pub fn segments(&self) -> Range<usize> {
        segments(self.visible(0).start..self.position + self.rows)
    }

    /// The positions that a row sees.
    #[inline(always)]
    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.position + row + 1;
        self.spec.window.map_or(0, |window| end.saturating_sub(window))..end
    }
}

fn segments(positions: Range<usize>) -> Range<usize> {
    positions.start / SEGMENT_KEYS..positions.end.div_ceil(SEGMENT_KEYS)
}

/// Consecutive queries of one key head, which are numbered by row and then by head.
pub struct Block<'a> {
    layer: &'a Layer<'a>,
    kv_head: usize,
    first: usize,
    len: usize,
}

impl Block<'_> {
    #[inline(always)]
    fn row(&self, query: usize) -> usize {
        (self.first + query) / self.layer.group()
    }

    fn head(&self, query: usize) -> usize {
        self.kv_head * self.layer.group() + (self.first + query) % self.layer.group()
    }

    /// Where a query is in a value whose heads are `width` wide.
    fn place(&self, query: usize, width: usize) -> Range<usize> {
        let start = (self.row(query) * self.layer.spec.heads + self.head(query)) * width;
        start..start + width
    }

    pub fn outputs(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.len).map(|query| self.place(query, self.layer.spec.value_width))
    }

    /// The positions that any query sees.
    fn visible(&self) -> Range<usize> {
        self.layer.visible(self.row(0)).start..self.layer.visible(self.row(self.len - 1)).end
    }

    /// The kernels take queries in pairs. An odd one is paired with zeros.
    fn padded_len(&self) -> usize {
        self.len.next_multiple_of(2)
    }

    fn key_strips(&self) -> usize {
        self.layer.key_width.div_ceil(STRIP)
    }

    fn value_strips(&self) -> usize {
        self.layer.spec.value_width.div_ceil(STRIP)
    }

    pub fn clear(&self, partials: &mut Partials) {
        partials.peaks[..self.len].fill(f32::MIN);
        partials.sums[..self.len].fill(0.0);
        partials.outputs[..self.padded_len() * self.value_strips()].fill(Strip::default());
    }

    pub fn attend_all<'s>(&self, scratch: &'s mut Scratch) -> &'s Partials {
        self.load_queries(&mut scratch.tiles);
        self.clear(&mut scratch.total);
        for segment in segments(self.visible()) {
            attend_segment(self, segment, &mut scratch.tiles, &mut scratch.segment);
            self.fold(&mut scratch.total, &scratch.segment);
        }
        &scratch.total
    }

    pub fn attend_one(&self, segment: usize, scratch: &mut Scratch, result: &mut Partials) {
        self.load_queries(&mut scratch.tiles);
        attend_segment(self, segment, &mut scratch.tiles, result);
    }

    fn load_queries(&self, tiles: &mut Tiles) {
        let Layer { q, key_width, spec, .. } = *self.layer;
        let queries = &mut tiles.queries[..self.padded_len() * self.key_strips()];
        queries.fill(Strip::default());
        for (query, to) in queries.chunks_exact_mut(self.key_strips()).take(self.len).enumerate() {
            let from = &q[self.place(query, key_width)];
            floats_mut(to).iter_mut().zip(from).for_each(|(to, from)| *to = from * spec.scale);
        }
    }

    pub fn fold(&self, total: &mut Partials, next: &Partials) {
        fold(total, next, self.len, self.value_strips());
    }

    pub fn finish(&self, total: &Partials, query: usize, out: &mut [f32]) {
        let sink = self.layer.sinks.map(|sinks| exp(sinks[self.head(query)] - total.peaks[query]));
        let factor = 1.0 / (total.sums[query] + sink.unwrap_or(0.0));
        let output = floats(&total.outputs[query * self.value_strips()..]);
        out.iter_mut().zip(output).for_each(|(out, output)| *out = output * factor);
    }

    /// Widens the first `width` channels of our head at `positions`, which lie in one tile.
    #[inline(always)]
    fn load<V: Vector>(
        &self,
        cache: Cache,
        width: usize,
        positions: Range<usize>,
        tile: &mut [Strip],
    ) {
        let first = self.kv_head * (cache.width / self.layer.spec.kv_heads);
        let codes = kv::code_range(cache.format, first..first + width);
        let tile = tile.chunks_exact_mut(width.div_ceil(STRIP)).skip(positions.start % TILE_KEYS);
        // A head's rows are too far apart for the processor to foresee.
        let ahead = cache.rows_from(positions.start + TILE_KEYS / 4);
        let rows = cache.rows_from(positions.start).zip(ahead);
        for ((row, ahead), to) in rows.zip(tile).take(positions.len()) {
            simd::prefetch(&ahead[codes.clone()]);
            let (to, padding) = floats_mut(to).split_at_mut(width);
            kv::decode::<V>(cache.format, row, cache.width, first, to);
            if !padding.is_empty() {
                padding.fill(0.0);
            }
        }
    }
}

vectorized! {
    fn attend_segment<V>(block: &Block, segment: usize, tiles: &mut Tiles, result: &mut Partials) {
        block.clear(result);
        let (layer, seen) = (block.layer, block.visible());
        let (key_strips, value_strips) = (block.key_strips(), block.value_strips());
        let scores = &mut tiles.scores[..block.padded_len()];
        for start in (segment * SEGMENT_KEYS..(segment + 1) * SEGMENT_KEYS).step_by(TILE_KEYS) {
            let slot = |position: usize| position.clamp(start, start + TILE_KEYS) - start;
            let slots = |positions: Range<usize>| slot(positions.start)..slot(positions.end);
            let filled = slots(seen.clone());
            if filled.is_empty() {
                continue;
            }
            let positions = start + filled.start..start + filled.end;
            block.load::<V>(layer.keys, layer.key_width, positions.clone(), &mut tiles.rows);
            let pairs = tiles.queries.chunks_exact(2 * key_strips);
            for (queries, scores) in pairs.zip(scores.as_chunks_mut().0) {
                score_pair::<V>(queries, &tiles.rows, filled.clone(), scores);
            }

            let outputs = result.outputs.chunks_exact_mut(value_strips);
            for (query, output) in outputs.take(block.len).enumerate() {
                let visible = slots(layer.visible(block.row(query)));
                let (peak, sum) = (&mut result.peaks[query], &mut result.sums[query]);
                soften(&mut scores[query], visible, peak, sum, floats_mut(output));
            }

            let stride = if layer.spec.values == layer.spec.keys {
                key_strips
            } else {
                block.load::<V>(layer.values, layer.spec.value_width, positions, &mut tiles.rows);
                value_strips
            };
            let values = &tiles.rows[filled.start * stride..filled.end * stride];
            let pairs = result.outputs.chunks_exact_mut(2 * value_strips);
            for (outputs, [a, b]) in pairs.zip(scores.as_chunks().0) {
                mix_pair::<V>([&a[filled.start..], &b[filled.start..]], values, stride, outputs);
            }
        }
    }
}

/// Scores two queries against the keys in `slots`, and some beside them, four keys at a time.
#[inline(always)]
fn score_pair<V: Vector>(
    queries: &[Strip],
    keys: &[Strip],
    slots: Range<usize>,
    scores: &mut [[f32; TILE_KEYS]; 2],
) {
    let strips = queries.len() / 2;
    let (a, b) = (&queries[..strips], &queries[strips..][..strips]);
    for slot in (slots.start / 4 * 4..slots.end).step_by(4) {
        let key = |index: usize| &keys[(slot + index) * strips..][..strips];
        let keys = [key(0), key(1), key(2), key(3)];
        let mut sums = [V::splat(0.0); LANES];
        for strip in 0..strips {
            for part in 0..4 {
                let (a, b) = (V::load(&a[strip].0[part]), V::load(&b[strip].0[part]));
                for (index, key) in keys.iter().enumerate() {
                    let key = V::load(&key[strip].0[part]);
                    sums[index] = a.mul_add(key, sums[index]);
                    sums[4 + index] = b.mul_add(key, sums[4 + index]);
                }
            }
        }
        let sums = V::sums(sums).to_array();
        scores[0][slot..][..4].copy_from_slice(&sums[..4]);
        scores[1][slot..][..4].copy_from_slice(&sums[4..]);
    }
}

/// Turns a tile's scores into weights, and rescales the query's results to the new peak.
#[inline(always)]
fn soften(
    scores: &mut [f32; TILE_KEYS],
    visible: Range<usize>,
    peak: &mut f32,
    sum: &mut f32,
    output: &mut [f32],
) {
    if visible.len() < TILE_KEYS {
        scores[..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..].fill(f32::NEG_INFINITY);
    }
    let higher = |a: f32, b: f32| if a > b { a } else { b };
    let mut peaks = [*peak; LANES];
    for scores in scores.as_chunks::<LANES>().0 {
        peaks = std::array::from_fn(|lane| higher(peaks[lane], scores[lane]));
    }
    let new_peak = peaks.into_iter().fold(*peak, higher);
    if new_peak > *peak {
        let factor = weight(*peak - new_peak);
        output.iter_mut().for_each(|output| *output *= factor);
        (*peak, *sum) = (new_peak, *sum * factor);
    }
    scores.iter_mut().for_each(|score| *score = weight(*score - new_peak));
    *sum += simd::dot(scores, &[1.0; TILE_KEYS]);
}

/// The weight of a score this far from the peak. Negligible ones are exactly zero, so that masked
/// keys leave no trace and no slow subnormals arise.
#[inline(always)]
fn weight(distance: f32) -> f32 {
    let weight = exp(distance);
    if distance < -40.0 { 0.0 } else { weight }
}

/// Adds weighted values to two queries' outputs.
#[inline(always)]
fn mix_pair<V: Vector>(
    weights: [&[f32]; 2],
    values: &[Strip],
    stride: usize,
    outputs: &mut [Strip],
) {
    let (a, b) = outputs.split_at_mut(outputs.len() / 2);
    for (strip, (a, b)) in a.iter_mut().zip(b).enumerate() {
        let mut sums = [[V::splat(0.0); 2]; 4];
        for (part, sums) in sums.iter_mut().enumerate() {
            *sums = [V::load(&a.0[part]), V::load(&b.0[part])];
        }
        for ((value, &a), &b) in values.chunks_exact(stride).zip(weights[0]).zip(weights[1]) {
            for (sums, value) in sums.iter_mut().zip(&value[strip].0) {
                let value = V::load(value);
                *sums = [value.mul_add(V::splat(a), sums[0]), value.mul_add(V::splat(b), sums[1])];
            }
        }
        for (part, sums) in sums.iter().enumerate() {
            (a.0[part], b.0[part]) = (sums[0].to_array(), sums[1].to_array());
        }
    }
}

vectorized! {
    fn fold(total: &mut Partials, next: &Partials, queries: usize, strips: usize) {
        let outputs = total.outputs.chunks_exact_mut(strips).zip(next.outputs.chunks_exact(strips));
        for (query, (output, next_output)) in outputs.take(queries).enumerate() {
            let peak = total.peaks[query].max(next.peaks[query]);
            let (old, new) = (weight(total.peaks[query] - peak), weight(next.peaks[query] - peak));
            total.peaks[query] = peak;
            total.sums[query] = next.sums[query].mul_add(new, total.sums[query] * old);
            for (output, next) in floats_mut(output).iter_mut().zip(floats(next_output)) {
                *output = next.mul_add(new, *output * old);
            }
        }
    }
}
