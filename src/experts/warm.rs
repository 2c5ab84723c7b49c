//! Where a run gets its first idea of which experts are hot, and how it hands its own on.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::census::{Census, Identity};
use super::{Catalog, Usage};
use crate::error::{Context, Error, Result, ensure, note};
use crate::gguf::Gguf;
use crate::sys::files::{with_suffix, write_atomically};
use crate::util::{Size, decode_text, hash_bytes};

/// A census of 100,000 experts is under 1 MiB, or 7 MiB in the original Pulsar's format.
const MAX_FILE_BYTES: u64 = 16 << 20;
const HOTLIST: &str = ".hotlist";
const LOCK_TRIES: usize = 200;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Only lists measured on real weights belong here.
const BUILT_IN: &[&str] = &[include_str!("hotlists/granite-3.1-1b-a400m.hotlist")];

/// Which hotlist seeds a run that has no census.
#[derive(Clone, Debug, Default)]
pub enum Hotlist {
    /// `MODEL.hotlist`, or else a built-in one.
    #[default]
    Found,
    File(PathBuf),
    Off,
}

/// The lists that belong to one model.
pub struct Lists {
    model: PathBuf,
    identity: Identity,
    /// The shape with a nextn block counted in, as some lists have it.
    whole_shape: String,
    catalog: Catalog,
    shard_bytes: Vec<u64>,
}

impl Lists {
    pub fn new(gguf: &Gguf, catalog: &Catalog) -> Self {
        let (identity, whole_shape) = identify(gguf);
        let shard_bytes = gguf.shards().iter().map(|shard| shard.len_bytes).collect();
        let model = gguf.path().to_owned();
        Self { model, identity, whole_shape, catalog: catalog.clone(), shard_bytes }
    }

    /// Every list that a run of the model may read unasked.
    pub fn paths_beside(gguf: &Gguf) -> Vec<PathBuf> {
        let censuses = census_paths(gguf.path(), &identify(gguf).0);
        censuses.into_iter().chain([with_suffix(gguf.path(), HOTLIST)]).collect()
    }

    fn parse(&self, text: &str, sealed: bool) -> Result<Census> {
        let mut list = Census::parse(text, sealed)?;
        if list.identity.shape == self.whole_shape {
            list.identity.shape.clone_from(&self.identity.shape);
        }
        Ok(list)
    }

    /// `MODEL.warm`, unless that holds something that is not ours to replace.
    pub fn census_path(&self) -> PathBuf {
        let [usual, own] = census_paths(&self.model, &self.identity);
        if own.exists() || self.is_foreign(&usual) { own } else { usual }
    }

    /// Whether a file is neither this model's census nor a damaged one, which is of use to nobody.
    fn is_foreign(&self, path: &Path) -> bool {
        let is_damaged =
            || matches!(read_if_present(path), Ok(Some(bytes)) if Census::is_damaged(&bytes));
        path.is_file() && self.census_at(path).is_err() && !is_damaged()
    }

    /// Fails if `path` is where another model keeps its census.
    pub fn refuse_foreign_census(&self, path: &Path) -> Result<()> {
        if path.extension() == Some("warm".as_ref()) && self.is_foreign(path) {
            let error = Error::new(format!("{} is another model's census", path.display()));
            return Err(error.cure("name another output, such as MODEL.hotlist"));
        }
        Ok(())
    }

    /// The contents of [`Self::census_path`], if there is such a file.
    pub fn census(&self) -> Result<Option<Census>> {
        self.census_at(&self.census_path())
    }

    fn census_at(&self, path: &Path) -> Result<Option<Census>> {
        let Some(bytes) = read_if_present(path)? else { return Ok(None) };
        let census = match decode_text(bytes.clone()) {
            Ok(text) if Census::is_marked(&text) => self.parse(&text, true)?,
            _ => Census::import(&bytes, self.identity.clone(), &self.catalog, &self.shard_bytes)?,
        };
        ensure!(self.fits(&census) && census.identity == self.identity, "it is from another model");
        Ok(Some(census))
    }

