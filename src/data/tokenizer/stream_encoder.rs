//! Tokenizes a long text in small pieces, with the result of one call on all of it.
//!
//! One call takes hundreds of bytes of memory for each byte of text. But a cut changes the tokens
//! near it: a word is split, or a space is put in front. So neighbouring pieces overlap, and are
//! joined in the middle of the overlap, only if both give the same tokens at the same places
//! there. If they do not, the first piece grows.

use std::ops::Range;

use super::HfTokenizer;
use crate::workers::in_parallel;
use crate::{Error, Result};

const PIECE_BYTES: usize = 16 << 10;
const OVERLAP_BYTES: usize = 512;
const PIECES_PER_THREAD: usize = 16;
const MAX_PIECE_BYTES: usize = 4 << 20;
/// The last pieces may still grow, so their tokens are not final.
const UNSETTLED_PIECES: usize = 2;

#[derive(Clone, PartialEq)]
pub(crate) struct Token {
    pub id: u32,
    /// The token's offsets in the whole text.
    pub bytes: Range<usize>,
    starts_word: bool,
}

struct Piece {
    /// The piece's offsets in the whole text.
    bytes: Range<usize>,
    tokens: Vec<Token>,
    /// The tokens that this piece contributes. Its neighbours give the others.
    kept: Range<usize>,
}

/// The token at which two pieces are joined, by its index in each.
struct Seam {
    left: usize,
    right: usize,
}

type Sink<'a> = &'a mut dyn FnMut(&[Token]) -> Result<()>;

/// Takes a text in parts, and holds only its latest pieces in memory.
pub(crate) struct StreamEncoder<'a> {
    /// `None` for bytes.
    hf_tokenizer: Option<&'a HfTokenizer>,
    /// What messages call the text.
    text_name: &'a str,
    threads: usize,
    piece_bytes: usize,
    overlap: usize,
    /// The whole text from byte `buffer_start` on.
    buffer: String,
    buffer_start: usize,
    /// The pieces that are joined, and not yet emitted.
    pieces: Vec<Piece>,
}

impl<'a> StreamEncoder<'a> {
    pub(super) fn new(
        hf_tokenizer: Option<&'a HfTokenizer>,
        text_name: &'a str,
        threads: usize,
    ) -> Self {
        // A cut inside an added token spoils as many bytes as the token has.
        let longest_token = hf_tokenizer.map_or(0, |tokenizer| tokenizer.longest_added_token);
        let overlap = OVERLAP_BYTES.max(4 * longest_token);
        Self {
            hf_tokenizer,
            text_name,
            threads,
            piece_bytes: PIECE_BYTES.max(4 * overlap),
            overlap,
            buffer: String::new(),
            buffer_start: 0,
            pieces: Vec::new(),
        }
    }

    /// Takes the next part of the text, and gives `sink` the tokens that are now final.
    pub fn push(&mut self, text: &str, is_last: bool, sink: Sink) -> Result<()> {
        let Some(hf_tokenizer) = self.hf_tokenizer else {
            return self.push_bytes(text, sink);
        };
        self.buffer.push_str(text);
        let end = self.buffer_start + self.buffer.len();
        let batch_len = self.threads * PIECES_PER_THREAD;
        loop {
            let reached = self.pieces.last().map_or(0, |piece| piece.bytes.end);
            let waits_for_text = !is_last && end - reached < 2 * batch_len * self.piece_bytes;
            if reached == end || waits_for_text {
                return self.emit_all_but(if is_last { 0 } else { UNSETTLED_PIECES }, sink);
            }
            let starts: Vec<usize> = (reached.saturating_sub(self.overlap)..end)
                .step_by(self.piece_bytes - self.overlap)
                .take(batch_len)
                .take_while(|&start| start == 0 || start + self.overlap < end)
                .collect();
            let encode = |&start: &usize| self.encode_piece(hf_tokenizer, start, self.piece_bytes);
            for next in in_parallel(&starts, self.threads, encode)? {
                if !self.try_join(hf_tokenizer, next) {
                    self.grow_last_piece(hf_tokenizer)?;
                    break;
                }
            }
            self.emit_all_but(UNSETTLED_PIECES, sink)?;
        }
    }

    fn push_bytes(&mut self, text: &str, sink: Sink) -> Result<()> {
        for bytes in text.as_bytes().chunks(PIECE_BYTES) {
            let tokens = bytes.iter().zip(self.buffer_start..).map(|(&byte, offset)| Token {
                id: byte.into(),
                bytes: offset..offset + 1,
                starts_word: false,
            });
            sink(&Vec::from_iter(tokens))?;
            self.buffer_start += bytes.len();
        }
        Ok(())
    }

    /// Appends `next` if it has a seam with the last piece, and returns whether it has.
    fn try_join(&mut self, hf_tokenizer: &HfTokenizer, mut next: Piece) -> bool {
        if let Some(last) = self.pieces.len().checked_sub(1) {
            let seam = self.find_seam(hf_tokenizer, &self.pieces[last], &next);
            let Some(seam) = seam.filter(|seam| seam.left >= self.pieces[last].kept.start) else {
                return false;
            };
            self.pieces[last].kept.end = seam.left;
            next.kept.start = seam.right;
        }
        self.pieces.push(next);
        true
    }

