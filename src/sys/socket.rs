//! What `std` cannot do with a socket.

use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;

/// Whether the peer has stopped sending or reset the connection, even behind bytes that are unread.
pub fn has_hung_up(socket: &TcpStream) -> bool {
    let mut watched = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: `watched` is one live entry, and the call returns at once.
    unsafe { libc::poll(&mut watched, 1, 0) > 0 }
}

/// Lets so many connections arrive at once and stay open, as far as the system allows.
pub fn make_room(listener: &TcpListener, connections: usize) {
    /// For the model's shards, the driver and the like.
    const OTHER_FILES: u64 = 512;
    let mut files = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the descriptor is open, and the calls keep no reference to `files`, a live local.
    unsafe {
        libc::listen(listener.as_raw_fd(), connections.try_into().unwrap_or(libc::SOMAXCONN));
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut files) == 0 {
            files.rlim_cur =
                (connections as u64 + OTHER_FILES).clamp(files.rlim_cur, files.rlim_max);
            libc::setrlimit(libc::RLIMIT_NOFILE, &files);
        }
    }
}
