//! `pulsar -m FILE -p TEXT`: continues one prompt.

use std::ffi::OsStr;
use std::io::{IsTerminal, Write, stdin};
use std::path::PathBuf;
use std::time::Instant;

use super::args::Limit;
use super::chat::{self, CHAT, CHATTING, JSON_SCHEMA, NO_CHAT};
use super::common::{self, BOS, ESCAPE, JSON, NO_BOS, PROMPT, PROMPT_FILE};
use super::loading::{self, ENGINE, EXPERTS, REUSE};
use super::logits::{self, CONSISTENCY, DUMP, DUMP_DRAFTS, LOGITS, TEACHER_FORCE};
use super::report::{self, PromptProgress};
use super::sampling::{SAMPLING, sampling};
use super::speculation::{SPECULATION, with_speculation};
use super::vision::{self, IMAGE, PICTURES};
use super::{Args, Command, Group, Setting};
use crate::chat::JsonOnly;
use crate::console::stdout;
use crate::engine::{
    Constraint, Engine, Event, Events, Finish, MAX_CONTEXT, Model, Request, Sampling,
};
use crate::error::{Error, Result, note};
use crate::json::{Value, object};
use crate::sys::signals;

const TOKENS: Setting = Setting::value("--tokens", "IDS", "The prompt as token ids, such as 1,2,3");
pub const MAX_TOKENS: Setting = Setting::value(
    "--max-tokens",
    "N",
    "The most tokens to generate; -1 is no limit (default: 16; to chat or serve, -1)",
)
.short("-n")
.also("--n-predict --predict");
pub const STOP: Setting =
    Setting::value("--stop", "TEXT", "End the reply before this text; may be repeated")
        .also("-r --reverse-prompt");
const IGNORE_END: Setting = Setting::switch("--ignore-eos", "Go on past the model's end tokens");

/// The settings that have no place in a chat.
const RAW: [Setting; 9] =
    [NO_CHAT, TOKENS, BOS, NO_BOS, IGNORE_END, DUMP, DUMP_DRAFTS, TEACHER_FORCE, CONSISTENCY];

const USUAL_MAX_TOKENS: usize = 16;
/// A document is of use only when whole.
const MAX_JSON_TOKENS: usize = 2048;

pub const COMMAND: Command = Command {
    name: "",
    usage: "-m FILE (-p TEXT | -f FILE | --tokens IDS) [options]",
    summary: "Run Mixture-of-Experts models far larger than memory",
    groups: &[
        Group {
            title: "Generation",
            settings: &[
                PROMPT,
                PROMPT_FILE,
                TOKENS,
                IMAGE,
                ESCAPE,
                NO_CHAT,
                MAX_TOKENS,
                BOS,
                NO_BOS,
                STOP,
                IGNORE_END,
                JSON_SCHEMA,
                JSON,
            ],
        },
        CHATTING,
        SAMPLING,
        LOGITS,
        ENGINE,
        EXPERTS,
        SPECULATION,
        PICTURES,
        REUSE,
    ],
    operand: None,
    run: |args| report::then_honour_signal(run(args)),
};

enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

