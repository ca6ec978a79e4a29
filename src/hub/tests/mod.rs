mod agreement;
mod datasets;
mod hashes;

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::mock::{COMMIT, Reply, Request, Server, etag, hub_reply};
use super::resolve::resolve_with;
use super::settings::Settings;
use crate::test_files::{assert_refused, folder, write};
use crate::{Error, Result};

type Files = &'static [(&'static str, &'static str)];

const WEIGHTS: &str = "model.safetensors";
const CONTENT: &str = "forty bytes that stand for some weights.";
const MODEL: Files = &[
    ("README.md", "unwanted"),
    ("config.json", "{}"),
    ("tokenizer.json", "tokens"),
    ("pytorch_model.bin", "unwanted too"),
    (WEIGHTS, CONTENT),
];
const INDEX: &str = "model.safetensors.index.json";
const SHARDED: Files = &[
    ("config.json", "{}"),
    (INDEX, r#"{"weight_map": {"a": "a.safetensors", "b": "more/b.safetensors"}}"#),
    ("a.safetensors", "first"),
    ("more/b.safetensors", "second"),
    ("consolidated.safetensors", "unwanted"),
];

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = RefCell::default();
    static SLEEPS: RefCell<Vec<Duration>> = RefCell::default();
}

/// An empty cache, and a server to fill it from.
struct Hub {
    server: Server,
    cache: TempDir,
}

impl Hub {
    fn new(files: Files) -> Self {
        Self::faulty(files, |_, reply| reply)
    }

    /// `fault` may replace what a healthy Hub would answer.
    fn faulty(
        files: Files,
        fault: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let server = Server::start(move |request| fault(request, hub_reply(files, request)));
        Self { server, cache: folder() }
    }

    fn settings(&self) -> Settings {
        Settings {
            cache: self.cache.path().into(),
            endpoint: self.server.url.clone(),
            token: Some("secret".into()),
            offline: false,
            metadata_timeout: Duration::from_secs(20),
            download_timeout: Duration::from_secs(20),
            proxy: None,
            no_proxy: String::new(),
            warn: |line| WARNINGS.with_borrow_mut(|warnings| warnings.push(line)),
            sleep: |time| SLEEPS.with_borrow_mut(|sleeps| sleeps.push(time)),
        }
    }

    fn get(&self) -> Result<PathBuf> {
        resolve("me/tiny", self.settings())
    }

    fn get_offline(&self) -> Result<PathBuf> {
        resolve("me/tiny", Settings { offline: true, ..self.settings() })
    }

    fn stored(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--me--tiny").join(path)
    }

    fn unfinished(&self) -> Vec<PathBuf> {
        let blobs = self.stored("blobs").read_dir().unwrap().map(|entry| entry.unwrap().path());
        blobs.filter(|path| path.extension().is_some()).collect()
    }

    fn downloads(&self, file: &str) -> Vec<Request> {
        self.server.requests().into_iter().filter(|request| request.downloads(file)).collect()
    }
}

fn resolve(name: &str, settings: Settings) -> Result<PathBuf> {
    resolve_with(name, || Ok(settings), &mut |_| {})
}

fn text(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap()
}

/// Asserts that there was exactly one warning since the last call, and that it has `words`.
#[track_caller]
fn assert_warned(words: &[&str]) {
    let warnings = WARNINGS.take();
    assert!(
        warnings.len() == 1 && words.iter().all(|word| warnings[0].contains(word)),
        "{warnings:?}"
    );
}

#[track_caller]
fn assert_failed(result: Result<PathBuf>, words: &str) {
    let error = result.as_ref().map_err(Error::without_source);
    assert!(matches!(error, Err(Error::Io(message)) if message.contains(words)), "{result:?}");
}

#[test]
fn local_names_never_reach_the_hub() {
    let folder = folder();
    let local = |name: &str| resolve_with(name, || panic!("{name} went to the Hub"), &mut |_| {});
    assert_eq!(local(folder.path().to_str().unwrap()).unwrap(), folder.path());
    assert_refused(local(write(&folder, WEIGHTS, "").to_str().unwrap()), &["is a file"]);
    for name in ["", "./gone", "../gone", "/gone", "~/gone", "a/b/c", "gone/", "a\\b", "a/b@../c"] {
        assert_refused(local(name), &["does not exist"]);
    }
}

