//! How often each expert was picked, as a text that outlives requantization. A census and a
//! hotlist are the same format, which docs/caching.md describes.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use super::Catalog;
use crate::error::{Error, Result, ensure};
use crate::util::hash_bytes;

const MAGIC: &str = "pulsar-census";
const VERSION: u32 = 1;
/// Counts are halved while the largest is above this, so that old habits fade.
const MAX_COUNT: u64 = 1 << 16;

/// Which model was counted. Both parts are single lines.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    /// The same for all models that could share a hotlist.
    pub shape: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Census {
    pub identity: Identity,
    /// A count for each expert, by block number.
    layers: BTreeMap<usize, Vec<u64>>,
}

impl Census {
    pub fn new(identity: Identity) -> Self {
        Self { identity, layers: BTreeMap::new() }
    }

    /// Whether a text claims to be in our format.
    pub fn is_marked(text: &str) -> bool {
        text.starts_with(MAGIC)
    }

    /// Whether these bytes are what a crash or a bad disk leaves of a census of this version.
    pub fn is_damaged(bytes: &[u8]) -> bool {
        let first_line = format!("{MAGIC} {VERSION}\n");
        let starts_so = bytes.iter().zip(first_line.as_bytes()).all(|(a, b)| a == b);
        let is_intact = str::from_utf8(bytes).is_ok_and(|text| Self::parse(text, true).is_ok());
        starts_so && !is_intact || bytes.iter().all(|&byte| byte == 0)
    }

    /// A list written by hand may leave out the checksum, unless `sealed` asks for one.
    pub fn parse(text: &str, sealed: bool) -> Result<Self> {
        let lines = text.lines().map(str::trim).zip(1..);
        let mut lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        let version = lines.next().and_then(|(line, _)| line.strip_prefix(MAGIC));
        let version = version.and_then(|version| version.trim().parse::<u32>().ok());
        let version = version.ok_or_else(|| Error::new("it is not a census or a hotlist"))?;
        ensure!(version == VERSION, "its format is version {version}, and we read {VERSION}");
        let (mut census, mut checksum) = (Self::new(Identity::default()), None);
        for (line, number) in lines {
            let (key, value) = line.split_once(' ').unwrap_or((line, ""));
            match key {
                "shape" => census.identity.shape = value.to_owned(),
                "name" => census.identity.name = value.to_owned(),
                "checksum" => checksum = Some(value),
                _ => ensure!(
                    key == "layer" && census.parse_layer(value).is_some(),
                    "it is damaged at line {number}"
                ),
            }
        }
        let intact = checksum.map_or(!sealed, |checksum| checksum == checksum_of(&census.body()));
        ensure!(intact, "it is damaged or cut short: the checksum does not match");
        Ok(census)
    }

    fn parse_layer(&mut self, text: &str) -> Option<()> {
        let (layer, counts) = text.split_once(':')?;
        let counts = counts.split_whitespace().map(|count| count.parse().ok());
        let counts = counts.collect::<Option<Vec<u64>>>().filter(|counts| !counts.is_empty())?;
        let layer: u16 = layer.trim().parse().ok()?;
        self.layers.insert(layer.into(), counts).is_none().then_some(())
    }

    fn body(&self) -> String {
        let Identity { shape, name } = &self.identity;
        let mut text = format!("{MAGIC} {VERSION}\nshape {shape}\nname {name}\n");
        for (layer, counts) in &self.layers {
            let counts: Vec<String> = counts.iter().map(u64::to_string).collect();
            let _ = writeln!(text, "layer {layer}: {}", counts.join(" "));
        }
        text
    }

    pub fn to_text(&self) -> String {
        let body = self.body();
        format!("{body}checksum {}\n", checksum_of(&body))
    }

    /// Reads the original Pulsar's census: triples of a matrix's file offset, length and count.
    pub fn import(
        bytes: &[u8],
        identity: Identity,
        catalog: &Catalog,
        shard_bytes: &[u64],
    ) -> Result<Self> {
        let (records, rest) = bytes.as_chunks::<24>();
        ensure!(!records.is_empty() && rest.is_empty(), "it is damaged, or not a census");
        // Offsets count through the shards as if they were one file.
        let shard_starts =
            Vec::from_iter((0..shard_bytes.len()).map(|n| shard_bytes[..n].iter().sum::<u64>()));
        let mut owners = HashMap::new();
        for id in catalog.ids() {
            for extent in catalog.extents(id) {
                owners.insert(
                    (shard_starts[extent.shard] + extent.file_offset, extent.bytes as u64),
                    id,
                );
            }
        }
        let (mut counts, mut matched) = (vec![0; catalog.len()], 0);
        for record in records {
            let [offset, length, count] =
                [0, 1, 2].map(|n| u64::from_le_bytes(record.as_chunks().0[n]));
            if let Some(id) = owners.get(&(offset, length)) {
                counts[id.index()] = count.max(counts[id.index()]);
                matched += 1;
            }
        }
        ensure!(2 * matched >= records.len(), "it is damaged, or from another model");
        let mut census = Self::new(identity);
        census.add(catalog, &counts);
        Ok(census)
    }

