//! A sample's tokens, and which of them are learnt.

use super::Tokenizer;
use crate::Result;
use crate::console::harmless;

/// Set in a token that is read but not learnt. No vocabulary reaches it.
const NOT_LEARNT: u32 = 1 << 31;

/// Each token but the first is predicted from those before it, and counts if it is a target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tokens(pub(super) Vec<u32>);

impl Tokens {
    pub fn blank(positions: usize) -> Self {
        Self(vec![0; positions + 1])
    }

    pub(super) fn push(&mut self, id: u32, is_target: bool) {
        self.0.push(id.min(!NOT_LEARNT) | if is_target { 0 } else { NOT_LEARNT });
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = u32> + ExactSizeIterator {
        self.0.iter().map(|own| own & !NOT_LEARNT)
    }

    pub fn are_targets(&self) -> impl Iterator<Item = bool> {
        self.0.iter().enumerate().map(|(at, own)| at > 0 && own & NOT_LEARNT == 0)
    }

    pub fn targets(&self) -> usize {
        self.are_targets().filter(|&own| own).count()
    }

    /// Its text in runs, each with whether its tokens are targets.
    pub fn runs(&self, tokenizer: &Tokenizer) -> Result<Vec<(String, bool)>> {
        let (ids, flags) = (Vec::from_iter(self.ids()), Vec::from_iter(self.are_targets()));
        let (mut start, mut runs) = (0usize, Vec::new());
        for run in flags.chunk_by(|a, b| a == b) {
            // A token's leading space shows only after another token.
            let (before, end) = (start.saturating_sub(1), start + run.len());
            let [context, text] = [start, end].map(|end| tokenizer.spell(&ids[before..end]));
            let text = match text?.strip_prefix(&context?) {
                Some(own) => own.into(),
                None => tokenizer.spell(&ids[start..end])?,
            };
            runs.push((harmless(&text), run[0]));
            start = end;
        }
        Ok(runs)
    }
}
