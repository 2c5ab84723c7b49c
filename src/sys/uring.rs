//! io_uring, for reads only, by its two system calls.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use abi::{io_uring_cqe, io_uring_params, io_uring_sqe};

#[allow(non_camel_case_types, reason = "the names are the kernel's")]
mod abi {
    include!(concat!(env!("OUT_DIR"), "/io_uring.rs"));
}

/// Memory shared with the kernel.
struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the mapping is owned, and belongs to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(ring: &OwnedFd, offset: u32, bytes: usize) -> io::Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let (flags, fd) = (libc::MAP_SHARED | libc::MAP_POPULATE, ring.as_raw_fd());
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        match unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, fd, offset.into()) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self { start: start.cast(), bytes }),
        }
    }

    /// An element of the array that starts at byte `offset`.
    fn element<T>(&self, offset: u32, index: u32) -> *mut T {
        let at = offset as usize + index as usize * size_of::<T>();
        assert!(at + size_of::<T>() <= self.bytes && at.is_multiple_of(align_of::<T>()));
        self.start.wrapping_add(at).cast()
    }

    fn word(&self, offset: u32, index: u32) -> &AtomicU32 {
        // SAFETY: `element` checked range and alignment, and the mapping outlives the borrow. The
        // kernel reads and writes these words whole.
        unsafe { AtomicU32::from_ptr(self.element(offset, index)) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping made in `new`, and nothing borrows it any more.
        unsafe { libc::munmap(self.start.cast(), self.bytes) };
    }
}

pub struct Ring {
    rings: Mapping,
    requests: Mapping,
    fd: OwnedFd,
    params: io_uring_params,
    /// Requests pushed whose completions have not been popped.
    outstanding: u32,
}

impl Ring {
    pub fn new(capacity: usize) -> io::Result<Self> {
        let mut params = io_uring_params::default();
        // SAFETY: the kernel fills `params`, a live local of the right layout, and keeps no pointer.
        let fd = unsafe { libc::syscall(libc::SYS_io_uring_setup, capacity, &raw mut params) };
        let fd = owned(fd as i32)?;
        if params.features & abi::IORING_FEAT_SINGLE_MMAP == 0 {
            return Err(io::Error::other("the kernel is too old"));
        }
        let (sq_entries, cq_entries) = (params.sq_entries as usize, params.cq_entries as usize);
        let sq_bytes = params.sq_off.array as usize + sq_entries * size_of::<u32>();
        let cq_bytes = params.cq_off.cqes as usize + cq_entries * size_of::<io_uring_cqe>();
        let rings = Mapping::new(&fd, abi::IORING_OFF_SQ_RING, sq_bytes.max(cq_bytes))?;
        let requests =
            Mapping::new(&fd, abi::IORING_OFF_SQES, sq_entries * size_of::<io_uring_sqe>())?;
        for index in 0..params.sq_entries {
            rings.word(params.sq_off.array, index).store(index, Relaxed);
        }
        Ok(Self { rings, requests, fd, params, outstanding: 0 })
    }

    /// How many reads may be between [`push_read`](Self::push_read) and [`pop`](Self::pop).
    pub fn capacity(&self) -> usize {
        self.params.sq_entries as usize
    }

    /// Queues a read for the next [`submit`](Self::submit).
    ///
    /// # Safety
    /// Once it is submitted, and until `pop` has returned `tag`, `target` must be valid for `bytes`
    /// of writes and used by nothing else. Dropping the ring does not end that.
    pub unsafe fn push_read(
        &mut self,
        file: BorrowedFd,
        offset: u64,
        target: *mut u8,
        bytes: usize,
        tag: usize,
    ) {
        assert!(self.outstanding < self.params.sq_entries, "the ring is full");
        self.outstanding += 1;
        let request = io_uring_sqe {
            opcode: abi::IORING_OP_READ as u8,
            fd: file.as_raw_fd(),
            off: offset,
            addr: target.expose_provenance() as u64,
            len: u32::try_from(bytes).expect("a read is under 4 GiB"),
            user_data: tag as u64,
            ..Default::default()
        };
        let tail = self.rings.word(self.params.sq_off.tail, 0);
        let position = tail.load(Relaxed);
        let entry = self.requests.element::<io_uring_sqe>(0, position % self.params.sq_entries);
        // SAFETY: `element` checked the address. The kernel reads entries only during `submit`, and
        // has consumed this one's last request, as fewer are outstanding than there are entries.
        unsafe { entry.write(request) };
        tail.store(position.wrapping_add(1), Release);
    }

