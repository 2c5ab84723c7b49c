//! What `std` cannot tell of a socket.

use std::net::TcpStream;
use std::os::fd::AsRawFd;

/// Whether the peer has stopped sending or reset the connection, even behind bytes that are unread.
pub fn has_hung_up(socket: &TcpStream) -> bool {
    let mut watched = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLRDHUP, revents: 0 };
    // SAFETY: `watched` is one live entry, and the call returns at once.
    unsafe { libc::poll(&mut watched, 1, 0) > 0 }
}
