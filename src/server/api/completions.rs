//! OpenAI's `/v1/completions`: a prompt with no chat template around it.

use std::collections::HashMap;

use super::chat::Envelope;
use super::{Ask, Field, Input, Prompt, Step, Writer, common};
use crate::json::{Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Events, Kind, Reply, Scored};

pub fn read(request: &Field) -> Outcome<Ask> {
    request.at("suffix").refuse("write the model's fill-in-the-middle tokens in the prompt")?;
    let schema = common::schema(request, &request.at("response_format"))?;
    let prompts = prompts(&request.at("prompt"))?;
    let logprobs = common::alternatives(&request.at("logprobs"))?;
    let texts = prompts.iter().map(|prompt| match prompt {
        Prompt::Text(text) => text.as_str(),
        Prompt::Tokens(_) => "",
    });
    let echoes = request.at("echo").flag()? == Some(true);
    if echoes && (logprobs.is_some() || texts.clone().any(str::is_empty)) {
        return Err(request.at("echo").unsupported("it needs a text prompt, and no 'logprobs'"));
    }
    let writer = CompletionWriter {
        envelope: Envelope::new(request, "cmpl")?,
        echoes: texts.clone().filter(|_| echoes).map(String::from).collect(),
        prompt_chars: texts.map(|text| text.chars().count()).collect(),
        sent_chars: HashMap::new(),
    };
    let input = Input::Plain(prompts, schema);
    Ok(Ask { input, max_tokens_key: "max_tokens", logprobs, writer: Box::new(writer) })
}

fn prompts(field: &Field) -> Outcome<Vec<Prompt>> {
    match field.value.items().first() {
        Some(Value::String(_) | Value::Array(_)) => {
            field.items()?.map(|one| prompt(&one)).collect()
        }
        _ => Ok(vec![prompt(field)?]),
    }
}

fn prompt(field: &Field) -> Outcome<Prompt> {
    if !matches!(field.value, Value::Array(_)) {
        return Ok(Prompt::Text(field.required_text()?.into()));
    }
    let id = |id: Field| id.integer(0..=u32::MAX.into())?.ok_or_else(|| id.invalid("is null"));
    field.items()?.map(|item| Ok(id(item)? as u32)).collect::<Outcome<_>>().map(Prompt::Tokens)
}

struct CompletionWriter {
    envelope: Envelope,
    /// By prompt, or none.
    echoes: Vec<String>,
    prompt_chars: Vec<usize>,
    /// By choice: the length of the tokens whose log-probabilities a stream has sent.
    sent_chars: HashMap<usize, usize>,
}

impl CompletionWriter {
    fn wrap(&self, text: &str, reply: &Reply) -> Value {
        let logprobs = (!reply.unsent_logprobs().is_empty()).then(|| self.logprobs(reply));
        self.envelope.wrap("text_completion", object! {"text": text, "logprobs": logprobs}, reply)
    }

    fn echo(&self, reply: &Reply) -> &str {
        self.echoes.get(reply.prompt_index).map_or("", String::as_str)
    }

    fn logprobs(&self, reply: &Reply) -> Value {
        let scored = reply.unsent_logprobs();
        let column = |cell: fn(&Scored) -> Value| scored.iter().map(cell).collect::<Value>();
        let sent = self.sent_chars.get(&reply.index).unwrap_or(&0);
        let start = self.prompt_chars[reply.prompt_index] + sent;
        let offsets = scored.iter().scan(start, |next, scored| {
            Some(std::mem::replace(next, *next + length_chars(scored)))
        });
        object! {
            "tokens": column(|scored| scored.token.text().into()),
            "token_logprobs": column(|scored| scored.token.logprob.into()),
            "top_logprobs": column(likeliest),
            "text_offset": offsets.collect::<Value>(),
        }
    }
}

/// Of tokens that read alike, such as parts of characters, the likeliest stands for all.
fn likeliest(scored: &Scored) -> Value {
    scored.alternatives.iter().fold(object! {}, |top, other| match top.get(&other.text()) {
        Some(_) => top,
        None => top.with(&other.text(), other.logprob),
    })
}

/// Counts the characters that start in this token.
fn length_chars(scored: &Scored) -> usize {
    scored.token.bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
}

impl Writer for CompletionWriter {
    fn has_choices(&self) -> bool {
        true
    }

    fn whole(&self, reply: &Reply) -> Value {
        let text = reply.joined(&Kind::Text).unwrap_or_default();
        self.wrap(&format!("{}{text}", self.echo(reply)), reply)
    }

    fn stream(&mut self, step: Step, reply: &Reply, events: &mut Events) {
        match step {
            Step::Started if !self.echoes.is_empty() => {
                events.data(self.wrap(self.echo(reply), reply))
            }
            Step::Delta(text) => {
                events.data(self.wrap(text, reply));
                *self.sent_chars.entry(reply.index).or_default() +=
                    reply.unsent_logprobs().iter().map(length_chars).sum::<usize>();
            }
            Step::End => self.envelope.end_choice(self.wrap("", reply), reply, events),
            Step::Failed(refusal) => Envelope::fail_stream(refusal.for_openai(), events),
            _ => {}
        }
    }
}
