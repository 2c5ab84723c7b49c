//! Reads a chat's messages from stdin, in a way that signals can interrupt.

use std::io::{BufRead, IsTerminal, Read, Write, stderr, stdin};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use super::editor::Editor;
use crate::error::{Context, Result};
use crate::sys::signals;
use crate::util::decode_text;

/// A longer line is read as several.
const MAX_LINE_BYTES: u64 = 64 << 20;
/// How often a wait looks for a signal.
pub const PATIENCE: Duration = Duration::from_millis(50);
pub const FENCE: &str = "\"\"\"";

pub enum Input {
    Text(String),
    Interrupt,
    End,
}

pub enum Lines {
    Edited(Box<Editor>),
    Plain(PlainLines),
}

impl Lines {
    pub fn new() -> Self {
        let can_edit = stdin().is_terminal() && std::env::var("TERM").as_deref() != Ok("dumb");
        match can_edit.then(Editor::open).flatten() {
            Some(editor) => Self::Edited(Box::new(editor)),
            None => Self::Plain(PlainLines::new()),
        }
    }

    pub fn is_terminal(&self) -> bool {
        stdin().is_terminal()
    }

    pub fn message(&mut self) -> Result<Input> {
        match self {
            Self::Edited(editor) => editor.message(),
            Self::Plain(lines) => lines.message(),
        }
    }
}

/// From a pipe, a file, or a terminal that cannot move its cursor.
pub struct PlainLines {
    lines: Receiver<Result<String>>,
    is_terminal: bool,
}

impl PlainLines {
    /// Any thread may take a signal, so the blocking reads get one of their own.
    fn new() -> Self {
        let (sender, lines) = sync_channel(0);
        std::thread::spawn(move || {
            let read = |number: usize| -> Result<Option<String>> {
                let (mut input, mut bytes) = (stdin().lock().take(MAX_LINE_BYTES), Vec::new());
                let len = input.read_until(b'\n', &mut bytes)?;
                // UTF-16 cannot be cut into lines before it is decoded.
                if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                    input.read_to_end(&mut bytes)?;
                }
                let text =
                    decode_text(bytes).context(|| format!("stdin, from line {number} on"))?;
                Ok((len > 0).then_some(text))
            };
            let send = |line: &str| sender.send(Ok(line.trim_end_matches('\r').to_owned()));
            (1..).map_while(|number| read(number).transpose()).try_for_each(|text| match text {
                Ok(text) => text.lines().try_for_each(send),
                Err(error) => sender.send(Err(error)),
            })
        });
        Self { lines, is_terminal: stdin().is_terminal() }
    }

    /// One line, or several that backslashes or fences hold together.
    fn message(&self) -> Result<Input> {
        let (mut lines, mut fenced) = (Vec::new(), false);
        loop {
            let line = match self.line(if fenced || !lines.is_empty() { ". " } else { "> " })? {
                Input::Text(line) => line,
                Input::End if !lines.is_empty() && !signals::stop_requested() => break,
                other => return Ok(other),
            };
            let is_fence = line.trim() == FENCE;
            fenced ^= is_fence;
            let continued = line.strip_suffix('\\').filter(|_| !fenced);
            lines.extend((!is_fence).then(|| continued.unwrap_or(&line).to_owned()));
            if !fenced && continued.is_none() {
                break;
            }
        }
        Ok(Input::Text(lines.join("\n")))
    }

    fn line(&self, prompt: &str) -> Result<Input> {
        if self.is_terminal {
            write!(stderr(), "{prompt}")?;
        }
        loop {
            if self.is_terminal && signals::take_interrupt() {
                writeln!(stderr())?;
                return Ok(Input::Interrupt);
            }
            if signals::stop_requested() {
                return Ok(Input::End);
            }
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) => return Ok(Input::Text(line?)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(Input::End),
            }
        }
    }
}
