//! Access control: requires the API key or, without one, rejects cross-origin browser requests.

use std::net::{IpAddr, SocketAddr};

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::options::ANY_ORIGIN;
use crate::protocol::error::{ApiError, create_excerpt};
use crate::{ApiKey, ServerError, ServerOptions};

const X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");

#[cfg_attr(test, derive(Debug))]
pub(crate) enum Access {
    /// The key's digest, so that comparison time does not leak its length.
    Key([u8; 32]),
    /// `check_host` is off on an address that other machines reach, by names that we cannot know.
    Keyless { check_host: bool, allowed_hosts: Vec<String>, origins: Vec<String> },
}

impl Access {
    pub(crate) fn new(options: &ServerOptions, address: SocketAddr) -> Result<Self, ServerError> {
        if let Some(key) = &options.api_key {
            if !key.is_sendable() {
                let reason =
                    "must be one or more ASCII characters with no spaces, as it travels in a header".to_owned();
                return Err(ServerError::Invalid { option: "the API key", why: reason });
            }
            return Ok(Self::Key(Sha256::digest(key.secret()).into()));
        }
        let loopback = address.ip().to_canonical().is_loopback();
        if !loopback && !options.allow_keyless {
            return Err(ServerError::KeyRequired { address });
        }
        let allowed_hosts = options.allowed_hosts.iter().map(|host| {
            host_name(strip_scheme(host.trim()).trim_end_matches('/')).ok_or_else(|| ServerError::Invalid {
                option: "the allowed host",
                why: format!("`{host}` is not a host name such as `llm.example.com`"),
            })
        });
        if options.cors.iter().any(|origin| origin == ANY_ORIGIN) {
            tracing::warn!("CORS admits every origin and there is no key, so any web page can use this server");
        }
        let (allowed_hosts, origins) = (allowed_hosts.collect::<Result<_, _>>()?, options.cors.clone());
        Ok(Self::Keyless { check_host: loopback, allowed_hosts, origins })
    }

    pub(crate) fn has_key(&self) -> bool {
        matches!(self, Self::Key(_))
    }

    pub(crate) fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        match self {
            Self::Key(digest) => check_key(digest, headers),
            Self::Keyless { check_host, allowed_hosts, origins } => {
                check_origin(*check_host, allowed_hosts, origins, headers)
            }
        }
    }
}

impl ApiKey {
    /// Whether `headers` authenticate with this key.
    #[doc(hidden)]
    pub fn is_in(&self, headers: &HeaderMap) -> bool {
        check_key(&Sha256::digest(self.secret()).into(), headers).is_ok()
    }
}

/// Anthropic's clients send `x-api-key`, and some send both headers with only one of them right.
fn check_key(digest: &[u8; 32], headers: &HeaderMap) -> Result<(), ApiError> {
    let (authorization, plain) =
        (get_header(headers, AUTHORIZATION).unwrap_or_default(), get_header(headers, X_API_KEY));
    let bearer = authorization.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let keys = [bearer.map(|(_, key)| key), plain.as_deref()];
    let message = match keys {
        [None, None] => "this server needs its API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`",
        _ if keys.iter().flatten().any(|key| Sha256::digest(key.trim())[..].ct_eq(digest).into()) => return Ok(()),
        _ => "the API key is wrong",
    };
    Err(ApiError::new(401, "invalid_api_key", message))
}

/// Detects cross-site requests by `Origin`, and DNS rebinding by `Host`.
fn check_origin(
    check_host: bool,
    allowed_hosts: &[String],
    origins: &[String],
    headers: &HeaderMap,
) -> Result<(), ApiError> {
    let reject = |code, header, value: &str| {
        let message = format!(
            "this server has no API key, so it refuses the {header} `{}`: allow that name with --allow-host, or set a key",
            create_excerpt(value)
        );
        Err(ApiError::new(403, code, message))
    };
    let host = get_header(headers, HOST);
    if let Some(host) = host.as_deref().filter(|_| check_host)
        && !host_name(host).is_some_and(|name| is_loopback(&name) || allowed_hosts.contains(&name))
    {
        return reject("host_not_allowed", "Host", host);
    }
    let is_listed = |origin: &String| origins.iter().any(|listed| listed == ANY_ORIGIN || listed == origin);
    if let Some(origin) = get_header(headers, ORIGIN).filter(|origin| !is_listed(origin)) {
        let authority = strip_scheme(&origin);
        let same_origin = host.is_some_and(|host| host.eq_ignore_ascii_case(authority));
        if !same_origin && !host_name(authority).is_some_and(|name| allowed_hosts.contains(&name)) {
            return reject("origin_not_allowed", "Origin", &origin);
        }
    }
    Ok(())
}

