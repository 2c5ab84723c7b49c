//! A repository that has only safetensors. Its q8_0 GGUF is kept in the snapshot, beside them.

use std::fs;
use std::path::Path;

use super::Name;
use super::cache::{Cache, Cached, files_in};
use super::headers::Headers;
use super::listing::{File, Listing};
use super::quant::Quant;
use crate::error::{Context, Error, Result, note};
use crate::formats::Format;
use crate::quantize::{Conversion, INDEX, Recipe, SETTING_FILES, VISION_FILES};
use crate::sys::files::{is_same_file, with_suffix};
use crate::util::decode_text;

pub const TAG: &str = "Q8_0";
const LACKED: &str = ".lacked";

pub fn is_checkpoint(files: &[File]) -> bool {
    files.iter().any(|file| file.path == "config.json") && files.iter().any(is_weights)
}

pub fn is_weights(file: &File) -> bool {
    file.path.ends_with(".safetensors") && !file.path.contains('/')
}

pub fn settings(listing: &Listing) -> Vec<&File> {
    SETTING_FILES.iter().chain(&VISION_FILES).filter_map(|name| listing.file(name)).collect()
}

/// Some repositories hold their weights twice, under other names. `folder` has the settings.
fn weights<'a>(listing: &'a Listing, folder: &Path) -> Result<Vec<&'a File>> {
    let all = listing.files.iter().filter(|file| is_weights(file));
    if listing.file(INDEX).is_none() {
        return Ok(listing
            .file("model.safetensors")
            .map_or_else(|| all.collect(), |file| vec![file]));
    }
    let index =
        crate::json::parse(&decode_text(fs::read(folder.join(INDEX))?)?).context(|| INDEX)?;
    let names = index["weight_map"].members().iter().filter_map(|(_, name)| name.as_str());
    let names = std::collections::BTreeSet::from_iter(names);
    let listed = |name: &str| {
        let lacks = || Error::new(format!("{} lacks {name:?}", listing.client.repository));
        listing.file(name).filter(|file| is_weights(file)).ok_or_else(lacks)
    };
    names.into_iter().map(listed).collect()
}

fn conversion(folder: &Path) -> Conversion {
    Conversion {
        input: folder.into(),
        recipe: Recipe { rules: Vec::new(), default: Format::Q8_0 },
        imatrix: None,
        allow_requantize: false,
        fetcher: None,
        delete_shards: false,
        threads: std::thread::available_parallelism().map_or(1, usize::from),
    }
}

fn converted(name: &Name, bytes: u64) -> Quant {
    let stem = format!("{}-{TAG}", name.model());
    let file = File { path: format!("{stem}.gguf"), bytes, etag: String::new() };
    Quant { tag: TAG.into(), stem, shards: vec![file], is_whole: true }
}

/// Puts the GGUF's header among the stand-ins. Returns that model, and the weights that it needs.
pub fn outline<'a>(
    name: &Name,
    listing: &'a Listing,
    headers: &Headers,
) -> Result<(Quant, Vec<&'a File>)> {
    headers.fetch(&settings(listing))?;
    let weights = weights(listing, &headers.folder)?;
    if listing.file(INDEX).is_none() {
        headers.fetch(&weights)?;
    }
    let (header, bytes) = conversion(&headers.folder).header().map_err(|error| {
        headers.rename_in(&error).cure(format!("look for a GGUF repository of {}", name.model()))
    })?;
    let quant = converted(name, bytes);
    fs::write(headers.folder.join(&quant.shards[0].path), header)?;
    Ok((quant, weights))
}

/// Converts the snapshot's safetensors, unless that has been done for it or for the same files.
pub fn run(name: &Name, cache: &Cache, snapshot: &Path) -> Result<Cached> {
    let model = Cached { snapshot: snapshot.into(), quant: converted(name, 0) };
    let path = model.path();
    let is_done = || path.exists() && !is_outdated(&model);
    if is_done() {
        return Ok(model);
    }
    let _lock = cache.lock(TAG)?;
    let weights = files_in(snapshot).into_iter().filter(is_weights).map(|file| file.path);
    let sources = Vec::from_iter(weights.chain(SETTING_FILES.map(String::from)));
    let has_same_sources = |other: &Cached| {
        let mut pairs =
            sources.iter().map(|name| [snapshot, &other.snapshot].map(|it| it.join(name)));
        pairs.all(|[a, b]| is_same_file(&a, &b) || !a.exists() && !b.exists())
    };
    let is_twin = |other: &Cached| {
        other.quant.stem == model.quant.stem && has_same_sources(other) && !is_outdated(other)
    };
    // A vision encoder is a second file, which only converting makes.
    let sees = snapshot.join(VISION_FILES[0]).exists();
    let twin = cache.quants().into_iter().find(is_twin).filter(|_| !sees);
    if !is_done() && twin.is_none_or(|twin| fs::hard_link(twin.path(), &path).is_err()) {
        let why = if path.exists() { " again, with settings that it lacked" } else { "" };
        note!("converting {} to q8_0{why}", name.repository);
        conversion(snapshot).run(&path)?;
        let _ = fs::remove_file(with_suffix(&path, LACKED));
    }
    Ok(model)
}

/// [`run`], where the hub has not said which setting files there should be. Lists those that are missing.
pub fn run_unlisted(name: &Name, cache: &Cache, snapshot: &Path) -> Result<Cached> {
    let model = run(name, cache, snapshot)?;
    let mut lacked = [&SETTING_FILES[..], &VISION_FILES].concat();
    lacked.retain(|setting| !snapshot.join(setting).exists());
    let list = with_suffix(&model.path(), LACKED);
    fs::write(&list, lacked.join("\n")).context(|| list.display())?;
    Ok(model)
}

/// Whether a setting file that a conversion lacked has come. A GGUF that was edited since is the user's.
pub fn is_outdated(model: &Cached) -> bool {
    let (path, list) = (model.path(), with_suffix(&model.path(), LACKED));
    let time = |path: &Path| fs::metadata(path).and_then(|about| about.modified()).ok();
    let has_come = |setting: &str| model.snapshot.join(setting).is_file();
    time(&path) <= time(&list) && fs::read_to_string(&list).is_ok_and(|it| it.lines().any(has_come))
}

/// The disk space that the GGUF has yet to take.
pub fn needed_bytes(snapshot: &Path, quant: &Quant) -> u64 {
    let path = snapshot.join(&quant.shards[0].path);
    if path.exists() || with_suffix(&path, ".partial").exists() { 0 } else { quant.bytes() }
}
