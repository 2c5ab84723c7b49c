//! Hugging Face's variables, read as its own client reads them.

use std::env;
use std::fs;
use std::path::PathBuf;

use crate::error::{Context, Error, Result};
use crate::util::decode_text;

pub const TOKEN_VARIABLES: [&str; 2] = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];

fn text(variable: &str) -> Option<String> {
    Some(env::var(variable).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

fn is_on(variable: &str) -> bool {
    text(variable).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache_folder() -> Result<PathBuf> {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    let folder = named.or_else(|| Some(home()?.join("hub")));
    let folder = folder.ok_or_else(|| Error::new("there is no home folder").cure("set HF_HOME"))?;
    Ok(std::path::absolute(folder)?)
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

pub fn endpoint() -> String {
    text("HF_ENDPOINT")
        .map_or("https://huggingface.co".into(), |url| url.trim_end_matches('/').into())
}

pub fn token() -> Result<Option<String>> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return Ok(None);
    }
    let stored = path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let (token, source) = match TOKEN_VARIABLES.iter().find_map(|name| Some((text(name)?, name))) {
        Some((token, name)) => (token, name.to_string()),
        None => match stored.and_then(|path| Some((fs::read(&path).ok()?, path))) {
            Some((bytes, path)) => {
                let source = path.display().to_string();
                (decode_text(bytes).context(|| &source)?.trim().to_owned(), source)
            }
            None => return Ok(None),
        },
    };
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let error = Error::new(format!("the token in {source} has a space or an odd character"));
        return Err(error.cure("copy it again from https://huggingface.co/settings/tokens"));
    }
    Ok(Some(token).filter(|token| !token.is_empty()))
}