    /// For a run that starts: says why a file is passed over.
    fn census_or_note(&self) -> Option<Census> {
        let [usual, own] = census_paths(&self.model, &self.identity);
        let path = if own.exists() { own } else { usual };
        or_ignore(self.census_at(&path), &path)
    }

    fn fits(&self, census: &Census) -> bool {
        census.fits(&self.identity.shape, &self.catalog)
    }

    fn hotlist_at(&self, path: &Path) -> Result<Option<Census>> {
        let Some(bytes) = read_if_present(path)? else { return Ok(None) };
        let text = decode_text(bytes).context(|| "it is not a census or a hotlist")?;
        let list = self.parse(&text, false)?;
        let (theirs, ours) = (list.identity.shape.escape_debug(), &self.identity.shape);
        ensure!(
            self.fits(&list),
            "it is for another model: {:.80}, not {ours}",
            theirs.to_string()
        );
        Ok(Some(list))
    }

    /// A list that the user named has to be usable.
    fn named_hotlist(&self, path: &Path) -> Result<Census> {
        let list =
            self.hotlist_at(path).and_then(|list| list.ok_or(Error::new("there is no such file")));
        list.context(|| format!("cannot use the hotlist {}", path.display()))
            .map_err(|error| error.cure("export one with pulsar hotlist, from a run of this model"))
    }

    /// The list, and what to call it.
    fn hotlist(&self, choice: &Hotlist) -> Result<Option<(Census, String)>> {
        let from = |path: &Path, list| (list, path.display().to_string());
        let beside = with_suffix(&self.model, HOTLIST);
        let mut built_in = BUILT_IN.iter().filter_map(|text| Census::parse(text, true).ok());
        Ok(match choice {
            Hotlist::File(path) => Some(from(path, self.named_hotlist(path)?)),
            Hotlist::Found => match or_ignore(self.hotlist_at(&beside), &beside) {
                Some(list) => Some(from(&beside, list)),
                None => built_in
                    .find(|list| self.fits(list))
                    .map(|list| (list, "a built-in hotlist".into())),
            },
            Hotlist::Off => None,
        })
    }

    /// Adds to the census as it is now, since another process may have saved since we read it.
    fn add_to_census(&self, counts: &[u64]) -> Result<()> {
        let _turn = take_turn(&self.model);
        let path = self.census_path();
        let found = self.census_at(&path).ok().flatten();
        let mut census = found.unwrap_or_else(|| Census::new(self.identity.clone()));
        census.add(&self.catalog, counts);
        ensure!(fs::metadata(&path).ok().is_none_or(|old| old.is_file()), "it is not a file");
        Ok(write_atomically(&path, |out| out.write_all(census.to_text().as_bytes()))?)
    }
}

/// A model's identity, and its shape with a nextn block counted in.
fn identify(gguf: &Gguf) -> (Identity, String) {
    let text = |key: &str| gguf.metadata.get::<&str>(key).ok().flatten().unwrap_or_default();
    let architecture = text("general.architecture");
    let size = |key| gguf.metadata.get_or(&format!("{architecture}.{key}"), 0_usize).unwrap_or(0);
    let (blocks, width) = (size("block_count"), size("embedding_length"));
    let one_line = |text: &str| Vec::from_iter(text.split_whitespace().take(32)).join(" ");
    let shape = |blocks: usize| {
        one_line(&format!("{} blocks={blocks} width={width}", architecture.replace('_', "-")))
    };
    // One model is published both with and without its nextn block.
    let nextn = format!("blk.{}.nextn.eh_proj.weight", blocks.saturating_sub(1));
    let has_nextn = blocks > 0 && gguf.tensor(&nextn).is_some();
    let name = one_line(&format!("{:.200}", text("general.name")));
    (Identity { shape: shape(blocks - usize::from(has_nextn)), name }, shape(blocks))
}

