//! Guesses what a mistyped word was meant to be.

/// The candidate that is a slip or two away from `word`, or that starts with it.
pub fn nearest<'a>(word: &str, candidates: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |text: &str| text.trim_start_matches('-').to_lowercase().replace('_', "-");
    let word = plain(word);
    let cost = |candidate: &str| {
        let candidate = plain(candidate);
        let slips = edit_distance(word.as_bytes(), candidate.as_bytes());
        let related = candidate.starts_with(&word) || word.starts_with(&candidate);
        (slips <= (word.len() / 3).min(2) || (related && word.len() > 2)).then_some(slips)
    };
    let costs = candidates.filter_map(|candidate| Some((cost(candidate)?, candidate)));
    costs.min_by_key(|&(cost, _)| cost).map(|(_, candidate)| candidate)
}

/// The fewest insertions, deletions, changes and swaps of neighbours that turn `a` into `b`.
fn edit_distance(a: &[u8], b: &[u8]) -> usize {
    let mut last: Vec<usize> = (0..=b.len()).collect();
    let mut before_last = last.clone();
    for i in 0..a.len() {
        let mut row = vec![i + 1; b.len() + 1];
        for j in 0..b.len() {
            row[j + 1] = (last[j] + usize::from(a[i] != b[j])).min(last[j + 1].min(row[j]) + 1);
            if i > 0 && j > 0 && a[i] == b[j - 1] && a[i - 1] == b[j] {
                row[j + 1] = row[j + 1].min(before_last[j - 1] + 1);
            }
        }
        before_last = std::mem::replace(&mut last, row);
    }
    last[b.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_are_corrected_and_strangers_are_not() {
        let guess = |word| nearest(word, ["--model", "--ctx", "--temp", "--top-p"].into_iter());
        assert_eq!(guess("--modle"), Some("--model"));
        assert_eq!(guess("--cxt"), Some("--ctx"));
        assert_eq!(guess("-top_p"), Some("--top-p"));
        assert_eq!(guess("--temperature"), Some("--temp"));
        assert_eq!(guess("--colour"), None);
    }
}
