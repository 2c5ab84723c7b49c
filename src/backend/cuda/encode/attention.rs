//! Head transforms and attention.

use super::{Encoder, blocks};
use crate::backend::cuda::args::*;
use crate::backend::cuda::gpu::Kernel;
use crate::backend::cuda::scratch::Path;
use crate::error::Result;
use crate::plan::{Attention, Destination, HeadTransform, KvFormat, Pairing, Plan, StateId};
use crate::sys::cuda::Dimensions;

const MAX_HEAD_WIDTH: usize = 1024;

fn warp_floats(item: &HeadTransform) -> usize {
    item.spec.width.next_multiple_of(2) + item.spec.rope.map_or(0, |rope| 2 * rope.pairs)
}

pub fn heads_obstacle(plan: &Plan, items: &[HeadTransform], path: &Path) -> Option<String> {
    let scaled =
        |id| !matches!(plan.state(id).format(path.shape.kv), KvFormat::F32 | KvFormat::F16);
    items.iter().find_map(|item| match (item.spec.width, item.to) {
        (width, _) if warp_floats(item) > 3 * MAX_HEAD_WIDTH => {
            Some(format!("a head of {width} channels is too wide"))
        }
        (width, Destination::Cache(id)) if scaled(id) && !width.is_multiple_of(32) => Some(
            format!("a quantized KV cache needs heads in multiples of 32 channels, not {width}"),
        ),
        _ => None,
    })
}

pub fn obstacle(op: &Attention) -> Option<String> {
    let (key, value) = (op.q.width / op.spec.heads, op.spec.value_width);
    let whole = key.is_multiple_of(8) && value.is_multiple_of(8);
    let fits = key <= MAX_HEAD_WIDTH && value <= PLAIN_ATTENTION_VALUES as usize;
    (!(whole && fits))
        .then(|| format!("attention heads of {key} and {value} channels are not supported"))
}

/// How attention divides its work.
struct Tiling {
    kernel: Kernel,
    threads: usize,
    queries: usize,
    keys: usize,
    slices: usize,
    /// 0 where a tile's queries come from several rows.
    per_row: usize,
    splits: usize,
    shared_bytes: usize,
}

impl Tiling {
    fn new(plan: &Plan, op: &Attention, path: &Path) -> Self {
        let on_tensor_cores = || {
            Self::latent(op, path)
                .or_else(|| Self::spread(op, path))
                .or_else(|| Self::flash(op, path))
        };
        let halves = path.traits.tensor_cores && path.shape.kv != KvFormat::F32;
        let mut tiling = halves.then(on_tensor_cores).flatten().unwrap_or_else(|| {
            let queries = PLAIN_ATTENTION_HEADS as usize;
            Self {
                kernel: Kernel("attention", "plain_attention", None),
                threads: 128,
                queries,
                keys: PLAIN_ATTENTION_KEYS as usize,
                slices: 1,
                per_row: (op.spec.heads / op.spec.kv_heads).div_ceil(queries),
                splits: 1,
                shared_bytes: queries * op.q.width / op.spec.heads * 4,
            }
        });
        if !path.bulk {
            // A graph's grid cannot follow the position, so it suits a full context.
            let blocks = op.spec.kv_heads * tiling.slices * tiling.per_row;
            let visible: usize = plan.rows_seen(op, path.shape.context).iter().sum();
            let per_multiprocessor = 3 * 128 / tiling.threads;
            let wanted = (per_multiprocessor * path.traits.multiprocessors / blocks).max(1);
            tiling.splits = wanted.min(visible.div_ceil(tiling.keys) + 1);
        }
        tiling
    }

    /// [`Self::per_row`] for tiles of so many queries. Rows can share one only if they share keys.
    fn per_row(op: &Attention, path: &Path, queries: usize) -> usize {
        let group = op.spec.heads / op.spec.kv_heads;
        if path.bulk && op.sparsity.is_dense() { 0 } else { group.div_ceil(queries) }
    }

