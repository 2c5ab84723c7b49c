//! `pulsar template`: the text that a chat template makes of its variables.

use std::io::{Write, stdout};
use std::path::PathBuf;

use super::common::{self, MODEL};
use super::{Args, Command, Group, Setting};
use crate::chat::jinja::Template;
use crate::error::{Context, Result, ensure};
use crate::json::{self, object};

pub const TEMPLATE_FILE: Setting = Setting::value(
    "--template-file",
    "FILE",
    "A Jinja chat template to use instead of the model's",
);
const VARIABLES: Setting =
    Setting::value("--file", "FILE", "A JSON object of template variables; - is stdin").short("-f");

pub const COMMAND: Command = Command {
    name: "template",
    usage: "(-m FILE | --template-file FILE) -f CONTEXT.json",
    summary: "Render a chat template",
    groups: &[Group { title: "Rendering", settings: &[MODEL, TEMPLATE_FILE, VARIABLES] }],
    operand: Some(VARIABLES),
    run,
};

fn run(args: &Args) -> Result<()> {
    let path: PathBuf = args.required(VARIABLES)?;
    let source = common::read_text(&args.required::<PathBuf>(TEMPLATE_FILE)?)?;
    let variables = json::parse(&common::read_text(&path)?)
        .context(|| format!("cannot read {}", path.display()))?;
    ensure!(variables.as_object().is_some(), "{} must hold a JSON object", path.display());
    let rendered = Template::parse(&source)?.render(&object! {}, &variables)?;
    Ok(stdout().write_all(rendered.text.as_bytes())?)
}
