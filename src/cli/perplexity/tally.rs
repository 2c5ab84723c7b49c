//! The figures of a run: its perplexity, and how far it is from a saved one.

use std::fmt;

use super::saved::SavedRun;
use crate::engine::PromptToken;
use crate::error::{Context, Result, ensure};
use crate::json::{Value, object};

#[derive(Default)]
struct Mean {
    count: usize,
    sum: f64,
    squares: f64,
}

impl Mean {
    fn add(&mut self, value: f64) {
        self.count += 1;
        self.sum += value;
        self.squares += value * value;
    }

    /// With its standard error.
    fn value(&self) -> (f64, f64) {
        let (count, mean) = (self.count as f64, self.sum / self.count as f64);
        let variance = (self.squares / count - mean * mean).max(0.0);
        (mean, (variance / (count - 1.0).max(1.0)).sqrt())
    }

    fn exponential(&self) -> (f64, f64) {
        let (mean, error) = self.value();
        (mean.exp(), mean.exp() * error)
    }
}

#[derive(Default)]
pub struct Tally {
    /// The run that is being written.
    pub saved: Option<SavedRun>,
    base: Option<SavedRun>,
    loss: Mean,
    base_loss: Mean,
    divergence: Mean,
    same_top: Mean,
}

impl Tally {
    pub fn new(base: Option<SavedRun>) -> Self {
        Self { base, ..Self::default() }
    }

    /// `row` counts the scored tokens of the whole text.
    pub fn add(&mut self, row: usize, token: &PromptToken) -> Result<()> {
        ensure!(
            token.logprob.is_finite(),
            "the model gave a token no probability: is its file damaged?"
        );
        self.loss.add(-f64::from(token.logprob));
        if let Some(saved) = &mut self.saved {
            saved.write(row, token).context(|| "cannot save the run")?;
        }
        if let Some(base) = &mut self.base {
            let found = base.compare(row, token).context(|| "cannot read the saved run")?;
            self.base_loss.add(-f64::from(found.logprob));
            self.divergence.add(found.divergence);
            self.same_top.add(f64::from(u8::from(found.has_same_top)));
        }
        Ok(())
    }

    pub fn json(&self) -> Value {
        let mut figures = vec![("perplexity", self.loss.exponential())];
        if self.base.is_some() {
            figures.extend([
                ("base_perplexity", self.base_loss.exponential()),
                ("kl_divergence", self.divergence.value()),
                ("same_top_token", self.same_top.value()),
            ]);
        }
        let with = |json: Value, (name, (value, error)): (&str, (f64, f64))| {
            json.with(name, value).with(&format!("{name}_error"), error)
        };
        figures.into_iter().fold(object! {"scored_tokens": self.loss.count}, with)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.base.is_some() {
            let (base, divergence) = (self.base_loss.exponential(), self.divergence.value());
            let (share, error) = self.same_top.value();
            writeln!(f, "saved run's perplexity {:.4} ± {:.4}", base.0, base.1)?;
            writeln!(f, "KL divergence {:.6} ± {:.6}", divergence.0, divergence.1)?;
            writeln!(f, "same top token {:.2}% ± {:.2}%", 100.0 * share, 100.0 * error)?;
        }
        let (perplexity, error) = self.loss.exponential();
        write!(f, "perplexity {perplexity:.4} ± {error:.4}")
    }
}
