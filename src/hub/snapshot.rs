//! Which files of a commit a run needs: fetches them, and tells whether the cache has them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::download::Downloader;
use super::failure::{Attempt, Failure};
use super::refresh::Cached;
use super::repo::{CONFIG_FILE, Repo};
use crate::data::{PROCESSOR_FILES, TEMPLATES_FOLDER, TOKENIZER_FILES};
use crate::models::hf::is_multimodal;
use crate::models::hf::weights::file_names::{
    INDEX_FILE, SINGLE_FILE, read_index, stays_inside, unusable_weights,
};
use crate::{Error, Result};

/// Recorded as absent for a commit with no weights in any format. Python's records of single
/// file names cannot show that.
const ANY_WEIGHTS: &str = "gradmesh-any-weights";

/// Which of a model's files are wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parts {
    All,
    AllButWeights,
}

/// `listed` is every file of the commit, if the server tells.
pub(super) fn fetch_files(listed: Option<&[String]>, downloader: &mut Downloader) -> Attempt<()> {
    let (cache, commit, repo) = (downloader.cache, downloader.commit, downloader.client.repo);
    let weights = if has(listed, downloader, SINGLE_FILE)? {
        Some(SINGLE_FILE)
    } else if has(listed, downloader, INDEX_FILE)? {
        Some(INDEX_FILE)
    } else {
        // Only a listing shows that there are no weights in another format.
        let unlisted = || Some(format!("the server has no {SINGLE_FILE} or {INDEX_FILE} for it"));
        if let Some(problem) = listed.map_or_else(unlisted, unusable_weights) {
            return refuse(repo, problem);
        }
        None
    };
    fetch_all_but_weights(listed, downloader)?;
    let Some(weights) = weights else {
        let _ = cache.record_absent(commit, ANY_WEIGHTS);
        return Ok(());
    };
    downloader.fetch(weights)?;
    if weights == INDEX_FILE {
        let shards = shards_of(&cache.snapshot(commit))?;
        for shard in &shards {
            if !has(listed, downloader, shard)? {
                return refuse(repo, format!("it lacks the shard {shard}; try another revision"));
            }
        }
        shards.iter().try_for_each(|shard| downloader.fetch(shard))?;
    }
    Ok(())
}

/// Fetches the config, the tokenizer's and any processor's files, and the chat templates.
pub(super) fn fetch_all_but_weights(
    listed: Option<&[String]>,
    downloader: &mut Downloader,
) -> Attempt<()> {
    let (cache, commit, repo) = (downloader.cache, downloader.commit, downloader.client.repo);
    if !has(listed, downloader, CONFIG_FILE)? {
        return refuse(repo, format!("it has no {CONFIG_FILE}; name a transformers model"));
    }
    downloader.fetch(CONFIG_FILE)?;
    // These come before the tokenizer, which is the sign of a snapshot that can be used.
    for file in listed.into_iter().flatten().filter(|file| is_named_template(file)) {
        downloader.fetch(file)?;
    }
    for file in companion_files(&cache.snapshot(commit)) {
        if has(listed, downloader, file)? {
            downloader.fetch(file)?;
        } else if listed.is_some() {
            // These records only serve later runs that do not ask. A mirror's 404 may not last.
            let _ = cache.record_absent(commit, file);
        }
    }
    Ok(())
}

/// The files that go with the config in `snapshot`, the tokenizer's last.
fn companion_files(snapshot: &Path) -> impl Iterator<Item = &'static str> + use<> {
    let processor_files = if is_multimodal(snapshot) { PROCESSOR_FILES } else { &[] };
    processor_files.iter().chain(TOKENIZER_FILES).copied()
}

fn has(listed: Option<&[String]>, downloader: &Downloader, file: &str) -> Attempt<bool> {
    match listed {
        Some(listed) => Ok(listed.iter().any(|name| name == file)),
        None => downloader.exists(file),
    }
}

fn is_named_template(file: &str) -> bool {
    let is_in_folder = file.split_once('/').is_some_and(|(folder, _)| folder == TEMPLATES_FOLDER);
    is_in_folder && file.ends_with(".jinja") && stays_inside(file)
}

fn refuse(repo: &Repo, problem: String) -> Attempt<()> {
    Err(Failure::Final(Error::Input(format!("cannot use the model {repo}: {problem}"))))
}

/// The revision's snapshot if it can stand in for the Hub, else what is lacking.
pub(super) fn cached_snapshot(cache: &RepoCache, repo: &Repo, parts: Parts) -> Cached<PathBuf> {
    let commit = cache.commit_of(&repo.revision).ok_or("it is not cached")?;
    let snapshot = cache.snapshot(&commit);
    let has = |file: &str| snapshot.join(file).is_file();
    let has_shards =
        || shards_of(&snapshot).is_ok_and(|shards| shards.iter().all(|file| has(file)));
    let has_weights = || has(SINGLE_FILE) || has_shards() || cache.is_absent(&commit, ANY_WEIGHTS);
    // A part that was never fetched must not pass for random weights or byte tokens.
    if !has(CONFIG_FILE) {
        Err("its config is not cached")
    } else if parts == Parts::All && !has_weights() {
        Err("its weights are not cached")
    } else if !(has("tokenizer.json") || is_settled(cache, &commit)) {
        Err("its tokenizer is not cached")
    } else {
        Ok(snapshot)
    }
}

/// Whether each file that goes with a model is either cached or known not to exist.
pub(super) fn is_settled(cache: &RepoCache, commit: &str) -> bool {
    let snapshot = cache.snapshot(commit);
    companion_files(&snapshot)
        .all(|file| snapshot.join(file).is_file() || cache.is_absent(commit, file))
}

fn shards_of(snapshot: &Path) -> Result<BTreeSet<String>> {
    Ok(read_index(&snapshot.join(INDEX_FILE))?.into_values().collect())
}
