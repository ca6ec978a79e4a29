//! A file, a folder or a Hub id as a user names it, with any choice of subset and split.

use std::path::{Path, PathBuf};

use super::file_kind::{FileKind, refuse_other_formats};
use super::files::{COMPRESSED_ENDINGS, visible_files};
use super::{Purpose, Selection};
use crate::Result;
use crate::data::hub_id::is_dataset_id;
use crate::messages::SettingNames;
use crate::text_file::{is_listed, read_text};

const MAX_CARD_BYTES: u64 = 16 << 20;

/// `PLACE`, `PLACE:SPLIT`, `PLACE:SUBSET` or `PLACE:SUBSET/SPLIT`.
#[derive(Clone, Copy)]
pub(crate) struct DataSource<'a> {
    pub(super) place: &'a Path,
    pub(super) choice: Option<&'a str>,
    pub(super) names: SettingNames,
}

impl<'a> DataSource<'a> {
    /// A path that exists is taken as it is, even if it has a colon.
    pub fn parse(given: &'a Path, names: SettingNames) -> Self {
        let whole = Self { place: given, choice: None, names };
        let parts = given.to_str().and_then(|text| text.rsplit_once(':'));
        let Some((place, choice)) = parts.filter(|_| !is_listed(given)) else { return whole };
        let divided = Self { place: Path::new(place), choice: Some(choice), names };
        if divided.place.is_dir() || divided.hub_id().is_some() { divided } else { whole }
    }

    /// `owner/name` or `owner/name@revision`, unless it is a local path or more likely a mistyped one.
    pub fn hub_id(&self) -> Option<&'a str> {
        let id = self.place.to_str().filter(|_| !is_listed(self.place))?;
        let (owner, name) = id.split_once('/').filter(|_| is_dataset_id(id))?;
        let is_like_a_file = FileKind::of(self.place) != FileKind::Unknown
            || COMPRESSED_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let is_like_a_path = is_like_a_file || Path::new(owner).is_dir();
        (name.contains('@') || !is_like_a_path).then_some(id)
    }

    /// Chooses among the files of a data set on the Hub, whose names are `listed`.
    pub fn select_listed(&self, purpose: Purpose, listed: &[String]) -> Result<Selection> {
        Selection::in_folder(self, listed.iter().map(PathBuf::from).collect(), purpose, true)
    }

    /// Chooses among the files on disk. A folder's files within `excluded` are passed over.
    pub fn select_local(&self, purpose: Purpose, excluded: &[PathBuf]) -> Result<Selection> {
        let folder = self.place;
        if !folder.is_dir() {
            refuse_other_formats(folder, self.names)?;
            return Ok(Selection::of_file(folder));
        }
        let mut excluded =
            Vec::from_iter(excluded.iter().filter_map(|path| path.canonicalize().ok()));
        // A folder that is both given and excluded is read whole.
        excluded.retain(|path| folder.canonicalize().is_ok_and(|folder| folder != *path));
        let is_excluded = |file: &Path| {
            file.canonicalize().is_ok_and(|file| excluded.iter().any(|path| file.starts_with(path)))
        };
        let mut files = visible_files(folder)?;
        files.retain(|file| !is_excluded(file));
        let files = files.iter().filter_map(|file| Some(file.strip_prefix(folder).ok()?.into()));
        Selection::in_folder(self, files.collect(), purpose, declares_subsets(folder))
    }
}

/// Whether the folder has a data set card like the Hub's.
fn declares_subsets(folder: &Path) -> bool {
    read_text(&folder.join("README.md"), "data set card", MAX_CARD_BYTES)
        .is_ok_and(|card| card.starts_with("---") && card.contains("config_name:"))
}
