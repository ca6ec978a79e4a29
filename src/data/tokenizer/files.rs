//! The tokenizer's files, which pass unchanged from a model to its export.

use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use super::{MAX_FILE_BYTES, TOKENIZER_FILE};
use crate::Result;
use crate::durable::write_file;

use crate::text_file::{Problem, bad_file, is_listed, open_regular, read_text_with_source};

const GENERATION_FILE: &str = "generation_config.json";
const CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const MAX_TEMPLATE_BYTES: u64 = 1 << 20;

/// The files that travel with a model's config and weights.
pub(crate) const TOKENIZER_FILES: &[&str] = &[
    GENERATION_FILE,
    "tokenizer.json",
    CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    "added_tokens.json",
    TEMPLATE_FILE,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];

/// The contents of a model's [`TOKENIZER_FILES`]. They are read before training, so that a bad one
/// cannot spoil the export.
#[derive(Default)]
pub(crate) struct TokenizerFiles(Vec<LoadedFile>);

struct LoadedFile {
    name: &'static str,
    content: Vec<u8>,
}

impl TokenizerFiles {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for &name in TOKENIZER_FILES {
            let path = folder.join(name);
            if is_listed(&path) {
                files.push(LoadedFile { name, content: read_file(&path)? });
            }
        }
        Ok(Self(files))
    }

    /// Each file's name and content.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.0.iter().map(|file| (file.name, file.content.as_slice()))
    }

    pub fn total_bytes(&self) -> usize {
        self.0.iter().map(|file| file.content.len()).sum()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        self.iter().try_for_each(|(name, content)| write_file(&folder.join(name), content))
    }

    /// Sets the end tokens in `generation_config.json`, if there is one, since that file wins over
    /// the model's config.
    pub fn set_end_tokens(&mut self, ids: &[u32]) {
        let mut keys = self.json_object(GENERATION_FILE).unwrap_or_default();
        keys.insert("eos_token_id".into(), ids.into());
        if let Some(file) = self.0.iter_mut().find(|file| file.name == GENERATION_FILE) {
            file.content = format!("{:#}\n", Value::from(keys)).into();
        }
    }

    pub(super) fn set_chat_template(&mut self, path: &Path) -> Result<()> {
        let source = read_text_with_source(path, "chat template", MAX_TEMPLATE_BYTES)?;
        self.0.retain(|file| file.name != TEMPLATE_FILE);
        self.0.push(LoadedFile { name: TEMPLATE_FILE, content: source.into_bytes() });
        Ok(())
    }

    /// The chat template's source. Its file wins over the tokenizer's config, as in transformers.
    pub fn chat_template(&self) -> std::result::Result<Option<String>, Problem> {
        if let Some(source) = self.content(TEMPLATE_FILE) {
            return Ok(Some(String::from_utf8_lossy(source).into_owned()));
        }
        let config = self.json_object(CONFIG_FILE)?;
        let source = match config.get("chat_template") {
            Some(Value::Array(templates)) => {
                let default = templates.iter().find(|template| template["name"] == "default");
                default.map(|template| &template["template"])
            }
            source => source,
        };
        Ok(source.and_then(Value::as_str).map(String::from))
    }

    /// The text of `bos_token`, and of the other keys like it.
    pub fn special_tokens(&self) -> std::result::Result<Map<String, Value>, Problem> {
        let mut tokens = Map::new();
        for file in [SPECIAL_TOKENS_FILE, CONFIG_FILE] {
            for (key, value) in self.json_object(file)? {
                if key.ends_with("_token")
                    && let Some(text) = value.get("content").unwrap_or(&value).as_str()
                {
                    tokens.insert(key, text.into());
                }
            }
        }
        Ok(tokens)
    }

    fn content(&self, name: &str) -> Option<&[u8]> {
        self.0.iter().find(|file| file.name == name).map(|file| file.content.as_slice())
    }

    /// The keys of a JSON file. A missing file has none.
    fn json_object(&self, name: &str) -> std::result::Result<Map<String, Value>, Problem> {
        let Some(json) = self.content(name) else { return Ok(Map::new()) };
        serde_json::from_slice(json).map_err(|cause| {
            let text = format!("the model's {name} is malformed ({cause}); download it again");
            Problem::caused_by(text, cause)
        })
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    if path.extension().is_some_and(|extension| extension == "json" || extension == "jinja") {
        // transformers reads neither a BOM nor UTF-16.
        return read_text_with_source(path, TOKENIZER_FILE, MAX_FILE_BYTES).map(String::into_bytes);
    }
    let (mut file, len) =
        open_regular(path).map_err(|problem| problem.in_file(TOKENIZER_FILE, path))?;
    if len > MAX_FILE_BYTES {
        let problem = format!("it is past the limit of {} MiB; remove it", MAX_FILE_BYTES >> 20);
        return Err(bad_file(TOKENIZER_FILE, path, problem));
    }
    let mut content = Vec::new();
    file.read_to_end(&mut content)
        .map_err(|cause| bad_file(TOKENIZER_FILE, path, &cause).with_source(cause))?;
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
