//! `pulsar pull`: fetches a model by name.

use std::io::Write;
use std::path::PathBuf;

use super::common::MODEL;
use super::{Args, Command, Group, Setting, loading};
use crate::console::stdout;
use crate::error::{Error, Result};
use crate::hub::{self, Name};

const NAME: Setting = Setting {
    placeholder: Some("OWNER/REPO[:QUANT]"),
    help: "A repository on huggingface.co (default QUANT: the best that runs well here)",
    ..MODEL
};

pub const HUB_FILE: Setting =
    Setting::value("--hf-file", "NAME", "The file in the repository, in place of :QUANT")
        .also("-hff");

pub const COMMAND: Command = Command {
    name: "pull",
    usage: "OWNER/REPO[:QUANT]",
    summary: "Fetch a model from Hugging Face and print its path; run it again to resume",
    groups: &[Group { title: "Options", settings: &[NAME, loading::GPU] }],
    operand: Some(NAME),
    run,
};

fn run(args: &Args) -> Result<()> {
    args.required::<String>(NAME)?;
    let expected = || "OWNER/REPO[:QUANT], such as unsloth/Qwen3-30B-A3B-GGUF:Q4_K_M".to_owned();
    let name =
        args.get_with(NAME, |text| Name::parse(&text.to_string_lossy()).ok_or_else(expected))?;
    let path = hub::pull(&name.expect("it is required"), &loading::single_run_options(args)?)?;
    Ok(writeln!(stdout(), "{}", path.display())?)
}

/// The file that `-m` means, which is fetched if it is named as a repository and is not here.
pub fn model_path(args: &Args) -> Result<PathBuf> {
    match repository(args)? {
        Some(name) => hub::find_or_pull(&name, &loading::single_run_options(args)?),
        None => args.required(MODEL),
    }
}

/// What `-m` means on the hub, unless it is a path.
pub fn repository(args: &Args) -> Result<Option<Name>> {
    let path: PathBuf = args.required(MODEL)?;
    let (file, shown) = (args.get::<String>(HUB_FILE)?, path.display());
    if let Some(name) = Name::unless_path(&path) {
        return Ok(Some(Name { tag: file.or(name.tag), ..name }));
    }
    // Guides have people download into a folder that is named after the owner.
    let address = format!("hf.co/{shown}");
    if !path.exists() && Name::unless_path(address.as_ref()).is_some() {
        let cure = format!("check the path; for the repository of that name, write {address}");
        return Err(Error::new(format!("{shown}: no such file")).cure(cure));
    }
    match file {
        Some(_) => {
            Err(Error::usage(format!("--hf-file needs a repository, and {shown} is a path"))
                .cure("name the repository as hf.co/OWNER/REPO, or give the file's own path to -m"))
        }
        None => Ok(None),
    }
}
