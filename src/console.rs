//! Text for people. A closed pipe loses the text, and never the run.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

pub(crate) use crate::units::{bytes, quantity};

/// Prints a line on standard output.
pub(crate) fn say(line: impl AsRef<str>) {
    io::stdout().write_all(format!("{}\n", line.as_ref()).as_bytes()).ok();
}

/// Prints a line on standard error.
pub(crate) fn note(line: impl AsRef<str>) {
    io::stderr().write_all(format!("{}\n", line.as_ref()).as_bytes()).ok();
}

/// Prints a model's text as it comes. A terminal gets no control character to act on.
pub(crate) fn show_text(text: &str) -> io::Result<()> {
    let mut out = io::stdout();
    let text = if out.is_terminal() { harmless(text) } else { text.to_owned() };
    out.write_all(text.as_bytes())?;
    out.flush()
}

/// With no control character but line ends and tabs.
pub(crate) fn harmless(text: &str) -> String {
    text.replace(|own: char| own.is_control() && !matches!(own, '\n' | '\t'), "\u{fffd}")
}

/// Such as `3m05s`.
pub(crate) fn duration(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// Such as `1 rank` or `2 ranks`.
pub(crate) fn counted(count: usize, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_take_the_largest_unit_that_fits() {
        assert_eq!([bytes(1023), bytes(1536), bytes(300 << 30)], ["1023 B", "1.5 KiB", "300 GiB"]);
        assert_eq!([quantity(999.0), quantity(134_515_008.0)], ["999", "135M"]);
        let times = [59, 185, 7320].map(|seconds| duration(Duration::from_secs(seconds)));
        assert_eq!(times, ["59s", "3m05s", "2h02m"]);
    }
}
