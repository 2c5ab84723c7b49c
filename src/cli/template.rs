//! `pulsar template`: the text that a chat template makes of its variables.

use std::io::Write;
use std::path::PathBuf;

use super::common::{self, MODEL};
use super::{Args, Command, Group, Setting};
use crate::chat::Format;
use crate::chat::jinja::Template;
use crate::console::stdout;
use crate::error::{Context, Error, Result, ensure};
use crate::gguf::Gguf;
use crate::json::{self, Value, object};
use crate::tokenizer::Tokenizer;

pub const TEMPLATE_FILE: Setting = Setting::value(
    "--template-file",
    "FILE",
    "A Jinja chat template to use instead of the model's",
)
.also("--chat-template-file");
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
    let source = template_source(args)?;
    let variables = json::parse(&common::read_text(&path)?)
        .context(|| format!("cannot read {}", path.display()))?;
    ensure!(variables.as_object().is_some(), "{} must hold a JSON object", path.display());
    let text = match (args.has(MODEL).then(|| super::pull::model_path(args)).transpose()?, source) {
        (Some(model), source) => {
            let metadata = Gguf::open_headers(&model)?.metadata;
            let format = Format::new(&metadata, &Tokenizer::new(&metadata)?, source.as_deref())?;
            format.render_variables(&variables)
        }
        (None, Some(source)) => Template::parse(&source)
            .and_then(|template| Ok(template.render(&object! {}, &variables)?.text)),
        (None, None) => {
            return Err(args.see_help(Error::usage("missing -m FILE or --template-file FILE")));
        }
    };
    Ok(stdout().write_all(text.context(|| "the template fails")?.as_bytes())?)
}

/// The text of `--template-file`, or the template in it if it is a model's JSON settings.
pub fn template_source(args: &Args) -> Result<Option<String>> {
    let Some(path) = args.get::<PathBuf>(TEMPLATE_FILE)? else { return Ok(None) };
    let text = common::read_text(&path)?;
    match json::parse(&text).unwrap_or_default().get("chat_template") {
        None => Ok(Some(text)),
        Some(Value::String(source)) => Ok(Some(source.clone())),
        Some(other) => {
            let (path, kind) = (path.display(), other.kind());
            let error =
                Error::new(format!("the chat_template in {path} is {kind}, not one template"));
            Err(error.cure("save the Jinja text that you want as a file of its own"))
        }
    }
}
