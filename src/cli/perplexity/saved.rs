//! A saved run: a text's chunks, and the model's whole distribution at each token that is scored.
//! docs/perplexity.md has the format. Rows have one size, since chunks finish in any order.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::engine::PromptToken;
use crate::error::{Error, Result, ensure};
use crate::tokenizer::Tokenizer;
use crate::util::hash_bytes;

const MAGIC: &[u8; 8] = b"PULSARPP";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 32;
const ROW_HEADER_BYTES: usize = 16;
/// A logit is kept as its distance below the best one. The largest distance means no probability.
const STEPS_PER_NAT: f32 = 2048.0;
/// The tokens of the longest text that is read.
const MAX_TOKENS: u64 = 1 << 27;

pub struct Chunks {
    pub tokens: Vec<u32>,
    pub length: usize,
}

impl Chunks {
    pub fn count(&self) -> usize {
        self.tokens.len() / self.length
    }

    /// A chunk's first half is only context.
    pub fn first_scored(&self) -> usize {
        self.length / 2 + 1
    }

    pub fn scored_each(&self) -> usize {
        self.length - self.first_scored()
    }

    /// Equal for tokenizers that read these ids alike.
    fn text_hash(&self, tokenizer: &Tokenizer) -> u64 {
        hash_bytes(tokenizer.decode(&self.tokens).as_bytes())
    }
}

#[derive(Debug, PartialEq)]
struct Header {
    vocabulary: usize,
    length: usize,
    count: usize,
    text_hash: u64,
}

impl Header {
    fn to_bytes(&self) -> Vec<u8> {
        let words = [VERSION, self.vocabulary as u32, self.length as u32, self.count as u32];
        [MAGIC, words.map(u32::to_le_bytes).as_flattened(), &self.text_hash.to_le_bytes()].concat()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let (Some(rest), HEADER_BYTES) = (bytes.strip_prefix(MAGIC), bytes.len()) else {
            let error = Error::new("it is not a run that Pulsar saved");
            return Err(error.cure("make one with pulsar perplexity --save"));
        };
        let word = |index: usize| u32::from_le_bytes(rest.as_chunks().0[index]);
        ensure!(word(0) == VERSION, "it has version {}, which needs a later Pulsar", word(0));
        let (length, count) = (word(2), word(3));
        let tokens = u64::from(length) * u64::from(count);
        ensure!(length > 2 && (1..=MAX_TOKENS).contains(&tokens), "it is damaged; save it again");
        let text_hash = u64::from_le_bytes(rest.as_chunks().0[2]);
        Ok(Self {
            vocabulary: word(1) as usize,
            length: length as usize,
            count: count as usize,
            text_hash,
        })
    }
}

pub struct SavedRun {
    file: File,
    rows_offset: u64,
    rows: usize,
    row: Vec<u8>,
    /// By distance, a token's odds against the likeliest.
    odds: Vec<f32>,
}

pub struct Comparison {
    /// The saved one.
    pub logprob: f32,
    pub divergence: f64,
    pub has_same_top: bool,
}

impl SavedRun {
    fn new(file: File, chunks: &Chunks, vocabulary: usize) -> Self {
        let odds = (0..u16::MAX).map(|steps| (-f32::from(steps) / STEPS_PER_NAT).exp());
        Self {
            file,
            rows_offset: (HEADER_BYTES + 4 * chunks.tokens.len()) as u64,
            rows: chunks.count() * chunks.scored_each(),
            row: vec![0; ROW_HEADER_BYTES + 2 * vocabulary],
            odds: odds.chain([0.0]).collect(),
        }
    }

    pub fn create(
        file: File,
        chunks: &Chunks,
        tokenizer: &Tokenizer,
        vocabulary: usize,
    ) -> Result<Self> {
        let (length, count, text_hash) =
            (chunks.length, chunks.count(), chunks.text_hash(tokenizer));
        let mut start = Header { vocabulary, length, count, text_hash }.to_bytes();
        start.extend(chunks.tokens.iter().flat_map(|token| token.to_le_bytes()));
        file.write_all_at(&start, 0)?;
        Ok(Self::new(file, chunks, vocabulary))
    }

