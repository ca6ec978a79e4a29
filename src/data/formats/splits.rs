//! The subset and the split that a file's path puts it in, by the names that `datasets` knows.

use std::path::Path;

use super::file_kind::FileKind;
use super::files::plain_name;

/// The subset of the files that are in no folder of their own.
pub(super) const DEFAULT_SUBSET: &str = "default";

/// What a split is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Train,
    Validation,
    Test,
}

impl Role {
    pub fn of_word(word: &str) -> Option<Self> {
        match word {
            "train" | "training" => Some(Self::Train),
            "validation" | "valid" | "val" | "dev" => Some(Self::Validation),
            "test" | "testing" | "eval" | "evaluation" => Some(Self::Test),
            _ => None,
        }
    }

    /// That of the last such word in `name`, as in `dev_docs_train`.
    pub fn in_name(name: &str) -> Option<Self> {
        name.rsplit(|c: char| c.is_ascii_digit() || "-._ ".contains(c)).find_map(Self::of_word)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Train => "train",
            Self::Validation => "validation",
            Self::Test => "test",
        }
    }
}

/// Where a file is in a data set.
pub(super) struct Place {
    pub subset: String,
    pub split: Option<String>,
}

impl Place {
    /// `file` is relative to the data set's folder.
    pub fn of(file: &Path) -> Self {
        let mut folders = meaningful_folders(file);
        let find_folder = |role_of: fn(&str) -> Option<Role>| {
            let mut roles =
                folders.iter().map(|folder| role_of(&folder.to_lowercase())).enumerate();
            roles.find_map(|(depth, role)| Some((depth, role?.name().to_owned())))
        };
        // A folder such as `training_data` may hold a test file, so the file's name goes before it.
        let found = find_folder(Role::of_word)
            .or_else(|| Some((folders.len(), split_in_name(file)?)))
            .or_else(|| find_folder(Role::in_name));
        let split = found.map(|(depth, split)| {
            folders.truncate(depth);
            split
        });
        let subset = if folders.is_empty() { DEFAULT_SUBSET.into() } else { folders.join("/") };
        Self { subset, split }
    }
}

/// The folders above `file`, without those that only say `data`, or name a format.
pub(super) fn meaningful_folders(file: &Path) -> Vec<String> {
    let folders = file.parent().into_iter().flatten();
    let folders = folders.map(|folder| folder.to_string_lossy().into_owned());
    folders.filter(|name| name != "data" && !FileKind::of_extension(name).holds_records()).collect()
}

fn split_in_name(file: &Path) -> Option<String> {
    let name = plain_name(file);
    let is_in_data = file.parent() == Some(Path::new("data"));
    match name_of_shards(&name) {
        // Shards name their split in full, as in `train_sft`.
        Some(split) if is_in_data || Role::in_name(split).is_some() => {
            Some(Role::of_word(split).map_or(split, |role| role.name()).into())
        }
        _ => Some(Role::in_name(&name)?.name().into()),
    }
}

/// The `train` of `train-00000-of-00002.parquet`.
pub(super) fn name_of_shards(file_name: &str) -> Option<&str> {
    let (start, count) = file_name.rsplit_once("-of-")?;
    let (name, number) = start.rsplit_once('-')?;
    let is_number = |text: &str| text.bytes().take_while(u8::is_ascii_digit).count() == 5;
    (is_number(number) && is_number(count)).then_some(name)
}
