//! From a name to the path of a model that is ready to run.

use std::path::PathBuf;

use super::beside::projector_for;
use super::cache::{Cache, Cached, files_in};
use super::choice::{Row, choose};
use super::headers::Headers;
use super::listing::{File, Listing};
use super::quant::Quant;
use super::survey::{self, Survey};
use super::{Name, convert, download};
use crate::engine::{Hardware, Options};
use crate::error::{Context, Result, note};
use crate::util::Size;

/// Asks the hub only if the model is not here. `options` are those that it is to run with.
pub fn find_or_pull(name: &Name, options: &Options) -> Result<PathBuf> {
    let pull = Pull { name, cache: Cache::of(name)?, options };
    pull.find()?.map_or_else(|| pull.update(), Ok).map(|model| pull.ready(&model))
}

/// Fetches what the newest revision has and the cache lacks.
pub fn pull(name: &Name, options: &Options) -> Result<PathBuf> {
    let pull = Pull { name, cache: Cache::of(name)?, options };
    pull.update().map(|model| pull.ready(&model))
}

struct Pull<'a> {
    name: &'a Name,
    cache: Cache,
    options: &'a Options,
}

impl Pull<'_> {
    fn ready(&self, model: &Cached) -> PathBuf {
        self.cache.inherit_census(model);
        model.path()
    }

    fn find(&self) -> Result<Option<Cached>> {
        let mut cached = survey::cached(self.name, &self.cache);
        for model in cached.iter().filter(|model| convert::is_outdated(model)) {
            if let Err(error) = convert::run_unlisted(self.name, &self.cache, &model.snapshot) {
                note!("warning: using a conversion that lacks the newer settings: {error}");
            }
        }
        if cached.len() > 1 {
            let rows = Survey::of_cached(&cached, &self.hardware()?, self.options).rows;
            return Ok(Some(cached.swap_remove(self.choose(&rows, " of those that are here")?)));
        }
        Ok(cached.pop())
    }

    fn hardware(&self) -> Result<Hardware> {
        Hardware::here(self.options).map(|hardware| hardware.with_drive_of(&self.cache.root))
    }

    fn choose(&self, rows: &[Row], among: &str) -> Result<usize> {
        let choice = choose(rows).context(|| format!("nothing in {} would run", self.name))?;
        let quant = &rows[choice.row].quant;
        note!("taking {} ({}){among}: {}", quant.tag, Size(quant.bytes()), choice.reason);
        note!("  pulsar plan -m {} compares them all", self.name);
        Ok(choice.row)
    }

    fn update(&self) -> Result<Cached> {
        let listing = match Listing::fetch(&self.name.repository) {
            Ok(listing) => listing,
            Err(error) => {
                let found = self.find()?.map(Ok).or_else(|| self.convert_cached());
                return found.inspect(|_| survey::note_fallback(&error)).unwrap_or(Err(error));
            }
        };
        match survey::offered(self.name, &listing)? {
            Some(quants) => self.fetch_gguf(&listing, quants),
            None => self.fetch_checkpoint(&listing),
        }
    }

    fn convert_cached(&self) -> Option<Result<Cached>> {
        let is_wanted =
            self.name.tag.as_ref().is_none_or(|tag| tag.eq_ignore_ascii_case(convert::TAG));
        let mut snapshots = self.cache.snapshots().into_iter().filter(|_| is_wanted);
        let snapshot = snapshots.find(|snapshot| convert::is_checkpoint(&files_in(snapshot)))?;
        if !snapshot.join("tokenizer_config.json").exists() {
            note!(
                "warning: the cache has no tokenizer_config.json, so the chat template may be wrong"
            );
            note!("  once the hub can be reached, pulsar pull {} mends that", self.name);
        }
        Some(convert::run_unlisted(self.name, &self.cache, &snapshot))
    }

    fn fetch_gguf(&self, listing: &Listing, mut quants: Vec<Quant>) -> Result<Cached> {
        // Free memory differs from day to day, which must not start a second download.
        let (here, mut among) = (self.cache.quants(), "");
        let is_begun = |quant: &Quant| {
            here.iter().any(|cached| cached.quant.stem == quant.stem)
                || quant.shards.iter().any(|shard| self.cache.partial(shard).exists())
        };
        if quants.len() > 1 && quants.iter().any(is_begun) {
            quants.retain(is_begun);
            among = " of those that are here";
            if let [only] = &quants[..] {
                note!(
                    "taking {}, which is here already or in part; name another to get that",
                    only.tag
                );
            }
        }
        let headers = Headers::new(listing, &self.cache)?;
        headers.fetch(&survey::shards(&quants))?;
        let row = match &quants[..] {
            [only] => headers.open(&only.shards[0].path).map(|_| 0)?,
            _ => self
                .choose(&survey::rows(&quants, &headers, &self.hardware()?, self.options), among)?,
        };
        drop(headers);
        let quant = quants.swap_remove(row);
        // The model comes last, so that where it is whole, so is the rest.
        let projector = projector_for(&quant.shards[0].path, &listing.files);
        let files = Vec::from_iter(projector.into_iter().chain(&quant.shards));
        self.fetch(listing, &files, 0)?;
        Ok(Cached { snapshot: self.cache.snapshot(&listing.commit), quant })
    }

    fn fetch_checkpoint(&self, listing: &Listing) -> Result<Cached> {
        self.fetch(listing, &convert::settings(listing), 0)?;
        let headers = Headers::new(listing, &self.cache)?;
        let (quant, weights) = convert::outline(self.name, listing, &headers)?;
        headers.open(&quant.shards[0].path)?;
        drop(headers);
        let snapshot = self.cache.snapshot(&listing.commit);
        self.fetch(listing, &weights, convert::needed_bytes(&snapshot, &quant))?;
        convert::run(self.name, &self.cache, &snapshot)
    }

    /// Makes sure of the space for the files, and for `later_bytes` more.
    fn fetch(&self, listing: &Listing, files: &[&File], later_bytes: u64) -> Result<()> {
        let needed = files.iter().map(|file| self.cache.needed_bytes(&listing.commit, file));
        self.cache.check_space(self.name, needed.fold(later_bytes, u64::saturating_add))?;
        download::fetch(listing, &self.cache, files)
    }
}
