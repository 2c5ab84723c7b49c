//! Files that are read past the page cache, and files that are replaced in one step.

use std::ffi::OsString;
use std::fs::{self, DirEntry, File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use super::buffer::Buffer;
use super::memory::Arena;
use crate::error::{Error, Result};

/// Direct reads keep their offset, length and address to multiples of this.
pub const SECTOR_BYTES: usize = 4096;

/// The mode of a file that is its owner's alone.
pub const PRIVATE: u32 = 0o600;

const DRAFT_PREFIX: &str = ".pulsar-";
/// A younger draft may be about to be locked.
const ORPHAN_AGE: Duration = Duration::from_secs(60);

/// A file whose reads do not fill the page cache.
pub struct UncachedFile {
    file: File,
    direct: bool,
}

impl UncachedFile {
    /// Opens with O_DIRECT. Some file systems refuse only the first read, so one is tried.
    pub fn direct(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(path)?;
        let file = Self { file, direct: true };
        file.read_over(&mut Arena::new(SECTOR_BYTES)?, 0)?;
        Ok(file)
    }

    /// Reads go through the page cache, and [`forget`](Self::forget) takes them out again.
    pub fn buffered(path: &Path) -> io::Result<Self> {
        let file = Self { file: File::open(path)?, direct: false };
        file.advise(0, 0, libc::POSIX_FADV_RANDOM);
        Ok(file)
    }

    /// Direct if that is wanted and allowed.
    pub fn open(path: &Path, direct: bool) -> io::Result<Self> {
        direct.then(|| Self::direct(path).ok()).flatten().map_or_else(|| Self::buffered(path), Ok)
    }

    pub fn is_direct(&self) -> bool {
        self.direct
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    /// One `pread`, which may return fewer bytes.
    ///
    /// # Safety
    /// `target` must be valid for `bytes` of writes, and nothing else may use them meanwhile.
    pub unsafe fn read_into(
        &self,
        target: *mut u8,
        bytes: usize,
        offset: u64,
    ) -> io::Result<usize> {
        // SAFETY: the caller vouches for the target, and the descriptor is open.
        let read =
            unsafe { libc::pread(self.file.as_raw_fd(), target.cast(), bytes, offset as i64) };
        usize::try_from(read).map_err(|_| io::Error::last_os_error())
    }

    /// Reads at least `bytes` from the start of a sector, and at most the rest of their last one.
    pub fn read_sectors(&self, offset: u64, bytes: usize, out: &mut Buffer) -> io::Result<()> {
        let (out, mut done) = (&mut out[..bytes.next_multiple_of(SECTOR_BYTES)], 0);
        while done < bytes {
            match self.file.read_at(&mut out[done..], offset + done as u64) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => done += read?,
            }
        }
        self.forget(offset, done);
        Ok(())
    }

    fn read_over(&self, buffer: &mut Arena, offset: u64) -> io::Result<usize> {
        // SAFETY: the arena is that long, and it is borrowed exclusively.
        unsafe { self.read_into(buffer.as_ptr(), buffer.bytes(), offset) }
    }

    /// Drops what a read left in the page cache.
    pub fn forget(&self, offset: u64, bytes: usize) {
        if !self.direct && bytes > 0 {
            self.advise(offset, bytes, libc::POSIX_FADV_DONTNEED);
        }
    }

    fn advise(&self, offset: u64, bytes: usize, advice: i32) {
        // SAFETY: the call takes no pointer. It is only advice, so a failure does not matter.
        unsafe { libc::posix_fadvise(self.file.as_raw_fd(), offset as i64, bytes as i64, advice) };
    }
}

impl AsFd for UncachedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// The drive's limit in bytes a second: large direct reads of the file in order, several at once,
/// until the file or the time ends.
pub fn sequential_read_rate(path: &Path, time: Duration) -> io::Result<f64> {
    const READERS: usize = 8;
    const READ_BYTES: usize = 2 << 20;
    let file = UncachedFile::direct(path)?;
    let (next_offset, started) = (AtomicU64::new(0), Instant::now());
    let read_some = || -> io::Result<usize> {
        let (mut buffer, mut total_bytes) = (Arena::new(READ_BYTES)?, 0);
        loop {
            let offset = next_offset.fetch_add(READ_BYTES as u64, Ordering::Relaxed);
            let bytes = file.read_over(&mut buffer, offset)?;
            total_bytes += bytes;
            if bytes == 0 || started.elapsed() >= time {
                return Ok(total_bytes);
            }
        }
    };
    let total_bytes = std::thread::scope(|scope| {
        let readers = [(); READERS].map(|()| scope.spawn(read_some));
        let totals = readers.map(|reader| reader.join().expect("a reader panicked"));
        totals.into_iter().sum::<io::Result<usize>>()
    })?;
    Ok(total_bytes as f64 / started.elapsed().as_secs_f64())
}

/// Where the first hole from `offset` on begins. The end of the file counts as one.
pub fn next_hole(file: &File, offset: u64) -> Option<u64> {
    seek(file, offset, libc::SEEK_HOLE).ok()
}

/// The first place from `offset` on that is not known to be a hole.
pub fn next_data(file: &File, offset: u64) -> Option<u64> {
    match seek(file, offset, libc::SEEK_DATA) {
        Err(error) if error.raw_os_error() == Some(libc::ENXIO) => None,
        found => Some(found.unwrap_or(offset)),
    }
}

fn seek(file: &File, offset: u64, whence: i32) -> io::Result<u64> {
    // SAFETY: the call takes no pointer, and the descriptor is open.
    let found = unsafe { libc::lseek(file.as_raw_fd(), offset as i64, whence) };
    u64::try_from(found).map(|found| found.max(offset)).map_err(|_| io::Error::last_os_error())
}

/// How many bytes could be read at once from a terminal, a pipe or a file. It takes none of them.
pub fn unread_bytes(file: BorrowedFd) -> Option<usize> {
    let mut count: libc::c_uint = 0;
    // SAFETY: the call writes one int to `count`, a live local, and the descriptor is open.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FIONREAD, &mut count) };
    (status == 0).then_some(count as usize)
}

/// Whether two paths lead to one existing file, by whatever links.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    let inode = |path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    inode(a).is_some_and(|found| inode(b) == Some(found))
}

