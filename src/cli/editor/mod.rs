//! The line editor of a chat on a terminal.

mod draft;
mod keys;
mod view;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use draft::Draft;
use keys::{Decoder, Key, Motion};
use view::View;

use super::lines::{Input, PATIENCE, closes_fence, fence_depth};
use crate::error::Result;
use crate::sys::signals;
use crate::sys::terminal::{self, Event, Terminal};

/// Where a terminal does not mark pastes, text this soon after Enter shows one.
const PASTE_GAP: Duration = Duration::from_millis(10);
/// The bytes of one key come sooner after its Escape than this.
const ESCAPE_GAP: Duration = Duration::from_millis(300);

pub struct Editor {
    terminal: Arc<Terminal>,
    events: Receiver<(Event, Instant)>,
    decoder: Decoder,
    last_bytes: Instant,
    keys: VecDeque<(Key, Instant)>,
    is_closed: bool,
    view: View,
    /// The window's size at the last drawing, unless that is out of date.
    drawn: Option<(usize, usize)>,
    history: Vec<String>,
    killed: String,
}

/// The state of one message.
#[derive(Default)]
struct Entry {
    draft: Draft,
    /// The history and then the new message, each as last edited; `draft` stands for one of them.
    versions: Vec<String>,
    place: usize,
    is_fenced: bool,
    last_key: Option<Key>,
}

impl Editor {
    /// Keys are read from now on, so that nothing typed during a reply is cut or echoed into it.
    pub fn open() -> Option<Self> {
        let terminal = Arc::new(Terminal::open().ok()?);
        let ((sender, events), weak) = (channel(), Arc::downgrade(&terminal));
        std::thread::spawn(move || {
            while let Some(terminal) = weak.upgrade() {
                let Some(event) = terminal.read(PATIENCE) else { continue };
                if matches!(event, Event::Closed) || sender.send((event, Instant::now())).is_err() {
                    break;
                }
            }
        });
        Some(Self {
            terminal,
            events,
            decoder: Decoder::default(),
            last_bytes: Instant::now(),
            keys: VecDeque::new(),
            is_closed: false,
            view: View::default(),
            drawn: None,
            history: Vec::new(),
            killed: String::new(),
        })
    }

    pub fn message(&mut self) -> Result<Input> {
        let versions = self.history.iter().cloned().chain([String::new()]).collect();
        let mut entry = Entry { versions, place: self.history.len(), ..Entry::default() };
        self.drawn = None;
        let input = loop {
            if signals::take_interrupt() {
                // This is also the way out of a paste whose end never came.
                self.decoder = Decoder::default();
                break Input::Interrupt;
            }
            if signals::stop_requested() {
                break Input::End;
            }
            match self.keys.pop_front() {
                Some((Key::EndOfFile, _)) if entry.draft.text.is_empty() => break Input::End,
                Some((Key::Enter, when)) => {
                    if let Some(text) = self.enter(&mut entry, when) {
                        break Input::Text(text);
                    }
                }
                Some((key, _)) => self.edit(&mut entry, key)?,
                None if self.is_closed => return Ok(Input::End),
                None if self.receive(Duration::ZERO) => {}
                None => {
                    let size = self.terminal.size();
                    if self.drawn.replace(size) != Some(size) {
                        self.terminal.write(self.view.draw(&entry.draft, size).as_bytes())?;
                    }
                    self.receive(PATIENCE);
                }
            }
        };
        let text = entry.draft.text;
        self.terminal.write(self.view.finish(&text, self.terminal.size().0).as_bytes())?;
        // Up brings back a draft that was given up, or left for an earlier message, too.
        let sent = if let Input::Text(sent) = &input { sent.clone() } else { text };
        for text in entry.versions.pop().into_iter().chain([sent]) {
            if !text.trim().is_empty() && self.history.last() != Some(&text) {
                self.history.push(text);
            }
        }
        Ok(input)
    }

    /// Takes in what comes within `patience`, and says whether anything did.
    fn receive(&mut self, patience: Duration) -> bool {
        match self.events.recv_timeout(patience) {
            Ok((Event::Bytes(bytes), when)) => {
                if when - std::mem::replace(&mut self.last_bytes, when) > ESCAPE_GAP {
                    self.decoder.pause();
                }
                self.keys.extend(self.decoder.feed(&bytes).into_iter().map(|key| (key, when)));
            }
            Ok((Event::Resumed, _)) => self.view = View::default(),
            Ok((Event::Closed, _)) | Err(RecvTimeoutError::Disconnected) => self.is_closed = true,
            Err(RecvTimeoutError::Timeout) => return false,
        }
        self.drawn = None;
        true
    }

