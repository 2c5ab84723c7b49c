//! `pulsar -m FILE --chat`: converses, or with a prompt answers once.

use std::io::{IsTerminal, Write, stdin};
use std::path::PathBuf;

use super::args::FromArg;
use super::common::{self, JSON};
use super::generate::{self, STOP};
use super::lines::{Input, Lines};
use super::loading::{self, CONVERSATION_CONTEXT};
use super::report::{self, PromptProgress};
use super::sampling::sampling;
use super::speculation::with_speculation;
use super::template::{TEMPLATE_FILE, template_source};
use super::{Args, Group, Setting, dropped, vision};
use crate::chat::{Chat, Conversation, Delta, Effort, Message, Reply, Role, Thinking, Turn};
use crate::console::{stderr, stdout};
use crate::engine::{ContextSize, Engine, Event, Events, Finish, Outcome, Request, Sampling};
use crate::error::{Context, Error, Result, note};
use crate::json::{self, Value};
use crate::sys::signals;

pub const CHAT: Setting = Setting::switch("--chat", "Chat; with a prompt, answer it and exit")
    .also("-cnv --conversation -st --single-turn -i --interactive -if --interactive-first");
pub const NO_CHAT: Setting =
    Setting::switch("--no-chat", "Only continue a prompt, whatever else suggests a chat")
        .also("-no-cnv --no-conversation");
const SYSTEM: Setting =
    Setting::value("--system", "TEXT", "The system message").also("-sys --system-prompt");
const SYSTEM_FILE: Setting =
    Setting::value("--system-prompt-file", "FILE", "The same from a file").also("-sysf");
const THINK: Setting = Setting::switch("--think", "Switch the model's reasoning on")
    .translating("-rea --reasoning", |choice| {
        Some(if choice == "auto" { "off" } else { choice }.into())
    });
const NO_THINK: Setting = Setting::switch("--no-think", "Switch it off")
    .translating("-rea --reasoning", |choice| {
        Some(matches!(choice, "off" | "false" | "0" | "no").to_string())
    });
const EFFORT: Setting =
    Setting::value("--reasoning-effort", "LEVEL", "none, minimal, low, medium, high or max");
const BUDGET: Setting =
    Setting::value("--reasoning-budget", "N", "End reasoning after N tokens").automatic("-1");
const VARIABLES: Setting = Setting::value(
    "--chat-template-kwargs",
    "JSON",
    "An object of further variables for the chat template",
);
pub const JSON_SCHEMA: Setting = Setting::value(
    "--json-schema",
    "SCHEMA",
    "Generate JSON that fits this schema: JSON, or a file of it",
)
.short("-j")
.also("-jf --json-schema-file");

pub const CHATTING: Group = Group {
    title: "Chat",
    settings: &[
        CHAT,
        SYSTEM,
        SYSTEM_FILE,
        THINK,
        NO_THINK,
        EFFORT,
        BUDGET,
        VARIABLES,
        TEMPLATE_FILE,
    ],
};
pub const DEFAULTS: Group = Group {
    title: "For requests that do not say",
    settings: &[generate::MAX_TOKENS, THINK, NO_THINK, EFFORT, BUDGET, VARIABLES],
};

const COMMANDS: &str = "\
/clear  start afresh          /undo   take back the last exchange
/retry  answer it again       /trim   forget the older half of the conversation
/exit   leave (or Ctrl-D)     Ctrl-C  stop a reply
/image FILE  put a PNG or JPEG before the next message; /detach takes it away
Alt-Enter, or \\ at the end, starts another line; so do lines between two of \"\"\".
Up and Down bring back earlier messages.";

/// Refuses chat's settings on a plain completion, where they would do nothing.
pub fn refuse_settings(args: &Args) -> Result<()> {
    match CHATTING.settings.iter().find(|setting| args.has(**setting)) {
        Some(setting) => Err(Error::usage(format!("{} needs --chat", setting.flag))),
        None => Ok(()),
    }
}

/// Whether one of chat's settings was given by a flag that llama.cpp has.
pub fn has_foreign_settings(args: &Args) -> bool {
    let is_renamed = |setting: &Setting| args.spellings(*setting).any(|flag| flag != setting.flag);
    CHATTING.settings.iter().any(is_renamed)
        || [SYSTEM_FILE, EFFORT, BUDGET, VARIABLES].iter().any(|setting| args.has(*setting))
}

