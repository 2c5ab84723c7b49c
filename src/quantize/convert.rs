//! A conversion's settings, and the format and place that they give each tensor.

use std::path::{Path, PathBuf};

use super::draft::Draft;
use super::imatrix::Imatrix;
use super::journal::Journal;
use super::output::{Output, refuse_overwriting};
use super::recipe::{Fallbacks, label};
use super::run::Run;
use super::source::Source;
use super::transcode::MAX_ROW_WEIGHTS;
use super::{Fetcher, Recipe};
use crate::error::{Error, Result, ensure, note};
use crate::formats::Format;
use crate::gguf::TensorInfo;

pub struct Conversion {
    pub input: PathBuf,
    pub recipe: Recipe,
    pub imatrix: Option<Imatrix>,
    pub allow_requantize: bool,
    pub fetcher: Option<Fetcher>,
    pub delete_shards: bool,
    pub threads: usize,
}

impl Conversion {
    /// The tensors that would be written and the size of the file, as far as the shards on disk
    /// tell. Fetches and writes nothing.
    pub fn dry_run(&self) -> Result<(Vec<TensorInfo>, u64)> {
        let source = Source::open(&self.input)?;
        let (mut draft, data_start) = self.outline(&source)?;
        self.survey(&source, 0, &mut draft, |index| !source.files[index].exists())?;
        self.warn_of_idle_settings(draft.tensors());
        let (known, count) = (draft.tensors().len(), draft.tensor_count);
        if known < count {
            note!("warning: shards are missing, so this covers only {known} of {count} tensors");
        }
        Ok((draft.tensors().into(), data_start + draft.data_bytes()))
    }

    /// Writes `path`, or finishes what an earlier run began. Returns its size.
    pub fn run(&self, path: &Path) -> Result<u64> {
        let source = Source::open(&self.input)?;
        let inputs = source.inputs().chain(self.imatrix.as_ref().map(Imatrix::path));
        for written in [path, &Output::partial_path(path), &Journal::path(path)] {
            refuse_overwriting(written, inputs.clone())?;
        }
        Run::convert(self, &source, path)
    }

    /// The output as far as it is known at the start, and where its data begins.
    pub(super) fn outline(&self, source: &Source) -> Result<(Draft, u64)> {
        let (metadata, tensors, tensor_count) = source.outline()?;
        let mut draft = Draft::new(&metadata, tensor_count)?;
        label(&mut draft.metadata, self.recipe.main_format());
        self.place(&tensors, &mut draft)?;
        let data_start = draft.data_start()?;
        Ok((draft, data_start))
    }

    /// Checks and places the files from `first` up to one that `is_awaited`, so that a fault in
    /// any of them shows before work starts or a shard is deleted.
    pub(super) fn survey(
        &self,
        source: &Source,
        first: usize,
        draft: &mut Draft,
        is_awaited: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let mut tensors = Vec::new();
        for index in (first..source.files.len()).take_while(|&index| !is_awaited(index)) {
            tensors.extend(source.part(index)?.pieces.into_iter().map(|piece| piece.tensor));
        }
        self.place(&tensors, draft)
    }

    /// Gives each tensor that is new to the draft its format and place.
    pub(super) fn place<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a TensorInfo>,
        draft: &mut Draft,
    ) -> Result<()> {
        let mut fallbacks = Fallbacks::default();
        for stored in tensors {
            let name = &stored.name;
            match draft.tensor(name) {
                Some(placed) => ensure!(placed.dims == stored.dims, "tensor {name} has two shapes"),
                None => {
                    let format = self.format_of(stored, &mut fallbacks)?;
                    draft.push(TensorInfo::new(name, format, stored.shape())?)?;
                }
            }
        }
        fallbacks.warn();
        Ok(())
    }

    fn format_of(&self, stored: &TensorInfo, fallbacks: &mut Fallbacks) -> Result<Format> {
        let TensorInfo { name, format, dims: [cols, ..], .. } = stored;
        ensure!(*cols <= MAX_ROW_WEIGHTS, "tensor {name} has rows of over {MAX_ROW_WEIGHTS}");
        if format.is_quantized() && !self.allow_requantize {
            let error = Error::new(format!("the input is already quantized: {name} is {format}"));
            return Err(error.cure(
                "start from the f16 or bf16 model, or accept the loss with --allow-requantize",
            ));
        }
        if *format == Format::I32 {
            return Ok(Format::I32);
        }
        let chosen = self.recipe.choose(name, stored.shape(), fallbacks);
        if let Some(imatrix) = self.imatrix.as_ref().filter(|_| chosen.is_quantized())
            && !imatrix.covers(stored)?
            && chosen == Format::Iq2Xxs
        {
            fallbacks.add(name, Format::Q2K, "iq2_xxs needs an entry in the importance matrix");
            return Ok(Format::Q2K);
        }
        Ok(chosen)
    }

    pub(super) fn warn_of_idle_settings(&self, tensors: &[TensorInfo]) {
        for rule in &self.recipe.rules {
            if !tensors.iter().any(|tensor| tensor.name.contains(&rule.pattern)) {
                note!("warning: --map {}={} matches no tensor", rule.pattern, rule.format);
            }
        }
        if let Some(imatrix) = &self.imatrix
            && !tensors.iter().any(|tensor| imatrix.covers(tensor).unwrap_or(false))
        {
            note!("warning: {} has no entry for any of the tensors", imatrix.path().display());
        }
    }
}
