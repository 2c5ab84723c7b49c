//! Lays a draft out in rows, and draws those around the cursor over what was drawn before.

use std::fmt::Write;
use std::ops::Range;

use super::draft::{Draft, is_boundary};
use crate::console::is_command;
use crate::sys::terminal::cells;

const PROMPT: &str = "> ";
const NEXT_LINE: &str = ". ";
const TAB: &str = "    ";
const ERASE_BELOW: &str = "\x1b[J";

fn push_shown(out: &mut String, text: &str) {
    for c in text.chars() {
        match c {
            '\t' => out.push_str(TAB),
            '\n' => *out += &format!("\r\n{NEXT_LINE}"),
            _ if is_command(c) => *out += &format!("\\u{:04x}", c as u32),
            _ => out.push(c),
        }
    }
}

fn char_width(c: char) -> usize {
    match c {
        '\t' => TAB.len(),
        _ if is_command(c) => r"\u0000".len(),
        _ => cells(c),
    }
}

fn width(text: &str) -> usize {
    text.chars().map(char_width).sum()
}

/// The bytes of each row. We break rows ourselves, short of the last column, because terminals
/// differ in where they leave the cursor there.
fn rows(text: &str, columns: usize) -> Vec<Range<usize>> {
    let room = columns.saturating_sub(PROMPT.len() + 1);
    let (mut rows, mut start, mut used) = (Vec::new(), 0, 0);
    for (at, c) in text.char_indices() {
        let needed = char_width(c);
        if c == '\n' {
            rows.push(start..at);
            (start, used) = (at + 1, 0);
        } else if used + needed > room && needed > 0 && used > 0 {
            rows.push(start..at);
            (start, used) = (at, needed);
        } else {
            used += needed;
        }
    }
    rows.push(start..text.len());
    rows
}

fn row_of(rows: &[Range<usize>], cursor: usize) -> usize {
    rows.partition_point(|row| row.start <= cursor) - 1
}

/// The place `step` rows from the cursor, in its column, if there is such a row.
pub fn rows_away(Draft { text, cursor }: &Draft, columns: usize, step: isize) -> Option<usize> {
    let rows = rows(text, columns);
    let from = row_of(&rows, *cursor);
    let to = from.checked_add_signed(step)?;
    let (column, row) = (width(&text[rows[from].start..*cursor]), rows.get(to)?);
    let places = (row.start..=row.end).filter(|&at| is_boundary(text, at));
    let fits = |&at: &usize| width(&text[row.start..at]) <= column && row_of(&rows, at) == to;
    Some(places.take_while(fits).last().unwrap_or(row.start))
}

/// What is on the screen.
#[derive(Default)]
pub struct View {
    /// The first row shown of a draft that is taller than the window.
    top: usize,
    /// The width of each row above the cursor.
    above: Vec<usize>,
    column: usize,
}

impl View {
    /// Goes back to where the prompt began. A window that was narrowed has wrapped our rows.
    fn rewind(&self, columns: usize) -> String {
        let above: usize = self.above.iter().map(|width| width.div_ceil(columns)).sum();
        match above + self.column / columns {
            0 => format!("\r{ERASE_BELOW}"),
            up => format!("\r\x1b[{up}A{ERASE_BELOW}"),
        }
    }

    pub fn draw(&mut self, draft: &Draft, (columns, height): (usize, usize)) -> String {
        let (text, mut out) = (&draft.text, self.rewind(columns));
        let rows = rows(text, columns);
        let current = row_of(&rows, draft.cursor);
        let lowest = (current + 1).saturating_sub(height);
        self.top = self.top.min(rows.len().saturating_sub(height)).clamp(lowest, current);
        let shown = &rows[self.top..rows.len().min(self.top + height)];
        for (index, row) in shown.iter().enumerate() {
            out += if index > 0 { "\r\n" } else { "" };
            out += match text[..row.start].chars().next_back() {
                None => PROMPT,
                Some('\n') => NEXT_LINE,
                Some(_) => "  ",
            };
            push_shown(&mut out, &text[row.clone()]);
        }
        let reach = |bytes: Range<usize>| PROMPT.len() + width(&text[bytes]);
        self.above = rows[self.top..current].iter().cloned().map(reach).collect();
        self.column = reach(rows[current].start..draft.cursor);
        let below = self.top + shown.len() - 1 - current;
        if below > 0 {
            let _ = write!(out, "\x1b[{below}A");
        }
        if draft.cursor < text.len() {
            let _ = write!(out, "\r\x1b[{}C", self.column);
        }
        out
    }

    /// Leaves the whole text behind, wrapped by the terminal so that it can be copied as written.
    pub fn finish(&mut self, text: &str, columns: usize) -> String {
        let mut out = std::mem::take(self).rewind(columns) + PROMPT;
        push_shown(&mut out, text);
        out + "\r\n"
    }
}
