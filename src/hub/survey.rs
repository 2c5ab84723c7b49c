//! The quantizations that a name can mean, and their plans, from headers alone.

use std::path::PathBuf;

use super::cache::{Cache, Cached};
use super::choice::Row;
use super::headers::Headers;
use super::listing::{File, Listing};
use super::quant::Quant;
use super::{Name, convert};
use crate::engine::{Hardware, Model, Options};
use crate::error::{Error, Result, note};

/// Publishers have about thirty, and each header can take megabytes.
const MAX_QUANTS: usize = 200;

pub struct Survey {
    pub rows: Vec<Row>,
    /// The first shard of each row, or its stand-in.
    paths: Vec<PathBuf>,
    _stand_ins: Option<super::headers::Folder>,
}

impl Survey {
    /// Of the hub, or of the cache if the hub cannot be asked.
    pub fn new(name: &Name, hardware: &Hardware, options: &Options) -> Result<Self> {
        let cache = Cache::of(name)?;
        let listing = match (Listing::fetch(&name.repository), cached(name, &cache)) {
            (Ok(listing), _) => listing,
            (Err(error), cached) if cached.is_empty() => return Err(error),
            (Err(error), cached) => {
                note_fallback(&error);
                return Ok(Self::of_cached(&cached, hardware, options));
            }
        };
        let headers = Headers::new(&listing, &cache)?;
        let quants = match offered(name, &listing)? {
            Some(quants) => headers.fetch(&shards(&quants)).map(|()| quants)?,
            None => vec![convert::outline(name, &listing, &headers)?.0],
        };
        let rows = rows(&quants, &headers, hardware, options);
        let paths = quants.iter().map(|quant| headers.folder.join(&quant.shards[0].path)).collect();
        Ok(Self { rows, paths, _stand_ins: Some(headers.temporary) })
    }

    pub(super) fn of_cached(cached: &[Cached], hardware: &Hardware, options: &Options) -> Self {
        let row = |it: &Cached| {
            Row::new(it.quant.clone(), Model::open_header(&it.path()), hardware, options)
        };
        let paths = cached.iter().map(Cached::path).collect();
        Self { rows: cached.iter().map(row).collect(), paths, _stand_ins: None }
    }

    pub fn open(&self, row: usize) -> Result<Model> {
        Model::open_header(&self.paths[row])
    }
}

pub(super) fn shards(quants: &[Quant]) -> Vec<&File> {
    quants.iter().flat_map(|quant| &quant.shards).collect()
}

/// Their headers must have been fetched.
pub(super) fn rows(
    quants: &[Quant],
    headers: &Headers,
    hardware: &Hardware,
    options: &Options,
) -> Vec<Row> {
    let row = |quant: &Quant| Row {
        fits_disk: hardware.is_described || headers.fits_disk(&quant.shards),
        ..Row::new(quant.clone(), headers.open(&quant.shards[0].path), hardware, options)
    };
    quants.iter().map(row).collect()
}

pub(super) fn note_fallback(error: &Error) {
    if !super::settings::is_offline() {
        note!("note: using what is in the cache: {}", error.cause());
    }
}

/// The whole models in the cache that the name can mean.
pub(super) fn cached(name: &Name, cache: &Cache) -> Vec<Cached> {
    let mut models = cache.models();
    if let Some(tag) = &name.tag {
        let matching = Quant::matching(models.iter().map(|it| it.quant.clone()).collect(), tag);
        models.retain(|model| matches!(&matching[..], [only] if only.stem == model.quant.stem));
    }
    models
}

/// The GGUF models on the hub that the name can mean, or `None` if it means safetensors.
pub(super) fn offered(name: &Name, listing: &Listing) -> Result<Option<Vec<Quant>>> {
    let (repository, all) = (&name.repository, Quant::group(&listing.files));
    let tags = |quants: &[Quant]| {
        Vec::from_iter(quants.iter().map(|it| &*it.tag).take(MAX_QUANTS)).join(", ")
    };
    let refuse = |cause: String, cure: String| Err(Error::new(cause).cure(cure));
    if all.is_empty() {
        return match &name.tag {
            _ if !convert::is_checkpoint(&listing.files) => refuse(
                format!("{repository} has neither GGUF files nor a safetensors model"),
                format!("look for a GGUF repository of {}", name.model()),
            ),
            Some(tag) if !tag.eq_ignore_ascii_case(convert::TAG) => refuse(
                format!(
                    "{repository} has only safetensors, which become {}, not {tag}",
                    convert::TAG
                ),
                "leave the tag out; pulsar quant makes other types".into(),
            ),
            _ => Ok(None),
        };
    }
    let mut quants = name.tag.as_ref().map_or(all.clone(), |tag| Quant::matching(all.clone(), tag));
    if quants.iter().any(|quant| quant.is_whole) {
        quants.retain(|quant| quant.is_whole);
    }
    match (&name.tag, &quants[..]) {
        (tag, []) => refuse(
            format!("{repository} has no {}", tag.as_deref().unwrap_or_default()),
            format!("it has {}", tags(&all)),
        ),
        (_, [first, ..]) if !first.is_whole => refuse(
            format!("shards of {repository}:{} are missing on the hub", first.tag),
            "its upload may be under way: try later, or name another quantization".into(),
        ),
        (Some(_), [_, _, ..]) => refuse(
            format!("{name} can mean several models"),
            format!("name one of {}", tags(&quants)),
        ),
        _ if quants.len() > MAX_QUANTS => refuse(
            format!("{repository} has over {MAX_QUANTS} models"),
            format!("name one, as in {repository}:{}", quants[0].tag),
        ),
        _ => Ok(Some(quants)),
    }
}
