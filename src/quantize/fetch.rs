//! Runs the user's command that puts a shard on disk.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use crate::error::{Context, Error, Result, note};
use crate::sys::files::with_suffix;

pub struct Fetcher {
    /// Shell text that finds the path in `$1`, so that no path is ever parsed as shell text.
    script: String,
}

impl Fetcher {
    /// `{}` stands for the shard's path, in quotes or not. Without it the path comes last.
    pub fn new(command: &str) -> Self {
        if !command.contains("{}") {
            return Self::new(&format!("{} {{}}", command.trim_end()));
        }
        let mut script = String::new();
        // The open quotes and `$(`, innermost last.
        let mut open = Vec::new();
        let mut chars = command.chars().peekable();
        while let Some(c) = chars.next() {
            let inside = open.last().copied();
            if c == '{' && chars.next_if_eq(&'}').is_some() {
                script.push_str(match inside {
                    Some('\'') => r#"'"${1}"'"#,
                    Some('"') => "${1}",
                    _ => r#""${1}""#,
                });
                continue;
            }
            script.push(c);
            match (inside, c) {
                (Some('\''), '\'') | (Some('"'), '"') | (Some('('), ')') => drop(open.pop()),
                (Some('\''), _) | (Some('"'), '\'' | '(') => {}
                (_, '\\') => script.extend(chars.next()),
                (_, '$') if chars.next_if_eq(&'(').is_some() => {
                    script.push('(');
                    open.push('(');
                }
                (_, '\'' | '"' | '(') => open.push(c),
                _ => {}
            }
        }
        Self { script }
    }

    /// Some downloaders give a file its full length at once, so its size cannot show this.
    pub(super) fn was_interrupted(shard: &Path, output: &Path) -> bool {
        fs::read(with_suffix(output, MARKER)).is_ok_and(|name| name == file_name(shard))
    }

    /// Fetches a damaged shard anew. It is moved aside, since a downloader leaves a file of the
    /// full length alone, and is put back if nothing comes.
    pub(super) fn replace(&self, shard: &Path, output: &Path, damage: &Error) -> Result<()> {
        note!("warning: {}", damage.cause());
        let aside = with_suffix(shard, ASIDE);
        fs::rename(shard, &aside).context(|| format!("cannot move {}", shard.display()))?;
        self.fetch(shard, output).inspect_err(|_| _ = fs::rename(&aside, shard))
    }

    pub(super) fn fetch(&self, shard: &Path, output: &Path) -> Result<()> {
        note!("fetching {}", shard.display());
        if let Some(folder) = shard.parent() {
            fs::create_dir_all(folder).context(|| format!("cannot make {}", folder.display()))?;
        }
        let marker = with_suffix(output, MARKER);
        fs::write(&marker, file_name(shard)).context(|| marker.display())?;
        let looks_like_flag = shard.as_os_str().as_bytes().starts_with(b"-");
        let argument = Path::new(if looks_like_flag { "." } else { "" }).join(shard);
        let status = Command::new("/bin/sh")
            .args(["-c", &self.script, "fetch-cmd"])
            .arg(argument)
            .stdout(std::io::stderr())
            .status()
            .context(|| "cannot start --fetch-cmd")?;
        if status.success() || !shard.exists() {
            fs::remove_file(&marker).context(|| marker.display())?;
        }
        let cause = match status.success() {
            true if shard.exists() => {
                let _ = fs::remove_file(with_suffix(shard, ASIDE));
                return Ok(());
            }
            true => format!("--fetch-cmd did not create {}", shard.display()),
            false => format!("--fetch-cmd failed for {} ({status})", shard.display()),
        };
        Err(Error::new(cause).cure("it must save the shard at {}; run again to resume"))
    }
}

/// Beside the output while a fetch runs, and holds the shard's name.
const MARKER: &str = ".fetching";
/// Ends the name of a damaged shard until another has been fetched.
const ASIDE: &str = ".damaged";

fn file_name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_arrives_as_one_argument_however_it_is_quoted() {
        let path = "a  b'c\"d$(echo e);*.gguf";
        let forms = ["", "{}", "'{}'", "\"{}\"", "\"$(basename {})\"", "\"$(basename '{}')\""];
        for form in forms {
            let script = Fetcher::new(&format!("printf '[%s]' {form}")).script;
            let output = Command::new("/bin/sh").args(["-c", &script, "sh", path]).output();
            assert_eq!(output.unwrap().stdout, format!("[{path}]").as_bytes(), "{script}");
        }
    }
}
