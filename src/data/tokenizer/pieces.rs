//! Tokenises a long text in small pieces, with the result of one call on all of it.
//!
//! One call takes hundreds of bytes of memory for each byte of text. But a cut changes the tokens
//! near it: a word is split, or a space is put in front. So neighbouring pieces overlap, and are
//! joined in the middle of the overlap, only if both give the same tokens at the same places
//! there. If they do not, the first piece grows.

use std::ops::Range;

use tokenizers::ModelWrapper;

use super::tokenizer::HfTokenizer;
use crate::workers::in_parallel;
use crate::{Error, Result};

const PIECE_BYTES: usize = 16 << 10;
const OVERLAP_BYTES: usize = 512;
const PIECES_A_CORE: usize = 16;
const MOST_PIECE_BYTES: usize = 4 << 20;

#[derive(Clone, PartialEq)]
pub(super) struct Token {
    pub id: u32,
    /// Its place in the whole text.
    pub bytes: Range<usize>,
    starts_word: bool,
}

struct Piece {
    bytes: Range<usize>,
    tokens: Vec<Token>,
    /// The tokens that the pieces before and after it do not give.
    own: Range<usize>,
}

type Sink<'a> = &'a mut dyn FnMut(&[Token]) -> Result<()>;

/// Takes a text in parts, and holds only the latest.
pub(super) struct Cutter<'a> {
    /// `None` for bytes.
    hf_tokenizer: Option<&'a HfTokenizer>,
    /// What messages call the text.
    name: &'a str,
    cores: usize,
    piece_bytes: usize,
    overlap: usize,
    /// From byte `first_held` of the whole on.
    text: String,
    first_held: usize,
    /// Joined, and not yet given out.
    pieces: Vec<Piece>,
}

impl<'a> Cutter<'a> {
    pub fn new(hf_tokenizer: Option<&'a HfTokenizer>, name: &'a str, cores: usize) -> Self {
        // A cut inside an added token spoils as many bytes as the token has.
        let overlap = OVERLAP_BYTES.max(4 * hf_tokenizer.map_or(0, |own| own.longest_added_token));
        let (piece_bytes, text, pieces) = (PIECE_BYTES.max(4 * overlap), String::new(), Vec::new());
        Self { hf_tokenizer, name, cores, piece_bytes, overlap, text, first_held: 0, pieces }
    }

    /// Gives `sink` the tokens that `text` makes certain.
    pub fn push(&mut self, text: &str, is_end: bool, sink: Sink) -> Result<()> {
        let Some(hf_tokenizer) = self.hf_tokenizer else {
            let token = |(byte, at): (u8, usize)| Token {
                id: byte.into(),
                bytes: at..at + 1,
                starts_word: false,
            };
            self.first_held += text.len();
            return text
                .as_bytes()
                .chunks(PIECE_BYTES)
                .zip((self.first_held - text.len()..).step_by(PIECE_BYTES))
                .try_for_each(|(bytes, first)| {
                    sink(&Vec::from_iter(bytes.iter().copied().zip(first..).map(token)))
                });
        };
        self.text.push_str(text);
        let (end, batch) = (self.first_held + self.text.len(), self.cores * PIECES_A_CORE);
        loop {
            let reached = self.pieces.last().map_or(0, |own| own.bytes.end);
            if reached == end || !is_end && end - reached < 2 * batch * self.piece_bytes {
                return self.give_out(if is_end { 0 } else { 2 }, sink);
            }
            let starts = (reached.saturating_sub(self.overlap)..end)
                .step_by(self.piece_bytes - self.overlap);
            let adds_text = |&start: &usize| start == 0 || start + self.overlap < end;
            let starts = Vec::from_iter(starts.take(batch).take_while(adds_text));
            let encode = |&start: &usize| self.piece(hf_tokenizer, start, self.piece_bytes);
            for next in in_parallel(&starts, self.cores, encode)? {
                if !self.join(hf_tokenizer, next) {
                    self.grow(hf_tokenizer)?;
                    break;
                }
            }
            self.give_out(2, sink)?;
        }
    }

    fn join(&mut self, hf_tokenizer: &HfTokenizer, mut next: Piece) -> bool {
        if let Some(last) = self.pieces.len().checked_sub(1) {
            let seam = self.seam(hf_tokenizer, &self.pieces[last], &next);
            let Some((end, first)) = seam.filter(|own| own.0 >= self.pieces[last].own.start) else {
                return false;
            };
            (self.pieces[last].own.end, next.own.start) = (end, first);
        }
        self.pieces.push(next);
        true
    }

    /// Doubles the last piece. If distant text then changes its seam, the piece before takes it in.
    fn grow(&mut self, hf_tokenizer: &HfTokenizer) -> Result<()> {
        let end = self.pieces.last().map_or(0, |own| own.bytes.end + own.bytes.len());
        while let Some(Piece { bytes, tokens, own }) = self.pieces.pop() {
            if end - bytes.start > MOST_PIECE_BYTES {
                break;
            }
            let longer = self.piece(hf_tokenizer, bytes.start, end - bytes.start)?;
            if bytes.start == 0 || longer.tokens.get(own.start) == tokens.get(own.start) {
                self.pieces.push(Piece { own: own.start..longer.own.end, ..longer });
                return Ok(());
            }
        }
        Err(Error::Input(format!(
            "{} has a run of text before byte {end} in which the tokenizer allows no cut, past the \
             limit of {} MiB; break it into words or lines",
            self.name,
            MOST_PIECE_BYTES >> 20
        )))
    }

