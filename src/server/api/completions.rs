//! OpenAI's `/v1/completions`: a prompt with no chat template around it.

use std::collections::HashMap;

use super::chat::Envelope;
use super::{Ask, Field, Input, Prompt, Step, Writer, common};
use crate::json::{Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Events, Kind, Reply, Scored};
use crate::tokenizer::Tokenizer;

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
    let writer = CompletionWriter {
        envelope: Envelope::new(request, "cmpl")?,
        echoes: texts.clone().filter(|_| echoes).map(String::from).collect(),
        scores_prompt: echoes && logprobs.is_some(),
        starts: texts.map(|text| text.chars().count() as isize).collect(),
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
    scores_prompt: bool,
    /// By prompt, the offset of the first token that has a log-probability. In an echo it is below 0
    /// by what the tokenizer put before the text, such as BOS.
    starts: Vec<isize>,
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

    /// A stream's echo waits for its log-probabilities, and goes with what follows it.
    fn after_scored_echo(&self, text: &str, reply: &Reply) -> Value {
        let is_due = self.scores_prompt && !self.sent_chars.contains_key(&reply.index);
        self.wrap(&[if is_due { self.echo(reply) } else { "" }, text].concat(), reply)
    }

    fn logprobs(&self, reply: &Reply) -> Value {
        let scored = reply.unsent_logprobs();
        let column = |cell: fn(&Scored) -> Value| scored.iter().map(cell).collect::<Value>();
        let sent = self.sent_chars.get(&reply.index).unwrap_or(&0);
        let start = self.starts[reply.prompt_index] + *sent as isize;
        let offsets = scored.iter().scan(start, |next, scored| {
            Some(std::mem::replace(next, *next + length_chars(scored) as isize).max(0) as usize)
        });
        object! {
            "tokens": column(|scored| scored.token.text().into()),
            "token_logprobs": column(|scored| logprob(scored).into()),
            "top_logprobs": column(|scored| logprob(scored).map(|_| likeliest(scored)).into()),
            "text_offset": offsets.collect::<Value>(),
        }
    }
}

/// A prompt's first token has none.
fn logprob(scored: &Scored) -> Option<f32> {
    Some(scored.token.logprob).filter(|logprob| !logprob.is_nan())
}

/// Of tokens that read alike, such as parts of characters, the likeliest stands for all.
fn likeliest(scored: &Scored) -> Value {
    scored.alternatives.iter().fold(object! {}, |top, other| match top.get(&other.text()) {
        Some(_) => top,
        None => top.with(&other.text(), other.logprob),
    })
}

fn length_chars(scored: &Scored) -> usize {
    starting_chars(&scored.token.bytes)
}

/// Counts the characters that start in a token.
fn starting_chars(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
}

impl Writer for CompletionWriter {
    fn has_choices(&self) -> bool {
        true
    }

    fn see_prompts(&mut self, prompts: &[Vec<u32>], tokenizer: &Tokenizer) {
        for ((echo, start), tokens) in self.echoes.iter_mut().zip(&mut self.starts).zip(prompts) {
            let spelt: usize = tokens.iter().map(|&id| starting_chars(tokenizer.bytes(id))).sum();
            if echo.is_empty() {
                (*echo, *start) = (tokenizer.decode(tokens), spelt as isize);
            }
            if self.scores_prompt {
                *start -= spelt as isize;
            }
        }
    }

    fn whole(&self, reply: &Reply) -> Value {
        let text = reply.joined(&Kind::Text).unwrap_or_default();
        self.wrap(&format!("{}{text}", self.echo(reply)), reply)
    }

    fn stream(&mut self, step: Step, reply: &Reply, events: &mut Events) {
        match step {
            Step::Started if !self.echoes.is_empty() && !self.scores_prompt => {
                events.data(self.wrap(self.echo(reply), reply))
            }
            Step::Delta(text) => {
                events.data(self.after_scored_echo(text, reply));
                *self.sent_chars.entry(reply.index).or_default() +=
                    reply.unsent_logprobs().iter().map(length_chars).sum::<usize>();
            }
            Step::End => self.envelope.end_choice(self.after_scored_echo("", reply), reply, events),
            Step::Failed(refusal) => Envelope::fail_stream(refusal.for_openai(), events),
            _ => {}
        }
    }
}
