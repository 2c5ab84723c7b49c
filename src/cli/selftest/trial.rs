//! Runs one case on both back ends, and compares them.

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs, process};

use super::lab::{Case, Lab, TOKENS};
use crate::backend::cpu::{self, Cpu};
use crate::backend::cuda::{self, Cuda, Gpu};
use crate::backend::single::{Backend, Single, Step};
use crate::backend::{Profile, Wanted};
use crate::error::{Context, Result, ensure};
use crate::experts::{self, Catalog, Store, Usage};
use crate::formats::Format;
use crate::gguf::{Gguf, Layout, Metadata};
use crate::plan::{DECODE_ROWS, Plan, StateShape};
use crate::util::Rng;

/// For the positions that only fill the caches.
const FILL_ROWS: usize = 512;
/// How many of the likeliest ids are asked for.
const BEST: usize = 3;

/// The experts' file, which is removed with this.
struct Scrap(PathBuf);

impl Drop for Scrap {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn write_banks(lab: &mut Lab) -> Result<Scrap> {
    let (infos, data): (Vec<_>, Vec<_>) = std::mem::take(&mut lab.stored).into_iter().unzip();
    let layout = Layout::new(&Metadata::default(), infos)?;
    let matrices = lab.plan.banks.iter_mut().flat_map(|bank| &mut bank.matrices);
    matrices.zip(&layout.tensors).for_each(|(matrix, info)| matrix.offset = info.offset);
    let path = env::temp_dir().join(format!(
        "pulsar-selftest-{}-{:x}.gguf",
        process::id(),
        Rng::fresh_seed()
    ));
    let scrap = Scrap(path);
    fs::write(&scrap.0, layout.assemble(data))
        .context(|| format!("cannot write {}", scrap.0.display()))?;
    Ok(scrap)
}

struct Trial<'a> {
    case: &'a Case,
    plan: Arc<Plan>,
    gguf: Gguf,
    shape: StateShape,
    _file: Scrap,
}

/// How fast a GPU multiplies one row by a matrix that is far larger than its L2 cache.
pub fn product_bytes_per_s(format: Format, gpu: usize) -> Result<f64> {
    const COLS: usize = 4096;
    let case = Case::new(format.name(), [0.0; 2], move |lab| {
        let rows = ((256 << 20) / format.bytes(COLS)).next_multiple_of(32);
        let (x, matrix) = (lab.input(COLS), lab.matrix(format, COLS, rows));
        let y = lab.plan.matmul(x, matrix);
        lab.plan.take(y.part(0..32))
    });
    let case = Case { steps: &[1; 8], ..case };
    let (trial, mut gpu) = (Trial::new(&case)?, Gpu::open(gpu)?);
    // Or some of the weights would be read before the clock starts.
    gpu.traits.early_starts = false;
    let options = cuda::Options { profile: true, ..trial.resident(1) };
    let mut backend =
        Cuda::new(vec![gpu], &trial.gguf, Arc::clone(&trial.plan), trial.store(0)?, &options)?;
    trial.rows(&mut backend)?;
    Ok(backend.profile().and_then(Profile::heaviest_bytes_per_s).expect("it was profiled"))
}

/// Says how close the back ends were, or fails.
pub fn run(case: &Case, gpu: usize, threads: usize) -> Result<String> {
    let trial = Trial::new(case)?;
    let options = cpu::Options { shape: trial.shape, threads, profile: false };
    let cpu = Cpu::new(&trial.gguf, Arc::clone(&trial.plan), trial.store(usize::MAX)?, options)?;
    let want = trial.rows(&mut Single::new(cpu, &trial.plan, trial.shape)?)?;
    let resident = trial.resident(threads);
    let on_gpu = |store: Store, options: &cuda::Options| {
        trial.rows(&mut Cuda::new(
            vec![Gpu::open(gpu)?],
            &trial.gguf,
            Arc::clone(&trial.plan),
            store,
            options,
        )?)
    };
    let got = on_gpu(trial.store(0)?, &resident)?;
    let [decode, prefill] = trial.compare(&got, &want)?;

    if !trial.plan.banks.is_empty() {
        let store = trial.store(usize::MAX)?;
        let usage = Arc::clone(store.usage());
        let moved = on_gpu(store, &cuda::Options { cache_bytes: 0, lane: Some(true), ..resident })?;
        ensure!(moved == got, "bits change when experts come through the mailbox and the CPU lane");
        let integer =
            trial.plan.banks[0].matrices.iter().all(|matrix| matrix.format.is_quantized());
        ensure!(usage.mailbox_misses.get() > 0, "the mailbox was never used");
        ensure!(!integer || usage.lane_experts.get() > 0, "the CPU lane was never used");
    }
    Ok(format!("decode {decode:.1e}, prefill {prefill:.1e}"))
}

