//! The one error type. A message names the cause and, where there is one, the cure.

use std::{fmt, io};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Decides the exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Failure,
    Usage,
    /// Whoever read our output has gone, which ends the run quietly.
    ClosedPipe,
    /// A failure that downloading a file again would cure.
    Damaged,
    /// A failure that deleting files would cure.
    DiskFull,
    /// The process can do no more work, so even a server ends.
    Fatal,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    message: String,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: Kind::Failure, message: message.into() }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self { kind: Kind::Usage, message: message.into() }
    }

    pub fn fatal(self) -> Self {
        Self { kind: Kind::Fatal, ..self }
    }

    pub fn damaged(self) -> Self {
        Self { kind: Kind::Damaged, ..self }
    }

    /// Adds what to do about it, on a line of its own.
    pub fn cure(mut self, cure: impl fmt::Display) -> Self {
        self.message = format!("{}\n  {cure}", self.message);
        self
    }

    /// The first line, without any cure.
    pub fn cause(&self) -> &str {
        self.message.lines().next().unwrap_or_default()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::BrokenPipe => Kind::ClosedPipe,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Kind::DiskFull,
            _ => Kind::Failure,
        };
        Self { kind, message: error.to_string() }
    }
}

pub trait Context<T> {
    /// Puts what was being done in front of the cause.
    fn context<D: fmt::Display>(self, doing: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<D: fmt::Display>(self, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| {
            let Error { kind, message } = error.into();
            Error { kind, message: format!("{}: {message}", doing()) }
        })
    }
}

/// Returns a failure with a formatted message.
macro_rules! fail {
    ($($message:tt)*) => { return Err($crate::error::Error::new(format!($($message)*))) };
}

/// Returns a failure unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            $crate::error::fail!($($message)*);
        }
    };
}

/// Writes a line to stderr. Unlike `eprintln!`, it survives a closed pipe, and makes one write, so
/// that a script watching the log never reads half a line.
macro_rules! note {
    ($($message:tt)*) => {{
        use std::io::Write as _;
        let line = format!($($message)*) + "\n";
        match cfg!(test) {
            // The harness then shows it only if the test fails.
            true => eprint!("{line}"),
            false => drop($crate::console::stderr().write_all(line.as_bytes())),
        }
    }};
}

pub(crate) use {ensure, fail, note};