pub fn thinking(args: &Args) -> Result<Thinking> {
    args.at_most_one(&[THINK, NO_THINK])?;
    Ok(Thinking {
        enabled: (args.has(THINK) || args.has(NO_THINK)).then(|| args.has(THINK)),
        effort: args.choice(EFFORT, &Effort::NAMES)?,
        budget_tokens: args.get(BUDGET)?,
    })
}

pub fn template_variables(args: &Args) -> Result<Value> {
    let variables = args.get_with(VARIABLES, |text| {
        let value = text.to_str().and_then(|text| json::parse(text).ok());
        let expected = r#"a JSON object in quotes, such as '{"enable_thinking":false}'"#;
        value.filter(|value| value.as_object().is_some()).ok_or_else(|| expected.into())
    });
    Ok(variables?.unwrap_or_default())
}

fn system_message(args: &Args) -> Result<Option<Message>> {
    args.at_most_one(&[SYSTEM, SYSTEM_FILE])?;
    let text = match args.get::<PathBuf>(SYSTEM_FILE)? {
        Some(path) => Some(common::read_lines(&path)?.trim_end().to_owned()),
        None => args.get(SYSTEM)?,
    };
    Ok(text.map(|text| Message::new(Role::System, text)))
}

pub fn schema(args: &Args) -> Result<Option<Value>> {
    let Some(given) = args.get::<String>(JSON_SCHEMA)? else { return Ok(None) };
    let text = match given.trim_start().starts_with('{') {
        true => given,
        false => {
            let name = given.trim_start_matches('@');
            common::read_text(&PathBuf::from_arg(name.as_ref()).unwrap_or_default())?
        }
    };
    json::parse(&text).map(Some).context(|| "--json-schema is not JSON")
}

/// Fails if a JSON answer was cut short, so that a script does not take it for whole.
pub fn check_whole(outcome: &Outcome) -> Result<()> {
    let cure = match outcome.finish {
        Finish::MaxTokens => "raise -n, or bound the schema",
        Finish::ContextFull => "raise --ctx, or bound the schema",
        Finish::StopString(_) | Finish::StopToken => "leave out --stop: JSON ends by itself",
        Finish::EndToken | Finish::Cancelled => return Ok(()),
    };
    Err(Error::new("the JSON was cut short").cure(cure))
}

struct Session {
    chat: Chat,
    engine: Engine,
    conversation: Conversation,
    /// The tags of the pictures that go before the next message.
    attached: String,
    sampling: Sampling,
    max_tokens: usize,
    stop: Vec<String>,
    json: bool,
    /// The first message to be skipped or answer to be cut. A script must hear of it.
    lapse: Option<Error>,
}

pub fn run(args: &Args) -> Result<()> {
    let (thinking, variables) = (thinking(args)?, template_variables(args)?);
    let (max_tokens, stop) = (generate::max_tokens(args)?.unwrap_or(usize::MAX), args.all(STOP)?);
    let mut options = with_speculation(args, loading::options(args, CONVERSATION_CONTEXT)?)?;
    sampling(args, Sampling::default())?;
    let system = system_message(args)?;
    let (prompt, messages) = (common::prompt_text(args)?, system.into_iter().collect());
    let mut conversation = Conversation {
        messages,
        thinking,
        variables,
        schema: schema(args)?,
        ..Conversation::default()
    };

    let model = loading::open_seeing_model(args, prompt.is_none())?;
    let pictures = vision::pictures(args, &model)?.into_iter();
    let attached: String = pictures.map(|picture| conversation.add_picture(picture)).collect();
    let chat = Chat::new(model.clone(), template_source(args)?.as_deref())?;
    // A bad template or schema is reported before the model is loaded.
    model.check_text(prompt.as_deref().unwrap_or_default().trim(), options.context)?;
    let mut opening = conversation.clone();
    opening
        .messages
        .push(Message::new(Role::User, attached.clone() + prompt.as_deref().unwrap_or("Hello")));
    let first = chat.prepare(&opening)?;
    match options.context {
        ContextSize::Exactly(context) if prompt.is_some() => {
            model.check_prompt(&first.prompt, context)?
        }
        ContextSize::AtMost(usual) if first.prompt.len() > usual / 2 => {
            options.context = ContextSize::AtMost(first.prompt.len() + usual);
        }
        _ => {}
    }
    let sampling = sampling(args, chat.usual_sampling())?;
    // Opened first, to keep what is typed or pasted while the model loads.
    let lines = prompt.is_none().then(Lines::new);
    let engine = Engine::load(model, &options)?;
    common::note_unread_stdin(args);
    signals::catch_stop();
    let (json, lapse) = (args.has(JSON), None);
    let mut session =
        Session { chat, engine, conversation, attached, sampling, max_tokens, stop, json, lapse };
    if let Some(lines) = lines {
        session.converse(lines)?;
        if !session.attached.is_empty() && !signals::stop_requested() {
            let unsent = Error::new("a picture was never sent, since no message came after it");
            session.lapse.get_or_insert(unsent.cure("put /image before its message"));
        }
        session.lapse.take().filter(|_| !stdin().is_terminal()).map_or(Ok(()), Err)?;
    } else {
        let outcome = session.answer(&first)?.outcome;
        if outcome.finish == Finish::ContextFull {
            note!(
                "note: the context of {} tokens is full; --ctx sets a larger one",
                session.engine.context()
            );
        }
        session.conversation.schema.as_ref().map_or(Ok(()), |_| check_whole(&outcome))?;
    }
    report::profile(&mut session.engine);
    Ok(())
}

