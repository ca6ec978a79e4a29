//! Where a request may go: addresses, redirects and proxies.

use ureq::http::Uri;
use ureq::{Proxy, ProxyProtocol};

use super::settings::Settings;
use crate::{Error, Result};

pub(super) fn web_address(text: &str) -> Option<Uri> {
    let address: Uri = text.parse().ok()?;
    (matches!(address.scheme_str(), Some("http" | "https")) && address.host().is_some())
        .then_some(address)
}

pub(super) fn is_same_origin(a: &Uri, b: &Uri) -> bool {
    a.scheme_str() == b.scheme_str() && a.host() == b.host() && a.port_u16() == b.port_u16()
}

/// Where `location` leads from `here`, unless that leaves HTTPS.
pub(super) fn redirect(here: &Uri, location: &str) -> Option<Uri> {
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
pub(super) fn proxy_for(endpoint: &Uri, settings: &Settings) -> Result<Option<Proxy>> {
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
