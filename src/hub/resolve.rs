//! Turns a model's name into a folder that holds everything needed of it.

use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::client::{Client, Listing};
use super::download::{DownloadProgress, Downloader};
use super::refresh::refresh;
use super::repo::{CONFIG_FILE, Repo, is_commit};
use super::settings::Settings;
use super::snapshot::{Parts, cached_snapshot, fetch_all_but_weights, fetch_files, is_settled};
use crate::{Error, Result};

/// Downloads a model's config, tokenizer and safetensors weights, and returns their folder.
///
/// `name` is `owner/name` or `owner/name@revision`. A local folder is returned as it is. Cached
/// files are not downloaded again, and a download that broke off is resumed. If the Hub cannot be
/// reached, a complete cached copy is used, with a warning. Many processes may call this at once.
pub fn download_model(name: &str) -> Result<PathBuf> {
    download_model_with_progress(name, |_| {})
}

/// Like [`download_model`], and calls `on_progress` as the bytes of each file arrive.
pub fn download_model_with_progress(
    name: &str,
    mut on_progress: impl FnMut(DownloadProgress),
) -> Result<PathBuf> {
    resolve_with(name, Settings::from_environment, &mut on_progress)
}

/// Like [`download_model_with_progress`], but the folder need not hold the weights.
pub(crate) fn download_all_but_weights(
    name: &str,
    mut on_progress: impl FnMut(DownloadProgress),
) -> Result<PathBuf> {
    match Repo::parse(name).filter(|_| !Path::new(name).exists()) {
        Some(repo) => {
            fetch(&repo, Parts::AllButWeights, &Settings::from_environment()?, &mut on_progress)
        }
        None => download_model(name),
    }
}

/// The cached folder of a Hub model, with no request, for when another rank has just resolved it.
pub(crate) fn cached_model(name: &str) -> Option<PathBuf> {
    let repo = Repo::parse(name).filter(|_| !Path::new(name).exists())?;
    let settings = Settings::from_environment().ok()?;
    cached_snapshot(&RepoCache::new(&settings.cache, &repo), &repo, Parts::All).ok()
}

/// Like [`download_model`], but the folder need hold nothing besides the config.
pub(crate) fn download_config(name: &str) -> Result<PathBuf> {
    match Repo::parse(name).filter(|_| !Path::new(name).exists()) {
        Some(repo) => fetch_config(&repo, &Settings::from_environment()?),
        None => download_model(name),
    }
}

pub(super) fn fetch_config(repo: &Repo, settings: &Settings) -> Result<PathBuf> {
    let cache = RepoCache::new(&settings.cache, repo);
    let cached = cache.commit_of(&repo.revision).map(|commit| cache.snapshot(&commit));
    match cached.filter(|snapshot| snapshot.join(CONFIG_FILE).is_file()) {
        Some(snapshot) => return Ok(snapshot),
        None if settings.offline => return fetch(repo, Parts::All, settings, &mut |_| {}),
        None => {}
    }
    let client = Client::new(settings, repo)?;
    let listing = client
        .retry(|| client.listing())
        .map_err(|failure| client.give_up("the file list", failure))?;
    let commit = &listing.commit;
    Downloader { client: &client, cache: &cache, commit, progress: &mut |_| {} }
        .fetch(CONFIG_FILE)
        .map_err(|failure| client.give_up(CONFIG_FILE, failure))?;
    // A snapshot that lacks its weights never passes for a whole one.
    let _ = cache.record_commit(&repo.revision, commit);
    Ok(cache.snapshot(commit))
}

/// Asks for the settings only if they are needed, so that a bad one cannot stop a local run.
pub(super) fn resolve_with(
    name: &str,
    settings: impl FnOnce() -> Result<Settings>,
    progress: &mut dyn FnMut(DownloadProgress),
) -> Result<PathBuf> {
    let path = Path::new(name);
    if path.is_dir() {
        return Ok(path.into());
    }
    if path.exists() {
        return Err(Error::Input(format!(
            "the model {name} is a file; name the folder that holds {CONFIG_FILE} and the weights"
        )));
    }
    let repo = Repo::parse(name).ok_or_else(|| {
        Error::Input(format!(
            "the model folder {name:?} does not exist; check the path, or give a Hub id as \
             owner/name or owner/name@revision"
        ))
    })?;
    fetch(&repo, Parts::All, &settings()?, progress)
}

pub(super) fn fetch(
    repo: &Repo,
    parts: Parts,
    settings: &Settings,
    progress: &mut dyn FnMut(DownloadProgress),
) -> Result<PathBuf> {
    let cache = RepoCache::new(&settings.cache, repo);
    let cached = cached_snapshot(&cache, repo, parts);
    let is_final = is_commit(&repo.revision) && is_settled(&cache, &repo.revision);
    refresh(repo, settings, cached, is_final, |client, Listing { commit, files }| {
        let mut downloader = Downloader { client, cache: &cache, commit: &commit, progress };
        match parts {
            Parts::All => fetch_files(files.as_deref(), &mut downloader)?,
            Parts::AllButWeights => fetch_all_but_weights(files.as_deref(), &mut downloader)?,
        }
        // Recorded last, so that a broken update leaves the old snapshot in use, as does an update
        // without weights. A read-only cache that already has the files is no failure.
        if parts == Parts::All || cached_snapshot(&cache, repo, Parts::All).is_err() {
            let _ = cache.record_commit(&repo.revision, &commit);
        }
        Ok(cache.snapshot(&commit))
    })
}
