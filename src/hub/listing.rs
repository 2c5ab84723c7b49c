//! The files of a repository's newest revision. Whatever becomes part of a path is checked here.

use super::client::Client;
use crate::error::{Result, ensure, note};
use crate::json::Value;

/// A page has up to a thousand files.
const MAX_PAGES: usize = 200;
const MAX_FILE_BYTES: u64 = 1 << 50;

#[derive(Clone, Debug)]
pub struct File {
    /// Within the repository.
    pub path: String,
    pub bytes: u64,
    /// The name of its blob: the SHA-256 of a large file, or git's id of a small one. It is empty
    /// for a file that was found in the cache.
    pub etag: String,
}

pub struct Listing {
    pub client: Client,
    pub commit: String,
    pub files: Vec<File>,
}

impl Listing {
    pub fn fetch(repository: &str) -> Result<Self> {
        let client = Client::new(repository)?;
        let api = format!("{}/api/models/{repository}", client.endpoint);
        let (info, _) = client.json(&api)?;
        let commit = hex(&info["sha"], 40).ok_or_else(|| client.nonsense())?;
        let (mut next, mut pages) = (Some(format!("{api}/tree/{commit}?recursive=true")), 0);
        let (mut files, mut left_out) = (Vec::new(), 0);
        while let Some(url) = next {
            pages += 1;
            ensure!(pages <= MAX_PAGES, "{repository} has over {MAX_PAGES} pages of files");
            let page;
            (page, next) = client.json(&url)?;
            for entry in page.as_array().ok_or_else(|| client.nonsense())? {
                // The hub hides the checksums of a gated repository.
                if entry["lfs"]["oid"].as_str().is_some_and(|oid| oid.starts_with('*')) {
                    return Err(client.gated());
                }
                match File::parse(entry) {
                    _ if entry["type"].as_str() != Some("file") => {}
                    Some(file) => files.push(file),
                    None => left_out += 1,
                }
            }
        }
        if left_out > 0 {
            note!(
                "warning: left out {left_out} files of {repository} with unsafe names or checksums"
            );
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup_by(|a, b| a.path == b.path);
        Ok(Self { client, commit, files })
    }

    pub fn file(&self, path: &str) -> Option<&File> {
        self.files.iter().find(|file| file.path == path)
    }

    pub fn url(&self, file: &File) -> String {
        let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        };
        let Client { endpoint, repository, .. } = &self.client;
        let path: String = file.path.bytes().map(escape).collect();
        format!("{endpoint}/{repository}/resolve/{}/{path}", self.commit)
    }
}

impl File {
    fn parse(entry: &Value) -> Option<Self> {
        let (about, digits) =
            entry.get("lfs").filter(|lfs| !lfs.is_null()).map_or((entry, 40), |lfs| (lfs, 64));
        Some(Self {
            path: entry["path"].as_str().filter(|path| is_safe(path))?.into(),
            bytes: about["size"].as_u64().filter(|&bytes| bytes <= MAX_FILE_BYTES)?,
            etag: hex(&about["oid"], digits)?,
        })
    }
}

pub fn total_bytes<'a>(files: impl IntoIterator<Item = &'a File>) -> u64 {
    files.into_iter().fold(0, |sum, file| sum.saturating_add(file.bytes))
}

fn hex(value: &Value, digits: usize) -> Option<String> {
    let is_hex = |text: &&str| text.len() == digits && text.bytes().all(|b| b.is_ascii_hexdigit());
    value.as_str().filter(is_hex).map(str::to_ascii_lowercase)
}

/// Whether a path stays below the folder that it is joined to, and prints as one plain line.
pub fn is_safe(path: &str) -> bool {
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && name.len() <= 255;
    path.split('/').all(is_name) && !path.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use super::*;
    use crate::util::fuzz_text;

    #[test]
    fn a_fuzzed_entry_is_refused_or_stays_inside_the_cache() {
        let seed = format!(r#"{{"path": "a/./b/../c", "size": 1, "oid": "{}"}}"#, "a".repeat(40));
        fuzz_text("hub", 3000, [seed.replace("/.", "/x"), seed], |text| {
            let entry = crate::json::parse(text).unwrap_or_default();
            let Some(file) = File::parse(&entry) else { return false };
            let mut parts =
                [&file.path, &file.etag].into_iter().flat_map(|it| Path::new(it).components());
            assert!(parts.all(|part| matches!(part, Component::Normal(_))));
            true
        });
    }
}
