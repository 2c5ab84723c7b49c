//! Tells from the text before a marker whether the model may only be quoting it.

#[derive(Default)]
pub struct Quoting {
    in_code_block: bool,
    /// The rest is about the current line.
    backticks: usize,
    has_words: bool,
    last: Option<char>,
    last_visible: Option<char>,
}

impl Quoting {
    pub fn push(&mut self, c: char) {
        if c == '\n' {
            *self = Self { in_code_block: self.in_code_block, ..Self::default() };
            return;
        }
        self.last = Some(c);
        if !c.is_whitespace() {
            self.last_visible = Some(c);
            self.has_words |= c != '`';
            self.backticks += usize::from(c == '`');
        }
        if self.backticks == 3 && !self.has_words {
            (self.in_code_block, self.backticks) = (!self.in_code_block, 0);
        }
    }

    /// Whether what comes next is in code, in quotes or in the middle of a sentence.
    pub fn is_quoting(&self) -> bool {
        let is_mid_sentence = self.last_visible.is_some_and(|c| c.is_alphanumeric() || c == ',');
        self.in_code_block
            || self.backticks % 2 == 1
            || matches!(self.last, Some('"' | '\'' | '“' | '('))
            || (self.last == Some(' ') && is_mid_sentence)
    }

    pub fn is_in_word(&self) -> bool {
        self.last.is_some_and(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'))
    }
}
