//! Checks a file against the hash in its ETag.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

const BUFFER_BYTES: usize = 1 << 18;

pub(super) struct Checksum {
    algorithm: &'static Algorithm,
    hex: String,
}

impl Checksum {
    /// `None` for an ETag of a server's own making, which says nothing of the bytes.
    pub(super) fn in_etag(etag: &str) -> Option<Self> {
        let algorithm = match etag.len() {
            40 => &SHA1_FOR_LEGACY_USE_ONLY,
            64 => &SHA256,
            _ => return None,
        };
        let is_hex = etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hex.then(|| Self { algorithm, hex: etag.to_ascii_lowercase() })
    }

    /// The Hub hashes an LFS file's bytes with SHA-256, and names another file as git does, with
    /// SHA-1 or SHA-256. Mirrors also hash bare bytes. The ETag does not say which it is.
    pub(super) fn matches(&self, path: &Path) -> io::Result<bool> {
        let git_header = format!("blob {}\0", path.metadata()?.len());
        let [likely, other] =
            if self.algorithm == &SHA256 { ["", &git_header] } else { [&git_header, ""] };
        Ok(self.hash(likely, path)? == self.hex || self.hash(other, path)? == self.hex)
    }

    fn hash(&self, prefix: &str, path: &Path) -> io::Result<String> {
        let mut input = prefix.as_bytes().chain(File::open(path)?);
        let mut context = Context::new(self.algorithm);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match input.read(&mut buffer)? {
                0 => break,
                count => context.update(&buffer[..count]),
            }
        }
        Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}
