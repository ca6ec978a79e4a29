//! Only the right bytes get a name in the cache.

use super::*;

/// Of `CONTENT`: SHA-256 and SHA-1, each of the bare bytes and as a git object.
const HASHES: [&str; 4] = [
    "6ef7fba5e00ba499823de7b6f55544101e632c7cc4fee84c56553b45bc35560a",
    "b0df9c1fe8bd6863aedea06eaed33e3e8d4b20ed3ecf49ba6ab89054c9486b2c",
    "0dbb91d59fce4e773ea11d44d389ae2a8d95b0b4",
    "3efb06ed5991468d90625f7ed123570ef4d00256",
];
const DAMAGED: &str = "forty bytes that stand for some weighty.";

#[test]
fn the_right_size_with_the_wrong_bytes_is_refused_by_its_hash() {
    for hash in HASHES {
        let serving = |content: &'static str| {
            Hub::faulty(MODEL, move |request, reply| match request.path.ends_with(WEIGHTS) {
                true => Reply::new(200, content)
                    .with("etag", format!("W/\"{hash}\""))
                    .with("x-repo-commit", COMMIT),
                false => reply,
            })
        };
        assert_eq!(text(&serving(CONTENT).get().unwrap(), WEIGHTS), CONTENT);
        let hub = serving(DAMAGED);
        assert_failed(hub.get(), &format!("does not have the hash {hash}"));
        assert_eq!(hub.downloads(WEIGHTS).len(), 2);
        assert!(!hub.stored("blobs").join(hash).exists() && hub.unfinished().is_empty());
    }
}

#[test]
fn a_stores_bytes_are_held_to_the_hubs_hash_and_never_to_its_own_etag() {
    let behind_a_redirect = |content: &'static str, is_linked: bool| {
        let store = Server::start(move |_| Reply::new(200, content).with("etag", "5".repeat(64)));
        let hub = Hub::faulty(MODEL, move |request, reply| {
            let redirect = Reply::new(302, "see the store").with("location", &store.url);
            match request.path.ends_with(WEIGHTS) {
                true if is_linked => redirect.with("x-linked-etag", HASHES[0]),
                true => redirect,
                false => reply,
            }
        });
        hub.get()
    };
    behind_a_redirect(CONTENT, true).unwrap();
    assert_failed(behind_a_redirect(DAMAGED, true), HASHES[0]);
    behind_a_redirect(CONTENT, false).unwrap();
    assert_warned(&["no hash", WEIGHTS]);
}

#[test]
fn a_stores_etag_that_a_proxy_passes_on_is_no_hash() {
    let hub = Hub::faulty(MODEL, |request, reply| match request.path.ends_with(WEIGHTS) {
        true => reply.without("x-repo-commit").with("etag", "5".repeat(64)),
        false => reply,
    });
    assert_eq!(text(&hub.get().unwrap(), WEIGHTS), CONTENT);
    assert_warned(&["no hash", WEIGHTS]);
}

#[test]
fn a_login_page_never_passes_for_a_pinned_model() {
    let hub = Hub::faulty(MODEL, |_, _| Reply::new(200, "<html>").with("etag", "page"));
    assert_failed(resolve(&format!("me/tiny@{COMMIT}"), hub.settings()), "no commit");
    assert!(!hub.stored("blobs").join("page").exists());
}

#[test]
fn a_damaged_blob_is_replaced_rather_than_linked() {
    let hub = Hub::new(MODEL);
    fs::remove_file(hub.get().unwrap().join(WEIGHTS)).unwrap();
    fs::write(hub.stored("blobs").join(etag(CONTENT)), DAMAGED).unwrap();
    assert_eq!(text(&hub.get().unwrap(), WEIGHTS), CONTENT);
}

#[test]
fn a_later_run_resumes_and_starts_afresh_if_that_start_was_damaged() {
    let broken = Server::start(|request| match request.header("range") {
        Some(_) => Reply::new(503, ""),
        None if request.downloads(WEIGHTS) => hub_reply(MODEL, request).cut_after(7),
        None => hub_reply(MODEL, request),
    });
    for (start, downloads) in [("forty b", 1), ("fifty b", 2)] {
        let hub = Hub::new(MODEL);
        let break_off = || {
            let settings = Settings { endpoint: broken.url.clone(), ..hub.settings() };
            assert_failed(resolve("me/tiny", settings), "503");
        };
        break_off();
        // Abandoned files do not pile up.
        break_off();
        assert_eq!(hub.unfinished().len(), 1);

        fs::write(&hub.unfinished()[0], start).unwrap();
        assert_eq!(text(&hub.get().unwrap(), WEIGHTS), CONTENT);
        assert_eq!(hub.downloads(WEIGHTS)[0].header("range"), Some("bytes=7-"));
        assert_eq!(hub.downloads(WEIGHTS).len(), downloads);
        assert!(hub.unfinished().is_empty());
    }
}

#[test]
#[cfg(unix)]
fn two_jobs_whose_locks_both_succeed_do_not_spoil_each_others_file() {
    use std::sync::atomic::{AtomicBool, Ordering};

    let is_first = AtomicBool::new(true);
    let hub = Hub::faulty(MODEL, move |request, reply| {
        let is_damaged = request.downloads(WEIGHTS) && is_first.swap(false, Ordering::Relaxed);
        if is_damaged { Reply::new(200, DAMAGED) } else { reply }
    });
    let mut second = None;
    let first = resolve_with("me/tiny", || Ok(hub.settings()), &mut |download| {
        if download.file == WEIGHTS && second.is_none() {
            // The first job is about to write. The second locks a new file, and overtakes it.
            fs::remove_dir_all(hub.cache.path().join(".locks")).unwrap();
            second = Some(hub.get());
        }
    });
    for snapshot in [first, second.unwrap()] {
        assert_eq!(text(&snapshot.unwrap(), WEIGHTS), CONTENT);
    }
    assert_eq!(hub.downloads(WEIGHTS).len(), 2);
    assert!(hub.unfinished().is_empty());
}
