//! Disk space and the page cache, for writing large files.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;

/// `None` if the file system does not say.
pub fn free_bytes(file: &File) -> Option<u64> {
    let mut stats = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: the call writes one `statvfs` to a live local, which is read only if it succeeded.
    let stats = unsafe {
        (libc::fstatvfs(file.as_raw_fd(), stats.as_mut_ptr()) == 0).then(|| stats.assume_init())?
    };
    (stats.f_blocks > 0).then(|| stats.f_bavail.saturating_mul(stats.f_frsize))
}

/// Claims space for the first `bytes` of a file, where the file system can.
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    // SAFETY: the call takes no pointers.
    if bytes == 0 || unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, bytes as i64) } == 0 {
        return Ok(());
    }
    let error = io::Error::last_os_error();
    if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) {
        Err(error)
    } else {
        Ok(())
    }
}

/// Turns O_DIRECT on or off. A file system without it goes on using the page cache.
pub fn set_direct(file: &File, direct: bool) {
    // SAFETY: the call takes no pointers.
    unsafe {
        libc::fcntl(file.as_raw_fd(), libc::F_SETFL, if direct { libc::O_DIRECT } else { 0 })
    };
}

/// Drops the file's clean pages.
pub fn drop_cached(file: &File) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
}
