//! Holds text back for as long as it could be the start of a stop string.

use memchr::memmem::Finder;

pub struct StopFilter<'a> {
    stops: &'a [String],
    finders: Vec<Finder<'a>>,
    text: String,
    /// How much of `text` the last call gave out.
    released: usize,
}

impl<'a> StopFilter<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        let finders = stops.iter().map(Finder::new).collect();
        let longest = stops.iter().map(String::len).max().unwrap_or(0);
        Self { stops, finders, text: String::with_capacity(longest + 1024), released: 0 }
    }

    pub fn push(&mut self, text: &str) {
        self.text.drain(..std::mem::take(&mut self.released));
        self.text.push_str(text);
    }

    /// The text that is safe to show, and the index of the stop string that ends it, if one does.
    /// At the `end` nothing more can complete one.
    pub fn release(&mut self, end: bool) -> (&str, Option<usize>) {
        let matches = self.finders.iter().enumerate().filter_map(|(index, finder)| {
            let start = finder.find(self.text.as_bytes())?;
            (!finder.needle().is_empty()).then_some((start, index))
        });
        let first = matches.min();
        let could_stop = |&at: &usize| self.stops.iter().any(|s| s.starts_with(&self.text[at..]));
        let held = || self.text.char_indices().map(|(at, _)| at).find(could_stop).filter(|_| !end);
        self.released = first.map(|(start, _)| start).or_else(held).unwrap_or(self.text.len());
        (&self.text[..self.released], first.map(|(_, index)| index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filtered(pieces: &[&str], stops: &[&str]) -> (String, Option<usize>) {
        let stops: Vec<String> = stops.iter().map(|&stop| stop.into()).collect();
        let (mut filter, mut shown) = (StopFilter::new(&stops), String::new());
        for (index, piece) in pieces.iter().enumerate() {
            filter.push(piece);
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
    fn a_false_start_is_shown_in_the_end() {
        assert_eq!(filtered(&["one ST", "O", "RY ST"], &["STOP"]), ("one STORY ST".into(), None));
    }
}
