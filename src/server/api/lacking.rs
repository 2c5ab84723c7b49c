//! Fields of other servers that would change a reply, and that we cannot honour. Front ends send
//! them all with every request, so each is refused only when its value switches it on.

use super::Field;
use crate::json::Value;
use crate::server::refusal::Outcome;

/// The values that mean off, beside null and what is empty.
#[derive(Clone, Copy)]
enum Off {
    /// 0 or less.
    Zero,
    /// 1, or as some front ends have it, 0.
    One,
    Flag(bool),
    Empty,
}

const SAMPLER: &str = "this server has no such sampler; leave it out or switch it off";
const SETTING: &str = "this server has no such setting; leave it out";
const SCHEMA: &str = "give a JSON schema instead";
const BIAS: &str = "use 'logit_bias' instead";

/// Each row's fields are separated by spaces.
#[rustfmt::skip]
const EVERYWHERE: [(&str, Off, &str); 10] = [
    ("mirostat mirostat_mode dynatemp_range xtc_probability dry_multiplier top_a top_n_sigma nsigma \
      smoothing_factor epsilon_cutoff eta_cutoff no_repeat_ngram_size penalty_alpha skew \
      adaptive_target", Off::Zero, SAMPLER),
    ("typical_p typ_p typical tfs_z tfs length_penalty guidance_scale encoder_repetition_penalty \
      num_beams min_keep", Off::One, SAMPLER),
    ("dynamic_temperature dynatemp use_beam_search", Off::Flag(false), SAMPLER),
    ("do_sample", Off::Flag(true), "set 'temperature' to 0 instead"),
    ("grammar grammar_string guided_grammar guided_regex guided_choice regex ebnf structural_tag",
        Off::Empty, SCHEMA),
    ("bad_words banned_strings banned_tokens custom_token_bans allowed_token_ids", Off::Empty, BIAS),
    ("n_probs", Off::Zero, "ask for 'logprobs' instead"),
    ("n_indent t_max_predict_ms truncate_prompt_tokens min_length", Off::Zero, SETTING),
    ("include_stop_str_in_output no_stop_trim", Off::Flag(false), SETTING),
    ("logits_processors lora prompt_logprobs prompt_embeds", Off::Empty, SETTING),
];
const IN_CHAT: [(&str, Off, &str); 4] = [
    ("chat_template", Off::Empty, "serve with --template-file instead"),
    ("documents", Off::Empty, "put them in a message, or in 'chat_template_kwargs'"),
    ("skip_special_tokens", Off::Flag(true), "only /v1/completions shows control tokens"),
    ("echo add_special_tokens", Off::Flag(false), SETTING),
];
const IN_COMPLETIONS: [(&str, Off, &str); 1] =
    [("add_special_tokens", Off::Flag(true), "send the prompt as token ids instead")];

impl Off {
    fn is(self, value: &Value) -> bool {
        match (self, value) {
            (_, Value::Null) => true,
            (_, Value::String(text)) => text.is_empty(),
            (_, Value::Array(items)) => items.is_empty(),
            (_, Value::Object(members)) => members.is_empty(),
            (Self::Flag(off), _) => number(value) == Some(f64::from(u8::from(off))),
            (Self::Zero, _) => number(value).is_some_and(|number| number <= 0.0),
            (Self::One, _) => matches!(number(value), Some(0.0 | 1.0)),
            (Self::Empty, _) => *value == Value::Bool(false),
        }
    }
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or(value.as_bool().map(|flag| u8::from(flag).into()))
}

pub fn refuse(request: &Field, is_chat: bool) -> Outcome<()> {
    let own: &[_] = if is_chat { &IN_CHAT } else { &IN_COMPLETIONS };
    for &(keys, off, cure) in EVERYWHERE.iter().chain(own) {
        if let Some(key) = keys.split(' ').find(|&key| !off.is(&request.value[key])) {
            return Err(request.at(key).unsupported(cure));
        }
    }
    let layout = request.at("reasoning_format");
    if is_chat && matches!(layout.value.as_str(), Some("none" | "raw" | "deepseek-legacy")) {
        return Err(
            layout.unsupported("reasoning always comes apart from the content; leave it out")
        );
    }
    let structured = request.at("structured_outputs");
    let is_on = |(key, value): &&(String, Value)| key != "json" && !Off::Empty.is(value);
    if let Some((key, _)) = structured.members()?.iter().find(is_on) {
        return Err(structured.at(key).unsupported(SCHEMA));
    }
    let (opens, continues) =
        (request.at("add_generation_prompt"), request.at("continue_final_message"));
    if is_chat && opens.flag()? == Some(false) && continues.flag()? != Some(true) {
        return Err(opens.unsupported("send 'continue_final_message' with it"));
    }
    Ok(())
}
