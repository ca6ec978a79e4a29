//! The tokenizer's files, which pass unchanged from a model to its export.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::Path;

use serde_json::{Map, Value, json};

use super::{MAX_FILE_BYTES, TOKENIZER_FILE};
use crate::data::chat::BUILTIN_TEMPLATES;
use crate::durable::{create_folders, write_file};
use crate::text_file::{Problem, bad_file, is_listed, open_regular, read_text_with_source};
use crate::{Error, Result};

const GENERATION_FILE: &str = "generation_config.json";
pub(super) const CONFIG_FILE: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS_FILE: &str = "added_tokens.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Where older multimodal releases have their chat template.
const PROCESSOR_TEMPLATE_FILE: &str = "chat_template.json";
/// Holds a `NAME.jinja` for each template but the default.
pub(crate) const TEMPLATES_FOLDER: &str = "additional_chat_templates";
/// Holds those templates by their names in a checkpoint, which has no folders.
const TEMPLATES_ATTACHMENT: &str = "additional_chat_templates.json";
const MAX_TEMPLATE_BYTES: u64 = 1 << 20;

/// The files that travel with a model's config and weights.
pub(crate) const TOKENIZER_FILES: &[&str] = &[
    GENERATION_FILE,
    "tokenizer.json",
    CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    TEMPLATE_FILE,
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
];

/// The files that travel with a multimodal model too.
pub(crate) const PROCESSOR_FILES: &[&str] = &[
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    PROCESSOR_TEMPLATE_FILE,
];

/// The contents of a model's [`TOKENIZER_FILES`] and [`PROCESSOR_FILES`]. They are read before
/// training, so that a bad one cannot spoil the export.
#[derive(Clone, Default)]
pub(crate) struct TokenizerFiles {
    files: Vec<LoadedFile>,
    /// The sources in [`TEMPLATES_FOLDER`], by name.
    named_templates: BTreeMap<String, String>,
}

#[derive(Clone)]
struct LoadedFile {
    name: &'static str,
    content: Vec<u8>,
}

