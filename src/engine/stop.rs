//! Holds text back for as long as it could be the start of a stop string.

use std::ops::Range;

use memchr::memmem::Finder;

pub struct StopFilter {
    stops: Vec<String>,
    finders: Vec<Finder<'static>>,
    text: String,
    /// Where `text` spells control tokens, which match only whole and are never shown.
    controls: Vec<Range<usize>>,
    shown: String,
    /// While this is off, no stop string counts.
    pub is_armed: bool,
}

impl StopFilter {
    pub fn new(stops: &[String]) -> Self {
        let finders = stops.iter().map(|stop| Finder::new(stop).into_owned()).collect();
        let longest = stops.iter().map(String::len).max().unwrap_or(0);
        let [text, shown] = [(); 2].map(|()| String::with_capacity(longest + 256));
        Self { stops: stops.into(), finders, text, controls: Vec::new(), shown, is_armed: true }
    }

    pub fn push(&mut self, text: &str) {
        self.text.push_str(text);
    }

    /// Whether a stop string holds this control token's text. Others are passed over.
    pub fn names(&self, control: &str) -> bool {
        !control.is_empty() && self.stops.iter().any(|stop| stop.contains(control))
    }

    pub fn push_control(&mut self, control: &str) {
        if self.names(control) {
            self.controls.push(self.text.len()..self.text.len() + control.len());
            self.push(control);
        }
    }

    /// The text that is safe to show, and the index of the stop string that ends it, if one does.
    /// At the `end` nothing more can complete one.
    pub fn release(&mut self, end: bool) -> (&str, Option<usize>) {
        let first = self.first_match().filter(|_| self.is_armed);
        let could_stop = |&at: &usize| {
            self.is_boundary(at) && self.stops.iter().any(|s| s.starts_with(&self.text[at..]))
        };
        let held = || self.text.char_indices().map(|(at, _)| at).find(could_stop);
        let released = (first.map(|(start, _)| start))
            .or_else(|| held().filter(|_| self.is_armed && !end))
            .unwrap_or(self.text.len());

        self.shown.clear();
        let mut from = 0;
        self.controls.retain_mut(|control| {
            let stays = control.start >= released;
            if stays {
                *control = control.start - released..control.end - released;
            } else {
                self.shown.push_str(&self.text[from..control.start]);
                from = control.end;
            }
            stays
        });
        self.shown.push_str(&self.text[from..released]);
        self.text.drain(..released);
        (&self.shown, first.map(|(_, index)| index))
    }

    /// Where a stop string starts, and which.
    fn first_match(&self) -> Option<(usize, usize)> {
        let matches = self.finders.iter().enumerate().filter_map(|(index, finder)| {
            let len = Some(finder.needle().len()).filter(|&len| len > 0)?;
            let is_whole = |&at: &usize| self.is_boundary(at) && self.is_boundary(at + len);
            Some((finder.find_iter(self.text.as_bytes()).find(is_whole)?, index))
        });
        matches.min()
    }

    fn is_boundary(&self, at: usize) -> bool {
        !self.controls.iter().any(|control| control.start < at && at < control.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filtered(pieces: &[&str], stops: &[&str]) -> (String, Option<usize>) {
        let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
        let (mut filter, mut shown) = (StopFilter::new(&stops), String::new());
        for (index, piece) in pieces.iter().enumerate() {
            match piece.starts_with("<|") {
                true => filter.push_control(piece),
                false => filter.push(piece),
            }
            let (text, stop) = filter.release(index + 1 == pieces.len());
            shown.push_str(text);
            if stop.is_some() {
                return (shown, stop);
            }
        }
        (shown, None)
    }

    #[test]
    fn a_stop_string_is_found_wherever_the_text_is_cut() {
        let text = "aé\n\n\nÉnd of it";
        for (cut, _) in text.char_indices() {
            let result = filtered(&[&text[..cut], &text[cut..]], &["", "never", "\n\nÉnd"]);
            assert_eq!(result, ("aé\n".into(), Some(2)), "cut at {cut}");
        }
    }

    #[test]
    fn a_control_token_matches_only_whole_and_is_never_shown() {
        let pieces = ["a", "<|x|>", "b\n", "<|x|>", "user", "c"];
        assert_eq!(filtered(&pieces, &["<|x|>"]), ("a".into(), Some(0)));
        assert_eq!(filtered(&pieces, &["|", "\n<|x|>user"]), ("ab".into(), Some(1)));
        assert_eq!(filtered(&pieces, &["x", "<|x|>never"]), ("ab\nuserc".into(), None));
    }

    #[test]
    fn a_false_start_is_shown_in_the_end() {
        assert_eq!(filtered(&["one ST", "O", "RY ST"], &["STOP"]), ("one STORY ST".into(), None));
    }
}
