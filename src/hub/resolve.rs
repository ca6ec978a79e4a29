//! Turns a model's name into a folder that holds everything needed of it.

use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::client::{Client, Listing};
use super::download::{DownloadProgress, Downloader};
use super::failure::Failure;
use super::repo::{CONFIG_FILE, Repo, is_commit};
use super::settings::Settings;
use super::snapshot::{cached_snapshot, fetch_files, is_settled};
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

/// The cached folder of a Hub model, with no request, for when another rank has just resolved it.
pub(crate) fn cached_model(name: &str) -> Option<PathBuf> {
    let repo = Repo::parse(name).filter(|_| !Path::new(name).exists())?;
    let settings = Settings::from_environment().ok()?;
    cached_snapshot(&RepoCache::new(&settings.cache, &repo), &repo).ok()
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
        None if settings.offline => return fetch(repo, settings, &mut |_| {}),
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
    fetch(&repo, &settings()?, progress)
}

fn fetch(
    repo: &Repo,
    settings: &Settings,
    progress: &mut dyn FnMut(DownloadProgress),
) -> Result<PathBuf> {
    let cache = RepoCache::new(&settings.cache, repo);
    let cached = cached_snapshot(&cache, repo);
    // A commit's files never change.
    let is_pinned = is_commit(&repo.revision) && is_settled(&cache, &repo.revision);
    if settings.offline || (is_pinned && cached.is_ok()) {
        tracing::debug!("looking for {repo} in the cache alone");
        return cached.map_err(|missing| {
            Error::Input(format!(
                "the model {repo} is not a folder here, and {missing} in {}; check the name, or unset \
                 HF_HUB_OFFLINE to download it",
                settings.cache.display()
            ))
        });
    }
    let client = Client::new(settings, repo)?;
    let listing = if cached.is_ok() { client.listing() } else { client.retry(|| client.listing()) };
    let fetched = listing.and_then(|Listing { commit, files }| {
        let mut downloader =
            Downloader { client: &client, cache: &cache, commit: &commit, progress };
        fetch_files(files.as_deref(), &mut downloader)?;
        // Recorded last, so that a broken update leaves the old snapshot in use. A read-only cache that
        // already has the files is no failure.
        let _ = cache.record_commit(&repo.revision, &commit);
        Ok(cache.snapshot(&commit))
    });
    let fall_back = |snapshot, cause: String| {
        (settings.warn)(format!("using the cached {repo}, which may be out of date: {cause}"));
        Ok(snapshot)
    };
    match (fetched, cached) {
        (Ok(snapshot), _) => Ok(snapshot),
        (Err(Failure::Network(problem)), Ok(snapshot)) => fall_back(snapshot, problem.to_string()),
        (Err(Failure::Busy(cause, _)), Ok(snapshot)) => fall_back(snapshot, cause),
        (Err(Failure::Refused(refusal)), Ok(snapshot)) => {
            fall_back(snapshot, format!("the Hub answered {}", refusal.answer))
        }
        (Err(Failure::Network(problem)), _) if is_likely_a_path(repo) => {
            Err(problem.into_error(|cause| {
                Error::Input(format!(
                    "the model {repo} is not a folder here, and the Hub could not be asked \
                     ({cause}); check the name"
                ))
            }))
        }
        (Err(failure), _) => Err(client.give_up("the file list", failure)),
    }
}

fn is_likely_a_path(repo: &Repo) -> bool {
    repo.id.split_once('/').is_none_or(|(owner, _)| Path::new(owner).is_dir())
}
