//! A configuration's rotary embedding, read as transformers reads it.

use std::f64::consts::TAU;

use super::config::{context, positive, unsupported};
use crate::error::{Error, Result, fail};
use crate::gguf;
use crate::json::Value;

pub struct Rope<'a> {
    config: &'a Value,
    /// `rope_scaling`, which newer files call `rope_parameters`.
    parameters: &'a Value,
}

impl<'a> Rope<'a> {
    pub fn new(config: &'a Value) -> Result<Self> {
        let is_newer = config["rope_scaling"].members().is_empty();
        let key = if is_newer { "rope_parameters" } else { "rope_scaling" };
        let rope = Self { config, parameters: &config[key] };
        if rope.parameters.members().iter().any(|(_, value)| value.as_object().is_some()) {
            return Err(unsupported(config, key));
        }
        for place in [rope.parameters, config] {
            if positive(place, "partial_rotary_factor")?.is_some_and(|share| share != 1.0) {
                return Err(unsupported(place, "partial_rotary_factor"));
            }
        }
        Ok(rope)
    }

    pub fn keys(&self) -> Result<Vec<(&'static str, gguf::Value)>> {
        let mut keys = vec![("rope.freq_base", (self.base()? as f32).into())];
        let factor = match self.kind() {
            "default" | "llama3" => return Ok(keys),
            "yarn" if self.parameters["factor"].is_null() => {
                context(self.config, "max_position_embeddings")? as f64 / self.original()? as f64
            }
            "linear" | "yarn" => self.number("factor")?,
            kind => fail!("rope scaling of type {kind:?} is not supported"),
        };
        keys.push(("rope.scaling.type", self.kind().into()));
        keys.push(("rope.scaling.factor", (factor as f32).into()));
        if self.kind() == "linear" {
            return Ok(keys);
        }
        keys.push(("rope.scaling.original_context_length", (self.original()? as u32).into()));
        let gain = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let mscales = self.unless_zero("mscale")?.zip(self.unless_zero("mscale_all_dim")?);
        let magnitude = positive(self.parameters, "attention_factor")?
            .or(mscales.map(|(rotated, all)| gain(rotated) / gain(all)));
        for (key, value) in [
            // The file's factor multiplies YaRN's usual one, which the configuration's replaces.
            ("rope.scaling.attn_factor", magnitude.map(|magnitude| magnitude / gain(1.0))),
            ("rope.scaling.yarn_beta_fast", self.unless_zero("beta_fast")?),
            ("rope.scaling.yarn_beta_slow", self.unless_zero("beta_slow")?),
        ] {
            keys.extend(value.map(|value| (key, (value as f32).into())));
        }
        match self.parameters.get("truncate") {
            None | Some(Value::Bool(true)) => {}
            Some(Value::Bool(false) | Value::Null) => {
                keys.push(("rope.scaling.yarn_truncate", false.into()));
            }
            Some(_) => fail!("truncate must be true or false"),
        }
        Ok(keys)
    }

    /// Llama 3's scaling, as what each rotary frequency is divided by.
    pub fn divisors(&self, head_width: usize) -> Result<Option<Vec<f32>>> {
        if self.kind() != "llama3" {
            return Ok(None);
        }
        let (base, factor, context) = (self.base()?, self.number("factor")?, self.original()?);
        let (low, high) = (self.number("low_freq_factor")?, self.number("high_freq_factor")?);
        let divisor = |pair: usize| {
            let turns = context as f64 / (TAU * base.powf(2.0 * pair as f64 / head_width as f64));
            let kept = ((turns - low) / (high - low).max(1e-9)).clamp(0.0, 1.0);
            ((1.0 - kept) / factor + kept).recip() as f32
        };
        Ok(Some((0..head_width / 2).map(divisor).collect()))
    }

    fn kind(&self) -> &str {
        let named = |key: &str| self.parameters[key].as_str();
        named("rope_type").or(named("type")).unwrap_or("default")
    }

    fn base(&self) -> Result<f64> {
        let base =
            positive(self.parameters, "rope_theta")?.or(positive(self.config, "rope_theta")?);
        base.ok_or_else(|| Error::new("rope_theta must be a number above 0"))
    }

    /// The context before scaling.
    fn original(&self) -> Result<usize> {
        const KEY: &str = "original_max_position_embeddings";
        match [self.config, self.parameters].into_iter().find(|place| !place[KEY].is_null()) {
            Some(place) => context(place, KEY),
            None => context(self.config, "max_position_embeddings"),
        }
    }

    fn number(&self, key: &str) -> Result<f64> {
        let number = positive(self.parameters, key)?;
        number.ok_or_else(|| Error::new(format!("rope_scaling lacks {key}")))
    }

    fn unless_zero(&self, key: &str) -> Result<Option<f64>> {
        let is_zero = self.parameters[key].as_f64() == Some(0.0);
        if is_zero { Ok(None) } else { positive(self.parameters, key) }
    }
}