    /// All but the last `kept` pieces.
    fn give_out(&mut self, kept: usize, sink: Sink) -> Result<()> {
        let count = self.pieces.len().saturating_sub(kept);
        self.pieces.drain(..count).try_for_each(|piece| sink(&piece.tokens[piece.own]))?;
        // Only once it is most of the text, so that a long one is not moved again and again.
        let unused = self.pieces.first().map_or(0, |own| own.bytes.start - self.first_held);
        if 2 * unused > self.text.len() {
            self.text.drain(..unused);
            self.first_held += unused;
        }
        Ok(())
    }

    fn piece(&self, hf_tokenizer: &HfTokenizer, start: usize, length: usize) -> Result<Piece> {
        let start = start - self.first_held;
        let held =
            self.text.floor_char_boundary(start)..self.text.ceil_char_boundary(start + length);
        let (first, encoding) =
            (self.first_held + held.start, hf_tokenizer.encode(&self.text[held.clone()])?);
        let words = encoding.get_word_ids();
        let token = |(index, (&id, &(start, end))): (usize, (&u32, &(usize, usize)))| Token {
            id,
            bytes: first + start..first + end,
            starts_word: index == 0 || words[index - 1] != words[index],
        };
        let tokens = Vec::from_iter(
            encoding.get_ids().iter().zip(encoding.get_offsets()).enumerate().map(token),
        );
        Ok(Piece { bytes: first..first + held.len(), own: 0..tokens.len(), tokens })
    }

    /// The index, in each piece, of one token at which they can be joined.
    fn seam(
        &self,
        hf_tokenizer: &HfTokenizer,
        left: &Piece,
        right: &Piece,
    ) -> Option<(usize, usize)> {
        let margin = self.overlap / 4;
        let middle = right.bytes.start + margin..left.bytes.end - margin;
        let (left_first, shared) = left.tokens_starting_in(&middle);
        let (right_first, from_right) = right.tokens_starting_in(&middle);
        if shared != from_right {
            return None;
        }
        // BPE's result is decided by neighbouring pairs, so a shared token joins it even inside
        // a word. Other models weigh a whole word at once.
        let joins_in_words = matches!(hf_tokenizer.rules.get_model(), ModelWrapper::BPE(_));
        // How a run of white space splits can depend on its far end.
        let is_solid = |Token { bytes, .. }: &Token| {
            let text = self.text.get(bytes.start - self.first_held..bytes.end - self.first_held);
            text.is_some_and(|text| !text.trim().is_empty())
        };
        let index = shared
            .iter()
            .position(|token| (joins_in_words || token.starts_word) && is_solid(token))?;
        Some((left_first + index, right_first + index))
    }
}

impl Piece {
    /// The tokens, after the index of the first.
    fn tokens_starting_in(&self, bytes: &Range<usize>) -> (usize, &[Token]) {
        let [first, end] = [bytes.start, bytes.end]
            .map(|at| self.tokens.partition_point(|own| own.bytes.start < at));
        (first, &self.tokens[first..end.max(first)])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::BUILTIN_TEXT;
    use crate::data::order::mix;
    use crate::data::test_tokenizers::{byte_level, every_kind, load, sentencepiece};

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
        for _ in 0..60 {
            text += &BUILTIN_TEXT[below(4000)..][..below(3) * below(300)];
            text += &runs[below(runs.len())].repeat(below(3) * below(200));
        }
        text
    }

    fn small_cutter(hf_tokenizer: &HfTokenizer) -> Cutter<'_> {
        Cutter { piece_bytes: 256, overlap: 64, ..Cutter::new(Some(hf_tokenizer), "the text", 1) }
    }

    #[test]
    fn pieces_give_the_ids_of_the_whole() {
        for (kind, tokenizer) in every_kind().iter().map(load).enumerate() {
            let hf_tokenizer = tokenizer.hf_tokenizer.as_ref().unwrap();
            for seed in 0..4 {
                let (text, mut cutter, mut ids) =
                    (awkward_text(seed), small_cutter(hf_tokenizer), Vec::new());
                for (part, is_end) in
                    text.split_inclusive(' ').map(|own| (own, false)).chain([("", true)])
                {
                    let mut keep = |tokens: &[Token]| {
                        ids.extend(tokens.iter().map(|own| own.id));
                        Ok(())
                    };
                    cutter.push(part, is_end, &mut keep).unwrap();
                }
                assert!(
                    ids == hf_tokenizer.encode(&text).unwrap().get_ids(),
                    "kind {kind}, seed {seed}"
                );
            }
        }
    }

    #[test]
    fn prose_is_joined_at_every_cut_and_little_of_it_is_held() {
        for tokenizer in [byte_level(), sentencepiece()].iter().map(load) {
            let mut cutter = small_cutter(tokenizer.hf_tokenizer.as_ref().unwrap());
            for _ in 0..20 {
                cutter.push(BUILTIN_TEXT, false, &mut |_| Ok(())).unwrap();
                assert!(
                    cutter.pieces.iter().all(|own| own.bytes.len() <= 256)
                        && cutter.text.len() < 30_000
                );
            }
        }
    }
}
