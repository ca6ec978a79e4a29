//! Reads a data file in chunks, compressed or not.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::DATA_FILE;
use crate::text_decoder::TextDecoder;
use crate::text_file::{bad_file, open_regular};
use crate::{Error, Result};

const CHUNK_BYTES: usize = 256 << 10;
/// The largest window that `zstd --long` writes. Only what a file asks for is allocated.
const ZSTD_WINDOW_BITS: u32 = 31;

/// A file's content, unpacked if it is gzip or zstd.
pub(crate) struct Reader<'a> {
    path: &'a Path,
    /// Shared with `content`, to tell how far that has read.
    file: Arc<File>,
    content: Box<dyn Read>,
    pub is_compressed: bool,
}

/// The next part of a file's text.
pub(crate) struct TextChunk<'a> {
    pub text: &'a str,
    pub is_last: bool,
    /// How much of the file on disk has been read so far.
    pub file_offset: u64,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let (file, _) = open_regular(path).map_err(|problem| problem.in_file(DATA_FILE, path))?;
        let file = Arc::new(file);
        let (content, is_compressed) = unpacked(BufReader::new(file.clone()))
            .map_err(|cause| Error::io("read", path, &cause).with_source(cause))?;
        Ok(Self { path, file, content, is_compressed })
    }

    /// The next `count` bytes, or fewer at the end of the file.
    pub fn read(&mut self, count: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(count);
        (&mut self.content).take(count as u64).read_to_end(&mut bytes).map_err(|cause| {
            let problem = format!("it is damaged or cut short ({cause}); copy it again");
            bad_file(DATA_FILE, self.path, problem).with_source(cause)
        })?;
        Ok(bytes)
    }

    /// Gives `sink` the rest of the content. The last chunk may be empty.
    pub fn for_each_chunk(mut self, mut sink: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        loop {
            let bytes = self.read(CHUNK_BYTES)?;
            sink(&bytes)?;
            if bytes.len() < CHUNK_BYTES {
                return Ok(());
            }
        }
    }

    /// Gives `sink` the content as text, cleaned by a [`TextDecoder`].
    pub fn for_each_text(self, mut sink: impl FnMut(TextChunk) -> Result<()>) -> Result<()> {
        let mut reader = TextReader::new(self);
        while let Some(text) = reader.next_text()? {
            let is_last = reader.decoder.is_none();
            sink(TextChunk { text: &text, is_last, file_offset: reader.file_offset() })?;
        }
        Ok(())
    }
}

/// The content of `file`, and whether it is compressed. The first bytes tell, and not the name.
fn unpacked(mut file: BufReader<Arc<File>>) -> io::Result<(Box<dyn Read>, bool)> {
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => (Box::new(MultiGzDecoder::new(file)), true),
        // The second is a skippable frame, with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(ZSTD_WINDOW_BITS)?;
            (Box::new(decoder), true)
        }
        _ => (Box::new(file), false),
    })
}

/// A file's text, for a parser that asks for each part.
pub(super) struct TextReader<'a> {
    bytes: Reader<'a>,
    /// `None` after the last part.
    decoder: Option<TextDecoder>,
}

impl<'a> TextReader<'a> {
    pub fn new(bytes: Reader<'a>) -> Self {
        Self { bytes, decoder: Some(TextDecoder::default()) }
    }

    pub fn path(&self) -> &'a Path {
        self.bytes.path
    }

    /// The next part, which may be empty.
    pub fn next_text(&mut self) -> Result<Option<String>> {
        let Some(mut decoder) = self.decoder.take() else { return Ok(None) };
        let bytes = self.bytes.read(CHUNK_BYTES)?;
        let text = if bytes.len() < CHUNK_BYTES {
            decoder.finish(&bytes)
        } else {
            let text = decoder.push(&bytes);
            self.decoder = Some(decoder);
            text
        };
        text.map(Some).map_err(|problem| bad_file(DATA_FILE, self.path(), problem))
    }

    /// How much of the file on disk has been read so far.
    pub fn file_offset(&self) -> u64 {
        self.bytes.file.as_ref().stream_position().unwrap_or_default()
    }
}