fn run(args: &Args) -> Result<()> {
    // Bad usage is reported before any file is touched.
    let started = Instant::now();
    args.at_most_one(&[CONSISTENCY, DUMP_DRAFTS, TEACHER_FORCE])?;
    args.at_most_one(&[CONSISTENCY, DUMP_DRAFTS, DUMP])?;
    args.at_most_one(&[CONSISTENCY, TEACHER_FORCE, IMAGE])?;
    args.required::<PathBuf>(common::MODEL)?;
    RAW.iter().try_for_each(|raw| args.at_most_one(&[CHAT, *raw]))?;
    if args.has(CHAT) || implies_chat(args) {
        return chat::run(args);
    }
    chat::refuse_settings(args)?;
    args.at_most_one(&[JSON_SCHEMA, IGNORE_END])?;
    let schema = chat::schema(args)?;
    let mut options = with_speculation(args, loading::single_run_options(args)?)?;
    let (dump, steps) = (args.get::<PathBuf>(DUMP)?, args.within(CONSISTENCY, 0..=MAX_CONTEXT)?);
    if steps.is_some() || dump.is_some() || args.has(TEACHER_FORCE) {
        options.speculation.drop_optional();
    }
    let request = Request {
        max_tokens: max_tokens(args)?.unwrap_or(if schema.is_some() {
            MAX_JSON_TOKENS
        } else {
            USUAL_MAX_TOKENS
        }),
        sampling: sampling(args, Sampling::default())?,
        stop: args.all(STOP)?,
        ignore_end: args.has(IGNORE_END),
        ..Request::default()
    };
    let (add_bos, prompt) = (common::add_bos(args)?, Prompt::read(args)?);

    let model = loading::open_seeing_model(args, false)?;
    logits::refuse_overwriting_inputs(args, &model)?;
    if let Prompt::Text(text) = &prompt {
        model.check_text(text, options.context)?;
    }
    let pictures = vision::pictures(args, &model)?;
    let (prompt, tiles) = &vision::insert(prompt.encode(&model, add_bos)?, &pictures, &model)?;
    let more = steps.unwrap_or(request.max_tokens);
    model.check_prompt(prompt, loading::fit_context(&mut options, &model, prompt.len(), more))?;
    let json_only = schema.map(|schema| JsonOnly::new(&schema, model.shared_tokenizer()?));
    let constraint = json_only.transpose()?.map(|json| Box::new(json) as Box<dyn Constraint>);
    let mut engine = Engine::load(model.clone(), &options)?;
    let load_s = started.elapsed().as_secs_f64();
    common::note_unread_stdin(args);

    signals::catch_stop();
    let shows_logits = LOGITS.settings.iter().any(|setting| args.has(*setting));
    let result = match (steps, dump) {
        (Some(steps), _) => consistency(&mut engine, prompt, steps, args.has(JSON)),
        (None, dump) if args.has(TEACHER_FORCE) => {
            logits::teacher_force(&mut engine, prompt, dump).map(|()| object! {})
        }
        (None, Some(dump)) => {
            logits::dump_next(&mut engine, (prompt, tiles), &dump).map(|()| object! {})
        }
        (None, None) if args.has(DUMP_DRAFTS) => logits::dump_drafts(
            &mut engine,
            (prompt, tiles),
            &args.required::<PathBuf>(DUMP_DRAFTS)?,
        )
        .map(|()| object! {}),
        (None, None) => {
            let request =
                Request { prompt: prompt.clone(), tiles: tiles.clone(), constraint, ..request };
            generate(&mut engine, request, args)
        }
    }?;
    if shows_logits {
        note!("prompt {} tokens{}", prompt.len(), report::experts_text(&engine.usage.snapshot()));
    }
    report::profile(&mut engine);
    if args.has(JSON) {
        let result = result.with("prompt_tokens", prompt.clone()).with("load_s", load_s);
        writeln!(stdout(), "{}", report::with_statistics(result, &engine))?;
    }
    Ok(())
}

/// Someone at a terminal who gives no prompt wants to chat. So does a command line with chat's
/// settings under llama.cpp's names, since llama-cli chats unless it is told not to, and one
/// with a picture, which a model understands only in a message.
fn implies_chat(args: &Args) -> bool {
    let is_idle = !args.has(PROMPT) && !args.has(PROMPT_FILE) && stdin().is_terminal();
    !RAW.iter().any(|raw| args.has(*raw))
        && (is_idle || args.has(IMAGE) || chat::has_foreign_settings(args))
}

pub fn max_tokens(args: &Args) -> Result<Option<usize>> {
    Ok(args.get(MAX_TOKENS)?.map(|Limit(count)| count))
}