    /// Hands the kernel the queued reads. Returns false if it is short of room for some: try again.
    pub fn submit(&mut self) -> io::Result<bool> {
        let head = self.rings.word(self.params.sq_off.head, 0).load(Acquire);
        let queued = self.rings.word(self.params.sq_off.tail, 0).load(Relaxed).wrapping_sub(head);
        if queued == 0 {
            return Ok(true);
        }
        let (fd, none) = (self.fd.as_raw_fd(), 0_usize);
        // SAFETY: the call is given no pointer, and `push_read`'s callers vouch for the requests.
        let taken =
            unsafe { libc::syscall(libc::SYS_io_uring_enter, fd, queued, 0, 0, none, none) };
        if taken >= 0 {
            return Ok(taken == queued.into());
        }
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => Ok(false),
            _ => Err(error),
        }
    }

    /// Takes back the newest read that the kernel has not accepted, and returns its tag.
    pub fn withdraw(&mut self) -> Option<usize> {
        let tail = self.rings.word(self.params.sq_off.tail, 0);
        if tail.load(Relaxed) == self.rings.word(self.params.sq_off.head, 0).load(Acquire) {
            return None;
        }
        self.outstanding -= 1;
        let index = tail.fetch_sub(1, Release).wrapping_sub(1) % self.params.sq_entries;
        // SAFETY: `element` checked the address, and the kernel never writes a request.
        Some(unsafe { self.requests.element::<io_uring_sqe>(0, index).read() }.user_data as usize)
    }

    pub fn has_completion(&self) -> bool {
        let offsets = &self.params.cq_off;
        self.rings.word(offsets.tail, 0).load(Acquire)
            != self.rings.word(offsets.head, 0).load(Relaxed)
    }

    /// A finished read's tag, and the bytes it returned.
    pub fn pop(&mut self) -> Option<(usize, io::Result<usize>)> {
        if !self.has_completion() {
            return None;
        }
        let head = self.rings.word(self.params.cq_off.head, 0);
        let position = head.load(Relaxed);
        let entry = self.rings.element(self.params.cq_off.cqes, position % self.params.cq_entries);
        // SAFETY: `element` checked the address. The kernel published this entry with the tail that
        // we acquired, and leaves it alone until the head has passed it.
        let io_uring_cqe { user_data, res, .. } = unsafe { ptr::read(entry) };
        head.store(position.wrapping_add(1), Release);
        self.outstanding -= 1;
        let returned = usize::try_from(res).map_err(|_| io::Error::from_raw_os_error(-res));
        Some((user_data as usize, returned))
    }

    /// Sleeps until a read completes, the doorbell rings or the time is up. It may return early.
    pub fn wait(&self, doorbell: &Doorbell, timeout: Duration) {
        let watch = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let mut watched = [self.fd.as_raw_fd(), doorbell.0.as_raw_fd()].map(watch);
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        };
        // SAFETY: both pointers are to live locals, the count is the array's, and the mask is null.
        unsafe { libc::ppoll(watched.as_mut_ptr(), 2, &timeout, ptr::null()) };
        if watched[1].revents != 0 {
            // Reading resets the bell, and fails only if it was silent anyway.
            let _ = (&doorbell.0).read(&mut [0; 8]);
        }
    }
}

/// Lets any thread end a [`Ring::wait`], now or when it next begins.
pub struct Doorbell(File);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        Ok(Self(owned(fd)?.into()))
    }

    pub fn ring(&self) {
        // This fails only if the count is full, and then the bell is ringing already.
        let _ = (&self.0).write(&1_u64.to_ne_bytes());
    }
}

/// Takes what a call that makes a descriptor has just returned.
fn owned(fd: i32) -> io::Result<OwnedFd> {
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so it is open and has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::abi::*;
    use super::*;

    #[test]
    fn our_header_agrees_with_the_kernels() {
        let mut source = String::from("#include <stddef.h>\n#include <linux/io_uring.h>\n");
        let mut expect = |expression: &str, ours: usize| {
            source += &format!("static_assert({expression} == {ours}, \"{expression}\");\n");
        };
        macro_rules! constants {
            ($($name:ident)*) => { $(expect(stringify!($name), $name as usize);)* };
        }
        macro_rules! layout {
            ($name:ident: $($field:ident)*) => {
                expect(stringify!(sizeof($name)), size_of::<$name>());
                $(
                    expect(stringify!(offsetof($name, $field)), offset_of!($name, $field));
                    let field = format!("sizeof({}::{})", stringify!($name), stringify!($field));
                    expect(&field, size_of_val(&$name::default().$field));
                )*
            };
        }
        constants!(IORING_OP_READ IORING_FEAT_SINGLE_MMAP IORING_OFF_SQ_RING IORING_OFF_SQES);
        layout!(io_uring_sqe: opcode flags ioprio fd off addr len rw_flags user_data);
        layout!(io_uring_cqe: user_data res flags);
        layout!(io_sqring_offsets: head tail array);
        layout!(io_cqring_offsets: head tail cqes);
        layout!(io_uring_params: sq_entries cq_entries features sq_off cq_off);

        let mut compiler = Command::new("c++");
        compiler.args(["-fsyntax-only", "-x", "c++", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().expect("this test needs a C++ compiler");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "the compiler's messages say what differs");
    }
}
