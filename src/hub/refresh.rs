//! Decides between the Hub and the cache, for a model and for a data set alike.

use std::path::Path;

use super::client::{Client, Listing};
use super::failure::{Attempt, Failure};
use super::repo::Repo;
use super::settings::Settings;
use crate::{Error, Result};

/// A cached copy that can stand in for the Hub, or else what it lacks.
pub(super) type Cached<T> = std::result::Result<T, &'static str>;

/// Lists the revision's commit and calls `download`, or uses the `cached` copy: when offline, when
/// the copy `is_final` like that of a commit, and with a warning when the Hub fails.
pub(super) fn refresh<T>(
    repo: &Repo,
    settings: &Settings,
    cached: Cached<T>,
    is_final: bool,
    download: impl FnOnce(&Client, Listing) -> Attempt<T>,
) -> Result<T> {
    let kind = repo.kind;
    if settings.offline || (is_final && cached.is_ok()) {
        tracing::debug!("looking for {repo} in the cache alone");
        return cached.map_err(|missing| {
            Error::Input(format!(
                "the {kind} {repo} is not a folder here, and {missing} in {}; check the name, or \
                 unset HF_HUB_OFFLINE to download it",
                settings.cache.display()
            ))
        });
    }
    let client = Client::new(settings, repo)?;
    let listing = if cached.is_ok() { client.listing() } else { client.retry(|| client.listing()) };
    let fall_back = |snapshot, cause: String| {
        (settings.warn)(format!("using the cached {repo}, which may be out of date: {cause}"));
        Ok(snapshot)
    };
    match (listing.and_then(|listing| download(&client, listing)), cached) {
        (Ok(snapshot), _) => Ok(snapshot),
        (Err(Failure::Network(problem)), Ok(snapshot)) => fall_back(snapshot, problem.to_string()),
        (Err(Failure::Busy(cause, _)), Ok(snapshot)) => fall_back(snapshot, cause),
        (Err(Failure::Refused(refusal)), Ok(snapshot)) => {
            fall_back(snapshot, format!("the Hub answered {}", refusal.answer))
        }
        (Err(Failure::Network(problem)), _) if is_likely_a_path(repo) => {
            Err(problem.into_error(|cause| {
                Error::Input(format!(
                    "the {kind} {repo} is not a folder here, and the Hub could not be asked \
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