impl Session {
    fn converse(&mut self, mut lines: Lines) -> Result<()> {
        if lines.is_terminal() {
            note!("Type a message, or /help.");
        }
        let first = self.conversation.messages.len();
        loop {
            let text = match lines.message()? {
                Input::Text(text) => text,
                Input::Interrupt => {
                    note!("(/exit or Ctrl-D leaves)");
                    continue;
                }
                Input::End => return Ok(()),
            };
            // Past `first`, the messages are whole exchanges.
            let messages = &mut self.conversation.messages;
            let exchanges = (messages.len() - first) / 2;
            match text.trim() {
                "" => {}
                "/exit" | "/quit" | "/bye" => return Ok(()),
                "/help" | "/?" => note!("{COMMANDS}"),
                "/clear" => {
                    messages.truncate(first);
                    self.conversation.pictures.clear();
                    note!("(cleared)");
                    self.detach();
                }
                "/detach" if self.attached.is_empty() => note!("(no picture is attached)"),
                "/detach" => self.detach(),
                "/undo" | "/retry" | "/trim" if exchanges == 0 => {
                    note!("(nothing has been said yet)")
                }
                "/undo" => {
                    messages.truncate(messages.len() - 2);
                    note!("(took back the last exchange)");
                }
                "/trim" => {
                    messages.drain(first..first + 2 * exchanges.div_ceil(2));
                    note!("(kept the last {} of {exchanges} exchanges)", exchanges / 2);
                }
                "/retry" => {
                    let earlier = messages.split_off(messages.len() - 2);
                    if !self.exchange(earlier[0].clone())? {
                        self.conversation.messages.extend(earlier);
                        note!("(the exchange stays as it was before /retry)");
                    }
                }
                line if line.split_whitespace().next() == Some("/image") => {
                    self.attach(&line["/image".len()..])
                }
                word if word
                    .strip_prefix('/')
                    .is_some_and(|name| name.chars().all(char::is_alphabetic)) =>
                {
                    note!("(there is no command {word}; see /help)");
                    self.lapse.get_or_insert(Error::new(format!("the line {word} was skipped")));
                }
                _ => {
                    if self.exchange(Message::new(Role::User, self.attached.clone() + &text))? {
                        self.attached.clear();
                    } else if !self.attached.is_empty() {
                        note!(
                            "(what was attached goes with the next message, unless you /detach it)"
                        );
                    }
                }
            }
        }
    }

    fn detach(&mut self) {
        if !std::mem::take(&mut self.attached).is_empty() {
            note!("(no picture goes with the next message now)");
        }
    }

