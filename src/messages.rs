//! Helpers for messages that quote a user's text.

/// With no control character but line ends and tabs.
pub(crate) fn harmless(text: &str) -> String {
    text.replace(|own: char| own.is_control() && !matches!(own, '\n' | '\t'), "\u{fffd}")
}

/// The one of `known` that `word` may be a misspelling of.
pub(crate) fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |other: &&str| {
        let is_a_part = word.contains(other) || other.contains(&word);
        strsim::normalized_damerau_levenshtein(&word, other) + if is_a_part { 0.3 } else { 0.0 }
    };
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|own| likeness(own) > 0.55)
}