impl<'a> Trial<'a> {
    fn new(case: &'a Case) -> Result<Self> {
        let mut lab = Lab::record(case);
        let file = write_banks(&mut lab)?;
        let batch = case.steps.iter().fold(case.depth.min(FILL_ROWS), |most, &rows| most.max(rows));
        let context = case.depth + case.steps.iter().sum::<usize>();
        let shape = StateShape::single(context, batch, case.kv);
        Ok(Self { case, plan: Arc::new(lab.plan), gguf: Gguf::open(&file.0)?, shape, _file: file })
    }

    fn resident(&self, threads: usize) -> cuda::Options {
        cuda::Options {
            shape: self.shape,
            dense_vram_bytes: usize::MAX,
            cache_bytes: usize::MAX,
            in_place: false,
            split: cuda::Split::default(),
            threads,
            lane: Some(false),
            mailbox: true,
            profile: false,
        }
    }

    fn store(&self, cache_bytes: usize) -> Result<Store> {
        let catalog = Catalog::new(&self.plan.banks);
        let usage = Arc::new(Usage::new(&catalog));
        let options =
            experts::Options { cache_bytes, io: experts::Io::Buffered, ..Default::default() };
        Store::new(catalog, self.gguf.shards(), options, usage)
    }

    /// The result of each row that is compared.
    fn rows(&self, backend: &mut impl Backend) -> Result<Vec<Vec<f32>>> {
        let mut rng = Rng::new(2);
        let tokens: Vec<u32> = (0..self.shape.context).map(|_| rng.below(TOKENS) as u32).collect();
        for (index, tokens) in tokens[..self.case.depth].chunks(FILL_ROWS).enumerate() {
            backend.run(Step { tokens, position: index * FILL_ROWS, wanted: Wanted::None })?;
        }
        let mut results = Vec::new();
        for (index, &rows) in self.case.steps.iter().enumerate() {
            let position = self.case.depth + results.len();
            let tentative = rows <= DECODE_ROWS && index % 2 == 1;
            let wanted = if tentative { Wanted::Tentative } else { Wanted::All };
            backend.run(Step { tokens: &tokens[position..][..rows], position, wanted })?;
            for row in 0..rows {
                results.push(backend.logits(row)?.to_vec());
            }
            check_best(backend, rows - 1)?;
            if tentative {
                backend.keep(rows)?;
            }
        }
        Ok(results)
    }

    /// The worst relative error of a decode row, and of a prefill row.
    fn compare(&self, got: &[Vec<f32>], want: &[Vec<f32>]) -> Result<[f32; 2]> {
        let kinds =
            self.case.steps.iter().flat_map(|&rows| vec![usize::from(rows > DECODE_ROWS); rows]);
        let mut worst = [0.0f32; 2];
        for (index, ((got, want), kind)) in got.iter().zip(want).zip(kinds).enumerate() {
            let distance: f32 = got.iter().zip(want).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (distance / want.iter().map(|b| b * b).sum::<f32>()).sqrt();
            let limit = self.case.limits[kind];
            // Written so that NaN fails.
            let close = error <= limit;
            ensure!(close, "row {index} is off by {error:.1e}, and the limit is {limit:.0e}");
            worst[kind] = worst[kind].max(error);
        }
        Ok(worst)
    }
}

/// The back end's own choice of the likeliest ids, against a sort of its logits.
fn check_best(backend: &mut impl Backend, row: usize) -> Result<()> {
    let logits = backend.logits(row)?;
    let limit = logits.len() - logits.len() / 7;
    let mut sorted: Vec<(u32, f32)> = (0..).zip(logits[..limit].iter().copied()).collect();
    sorted.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)));
    for count in [1, BEST.min(limit)] {
        let mut best = vec![(0, 0.0); count];
        backend.best(row, limit, &mut best)?;
        ensure!(best == sorted[..count], "the best ids are {best:?}, not {:?}", &sorted[..count]);
    }
    Ok(())
}
