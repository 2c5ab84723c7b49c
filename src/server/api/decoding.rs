//! What every API may say about decoding. Settings of llama.cpp's and vLLM's servers are read too,
//! as their clients send them.

use super::common::limit;
use super::{Ask, Field, Input, lacking};
use crate::engine::Sampling;
use crate::json::Value;
use crate::server::refusal::Outcome;

const MAX_CHOICES: i64 = 128;
/// Of all the prompts of a request.
const MAX_REPLIES: usize = 4096;
const MAX_SALT_BYTES: usize = 1024;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;
const OTHER_LIMITS: [&str; 5] =
    ["n_predict", "num_predict", "max_new_tokens", "max_completion_tokens", "max_output_tokens"];

pub struct Decoding {
    /// How many replies each prompt gets.
    pub choices: usize,
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub stop_tokens: Vec<u32>,
    pub logprobs: Option<usize>,
    /// Whether the prompt's tokens have log-probabilities too, and so does an end token.
    pub scores_prompt: bool,
    pub ignore_end: bool,
    pub skips_cache: bool,
    pub cache_salt: String,
    pub show_controls: bool,
    /// Whether the answer is held to a schema, and so is of use only when whole.
    pub is_json: bool,
}

impl Decoding {
    /// `tokens` is the size of the vocabulary.
    pub fn read(request: &Field, ask: &Ask, defaults: &Sampling, tokens: usize) -> Outcome<Self> {
        let choices = choices(request, ask)?;
        let (is_chat, is_json) = match &ask.input {
            Input::Chat(conversation) => (true, conversation.schema.is_some()),
            Input::Plain(_, schema) => (false, schema.is_some()),
        };
        lacking::refuse(request, is_chat)?;

        let own_limit = request.at(ask.max_tokens_key).or(request.at("max_tokens"));
        let mut max_tokens = limit(&own_limit)?.unwrap_or(usize::MAX);
        for key in OTHER_LIMITS {
            max_tokens = max_tokens.min(limit(&request.at(key))?.unwrap_or(usize::MAX));
        }
        let least = request.at("min_tokens").or(request.at("min_new_tokens"));
        let min_tokens = least.integer(0..=i64::MAX)?.unwrap_or(0) as usize;
        if min_tokens > max_tokens {
            return Err(least.invalid(format!("is above the limit of {max_tokens} tokens")));
        } else if min_tokens > 1 && is_json {
            return Err(least.unsupported("JSON ends where its value does; bound the schema"));
        }
        let ignore_end = request.at("ignore_eos").or(request.at("ban_eos_token"));
        Ok(Self {
            choices,
            max_tokens,
            min_tokens,
            sampling: sampling(request, defaults, tokens)?,
            stop: [
                stop_strings(&request.at("stop"))?,
                stop_strings(&request.at("stop_sequences"))?,
            ]
            .concat(),
            stop_tokens: stop_tokens(&request.at("stop_token_ids"), tokens)?,
            logprobs: ask.logprobs,
            scores_prompt: !is_chat
                && ask.logprobs.is_some()
                && request.at("echo").flag()? == Some(true),
            ignore_end: ignore_end.flag()?.unwrap_or(false),
            skips_cache: request.at("cache_prompt").flag()? == Some(false),
            cache_salt: cache_salt(&request.at("cache_salt"))?,
            show_controls: request.at("skip_special_tokens").flag()? == Some(false),
            is_json,
        })
    }
}

fn choices(request: &Field, ask: &Ask) -> Outcome<usize> {
    let (field, best_of) = (request.at("n").or(request.at("n_cmpl")), request.at("best_of"));
    let choices = field.integer(1..=MAX_CHOICES)?.unwrap_or(1);
    if choices > 1 && !ask.writer.has_choices() {
        return Err(field.unsupported("this API has one reply; send a request for each"));
    } else if best_of.integer(1..=i64::MAX)?.is_some_and(|count| count > choices) {
        return Err(best_of.unsupported("ask for that many with 'n', and choose among them"));
    }
    match &ask.input {
        Input::Plain(prompts, _) if prompts.len() * choices as usize > MAX_REPLIES => {
            let limit = format!("times 'n' is past the limit of {MAX_REPLIES} choices");
            Err(request.at("prompt").invalid(limit))
        }
        _ => Ok(choices as usize),
    }
}

fn cache_salt(field: &Field) -> Outcome<String> {
    match field.text_or_empty()? {
        salt if salt.len() <= MAX_SALT_BYTES => Ok(salt),
        _ => Err(field.invalid(format!("may hold {MAX_SALT_BYTES} bytes"))),
    }
}

