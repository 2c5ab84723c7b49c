//! What the server has done, for `/stats` and Prometheus.

use std::fmt::Write;
use std::time::{Duration, Instant};

use super::reply::Counts;
use crate::engine::LoadReport;
use crate::experts::{Tier, Usage};
use crate::json::{Value, object};

/// The upper bounds of the histogram of waits for a first token, in seconds.
const WAIT_BOUNDS_S: [f64; 12] =
    [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 3e3];

pub struct Stats {
    started: Instant,
    pub load: LoadReport,
    /// The generation that started last.
    pub latest: Counts,
    pub totals: Totals,
    /// For each bound, the waits that were no longer.
    waits: [u64; WAIT_BOUNDS_S.len()],
    wait_count: u64,
    wait_time: Duration,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// Generations, of which a request has one for each choice.
    pub completed: u64,
    pub cancelled: u64,
    pub failed: u64,
    pub refused: u64,
    pub prompt_tokens: usize,
    /// The part of `prompt_tokens` that was not computed.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// The part of `generated_tokens` that decode steps gave: a first token comes with its prompt.
    pub decoded_tokens: usize,
    /// The engine's time in steps of each kind, however many requests shared them.
    pub prefill_time: Duration,
    pub decode_time: Duration,
}

impl Stats {
    pub fn new(load: LoadReport) -> Self {
        let (latest, totals, waits, wait_count, wait_time) = Default::default();
        Self { started: Instant::now(), load, latest, totals, waits, wait_count, wait_time }
    }

    /// Notes the time from a request's arrival to its first token.
    pub fn add_wait(&mut self, wait: Duration) {
        for (count, bound_s) in self.waits.iter_mut().zip(WAIT_BOUNDS_S) {
            *count += u64::from(wait.as_secs_f64() <= bound_s);
        }
        self.wait_count += 1;
        self.wait_time += wait;
    }

    /// Numbers at the top are gauges. All others but `latest` only ever rise.
    pub fn report(&self, unfinished: usize, context_tokens: usize, usage: &Usage) -> Value {
        let experts = usage.snapshot().named().map(|(name, count)| (name.into(), count.into()));
        let waits = WAIT_BOUNDS_S.iter().zip(self.waits);
        let waits = waits.map(|(bound_s, count)| (bound_s.to_string(), count.into()));
        let (load, totals) = (&self.load, &self.totals);
        object! {
            "uptime_seconds": self.started.elapsed().as_secs(),
            "context_tokens": context_tokens,
            "parallel": load.slots,
            "running": load.running,
            "waiting": unfinished.saturating_sub(load.running),
            "pool_pages": load.total_pages,
            "pool_used_pages": load.used_pages,
            "pool_cached_pages": load.cached_pages,
            "latest": self.latest.timings().with("prompt_tokens", self.latest.prompt),
            "totals": object! {
                "completed": totals.completed,
                "cancelled": totals.cancelled,
                "failed": totals.failed,
                "refused": totals.refused,
                "prompt_tokens": totals.prompt_tokens,
                "cached_tokens": totals.cached_tokens,
                "generated_tokens": totals.generated_tokens,
                "prefill_seconds": totals.prefill_time.as_secs_f64(),
                "decode_seconds": totals.decode_time.as_secs_f64(),
            },
            "time_to_first_token": object! {
                "count": self.wait_count,
                "seconds": self.wait_time.as_secs_f64(),
                "within_seconds": Value::Object(waits.collect()),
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
    let (name, waits) = ("pulsar_time_to_first_token_seconds", &report["time_to_first_token"]);
    let _ = writeln!(text, "# TYPE {name} histogram");
    let buckets = waits["within_seconds"].members().iter().map(|(bound, count)| (&**bound, count));
    for (bound, count) in buckets.chain([("+Inf", &waits["count"])]) {
        let _ = writeln!(text, "{name}_bucket{{le=\"{bound}\"}} {count}");
    }
    let _ = writeln!(text, "{name}_sum {}\n{name}_count {}", waits["seconds"], waits["count"]);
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