impl TokenizerFiles {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for &name in TOKENIZER_FILES.iter().chain(PROCESSOR_FILES) {
            let path = folder.join(name);
            if is_listed(&path) {
                files.push(LoadedFile { name, content: read_file(&path)? });
            }
        }
        Ok(Self { files, named_templates: read_named_templates(&folder.join(TEMPLATES_FOLDER))? })
    }

    /// The files among a checkpoint's `attachments`.
    pub fn from_attachments(attachments: &[(String, Vec<u8>)]) -> Self {
        let content = |wanted: &str| {
            attachments.iter().find(|(name, _)| name == wanted).map(|(_, content)| content.clone())
        };
        let file = |&name: &&'static str| Some(LoadedFile { name, content: content(name)? });
        let templates =
            content(TEMPLATES_ATTACHMENT).and_then(|json| serde_json::from_slice(&json).ok());
        let mut named_templates: BTreeMap<String, String> = templates.unwrap_or_default();
        // A name becomes a file's.
        named_templates.retain(|name, _| {
            Path::new(name).file_name().is_some_and(|last| last == name.as_str())
        });
        let files = TOKENIZER_FILES.iter().chain(PROCESSOR_FILES).filter_map(file).collect();
        Self { files, named_templates }
    }

    /// Each file's name and content, for a checkpoint.
    pub fn attachments(&self) -> Vec<(&'static str, Vec<u8>)> {
        let files = self.iter().map(|(name, content)| (name, content.to_vec()));
        let templates = || (TEMPLATES_ATTACHMENT, json!(self.named_templates).to_string().into());
        files.chain((!self.named_templates.is_empty()).then(templates)).collect()
    }

    /// The name and content of each file that the model has.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.files.iter().map(|file| (file.name, file.content.as_slice()))
    }

    pub fn total_bytes(&self) -> usize {
        self.files.iter().map(|file| file.content.len()).sum()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let templates = folder.join(TEMPLATES_FOLDER);
        for (name, source) in &self.named_templates {
            create_folders(&templates)?;
            write_file(&templates.join(format!("{name}.jinja")), source.as_bytes())?;
        }
        self.iter().try_for_each(|(name, content)| {
            let cleaned = self.without_custom_code(name);
            write_file(&folder.join(name), cleaned.as_deref().map_or(content, str::as_bytes))
        })
    }

    /// The config file `name` without its `auto_map`, if it has one. An export has no Python files.
    fn without_custom_code(&self, name: &str) -> Option<String> {
        let mut keys = name.ends_with("_config.json").then(|| self.json_object(name))?.ok()?;
        keys.shift_remove("auto_map")?;
        Some(format!("{:#}\n", Value::from(keys)))
    }

    /// Sets the end tokens in `generation_config.json`, if there is one, since that file wins over
    /// the model's config.
    pub fn set_end_tokens(&mut self, ids: &[u32]) {
        let (_, content) = self.generation_config(ids);
        if let Some(file) = self.files.iter_mut().find(|file| file.name == GENERATION_FILE) {
            file.content = content;
        }
    }

    /// The name and content of a `generation_config.json` with these end tokens.
    pub fn generation_config(&self, ids: &[u32]) -> (&'static str, Vec<u8>) {
        let mut keys = self.json_object(GENERATION_FILE).unwrap_or_default();
        keys.insert("eos_token_id".into(), ids.into());
        (GENERATION_FILE, format!("{:#}\n", Value::from(keys)).into())
    }

    pub(super) fn set_chat_template(&mut self, path: &Path) -> Result<()> {
        const WHAT: &str = "chat template";
        let builtin = BUILTIN_TEMPLATES.iter().find(|(name, _)| path == Path::new(name));
        let source = match builtin {
            Some((_, source)) if !path.is_file() => source.replace("\r\n", "\n"),
            _ if !is_listed(path) && path.extension().is_none() => {
                let names = BUILTIN_TEMPLATES.map(|(name, _)| name).join(" and ");
                let problem = format!(
                    "there is no such file; check the path, or use {names}, which are built in"
                );
                return Err(bad_file(WHAT, path, problem));
            }
            _ => read_text_with_source(path, WHAT, MAX_TEMPLATE_BYTES)?,
        };
        // A copy of the model's own template, as beside an adapter, leaves its others in use.
        if self.content(TEMPLATE_FILE) != Some(source.as_bytes()) {
            self.named_templates.clear();
            self.files
                .retain(|file| ![TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE].contains(&file.name));
            self.files.push(LoadedFile { name: TEMPLATE_FILE, content: source.into_bytes() });
        }
        Ok(())
    }

    /// The source of the chat template called `name`, such as `default`. Templates in files win
    /// over all those in the tokenizer's config, as in transformers.
    pub fn chat_template(&self, name: &str) -> std::result::Result<Option<String>, Problem> {
        let is_default = name == "default";
        match (self.content(TEMPLATE_FILE), self.named_templates.get(name)) {
            (Some(source), _) if is_default => {
                return Ok(Some(String::from_utf8_lossy(source).into()));
            }
            (_, Some(source)) => return Ok(Some(source.clone())),
            (Some(_), None) => return Ok(None),
            (None, None) => {}
        }
        let mut config = self.json_object(CONFIG_FILE)?;
        if config.get("chat_template").is_none_or(Value::is_null) {
            config = self.json_object(PROCESSOR_TEMPLATE_FILE)?;
        }
        let source = match config.get("chat_template") {
            Some(Value::Array(templates)) => {
                let named = templates.iter().find(|template| template["name"] == name);
                named.map(|template| &template["template"])
            }
            Some(Value::Object(by_name)) => by_name.get(name),
            source => source.filter(|_| is_default),
        };
        Ok(source.and_then(Value::as_str).map(String::from))
    }

    /// The source of each chat template, by its name.
    pub fn chat_templates(&self) -> std::result::Result<BTreeMap<String, String>, Problem> {
        let config = self.json_object(CONFIG_FILE)?;
        let mut names = match config.get("chat_template") {
            Some(Value::Array(all)) => all.iter().filter_map(|one| one["name"].as_str()).collect(),
            Some(Value::Object(by_name)) => by_name.keys().map(String::as_str).collect(),
            _ => Vec::new(),
        };
        names.extend(self.named_templates.keys().map(String::as_str).chain(["default"]));
        let mut templates = BTreeMap::new();
        for name in names {
            templates.extend(self.chat_template(name)?.map(|source| (name.into(), source)));
        }
        Ok(templates)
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
        self.files.iter().find(|file| file.name == name).map(|file| file.content.as_slice())
    }

    /// The keys of a JSON file. A missing file has none.
    pub(super) fn json_object(
        &self,
        name: &str,
    ) -> std::result::Result<Map<String, Value>, Problem> {
        let Some(json) = self.content(name) else { return Ok(Map::new()) };
        serde_json::from_slice(json).map_err(|cause| {
            let text = format!("the model's {name} is malformed ({cause}); download it again");
            Problem::caused_by(text, cause)
        })
    }
}

fn read_named_templates(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut templates = BTreeMap::new();
    if !folder.is_dir() {
        return Ok(templates);
    }
    let unreadable = |cause: io::Error| Error::io("read", folder, &cause).with_source(cause);
    for entry in folder.read_dir().map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jinja"));
        if let Some(name) = name.filter(|name| !name.starts_with('.')) {
            let source = read_text_with_source(&path, TOKENIZER_FILE, MAX_TEMPLATE_BYTES)?;
            templates.insert(name.into(), source);
        }
    }
    Ok(templates)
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
    fn an_export_names_no_custom_code_and_keeps_no_replaced_template() {
        let (from, to) = (folder(), folder());
        write(&from, CONFIG_FILE, r#"{"auto_map": {"AutoTokenizer": "custom.Tokenizer"}, "a": 1}"#);
        write(&from, PROCESSOR_TEMPLATE_FILE, r#"{"chat_template": "old"}"#);
        let mut files = TokenizerFiles::read(from.path()).unwrap();
        assert_eq!(files.chat_template("default").ok().flatten().as_deref(), Some("old"));
        files.set_chat_template(&write(&from, "new.jinja", "new")).unwrap();
        files.write(to.path()).unwrap();
        let config = std::fs::read(to.path().join(CONFIG_FILE)).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&config).unwrap(), json!({"a": 1}));
        assert!(!to.path().join(PROCESSOR_TEMPLATE_FILE).exists());
    }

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
