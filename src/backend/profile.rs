//! Time by op, for `PULSAR_PROFILE`.

use std::fmt;
use std::time::Duration;

use super::Phase;

#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// Decode, then prefill.
    phases: [Totals; 2],
}

#[derive(Clone, Debug, Default)]
struct Totals {
    tokens: usize,
    stages: Vec<Stage>,
}

#[derive(Clone, Debug)]
struct Stage {
    name: &'static str,
    time: Duration,
    bytes: u64,
}

impl Profile {
    /// Counts a step's tokens.
    pub fn count(&mut self, phase: Phase, rows: usize) {
        self.phases[phase as usize].tokens += rows;
    }

    /// Adds to a stage. `bytes` are the weights that it read, if any.
    pub fn record(&mut self, phase: Phase, name: &'static str, time: Duration, bytes: usize) {
        let (stages, bytes) = (&mut self.phases[phase as usize].stages, bytes as u64);
        match stages.iter_mut().find(|stage| stage.name == name) {
            Some(stage) => (stage.time, stage.bytes) = (stage.time + time, stage.bytes + bytes),
            None => stages.push(Stage { name, time, bytes }),
        }
    }

    /// The rate of the decode stage that read the most weights.
    pub fn heaviest_bytes_per_s(&self) -> Option<f64> {
        let heaviest = self.phases[0].stages.iter().max_by_key(|stage| stage.bytes);
        heaviest.map(|stage| stage.bytes as f64 / stage.time.as_secs_f64())
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let phases = ["decode", "prefill"].into_iter().zip(&self.phases);
        for (name, phase) in phases.filter(|(_, phase)| phase.tokens > 0) {
            let title = format!("{name}, {} tokens", phase.tokens);
            writeln!(f, "{title:<24}{:>10}{:>8}{:>9}", "µs/token", "share", "GB/s")?;
            let total_s: f64 = phase.stages.iter().map(|stage| stage.time.as_secs_f64()).sum();
            let mut stages: Vec<_> = phase.stages.iter().collect();
            stages.sort_by_key(|stage| std::cmp::Reverse(stage.time));
            for Stage { name, time, bytes } in stages {
                let time_s = time.as_secs_f64();
                let (each_us, share) = (time_s * 1e6 / phase.tokens as f64, time_s / total_s);
                write!(f, "  {name:<22}{each_us:>10.1}{:>7.1}%", share * 100.0)?;
                if *bytes > 0 {
                    write!(f, "{:>9.1}", *bytes as f64 / time_s / 1e9)?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stages_add_up_and_the_slowest_comes_first() {
        let mut profile = Profile::default();
        for _ in 0..2 {
            profile.count(Phase::Decode, 1);
            profile.record(Phase::Decode, "norm", Duration::from_millis(1), 0);
            profile.record(Phase::Decode, "matmul", Duration::from_millis(3), 6_000_000);
        }
        let table = profile.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        let want = "decode, 2 tokens µs/token share GB/s matmul 3000.0 75.0% 2.0 norm 1000.0 25.0%";
        assert_eq!(table, want);
    }
}
