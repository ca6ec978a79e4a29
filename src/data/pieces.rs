//! Tokenises a long text in small pieces, with the result of one call on all of it.
//!
//! One call takes hundreds of bytes of memory for each byte of text. But a cut changes the tokens
//! near it: a word is split, or a space is put in front. So neighbouring pieces overlap, and are
//! joined in the middle of the overlap, only if both give the same tokens at the same places
//! there. If they do not, the first piece grows, at worst to the end of the text.

use std::ops::Range;

use tokenizers::{Encoding, ModelWrapper, Result, Tokenizer};

const PIECE_BYTES: usize = 16 << 10;
const OVERLAP_BYTES: usize = 512;

pub(super) fn encode_in_pieces(rules: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    // A cut inside an added token spoils as many bytes as the token has.
    let added = rules.get_added_vocabulary().get_vocab().keys();
    let overlap = OVERLAP_BYTES.max(4 * added.map(String::len).max().unwrap_or(0));
    Cutter { rules, text, piece_bytes: PIECE_BYTES.max(4 * overlap), overlap }.encode()
}

struct Cutter<'a> {
    rules: &'a Tokenizer,
    text: &'a str,
    piece_bytes: usize,
    overlap: usize,
}

struct Piece {
    bytes: Range<usize>,
    encoding: Encoding,
}

#[derive(PartialEq)]
struct Token {
    id: u32,
    /// Its place in the whole text.
    bytes: Range<usize>,
    starts_word: bool,
}

impl Cutter<'_> {
    fn encode(&self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut piece = self.piece(0, self.piece_bytes)?;
        // The piece's tokens before this one are already in `ids`, from the piece before it.
        let mut first = 0;
        while piece.bytes.end < self.text.len() {
            let next = self.piece(piece.bytes.end - self.overlap, self.piece_bytes)?;
            match self.seam(&piece, &next) {
                Some((end, next_first)) if end >= first => {
                    ids.extend(&piece.encoding.get_ids()[first..end]);
                    (piece, first) = (next, next_first);
                }
                _ => {
                    let longer = self.piece(piece.bytes.start, 2 * piece.bytes.len())?;
                    if first > 0 && longer.token(first) != piece.token(first) {
                        // Distant text changed the last seam, so no cut can be trusted.
                        return Ok(self.rules.encode_fast(self.text, false)?.get_ids().to_vec());
                    }
                    piece = longer;
                }
            }
        }
        ids.extend(&piece.encoding.get_ids()[first..]);
        ids.shrink_to_fit();
        Ok(ids)
    }

    fn piece(&self, start: usize, length: usize) -> Result<Piece> {
        let bytes =
            self.text.floor_char_boundary(start)..self.text.ceil_char_boundary(start + length);
        Ok(Piece { encoding: self.rules.encode(&self.text[bytes.clone()], false)?, bytes })
    }

    /// The index, in each piece, of one token at which they can be joined.
    fn seam(&self, left: &Piece, right: &Piece) -> Option<(usize, usize)> {
        let margin = self.overlap / 4;
        let middle = right.bytes.start + margin..left.bytes.end - margin;
        let (left_first, shared) = left.tokens_starting_in(&middle);
        let (right_first, from_right) = right.tokens_starting_in(&middle);
        if shared != from_right {
            return None;
        }
        // BPE's result is decided by neighbouring pairs, so a shared token joins it even inside
        // a word. Other models weigh a whole word at once.
        let joins_in_words = matches!(self.rules.get_model(), ModelWrapper::BPE(_));
        // How a run of white space splits can depend on its far end.
        let is_solid = |token: &Token| {
            self.text.get(token.bytes.clone()).is_some_and(|text| !text.trim().is_empty())
        };
        let index = shared
            .iter()
            .position(|token| (joins_in_words || token.starts_word) && is_solid(token))?;
        Some((left_first + index, right_first + index))
    }
}

impl Piece {
    fn token(&self, index: usize) -> Option<Token> {
        let (start, end) = *self.encoding.get_offsets().get(index)?;
        let words = self.encoding.get_word_ids();
        Some(Token {
            id: self.encoding.get_ids()[index],
            bytes: self.bytes.start + start..self.bytes.start + end,
            starts_word: index == 0 || words[index - 1] != words[index],
        })
    }

    /// The tokens, after the index of the first.
    fn tokens_starting_in(&self, bytes: &Range<usize>) -> (usize, Vec<Token>) {
        let offsets = self.encoding.get_offsets();
        let first = offsets.partition_point(|(start, _)| self.bytes.start + start < bytes.start);
        let tokens = (first..).map_while(|index| self.token(index));
        (first, tokens.take_while(|token| token.bytes.start < bytes.end).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::BUILTIN_TEXT;
    use crate::data::order::mix;
    use crate::data::test_tokenizers::{byte_level, every_kind, sentencepiece};

    /// Prose, broken by runs that are often longer than a piece.
    fn awkward_text(seed: u64) -> String {
        let runs =
            [" ", "\n", " \n", "e", "1", "123", "é", "e\u{301}", "日本語", "🦀", "<s>", "the"];
        let mut state = seed;
        let mut below = |bound: usize| {
            state = mix(state);
            state as usize % bound
        };
        let mut text = String::new();
        for _ in 0..12 {
            text += &BUILTIN_TEXT[below(4000)..][..below(3) * below(300)];
            text += &runs[below(runs.len())].repeat(below(3) * below(200));
        }
        text
    }

    #[test]
    fn pieces_give_the_ids_of_the_whole() {
        for (kind, rules) in every_kind().iter().enumerate() {
            let rules: Tokenizer = rules.to_string().parse().unwrap();
            for seed in 0..12 {
                let text = &awkward_text(seed);
                let cutter = Cutter { rules: &rules, text, piece_bytes: 256, overlap: 64 };
                let whole = rules.encode(text.as_str(), false).unwrap();
                assert!(cutter.encode().unwrap() == whole.get_ids(), "kind {kind}, seed {seed}");
            }
        }
    }

    #[test]
    fn prose_is_joined_at_every_cut() {
        for rules in [byte_level(), sentencepiece()] {
            let rules: Tokenizer = rules.to_string().parse().unwrap();
            let cutter =
                Cutter { rules: &rules, text: BUILTIN_TEXT, piece_bytes: 256, overlap: 64 };
            for start in (0..5000).step_by(97) {
                let (left, right) = (cutter.piece(start, 256), cutter.piece(start + 192, 256));
                assert!(cutter.seam(&left.unwrap(), &right.unwrap()).is_some());
            }
        }
    }
}