    /// The message, if this Enter ends it rather than a line of it.
    fn enter(&mut self, entry: &mut Entry, when: Instant) -> Option<String> {
        let draft = &mut entry.draft;
        // Pasted backslashes and quotes are the text's own.
        let is_typed = !matches!(entry.last_key.replace(Key::Enter), Some(Key::Pasted(_)));
        let opening = draft.text.lines().next().and_then(fence_depth);
        match (draft.text.split_once('\n'), opening) {
            (None, Some(_)) if is_typed => {
                (entry.is_fenced, draft.cursor) = (true, draft.text.len())
            }
            (Some((_, rest)), Some(depth)) if entry.is_fenced => {
                let closes = closes_fence(&draft.text[draft.line()], depth);
                if is_typed && closes && draft.line().end == draft.text.len() {
                    return Some(rest.rsplit_once('\n').map_or("", |(inner, _)| inner).into());
                }
            }
            _ if is_typed && draft.text[..draft.line().end].ends_with('\\') => {
                draft.cursor = draft.line().end;
                draft.cut(draft.cursor - 1);
            }
            (None, _) if is_chat_command(&draft.text) => return Some(draft.text.clone()),
            _ if self.text_follows(when) => {}
            _ => return Some(draft.text.clone()),
        }
        draft.insert("\n");
        None
    }

    fn text_follows(&mut self, when: Instant) -> bool {
        while self.keys.is_empty() && !self.is_closed && self.receive(PASTE_GAP) {}
        matches!(self.keys.front(), Some((Key::Typed(_) | Key::Enter, next)) if *next - when < PASTE_GAP)
    }

    fn edit(&mut self, entry: &mut Entry, key: Key) -> Result<()> {
        let draft = &mut entry.draft;
        match &key {
            Key::Typed(text) | Key::Pasted(text) => draft.insert(text),
            Key::Move(motion) => draft.cursor = draft.find(*motion),
            Key::Erase(motion) => drop(draft.cut(draft.find(*motion))),
            Key::EndOfFile => drop(draft.cut(draft.find(Motion::Right))),
            Key::Kill(motion) => {
                // At the edge of a line, the line break goes.
                let place = match (motion, draft.find(*motion)) {
                    (Motion::Home, place) if place == draft.cursor => draft.find(Motion::Left),
                    (Motion::End, place) if place == draft.cursor => draft.find(Motion::Right),
                    (_, place) => place,
                };
                let (is_backward, cut) = (place < draft.cursor, draft.cut(place));
                if !cut.is_empty() && !matches!(entry.last_key, Some(Key::Kill(_))) {
                    self.killed.clear();
                }
                self.killed.insert_str(if is_backward { 0 } else { self.killed.len() }, &cut);
            }
            Key::Yank => draft.insert(&self.killed),
            Key::Transpose => draft.transpose(),
            Key::Up => self.step(entry, -1),
            Key::Down => self.step(entry, 1),
            Key::ClearScreen => {
                self.view = View::default();
                self.terminal.write(b"\x1b[H\x1b[2J")?;
            }
            Key::Enter => unreachable!("`enter` takes it"),
        }
        entry.last_key = Some(key);
        Ok(())
    }

    /// Moves a row up or down, and past the draft's edge through the history.
    fn step(&self, Entry { draft, versions, place, .. }: &mut Entry, step: isize) {
        let is_browsing =
            draft.cursor == draft.text.len() && self.history.get(*place) == Some(&draft.text);
        let next = place.checked_add_signed(step).filter(|next| *next < versions.len());
        match (view::rows_away(draft, self.terminal.size().0, step), next) {
            (Some(cursor), _) if !is_browsing => draft.cursor = cursor,
            (_, Some(next)) => {
                let recalled = Draft::new(std::mem::take(&mut versions[next]));
                versions[*place] = std::mem::replace(draft, recalled).text;
                *place = next;
            }
            _ => {}
        }
    }
}

impl Drop for Editor {
    /// The reading thread may hold the terminal a moment longer than the process lasts.
    fn drop(&mut self) {
        terminal::restore();
    }
}

fn is_chat_command(line: &str) -> bool {
    line.trim().strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic))
}
