//! One repository in Hugging Face's cache: `blobs/ETAG`, links to them under `snapshots/COMMIT`,
//! and `refs/main`.

use std::cmp::Reverse;
use std::fs::{self, TryLockError};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use super::listing::{File, is_safe};
use super::quant::Quant;
use super::{Name, settings};
use crate::error::{Context, Error, Kind, Result, note};
use crate::sys::disk;
use crate::sys::files::{with_suffix, write_atomically};
use crate::util::Size;

const MAKE_ROOM: &str = "free some space, or set HF_HUB_CACHE to a folder on another drive";

pub struct Cache {
    pub root: PathBuf,
    pub folder: PathBuf,
}

/// A quantization in a snapshot.
#[derive(Clone)]
pub struct Cached {
    pub snapshot: PathBuf,
    pub quant: Quant,
}

impl Cached {
    /// That of the first shard.
    pub fn path(&self) -> PathBuf {
        self.snapshot.join(&self.quant.shards[0].path)
    }
}

impl Cache {
    pub fn of(name: &Name) -> Result<Self> {
        let root = settings::cache_folder()?;
        let folder = root.join(format!("models--{}", name.repository.replace('/', "--")));
        Ok(Self { root, folder })
    }

    /// The repositories that are there.
    pub fn names() -> Result<Vec<Name>> {
        let name = |folder: &PathBuf| {
            Name::parse(&folder.file_name()?.to_str()?.strip_prefix("models--")?.replace("--", "/"))
        };
        Ok(entries(&settings::cache_folder()?).iter().filter_map(name).collect())
    }

    pub fn blob(&self, file: &File) -> PathBuf {
        self.folder.join("blobs").join(&file.etag)
    }

    /// Not the name that `hf` uses, which it would take for a file without gaps.
    pub fn partial(&self, file: &File) -> PathBuf {
        with_suffix(&self.blob(file), ".pulsar.incomplete")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Where a file's contents are, if they are here.
    pub fn find(&self, commit: &str, file: &File) -> Option<PathBuf> {
        let places = [self.snapshot(commit).join(&file.path), self.blob(file)];
        places.into_iter().find(|path| holds(path, file))
    }

    /// The disk space that a file has yet to take.
    pub fn needed_bytes(&self, commit: &str, file: &File) -> u64 {
        match self.find(commit, file) {
            Some(_) => 0,
            None => file.bytes.saturating_sub(stored_bytes(&self.partial(file))),
        }
    }

    pub fn free_bytes(&self) -> u64 {
        let folder = self.folder.ancestors().find_map(|folder| fs::File::open(folder).ok());
        folder.and_then(|folder| disk::free_bytes(&folder)).unwrap_or(u64::MAX)
    }

    pub fn check_space(&self, name: &Name, needed_bytes: u64) -> Result<()> {
        let (needed, free) = (Size(needed_bytes), Size(self.free_bytes()));
        if needed > free {
            let root = self.root.display();
            let cause =
                format!("{name} needs {needed} of disk space, and {free} is free in {root}");
            return Err(Error::new(cause).cure(MAKE_ROOM));
        }
        Ok(())
    }

    /// Adds the cure to a failure to write here.
    pub fn explain<T>(&self, result: std::io::Result<T>) -> Result<T> {
        result.context(|| format!("cannot write in {}", self.root.display())).map_err(|error| {
            match error.kind {
                Kind::DiskFull => error.cure(MAKE_ROOM).cure("then run this again to resume"),
                _ => error.cure("set HF_HUB_CACHE to a folder that you can write to"),
            }
        })
    }

    /// Takes the lock that `hf` takes for a blob, until the result is dropped.
    pub fn lock(&self, etag: &str) -> Result<fs::File> {
        let locks = self.root.join(".locks").join(self.folder.file_name().unwrap_or_default());
        for folder in [&locks, &self.folder.join("blobs"), &self.folder.join("snapshots")] {
            self.explain(fs::create_dir_all(folder))?;
        }
        let path = locks.join(format!("{etag}.lock"));
        loop {
            let file = self.explain(fs::File::options().append(true).create(true).open(&path))?;
            // A file system without locks is no reason to stop.
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                note!("waiting for another process that is fetching the same file");
                file.lock().context(|| path.display())?;
            }
            // The last holder may have deleted it.
            if file.metadata()?.nlink() > 0 {
                return Ok(file);
            }
        }
    }

