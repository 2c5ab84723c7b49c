//! Finds a model's vision encoder among the files around it. Another model's could fit as well and
//! would see wrongly, so there must be a sign that it is this one's.

use std::fs;
use std::path::{Path, PathBuf};

use super::listing::File;
use super::quant::{format_in, is_drafter, is_model, is_projector, preference};
use crate::error::note;
use crate::gguf::{Gguf, Split};

/// Of a repository's encoders, the one to fetch with the model at this path.
pub fn projector_for<'a>(model: &str, files: &'a [File]) -> Option<&'a File> {
    let (own, names) = (model_in(model), files.iter().map(|file| &*file.path));
    let others = other_models(names, &own);
    let is_possible = |it: &&File| is_projector(&it.path) && !is_named_for(&it.path, &others, &own);
    let rank = |it: &&File| {
        let is_elsewhere =
            Path::new(&it.path).parent().is_some_and(|it| !Path::new(model).starts_with(it));
        (model_in(&it.path) != own, is_elsewhere, preference(&it.path), it.bytes)
    };
    files.iter().filter(is_possible).min_by_key(rank)
}

pub fn projector_beside(model: &Gguf) -> Option<PathBuf> {
    let path = std::path::absolute(model.path()).ok()?;
    let (own, title) = (model_in(&path.file_name()?.to_string_lossy()), title_of(model));
    let mut doubted = None;
    // The shards of a large quantization are published in a folder of their own.
    let is_nested =
        format_in(&path.parent()?.file_name().unwrap_or_default().to_string_lossy()).is_some();
    for folder in path.ancestors().skip(1).take(1 + usize::from(is_nested)) {
        let entries = fs::read_dir(folder).ok()?.flatten();
        let mut names = Vec::from_iter(entries.filter_map(|it| it.file_name().into_string().ok()));
        names.sort_by_cached_key(|name| (model_in(name) != own, preference(name), name.clone()));
        // A snapshot holds one repository.
        let is_snapshot = folder.parent().is_some_and(|above| above.ends_with("snapshots"));
        let others = other_models(names.iter().map(|name| &**name), &own);
        for name in
            names.iter().filter(|name| is_projector(name) && !is_named_for(name, &others, &own))
        {
            let (named, path) = (model_in(name), folder.join(name));
            let has_title = || {
                title.is_some() && Gguf::open_headers(&path).is_ok_and(|it| title_of(&it) == title)
            };
            let is_alone = named.is_empty() && others.is_empty();
            if named == own || is_alone || (is_snapshot && own.starts_with(&named)) || has_title() {
                return Some(path);
            } else if named.is_empty() || is_snapshot {
                doubted.get_or_insert(path);
            }
        }
    }
    note!("note: {} may be another model's; if not, give it with --mmproj", doubted?.display());
    None
}

fn other_models<'a>(names: impl Iterator<Item = &'a str>, own: &str) -> Vec<String> {
    let models = names.filter(|name| is_model(name) && !is_drafter(name)).map(model_in);
    models.filter(|model| model != own).collect()
}

/// A variant, whose name goes on from that of its base, may share its encoder.
fn is_named_for(projector: &str, others: &[String], own: &str) -> bool {
    let named = model_in(projector);
    others.contains(&named) && !own.starts_with(&named)
}

fn title_of(gguf: &Gguf) -> Option<String> {
    let title = gguf.metadata.get::<&str>("general.name").ok()??;
    Some(title.to_lowercase().replace(|c: char| !c.is_alphanumeric(), ""))
        .filter(|it| !it.is_empty())
}

/// The words of a file's name that say which model it is of.
fn model_in(path: &str) -> String {
    let name = path.rsplit('/').next().unwrap_or_default();
    let ending = Split::from_path(Path::new(name)).map_or("", |_| "-00001-of-00002.gguf");
    let stem = name.get(..name.len().saturating_sub(ending.len())).unwrap_or(name);
    let mut stem = stem.to_ascii_uppercase().trim_end_matches(".GGUF").to_owned();
    if let Some(format) = format_in(&stem) {
        stem = stem.replace(&format, "");
    }
    let words = stem.split(|c: char| !c.is_alphanumeric());
    words.filter(|word| !["MMPROJ", "MODEL"].contains(word)).collect()
}
