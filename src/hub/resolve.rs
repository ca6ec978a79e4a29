//! Turns a model's name into a folder that holds everything needed of it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::client::{Client, Failure, Listing};
use super::download::{Download, Downloader};
use super::repo::Repo;
use super::settings::Settings;
use crate::data::COMPANION_FILES;
use crate::models::weights::naming::{INDEX_FILE, SINGLE_FILE, read_index, unusable_weights};
use crate::{Error, Result};

const CONFIG_FILE: &str = "config.json";
/// Recorded as absent for a commit with no weights in any format. Python's records of single
/// file names cannot show that.
const ANY_WEIGHTS: &str = "gradmesh-any-weights";

/// Gives a local folder as it is, and fetches `owner/name[@revision]` into the Hugging Face cache.
pub(crate) fn resolve_model(name: &str, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
    resolve_with(name, Settings::from_environment, progress)
}

/// Like [`resolve_model`], but the folder need hold nothing besides the config.
pub(crate) fn resolve_config(name: &str) -> Result<PathBuf> {
    let repo = Repo::parse(name).filter(|_| !Path::new(name).exists());
    repo.map_or_else(
        || resolve_model(name, &mut |_| {}),
        |repo| fetch_config(&repo, &Settings::from_environment()?),
    )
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
    let listing =
        client.retry(|| client.listing()).map_err(|own| client.give_up("the file list", own))?;
    let commit = &listing.commit;
    Downloader { client: &client, cache: &cache, commit, progress: &mut |_| {} }
        .fetch(CONFIG_FILE)?;
    // A snapshot that lacks its weights never passes for a whole one.
    let _ = cache.record_commit(&repo.revision, commit);
    Ok(cache.snapshot(commit))
}

/// Asks for the settings only if they are needed, so that a bad one cannot stop a local run.
pub(super) fn resolve_with(
    name: &str,
    settings: impl FnOnce() -> Result<Settings>,
    progress: &mut dyn FnMut(Download),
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

fn fetch(repo: &Repo, settings: &Settings, progress: &mut dyn FnMut(Download)) -> Result<PathBuf> {
    let cache = RepoCache::new(&settings.cache, repo);
    let cached = cached_snapshot(&cache, repo);
    if settings.offline {
        return cached.map_err(|lack| {
            Error::Input(format!(
                "the model {repo} is not a folder here, and {lack} in {}; check the name, or unset \
                 HF_HUB_OFFLINE to download it",
                settings.cache.display()
            ))
        });
    }
    let client = Client::new(settings, repo)?;
    let listing = if cached.is_ok() { client.listing() } else { client.retry(|| client.listing()) };
    let listing = match (listing, cached) {
        (Ok(listing), _) => listing,
        (Err(Failure::Network(_)), Ok(snapshot)) => return Ok(snapshot),
        (Err(Failure::Network(cause)), _) if is_likely_a_path(repo) => {
            return Err(Error::Input(format!(
                "the model {repo} is not a folder here, and the Hub could not be asked ({cause}); \
                 check the name"
            )));
        }
        (Err(failure), _) => return Err(client.give_up("the file list", failure)),
    };
    let commit = &listing.commit;
    let mut downloader = Downloader { client: &client, cache: &cache, commit, progress };
    fetch_files(repo, &listing, &mut downloader)?;
    // Last, so that a broken update leaves the old snapshot in use. A read-only cache that
    // already has the files is no failure.
    let _ = cache.record_commit(&repo.revision, commit);
    Ok(cache.snapshot(commit))
}

fn fetch_files(repo: &Repo, listing: &Listing, downloader: &mut Downloader) -> Result<()> {
    let (cache, commit) = (downloader.cache, &listing.commit);
    let refuse = |problem: String| Error::Input(format!("cannot use the model {repo}: {problem}"));
    let has = |file: &str| listing.files.iter().any(|listed| listed == file);
    let weights = [SINGLE_FILE, INDEX_FILE].into_iter().find(|file| has(file));
    if let (None, Some(problem)) = (weights, unusable_weights(&listing.files)) {
        return Err(refuse(problem));
    }
    if !has(CONFIG_FILE) {
        return Err(refuse(format!("it has no {CONFIG_FILE}; name a transformers model")));
    }
    downloader.fetch(CONFIG_FILE)?;
    for file in COMPANION_FILES {
        if has(file) {
            downloader.fetch(file)?;
        } else {
            // These records only serve later offline runs.
            let _ = cache.record_absent(commit, file);
        }
    }
    let Some(weights) = weights else {
        let _ = cache.record_absent(commit, ANY_WEIGHTS);
        return Ok(());
    };
    downloader.fetch(weights)?;
    if weights == INDEX_FILE {
        let shards = shards_of(&cache.snapshot(commit))?;
        if let Some(shard) = shards.iter().find(|shard| !has(shard)) {
            return Err(refuse(format!("it lacks the shard {shard}; try another revision")));
        }
        shards.iter().try_for_each(|shard| downloader.fetch(shard))?;
    }
    Ok(())
}

/// The revision's snapshot if it can stand in for the Hub, else what is lacking.
fn cached_snapshot(cache: &RepoCache, repo: &Repo) -> std::result::Result<PathBuf, &'static str> {
    let commit = cache.commit_of(&repo.revision).ok_or("it is not cached")?;
    let snapshot = cache.snapshot(&commit);
    let has = |file: &str| snapshot.join(file).is_file();
    let has_shards =
        || shards_of(&snapshot).is_ok_and(|shards| shards.iter().all(|file| has(file)));
    let is_settled = |file: &&str| has(file) || cache.is_absent(&commit, file);
    // A part that was never fetched must not pass for random weights or byte tokens.
    if !has(CONFIG_FILE) {
        Err("its config is not cached")
    } else if !(has(SINGLE_FILE) || has_shards() || cache.is_absent(&commit, ANY_WEIGHTS)) {
        Err("its weights are not cached")
    } else if !(has("tokenizer.json") || COMPANION_FILES.iter().all(is_settled)) {
        Err("its tokenizer is not cached")
    } else {
        Ok(snapshot)
    }
}

fn shards_of(snapshot: &Path) -> Result<BTreeSet<String>> {
    Ok(read_index(&snapshot.join(INDEX_FILE))?.into_values().collect())
}

fn is_likely_a_path(repo: &Repo) -> bool {
    repo.id.split_once('/').is_none_or(|(owner, _)| Path::new(owner).is_dir())
}
