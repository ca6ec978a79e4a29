//! The files that pass unchanged from a model to its export.

use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use super::tokenizer::LIMIT_BYTES;
use crate::Result;
use crate::durable::write_file;
use crate::text_file::{bad_file, is_listed, open_regular, read_text};

const WHAT: &str = "tokenizer file";
const GENERATION_FILE: &str = "generation_config.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const TEMPLATE_LIMIT_BYTES: u64 = 1 << 20;

/// The files that travel with a model's config and weights.
pub(crate) const TOKENIZER_FILES: &[&str] = &[
    GENERATION_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];

/// Their contents, read before training so that a bad one cannot spoil its end.
#[derive(Default)]
pub(crate) struct TokenizerFiles(Vec<(&'static str, Vec<u8>)>);

impl TokenizerFiles {
    pub fn read(folder: &Path) -> Result<Self> {
        let present = TOKENIZER_FILES.iter().filter(|file| is_listed(&folder.join(file)));
        present
            .map(|&file| Ok((file, read_one(&folder.join(file))?)))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Takes the file at `path` for the model's chat template.
    pub fn set_chat_template(&mut self, path: &Path) -> Result<()> {
        let text = read_text(path, "chat template", TEMPLATE_LIMIT_BYTES)?;
        self.0.retain(|(file, _)| *file != TEMPLATE_FILE);
        self.0.push((TEMPLATE_FILE, text.into_bytes()));
        Ok(())
    }

    /// In `generation_config.json`, if there is one, since that wins over the model's config.
    pub fn set_end_tokens(&mut self, ids: &[u32]) {
        let mut keys = self.keys(GENERATION_FILE).unwrap_or_default();
        keys.insert("eos_token_id".into(), ids.into());
        let file = self.0.iter_mut().find(|(file, _)| *file == GENERATION_FILE);
        file.into_iter()
            .for_each(|own| own.1 = format!("{:#}\n", Value::from(keys.clone())).into());
    }

    /// The file wins over the tokenizer's config, as in transformers.
    pub(super) fn chat_template(&self) -> std::result::Result<Option<String>, String> {
        if let Some((_, text)) = self.files().find(|(file, _)| *file == TEMPLATE_FILE) {
            return Ok(Some(String::from_utf8_lossy(text).into_owned()));
        }
        let given =
            self.keys("tokenizer_config.json")?.shift_remove("chat_template").unwrap_or_default();
        let named =
            given.as_array().and_then(|all| all.iter().find(|own| own["name"] == "default"));
        Ok(named.map_or(&given, |own| &own["template"]).as_str().map(String::from))
    }

    /// The text of `bos_token` and of the others like it.
    pub(super) fn special_tokens(&self) -> std::result::Result<Map<String, Value>, String> {
        let keys = self
            .keys("special_tokens_map.json")?
            .into_iter()
            .chain(self.keys("tokenizer_config.json")?);
        let text = |(key, value): (String, Value)| {
            let text = value.get("content").unwrap_or(&value).as_str()?.into();
            key.ends_with("_token").then_some((key, text))
        };
        Ok(keys.filter_map(text).collect())
    }

    fn keys(&self, name: &str) -> std::result::Result<Map<String, Value>, String> {
        let Some((_, json)) = self.files().find(|(file, _)| *file == name) else {
            return Ok(Map::new());
        };
        serde_json::from_slice(json).map_err(|cause| {
            format!("the model's {name} is malformed ({cause}); download it again")
        })
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, content)| content.len()).sum()
    }

    /// Their names and contents.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.0.iter().map(|(file, content)| (*file, &content[..]))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.files().try_for_each(|(file, content)| write_file(&folder.join(file), content))
    }
}

fn read_one(path: &Path) -> Result<Vec<u8>> {
    if path.extension().is_some_and(|extension| extension == "json" || extension == "jinja") {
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
        TokenizerFiles::read(from.path()).unwrap().write(to.path()).unwrap();
        let copy = to.path().join("tokenizer.model");
        assert!(copy.symlink_metadata().unwrap().is_file());
        assert_eq!(std::fs::read(copy).unwrap(), b"\0\r\n");

        symlink("nowhere", from.path().join("added_tokens.json")).unwrap();
        assert_refused(TokenizerFiles::read(from.path()), &["added_tokens.json"]);
    }
}
