//! The secret that a job's ranks share, and by which they know each other.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

use crate::{Error, Result, cache_folder};

pub(crate) const TOKEN_VARIABLE: &str = "GRADMESH_TOKEN";
/// Whoever sees a handshake can try guesses at leisure.
const FEWEST_CHARACTERS: usize = 16;
const FILE_LIMIT_BYTES: u64 = 4096;
/// What a job with no token uses in its place.
const PUBLIC_TOKEN: &str = "gradmesh admits anyone";

#[derive(Clone)]
pub(crate) struct Token(String);

/// Where a token comes from. It is read only by a job that opens a socket.
#[derive(Clone, Debug)]
pub(crate) enum TokenSource {
    Given(Token),
    File(PathBuf),
    /// The user's own on this machine, for ranks that another launcher has started here.
    OfUser,
    Waived,
    Absent,
}

pub(crate) fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map(|()| bytes).map_err(|_| io::Error::other("the system gives no random numbers"))
}

impl Token {
    pub fn fresh() -> Result<Self> {
        let bytes = random_bytes::<32>().map_err(|cause| Error::system("make a token", cause))?;
        Ok(Self::of_bytes(bytes))
    }

    /// Another token for each `purpose`, which only holders of this one can compute.
    pub fn derived(&self, purpose: &str) -> Self {
        Self::of_bytes(self.sign(format!("token for {purpose}").as_bytes()))
    }

    fn of_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// `origin` names where `text` came from.
    pub fn parse(text: &str, origin: impl fmt::Display) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.chars().count() < FEWEST_CHARACTERS || text.contains(char::is_control) {
            return Err(Error::Config(format!(
                "the token in {origin} must be one line of at least {FEWEST_CHARACTERS} \
                 characters; `openssl rand -hex 32` makes one"
            )));
        }
        Ok(Self(text.into()))
    }

    /// Only for a child's environment.
    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Only a holder of the token can compute it.
    pub fn sign(&self, message: &[u8]) -> [u8; 32] {
        let mut tag = [0; 32];
        tag.copy_from_slice(hmac::sign(&self.key(), message).as_ref());
        tag
    }

    /// In constant time.
    pub fn has_signed(&self, message: &[u8], tag: &[u8]) -> bool {
        hmac::verify(&self.key(), message, tag).is_ok()
    }

    fn key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, self.0.as_bytes())
    }

    fn read(path: &Path) -> Result<Self> {
        let unusable = |cause: &dyn fmt::Display| {
            Error::Config(format!("cannot use the token file {}: {cause}", path.display()))
        };
        let mut bytes = Vec::new();
        let read = |file: File| file.take(FILE_LIMIT_BYTES + 1).read_to_end(&mut bytes);
        if File::open(path).and_then(read).map_err(|cause| unusable(&cause))? as u64
            > FILE_LIMIT_BYTES
        {
            return Err(unusable(&format_args!(
                "it is past the limit of {FILE_LIMIT_BYTES} bytes"
            )));
        }
        let units = |unit: fn([u8; 2]) -> u16| {
            Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit))
        };
        // PowerShell's `>` writes UTF-16.
        let text = match bytes[..] {
            [0xff, 0xfe, ..] => String::from_utf16(&units(u16::from_le_bytes)).ok(),
            [0xfe, 0xff, ..] => String::from_utf16(&units(u16::from_be_bytes)).ok(),
            _ => String::from_utf8(bytes).ok(),
        };
        Self::parse(&text.ok_or_else(|| unusable(&"it is not text"))?, path.display())
    }

    /// Of ranks that race to create it, all read the first one's.
    fn of_user() -> Result<Self> {
        let unwritable = |cause: io::Error| {
            let problem = format!("cannot keep a token in the user's cache folder: {cause}");
            Error::Config(format!("{problem}; set {TOKEN_VARIABLE} for all ranks"))
        };
        let folder = cache_folder().ok_or_else(|| unwritable(io::ErrorKind::NotFound.into()))?;
        let path = folder.join("token");
        if !path.exists() {
            let (token, name) = (Self::fresh()?, Self::fresh()?);
            let private = path.with_extension(&name.0[..16]);
            let created = fs::create_dir_all(&folder)
                .and_then(|()| write_privately(&private, &token.0))
                .and_then(|()| fs::hard_link(&private, &path));
            fs::remove_file(private).ok();
            created.or_else(|cause| if path.exists() { Ok(()) } else { Err(unwritable(cause)) })?;
        }
        Self::read(&path)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Token(hidden)")
    }
}

impl TokenSource {
    pub fn resolve(&self) -> Result<Token> {
        match self {
            Self::Given(token) => Ok(token.clone()),
            Self::File(path) => Token::read(path),
            Self::OfUser => Token::of_user(),
            Self::Waived => Ok(Token(PUBLIC_TOKEN.into())),
            Self::Absent => Err(Error::Config(format!(
                "a job on several machines needs a token, the same on each: set {TOKEN_VARIABLE}, \
                 or name a file with --token-file or GRADMESH_TOKEN_FILE. `openssl rand -hex 32` \
                 makes one. To admit anyone who can reach the job, pass --no-token or set \
                 GRADMESH_NO_TOKEN=1"
            ))),
        }
    }
}

fn write_privately(path: &Path, text: &str) -> io::Result<()> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.write(true).create_new(true).open(path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_gives_one_token_however_it_was_saved_and_no_error_shows_it() {
        let (folder, text) = (tempfile::tempdir().unwrap(), "sixteen létters and more");
        let read = |bytes: &[u8]| {
            fs::write(folder.path().join("token"), bytes).unwrap();
            Token::read(&folder.path().join("token"))
        };
        let windows = format!("\u{feff}{text}\r\n\r\n");
        let wide = |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect();
        for form in [
            text.into(),
            wide(u16::to_le_bytes),
            wide(u16::to_be_bytes),
            Vec::from(windows.clone()),
        ] {
            let token = read(&form).unwrap();
            assert_eq!((token.reveal(), format!("{token:?}").contains("sixteen")), (text, false));
        }
        for bad in
            [&b"sixteen"[..], b"sixteen letters\nand more", b"sixteen letters \xff", &[b's'; 5000]]
        {
            assert!(!read(bad).unwrap_err().to_string().contains("sixteen"));
        }
    }
}