fn sampling(request: &Field, defaults: &Sampling, tokens: usize) -> Outcome<Sampling> {
    let number = |key, range, default| request.at(key).number(range).map(|n| n.unwrap_or(default));
    let first_of =
        |keys: [&str; 3]| request.at(keys[0]).or(request.at(keys[1])).or(request.at(keys[2]));
    let repeat_penalty = first_of(["repeat_penalty", "repetition_penalty", "rep_pen"]);
    let window = first_of(["repeat_last_n", "repetition_penalty_range", "rep_pen_range"]);
    let top_k = request.at("top_k").integer(-1..=i64::MAX)?;
    let sampling = Sampling {
        temperature: number("temperature", 0.0..=100.0, defaults.temperature)?,
        temperature_last: request.at("temperature_last").flag()?.unwrap_or(false),
        top_k: top_k.map_or(defaults.top_k, |count| count.max(0) as usize),
        top_p: number("top_p", 0.0..=1.0, defaults.top_p)?,
        min_p: number("min_p", 0.0..=1.0, defaults.min_p)?,
        seed: seed(&request.at("seed"))?.or(defaults.seed),
        presence_penalty: number("presence_penalty", -2.0..=2.0, defaults.presence_penalty)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, defaults.frequency_penalty)?,
        repeat_penalty: repeat_penalty.number(0.01..=10.0)?.unwrap_or(defaults.repeat_penalty),
        repeat_last_n: match window.integer(-1..=i64::MAX)? {
            // In the other servers' spellings, 0 is the whole context.
            Some(0) if request.at("repeat_last_n").is_absent() => usize::MAX,
            Some(count) => count.try_into().unwrap_or(usize::MAX),
            None => defaults.repeat_last_n,
        },
        logit_bias: logit_bias(&request.at("logit_bias"), tokens)?,
    };
    in_order(&request.at("samplers"), sampling)
}

/// Any 64 bits, signed or not. -1 is none.
fn seed(field: &Field) -> Outcome<Option<u64>> {
    let whole = |number: &f64| number.fract() == 0.0;
    let seed = match field.value {
        Value::Null => return Ok(None),
        Value::Float(number) => Some(*number).filter(whole).map(|number| number as i128),
        value => value.as_i64().map(i128::from).or(value.as_u64().map(i128::from)),
    };
    match seed.filter(|seed| (i64::MIN.into()..=u64::MAX.into()).contains(seed)) {
        Some(seed) => Ok((seed != -1).then_some(seed as u64)),
        None => Err(field.invalid("must be a whole number that fits in 64 bits")),
    }
}

/// Applies llama.cpp's list of the samplers to run.
fn in_order(field: &Field, mut sampling: Sampling) -> Outcome<Sampling> {
    if field.is_absent() {
        return Ok(sampling);
    }
    let names: Vec<&str> =
        field.items()?.map(|name| name.required_text()).collect::<Outcome<_>>()?;
    let place = |wanted| names.iter().position(|name| name.replace('-', "_") == wanted);
    let [penalties, top_k, top_p, min_p, temperature] =
        ["penalties", "top_k", "top_p", "min_p", "temperature"].map(place);
    if penalties.is_none() {
        (sampling.presence_penalty, sampling.frequency_penalty) = (0.0, 0.0);
        sampling.repeat_penalty = 1.0;
    }
    sampling.top_k = top_k.map_or(0, |_| sampling.top_k);
    sampling.top_p = top_p.map_or(1.0, |_| sampling.top_p);
    sampling.min_p = min_p.map_or(0.0, |_| sampling.min_p);
    sampling.temperature = temperature.map_or(1.0, |_| sampling.temperature);

    let (top_p, min_p) =
        (top_p.filter(|_| sampling.top_p < 1.0), min_p.filter(|_| sampling.min_p > 0.0));
    let is_penalized = sampling.repeat_penalty != 1.0
        || sampling.presence_penalty != 0.0
        || sampling.frequency_penalty != 0.0;
    let steps =
        [penalties.filter(|_| is_penalized), top_k.filter(|_| sampling.top_k > 0), top_p, min_p];
    sampling.temperature_last = temperature > top_p.max(min_p);
    let splits = !sampling.temperature_last && top_p.is_some_and(|at| temperature > Some(at));
    if splits || !steps.iter().flatten().is_sorted() {
        let order = "penalties, top_k, top_p, min_p, with temperature before or after the last two";
        return Err(field.unsupported(format!("the order must be {order}")));
    }
    Ok(sampling)
}

fn stop_tokens(field: &Field, tokens: usize) -> Outcome<Vec<u32>> {
    if field.items()?.len() > MAX_STOP_TOKENS {
        return Err(field.invalid(format!("may hold {MAX_STOP_TOKENS} ids")));
    }
    let id = |id: Field| id.integer(0..=tokens as i64 - 1)?.ok_or_else(|| id.invalid("is null"));
    field.items()?.map(|item| Ok(id(item)? as u32)).collect()
}

fn logit_bias(field: &Field, tokens: usize) -> Outcome<Vec<(u32, f32)>> {
    if field.value.as_array() == Some(&[]) {
        return Ok(Vec::new());
    }
    let read = |(id, bias): &(String, Value)| {
        let id = id.parse().ok().filter(|&id: &u32| (id as usize) < tokens);
        let bias = bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32);
        id.zip(bias).ok_or_else(|| {
            field.invalid(format!("must map token ids below {tokens} to numbers from -100 to 100"))
        })
    };
    field.members()?.iter().map(read).collect()
}

fn stop_strings(field: &Field) -> Outcome<Vec<String>> {
    let stops: Vec<&str> = match field.value {
        Value::String(stop) => vec![stop],
        _ => field.items()?.map(|stop| stop.required_text()).collect::<Outcome<_>>()?,
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(
            field.invalid(format!("may hold {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes"))
        );
    }
    Ok(stops.into_iter().filter(|stop| !stop.is_empty()).map(String::from).collect())
}