#[test]
fn a_model_lands_in_the_standard_layout_once() {
    let hub = Hub::new(MODEL);
    let mut last = None;
    let snapshot = resolve_with("me/tiny", || Ok(hub.settings()), &mut |download| {
        last = Some((download.file.to_string(), download.done, download.total));
    });
    let snapshot = snapshot.unwrap();
    assert_eq!(last.unwrap(), (WEIGHTS.into(), 40, 40));
    assert_eq!(snapshot, hub.stored("snapshots").join(COMMIT));
    assert_eq!(snapshot.read_dir().unwrap().count(), 3);
    assert_eq!(text(&snapshot, WEIGHTS), CONTENT);
    assert_eq!(text(&hub.stored("refs"), "main"), COMMIT);
    let blob = etag(CONTENT);
    assert_eq!(text(&hub.stored("blobs"), &blob), CONTENT);
    assert!(hub.cache.path().join(format!(".locks/models--me--tiny/{blob}.lock")).exists());
    #[cfg(unix)]
    assert_eq!(snapshot.join(WEIGHTS).read_link().unwrap(), Path::new("../../blobs").join(&blob));

    fs::remove_file(snapshot.join(WEIGHTS)).unwrap();
    assert_eq!(text(&hub.get().unwrap(), WEIGHTS), CONTENT);
    assert_eq!(hub.downloads(WEIGHTS).len(), 1);
}

#[test]
fn shards_and_revisions() {
    let hub = Hub::new(SHARDED);
    let snapshot = resolve("me/tiny@refs/pr/1", hub.settings()).unwrap();
    assert_eq!(hub.server.requests()[0].path, "/api/models/me/tiny/revision/refs%2Fpr%2F1");
    assert_eq!(text(&hub.stored("refs"), "refs/pr/1"), COMMIT);
    assert_eq!(text(&snapshot, "more/b.safetensors"), "second");
    assert!(hub.downloads("consolidated.safetensors").is_empty());
    let pinned =
        resolve(&format!("me/tiny@{COMMIT}"), Settings { offline: true, ..hub.settings() });
    assert_eq!(pinned.unwrap(), snapshot);
}

#[test]
fn many_ranks_share_one_download() {
    let hub = Hub::new(MODEL);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(text(&hub.get().unwrap(), WEIGHTS), CONTENT));
        }
    });
    assert_eq!(hub.downloads(WEIGHTS).len(), 1);
}

#[test]
fn the_token_follows_redirects_only_within_the_hub() {
    let store = Server::start(|request| hub_reply(MODEL, request));
    let store_url = store.url.clone();
    let hub = Hub::faulty(MODEL, move |request, reply| match &request.path {
        path if path.contains("/tiny/") => {
            Reply::new(307, "moved").with("location", path.replace("/tiny/", "/renamed/"))
        }
        path if path.ends_with(WEIGHTS) => Reply::new(302, "see the store")
            .with("location", format!("{store_url}{path}"))
            .with("x-linked-etag", "\"linked\"")
            .with("x-linked-size", CONTENT.len()),
        _ => reply,
    });
    hub.get().unwrap();
    assert_eq!(text(&hub.stored("blobs"), "linked"), CONTENT);
    let token = |request: &Request| request.header("authorization").map(String::from);
    assert!(hub.server.requests().iter().all(|request| token(request).unwrap() == "Bearer secret"));
    assert_eq!(store.requests().iter().map(token).collect::<Vec<_>>(), [None]);
}

#[test]
fn a_broken_download_resumes_where_it_stopped() {
    let hub = Hub::faulty(MODEL, |request, reply| match request.downloads(WEIGHTS) {
        true => reply.cut_after(7),
        false => reply,
    });
    assert_eq!(text(&hub.get().unwrap(), WEIGHTS), CONTENT);
    assert_eq!(hub.downloads(WEIGHTS).last().unwrap().header("range"), Some("bytes=35-"));
}

#[test]
fn a_server_that_ignores_ranges_restarts_the_file() {
    let hub = Hub::faulty(MODEL, |request, reply| match request.header("range") {
        Some(_) => Reply::new(200, CONTENT),
        None if request.downloads(WEIGHTS) => reply.cut_after(7),
        None => reply,
    });
    assert_eq!(text(&hub.get().unwrap(), WEIGHTS), CONTENT);
}

