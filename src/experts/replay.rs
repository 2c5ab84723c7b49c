//! Runs the cache policy over a recorded routing trace.
//!
//! A trace is a line `# layers=L experts=E`, then a line for each token: spaces between its layers,
//! and commas between a layer's picks.

use super::{Catalog, ExpertId, Heat, Pool};
use crate::error::{Context, Error, Result, ensure};

/// The cache starts empty, so the first tokens say nothing of the policy.
const UNSCORED_TOKENS: usize = 16;
const MAX_LAYERS: usize = 1 << 10;
const MAX_EXPERTS: usize = 1 << 20;

pub struct Trace {
    pub layers: usize,
    pub experts: usize,
    /// Each token's picks, layer by layer.
    picks: Vec<Vec<ExpertId>>,
}

impl Trace {
    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
        let header = lines.next().map_or("", |(line, _)| line);
        let size = |key: &str| {
            let value = header.split_whitespace().find_map(|word| word.strip_prefix(key))?;
            value.parse::<usize>().ok().filter(|&size| size > 0)
        };
        let (layers, experts) = size("layers=").zip(size("experts=")).ok_or_else(|| {
            Error::new("it is not a routing trace").cure("one starts with '# layers=L experts=E'")
        })?;
        ensure!(
            layers <= MAX_LAYERS && experts <= MAX_EXPERTS / layers,
            "it is over the limit of {MAX_LAYERS} layers or {MAX_EXPERTS} experts in all"
        );
        let mut trace = Self { layers, experts, picks: Vec::new() };
        for (line, number) in lines.filter(|(line, _)| !line.starts_with('#')) {
            trace.picks.push(trace.parse_token(line).context(|| format!("line {number}"))?);
        }
        let tokens = trace.tokens();
        ensure!(
            tokens > UNSCORED_TOKENS,
            "it has {tokens} tokens, and the first {UNSCORED_TOKENS} are not scored"
        );
        Ok(trace)
    }

    fn parse_token(&self, line: &str) -> Result<Vec<ExpertId>> {
        let layers = line.split_whitespace().count();
        ensure!(layers == self.layers, "it has {layers} layers, not {}", self.layers);
        let mut ids = Vec::new();
        for (layer, picks) in line.split_whitespace().enumerate() {
            for pick in picks.split(',') {
                let expert = pick.parse().unwrap_or(usize::MAX);
                ensure!(
                    expert < self.experts,
                    "'{pick:.20}' is not an expert below {}",
                    self.experts
                );
                ids.push(ExpertId((layer * self.experts + expert) as u32));
            }
        }
        Ok(ids)
    }

    pub fn tokens(&self) -> usize {
        self.picks.len()
    }

    /// The share of lookups that hit a cache holding `cache_share` of all experts.
    pub fn hit_rate(&self, cache_share: f64) -> f64 {
        let catalog = Catalog::uniform(self.layers, self.experts, 1);
        let slots = (catalog.len() as f64 * cache_share.min(1.0)) as usize;
        let (mut pool, mut heat) = (Pool::new(&catalog, &[slots]), Heat::new(&catalog));
        let (mut hits, mut lookups) = (0, 0);
        for (token, picks) in self.picks.iter().enumerate() {
            for picks in picks.chunk_by(|&a, &b| catalog.locate(a).0 == catalog.locate(b).0) {
                let layer_hits = look_up(picks, &mut pool, &mut heat);
                if token >= UNSCORED_TOKENS {
                    hits += layer_hits;
                    lookups += picks.len();
                }
            }
            heat.tick();
        }
        hits as f64 / lookups as f64
    }
}

/// Does for one layer what a VRAM cache does, and returns the number of hits.
fn look_up(picks: &[ExpertId], pool: &mut Pool, heat: &mut Heat) -> usize {
    picks.iter().for_each(|&id| heat.touch(id));
    let mut in_use: Vec<_> = picks.iter().filter_map(|&id| pool.find(id)).collect();
    let hits = in_use.len();
    in_use.iter().for_each(|&slot| pool.pin(slot));
    for &id in picks {
        if pool.find(id).is_none()
            && let Some((slot, _)) = pool.admit(id, heat)
        {
            pool.pin(slot);
            in_use.push(slot);
        }
    }
    in_use.into_iter().for_each(|slot| pool.unpin(slot));
    hits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_smaller_than_one_tokens_experts_still_hits() {
        let text = "# layers=4 experts=2\n".to_owned() + &"0,1 0,1 0,1 0,1\n".repeat(100);
        let trace = Trace::parse(&text).unwrap();
        assert_eq!([0.0, 1.0].map(|share| trace.hit_rate(share)), [0.0, 1.0]);
        assert!(trace.hit_rate(0.5) >= 0.25, "{}", trace.hit_rate(0.5));
    }

    #[test]
    fn a_bad_trace_is_refused_with_its_cause() {
        for (text, cause) in [
            ("0,1 2,3", "not a routing trace"),
            ("# layers=99999 experts=99999", "over the limit"),
            ("# layers=2 experts=4\n0 1\n0", "line 3: it has 1 layers, not 2"),
            ("# layers=1 experts=4\r\n0,4\r\n", "line 2: '4' is not an expert below 4"),
            ("# layers=1 experts=4\n0\n", "it has 1 tokens"),
        ] {
            let error = Trace::parse(text).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
