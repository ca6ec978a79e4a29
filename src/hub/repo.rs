//! Hub ids, and how they differ from paths.

use std::fmt;

use crate::data::hub_id::{is_dataset_id, is_plain, split_revision};

pub(super) const CONFIG_FILE: &str = "config.json";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RepoKind {
    Model,
    Dataset,
}

impl RepoKind {
    /// As the Hub's addresses and the cache's folders have it.
    pub(super) fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
        }
    }
}

impl fmt::Display for RepoKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if *self == Self::Model { "model" } else { "data set" })
    }
}

/// A model or a data set on the Hub, at a branch, tag or commit.
pub(super) struct Repo {
    pub(super) kind: RepoKind,
    /// `owner/name`, or a legacy bare name.
    pub(super) id: String,
    pub(super) revision: String,
}

impl Repo {
    /// Parses a model's `owner/name@revision`. `None` if the Hub would not allow the name.
    pub(super) fn parse(name: &str) -> Option<Self> {
        let (id, revision) = split_revision(name)?;
        Some(Self { kind: RepoKind::Model, id: id.into(), revision: revision.into() })
    }

    pub(super) fn parse_dataset(name: &str) -> Option<Self> {
        let repo = Self::parse(name).filter(|_| is_dataset_id(name))?;
        Some(Self { kind: RepoKind::Dataset, ..repo })
    }

    pub(super) fn listing_path(&self) -> String {
        format!(
            "/api/{}/{}/revision/{}",
            self.kind.plural(),
            self.id,
            percent_encode(&self.revision)
        )
    }

    pub(super) fn file_path(&self, revision: &str, file: &str) -> String {
        let parts: Vec<_> = file.split('/').map(percent_encode).collect();
        let prefix = if self.kind == RepoKind::Dataset { "/datasets" } else { "" };
        format!("{prefix}/{}/resolve/{}/{}", self.id, percent_encode(revision), parts.join("/"))
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.revision.as_str() {
            "main" => write!(formatter, "{}", self.id),
            revision => write!(formatter, "{}@{revision}", self.id),
        }
    }
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn percent_encode(text: &str) -> String {
    let encode =
        |byte| if is_plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") };
    text.bytes().map(encode).collect()
}
