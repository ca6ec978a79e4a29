//! The vocabulary and merges of a BPE, as `tokenizer.json` has them.

use std::collections::HashMap;

use serde::Deserialize;

#[derive(Default, Deserialize)]
pub(super) struct Bpe {
    pub vocab: HashMap<String, u32>,
    /// The earliest is applied first.
    pub merges: Vec<(String, String)>,
    pub unk_token: Option<String>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    pub byte_fallback: bool,
    pub ignore_merges: bool,
}

impl Bpe {
    /// The first of the `candidates` that the merges do not make from its own characters. If there
    /// is none, `ignore_merges` changes nothing.
    pub fn first_unreachable<'a>(
        &self,
        mut candidates: impl Iterator<Item = &'a str>,
    ) -> Option<&'a str> {
        let pairs = self.merges.iter().map(|(left, right)| (left.as_str(), right.as_str()));
        let ranks: HashMap<_, _> = pairs.zip(0u32..).collect();
        candidates.find(|token| {
            let mut bounds = Vec::from_iter(token.char_indices().map(|(start, _)| start));
            bounds.push(token.len());
            loop {
                let rank_of =
                    |at: &[usize]| ranks.get(&(&token[at[0]..at[1]], &token[at[1]..at[2]]));
                let ranked =
                    bounds.windows(3).zip(1..).filter_map(|(at, i)| Some((rank_of(at)?, i)));
                let Some((_, inner_bound)) = ranked.min() else { return bounds.len() > 2 };
                bounds.remove(inner_bound);
            }
        })
    }

    /// SentencePiece's score for each of `count` ids: it joins the pair that makes the best token.
    pub fn scores(&self, count: usize) -> Vec<f32> {
        let mut scores = vec![-(self.merges.len() as f32); count];
        for (rank, (left, right)) in self.merges.iter().enumerate().rev() {
            let id = self.vocab.get(&format!("{left}{right}"));
            if let Some(score) = id.and_then(|&id| scores.get_mut(id as usize)) {
                *score = -(rank as f32);
            }
        }
        scores
    }
}

/// The character with which a byte-level BPE writes `byte`: itself if it prints, and else the next
/// from U+0100 on.
pub(super) fn byte_character(byte: u8) -> char {
    let prints = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    if prints(&byte) {
        return char::from(byte);
    }
    let earlier = (0..byte).filter(|byte| !prints(byte)).count();
    char::from_u32(0x100 + earlier as u32).unwrap_or_default()
}

/// SentencePiece's token for `byte`.
pub(super) fn byte_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_unreachable_if_an_earlier_merge_takes_its_middle() {
        let merges = [("b", "c"), ("a", "b"), ("ab", "c"), ("bc", "d")];
        let merges = merges.map(|(left, right)| (left.into(), right.into())).into();
        let bpe = Bpe { merges, ..Bpe::default() };
        assert_eq!(bpe.first_unreachable(["a", "ab", "bcd", "abc"].into_iter()), Some("abc"));
    }
}