/// Fails if `output` is one of the run's `inputs` under any name. `-` is stdout or stdin. Every
/// command that writes a file calls this first.
pub fn refuse_overwriting(
    output: &Path,
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<()> {
    let named = |path: &Path, standard: &str| match path == Path::new("-") {
        true => PathBuf::from(standard),
        false => path.to_owned(),
    };
    let target = named(output, "/dev/stdout");
    let is_target = |input: &Path| is_same_file(&named(input, "/dev/stdin"), &target);
    // A terminal or a pipe may well be both.
    match inputs.into_iter().find(|input| target.is_file() && is_target(input.as_ref())) {
        Some(input) => {
            let (output, input) = (output.display(), input.as_ref().display());
            let error = format!("{output} would overwrite the input {input}");
            Err(Error::new(error).cure("name another output"))
        }
        None => Ok(()),
    }
}

/// The descriptor that `-`, /dev/stdout, /dev/fd/3 or a link to one stands for. Opening the name
/// instead would empty a file that the shell opened for appending.
pub fn open_descriptor(path: &Path) -> Option<io::Result<File>> {
    const MAX_LINKS: usize = 40;
    let folder = |path: &Path| Path::new(".").join(path).with_file_name("");
    let follow = |path: &PathBuf| Some(folder(path).join(fs::read_link(path).ok()?));
    let number = if path == Path::new("-") {
        libc::STDOUT_FILENO
    } else {
        let own = fs::canonicalize("/proc/self/fd").ok()?;
        let mut names = std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS);
        let name = names.find(|name| fs::canonicalize(folder(name)).is_ok_and(|at| at == own))?;
        name.file_name()?.to_str()?.parse().ok()?
    };
    // SAFETY: the call takes no pointer, and fails if the number is not open.
    Some(match unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the copy is open, and ours alone.
        copy => Ok(unsafe { File::from_raw_fd(copy) }),
    })
}

