//! HTTP requests to the Hub about one repository, and their retries.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::checksum::Checksum;
use super::failure::{Attempt, Failure, header};
use super::repo::{CONFIG_FILE, Repo, RepoKind, is_commit};
use super::route::{is_same_origin, proxy_for, redirect, web_address};
use super::settings::Settings;
use crate::data::hub_id::is_plain;
use crate::units::duration;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_ATTEMPTS: u32 = 4;
/// The pause before a retry, which doubles with each further failure.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// Twice the window of the Hub's rate limits.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const LONGEST_CONNECT: Duration = Duration::from_secs(30);
const LISTING_LIMIT_BYTES: u64 = 32 << 20;

/// The files of one commit.
pub(super) struct Listing {
    pub(super) commit: String,
    /// `None` from a mirror that serves files but does not list them.
    pub(super) files: Option<Vec<String>>,
}

pub(super) struct RemoteFile {
    /// Names the content in the cache; checked to be a plain file name.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
    pub(super) checksum: Option<Checksum>,
}

/// A file's bytes from `start` on.
pub(super) struct Content {
    pub(super) start: u64,
    pub(super) body: Body,
}

pub(super) struct Client<'a> {
    agent: Agent,
    pub(super) settings: &'a Settings,
    endpoint: Uri,
    pub(super) repo: &'a Repo,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings, repo: &'a Repo) -> Result<Self> {
        let endpoint = web_address(&settings.endpoint).ok_or_else(|| {
            Error::Input("HF_ENDPOINT is not an address; write it as https://host".into())
        })?;
        // Deprecated for lacking post-quantum key exchange, but the alternative, aws-lc, is a
        // large C build.
        #[allow(deprecated)]
        let crypto = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(crypto))
            .build();
        let connect_timeout = Some(settings.metadata_timeout.min(LONGEST_CONNECT));
        let agent = Agent::config_builder()
            .tls_config(tls)
            .proxy(proxy_for(&endpoint, settings)?)
            .user_agent(concat!("gradmesh/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Followed in `send`, which decides who sees the token.
            .max_redirects(0)
            .timeout_resolve(connect_timeout)
            .timeout_connect(connect_timeout)
            .build()
            .new_agent();
        Ok(Self { agent, settings, endpoint, repo })
    }

    pub(super) fn listing(&self) -> Attempt<Listing> {
        #[derive(Deserialize)]
        struct Commit {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let timeout = self.settings.metadata_timeout;
        // Only a model's files have names that can be asked for one by one.
        let is_model = self.repo.kind == RepoKind::Model;
        let mut response = match self.send(Method::GET, &self.repo.listing_path(), 0, timeout) {
            Err(Failure::Refused(refusal)) if is_model && !refusal.is_about_the_repo() => {
                return self.listing_without_files();
            }
            response => response?,
        };
        let body = response.body_mut().with_config().limit(LISTING_LIMIT_BYTES).read_to_vec();
        let commit = serde_json::from_slice::<Commit>(&body.map_err(Failure::network)?).ok();
        let Some(commit) = commit.filter(|commit| is_commit(&commit.sha)) else {
            if !is_model {
                return Err(Failure::bad_answer("the server gave no list of files"));
            }
            return self.listing_without_files();
        };
        let files = commit.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Listing { commit: commit.sha, files: Some(files) })
    }

    /// Learns the commit as huggingface_hub does, from a file's headers. A login page has none.
    fn listing_without_files(&self) -> Attempt<Listing> {
        let revision = &self.repo.revision;
        let response = self.head(revision, CONFIG_FILE)?;
        let commit =
            header(&response, "x-repo-commit").filter(|commit| is_commit(commit)).ok_or_else(
                || Failure::bad_answer("the server gave no list of files, and no commit"),
            )?;
        Ok(Listing { commit: commit.into(), files: None })
    }

    pub(super) fn has(&self, commit: &str, file: &str) -> Attempt<bool> {
        match self.head(commit, file) {
            Err(Failure::Refused(refusal)) if refusal.status == 404 => Ok(false),
            response => response.map(|_| true),
        }
    }

    pub(super) fn describe(&self, commit: &str, file: &str) -> Attempt<RemoteFile> {
        let response = self.head(commit, file)?;
        let linked_etag = header(&response, "x-linked-etag");
        // A proxy that compresses marks an ETag as weak, and keeps its value.
        let etag = (linked_etag.or(header(&response, "etag")))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| (1..=128).contains(&etag.len()))
            .filter(|etag| etag.bytes().all(is_plain) && !etag.starts_with('.'))
            .ok_or_else(|| Failure::bad_answer("the server gave no usable ETag"))?;
        // A redirect's length is not the file's, and a 0 may be only the length of this answer.
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        // A store's own ETag may look like a hash and be none, and a proxy may pass it on.
        let is_from_a_hub = linked_etag.is_some() || header(&response, "x-repo-commit").is_some();
        Ok(RemoteFile {
            etag: etag.into(),
            size: size.filter(|&size| size > 0),
            checksum: Checksum::in_etag(etag).filter(|_| is_from_a_hub),
        })
    }

    /// Asks for a file from byte `start`. The server may send all of it instead.
    pub(super) fn content(&self, commit: &str, file: &str, start: u64) -> Attempt<Content> {
        let path = self.repo.file_path(commit, file);
        let response = self.send(Method::GET, &path, start, self.settings.download_timeout)?;
        if response.status() != 206 {
            return Ok(Content { start: 0, body: response.into_body() });
        }
        let range = header(&response, "content-range").unwrap_or_default();
        if !range.starts_with(&format!("bytes {start}-")) {
            return Err(Failure::bad_answer("the server sent the wrong part of the file"));
        }
        Ok(Content { start, body: response.into_body() })
    }

    /// Repeats an attempt a few times while the network fails or the server is busy.
    pub(super) fn retry<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> Attempt<T> {
        let Settings { warn, sleep, .. } = self.settings;
        for failures in 0..MAX_ATTEMPTS - 1 {
            match attempt() {
                Err(Failure::Network(cause)) => {
                    let pause = FIRST_PAUSE * (1 << failures);
                    tracing::info!("retrying a request for {} in {pause:?}: {cause}", self.repo);
                    sleep(pause);
                }
                Err(Failure::Busy(cause, wait)) if wait <= LONGEST_WAIT => {
                    warn(format!("waiting {} for {}: {cause}", duration(wait), self.repo));
                    sleep(wait);
                }
                outcome => return outcome,
            }
        }
        attempt()
    }

    /// The error for a last failure to get `what`, a part of the repository.
    pub(super) fn give_up(&self, what: &str, failure: Failure) -> Error {
        let host = self.endpoint.host().unwrap_or_default();
        let failed = |cause: String, fix: &str| {
            Error::Io(format!(
                "cannot download {what} of {} from {host}: {cause}; {fix}",
                self.repo
            ))
        };
        match failure {
            Failure::Final(error) => error,
            Failure::Refused(refusal) => refusal.explain(self.repo, self.settings.token.is_some()),
            Failure::Busy(cause, wait) => {
                failed(cause, &format!("run again in {}", duration(wait)))
            }
            Failure::Network(problem) => {
                let fix = "check the network, the proxy and the certificates (SSL_CERT_FILE), then \
                           run again";
                problem.into_error(|cause| failed(cause, fix))
            }
        }
    }

    fn head(&self, revision: &str, file: &str) -> Attempt<Response<Body>> {
        let path = self.repo.file_path(revision, file);
        self.send(Method::HEAD, &path, 0, self.settings.metadata_timeout)
    }

    fn send(
        &self,
        method: Method,
        path: &str,
        start: u64,
        timeout: Duration,
    ) -> Attempt<Response<Body>> {
        let mut address = web_address(&format!("{}{path}", self.settings.endpoint));
        for _ in 0..=MAX_REDIRECTS {
            let here =
                address.ok_or_else(|| Failure::bad_answer("a redirect leads nowhere safe"))?;
            let is_hub = is_same_origin(&here, &self.endpoint);
            let mut request =
                Request::builder().method(&method).uri(&here).header("accept-encoding", "identity");
            if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let request = self
                .agent
                .configure_request(request.body(()).map_err(Failure::network)?)
                .timeout_per_read(Some(timeout))
                .timeout_per_write(Some(timeout))
                .build();
            let response = self.agent.run(request).map_err(Failure::network)?;
            // A redirect's address may be signed, so only its host is logged.
            let host = here.host().unwrap_or_default();
            tracing::debug!("{method} {path}: {host} answered {}", response.status());
            if response.status().is_success() {
                return Ok(response);
            }
            if !response.status().is_redirection() {
                return Err(Failure::from_response(&response, is_hub, self.repo));
            }
            // The redirect itself has the name that the cache uses, which a store does not know.
            if method == Method::HEAD && header(&response, "x-linked-etag").is_some() {
                return Ok(response);
            }
            address = header(&response, "location").and_then(|location| redirect(&here, location));
        }
        Err(Failure::bad_answer("too many redirects"))
    }
}
