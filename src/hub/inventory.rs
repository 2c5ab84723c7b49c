//! The models in the cache, whoever fetched them.

use std::path::PathBuf;

use super::cache::{Cache, files_in};
use super::listing::total_bytes;
use super::{convert, quant};
use crate::error::Result;

pub struct Item {
    /// What `-m` takes.
    pub name: String,
    pub bytes: u64,
    /// `ready`, `old revision`, `incomplete`, `mmproj` or `safetensors`.
    pub state: &'static str,
    pub path: PathBuf,
}

/// A file that several revisions share is listed once.
pub fn inventory() -> Result<Vec<Item>> {
    let (mut items, mut seen) = (Vec::new(), std::collections::HashSet::new());
    for name in Cache::names()? {
        let (cache, repository) = (Cache::of(&name)?, &name.repository);
        let mut add = |name: String, bytes, state, path: PathBuf, first: PathBuf| {
            use std::os::unix::fs::MetadataExt;
            if first.metadata().is_ok_and(|found| seen.insert((found.dev(), found.ino()))) {
                items.push(Item { name, bytes, state, path });
            }
        };
        let newest = cache.models();
        for cached in newest.iter().chain(&cache.quants()) {
            let state = match cached.quant.is_whole {
                true if newest.iter().any(|it| it.path() == cached.path()) => "ready",
                true => "old revision",
                false => "incomplete",
            };
            let name = format!("{repository}:{}", cached.quant.tag);
            add(name, cached.quant.bytes(), state, cached.path(), cached.path());
        }
        for snapshot in cache.snapshots() {
            let files = files_in(&snapshot);
            if let Some(file) = quant::projector(&files) {
                let path = snapshot.join(&file.path);
                add(repository.clone(), file.bytes, "mmproj", path.clone(), path);
            }
            let weights = Vec::from_iter(files.iter().filter(|file| convert::is_weights(file)));
            if let Some(first) = weights.first().map(|file| snapshot.join(&file.path)) {
                add(repository.clone(), total_bytes(weights), "safetensors", snapshot, first);
            }
        }
        if cache.partial_bytes() > 0 {
            let path = cache.folder.join("blobs");
            add(repository.clone(), cache.partial_bytes(), "incomplete", path.clone(), path);
        }
    }
    Ok(items)
}
