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
const FENCE: &str = "\"\"\"";

/// How far a line is indented, if it is a fence.
pub fn fence_depth(line: &str) -> Option<usize> {
    (line.trim() == FENCE).then(|| line.len() - line.trim_start().len())
}

/// A fence that is indented further than the opening one is text, as in a Python docstring.
pub fn closes_fence(line: &str, open_depth: usize) -> bool {
    fence_depth(line).is_some_and(|depth| depth <= open_depth)
}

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
        let (mut lines, mut fence) = (Vec::new(), None);
        loop {
            let is_begun = fence.is_some() || !lines.is_empty();
            let line = match self.line(if is_begun { ". " } else { "> " })? {
                Input::Text(line) => line,
                Input::End if !lines.is_empty() && !signals::stop_requested() => break,
                other => return Ok(other),
            };
            match (fence, line.strip_suffix('\\')) {
                (Some(depth), _) if closes_fence(&line, depth) => break,
                (Some(_), _) => lines.push(line),
                (None, Some(continued)) => lines.push(continued.into()),
                (None, None) => {
                    fence = fence_depth(&line);
                    if fence.is_none() {
                        lines.push(line);
                        break;
                    }
                }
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
