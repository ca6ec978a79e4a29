//! The files that pass unchanged from a model to its export.

use std::io::Read;
use std::path::Path;

use super::tokenizer::LIMIT_BYTES;
use crate::Result;
use crate::durable::write_file;
use crate::text_file::{bad_file, is_listed, open_regular, read_text};

const WHAT: &str = "tokenizer file";

/// The files that travel with a model's config and weights.
pub(crate) const COMPANION_FILES: &[&str] = &[
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];

/// Their contents, read before training so that a bad one cannot spoil its end.
#[derive(Default)]
pub(crate) struct Companions(Vec<(&'static str, Vec<u8>)>);

impl Companions {
    pub fn read(folder: &Path) -> Result<Self> {
        let present = COMPANION_FILES.iter().filter(|file| is_listed(&folder.join(file)));
        present
            .map(|&file| Ok((file, read_one(&folder.join(file))?)))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, content)| content.len()).sum()
    }

    /// Their names and contents.
    pub fn files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(file, content)| (*file, &content[..]))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.files().try_for_each(|(file, content)| write_file(&folder.join(file), content))
    }
}

fn read_one(path: &Path) -> Result<Vec<u8>> {
    if path.extension().is_some_and(|extension| extension == "json") {
        // transformers reads neither a BOM nor UTF-16.
        return read_text(path, WHAT, LIMIT_BYTES).map(String::into_bytes);
    }
    let (mut file, len) = open_regular(path).map_err(|why| bad_file(WHAT, path, why))?;
    if len > LIMIT_BYTES {
        let problem = format!("it is past the limit of {} MiB; remove it", LIMIT_BYTES >> 20);
        return Err(bad_file(WHAT, path, problem));
    }
    let mut content = Vec::new();
    file.read_to_end(&mut content).map_err(|cause| bad_file(WHAT, path, cause))?;
    Ok(content)
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::test_files::{assert_refused, folder, write};

    #[test]
    fn links_are_followed_and_a_broken_one_is_refused() {
        let (from, to) = (folder(), folder());
        symlink(write(&from, "blob", b"\0\r\n"), from.path().join("tokenizer.model")).unwrap();
        Companions::read(from.path()).unwrap().write(to.path()).unwrap();
        let copy = to.path().join("tokenizer.model");
        assert!(copy.symlink_metadata().unwrap().is_file());
        assert_eq!(std::fs::read(copy).unwrap(), b"\0\r\n");

        symlink("nowhere", from.path().join("added_tokens.json")).unwrap();
        assert_refused(Companions::read(from.path()), &["added_tokens.json"]);
    }
}
