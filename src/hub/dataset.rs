//! Fetches some of the files of a data set.

use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::client::Listing;
use super::download::{DownloadProgress, Downloader};
use super::refresh::{Cached, refresh};
use super::repo::{Repo, is_commit};
use super::settings::Settings;
use crate::data::visible_files;
use crate::models::hf::weights::file_names::stays_inside;
use crate::{Error, Result};

pub(crate) struct DatasetRequest<'a> {
    pub id: &'a str,
    /// Chooses the files to fetch, given the names of all.
    pub wanted: &'a dyn Fn(&[String]) -> Result<Vec<PathBuf>>,
    /// Whether another rank has just asked the Hub, so that a cached copy is up to date.
    pub trusts_the_cache: bool,
}

pub(crate) struct DatasetSnapshot {
    /// It holds the files that were wanted.
    pub folder: PathBuf,
    /// The names of all of the data set's files.
    pub listed: Vec<String>,
}

impl DatasetRequest<'_> {
    pub fn download(
        &self,
        mut on_progress: impl FnMut(DownloadProgress),
    ) -> Result<DatasetSnapshot> {
        self.download_with(&Settings::from_environment()?, &mut on_progress)
    }

    pub(super) fn download_with(
        &self,
        settings: &Settings,
        progress: &mut dyn FnMut(DownloadProgress),
    ) -> Result<DatasetSnapshot> {
        let repo = Repo::parse_dataset(self.id).ok_or_else(|| {
            Error::Input(format!("{:?} is no Hub id; write it as owner/name", self.id))
        })?;
        let cache = RepoCache::new(&settings.cache, &repo);
        let cached = match self.cached(&cache, &repo, settings) {
            // The Hub's newest commit may have the split that the cached one lacks.
            Err(_) if !settings.offline => Err("it is not cached"),
            cached => cached?,
        };
        let is_final = self.trusts_the_cache || is_commit(&repo.revision);
        refresh(&repo, settings, cached, is_final, |client, Listing { commit, files }| {
            let listed = files.unwrap_or_default();
            let wanted = self.wanted_names(&listed)?;
            // Recorded first, so that a download that breaks off cannot pass for the whole.
            let _ = cache.record_listing(&commit, &listed);
            let mut downloader = Downloader { client, cache: &cache, commit: &commit, progress };
            wanted.iter().try_for_each(|file| downloader.fetch(file))?;
            let _ = cache.record_commit(&repo.revision, &commit);
            Ok(DatasetSnapshot { folder: cache.snapshot(&commit), listed })
        })
    }

    fn cached(
        &self,
        cache: &RepoCache,
        repo: &Repo,
        settings: &Settings,
    ) -> Result<Cached<DatasetSnapshot>> {
        let Some(commit) = cache.commit_of(&repo.revision) else {
            return Ok(Err("it is not cached"));
        };
        let folder = cache.snapshot(&commit);
        let listed = match cache.listing(&commit) {
            Some(listed) => listed,
            None if settings.offline && folder.is_dir() => {
                if !self.trusts_the_cache {
                    (settings.warn)(format!(
                        "using the files of {repo} that another program cached, which may not be \
                         all of them"
                    ));
                }
                names_in(&folder)?
            }
            None => return Ok(Err("it is not cached")),
        };
        if !self.wanted_names(&listed)?.iter().all(|file| folder.join(file).is_file()) {
            return Ok(Err("some files of its split are not cached"));
        }
        Ok(Ok(DatasetSnapshot { folder, listed }))
    }

    fn wanted_names(&self, listed: &[String]) -> Result<Vec<String>> {
        let names = (self.wanted)(listed)?.into_iter().map(|file| file.display().to_string());
        let names = Vec::from_iter(names);
        match names.iter().find(|name| !stays_inside(name)) {
            Some(name) => Err(Error::Input(format!(
                "the data set {} has a file {name:?}, whose name is not safe to store; download it \
                 yourself, and name the copy",
                self.id
            ))),
            None => Ok(names),
        }
    }
}

/// As the Hub lists them, with `/` on every system.
fn names_in(snapshot: &Path) -> Result<Vec<String>> {
    let name = |file: &PathBuf| {
        let parts = file.strip_prefix(snapshot).ok()?.iter().map(|part| part.to_string_lossy());
        Some(Vec::from_iter(parts).join("/"))
    };
    Ok(visible_files(snapshot)?.iter().filter_map(name).collect())
}
