//! Turns SIGINT and SIGTERM into a request to stop, so that work in hand can be saved.

use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

static RECEIVED: AtomicI32 = AtomicI32::new(0);

extern "C" fn on_signal(signal: i32) {
    if RECEIVED.swap(signal, SeqCst) != 0 {
        die_of(signal);
    }
}

/// From now on the first signal only sets [`stop_requested`]; a second ends the process at once.
/// It also makes a blocking call on the thread that takes it fail as `Interrupted`.
pub fn catch_stop() {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: all zeroes is a valid `sigaction`, the calls get a live local or null, and the
        // handler takes one argument, as no flag survives `exec`, and does only what is allowed.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            // Whoever started us with a signal ignored wants it to stay so.
            if action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = on_signal as extern "C" fn(i32) as usize;
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
}

pub fn stop_requested() -> bool {
    RECEIVED.load(SeqCst) != 0
}

/// Forgets a SIGINT that has been dealt with, and says whether there was one. A SIGTERM stays.
pub fn take_interrupt() -> bool {
    RECEIVED.compare_exchange(libc::SIGINT, 0, SeqCst, SeqCst).is_ok()
}

/// If a signal was caught, ends the process by it, as a calling shell expects.
pub fn exit_if_stopped() {
    match RECEIVED.load(SeqCst) {
        0 => {}
        signal => die_of(signal),
    }
}

fn die_of(signal: i32) {
    // SAFETY: neither call takes a pointer, and both may be made from a signal handler.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