#[test]
fn a_failed_download_leaves_nothing_under_a_final_name() {
    type Fault = fn(Reply) -> Reply;
    let faults: [(Fault, &str); 4] = [
        (|reply| reply.stall_after(0), "timeout"),
        (|_| Reply::new(200, "a login page"), "not 40 bytes"),
        (|_| Reply::new(503, ""), "503"),
        (|_| Reply::new(302, "").with("location", format!("/{WEIGHTS}")), "redirects"),
    ];
    for (fault, words) in faults {
        let hub = Hub::faulty(MODEL, move |request, reply| match request.downloads(WEIGHTS) {
            true => fault(reply),
            false => reply,
        });
        let impatient = Settings { download_timeout: Duration::from_millis(250), ..hub.settings() };
        assert_failed(resolve("me/tiny", impatient), words);
        assert!(!hub.stored("blobs").join(etag(CONTENT)).exists());
        assert!(!hub.stored("snapshots").join(COMMIT).join(WEIGHTS).exists());
        assert_refused(hub.get_offline(), &["not cached", "HF_HUB_OFFLINE"]);
    }
}

#[test]
fn only_a_complete_snapshot_stands_in_for_the_hub() {
    let down = Server::start(|_| Reply::new(502, ""));
    for (files, removed, lack) in [
        (MODEL, WEIGHTS, "weights"),
        (MODEL, "tokenizer.json", "tokenizer"),
        (MODEL, "config.json", "config"),
        (SHARDED, "a.safetensors", "weights"),
    ] {
        let hub = Hub::new(files);
        let without_hub =
            || resolve("me/tiny", Settings { endpoint: down.url.clone(), ..hub.settings() });
        let snapshot = hub.get().unwrap();
        let requests = hub.server.requests().len();
        assert_eq!(hub.get_offline().unwrap(), snapshot);
        assert_eq!(without_hub().unwrap(), snapshot);
        fs::remove_file(snapshot.join(removed)).unwrap();
        assert_refused(hub.get_offline(), &[lack, "not cached"]);
        assert_failed(without_hub(), "502");
        assert_eq!(hub.server.requests().len(), requests);
    }
}

#[test]
fn a_model_is_config_only_only_if_it_has_no_weights_at_all() {
    let bare = Hub::new(&[("config.json", "{}")]);
    assert_eq!(bare.get().unwrap(), bare.get_offline().unwrap());
    let pickled = Hub::new(&[("config.json", "{}"), ("pytorch_model.bin", "")]);
    assert_refused(pickled.get(), &["me/tiny", "pytorch_model.bin"]);
    assert_refused(Hub::new(&[(WEIGHTS, "")]).get(), &["no config.json"]);
    assert_refused(Hub::new(&SHARDED[..3]).get(), &["lacks the shard more/b.safetensors"]);
}

