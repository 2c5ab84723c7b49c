//! `pulsar hotlist`: exports a model's census, so that other copies of it can start warm.

use std::io::Write;
use std::path::PathBuf;

use super::common::MODEL;
use super::{Args, Command, Group, Setting};
use crate::console::stdout;
use crate::error::{Context, Error, Result, ensure};
use crate::experts::{Catalog, Lists};
use crate::gguf::Gguf;
use crate::models::{self, Contents};
use crate::sys::files::{is_same_file, refuse_overwriting, write_atomically};

const OUTPUT: Setting =
    Setting::value("--output", "FILE", "Write the list here (default: stdout)").short("-o");

pub const COMMAND: Command = Command {
    name: "hotlist",
    usage: "-m FILE [-o FILE]",
    summary: "Export which experts a model's runs have used, to warm up other copies of it",
    groups: &[Group { title: "Exporting", settings: &[MODEL, OUTPUT] }],
    operand: Some(MODEL),
    run,
};

fn run(args: &Args) -> Result<()> {
    let output = args.get::<PathBuf>(OUTPUT)?.filter(|path| path.as_os_str() != "-");
    let gguf = Gguf::open_headers(&super::pull::model_path(args)?)?;
    let model = gguf.path().display();
    let plan = models::record(&gguf, Contents::HeaderOnly).context(|| &model)?.plan;
    ensure!(!plan.banks.is_empty(), "{model} has no routed experts, so it needs no hotlist");

    let lists = Lists::new(&gguf, &Catalog::new(&plan.banks));
    let census = lists.census().and_then(|found| found.ok_or(Error::new("there is no such file")));
    let text = census
        .context(|| format!("cannot export {}", lists.census_path().display()))
        .map_err(|error| {
            error.cure("run the model on some typical prompts, which writes a census")
        })?
        .to_text();

    let Some(path) = output else { return Ok(stdout().write_all(text.as_bytes())?) };
    let is_model = gguf.shards().iter().any(|shard| is_same_file(&shard.path, &path));
    ensure!(!is_model, "{} is the model itself; give -o another name", path.display());
    refuse_overwriting(&path, [lists.census_path()])?;
    lists.refuse_foreign_census(&path)?;
    write_atomically(&path, |out| out.write_all(text.as_bytes()))
        .context(|| format!("cannot write {}", path.display()))
}