    pub fn open(path: &Path, tokenizer: &Tokenizer, vocabulary: usize) -> Result<(Self, Chunks)> {
        let file = File::open(path)?;
        let read = |len_bytes: usize| {
            let mut bytes = Vec::new();
            (&file).take(len_bytes as u64).read_to_end(&mut bytes).map(|_| bytes)
        };
        let header = Header::parse(&read(HEADER_BYTES)?)?;
        let total = header.count * header.length;
        let tokens =
            read(4 * total)?.as_chunks().0.iter().map(|id| u32::from_le_bytes(*id)).collect();
        let chunks = Chunks { tokens, length: header.length };
        ensure!(chunks.tokens.len() == total, "it is cut short; save it again");
        ensure!(
            header.vocabulary == vocabulary && header.text_hash == chunks.text_hash(tokenizer),
            "it was saved from a model with another vocabulary; compare files of one model"
        );
        let run = Self::new(file, &chunks, vocabulary);
        ensure!(run.file.metadata()?.len() >= run.len_bytes(), "it is cut short; save it again");
        Ok((run, chunks))
    }

    pub fn len_bytes(&self) -> u64 {
        self.offset(self.rows)
    }

    fn offset(&self, row: usize) -> u64 {
        self.rows_offset + (row * self.row.len()) as u64
    }

    pub fn write(&mut self, row: usize, token: &PromptToken) -> Result<()> {
        let (top, (head, distances)) =
            (token.alternatives[0].0, self.row.split_at_mut(ROW_HEADER_BYTES));
        head[8..12].copy_from_slice(&token.logprob.to_le_bytes());
        head[12..].copy_from_slice(&top.to_le_bytes());
        let best = token.logits[top as usize];
        for (distance, logit) in distances.as_chunks_mut().0.iter_mut().zip(token.logits) {
            *distance = (((best - logit) * STEPS_PER_NAT + 0.5) as u16).to_le_bytes();
        }
        let hash = hash_bytes(&self.row[8..]);
        self.row[..8].copy_from_slice(&hash.to_le_bytes());
        Ok(self.file.write_all_at(&self.row, self.offset(row))?)
    }

    pub fn compare(&mut self, row: usize, token: &PromptToken) -> Result<Comparison> {
        let offset = self.offset(row);
        self.file.read_exact_at(&mut self.row, offset)?;
        let (hash, rest) = self.row.split_at(8);
        ensure!(hash == hash_bytes(rest).to_le_bytes(), "it is damaged; save it again");
        let (words, (top, top_logprob)) = (rest.as_chunks().0, token.alternatives[0]);
        let (best, mut total, mut weighted) = (token.logits[top as usize], 0.0, 0.0);
        for (distance, logit) in self.row[ROW_HEADER_BYTES..].as_chunks().0.iter().zip(token.logits)
        {
            let steps = u16::from_le_bytes(*distance);
            let odds = self.odds[usize::from(steps)];
            if odds > 0.0 {
                total += f64::from(odds);
                weighted += f64::from(odds * (best - logit - f32::from(steps) / STEPS_PER_NAT));
            }
        }
        Ok(Comparison {
            logprob: f32::from_le_bytes(words[0]),
            divergence: (weighted / total - total.ln() - f64::from(top_logprob)).max(0.0),
            has_same_top: u32::from_le_bytes(words[1]) == top,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::fuzz;

    #[test]
    fn a_fuzzed_header_is_refused_or_written_back_the_same() {
        let header = Header { vocabulary: 320, length: 16, count: 3, text_hash: 7 };
        assert_eq!(Header::parse(&header.to_bytes()).unwrap(), header);
        fuzz("cli/perplexity", 2000, [header.to_bytes()], |bytes| {
            Header::parse(bytes).inspect(|header| assert_eq!(header.to_bytes(), bytes)).is_ok()
        });
    }
}