    fn attach(&mut self, typed: &str) {
        let typed = typed.trim();
        if typed.is_empty() {
            return note!("(name a file, as in /image photo.jpg)");
        }
        let (model, sight) = (&self.engine.model, self.engine.sight());
        let read = |path: &PathBuf| sight.admit(vision::picture(model, path)?);
        match dropped::paths(typed).iter().map(read).collect::<Result<Vec<_>>>() {
            Ok(pictures) => {
                for picture in pictures {
                    let tokens = picture.token_count();
                    note!("(a picture of {tokens} tokens goes with the next message)");
                    self.attached += &self.conversation.add_picture(picture);
                }
            }
            Err(error) => {
                note!(
                    "note: {error}\n(nothing was attached; the message goes on a line of its own)"
                );
                self.lapse.get_or_insert(Error::new(format!("the picture {typed} was skipped")));
            }
        }
    }

    /// Adds a question and its reply to the conversation, or neither. Returns whether it did.
    fn exchange(&mut self, question: Message) -> Result<bool> {
        const WAYS_ON: &str =
            "/trim forgets the older half, /clear all of it; --ctx sets a larger context";
        self.conversation.messages.push(question);
        let (turn, context) = (self.chat.prepare(&self.conversation)?, self.engine.context());
        let length = turn.prompt.len();
        if length >= context {
            note!(
                "note: the context is full: with that message, which was not sent, it would hold \
                 {length} of {context} tokens\n  {WAYS_ON}"
            );
            self.conversation.messages.pop();
            let skipped = Error::new("a message was skipped, since the context was full");
            self.lapse.get_or_insert(skipped.cure("raise --ctx, or put /clear between messages"));
            return Ok(false);
        }
        let Reply { message, outcome, .. } = self.answer(&turn)?;
        if outcome.finish == Finish::ContextFull {
            note!("note: the context of {context} tokens is full\n  {WAYS_ON}");
        }
        if let (Some(_), Err(cut)) = (&self.conversation.schema, check_whole(&outcome)) {
            note!("note: {cut}");
            self.lapse.get_or_insert(cut);
        }
        if signals::take_interrupt() && message.content.is_empty() {
            note!("(stopped before any answer; the message was taken back)");
            self.conversation.messages.pop();
            return Ok(false);
        }
        self.conversation.messages.push(message);
        Ok(true)
    }

    /// The answer goes to stdout and the reasoning to stderr, unless `--json` collects both.
    fn answer(&mut self, turn: &Turn) -> Result<Reply> {
        let (mut out, mut progress) = (stdout().lock(), PromptProgress::default());
        let mut aside = stderr().dim();
        let (before, mut mid_reasoning) = (self.engine.usage.snapshot(), false);
        let mut request = Request {
            max_tokens: self.max_tokens,
            sampling: self.sampling.clone(),
            stop: self.stop.clone(),
            ..Request::default()
        };
        let mut reader = self.chat.begin(turn, &mut request)?;
        let (id, mut events) = (self.engine.add(request)?, Events::default());
        let reply = 'steps: loop {
            if signals::stop_requested() {
                self.engine.cancel(id);
            }
            self.engine.step(&mut events)?;
            for (_, event) in events.iter() {
                match event {
                    Event::Finished(outcome) => break 'steps reader.finish(outcome.clone()?),
                    Event::Prefill(prefill) => progress.update(prefill),
                    Event::Token(token) => {
                        let Delta { reasoning, answer, .. } = reader.read(&token);
                        if self.json {
                            continue;
                        }
                        if !reasoning.is_empty() {
                            let _ = aside.write_all(reasoning.as_bytes());
                            mid_reasoning = true;
                        }
                        if !answer.is_empty() && std::mem::take(&mut mid_reasoning) {
                            note!("\n");
                        }
                        out.write_all(answer.as_bytes())?;
                        out.flush()?;
                    }
                }
            }
        };
        drop(progress);
        if self.json {
            let Reply { message, outcome, reasoning_tokens } = &reply;
            let result = report::outcome_json(outcome)
                .with("text", &message.content)
                .with("reasoning", &message.reasoning)
                .with("prompt_tokens", turn.prompt.clone())
                .with("generated_tokens", outcome.generated)
                .with("reasoning_tokens", *reasoning_tokens);
            write!(out, "{}", report::with_statistics(result, &self.engine))?;
        }
        writeln!(out)?;
        let used = self.engine.usage.snapshot() - before;
        let _ = writeln!(aside, "{}", report::closing_line(&reply.outcome, &used));
        Ok(reply)
    }
}
