//! The environment variables that huggingface_hub reads.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::text_file::read_text_with_source;
use crate::{Error, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Some machines set timeouts of decades, which would turn a stall into a hang.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(900);
const TOKEN_LIMIT_BYTES: u64 = 1 << 16;

/// Not `Debug`, which would print the token.
pub(super) struct Settings {
    pub(super) cache: PathBuf,
    /// The Hub's address, without a last slash.
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    /// The longest silence while asking about a model or a file.
    pub(super) metadata_timeout: Duration,
    /// The longest silence while downloading.
    pub(super) download_timeout: Duration,
    pub(super) proxy: Option<String>,
    /// Hosts to reach without the proxy, separated by commas.
    pub(super) no_proxy: String,
    /// Tests replace these two, to record warnings and to skip waits.
    pub(super) warn: fn(String),
    pub(super) sleep: fn(Duration),
}

impl Settings {
    pub(super) fn from_environment() -> Result<Self> {
        Self::from_variables(&|name| std::env::var_os(name), std::env::home_dir())
    }

    pub(super) fn from_variables(
        lookup: &dyn Fn(&str) -> Option<OsString>,
        home: Option<PathBuf>,
    ) -> Result<Self> {
        let variables = Variables { lookup, home };
        let user_cache = variables
            .path(&["XDG_CACHE_HOME"])
            .or_else(|| Some(variables.home.as_ref()?.join(".cache")));
        let hf_home =
            variables.path(&["HF_HOME"]).or_else(|| Some(user_cache?.join("huggingface")));
        let cache = variables
            .path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])
            .or_else(|| Some(hf_home.as_ref()?.join("hub")))
            .ok_or_else(|| {
                Error::Input("there is no home folder to cache models in; set HF_HOME".into())
            })?;
        let endpoint = variables.text(&["HF_ENDPOINT"]);
        let endpoint =
            endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/');
        let proxy = match endpoint.starts_with("http://") {
            true => variables.text(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
            false => variables.text(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
        };
        Ok(Self {
            cache,
            endpoint: endpoint.into(),
            token: variables.token(hf_home)?,
            offline: variables.is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            metadata_timeout: variables.timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: variables.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            proxy,
            no_proxy: variables.text(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
            warn: |message| gradmesh_comms::notice::warning(&message),
            sleep: std::thread::sleep,
        })
    }
}

/// Each method takes the first of its names that is set and not empty.
struct Variables<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
    home: Option<PathBuf>,
}

impl Variables<'_> {
    fn raw(&self, names: &[&str]) -> Option<OsString> {
        names.iter().filter_map(|name| (self.lookup)(name)).find(|value| !value.is_empty())
    }

    fn text(&self, names: &[&str]) -> Option<String> {
        Some(self.raw(names)?.to_string_lossy().trim().to_string())
    }

    fn path(&self, names: &[&str]) -> Option<PathBuf> {
        let path = PathBuf::from(self.raw(names)?);
        match (path.strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => Some(home.join(rest)),
            _ => Some(path),
        }
    }

    fn is_on(&self, names: &[&str]) -> bool {
        let value = self.text(names).unwrap_or_default().to_ascii_lowercase();
        matches!(value.as_str(), "1" | "on" | "yes" | "true")
    }

    fn timeout(&self, name: &str) -> Result<Duration> {
        let Some(text) = self.text(&[name]) else { return Ok(DEFAULT_TIMEOUT) };
        match text.parse::<f64>() {
            Ok(0.0) => Ok(DEFAULT_TIMEOUT),
            Ok(seconds) if seconds > 0.0 => {
                Ok(Duration::from_secs_f64(seconds.clamp(0.001, LONGEST_TIMEOUT.as_secs_f64())))
            }
            _ => Err(Error::Input(format!("{name} is {text:?}; set it to a number of seconds"))),
        }
    }

    fn token(&self, hf_home: Option<PathBuf>) -> Result<Option<String>> {
        if self.is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
            return Ok(None);
        }
        let file = self.path(&["HF_TOKEN_PATH"]).or_else(|| Some(hf_home?.join("token")));
        let token = match (self.text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]), file) {
            (Some(token), _) => token,
            (None, Some(file)) if file.is_file() => {
                read_text_with_source(&file, "Hugging Face token file", TOKEN_LIMIT_BYTES)?
                    .trim()
                    .into()
            }
            _ => return Ok(None),
        };
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::Input(
                "the Hugging Face token has spaces or odd characters in it; set HF_TOKEN to the \
                 token alone"
                    .into(),
            ));
        }
        Ok(Some(token).filter(|token| !token.is_empty()))
    }
}
