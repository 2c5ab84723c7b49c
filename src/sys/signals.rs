//! Turns SIGINT, SIGTERM and SIGHUP into a request to stop, so that work in hand can be saved.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::UNIX_EPOCH;

/// `timeout` sends its signal twice, to us and to our group, so a repeat this soon is no second one.
const ECHO_MS: u64 = 250;

/// The first signal in the low byte and its time in milliseconds above that, or 0.
static RECEIVED: AtomicU64 = AtomicU64::new(0);

fn signal_of(received: u64) -> i32 {
    (received & 0xff) as i32
}

extern "C" fn on_signal(signal: i32) {
    let now_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    if let Err(first) = RECEIVED.compare_exchange(0, now_ms << 8 | signal as u64, SeqCst, SeqCst)
        // A closed terminal hangs up more than once, and none of that is impatience.
        && signal != libc::SIGHUP
        && (signal_of(first) != signal || now_ms.abs_diff(first >> 8) > ECHO_MS)
    {
        die_of(signal);
    }
}

/// From now on the first signal only sets [`stop_requested`]; a second ends the process at once.
/// It also makes a blocking call on the thread that takes it fail as `Interrupted`.
pub fn catch_stop() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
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

/// Forgets a SIGINT that has been dealt with, and says whether there was one. The others stay.
pub fn take_interrupt() -> bool {
    let received = RECEIVED.load(SeqCst);
    signal_of(received) == libc::SIGINT
        && RECEIVED.compare_exchange(received, 0, SeqCst, SeqCst).is_ok()
}

/// If a signal was caught, ends the process by it, as a calling shell expects.
pub fn exit_if_stopped() {
    match signal_of(RECEIVED.load(SeqCst)) {
        0 => {}
        signal => die_of(signal),
    }
}

pub(super) fn die_of(signal: i32) {
    super::terminal::restore();
    // SAFETY: no call takes a pointer, and all may be made from a signal handler.
    unsafe {
        // A container's first process is immune to signals that it does not handle.
        if libc::getpid() == 1 {
            libc::_exit(128 + signal);
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
