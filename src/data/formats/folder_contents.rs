//! Tells a folder's data from what lies beside it: notes, metadata, other files and second copies.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::file_kind::FileKind;
use super::files::plain_name;
use super::splits::{meaningful_folders, name_of_shards};

/// Files that describe a data set. Those of `NOTES` may be any kind of text.
const NOTES: &[&str] = &["citation", "copying", "dataset_card", "licence", "license", "readme"];
const METADATA: &[&str] = &[
    "config.json",
    "croissant.json",
    "dataset-metadata.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
];

/// Files that are not read.
#[derive(Clone)]
pub(super) struct LeftOut {
    pub files: Vec<PathBuf>,
    /// As in "2 files …".
    pub reason: String,
}

/// A folder's files, by paths that are relative to it.
pub(super) struct FolderContents {
    /// Sorted.
    pub data: Vec<PathBuf>,
    pub left_out: Vec<LeftOut>,
}

impl FolderContents {
    pub fn sort_out(mut files: Vec<PathBuf>) -> Self {
        files.retain(|file| !is_hidden(file));
        files.sort();
        let all = HashSet::<&Path>::from_iter(files.iter().map(PathBuf::as_path));
        let (descriptions, data): (Vec<_>, Vec<_>) =
            files.iter().cloned().partition(|file| describes_the_data(file, &all));
        let mut contents = Self { data, left_out: Vec::new() };
        let family = family_to_read(&contents.data);
        contents.keep(|file| family.is_some() && Family::of(file) == family, "of another kind");
        contents.keep_one_copy();
        // Among texts, a README could be taken for one of them, so its absence is worth a word.
        if matches!(family, Some(Family::Text | Family::Markdown)) {
            let files =
                descriptions.into_iter().filter(|file| Family::of(file) == family).collect();
            contents.left_out.push(LeftOut { files, reason: "about the data".into() });
        }
        contents
    }

    /// Leaves out the files that are not `wanted`.
    pub fn keep(&mut self, mut wanted: impl FnMut(&Path) -> bool, reason: impl Into<String>) {
        let files = self.data.extract_if(.., |file| !wanted(file)).collect();
        self.left_out.push(LeftOut { files, reason: reason.into() });
    }

    /// Files with one name are the same data, whatever their format, shards and compression.
    fn keep_one_copy(&mut self) {
        let mut best_kinds = HashMap::new();
        for file in &self.data {
            let kind = FileKind::of(file);
            let best = best_kinds.entry(name_of_data(file)).or_insert(kind);
            *best = kind.min(*best);
        }
        let all = HashSet::<PathBuf>::from_iter(self.data.iter().cloned());
        let is_best = |file: &Path| {
            let is_also_unpacked = all.contains(&file.with_extension(""))
                && plain_name(file) == plain_name(&file.with_extension(""));
            FileKind::of(file) == best_kinds[&name_of_data(file)] && !is_also_unpacked
        };
        self.keep(is_best, "with the same name as data in another format");
    }
}

/// Kinds of file that are read together, in order of preference.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Family {
    Records,
    Text,
    Markdown,
    /// `metadata.csv` and the like, which list the files beside them if there are any.
    FileList,
}

impl Family {
    fn of(file: &Path) -> Option<Self> {
        match FileKind::of(file) {
            FileKind::Text => Some(Self::Text),
            FileKind::Markdown => Some(Self::Markdown),
            kind if !kind.holds_records() => None,
            _ if stem(&plain_name(file)) == "metadata" => Some(Self::FileList),
            _ => Some(Self::Records),
        }
    }
}

fn family_to_read(files: &[PathBuf]) -> Option<Family> {
    let mut counts = BTreeMap::<Family, usize>::new();
    for family in files.iter().filter_map(|file| Family::of(file)) {
        *counts.entry(family).or_default() += 1;
    }
    // A few tables among many texts are an index of them.
    let has_only_tables = !files.iter().any(|file| FileKind::of(file) < FileKind::Csv);
    if has_only_tables && counts.get(&Family::Text) > counts.get(&Family::Records) {
        return Some(Family::Text);
    }
    counts.into_keys().next()
}

fn is_hidden(file: &Path) -> bool {
    file.iter().any(|part| {
        part.as_encoded_bytes().starts_with(b".") || part == "__MACOSX" || part == "__pycache__"
    })
}

fn describes_the_data(file: &Path, all: &HashSet<&Path>) -> bool {
    let name = plain_name(file);
    if !FileKind::of(file).holds_records() {
        // A translation is named like `README_zh.md`.
        return NOTES.contains(&stem(&name)) || name.starts_with("readme");
    }
    // `datasets` saves these two side by side.
    let is_saved_state =
        name == "state.json" && all.contains(file.with_file_name("dataset_info.json").as_path());
    is_saved_state || METADATA.contains(&name.as_str())
}

fn name_of_data(file: &Path) -> (Vec<String>, String) {
    let name = plain_name(file);
    (meaningful_folders(file), name_of_shards(&name).unwrap_or(stem(&name)).into())
}

fn stem(file_name: &str) -> &str {
    file_name.rsplit_once('.').map_or(file_name, |(stem, _)| stem)
}
