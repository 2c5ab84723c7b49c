//! What the server has done, for `/stats` and Prometheus.

use std::fmt::Write;
use std::time::Instant;

use super::reply::{Counts, Ending};
use crate::error::Result;
use crate::experts::{Tier, Usage};
use crate::json::{Value, object};

pub struct Stats {
    started: Instant,
    is_running: bool,
    /// The generation that is running, or else the last one.
    pub latest: Counts,
    /// All the generations that have ended.
    totals: Counts,
    completed: u64,
    cancelled: u64,
    failed: u64,
    pub refused: u64,
}

impl Stats {
    pub fn new() -> Self {
        let (latest, totals) = Default::default();
        let started = Instant::now();
        Self {
            started,
            is_running: false,
            latest,
            totals,
            completed: 0,
            cancelled: 0,
            failed: 0,
            refused: 0,
        }
    }

    pub fn start_generation(&mut self, counts: Counts) {
        (self.is_running, self.latest) = (true, counts);
    }

    /// A generation that was cancelled has no ending.
    pub fn end_generation(&mut self, ending: &Result<Option<Ending>>) {
        match ending {
            Ok(Some(_)) => self.completed += 1,
            Ok(None) => self.cancelled += 1,
            Err(_) => self.failed += 1,
        }
        let (totals, latest) = (&mut self.totals, self.latest);
        totals.read += latest.read;
        totals.cached += latest.cached;
        totals.generated += latest.generated;
        totals.prefill_time += latest.prefill_time;
        totals.decode_time += latest.decode_time;
        self.is_running = false;
    }

    /// Numbers at the top are gauges. Those under `totals` and `experts` only ever rise.
    pub fn report(&self, waiting: usize, context_tokens: usize, usage: &Usage) -> Value {
        let experts = usage.snapshot().named().map(|(name, count)| (name.into(), count.into()));
        object! {
            "uptime_seconds": self.started.elapsed().as_secs(),
            "context_tokens": context_tokens,
            "running": u8::from(self.is_running),
            "waiting": waiting,
            "latest": self.latest.timings().with("prompt_tokens", self.latest.prompt),
            "totals": object! {
                "completed": self.completed,
                "cancelled": self.cancelled,
                "failed": self.failed,
                "refused": self.refused,
                "prompt_tokens": self.totals.read,
                "cached_tokens": self.totals.cached,
                "generated_tokens": self.totals.generated,
                "prefill_seconds": self.totals.prefill_time.as_secs_f64(),
                "decode_seconds": self.totals.decode_time.as_secs_f64(),
            },
            "experts": Value::Object(experts.collect()),
        }
    }
}

/// A [`Stats::report`] in Prometheus's text format.
pub fn metrics(report: &Value) -> String {
    let mut text = String::new();
    for (values, prefix, suffix, kind) in [
        (report, "", "", "gauge"),
        (&report["totals"], "", "_total", "counter"),
        (&report["experts"], "experts_", "_total", "counter"),
    ] {
        for (name, value) in values.members().iter().filter(|(_, value)| value.as_f64().is_some()) {
            let name = format!("pulsar_{prefix}{name}{suffix}");
            let _ = writeln!(text, "# TYPE {name} {kind}\n{name} {value}");
        }
    }
    text
}

/// For each layer, a letter for each expert's tier, and how often each has been picked.
pub fn expert_map(usage: &Usage) -> Value {
    let catalog = usage.catalog();
    let layers = catalog.banks().map(|(bank, description)| {
        let ids = (0..catalog.span(bank).len()).map(|expert| catalog.id(bank, expert));
        let tiers = ids.clone().map(|id| match usage.tier(id) {
            Tier::Vram => 'v',
            Tier::Ram => 'r',
            Tier::Disk => 'd',
        });
        object! {
            "layer": description.layer,
            "tiers": tiers.collect::<String>(),
            "picks": ids.map(|id| usage.picks(id)).collect::<Value>(),
        }
    });
    object! {"layers": layers.collect::<Value>()}
}
