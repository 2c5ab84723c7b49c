//! `OWNER/REPO[:QUANT]`, and how it is told from a path.

use std::fmt;
use std::path::Path;

const PREFIXES: [&str; 4] =
    ["https://huggingface.co/", "huggingface.co/", "https://hf.co/", "hf.co/"];
const MAX_PART_BYTES: usize = 96;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    /// `OWNER/REPO`, which is safe in a URL and, without its slash, as a file's name.
    pub repository: String,
    pub tag: Option<String>,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let address = PREFIXES.iter().find_map(|prefix| text.strip_prefix(prefix));
        let text = address.map_or(text, |address| address.trim_end_matches('/'));
        let (repository, tag) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let (owner, model) = repository.split_once('/')?;
        let is_tag = |tag: &str| !tag.is_empty() && !tag.contains(char::is_control);
        (is_part(owner) && is_part(model) && tag.is_none_or(is_tag)).then(|| Self {
            repository: repository.into(),
            // Ollama's word for no tag.
            tag: tag.filter(|&tag| tag != "latest").map(Into::into),
        })
    }

    /// `None` for a file that exists, and for what looks like a mistyped path.
    pub fn unless_path(path: &Path) -> Option<Self> {
        let text = path.to_str()?;
        let lower = text.trim().to_ascii_lowercase();
        let is_path = path.symlink_metadata().is_ok()
            || [".gguf", ".safetensors"].iter().any(|ending| lower.ends_with(ending))
            || Path::new(text.trim().split('/').next()?).symlink_metadata().is_ok();
        Self::parse(text).filter(|_| !is_path)
    }

    /// The part after the owner.
    pub fn model(&self) -> &str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }
}

/// The hub's own rules.
fn is_part(part: &str) -> bool {
    (1..=MAX_PART_BYTES).contains(&part.len())
        && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !(part.starts_with(['-', '.']) || part.ends_with(['-', '.']))
        && !(part.contains("--") || part.contains(".."))
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::fuzz_text;

    #[test]
    fn a_name_reads_the_same_as_people_paste_it() {
        for text in ["a/b", " a/b\r\n", "hf.co/a/b:latest", "https://huggingface.co/a/b/"] {
            assert_eq!(Name::parse(text).unwrap().to_string(), "a/b", "{text}");
        }
    }

    #[test]
    fn paths_are_not_names() {
        for path in ["a/b.gguf", "a/b.GGUF", "src/b", "./b", "../b", "/a/b", "a/b/c", "a/", "b"] {
            assert_eq!(Name::unless_path(path.as_ref()), None, "{path}");
        }
    }

    #[test]
    fn a_fuzzed_name_is_two_plain_parts() {
        fuzz_text("hub", 2000, ["owner/model-GGUF:Q4_K_M", "hf.co/a/b"], |text| {
            let Some(Name { repository, .. }) = Name::parse(text) else { return false };
            assert!(super::super::listing::is_safe(&repository) && repository.is_ascii());
            assert_eq!(repository.matches('/').count(), 1);
            true
        });
    }
}