    /// Doubles the last piece. If distant text then changes its seam, the piece before absorbs it.
    fn grow_last_piece(&mut self, hf_tokenizer: &HfTokenizer) -> Result<()> {
        let end = self.pieces.last().map_or(0, |piece| piece.bytes.end + piece.bytes.len());
        while let Some(Piece { bytes, tokens, kept }) = self.pieces.pop() {
            if end - bytes.start > MAX_PIECE_BYTES {
                break;
            }
            let longer = self.encode_piece(hf_tokenizer, bytes.start, end - bytes.start)?;
            if bytes.start == 0 || longer.tokens.get(kept.start) == tokens.get(kept.start) {
                self.pieces.push(Piece { kept: kept.start..longer.kept.end, ..longer });
                return Ok(());
            }
        }
        Err(Error::Input(format!(
            "{} has a run of text before byte {end} in which the tokenizer allows no cut, past the \
             limit of {} MiB; break it into words or lines",
            self.text_name,
            MAX_PIECE_BYTES >> 20
        )))
    }

    /// Gives `sink` the tokens of all but the last `held_back` pieces.
    fn emit_all_but(&mut self, held_back: usize, sink: Sink) -> Result<()> {
        let count = self.pieces.len().saturating_sub(held_back);
        for piece in self.pieces.drain(..count) {
            sink(&piece.tokens[piece.kept])?;
        }
        // Text is dropped only once it is most of the buffer, so that the rest is seldom moved.
        let unused = self.pieces.first().map_or(0, |piece| piece.bytes.start - self.buffer_start);
        if 2 * unused > self.buffer.len() {
            self.buffer.drain(..unused);
            self.buffer_start += unused;
        }
        Ok(())
    }

    /// Tokenizes `len` bytes from byte `start` of the whole text, widened to whole characters.
    fn encode_piece(&self, hf_tokenizer: &HfTokenizer, start: usize, len: usize) -> Result<Piece> {
        let in_buffer = start - self.buffer_start;
        let from = self.buffer.floor_char_boundary(in_buffer);
        let text = &self.buffer[from..self.buffer.ceil_char_boundary(in_buffer + len)];
        let offset = self.buffer_start + from;

        let encoding = hf_tokenizer.encode(text)?;
        let words = encoding.get_word_ids();
        let mut tokens = Vec::with_capacity(encoding.len());
        for (index, &id) in encoding.get_ids().iter().enumerate() {
            let (start, end) = encoding.get_offsets()[index];
            let starts_word = index == 0 || words[index - 1] != words[index];
            tokens.push(Token { id, bytes: offset + start..offset + end, starts_word });
        }
        Ok(Piece { bytes: offset..offset + text.len(), kept: 0..tokens.len(), tokens })
    }

    fn find_seam(&self, hf_tokenizer: &HfTokenizer, left: &Piece, right: &Piece) -> Option<Seam> {
        let margin = self.overlap / 4;
        let middle = right.bytes.start + margin..left.bytes.end - margin;
        let in_left = left.tokens_starting_in(&middle);
        let in_right = right.tokens_starting_in(&middle);
        let shared = &left.tokens[in_left.clone()];
        if *shared != right.tokens[in_right.clone()] {
            return None;
        }
        // BPE's result is decided by neighbouring pairs, so a shared token joins it even inside
        // a word. Other models weigh a whole word at once.
        let joins_in_words = hf_tokenizer.is_bpe();
        // How a run of white space splits can depend on its far end.
        let is_visible = |Token { bytes, .. }: &Token| {
            let in_buffer = bytes.start - self.buffer_start..bytes.end - self.buffer_start;
            self.buffer.get(in_buffer).is_some_and(|text| !text.trim().is_empty())
        };
        let index = shared
            .iter()
            .position(|token| (joins_in_words || token.starts_word) && is_visible(token))?;
        Some(Seam { left: in_left.start + index, right: in_right.start + index })
    }
}

impl Piece {
    /// The indices of the tokens that start within `bytes`.
    fn tokens_starting_in(&self, bytes: &Range<usize>) -> Range<usize> {
        let count_before = |offset| self.tokens.partition_point(|token| token.bytes.start < offset);
        let first = count_before(bytes.start);
        first..count_before(bytes.end).max(first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::sampler::mix;
    use crate::data::text::BUILTIN_TEXT;
    use crate::data::tokenizer::fixtures::{byte_level, every_kind, load, sentencepiece};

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

    fn small_encoder(hf_tokenizer: &HfTokenizer) -> StreamEncoder<'_> {
        StreamEncoder {
            piece_bytes: 256,
            overlap: 64,
            ..StreamEncoder::new(Some(hf_tokenizer), "the text", 1)
        }
    }

    #[test]
    fn pieces_give_the_ids_of_the_whole() {
        for (kind, tokenizer) in every_kind().iter().map(load).enumerate() {
            let hf_tokenizer = tokenizer.hf_tokenizer.as_ref().unwrap();
            for seed in 0..4 {
                let text = awkward_text(seed);
                let (mut encoder, mut ids) = (small_encoder(hf_tokenizer), Vec::new());
                let mut keep = |tokens: &[Token]| {
                    ids.extend(tokens.iter().map(|token| token.id));
                    Ok(())
                };
                for part in text.split_inclusive(' ') {
                    encoder.push(part, false, &mut keep).unwrap();
                }
                encoder.push("", true, &mut keep).unwrap();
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
            let mut encoder = small_encoder(tokenizer.hf_tokenizer.as_ref().unwrap());
            for _ in 0..20 {
                encoder.push(BUILTIN_TEXT, false, &mut |_| Ok(())).unwrap();
                assert!(encoder.pieces.iter().all(|piece| piece.bytes.len() <= 256));
                assert!(encoder.buffer.len() < 30_000);
            }
        }
    }
}
