//! Measures an importance matrix by running a text through the model.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::rc::Rc;

use super::{COUNTS_SUFFIX, SUMS_SUFFIX};
use crate::backend::Wanted;
use crate::backend::cpu::Sample;
use crate::engine::Engine;
use crate::error::{Result, ensure};
use crate::formats::Format;
use crate::gguf::{Layout, Metadata, Strings, TensorInfo};
use crate::util::Progress;

/// What has gone into one tensor's matrices.
struct Tally {
    cols: usize,
    /// Of squared inputs, `cols` for each matrix.
    sums: Vec<f32>,
    counts: Vec<u32>,
}

pub struct Collected {
    tallies: BTreeMap<String, Tally>,
    chunks: usize,
    chunk_tokens: usize,
}

impl Collected {
    /// Runs each chunk as a sequence of its own. The engine must be on the CPU. It is dropped,
    /// since its cache holds the memory that writing a giant model's matrix takes.
    pub fn new(mut engine: Engine, chunks: &[Vec<u32>]) -> Result<Self> {
        let tallies = Rc::new(RefCell::new(BTreeMap::new()));
        let observed = Rc::clone(&tallies);
        engine
            .backend()
            .observe(Box::new(move |sample| add(&mut observed.borrow_mut(), &sample)))?;

        let mut progress = Progress::count("collecting", chunks.len() as u64, "chunks");
        for (index, chunk) in chunks.iter().enumerate() {
            engine.clear()?;
            for tokens in chunk.chunks(engine.batch()) {
                engine.forward(tokens, Wanted::None)?;
            }
            progress.update(index as u64 + 1);
        }
        let mut tallies = tallies.take();
        // The plan may also multiply by matrices that it derived, which no quantizer sees.
        tallies.retain(|name, tally| {
            let stored = engine.model.gguf.tensor(name);
            stored.is_some_and(|tensor| tensor.dims[0] * tensor.dims[2] == tally.sums.len())
        });
        for (name, tally) in &tallies {
            let finite = tally.sums.iter().all(|sum| sum.is_finite());
            ensure!(finite, "the inputs of {name} are not finite, so the model is damaged");
        }
        let chunk_tokens = chunks.first().map_or(0, Vec::len);
        Ok(Self { tallies, chunks: chunks.len(), chunk_tokens })
    }

    /// Each layer with experts that no token went to, and those experts, in layer order.
    pub fn unseen_experts(&self) -> Vec<(usize, Vec<usize>)> {
        let unseen_in = |(name, tally): (&String, &Tally)| {
            let layer = name.strip_prefix("blk.")?.strip_suffix(".ffn_down_exps.weight")?;
            let experts = (0..tally.counts.len()).filter(|&expert| tally.counts[expert] == 0);
            Some((layer.parse().ok()?, experts.collect::<Vec<_>>()))
        };
        let mut unseen: Vec<_> = self.tallies.iter().filter_map(unseen_in).collect();
        unseen.retain(|(_, experts)| !experts.is_empty());
        unseen.sort();
        unseen
    }

    pub fn write_gguf(&self, dataset: &str, out: &mut impl Write) -> Result<()> {
        let mut metadata = Metadata::default();
        metadata.set("general.type", "imatrix");
        metadata.set("imatrix.datasets", Strings::from_iter([dataset]));
        metadata.set("imatrix.chunk_count", self.chunks as u32);
        metadata.set("imatrix.chunk_size", self.chunk_tokens as u32);
        let (mut tensors, mut data) = (Vec::new(), Vec::new());
        for (name, Tally { cols, sums, counts }) in &self.tallies {
            for (suffix, cols) in [(SUMS_SUFFIX, *cols), (COUNTS_SUFFIX, 1)] {
                let name = format!("{name}{suffix}");
                tensors.push(TensorInfo::new(&name, Format::F32, &[cols, counts.len()])?);
            }
            data.push(to_bytes(sums.iter().copied()));
            data.push(to_bytes(counts.iter().map(|&count| count as f32)));
        }
        Ok(out.write_all(&Layout::new(&metadata, tensors)?.assemble(data))?)
    }

    /// The older `.dat` form, which has no counts: an unseen expert gets 1 throughout.
    pub fn write_legacy(&self, dataset: &str, out: &mut impl Write) -> Result<()> {
        let number = |number: usize| (number as u32).to_le_bytes();
        out.write_all(&number(self.tallies.len()))?;
        for (name, Tally { cols, sums, counts }) in &self.tallies {
            let means = sums.iter().enumerate().map(|(index, sum)| match counts[index / cols] {
                0 => 1.0,
                count => sum / count as f32,
            });
            let (name_len, calls, values) = (number(name.len()), number(1), number(sums.len()));
            out.write_all(
                &[&name_len, name.as_bytes(), &calls, &values, &to_bytes(means)].concat(),
            )?;
        }
        let (chunks, dataset_len) = (number(self.chunks), number(dataset.len()));
        Ok(out.write_all(&[&chunks, &dataset_len, dataset.as_bytes()].concat())?)
    }
}

fn add(tallies: &mut BTreeMap<String, Tally>, sample: &Sample) {
    let &Sample { tensor, matrix, matrices, input } = sample;
    let cols = input.len();
    let tally = match tallies.get_mut(tensor) {
        Some(tally) => tally,
        None => {
            let (sums, counts) = (vec![0.0; cols * matrices], vec![0; matrices]);
            tallies.entry(tensor.into()).or_insert(Tally { cols, sums, counts })
        }
    };
    tally.counts[matrix] += 1;
    for (sum, x) in tally.sums[matrix * cols..].iter_mut().zip(input) {
        *sum += x * x;
    }
}

fn to_bytes(values: impl Iterator<Item = f32>) -> Vec<u8> {
    values.flat_map(f32::to_le_bytes).collect()
}
