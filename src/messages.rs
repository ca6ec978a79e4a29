//! Helpers for error messages: the names of settings, and quoting a user's text.

/// A value, or a problem and its fix in words. The caller adds where the problem is.
pub(crate) type Checked<T> = Result<T, String>;

/// What messages call the settings that a user should change. The command line gives its flags.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SettingNames {
    /// As in "raise …", and "cut to … 512".
    pub seq_len: &'static str,
    /// As in "give another template with …".
    pub chat_template: &'static str,
    /// As in "give … some text".
    pub prompt: &'static str,
    /// As in "it holds images; use …".
    pub images: &'static str,
    /// As in "give … text=body".
    pub columns: &'static str,
    /// As in "it is a preference pair; use …".
    pub preferences: &'static str,
}

impl SettingNames {
    pub const LIBRARY: Self = Self {
        seq_len: "seq_len",
        chat_template: "`Tokenizer::set_chat_template`",
        prompt: "the generator",
        images: "`ImageDataset`",
        columns: "`TextOptions::columns`",
        preferences: "`PreferenceDataset`",
    };
}

/// Makes `text` safe to print, by replacing its control characters except line feeds and tabs.
pub(crate) fn harmless(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}

/// The start of a user's `word`, safe to print.
pub(crate) fn shortened(word: &str) -> String {
    word.escape_debug().take(40).collect()
}

/// The `known` word that `word` may be a misspelling of.
pub(crate) fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let similarity = |candidate: &str| {
        let is_substring = word.contains(candidate) || candidate.contains(&word);
        let bonus = if is_substring { 0.3 } else { 0.0 };
        strsim::normalized_damerau_levenshtein(&word, candidate) + bonus
    };
    let best = known.max_by(|a, b| similarity(a).total_cmp(&similarity(b)))?;
    (similarity(best) > 0.55).then_some(best)
}
