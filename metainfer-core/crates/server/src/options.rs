//! Server options: listen address, access control and resource limits.

use std::fmt;
use std::time::Duration;

use hyper::Uri;

use crate::policy::SystemPolicy;
use crate::protocol::error::create_excerpt;

/// The secret that clients send as `Authorization: Bearer KEY` or `x-api-key: KEY`. `Debug` does not show it.
#[derive(Clone)]
pub struct ApiKey(String);

impl ApiKey {
    /// Trims whitespace and a byte order mark from `key`.
    pub fn new(key: &str) -> Self {
        Self(key.trim_start_matches('\u{feff}').trim().to_owned())
    }

    #[doc(hidden)]
    pub fn secret(&self) -> &str {
        &self.0
    }

    /// Redacts this key, which must not be empty, from `text`.
    #[doc(hidden)]
    pub fn hidden_in(&self, text: &str) -> String {
        text.replace(&self.0, "[key]")
    }

    /// Whether the key is valid in an HTTP header.
    #[doc(hidden)]
    pub fn is_sendable(&self) -> bool {
        !self.0.is_empty() && self.0.bytes().all(|byte| byte.is_ascii_graphic())
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("ApiKey(hidden)")
    }
}

/// The settings of a server, whichever models are behind it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// The address or name to listen on. Anything but loopback needs `api_key` or `allow_keyless`.
    pub host: String,
    /// The port to listen on; 0 takes any free one.
    pub port: u16,
    /// The key that clients must send.
    pub api_key: Option<ApiKey>,
    /// Serve other machines without a key.
    pub allow_keyless: bool,
    /// Host names that a keyless server also accepts in `Host` and `Origin`, on any port.
    pub allowed_hosts: Vec<String>,
    /// The origins of the web pages that may call the server, or `*` for all. Empty sends no CORS header.
    pub cors: Vec<String>,
    /// How clients' system messages are handled.
    pub system: SystemPolicy,
    /// The system message of the policies `Replace` and `Prepend`.
    pub system_prompt: Option<String>,
    /// Stop strings that are added to each request's own.
    pub stop: Vec<String>,
    /// The maximum tokens per response, which caps the request's `max_tokens`.
    pub max_output_tokens: Option<usize>,
    /// The largest request body.
    pub max_body_bytes: usize,
    /// The memory that all bodies may take together, parsed forms included. It is at least four of the largest.
    pub max_buffered_bytes: usize,
    /// Connections open at once. One more gets a 503.
    pub max_connections: usize,
    /// How long a connection may take to send a request's headers, or stay idle between requests.
    pub header_timeout: Duration,
    /// How long a request may take to send its body, and how long a client may stop reading its reply.
    pub body_timeout: Duration,
    /// The idle interval after which a stream gets a keep-alive comment.
    pub heartbeat: Duration,
    /// How long running requests may go on after shutdown begins.
    pub shutdown_grace: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".to_owned(),
            port: 8000,
            api_key: None,
            allow_keyless: false,
            allowed_hosts: Vec::new(),
            cors: Vec::new(),
            system: SystemPolicy::Keep,
            system_prompt: None,
            stop: Vec::new(),
            max_output_tokens: None,
            max_body_bytes: 8 << 20,
            max_buffered_bytes: 512 << 20,
            max_connections: 2048,
            header_timeout: Duration::from_secs(30),
            body_timeout: Duration::from_secs(60),
            heartbeat: Duration::from_secs(15),
            shutdown_grace: Duration::from_secs(120),
        }
    }
}

impl ServerOptions {
    /// The defaults, with the key in `METAINFER_API_KEY` if that is set and not empty.
    pub fn from_env() -> Self {
        // A key that is not Unicode must fail at `bind`, not leave the server open.
        let key = std::env::var_os("METAINFER_API_KEY").filter(|key| !key.is_empty());
        Self { api_key: key.map(|key| ApiKey::new(&key.to_string_lossy())), ..Self::default() }
    }
}

pub(crate) const ANY_ORIGIN: &str = "*";

#[derive(Debug, thiserror::Error)]
#[error("`{}` is neither `*` nor an origin such as `https://portal.example.com`", create_excerpt(origin))]
pub(crate) struct InvalidOrigin {
    origin: String,
}

/// `text` as a browser writes it in `Origin`.
pub(crate) fn normalize_origin(text: &str) -> Result<String, InvalidOrigin> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    if origin == ANY_ORIGIN {
        return Ok(origin);
    }
    let uri = origin.parse::<Uri>().ok().filter(|_| origin.is_ascii() && !origin.contains(['*', '@', '?', '#']));
    match uri.as_ref().filter(|uri| matches!(uri.path(), "" | "/")).and_then(Uri::scheme_str) {
        Some("http") => Ok(origin.trim_end_matches(":80").to_owned()),
        Some("https") => Ok(origin.trim_end_matches(":443").to_owned()),
        Some(_) => Ok(origin.clone()),
        None => Err(InvalidOrigin { origin: text.to_owned() }),
    }
}
