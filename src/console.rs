//! Text for people. A closed pipe loses the text, and never the run.

use std::io::{self, IsTerminal, Write};

pub(crate) use crate::messages::{harmless, nearest};
pub(crate) use crate::units::{bytes, counted, duration, quantity};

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
