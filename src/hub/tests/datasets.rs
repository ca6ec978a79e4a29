//! Data sets, and models without their weights.

use super::*;
use crate::hub::dataset::{DatasetRequest, DatasetSnapshot};
use crate::hub::repo::Repo;
use crate::hub::resolve::fetch;
use crate::hub::snapshot::Parts;

const SET: Files = &[("README.md", "card"), ("data/train.csv", "a"), ("data/test.csv", "b")];

/// Fetches the files that have `word` in their names.
fn get(word: &str, settings: Settings) -> Result<DatasetSnapshot> {
    let wanted = |listed: &[String]| {
        Ok(listed.iter().filter(|name| name.contains(word)).map(PathBuf::from).collect())
    };
    let request = DatasetRequest { id: "me/set", wanted: &wanted, trusts_the_cache: false };
    request.download_with(&settings, &mut |_| {})
}

#[test]
fn only_the_wanted_files_land_in_the_standard_layout() {
    let hub = Hub::new(SET);
    let snapshot = get("train", hub.settings()).unwrap();
    let stored = hub.cache.path().join("datasets--me--set");
    assert_eq!(snapshot.folder, stored.join("snapshots").join(COMMIT));
    assert_eq!(text(&snapshot.folder, "data/train.csv"), "a");
    assert_eq!(text(&stored, "refs/main"), COMMIT);
    let file = format!("/datasets/me/set/resolve/{COMMIT}/data/train.csv");
    let paths = Vec::from_iter(hub.server.requests().into_iter().map(|request| request.path));
    assert_eq!(paths, ["/api/datasets/me/set/revision/main", &file, &file]);
}

#[test]
fn the_cache_stands_in_only_for_files_that_it_has() {
    let hub = Hub::new(SET);
    let offline = || Settings { offline: true, ..hub.settings() };
    assert_refused(get("train", offline()), &["the data set me/set", "not cached"]);
    get("train", hub.settings()).unwrap();
    assert_eq!(get("train", offline()).unwrap().listed.len(), 3);
    assert_refused(get(".csv", offline()), &["some files", "HF_HUB_OFFLINE"]);

    let refusing = Server::start(|_| Reply::new(401, ""));
    let expired = || Settings { endpoint: refusing.url.clone(), ..hub.settings() };
    get("train", expired()).unwrap();
    assert_warned(&["using the cached me/set", "401"]);
    assert_refused(get("test", expired()), &["the data set me/set", "HF_TOKEN"]);

    // huggingface_hub leaves no such list.
    fs::remove_dir_all(hub.cache.path().join("datasets--me--set/gradmesh-listings")).unwrap();
    assert_eq!(get("train", offline()).unwrap().listed, ["data/train.csv"]);
    assert_warned(&["may not be all"]);
}

#[test]
fn wrong_bytes_and_names_that_leave_the_cache_are_refused() {
    let hub =
        Hub::faulty(
            SET,
            |request, reply| {
                if request.downloads("train.csv") { Reply::new(200, "z") } else { reply }
            },
        );
    assert_failed(get("train", hub.settings()).map(|snapshot| snapshot.folder), "the hash");
    assert_refused(get("train", Hub::new(&[("../train.csv", "a")]).settings()), &["not safe"]);
}

#[test]
fn named_templates_come_with_or_without_the_weights() {
    const TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
    const FILES: Files =
        &[("config.json", "{}"), ("tokenizer.json", "t"), (TEMPLATE, "x"), (WEIGHTS, CONTENT)];
    assert_eq!(text(&Hub::new(FILES).get().unwrap(), TEMPLATE), "x");

    let (hub, repo) = (Hub::new(FILES), Repo::parse("me/tiny").unwrap());
    let without_weights = |offline| {
        fetch(&repo, Parts::AllButWeights, &Settings { offline, ..hub.settings() }, &mut |_| {})
    };
    let snapshot = without_weights(false).unwrap();
    assert_eq!(text(&snapshot, TEMPLATE), "x");
    assert!(hub.downloads(WEIGHTS).is_empty());
    assert_eq!(without_weights(true).unwrap(), snapshot);
    assert_refused(hub.get_offline(), &["its weights are not cached"]);
}
