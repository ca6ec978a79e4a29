//! Narrows a folder's data down to a subset, and then to a split.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::file_kind::FileKind;
use super::folder_contents::FolderContents;
use super::splits::{DEFAULT_SUBSET, Place, Role};
use super::{Purpose, Selection};
use crate::messages::Checked;
use crate::units::counted;

/// Stands for every split, or for every subset, unless one has this name.
const ALL: &str = "all";
/// The split of the files that name none, beside a split for training.
const OTHER: &str = "other";
const MAX_CHOICES_LISTED: usize = 40;

pub(super) struct Chooser<'a> {
    folder: &'a Path,
    contents: FolderContents,
    places: HashMap<PathBuf, Place>,
    is_published: bool,
}

impl<'a> Chooser<'a> {
    pub fn new(folder: &'a Path, contents: FolderContents, is_published: bool) -> Self {
        let place_of = |file: &PathBuf| {
            let mut place = Place::of(file);
            // Splits of other names, such as `python` or `train_sft`, are the Hub's custom.
            let role = place.split.as_deref().and_then(Role::in_name);
            if !is_published && (role.is_none() || !file.starts_with("data")) {
                place.split = role.map(|role| role.name().into());
            }
            (file.clone(), place)
        };
        let places = contents.data.iter().map(place_of).collect();
        Self { folder, contents, places, is_published }
    }

    /// `choice` is what follows the colon in a source's name.
    pub fn choose(mut self, choice: Option<&str>, purpose: Purpose) -> Checked<Selection> {
        let (subsets, splits) = match choice {
            None => (None, None),
            Some(choice) if self.names_a_subset(choice) => (Some(choice), None),
            Some(choice) => match choice.rsplit_once('/') {
                Some((subsets, splits)) => (Some(subsets), Some(splits)),
                None => (None, Some(choice)),
            },
        };
        self.keep_subsets(subsets)?;
        self.name_missing_splits();
        let chosen = match (splits, purpose) {
            (Some(splits), _) => self.named_splits(splits)?,
            (None, Purpose::Evaluation) => self.evaluation_splits()?,
            (None, _) => vec![self.training_split()?],
        };
        if splits.is_none() && purpose != Purpose::Evaluation {
            self.check_is_no_accident(&chosen[0])?;
        }
        let validation = (purpose == Purpose::TrainingAndValidation && splits.is_none())
            .then(|| self.validation_for(&chosen[0]))
            .flatten()
            .map(|split| self.selection_of(&[split], Purpose::Evaluation).into());
        let selection = self.selection_of(&chosen, purpose);
        for split in self.splits().into_iter().filter(|split| !chosen.contains(split)) {
            let reason = match split.as_str() {
                OTHER => format!("in no split, which `:{ALL}` after the name would include"),
                _ => format!("of the split `{split}`"),
            };
            let is_kept = |file: &Path| self.places[file].split.as_ref() != Some(&split);
            self.contents.keep(is_kept, reason);
        }
        Ok(Selection { validation, left_out: self.contents.left_out, ..selection })
    }

    /// A word such as `train` in one text's title must not leave out a library of others.
    fn check_is_no_accident(&self, training: &str) -> Checked<()> {
        let count = |split: &str| {
            let is_in_split = |file: &&PathBuf| self.places[*file].split.as_deref() == Some(split);
            let texts =
                self.contents.data.iter().filter(|file| !FileKind::of(file).holds_records());
            texts.filter(is_in_split).count()
        };
        let (named, others, folder) = (count(training), count(OTHER), self.folder.display());
        if others <= named {
            return Ok(());
        }
        Err(format!(
            "the names of {} put them in the split `{training}`, and {others} more are in no split; \
             choose with {folder}:{ALL} or {folder}:{training}",
            counted(named, "file")
        ))
    }

    fn selection_of(&self, splits: &[String], purpose: Purpose) -> Selection {
        let is_chosen = |file: &&PathBuf| {
            self.places[*file].split.as_ref().is_some_and(|split| splits.contains(split))
        };
        let remark = match splits {
            _ if purpose != Purpose::Evaluation => None,
            [split] if split != Role::Train.name() || self.splits().len() > 1 => {
                Some(format!("the split `{split}`"))
            }
            _ if splits.len() < self.splits().len() => None,
            _ => Some("all of the data set".into()),
        };
        Selection {
            folder: self.folder.into(),
            shown_folder: self.folder.into(),
            files: self.contents.data.iter().filter(is_chosen).cloned().collect(),
            remark,
            ..Selection::default()
        }
    }

    fn subsets(&self) -> BTreeSet<String> {
        self.contents.data.iter().map(|file| self.places[file].subset.clone()).collect()
    }

    fn splits(&self) -> BTreeSet<String> {
        self.contents.data.iter().filter_map(|file| self.places[file].split.clone()).collect()
    }

    fn splits_for(&self, role: Option<Role>) -> Vec<String> {
        self.splits().into_iter().filter(|split| Role::in_name(split) == role).collect()
    }