    fn latent(op: &Attention, path: &Path) -> Option<Self> {
        let (queries, keys) = (LATENT_QUERIES as usize, LATENT_KEYS as usize);
        let (spec, key_width) = (op.spec, op.q.width / op.spec.heads);
        let name = match key_width {
            _ if spec.keys != spec.values || spec.value_width != LATENT_VALUES as usize => None,
            512 => Some("latent_attention_512"),
            576 => Some("latent_attention_576"),
            _ => None,
        };
        // Two tiles of keys, and the four parts of each score.
        let shared_bytes = 2 * keys * row_bytes(key_width) + 4 * queries * keys * 4;
        Some(Self {
            kernel: Kernel("latent_attention", name?, None),
            threads: 8 * keys,
            queries,
            keys,
            slices: 1,
            per_row: Self::per_row(op, path, queries),
            splits: 1,
            shared_bytes,
        })
    }

    /// For decode where a key head's queries fit one warp: then the warps share out the keys.
    fn spread(op: &Attention, path: &Path) -> Option<Self> {
        let (spec, key_width) = (op.spec, op.q.width / op.spec.heads);
        let (queries, keys) = (16, 64);
        let name = match key_width {
            _ if path.bulk || spec.heads / spec.kv_heads > queries => None,
            _ if spec.value_width != key_width => None,
            64 => Some("spread_attention_64"),
            128 => Some("spread_attention_128"),
            256 => Some("spread_attention_256"),
            _ => None,
        };
        Some(Self {
            kernel: Kernel("spread_attention", name?, None),
            threads: 128,
            queries,
            keys,
            slices: 1,
            per_row: 1,
            splits: 1,
            shared_bytes: (2 * keys + queries) * row_bytes(key_width),
        })
    }

    fn flash(op: &Attention, path: &Path) -> Option<Self> {
        let (key_width, group) = (op.q.width / op.spec.heads, op.spec.heads / op.spec.kv_heads);
        if !key_width.is_multiple_of(16) {
            return None;
        }
        let kernels = [
            ("flash_attention_256", 256, 32),
            ("flash_attention_128", 128, 64),
            ("flash_attention_64", 64, 64),
        ];
        let (name, slice, keys) =
            kernels.into_iter().find(|kernel| op.spec.value_width.is_multiple_of(kernel.1))?;
        let shared =
            |queries: usize| keys * row_bytes(slice) + (keys + queries) * row_bytes(key_width);
        let most = if Self::per_row(op, path, 64) == 0 { 64 } else { group.next_multiple_of(16) };
        let queries = [64, 32, 16]
            .into_iter()
            .find(|&n| n <= most && shared(n) <= path.traits.shared_bytes())?;
        Some(Self {
            kernel: Kernel("flash_attention", name, None),
            threads: 128,
            queries,
            keys,
            slices: op.spec.value_width / slice,
            per_row: Self::per_row(op, path, queries),
            splits: 1,
            shared_bytes: shared(queries),
        })
    }
}

/// Of a tile in shared memory.
fn row_bytes(width: usize) -> usize {
    2 * width + TILE_ROW_PADDING as usize
}

/// Decode's partial sums and their weights.
pub fn temporaries(plan: &Plan, op: &Attention, path: &Path) -> [usize; 2] {
    let parts = if path.bulk {
        0
    } else {
        path.max_rows() * op.spec.heads * Tiling::new(plan, op, path).splits
    };
    [parts * op.spec.value_width * 4, parts * 8]
}