/// `path` with `suffix` added to its last part.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = OsString::from(path);
    name.push(suffix);
    name.into()
}

/// Replaces a file so that a reader, or a crash, finds either the old contents or all of the new.
/// A link is followed, and a device, a pipe or an [open descriptor](open_descriptor) is written to.
pub fn write_atomically<E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> Result<(), E>,
) -> Result<(), E> {
    let old = fs::metadata(path).ok();
    let is_special = old.as_ref().is_some_and(|old| !old.is_file());
    if let Some(file) = open_descriptor(path).or_else(|| is_special.then(|| File::create(path))) {
        let mut out = BufWriter::new(file?);
        write(&mut out)?;
        return Ok(out.flush()?);
    }
    replace(path, old.map(|old| old.mode() & 0o777), write)
}

/// [`write_atomically`], for a regular file that only its owner may ever read.
pub fn write_privately<E: From<io::Error>>(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> Result<(), E>,
) -> Result<(), E> {
    replace(path, Some(PRIVATE), write)
}

/// Without a `mode`, the umask decides.
fn replace<E: From<io::Error>>(
    path: &Path,
    mode: Option<u32>,
    write: impl FnOnce(&mut BufWriter<File>) -> Result<(), E>,
) -> Result<(), E> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    // Processes in different containers can share an id, but hardly the nanosecond too.
    let clock = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
    let (process, serial) = (std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed));
    let draft = path.with_file_name(format!("{DRAFT_PREFIX}{process}-{serial}-{clock}.tmp"));
    remove_orphaned_drafts(&draft);
    let file =
        File::options().write(true).create_new(true).mode(mode.unwrap_or(0o666)).open(&draft);
    let mut out = BufWriter::new(file?);
    // The lock only tells others that the draft's writer lives.
    let _ = out.get_ref().try_lock();
    let written = (|| {
        if let Some(mode) = mode {
            // Some file systems have no permissions to keep.
            let _ = out.get_ref().set_permissions(Permissions::from_mode(mode));
        }
        write(&mut out)?;
        out.flush()?;
        out.get_ref().sync_all()?;
        Ok(fs::rename(&draft, &path)?)
    })();
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written
}

/// A writer that was killed leaves its draft, which for a saved state can take gigabytes.
fn remove_orphaned_drafts(beside: &Path) {
    let is_orphan = |entry: &DirEntry| -> Option<bool> {
        entry.file_name().to_str()?.strip_prefix(DRAFT_PREFIX)?.strip_suffix(".tmp")?;
        let age = entry.metadata().ok().filter(Metadata::is_file)?.modified().ok()?.elapsed();
        Some(age.ok()? > ORPHAN_AGE && File::open(entry.path()).ok()?.try_lock().is_ok())
    };
    let folder = Path::new(".").join(beside).with_file_name("");
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_orphan(&entry) == Some(true) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::TestFolder;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = TestFolder::new();
        let path = folder.write("kept", "old");
        let failed = write_atomically(&path, |out| {
            out.write_all(&[0; 1 << 16])?;
            Err(io::Error::other("the disk is full"))
        });
        assert!(failed.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn writing_through_a_link_keeps_the_link() {
        let folder = TestFolder::new();
        let (target, link) = (folder.write("target", "old"), folder.path().join("link"));
        std::os::unix::fs::symlink(&target, &link).unwrap();
        write_atomically(&link, |out| out.write_all(b"new")).unwrap();
        assert!(link.is_symlink() && is_same_file(&link, &target));
        assert_eq!(fs::read(&target).unwrap(), b"new");
    }
}