    /// Gives a blob its name in a snapshot.
    pub fn link(&self, commit: &str, file: &File) -> Result<()> {
        let path = self.snapshot(commit).join(&file.path);
        if holds(&path, file) {
            return Ok(());
        }
        self.explain(fs::create_dir_all(path.with_file_name("")))?;
        let _ = fs::remove_file(&path);
        let target =
            format!("{}blobs/{}", "../".repeat(1 + file.path.split('/').count()), file.etag);
        // Where there are no links, as on exFAT, the snapshot holds the file itself.
        self.explain(symlink(target, &path).or_else(|_| fs::rename(self.blob(file), &path)))
    }

    fn main(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder.join("refs/main")).ok()?.trim().into())
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        if self.main().as_deref() == Some(commit) {
            return Ok(());
        }
        let refs = self.folder.join("refs");
        self.explain(fs::create_dir_all(&refs))?;
        self.explain(write_atomically(&refs.join("main"), |out| out.write_all(commit.as_bytes())))
    }

    /// That of `main` first, and then the newest.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let main = self.main().map(|commit| self.snapshot(&commit));
        let mut snapshots = entries(&self.folder.join("snapshots"));
        snapshots.sort_by_key(|path| (Some(path) != main.as_ref(), Reverse(modified(path))));
        snapshots
    }

    /// Those of all snapshots, in their order.
    pub fn quants(&self) -> Vec<Cached> {
        let quants_in = |snapshot: PathBuf| {
            let quants = Quant::group(&files_in(&snapshot));
            quants.into_iter().map(move |quant| Cached { snapshot: snapshot.clone(), quant })
        };
        self.snapshots().into_iter().flat_map(quants_in).collect()
    }

    /// The newest whole copy of each quantization.
    pub fn models(&self) -> Vec<Cached> {
        let mut models: Vec<Cached> = Vec::new();
        for cached in self.quants().into_iter().filter(|cached| cached.quant.is_whole) {
            if models.iter().all(|newer| newer.quant.stem != cached.quant.stem) {
                models.push(cached);
            }
        }
        models
    }

    /// Copies the newest census and hotlist from other revisions of a model that has none.
    pub fn inherit_census(&self, model: &Cached) {
        let mut lists = Vec::new();
        for other in self.quants().iter().filter(|other| other.quant.stem == model.quant.stem) {
            let first = other.path().into_os_string();
            for path in entries(&other.path().with_file_name("")) {
                let suffix = path.to_str().zip(first.to_str()).and_then(|(a, b)| a.strip_prefix(b));
                if let Some(suffix) = suffix.filter(|it| it.ends_with(".warm") || *it == ".hotlist")
                {
                    lists.push((
                        Reverse(modified(&path)),
                        with_suffix(&model.path(), suffix),
                        path.clone(),
                    ));
                }
            }
        }
        lists.sort();
        for (_, to, from) in lists.iter().filter(|list| !list.1.exists()) {
            // Without it, the model only starts cold.
            let _ =
                fs::read(from).and_then(|bytes| write_atomically(to, |out| out.write_all(&bytes)));
        }
    }

    /// The disk space of downloads that have not finished.
    pub fn partial_bytes(&self) -> u64 {
        let blobs = entries(&self.folder.join("blobs"));
        let partials = blobs.iter().filter(|path| path.extension() == Some("incomplete".as_ref()));
        partials.map(|path| stored_bytes(path)).sum()
    }
}

pub fn holds(path: &Path, file: &File) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() == file.bytes)
}

pub fn files_in(snapshot: &Path) -> Vec<File> {
    let (mut files, mut unseen) = (Vec::new(), entries(snapshot));
    while let Some(path) = unseen.pop() {
        let name = path.strip_prefix(snapshot).ok().and_then(Path::to_str).filter(|it| is_safe(it));
        match (name, fs::metadata(&path)) {
            (Some(name), Ok(found)) if found.is_file() => {
                files.push(File { path: name.into(), bytes: found.len(), etag: String::new() });
            }
            _ if !path.is_symlink() => unseen.extend(entries(&path)),
            _ => {}
        }
    }
    files
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()));
    paths.sort();
    paths
}

fn modified(path: &Path) -> Option<std::time::SystemTime> {
    fs::metadata(path).and_then(|found| found.modified()).ok()
}

fn stored_bytes(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |found| found.blocks() * 512)
}