/// The usual place of a census, and the one for when another model's is there.
fn census_paths(model: &Path, Identity { shape, name }: &Identity) -> [PathBuf; 2] {
    let mark = hash_bytes(format!("{shape}\n{name}").as_bytes()) as u32;
    [with_suffix(model, ".warm"), with_suffix(model, &format!(".{mark:08x}.warm"))]
}

fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    let metadata = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        metadata => metadata?,
    };
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(metadata.len() <= MAX_FILE_BYTES, "it is over the limit of {}", Size(MAX_FILE_BYTES));
    Ok(Some(fs::read(path)?))
}

fn or_ignore(list: Result<Option<Census>>, path: &Path) -> Option<Census> {
    list.inspect_err(|error| note!("note: ignoring {}: {error}", path.display())).ok().flatten()
}

/// Locks the model, which unlike the census is never replaced. Without the lock, the worst that
/// can happen is that one run's counts are lost, so we do not wait for long.
fn take_turn(model: &Path) -> Option<File> {
    let file = File::open(model).ok()?;
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            locked => return locked.ok().map(|()| file),
        }
    }
    None
}

/// One run's use of the lists: the counts that it starts from, and the census that it adds to.
pub struct WarmStart {
    lists: Lists,
    usage: Arc<Usage>,
    counts: Vec<u64>,
    /// How many of each expert's picks are in the file, or `None` if we write no census.
    saved: Option<Vec<u64>>,
    has_failed: bool,
}

impl WarmStart {
    /// Without `keep_census`, `MODEL.warm` is neither read nor written.
    pub fn load(
        gguf: &Gguf,
        usage: Arc<Usage>,
        keep_census: bool,
        hotlist: &Hotlist,
    ) -> Result<Self> {
        let lists = Lists::new(gguf, usage.catalog());
        let keep_census = keep_census && !lists.catalog.is_empty();
        let census = keep_census.then(|| lists.census_or_note()).flatten();
        let hotlist = lists.hotlist(hotlist)?;
        let seed = census.or_else(|| {
            let (list, source) = hotlist?;
            note!("note: starting from {source}");
            Some(list)
        });
        let zeroes = || vec![0; lists.catalog.len()];
        let counts = seed.map_or_else(zeroes, |seed| seed.counts(&lists.catalog));
        let saved = keep_census.then(zeroes);
        Ok(Self { lists, usage, counts, saved, has_failed: false })
    }

    /// For [`Heat::seed`](super::Heat::seed). All zero on a cold start.
    pub fn counts(&self) -> &[u64] {
        &self.counts
    }

    /// Keeps this run's picks out of the census, as they say nothing of real use.
    pub fn stop_saving(&mut self) {
        self.saved = None;
    }

    /// Adds the picks since the last save to the census. If that fails, as in a read-only folder,
    /// it says so once, and the picks wait for the next save.
    pub fn save(&mut self) {
        let Some(saved) = &mut self.saved else { return };
        let picks: Vec<u64> = self.lists.catalog.ids().map(|id| self.usage.picks(id)).collect();
        let added: Vec<u64> = picks.iter().zip(&*saved).map(|(now, before)| now - before).collect();
        let outcome = if picks == *saved { Ok(()) } else { self.lists.add_to_census(&added) };
        match outcome {
            Ok(()) => *saved = picks,
            Err(_) if std::mem::replace(&mut self.has_failed, true) => {}
            Err(error) => note!(
                "note: the next start will be no warmer, as {} cannot be written: {error}",
                self.lists.census_path().display()
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_list_is_intact_and_fits_granite() {
        let (list, catalog) =
            (Census::parse(BUILT_IN[0], true).unwrap(), Catalog::uniform(24, 32, 8));
        assert!(list.fits("granitemoe blocks=24 width=1024", &catalog));
        assert!(list.counts(&catalog).chunks(32).all(|layer| layer.iter().any(|&count| count > 0)));
    }
}