/// Checks the first request of a connection whose later requests are relayed unparsed. `head` is its header section.
pub fn check_relayed_request(head: &str) -> Result<(), &'static str> {
    let fields = head.lines().skip(1).filter_map(|line| line.split_once(':'));
    let headers: HeaderMap = fields
        .filter_map(|(name, value)| Some((name.parse::<HeaderName>().ok()?, value.trim().parse().ok()?)))
        .collect();
    // A page could open the connection with a request that has no `Origin`, such as for an image, and then reuse it.
    if headers.get("sec-fetch-site").is_some_and(|site| site != "none" && site != "same-origin") {
        return Err("origin_not_allowed");
    }
    check_origin(true, &[], &[], &headers).map_err(|error| error.code)
}

fn get_header(headers: &HeaderMap, name: HeaderName) -> Option<String> {
    headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

fn strip_scheme(url: &str) -> &str {
    url.split_once("://").map_or(url, |(_, rest)| rest)
}

/// The host of `host[:port]`, in lower case and without an IPv6 address's brackets.
fn host_name(authority: &str) -> Option<String> {
    let parsed: Authority = authority.parse().ok().filter(|_| !authority.contains(['@', '*']))?;
    Some(parsed.host().trim_matches(['[', ']']).to_ascii_lowercase()).filter(|name| !name.is_empty())
}

fn is_loopback(name: &str) -> bool {
    name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(address: &str, change: impl FnOnce(&mut ServerOptions)) -> Result<Access, ServerError> {
        let mut options = ServerOptions::default();
        change(&mut options);
        Access::new(&options, address.parse().unwrap())
    }

    fn is_allowed(access: &Access, headers: &[(HeaderName, &str)]) -> bool {
        access.check(&headers.iter().map(|(name, value)| (name.clone(), value.parse().unwrap())).collect()).is_ok()
    }

    #[test]
    fn only_loopback_is_keyless_by_default() {
        for address in ["127.0.0.1:1", "127.8.0.1:1", "[::1]:1"] {
            assert!(access(address, |_| {}).is_ok(), "{address}");
        }
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            assert!(matches!(access(address, |_| {}), Err(ServerError::KeyRequired { .. })), "{address}");
            assert!(access(address, |options| options.allow_keyless = true).is_ok());
            assert!(access(address, |options| options.api_key = Some(ApiKey::new("k"))).is_ok());
        }
    }

    #[test]
    fn key_is_trimmed_and_must_match_exactly() {
        let keyed = access("0.0.0.0:1", |options| options.api_key = Some(ApiKey::new("\u{feff}secret\r\n"))).unwrap();
        assert!(is_allowed(&keyed, &[(AUTHORIZATION, "bearer secret"), (HOST, "llm.example")]));
        for header in ["Bearer secre", "Bearer secrets", "Bearer ", "Basic secret", "secret"] {
            assert!(!is_allowed(&keyed, &[(AUTHORIZATION, header)]), "{header}");
        }
    }

    #[test]
    fn rejects_unsendable_key_without_leaking_it() {
        for key in ["", " ", "two words", "密钥"] {
            let error = access("127.0.0.1:1", |options| options.api_key = Some(ApiKey::new(key))).unwrap_err();
            assert!(error.to_string().starts_with("the API key must be"), "{error}");
        }
        let options = ServerOptions { api_key: Some(ApiKey::new("secret")), ..ServerOptions::default() };
        assert!(!format!("{options:?}").contains("secret"));
    }

    #[test]
    fn keyless_loopback_server_accepts_only_allowed_hosts() {
        let allowed = vec!["https://Portal.example/".to_owned()];
        let open = access("127.0.0.1:1", |options| options.allowed_hosts = allowed).unwrap();
        for host in ["localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:9", "portal.example:443"] {
            assert!(is_allowed(&open, &[(HOST, host)]), "{host}");
        }
        for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example", "a@localhost", ""] {
            assert!(!is_allowed(&open, &[(HOST, host)]), "{host}");
        }
        for (origin, expected) in [
            ("http://localhost:1", true),
            ("https://portal.example", true),
            ("http://localhost:2", false),
            ("https://other.example", false),
            ("null", false),
        ] {
            assert_eq!(is_allowed(&open, &[(HOST, "localhost:1"), (ORIGIN, origin)]), expected, "{origin}");
        }
    }

    #[test]
    fn keyless_public_server_accepts_any_host_but_rejects_cross_origin() {
        let open = access("0.0.0.0:1", |options| options.allow_keyless = true).unwrap();
        assert!(is_allowed(&open, &[(HOST, "gpu-7:8000")]));
        assert!(!is_allowed(&open, &[(HOST, "gpu-7:8000"), (ORIGIN, "https://other.example")]));
    }
}