#[test]
fn the_hubs_refusals_say_what_to_do() {
    for (status, code, words) in [
        (401, "", "check the spelling"),
        (404, "RepoNotFound", "check the spelling"),
        (403, "GatedRepo", "accept its terms"),
        (404, "RevisionNotFound", "no revision"),
    ] {
        let hub = Hub::faulty(MODEL, move |_, _| Reply::new(status, "").with("x-error-code", code));
        assert_refused(hub.get(), &["me/tiny", words]);
        // With no reason given, it may be only the listing that is refused.
        assert_eq!(hub.server.requests().len(), if code.is_empty() { 2 } else { 1 });
    }
    let down = Hub::faulty(MODEL, |_, _| Reply::new(500, ""));
    assert_refused(resolve("mistyped", down.settings()), &["not a folder here"]);
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    let listing = r#"{"sha": "../../up", "siblings": [{"rfilename": "config.json"}]}"#;
    assert_failed(Hub::faulty(MODEL, move |_, _| Reply::new(200, listing)).get(), "list of files");
    assert_failed(Hub::faulty(MODEL, |_, reply| reply.with("etag", "../up")).get(), "ETag");
    let files =
        &[("config.json", "{}"), (INDEX, r#"{"weight_map": {"a": "../up"}}"#), ("../up", "")];
    assert_refused(Hub::new(files).get(), &["outside"]);
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let (hub, proxy) = (Hub::new(MODEL), Server::start(|_| Reply::new(407, "")));
    let through = |address: String, no_proxy: &str| {
        resolve(
            "me/tiny",
            Settings { proxy: Some(address), no_proxy: no_proxy.into(), ..hub.settings() },
        )
    };
    assert_failed(through(proxy.url.replace("//", "//me:word@"), ""), "proxy");
    assert_eq!(proxy.requests()[0].method, "CONNECT");
    assert_refused(through(proxy.url.replace("http", "socks5"), ""), &["HTTP proxy"]);
    assert!(hub.server.requests().is_empty());
    through(proxy.url.clone(), "localhost, 127.0.0.1").unwrap();
}

#[test]
fn variables_mean_what_they_mean_to_python() {
    let home = folder();
    let settings = |variables: &[(&str, &str)]| {
        let lookup = |name: &str| Some(variables.iter().find(|(key, _)| *key == name)?.1.into());
        Settings::from_variables(&lookup, Some(home.path().into()))
    };
    let places = [("HF_HUB_CACHE", "~/a"), ("HF_HOME", "~/b"), ("XDG_CACHE_HOME", "~/c")];
    for (skipped, cache) in
        ["a", "b/hub", "c/huggingface/hub", ".cache/huggingface/hub"].iter().enumerate()
    {
        assert_eq!(settings(&places[skipped..]).unwrap().cache, home.path().join(cache));
    }

    write(&home, "token", "from_file\r\n");
    let token = |value| settings(&[("HF_HOME", "~"), ("HF_TOKEN", value)]).map(|found| found.token);
    assert_eq!(token("").unwrap().unwrap(), "from_file");
    assert_eq!(token("given\n").unwrap().unwrap(), "given");
    assert_refused(token("Bearer given"), &["HF_TOKEN"]);

    let found = settings(&[
        ("HF_ENDPOINT", "https://mirror.example/"),
        ("HF_HUB_OFFLINE", "True"),
        ("HF_HUB_ETAG_TIMEOUT", "1e30"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "300"),
        ("ALL_PROXY", "socks5://general.example"),
        ("HTTPS_PROXY", "http://secure.example"),
    ]);
    let found = found.unwrap();
    assert_eq!((found.endpoint.as_str(), found.offline), ("https://mirror.example", true));
    assert_eq!((found.metadata_timeout.as_secs(), found.download_timeout.as_secs()), (900, 300));
    assert_eq!(found.proxy.unwrap(), "http://secure.example");
    assert_refused(settings(&[("HF_HUB_ETAG_TIMEOUT", "soon")]), &["HF_HUB_ETAG_TIMEOUT"]);
}

#[test]
fn a_multimodal_model_comes_with_its_processor() {
    const PROCESSOR: &str = "preprocessor_config.json";
    const FILES: Files =
        &[("config.json", r#"{"text_config": {}}"#), (PROCESSOR, "sizes"), (WEIGHTS, CONTENT)];
    assert_eq!(text(&Hub::new(FILES).get().unwrap(), PROCESSOR), "sizes");
}

#[test]
fn a_plan_fetches_only_the_config_which_never_passes_for_the_model() {
    let (hub, repo) = (Hub::new(MODEL), super::repo::Repo::parse("owner/name").unwrap());
    let snapshot = super::resolve::fetch_config(&repo, &hub.settings()).unwrap();
    assert!(snapshot.join("config.json").is_file() && !snapshot.join(WEIGHTS).exists());
    let offline = || Settings { offline: true, ..hub.settings() };
    assert_eq!(super::resolve::fetch_config(&repo, &offline()).unwrap(), snapshot);
    assert_refused(
        resolve_with("owner/name", || Ok(offline()), &mut |_| {}),
        &["weights are not cached"],
    );
}

#[test]
fn a_download_that_never_arrives_has_the_io_error_as_its_source() {
    let hub =
        Hub::faulty(
            MODEL,
            |request, reply| {
                if request.downloads(WEIGHTS) { reply.cut_after(0) } else { reply }
            },
        );
    let error = hub.get().unwrap_err();
    assert!(std::error::Error::source(&error).unwrap().is::<std::io::Error>(), "{error:?}");
}
