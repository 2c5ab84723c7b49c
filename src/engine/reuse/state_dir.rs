//! Conversations on disk, so that prompt reuse survives a restart.
//!
//! A file is little-endian: the magic, a version, the owner's fingerprint, the outline (three
//! counts, the tokens, the checkpoints' positions), the state, and a checksum of all that. Later
//! releases must still find and read these files, so nothing in them may depend on the build.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::engine::layout::Layout;
use crate::engine::options::MAX_CONTEXT;
use crate::engine::sequence::{Outline, Sequence};
use crate::error::{Context, Error, Result, ensure, note};
use crate::gguf::Gguf;
use crate::sys::files::write_atomically;
use crate::util::{Size, StableHash, hash_bytes};

const MAGIC: &[u8; 8] = b"PULSARST";
const VERSION: u32 = 1;
const EXTENSION: &str = "pulsar-state";
const CHECKSUM_BYTES: u64 = 8;
const MAX_CHECKPOINTS: usize = 64;
const MAX_FILES: usize = 256;

pub struct StateDir {
    path: PathBuf,
    /// For all state files in the directory, whichever model they are of.
    capacity_bytes: u64,
    /// Of everything that decides what a state's bytes mean.
    fingerprint: u64,
}

/// A writer that sums what passes through it.
struct Summing<W>(W, StableHash);

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&written| self.1 = self.1.and(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl StateDir {
    /// Sets a model apart from its fine-tunes, and from itself after an edit.
    pub fn identify(gguf: &Gguf) -> Result<u64> {
        const SAMPLES: usize = 64;
        let mut hash = StableHash::EMPTY;
        for shard in gguf.shards() {
            let about = fs::metadata(&shard.path)?;
            let numbers = [shard.len_bytes as i64, about.mtime(), about.mtime_nsec()];
            hash = hash.and(numbers.map(i64::to_le_bytes).as_flattened());
        }
        for tensor in gguf.tensors().iter().step_by(gguf.tensors().len() / SAMPLES + 1) {
            let mut sample = vec![0; tensor.bytes().min(256)];
            gguf.read_at(tensor.shard, tensor.offset, &mut sample)?;
            hash = hash.and(tensor.name.as_bytes()).and(&sample);
        }
        Ok(hash.0)
    }

    /// `owner` stands for the model and for what is computed with it.
    pub fn open(path: &Path, capacity: Size, owner: &str, layout: &Layout) -> Result<Self> {
        // The files hold what was said, so a new directory is private.
        let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
        created.context(|| format!("cannot use {} as the state directory", path.display()))?;
        let fingerprint = hash_bytes(format!("{VERSION} {owner} {}", layout.describe()).as_bytes());
        let folder = Self { path: path.into(), capacity_bytes: capacity.0, fingerprint };
        if folder.files().next().is_some() && !folder.files().any(|path| folder.is_ours(&path)) {
            note!(
                "note: ignoring the states in {}: they are of another model, version or setting",
                path.display()
            );
        }
        Ok(folder)
    }

    fn is_ours(&self, path: &Path) -> bool {
        let prefix = format!("{:016x}-", self.fingerprint);
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&prefix))
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        let paths = fs::read_dir(&self.path).into_iter().flatten().flatten().map(|e| e.path());
        paths.filter(|path| path.extension() == Some(EXTENSION.as_ref()) && path.is_file())
    }

    /// This model's files. Damaged ones are removed.
    fn outlines(&self, layout: &Layout) -> Vec<(PathBuf, Outline)> {
        let outline = |path: PathBuf| {
            let read = self.read_outline(&mut BufReader::new(File::open(&path).ok()?), layout);
            read.inspect_err(|error| discard(&path, error)).ok().map(|outline| (path, outline))
        };
        self.files().filter(|path| self.is_ours(path)).filter_map(outline).collect()
    }

    fn header(&self, outline: &Outline) -> Vec<u8> {
        let Outline { tokens, prompt_len, checkpoints } = outline;
        let counts = [tokens.len(), *prompt_len, checkpoints.len()].map(|count| count as u32);
        let positions = checkpoints.iter().map(|&position| position as u32);
        let numbers = counts.into_iter().chain(tokens.iter().copied()).chain(positions);
        self.signature().into_iter().chain(numbers.flat_map(u32::to_le_bytes)).collect()
    }

    fn signature(&self) -> Vec<u8> {
        [&MAGIC[..], &VERSION.to_le_bytes(), &self.fingerprint.to_le_bytes()].concat()
    }

    /// Leaves `file` at the start of the state.
    fn read_outline(&self, file: &mut BufReader<File>, layout: &Layout) -> Result<Outline> {
        let mut signature = self.signature();
        file.read_exact(&mut signature)?;
        ensure!(signature == self.signature(), "it is not a state of this model");
        let counts = read_numbers(file, 3)?;
        let [token_count, prompt_len, checkpoint_count] = [0, 1, 2].map(|i| counts[i] as usize);
        let plausible = (prompt_len..=MAX_CONTEXT).contains(&token_count)
            && checkpoint_count <= MAX_CHECKPOINTS
            && (checkpoint_count > 0) == layout.reach().is_some();
        ensure!(plausible, "its header is damaged");
        let tokens = read_numbers(file, token_count)?;
        let checkpoints = read_numbers(file, checkpoint_count)?.into_iter().map(|at| at as usize);
        let outline = Outline { tokens, prompt_len, checkpoints: checkpoints.collect() };
        let bytes = file.stream_position()? + outline.state_bytes(layout) as u64 + CHECKSUM_BYTES;
        ensure!(file.get_ref().metadata()?.len() == bytes, "it has the wrong length");
        Ok(outline)
    }

    /// Opens a file that has been checked to its last byte.
    pub(super) fn open_checked(
        &self,
        path: &Path,
        layout: &Layout,
    ) -> Result<(Outline, BufReader<File>)> {
        let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
        let summed_bytes = file.get_ref().metadata()?.len().saturating_sub(CHECKSUM_BYTES);
        let (mut sum, mut stored) = (Summing(io::sink(), StableHash::EMPTY), [0; 8]);
        io::copy(&mut file.by_ref().take(summed_bytes), &mut sum)?;
        file.read_exact(&mut stored)?;
        ensure!(sum.1.0.to_le_bytes() == stored, "its checksum is wrong");
        file.rewind()?;
        Ok((self.read_outline(&mut file, layout)?, file))
    }

    /// Loads the file that spares the most of `wanted`, if that is more than `sequence` does.
    pub fn recall(&self, sequence: &mut Sequence, wanted: &[u32]) -> Result<()> {
        let mut found = self.outlines(&sequence.layout);
        found.retain(|(_, outline)| outline.reusable(wanted) > sequence.reusable(wanted));
        found.sort_by_cached_key(|(_, outline)| outline.reusable(wanted));
        for (path, _) in found.iter().rev() {
            match self.open_checked(path, &sequence.layout) {
                Ok((outline, mut file)) => {
                    // The oldest files go first, so one that is used becomes new.
                    let _ = file.get_ref().set_modified(SystemTime::now());
                    return sequence
                        .restore(&outline, wanted, &mut file)
                        .context(|| path.display());
                }
                Err(error) => discard(path, &error),
            }
        }
        Ok(())
    }

    /// Writes the sequence in place of the earlier turns of its conversation.
    pub fn save(&self, sequence: &mut Sequence) -> Result<()> {
        let (outline, mut earlier) = (sequence.outline(), self.outlines(&sequence.layout));
        let covers = |older: &Outline| older.reusable(&outline.tokens) == outline.tokens.len();
        if outline.tokens.is_empty() || earlier.iter().any(|(_, older)| covers(older)) {
            return Ok(());
        }
        let header = self.header(&outline);
        let bytes = (header.len() + outline.state_bytes(&sequence.layout)) as u64 + CHECKSUM_BYTES;
        let Some(room) = self.capacity_bytes.checked_sub(bytes) else {
            let (size, cap) = (Size(bytes), Size(self.capacity_bytes));
            let error = Error::new(format!("it takes {size}, and the directory may hold {cap}"));
            return Err(error.cure("raise --state-gb"));
        };
        let name = format!("{:016x}-{:016x}.{EXTENSION}", self.fingerprint, hash_bytes(&header));
        let path = self.path.join(name);
        let written = write_atomically(&path, |file| -> Result<()> {
            let mut out = Summing(file, StableHash::EMPTY);
            out.write_all(&header)?;
            sequence.save(&mut out)?;
            Ok(out.0.write_all(&out.1.0.to_le_bytes())?)
        });
        written.context(|| path.display())?;
        earlier.retain(|(other, older)| *other != path && older.is_continued_by(&outline.tokens));
        earlier.iter().for_each(|(other, _)| drop(fs::remove_file(other)));
        self.trim(&path, room);
        Ok(())
    }

    /// Removes the least recently used files, other than `kept`, until the rest fit in `room`.
    fn trim(&self, kept: &Path, room: u64) {
        let described = |path: PathBuf| {
            let about = fs::metadata(&path).ok()?;
            Some((about.modified().ok()?, about.len(), path))
        };
        let mut files: Vec<_> = self.files().filter(|p| p != kept).filter_map(described).collect();
        files.sort_unstable();
        let mut total_bytes = 0;
        for (newer, (_, bytes, path)) in files.iter().rev().enumerate() {
            total_bytes += bytes;
            if total_bytes > room || newer + 1 >= MAX_FILES {
                let _ = fs::remove_file(path);
            }
        }
    }
}

fn read_numbers(file: &mut impl Read, count: usize) -> Result<Vec<u32>> {
    let mut bytes = Vec::new();
    ensure!(file.take(4 * count as u64).read_to_end(&mut bytes)? == 4 * count, "it is cut short");
    Ok(bytes.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number)).collect())
}

fn discard(path: &Path, cause: &Error) {
    note!("note: discarding the saved state {}: {cause}", path.display());
    let _ = fs::remove_file(path);
}
