//! Finds the markers that a template writes between turns, such as `<|im_end|>`.

use std::cmp::Reverse;
use std::ops::Range;

use crate::data::Tokenizer;

/// A longer stretch between angle brackets is text.
const MAX_TAG_BYTES: usize = 40;

pub(crate) struct Marker {
    pub bytes: Range<usize>,
    /// `None` if the tokenizer spells it out.
    pub token: Option<u32>,
}

pub(crate) enum Markers {
    /// The tokenizer's added tokens.
    Tokens(Vec<(String, u32)>),
    /// For a template whose markers the tokenizer does not know: words in angle brackets.
    Tags,
}

impl Markers {
    /// The kind that the template has in `ending`, which follows an answer.
    pub fn used_in(ending: &str, tokenizer: &Tokenizer) -> Self {
        let tokens = Self::Tokens(tokenizer.marker_tokens());
        if tokens.first(ending).is_some() { tokens } else { Self::Tags }
    }

    /// Of tokens that start at the same place, the longest wins.
    pub fn first(&self, text: &str) -> Option<Marker> {
        let Self::Tokens(tokens) = self else {
            return first_tag(text).map(|bytes| Marker { bytes, token: None });
        };
        let found =
            tokens.iter().filter_map(|(token, id)| Some((text.find(token)?, token.len(), id)));
        let (start, len, &id) = found.min_by_key(|&(start, len, _)| (start, Reverse(len)))?;
        Some(Marker { bytes: start..start + len, token: Some(id) })
    }

    pub fn all(&self, text: &str) -> Vec<Marker> {
        let (mut markers, mut offset) = (Vec::new(), 0);
        while let Some(Marker { bytes, token }) = self.first(&text[offset..]) {
            markers.push(Marker { bytes: offset + bytes.start..offset + bytes.end, token });
            offset += bytes.end;
        }
        markers
    }

    /// The marker with which `text` starts, after any white space.
    pub fn leading(&self, text: &str) -> Option<Marker> {
        let blank = text.len() - text.trim_start().len();
        let start = &text[..text.floor_char_boundary(blank + self.longest())];
        self.first(start).filter(|marker| marker.bytes.start == blank)
    }

    /// The marker with which `text` ends, before any white space.
    pub fn trailing(&self, text: &str) -> Option<Marker> {
        let text = text.trim_end();
        let offset = text.floor_char_boundary(text.len().saturating_sub(self.longest()));
        let Marker { bytes, token } = self.all(&text[offset..]).pop()?;
        let bytes = offset + bytes.start..offset + bytes.end;
        (bytes.end == text.len()).then_some(Marker { bytes, token })
    }

    /// The start that `a` and `b` share, without the first characters of markers that differ.
    pub fn shared_start<'a>(&self, a: &'a str, b: &str) -> &'a str {
        let len = common_prefix(a, b).len();
        let mut markers = self.all(a).into_iter().chain(self.all(b));
        let cut = markers.find(|marker| marker.bytes.start < len && len < marker.bytes.end);
        &a[..cut.map_or(len, |marker| marker.bytes.start)]
    }

    fn longest(&self) -> usize {
        match self {
            Self::Tokens(tokens) => tokens.iter().map(|(token, _)| token.len()).max().unwrap_or(0),
            Self::Tags => MAX_TAG_BYTES,
        }
    }
}

fn first_tag(text: &str) -> Option<Range<usize>> {
    text.match_indices('<').find_map(|(start, _)| {
        let inside = &text[start + 1..];
        let len = inside.find(|c: char| c == '<' || c == '>' || c.is_whitespace())?;
        let is_tag = inside[len..].starts_with('>') && (1..MAX_TAG_BYTES - 1).contains(&len);
        is_tag.then_some(start..start + len + 2)
    })
}

pub(crate) fn common_prefix<'a>(a: &'a str, b: &str) -> &'a str {
    let equal_bytes = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    &a[..a.floor_char_boundary(equal_bytes)]
}