impl Prompt {
    fn read(args: &Args) -> Result<Self> {
        args.at_most_one(&[PROMPT, PROMPT_FILE, TOKENS])?;
        let tokens = args.get_with(TOKENS, parse_ids)?.map(Self::Tokens);
        let missing =
            || args.see_help(Error::usage("missing a prompt: -p TEXT, -f FILE or --tokens IDS"));
        tokens.or(common::prompt_text(args)?.map(Self::Text)).ok_or_else(missing)
    }

    /// Ids are taken as they are, unless BOS is asked for.
    fn encode(self, model: &Model, add_bos: Option<bool>) -> Result<Vec<u32>> {
        match self {
            Self::Text(text) => Ok(model.tokenizer()?.encode_prompt(&text, add_bos)),
            Self::Tokens(tokens) if add_bos == Some(true) => {
                let bos = model.tokenizer()?.bos().filter(|bos| tokens.first() != Some(bos));
                Ok(bos.into_iter().chain(tokens).collect())
            }
            Self::Tokens(tokens) => Ok(tokens),
        }
    }
}

/// Also takes a list as Python or JSON prints it.
pub fn parse_ids(text: &OsStr) -> Result<Vec<u32>, String> {
    let text = text.to_string_lossy();
    let words = text.trim().trim_matches(['[', ']']).split([',', ' ', '\n', '\r', '\t']);
    let ids = words.filter(|word| !word.is_empty()).map(str::parse).collect::<Result<_, _>>();
    ids.map_err(|_| "token ids in the range of the model's, such as 1,2,3".into())
}

fn consistency(engine: &mut Engine, prompt: &[u32], steps: usize, json: bool) -> Result<Value> {
    let difference = logits::decode_consistency(engine, prompt, steps)?;
    if !json {
        writeln!(stdout(), "max logit difference {difference}")?;
    }
    Ok(object! {"max_logit_difference": difference})
}

/// Streams the text, or with `--json` collects it. A model with no tokenizer shows its ids.
fn generate(engine: &mut Engine, request: Request, args: &Args) -> Result<Value> {
    let json = args.has(JSON);
    let (mut out, mut progress) = (stdout().lock(), PromptProgress::default());
    let is_json = request.constraint.is_some();
    let has_text = engine.model.tokenizer().is_ok();
    let most = request.max_tokens.min(engine.context());
    let (mut tokens, mut text) = (Vec::with_capacity(most), String::with_capacity(8 * most));
    let (id, mut events) = (engine.add(request)?, Events::default());
    let outcome = 'steps: loop {
        if signals::stop_requested() {
            engine.cancel(id);
        }
        engine.step(&mut events)?;
        for (_, event) in events.iter() {
            match event {
                Event::Finished(outcome) => break 'steps outcome.clone()?,
                Event::Prefill(prefill) => progress.update(prefill),
                Event::Token(token) => {
                    match (json, has_text) {
                        (true, _) => text.push_str(token.text),
                        (false, true) => out.write_all(token.text.as_bytes())?,
                        (false, false) => {
                            write!(out, "{}{}", if tokens.is_empty() { "" } else { "," }, token.id)?
                        }
                    }
                    tokens.push(token.id);
                    out.flush()?;
                }
            }
        }
    };
    drop(progress);
    if !json {
        writeln!(out)?;
    }
    if outcome.finish == Finish::ContextFull {
        note!("note: the context of {} tokens is full; --ctx sets a larger one", engine.context());
    } else if outcome.finish == Finish::MaxTokens && !is_json && !args.has(MAX_TOKENS) {
        note!(
            "note: the reply was cut at the default of {USUAL_MAX_TOKENS} tokens; -n allows more"
        );
    }
    note!("{}", report::closing_line(&outcome, &engine.usage.snapshot()));
    if is_json {
        chat::check_whole(&outcome)?;
    }
    Ok(report::outcome_json(&outcome).with("text", text).with("tokens", tokens))
}