    /// Whether the counts were taken on a model of this shape. Layers may be missing or spare, as
    /// a draft layer is not always loaded.
    pub fn fits(&self, shape: &str, catalog: &Catalog) -> bool {
        let agrees = |layer, experts| self.layers.get(&layer).is_none_or(|c| c.len() == experts);
        self.identity.shape == shape && catalog.banks().all(|(_, b)| agrees(b.layer, b.experts))
    }

    /// Adds a count for every expert of a catalog that the census fits.
    pub fn add(&mut self, catalog: &Catalog, counts: &[u64]) {
        for (id, bank) in catalog.banks() {
            let totals = self.layers.entry(bank.layer).or_insert_with(|| vec![0; bank.experts]);
            for (total, &count) in totals.iter_mut().zip(&counts[catalog.span(id)]) {
                *total = total.saturating_add(count);
            }
        }
        while self.layers.values().flatten().any(|&total| total > MAX_COUNT) {
            self.layers.values_mut().flatten().for_each(|total| *total = total.div_ceil(2));
        }
    }

    /// A count for every expert of the catalog.
    pub fn counts(&self, catalog: &Catalog) -> Vec<u64> {
        let mut counts = vec![0; catalog.len()];
        for (id, bank) in catalog.banks() {
            let known = self.layers.get(&bank.layer).into_iter().flatten();
            counts[catalog.span(id)]
                .iter_mut()
                .zip(known)
                .for_each(|(count, known)| *count = *known);
        }
        counts
    }
}

/// 64-bit FNV-1a.
fn checksum_of(text: &str) -> String {
    format!("{:016x}", hash_bytes(text.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::experts::catalog::byte_bank;
    use crate::util::fuzz;

    fn sample() -> (Catalog, Census) {
        let catalog = Catalog::new(&[byte_bank(1, 3, 1, 64, 32), byte_bank(4, 3, 1, 64, 608)]);
        let mut census = Census::new(Identity { shape: "toy 5".into(), name: "A toy".into() });
        census.add(&catalog, &[5, 0, 70, 9, 0, 1]);
        (catalog, census)
    }

    #[test]
    fn a_census_reads_back_with_either_line_ending() {
        let (catalog, census) = sample();
        for text in [census.to_text(), census.to_text().replace('\n', "\r\n")] {
            assert_eq!(Census::parse(&text, true).unwrap(), census);
        }
        assert_eq!(census.counts(&catalog), [5, 0, 70, 9, 0, 1]);
    }

    #[test]
    fn a_fuzzed_list_is_safe_to_use_and_a_sealed_one_never_changes_unnoticed() {
        let (catalog, census) = sample();
        let original = [96_u64, 64, 7, 736, 64, 3].map(u64::to_le_bytes).concat();
        fuzz(
            "experts",
            10_000,
            [census.to_text().into(), census.body().into(), original],
            |bytes| {
                let text = String::from_utf8_lossy(bytes);
                assert!(Census::parse(&text, true).ok().is_none_or(|read| read == census));
                let import = |_| Census::import(bytes, census.identity.clone(), &catalog, &[2000]);
                let Ok(mut list) = Census::parse(&text, false).or_else(import) else {
                    return false;
                };
                list.add(&catalog, &list.counts(&catalog));
                let again = Census::parse(&list.to_text(), true).unwrap();
                assert_eq!(again.counts(&catalog), list.counts(&catalog));
                true
            },
        );
    }

    #[test]
    fn counts_follow_layer_and_expert_into_another_quantization() {
        let (_, census) = sample();
        let other = Catalog::new(&[byte_bank(4, 3, 1, 16, 0), byte_bank(5, 3, 1, 16, 999)]);
        assert!(census.fits("toy 5", &other) && !census.fits("toy 6", &other));
        assert_eq!(census.counts(&other), [9, 0, 1, 0, 0, 0]);
        assert!(!census.fits("toy 5", &Catalog::new(&[byte_bank(4, 8, 1, 16, 0)])));
    }

    #[test]
    fn the_original_pulsars_census_is_imported_unless_foreign() {
        let (catalog, census) = sample();
        let import = |words: &[u64]| {
            let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            Census::import(&bytes, census.identity.clone(), &catalog, &[2000])
        };
        let imported = import(&[96, 64, 7, 288, 64, 7, 736, 64, 3]).unwrap();
        assert_eq!(imported.counts(&catalog), [0, 7, 0, 0, 0, 3]);
        assert!(
            import(&[96, 32, 7]).is_err() && import(&[96, 64]).is_err() && import(&[]).is_err()
        );
    }

    #[test]
    fn large_counts_are_scaled_down_and_keep_their_order() {
        let (catalog, mut census) = sample();
        census.add(&catalog, &[u64::MAX, 0, 0, u64::MAX / 4, 0, 0]);
        assert_eq!(census.counts(&catalog), [MAX_COUNT, 0, 1, MAX_COUNT / 4 + 1, 0, 1]);
    }
}
