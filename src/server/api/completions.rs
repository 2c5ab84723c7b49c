//! OpenAI's `/v1/completions`: a prompt with no chat template around it.

use super::chat::Envelope;
use super::{Ask, Field, Input, Prompt, Step, Writer, common};
use crate::json::{Value, object};
use crate::server::refusal::Outcome;
use crate::server::reply::{Events, Kind, Reply, Scored};

pub fn read(request: &Field) -> Outcome<Ask> {
    request.at("suffix").refuse("write the model's fill-in-the-middle tokens in the prompt")?;
    let schema = common::schema(request, &request.at("response_format"))?;
    let prompt = prompt(&request.at("prompt"))?;
    let logprobs = common::alternatives(&request.at("logprobs"))?;
    let text = if let Prompt::Text(text) = &prompt { text.as_str() } else { "" };
    let echoes = request.at("echo").flag()? == Some(true);
    if echoes && (logprobs.is_some() || text.is_empty()) {
        return Err(request.at("echo").unsupported("it needs a text prompt, and no 'logprobs'"));
    }
    let writer = CompletionWriter {
        envelope: Envelope::new(request, "cmpl")?,
        echo: if echoes { text.into() } else { String::new() },
        offset_chars: text.chars().count(),
    };
    let input = Input::Plain(prompt, schema);
    Ok(Ask { input, max_tokens_key: "max_tokens", logprobs, writer: Box::new(writer) })
}

fn prompt(field: &Field) -> Outcome<Prompt> {
    if !matches!(field.value, Value::Array(_)) {
        return Ok(Prompt::Text(field.required_text()?.into()));
    }
    let mut items = field.items()?;
    if !matches!(field.value[0], Value::String(_) | Value::Array(_)) {
        let id = |id: Field| id.integer(0..=u32::MAX.into())?.ok_or_else(|| id.invalid("is null"));
        return items.map(|item| Ok(id(item)? as u32)).collect::<Outcome<_>>().map(Prompt::Tokens);
    }
    match (items.next(), items.next()) {
        (Some(only), None) => prompt(&only),
        _ => Err(field.unsupported("send a request for each prompt")),
    }
}

struct CompletionWriter {
    envelope: Envelope,
    echo: String,
    /// Where the first of the reply's log-probabilities stands in the prompt and its completion.
    offset_chars: usize,
}

impl CompletionWriter {
    fn wrap(&self, text: &str, reply: &Reply) -> Value {
        let scored = reply.unsent_logprobs();
        let logprobs = (!scored.is_empty()).then(|| self.logprobs(scored));
        self.envelope.wrap("text_completion", object! {"text": text, "logprobs": logprobs}, reply)
    }

    fn logprobs(&self, scored: &[Scored]) -> Value {
        let column = |cell: fn(&Scored) -> Value| scored.iter().map(cell).collect::<Value>();
        let offsets = scored.iter().scan(self.offset_chars, |next, scored| {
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
    fn whole(&self, reply: &Reply) -> Value {
        self.wrap(&(self.echo.clone() + &reply.joined(&Kind::Text).unwrap_or_default()), reply)
    }

    fn stream(&mut self, step: Step, reply: &Reply, events: &mut Events) {
        match step {
            Step::Started if !self.echo.is_empty() => events.data(self.wrap(&self.echo, reply)),
            Step::Delta(text) => {
                events.data(self.wrap(text, reply));
                self.offset_chars +=
                    reply.unsent_logprobs().iter().map(length_chars).sum::<usize>();
            }
            Step::End => self.envelope.end_stream(self.wrap("", reply), events),
            Step::Failed(refusal) => Envelope::fail_stream(refusal.for_openai(), events),
            _ => {}
        }
    }
}
