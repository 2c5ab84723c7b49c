//! The terminal on stdin: key by key while we hold it, and as we found it on every way out.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use libc::STDIN_FILENO;

use super::files::unread_bytes;
use super::signals::die_of;

const BRACKETED_PASTE_ON: &[u8] = b"\x1b[?2004h";
const BRACKETED_PASTE_OFF: &[u8] = b"\x1b[?2004l";
/// The signals that end a process and can be caught. A panic arrives as SIGABRT.
#[rustfmt::skip]
const FATAL: [i32; 13] = [
    libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGILL, libc::SIGABRT, libc::SIGBUS,
    libc::SIGSEGV, libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM, libc::SIGTERM, libc::SIGXCPU,
    libc::SIGXFSZ,
];

// Signal handlers need these, so they are statics.
static SCREEN: OnceLock<File> = OnceLock::new();
static FOUND: OnceLock<libc::termios> = OnceLock::new();
static IS_RAW: AtomicBool = AtomicBool::new(false);
/// Someone else has had the terminal, so its mode must be set again.
static WAS_AWAY: AtomicBool = AtomicBool::new(false);

pub enum Event {
    Bytes(Vec<u8>),
    /// The process was stopped and is in the foreground again, below whatever the shell wrote.
    Resumed,
    Closed,
}

/// While it lives, keys arrive at once and without echo. Ctrl-C and Ctrl-Z remain signals.
pub struct Terminal {
    screen: &'static File,
}

impl Terminal {
    /// Fails if stdin is no terminal that can be drawn on.
    pub fn open() -> io::Result<Self> {
        let (stdin, stderr) = (io::stdin(), io::stderr());
        let screen = if stderr.is_terminal() { stderr.as_fd() } else { stdin.as_fd() };
        let screen = File::from(screen.try_clone_to_owned()?);
        let terminal = Self { screen: SCREEN.get_or_init(|| screen) };
        FATAL.into_iter().for_each(|signal| catch(signal, on_fatal, libc::SA_ONSTACK));
        catch(libc::SIGTSTP, on_suspend, libc::SA_RESTART);
        catch(libc::SIGCONT, on_continue, libc::SA_RESTART);
        // SAFETY: `restore` takes no argument and may run at any time.
        unsafe { libc::atexit(restore) };
        if is_foreground() {
            terminal.make_raw()?;
        } else {
            WAS_AWAY.store(true, SeqCst);
        }
        Ok(terminal)
    }

