//! Reads a data file in chunks, gzipped or not.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use flate2::bufread::MultiGzDecoder;

use super::DATA_FILE;
use crate::Result;
use crate::text_decoder::TextDecoder;
use crate::text_file::{bad_file, open_regular};

const CHUNK_BYTES: usize = 256 << 10;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// A file's content, unpacked if it is gzipped.
pub(crate) struct Reader<'a> {
    path: &'a Path,
    /// Shared with `content`, to tell how far that has read.
    file: Arc<File>,
    content: Box<dyn Read>,
    pub is_gzipped: bool,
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
        let mut buffered = BufReader::new(file.clone());
        let is_gzipped = buffered.fill_buf().is_ok_and(|start| start.starts_with(GZIP_MAGIC));
        let content: Box<dyn Read> =
            if is_gzipped { Box::new(MultiGzDecoder::new(buffered)) } else { Box::new(buffered) };
        Ok(Self { path, file, content, is_gzipped })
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
    pub fn for_each_text(mut self, mut sink: impl FnMut(TextChunk) -> Result<()>) -> Result<()> {
        let path = self.path;
        let not_text = |problem| bad_file(DATA_FILE, path, problem);
        let mut decoder = TextDecoder::default();
        loop {
            let bytes = self.read(CHUNK_BYTES)?;
            let file_offset = self.file.stream_position().unwrap_or_default();
            if bytes.len() < CHUNK_BYTES {
                let text = decoder.finish(&bytes).map_err(not_text)?;
                return sink(TextChunk { text: &text, is_last: true, file_offset });
            }
            let text = decoder.push(&bytes).map_err(not_text)?;
            sink(TextChunk { text: &text, is_last: false, file_offset })?;
        }
    }
}
