//! HTTP requests to the Hub: certificates, proxies, redirects, timeouts and retries.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy, ProxyProtocol};

use super::repo::{Repo, is_commit, is_plain};
use super::settings::Settings;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_ATTEMPTS: u32 = 4;
const LONGEST_CONNECT: Duration = Duration::from_secs(30);
const LISTING_LIMIT_BYTES: u64 = 32 << 20;

/// Why one attempt failed.
pub(super) enum Failure {
    /// The network or the server misbehaved, so another attempt may work.
    Network(String),
    /// Another attempt would end the same way.
    Final(Error),
}

impl Failure {
    pub(super) fn network(cause: impl Display) -> Self {
        Self::Network(cause.to_string())
    }
}

pub(super) type Attempt<T> = std::result::Result<T, Failure>;

/// The files of one commit.
pub(super) struct Listing {
    pub(super) commit: String,
    pub(super) files: Vec<String>,
}

pub(super) struct RemoteFile {
    /// Names the content in the cache; checked to be a plain file name.
    pub(super) etag: String,
    pub(super) size: u64,
}

/// Talks to the Hub about one model.
pub(super) struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    endpoint: Uri,
    repo: &'a Repo,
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
        struct Model {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let timeout = self.settings.metadata_timeout;
        let mut response = self.send(Method::GET, &self.repo.listing_path(), 0, timeout)?;
        let body = response.body_mut().with_config().limit(LISTING_LIMIT_BYTES).read_to_vec();
        let model = serde_json::from_slice::<Model>(&body.map_err(Failure::network)?).ok();
        let model = model
            .filter(|model| is_commit(&model.sha))
            .ok_or_else(|| Failure::network("the answer is not a model's list of files"))?;
        let files = model.siblings.into_iter().map(|sibling| sibling.rfilename).collect();
        Ok(Listing { commit: model.sha, files })
    }

    pub(super) fn describe(&self, commit: &str, file: &str) -> Attempt<RemoteFile> {
        let path = self.repo.file_path(commit, file);
        let response = self.send(Method::HEAD, &path, 0, self.settings.metadata_timeout)?;
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let etag = etag
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| (1..=128).contains(&etag.len()))
            .filter(|etag| etag.bytes().all(is_plain) && !etag.starts_with('.'));
        let size = header(&response, "x-linked-size").or(header(&response, "content-length"));
        match (etag, size.and_then(|size| size.parse().ok())) {
            (Some(etag), Some(size)) => Ok(RemoteFile { etag: etag.into(), size }),
            _ => Err(Failure::network("the server gave no usable ETag and size")),
        }
    }

    /// Asks for a file from byte `start`. Gives where the body starts: there, or at 0.
    pub(super) fn content(&self, commit: &str, file: &str, start: u64) -> Attempt<(u64, Body)> {
        let path = self.repo.file_path(commit, file);
        let response = self.send(Method::GET, &path, start, self.settings.download_timeout)?;
        if response.status() != 206 {
            return Ok((0, response.into_body()));
        }
        let range = header(&response, "content-range").unwrap_or_default();
        if !range.starts_with(&format!("bytes {start}-")) {
            return Err(Failure::network("the server sent the wrong part of the file"));
        }
        Ok((start, response.into_body()))
    }

    /// Repeats an attempt while the network fails, a few times, with growing pauses.
    pub(super) fn retry<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> Attempt<T> {
        for failures in 0..MAX_ATTEMPTS - 1 {
            match attempt() {
                Err(Failure::Network(_)) => {
                    std::thread::sleep(self.settings.retry_pause * (1 << failures));
                }
                outcome => return outcome,
            }
        }
        attempt()
    }

    /// The error for a last failure to get `what`, a part of the model.
    pub(super) fn give_up(&self, what: &str, failure: Failure) -> Error {
        match failure {
            Failure::Final(error) => error,
            Failure::Network(cause) => Error::Io(format!(
                "cannot download {what} of {} from {}: {cause}; check the network, the proxy and \
                 the certificates (SSL_CERT_FILE), then run again",
                self.repo,
                self.endpoint.host().unwrap_or_default()
            )),
        }
    }

    fn send(
        &self,
        method: Method,
        path: &str,
        start: u64,
        patience: Duration,
    ) -> Attempt<Response<Body>> {
        let mut address = web_address(&format!("{}{path}", self.settings.endpoint));
        for _ in 0..=MAX_REDIRECTS {
            let here = address.ok_or_else(|| Failure::network("a redirect leads nowhere safe"))?;
            let is_hub = origin(&here) == origin(&self.endpoint);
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
                .timeout_per_read(Some(patience))
                .timeout_per_write(Some(patience))
                .build();
            let response = self.agent.run(request).map_err(Failure::network)?;
            if response.status().is_success() {
                return Ok(response);
            }
            if !response.status().is_redirection() {
                return Err(self.refusal(&response, is_hub));
            }
            // For a large file, the redirect itself has the name and size that the cache uses.
            let is_described = |name| header(&response, name).is_some();
            if method == Method::HEAD
                && is_described("x-linked-etag")
                && is_described("x-linked-size")
            {
                return Ok(response);
            }
            address = header(&response, "location").and_then(|location| redirect(&here, location));
        }
        Err(Failure::network("too many redirects"))
    }

    fn refusal(&self, response: &Response<Body>, is_hub: bool) -> Failure {
        let Repo { id, revision } = self.repo;
        if !is_hub || !matches!(response.status().as_u16(), 401 | 403 | 404 | 410) {
            return Failure::Network(format!("the server answered {}", response.status()));
        }
        let token_mend = match self.settings.token {
            Some(_) => "check that your token (HF_TOKEN) is valid and has access",
            None => "set HF_TOKEN to a token that has access",
        };
        Failure::Final(Error::Input(match header(response, "x-error-code") {
            Some("GatedRepo") => {
                format!(
                    "the model {id} is gated; accept its terms on its Hub page, and {token_mend}"
                )
            }
            Some("RevisionNotFound") => {
                format!("the model {id} has no revision {revision:?}; name a branch, tag or commit")
            }
            _ => format!(
                "the model {} is not a folder here, and the Hub answered {}; check the spelling, \
                 or if it is private or gated, {token_mend}",
                self.repo,
                response.status()
            ),
        }))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn web_address(text: &str) -> Option<Uri> {
    let address: Uri = text.parse().ok()?;
    (matches!(address.scheme_str(), Some("http" | "https")) && address.host().is_some())
        .then_some(address)
}

fn origin(address: &Uri) -> (Option<&str>, Option<&str>, Option<u16>) {
    (address.scheme_str(), address.host(), address.port_u16())
}

/// Where `location` leads from `here`, unless that leaves HTTPS.
fn redirect(here: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (here.scheme_str()?, here.authority()?);
    let next = if location.starts_with("//") {
        web_address(&format!("{scheme}:{location}"))?
    } else if location.starts_with('/') {
        web_address(&format!("{scheme}://{authority}{location}"))?
    } else {
        web_address(location)?
    };
    (scheme == "http" || next.scheme_str() == Some("https")).then_some(next)
}

/// ureq's own reading of the variables would go around a proxy that it cannot use.
fn proxy_for(endpoint: &Uri, settings: &Settings) -> Result<Option<Proxy>> {
    let Some(address) = &settings.proxy else { return Ok(None) };
    // The address may hold a password, so the message leaves it out.
    let unusable = || {
        Error::Input(
            "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used; name an HTTP \
             proxy, as http://host:port"
                .into(),
        )
    };
    let parsed = Proxy::new(address).map_err(|_| unusable())?;
    let mut builder = Proxy::builder(parsed.protocol()).host(parsed.host()).port(parsed.port());
    if let Some(username) = parsed.username() {
        builder = builder.username(username).password(parsed.password().unwrap_or_default());
    }
    for host in settings.no_proxy.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        // As in curl and Python, a name covers both itself and its subdomains.
        let domain = host.trim_start_matches('.');
        builder = builder.no_proxy(domain).no_proxy(&format!(".{domain}"));
    }
    let proxy = builder.build().map_err(|_| unusable())?;
    match proxy.protocol() {
        ProxyProtocol::Http | ProxyProtocol::Https => Ok(Some(proxy)),
        _ if proxy.is_no_proxy(endpoint) => Ok(None),
        _ => Err(unusable()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_never_leave_https() {
        let here = web_address("https://hub.example/a/b").unwrap();
        let follow = |location| redirect(&here, location).map(|next| next.to_string());
        assert_eq!(follow("/c?d").unwrap(), "https://hub.example/c?d");
        assert_eq!(follow("//store.example/c").unwrap(), "https://store.example/c");
        assert_eq!(follow("http://hub.example/c"), None);
        assert_eq!(follow("ftp://hub.example/c"), None);
    }
}
