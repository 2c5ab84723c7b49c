//! Stand-ins for files on the hub: a temporary folder with only their headers, read by range.

use std::fs::{self, DirBuilder};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::cache::Cache;
use super::client::Retries;
use super::download::CONNECTIONS;
use super::listing::{File, Listing};
use crate::engine::Model;
use crate::error::{Context, Error, Result, ensure};
use crate::gguf::Header;
use crate::util::{Progress, Rng, Size};

/// Later shards have tiny headers, and the first has megabytes of vocabulary.
const FIRST_RANGE_BYTES: u64 = 32 << 10;
const MAX_RANGE_BYTES: u64 = 4 << 20;
const MAX_BYTES: u64 = 128 << 20;

pub struct Headers<'a> {
    listing: &'a Listing,
    cache: &'a Cache,
    pub temporary: Folder,
    /// Named as in the cache, since a converted model takes its name from that.
    pub folder: PathBuf,
}

impl<'a> Headers<'a> {
    pub fn new(listing: &'a Listing, cache: &'a Cache) -> Result<Self> {
        let temporary = std::env::temp_dir().join(format!("pulsar-{:016x}", Rng::fresh_seed()));
        let made = DirBuilder::new().mode(0o700).create(&temporary);
        made.context(|| format!("cannot make {}", temporary.display()))
            .map_err(|error| error.cure("set TMPDIR to a folder that you can write to"))?;
        let folder = temporary.join(cache.folder.file_name().unwrap_or_default());
        Ok(Self { listing, cache, temporary: Folder(temporary), folder })
    }

    /// A file that is neither GGUF nor safetensors is fetched whole.
    pub fn fetch(&self, files: &[&File]) -> Result<()> {
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let work = |report: &mut dyn FnMut(usize)| {
            while let Some(file) =
                files.get(next.fetch_add(1, SeqCst)).filter(|_| failure.get().is_none())
            {
                let _ = self.fetch_one(file).map_err(|error| failure.set(error));
                report(next.load(SeqCst).saturating_sub(CONNECTIONS));
            }
        };
        let mut progress = Progress::count("reading headers", files.len() as u64, "files");
        std::thread::scope(|scope| {
            (1..CONNECTIONS.min(files.len())).for_each(|_| drop(scope.spawn(|| work(&mut |_| {}))));
            work(&mut |done| progress.update(done as u64));
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn fetch_one(&self, file: &File) -> Result<()> {
        let path = self.folder.join(&file.path);
        fs::create_dir_all(path.with_file_name("")).context(|| path.display())?;
        if let Some(whole) = self.cache.find(&self.listing.commit, file) {
            return symlink(whole, &path).context(|| path.display());
        }
        let mut start =
            Start { listing: self.listing, file, bytes: Vec::new(), read: 0, failure: None };
        let is_safetensors = file.path.ends_with(".safetensors");
        if file.path.ends_with(".gguf") {
            // This only finds the header's end. A fault in it shows when the model is opened.
            let _ = Header::parse(&mut start);
        } else if is_safetensors {
            let mut length = [0; 8];
            let _ = start.read_exact(&mut length);
            start.extend_to(u64::from_le_bytes(length).saturating_add(8))?;
        } else {
            start.extend_to(file.bytes)?;
        }
        start.failure.map_or(Ok(()), Err)?;
        fs::write(&path, start.bytes).context(|| path.display())?;
        if is_safetensors {
            // Its reader checks each tensor against the file's length.
            fs::File::options().write(true).open(&path)?.set_len(file.bytes)?;
        }
        Ok(())
    }

    pub fn fits_disk(&self, files: &[File]) -> bool {
        let needed = files.iter().map(|file| self.cache.needed_bytes(&self.listing.commit, file));
        needed.fold(0, u64::saturating_add) <= self.cache.free_bytes()
    }

    pub fn open(&self, path: &str) -> Result<Model> {
        Model::open_header(&self.folder.join(path)).map_err(|error| self.rename_in(&error))
    }

    /// Makes a message speak of the repository rather than of the stand-ins.
    pub fn rename_in(&self, error: &Error) -> Error {
        let folder = self.folder.display().to_string();
        Error::new(error.to_string().replace(&folder, &self.listing.client.repository))
    }
}

/// It is deleted when dropped.
pub struct Folder(PathBuf);

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// The start of a file, which grows as it is read.
struct Start<'a> {
    listing: &'a Listing,
    file: &'a File,
    bytes: Vec<u8>,
    read: usize,
    /// The network's, which a parser would report as the file's.
    failure: Option<Error>,
}

impl Start<'_> {
    fn extend_to(&mut self, end: u64) -> Result<()> {
        let (client, File { path, bytes, .. }) = (&self.listing.client, self.file);
        let end = end.min(*bytes);
        ensure!(end <= MAX_BYTES, "{path} has a header or settings of over {}", Size(MAX_BYTES));
        let held = std::cell::Cell::new(self.bytes.len() as u64);
        let attempt = || {
            let start = held.get();
            if start >= end {
                return Ok(());
            }
            let mut response = client.get(&self.listing.url(self.file), Some(start..end))?;
            let spare = response.head.first_byte().and_then(|first| start.checked_sub(first));
            let spare =
                spare.ok_or_else(|| client.broken("it sent another range than was asked for"))?;
            let read = io::copy(&mut response.body.by_ref().take(spare), &mut io::sink())
                .and_then(|_| response.body.take(end - start).read_to_end(&mut self.bytes));
            held.set(self.bytes.len() as u64);
            read.map_err(|error| client.broken(error))?;
            if held.get() < end {
                Err(client.broken(format!("{path} ended early")))
            } else {
                Ok(())
            }
        };
        Retries { count: 4, ..Retries::FEW }.run(|| held.get(), attempt)
    }
}

impl Read for Start<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.read == self.bytes.len() && self.failure.is_none() {
            let read = self.read as u64;
            self.failure =
                self.extend_to(read + (3 * read).clamp(FIRST_RANGE_BYTES, MAX_RANGE_BYTES)).err();
        }
        let bytes = (&self.bytes[self.read..]).read(out)?;
        self.read += bytes;
        Ok(bytes)
    }
}
