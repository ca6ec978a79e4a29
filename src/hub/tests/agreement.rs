//! Refusals, rate limits and mirrors, where the right result is that of huggingface_hub.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn the_cache_stands_in_when_the_hub_refuses_or_is_busy() {
    let hub = Hub::new(MODEL);
    let snapshot = hub.get().unwrap();
    let from =
        |server: Server| resolve("me/tiny", Settings { endpoint: server.url, ..hub.settings() });
    for status in [401, 403, 404, 429] {
        let server = Server::start(move |_| Reply::new(status, "").with("retry-after", 6));
        assert_eq!(from(server).unwrap(), snapshot);
        assert_warned(&["cached me/tiny", &status.to_string()]);
    }
    assert!(SLEEPS.take().is_empty());

    // Anyone may list a gated model's newer commit.
    let newer = serde_json::json!({
        "sha": "f".repeat(40),
        "siblings": [{"rfilename": "config.json"}, {"rfilename": WEIGHTS}],
    });
    let gated = Server::start(move |request| match request.path.starts_with("/api/") {
        true => Reply::new(200, newer.to_string()),
        false => Reply::new(401, "").with("x-error-code", "GatedRepo"),
    });
    assert_eq!(from(gated).unwrap(), snapshot);
    assert_warned(&["cached me/tiny", "401"]);

    let gone = Server::start(|_| Reply::new(404, "").with("x-error-code", "RevisionNotFound"));
    assert_refused(from(gone), &["no revision"]);
}

#[test]
fn a_rate_limit_is_waited_out_aloud() {
    for (method, end, name, value) in [
        ("GET", "revision/main", "retry-after", "6"),
        ("HEAD", WEIGHTS, "ratelimit", "\"resolvers\";r=0;t=6"),
        ("GET", WEIGHTS, "retry-after", "6"),
    ] {
        let is_limited = AtomicBool::new(true);
        let hub = Hub::faulty(MODEL, move |request, reply| {
            let is_meant = request.method == method && request.path.ends_with(end);
            match is_meant && is_limited.swap(false, Ordering::Relaxed) {
                true => Reply::new(429, "").with(name, value),
                false => reply,
            }
        });
        hub.get().unwrap();
        assert_eq!(SLEEPS.take(), [Duration::from_secs(7)]);
        assert_warned(&["waiting 7s", "429"]);
    }
}

#[test]
fn a_rate_limit_never_hangs_a_run() {
    for (seconds, waits) in [(6, 3), (86_400, 0), (u64::MAX, 0)] {
        let hub = Hub::faulty(MODEL, move |_, _| Reply::new(429, "").with("retry-after", seconds));
        assert_failed(hub.get(), "run again in");
        assert_eq!(SLEEPS.take().len(), waits);
    }
}

#[test]
fn a_cached_commit_needs_no_request() {
    let hub = Hub::new(&[
        ("config.json", "{}"),
        ("tokenizer.json", "tokens"),
        ("chat_template.jinja", "template"),
        (WEIGHTS, CONTENT),
    ]);
    let pinned = || resolve(&format!("me/tiny@{COMMIT}"), hub.settings()).unwrap();
    let snapshot = hub.get().unwrap();
    let requests = hub.server.requests().len();
    assert_eq!(pinned(), snapshot);
    assert_eq!(hub.server.requests().len(), requests);

    fs::remove_file(snapshot.join("chat_template.jinja")).unwrap();
    assert_eq!(text(&pinned(), "chat_template.jinja"), "template");
}

#[test]
fn a_file_needs_no_announced_length() {
    type Fault = fn(&Request, Reply) -> Reply;
    let faults: [Fault; 3] = [
        |_, reply| reply.without("content-length"),
        |request, reply| match request.method.as_str() {
            "HEAD" => reply.with("content-length", 0),
            _ => reply,
        },
        |request, reply| match request.method.as_str() {
            "HEAD" => reply.without("content-length"),
            _ if request.downloads(WEIGHTS) => reply.cut_after(7),
            _ => reply,
        },
    ];
    for fault in faults {
        assert_eq!(text(&Hub::faulty(MODEL, fault).get().unwrap(), WEIGHTS), CONTENT);
    }
    let cut = Hub::faulty(MODEL, |request, reply| match request.path.ends_with(WEIGHTS) {
        true => reply.without("content-length").cut_after(7),
        false => reply,
    });
    assert_failed(cut.get(), "hash");
}

#[test]
fn a_mirror_needs_no_api() {
    let mirror = |files, status| {
        Hub::faulty(files, move |request, reply| match request.path.starts_with("/api/") {
            true => Reply::new(status, "<html>"),
            false => reply,
        })
    };
    for status in [200, 403, 404, 501] {
        let hub = mirror(MODEL, status);
        let snapshot = hub.get().unwrap();
        assert_eq!(snapshot, hub.stored("snapshots").join(COMMIT));
        assert_eq!(text(&snapshot, "tokenizer.json"), "tokens");
        assert_eq!(hub.get_offline().unwrap(), snapshot);
        assert!(!hub.stored(".no_exist").exists());
    }
    assert_eq!(text(&mirror(SHARDED, 404).get().unwrap(), "more/b.safetensors"), "second");
    assert_refused(mirror(&SHARDED[..3], 404).get(), &["lacks the shard"]);
    // Its pytorch_model.bin cannot be seen, and must not become random weights.
    assert_refused(mirror(&MODEL[..4], 404).get(), &["no model.safetensors"]);
}

#[test]
fn the_servers_own_words_are_shown() {
    for (status, code) in
        [(400, ""), (401, ""), (403, "GatedRepo"), (404, "RevisionNotFound"), (503, "")]
    {
        let hub = Hub::faulty(MODEL, move |_, _| {
            let reply = Reply::new(status, "").with("x-error-code", code);
            reply.with("x-error-message", "Ask Zoë\u{9b}")
        });
        let message = hub.get().unwrap_err().to_string();
        assert!(message.contains("(Ask Zoë\u{fffd})"), "{message}");
    }
}