impl Encoder<'_> {
    pub(super) fn cache(&self, id: StateId) -> Cache {
        let (state, shape) = (self.plan.state(id), &self.resident.shape);
        let format = match state.format(shape.kv) {
            KvFormat::F32 => KV_F32,
            KvFormat::F16 => KV_F16,
            KvFormat::Fp8 => KV_FP8,
            KvFormat::Q8 => KV_Q8,
            KvFormat::Q4 => KV_Q4,
        };
        Cache {
            data: self.resident.state(id),
            format: format as i32,
            rows: state.rows(shape) as i32,
            row_bytes: state.row_bytes(shape) as i32,
            width: state.width() as i32,
        }
    }

    fn transform(&self, item: &HeadTransform) -> Transform {
        let mut transform = Transform {
            body: self.strided(item.x.body),
            tail: item.x.tail.map(|tail| self.strided(tail)).unwrap_or_default(),
            shift: self.resident.weight(item.spec.shift),
            stride: item.to.stride(self.plan) as i32,
            heads: item.x.body.heads as i32,
            width: item.spec.width as i32,
            spread: item.spec.spread.into(),
            ..Transform::default()
        };
        match item.to {
            Destination::Value(out) => transform.out = self.floats(out),
            Destination::Cache(cache) => transform.cache = self.cache(cache),
        }
        if let Some(rms) = item.spec.rms {
            (transform.normalize, transform.eps) = (1, rms.eps);
            transform.weight = self.resident.weight(rms.weight);
        }
        if let Some(rope) = item.spec.rope {
            transform.turns = self.resident.weight(rope.turns);
            (transform.pairs, transform.first_channel) = (rope.pairs as i32, rope.first as i32);
            (transform.neox, transform.magnitude) =
                ((rope.pairing == Pairing::Neox).into(), rope.magnitude);
        }
        if let Some(rounding) = item.spec.rounding {
            transform.rounding = HeadRounding {
                channels: rounding.channels as i32,
                hadamard: rounding.hadamard.into(),
                block: rounding.block as i32,
                least_peak: rounding.least_peak,
                largest: rounding.largest,
                least_normal: rounding.least_normal,
                epsilon: rounding.epsilon,
            };
        }
        transform
    }

    pub(super) fn heads(&mut self, items: &[HeadTransform]) -> Result<()> {
        let mut argument = HeadsArgs { control: self.control(), ..HeadsArgs::default() };
        for (index, item) in items.iter().enumerate() {
            argument.items[index] = self.transform(item);
            argument.total_heads += argument.items[index].heads;
            argument.warp_floats = argument.warp_floats.max(warp_floats(item) as i32);
        }
        let warps = HEADS_WARPS as usize;
        let size = blocks(self.rows, (argument.total_heads as usize).div_ceil(warps), 32 * warps);
        let size = Dimensions { shared_bytes: warps * argument.warp_floats as usize * 4, ..size };
        self.launch(Kernel("heads", "transform_heads", None), size, &argument)
    }

    pub(super) fn attention(&mut self, index: usize, op: &Attention) -> Result<()> {
        let (spec, tiling, bulk) =
            (op.spec, Tiling::new(self.plan, op, self.path()), self.path().bulk);
        let [partial_sums, partial_weights] =
            if bulk { [0, 0] } else { self.scratch.temporaries(index) };
        let argument = AttentionArgs {
            control: self.control(),
            q: self.floats(op.q),
            keys: self.cache(spec.keys),
            values: self.cache(spec.values),
            sinks: self.resident.weight(spec.sinks),
            rows: self.rows as i32,
            heads: spec.heads as i32,
            kv_heads: spec.kv_heads as i32,
            key_width: (op.q.width / spec.heads) as i32,
            value_width: spec.value_width as i32,
            window: spec.window.map_or(0, |window| window.min(self.resident.shape.context)) as i32,
            whole_step: op.whole_step.into(),
            scale: spec.scale,
            by_distance: self.floats(op.by_distance),
            extent: op.by_distance.map_or(0, |table| table.width / spec.heads) as i32,
            pooled: op.sparsity.pooled.map_or(0, |pooled| self.resident.state(pooled)),
            stride: op.sparsity.pooled.map_or(1, |pooled| self.plan.state(pooled).stride()) as i32,
            picks: op.sparsity.selection.map(|picks| self.picks(picks)).unwrap_or_default(),
            tile_queries: tiling.queries as i32,
            tiles_per_row: tiling.per_row as i32,
            tile_keys: tiling.keys as i32,
            splits: tiling.splits as i32,
            partial_sums,
            partial_weights,
            out: self.scratch.output(op.out),
        };
        let tiles = match tiling.per_row {
            0 => (self.rows * spec.heads / spec.kv_heads).div_ceil(tiling.queries),
            per_row => self.rows * per_row,
        };
        let grid = [tiles, spec.kv_heads * tiling.slices, tiling.splits];
        self.launch(
            tiling.kernel,
            Dimensions { grid, threads: tiling.threads, shared_bytes: tiling.shared_bytes },
            &argument,
        )?;
        if bulk {
            return Ok(());
        }
        let size = blocks(self.rows, op.out.width.div_ceil(128), 256);
        self.launch(Kernel("attention", "merge_attention", None), size, &argument)
    }
}
