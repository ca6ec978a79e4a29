//! PEFT's ways of naming layers.

use fancy_regex::Regex;

use crate::models::hf::config_keys::Checked;

/// A regular expression from one key of an adapter's config.
#[derive(Clone, Debug)]
pub(super) struct Pattern {
    key: &'static str,
    regex: Regex,
}

impl Pattern {
    /// `text`, between the expressions `before` and `after`.
    fn new(key: &'static str, before: &str, text: &str, after: &str) -> Checked<Self> {
        // `text` is compiled alone too, or a stray bracket could pair with those around it.
        let regex =
            Regex::new(text).and_then(|_| Regex::new(&format!("{before}(?:{text}){after}")));
        let regex = regex.map_err(|cause| {
            format!("`{key}` has {text:?}, which is no regular expression ({cause}); correct it")
        })?;
        Ok(Self { key, regex })
    }

    /// Matches a whole name.
    pub fn whole(key: &'static str, text: &str) -> Checked<Self> {
        Self::new(key, "^", text, "$")
    }

    /// Matches the last words of a name.
    pub fn ending(key: &'static str, text: &str) -> Checked<Self> {
        Self::new(key, r"^(?:.*\.)?", text, "$")
    }

    /// Matches the word before a decoder layer's index, or any word but the first.
    pub fn before_index(key: &'static str, text: Option<&str>) -> Checked<Self> {
        let before = if text.is_some() { r"^(?:|.*?\.)" } else { r"^.*?\." };
        Self::new(key, before, text.unwrap_or("[^.]*"), r"\.(?P<layer_index>\d+)\.")
    }

    pub fn matches(&self, name: &str) -> Checked<bool> {
        self.regex.is_match(name).map_err(|cause| self.match_failure(&cause))
    }

    fn layer_index(&self, name: &str) -> Checked<Option<usize>> {
        let found = self.regex.captures(name).map_err(|cause| self.match_failure(&cause))?;
        Ok(found.and_then(|groups| groups.name("layer_index")?.as_str().parse().ok()))
    }

    fn match_failure(&self, cause: &fancy_regex::Error) -> String {
        format!("`{}` cannot be matched ({cause}); make it simpler", self.key)
    }
}

/// Whether `ending` is all of the dotted `name`, or its last words.
pub(super) fn ends_in(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// The value of `target_modules` or `exclude_modules`.
#[derive(Clone, Debug)]
pub(super) enum Modules {
    AllLinear,
    Endings(Vec<String>),
    Matching(Pattern),
}

impl Modules {
    fn includes(&self, name: &str, is_adaptable: bool) -> Checked<bool> {
        match self {
            Self::AllLinear => Ok(is_adaptable),
            Self::Endings(endings) => Ok(endings.iter().any(|ending| ends_in(name, ending))),
            Self::Matching(pattern) => pattern.matches(name),
        }
    }
}

/// The layers that an adapter is for.
#[derive(Clone, Debug)]
pub(super) struct Selection {
    pub targets: Modules,
    pub excluded: Modules,
    /// The indices of the decoder layers. Empty means all.
    pub layers: Vec<usize>,
    /// The first that matches a name finds the index in it.
    pub index_patterns: Vec<Pattern>,
}

impl Selection {
    /// As PEFT's `check_target_module_exists`.
    pub fn includes(&self, name: &str, is_adaptable: bool) -> Checked<bool> {
        if self.excluded.includes(name, is_adaptable)?
            || !self.targets.includes(name, is_adaptable)?
        {
            return Ok(false);
        }
        let is_named_in_full = matches!(&self.targets, Modules::Endings(names) if names.iter().any(|target| target == name));
        if is_named_in_full || self.layers.is_empty() {
            return Ok(true);
        }
        for pattern in &self.index_patterns {
            if let Some(index) = pattern.layer_index(name)? {
                return Ok(self.layers.contains(&index));
            }
        }
        Ok(false)
    }
}

/// The value of `rank_pattern` or `alpha_pattern`.
#[derive(Clone, Debug)]
pub(super) struct Overrides<T>(pub Vec<(Pattern, T)>);

impl<T: Copy> Overrides<T> {
    /// The value of the first pattern that matches the layer `name`.
    pub fn of(&self, name: &str) -> Checked<Option<T>> {
        for (pattern, value) in &self.0 {
            if pattern.matches(name)? {
                return Ok(Some(*value));
            }
        }
        Ok(None)
    }
}
