//! `pulsar list`: the models in Hugging Face's cache.

use std::io::Write;

use super::common::JSON;
use super::{Args, Command, Group};
use crate::console::stdout;
use crate::error::{Result, note};
use crate::hub;
use crate::json::{Value, object};
use crate::util::Size;

pub const COMMAND: Command = Command {
    name: "list",
    usage: "[--json]",
    summary: "Show the models that have been fetched, with their sizes",
    groups: &[Group { title: "Options", settings: &[JSON] }],
    operand: None,
    run,
};

fn run(args: &Args) -> Result<()> {
    let (items, out) = (hub::inventory()?, &mut stdout().lock());
    if args.has(JSON) {
        let models = Value::from_iter(items.iter().map(|item| {
            let path = item.path.display().to_string();
            object! {"name": &item.name, "bytes": item.bytes, "state": item.state, "path": path}
        }));
        return Ok(writeln!(out, "{}", object! {"models": models})?);
    }
    let width = items.iter().map(|item| item.name.chars().count()).max().unwrap_or(0);
    for item in &items {
        writeln!(out, "{:width$}  {:>10}  {}", item.name, Size(item.bytes), item.state)?;
    }
    let folder = hub::cache_folder()?;
    match items.iter().map(|item| item.bytes).sum() {
        0 => note!("no models in {}; pulsar pull OWNER/REPO fetches one", folder.display()),
        total => note!("{} in {}", Size(total), folder.display()),
    }
    Ok(())
}
