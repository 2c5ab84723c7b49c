//! Turns a request's tools, schema and reasoning settings into the paths that a reply may take.

use std::sync::Arc;

use super::conversation::{Conversation, Tool, ToolChoice};
use super::dialect::{Arguments, Dialect, Effect, Syntax};
use super::history::short_id;
use super::markup;
use super::reply::Start;
use super::schema::{Grammar, Matcher};
use crate::error::{Result, ensure};
use crate::json::Value;
use crate::tokenizer::Tokenizer;

/// What a reply is bound to, worked out before the model runs.
pub struct Rules {
    pub(super) syntax: Syntax,
    pub(super) tools: Arc<[Tool]>,
    pub(super) start: Start,
    pub(super) reasoning: Reasoning,
    pub single_call: bool,
    /// The ways in which the reply may go on from its reasoning. With none, it is free.
    pub(super) duties: Vec<Arc<Path>>,
    /// Where calls come in a list, what follows the arguments of one that is not the last.
    pub(super) list_goes_on: Option<String>,
    /// The start of the answer's JSON, if the prompt ends with that.
    pub(super) begun_json: Option<String>,
    pub(super) reason: Arc<Path>,
    /// From the marker that closes reasoning to where a duty starts.
    pub(super) after_reasoning: Vec<u32>,
    /// Ends reasoning; and for a model that opens it again, ends it and starts the answer.
    pub(super) cuts: [Vec<u32>; 2],
}

/// How far a reply may reason.
#[derive(Clone, Copy)]
pub struct Reasoning {
    /// Without it, a duty cannot be put off by reasoning: the model would take that for a way out.
    pub is_known: bool,
    pub budget_tokens: Option<usize>,
}

/// Tokens to write, and what they lead to.
pub(super) struct Path {
    pub(super) tokens: Vec<u32>,
    pub(super) goal: Goal,
    /// Whether it is taken only as the model's first pick. An opener such as a plain `<` is often
    /// likelier than JSON where the model wants prose, and would have it call for ever.
    pub(super) is_optional: bool,
}

pub(super) enum Goal {
    Reasoning,
    Answer(Arc<Grammar>),
    /// The schema of JSON arguments, and what closes the call. Of many tools, only the one called
    /// is compiled.
    Call(Value, Vec<u32>),
    RawCall,
}

impl Rules {
    pub fn new(
        conversation: &Conversation,
        syntax: &Syntax,
        start: Start,
        reasoning: Reasoning,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let fill = |pattern: &str, fields: &[(&str, &str)]| {
            tokenizer.encode_segments(&markup::fill(&syntax.spell(pattern), fields))
        };
        let encode = |text: &str| fill(text, &[]);
        let (dialect, tools) = (syntax.dialect, conversation.offered_tools());
        let must_call = !matches!(conversation.tool_choice, ToolChoice::Auto | ToolChoice::None);
        let schema = conversation.schema.as_ref().filter(|_| !must_call);
        let grammar = schema.map(Grammar::strict).transpose()?;
        let begun = conversation.split_begun().1;
        let begun_json = grammar.as_ref().map_or(Ok(None), |it| begun_json(it, begun))?;
        let callable: Vec<&Tool> = match &conversation.tool_choice {
            ToolChoice::Named(name) => tools.iter().filter(|tool| tool.name == *name).collect(),
            ToolChoice::Auto if schema.is_none() || begun_json.is_some() => Vec::new(),
            _ => tools.iter().collect(),
        };
        ensure!(
            !must_call || !callable.is_empty(),
            "tool_choice asks for a tool that is not among the tools"
        );

        let mut duties = Vec::new();
        if let Some(grammar) = grammar {
            duties.push(Path {
                tokens: encode(dialect.open_answer),
                goal: Goal::Answer(grammar),
                is_optional: false,
            });
        }
        let ([before, between, after], call) = (dialect.calls.section, dialect.calls.call);
        let (head, tail) = call.split_once("{arguments}").unwrap_or_default();
        // In a list, a call has no marker of its own with which the model could start another.
        let is_list = !after.is_empty() && call.trim_start().starts_with('{');
        // A space belongs to the token after it.
        let head = format!("{}{}", before.trim_start(), head.trim_end_matches(' '));
        // A model that is refused its own way to open a call answers instead, if it may.
        let heads = if must_call { vec![head] } else { with_each_opener(head, dialect) };
        let list_goes_on = is_list.then(|| format!("{tail}{}", between.trim_end()));
        let tail = format!("{tail}{}", if is_list { after } else { "" });
        let id = short_id(conversation.messages.iter().map(|message| message.calls.len()).sum());
        for tool in callable {
            let name = syntax.written_name(&tool.name);
            let fields = [("name", &*name), ("id", &id), ("index", "0"), ("number", "1")];
            for (index, head) in heads.iter().enumerate() {
                let goal = match dialect.calls.arguments {
                    Arguments::Json => {
                        Goal::Call(tool.schema().with("type", "object"), fill(&tail, &fields))
                    }
                    Arguments::Each(_) => Goal::RawCall,
                };
                duties.push(Path { tokens: fill(head, &fields), goal, is_optional: index > 0 });
            }
        }
        Ok(Self {
            syntax: syntax.clone(),
            tools: tools.into(),
            start,
            reasoning,
            single_call: conversation.single_call
                || matches!(conversation.tool_choice, ToolChoice::Named(_))
                || (is_list && must_call),
            duties: duties.into_iter().map(Arc::new).collect(),
            list_goes_on,
            begun_json: begun_json.map(String::from),
            reason: Arc::new(Path {
                tokens: encode(dialect.open_reasoning),
                goal: Goal::Reasoning,
                is_optional: false,
            }),
            after_reasoning: encode(dialect.after_reasoning),
            cuts: ["", dialect.open_answer].map(|then| encode(&(syntax.leave_reasoning() + then))),
        })
    }
}

/// The text with which the reply was begun, if it is the start of the JSON, and not words before it.
fn begun_json<'a>(grammar: &Arc<Grammar>, begun: &'a str) -> Result<Option<&'a str>> {
    let start = begun.trim_ascii();
    let fits = !start.is_empty() && Matcher::after(Arc::clone(grammar), begun).is_some();
    ensure!(
        fits || !start.starts_with(['{', '[']),
        "the assistant's last message is to be continued, but no JSON that the schema allows \
         starts with it; give only the start of that JSON, with its required keys in the \
         schema's order, or leave the message out"
    );
    Ok(fits.then_some(begun))
}

/// The start of a call as the template writes it, and from each other marker that opens one.
fn with_each_opener(head: String, dialect: &Dialect) -> Vec<String> {
    let markers = dialect.markers.iter().filter(|(_, effect)| *effect == Effect::OpenCall);
    let openers = markers.map(|(marker, _)| *marker);
    let unopened = openers.clone().find_map(|opener| head.strip_prefix(opener)).unwrap_or(&head);
    let others = openers.filter_map(|opener| match head.find(opener) {
        Some(0) => None,
        Some(at) => Some(head[at..].to_owned()),
        None => Some(format!("{opener}{unopened}")),
    });
    [head.clone()].into_iter().chain(others).collect()
}