    fn make_raw(&self) -> io::Result<()> {
        // SAFETY: all zeroes is a valid `termios`, and the call writes only to that live local.
        let mut mode = unsafe {
            let mut mode = std::mem::zeroed();
            check(libc::tcgetattr(STDIN_FILENO, &mut mode))?;
            *FOUND.get_or_init(|| mode)
        };
        mode.c_lflag &= !(libc::ICANON | libc::ECHO | libc::IEXTEN);
        mode.c_iflag &= !(libc::ICRNL | libc::INLCR | libc::IGNCR);
        (mode.c_cc[libc::VMIN], mode.c_cc[libc::VTIME]) = (1, 0);
        IS_RAW.store(true, SeqCst);
        // SAFETY: the call only reads a live local.
        check(unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, &mode) })?;
        self.write(BRACKETED_PASTE_ON)
    }

    /// In the background nothing is drawn, since the screen is the shell's.
    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        if is_foreground() { { self.screen }.write_all(bytes) } else { Ok(()) }
    }

    /// Columns and rows. A terminal that does not know is taken for the classic one.
    pub fn size(&self) -> (usize, usize) {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: this request writes one `winsize`, to a live local.
        unsafe { libc::ioctl(self.screen.as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
        let or = |count: u16, usual| if count == 0 { usual } else { count.into() };
        (or(size.ws_col, 80), or(size.ws_row, 24))
    }

    /// Waits up to `patience`. In the background, the keys are left to the shell.
    pub fn read(&self, patience: Duration) -> Option<Event> {
        if !is_foreground() {
            std::thread::sleep(patience);
            return None;
        }
        if WAS_AWAY.swap(false, SeqCst) {
            return Some(self.make_raw().map_or(Event::Closed, |()| Event::Resumed));
        }
        let mut wanted = libc::pollfd { fd: STDIN_FILENO, events: libc::POLLIN, revents: 0 };
        // SAFETY: the call gets one live `pollfd`.
        let ready = unsafe { libc::poll(&mut wanted, 1, patience.as_millis() as i32) };
        let is_open = wanted.revents & !libc::POLLIN == 0;
        let Some(waiting) = unread_bytes(io::stdin().as_fd()).filter(|_| is_open) else {
            return Some(Event::Closed);
        };
        // Ctrl-C empties the queue, and a read would then block.
        if ready <= 0 || waiting == 0 || WAS_AWAY.load(SeqCst) {
            return None;
        }
        let mut bytes = vec![0u8; waiting];
        // SAFETY: the call writes at most `bytes.len()` bytes to `bytes`.
        let len = unsafe { libc::read(STDIN_FILENO, bytes.as_mut_ptr().cast(), bytes.len()) };
        bytes.truncate(usize::try_from(len).ok()?);
        Some(Event::Bytes(bytes))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        restore();
    }
}

/// Puts the terminal back as it was, if we changed it. A signal handler may call this.
pub extern "C" fn restore() {
    if let (Some(screen), Some(found)) = (SCREEN.get(), FOUND.get())
        && IS_RAW.swap(false, SeqCst)
        && is_foreground()
    {
        // SAFETY: the call only reads a static that no longer changes.
        unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, found) };
        let _ = { screen }.write_all(BRACKETED_PASTE_OFF);
    }
}

/// A terminal that does not control us has no foreground, and is ours to use.
fn is_foreground() -> bool {
    // SAFETY: neither call takes a pointer.
    let (owner, ours) = unsafe { (libc::tcgetpgrp(STDIN_FILENO), libc::getpgrp()) };
    owner <= 0 || owner == ours
}

fn check(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A signal that we were started with ignored stays so.
fn catch(signal: i32, handler: extern "C" fn(i32), flags: i32) {
    // SAFETY: all zeroes is a valid `sigaction`, the calls get a live local or null, and without
    // SA_SIGINFO a handler takes one argument. Ours make only calls that a handler may.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        if action.sa_sigaction != libc::SIG_IGN {
            (action.sa_sigaction, action.sa_flags) = (handler as usize, flags | libc::SA_NODEFER);
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

extern "C" fn on_fatal(signal: i32) {
    die_of(signal);
}

extern "C" fn on_suspend(signal: i32) {
    restore();
    // SAFETY: neither call takes a pointer. With SA_NODEFER, we stop within `raise`.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
    catch(signal, on_suspend, libc::SA_RESTART);
    // Without a shell to wake us the kernel does not stop us, and no SIGCONT comes.
    on_continue(signal);
}

extern "C" fn on_continue(_: i32) {
    WAS_AWAY.store(true, SeqCst);
}

/// The cells that a printable character takes, by the C library's table, as terminals count them.
pub fn cells(c: char) -> usize {
    unsafe extern "C" {
        safe fn wcwidth(c: libc::wchar_t) -> libc::c_int;
    }
    thread_local! {
        // SAFETY: the names are C strings, and a null base asks for a new locale.
        static UTF8: Option<libc::locale_t> = [c"C.UTF-8", c""].into_iter()
            .map(|name| unsafe { libc::newlocale(libc::LC_CTYPE_MASK, name.as_ptr(), std::ptr::null_mut()) })
            .find(|locale| !locale.is_null());
    }
    let Some(utf8) = UTF8.with(|locale| *locale).filter(|_| !c.is_ascii()) else { return 1 };
    // SAFETY: the locale is never freed, and this thread gets its own back.
    let width = unsafe {
        let own = libc::uselocale(utf8);
        let width = wcwidth(c as libc::wchar_t);
        libc::uselocale(own);
        width
    };
    width.try_into().unwrap_or(1)
}