    fn names_a_subset(&self, choice: &str) -> bool {
        self.subsets().iter().any(|subset| choice.split('+').any(|name| is_within(subset, name)))
    }

    fn keep_subsets(&mut self, choice: Option<&str>) -> Checked<()> {
        let subsets = self.subsets();
        let names = match choice {
            Some(ALL) if !subsets.contains(ALL) => return Ok(()),
            Some(choice) => Vec::from_iter(choice.split('+')),
            None if subsets.len() == 1 || !self.is_published => return Ok(()),
            None if subsets.contains(DEFAULT_SUBSET) => vec![DEFAULT_SUBSET],
            None => return Err(self.ask("it has several subsets", "subsets", subsets)),
        };
        let is_unknown = |name: &&&str| !subsets.iter().any(|subset| is_within(subset, name));
        if let Some(name) = names.iter().find(is_unknown) {
            return Err(self.ask(&format!("it has no subset `{name}`"), "subsets", subsets));
        }
        let is_named = |subset: &str| names.iter().any(|name| is_within(subset, name));
        let others = Vec::from_iter(subsets.iter().filter(|subset| !is_named(subset)));
        let reason = format!("of {}", counted(others.len(), "other subset"));
        self.contents.keep(|file| is_named(&self.places[file].subset), reason);
        Ok(())
    }

    /// Files that name no split are the training data, unless others claim to be.
    fn name_missing_splits(&mut self) {
        let is_for_training =
            |split: &String| matches!(Role::in_name(split), None | Some(Role::Train));
        let has_training = self.splits().iter().any(is_for_training);
        let name = if has_training { OTHER } else { Role::Train.name() };
        for place in self.places.values_mut() {
            place.split.get_or_insert_with(|| name.into());
        }
    }

    fn named_splits(&self, choice: &str) -> Checked<Vec<String>> {
        let splits = self.splits();
        if choice == ALL && !splits.contains(ALL) {
            return Ok(Vec::from_iter(splits));
        }
        let find = |name: &str| {
            let name = name.to_lowercase();
            let name = Role::of_word(&name).map_or(name.as_str(), |role| role.name());
            let problem = format!("it has no split or subset `{name}`");
            splits.get(name).cloned().ok_or_else(|| self.ask(&problem, "splits", self.splits()))
        };
        choice.split('+').map(find).collect()
    }

    fn training_split(&self) -> Checked<String> {
        if let Some(split) = self.only_split_for(Role::Train)? {
            return Ok(split);
        }
        let mut of_other_names = self.splits_for(None);
        of_other_names.retain(|split| split != OTHER);
        match (&of_other_names[..], &Vec::from_iter(self.splits())[..]) {
            ([split], _) => Ok(split.clone()),
            (_, [split]) if !self.is_published => Ok(split.clone()),
            _ => Err(self.ask("it has no split `train`", "splits", self.splits())),
        }
    }

    fn evaluation_splits(&self) -> Checked<Vec<String>> {
        for role in [Role::Validation, Role::Test] {
            if let Some(split) = self.only_split_for(role)? {
                return Ok(vec![split]);
            }
        }
        Ok(Vec::from_iter(self.splits()))
    }

    /// Of several, the one that is named like `training`: `valid_sft` goes with `train_sft`.
    fn validation_for(&self, training: &str) -> Option<String> {
        let variant = |split: &str| Some(split.split_once('_')?.1.to_owned());
        let mut candidates = self.splits_for(Some(Role::Validation));
        candidates.retain(|split| split != training);
        if candidates.len() > 1 {
            candidates.retain(|split| variant(split) == variant(training));
        }
        candidates.pop().filter(|_| candidates.is_empty())
    }

    /// It is an error if several splits have the role, and none has its plain name.
    fn only_split_for(&self, role: Role) -> Checked<Option<String>> {
        let mut splits = self.splits_for(Some(role));
        if splits.iter().any(|split| split == role.name()) {
            return Ok(Some(role.name().into()));
        }
        if splits.len() > 1 {
            let problem = format!("it has several {} splits", role.name());
            return Err(self.ask(&problem, "splits", self.splits()));
        }
        Ok(splits.pop())
    }

    /// `problem`, the `choices`, which are splits or subsets, and how to name one.
    fn ask(&self, problem: &str, what: &str, choices: BTreeSet<String>) -> String {
        let mut listed = Vec::from_iter(choices.iter().take(MAX_CHOICES_LISTED).cloned());
        if choices.len() > listed.len() {
            listed.push(format!("and {} more", choices.len() - listed.len()));
        }
        format!(
            "{problem}; its {what} are {}; choose with {folder}:SPLIT, {folder}:SUBSET or \
             {folder}:SUBSET/SPLIT",
            listed.join(", "),
            folder = self.folder.display()
        )
    }
}

/// Whether `subset` is the one called `name`, or lies in its folder.
fn is_within(subset: &str, name: &str) -> bool {
    !name.is_empty() && Path::new(subset).starts_with(name)
}
