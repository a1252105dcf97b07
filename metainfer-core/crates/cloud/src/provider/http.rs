//! One HTTP request to a provider, never retried, and whether it may have taken effect if it failed.

use std::fmt;
use std::net::IpAddr;
use std::sync::OnceLock;
use std::time::Duration;

use metainfer_util::http::{ProxySettings, clamp_timeout, create_config_builder};
use serde_json::Value;
use tracing::{Dispatch, dispatcher};
use ureq::http::{self, Uri};
use ureq::{Agent, Proxy, SendBody};

use super::secrets::{self, Secrets};
use super::{Error, ErrorKind, Password};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// An API request. A mutating one always has a body.
pub(super) struct ApiRequest<'a> {
    /// The name used in error messages.
    pub(super) name: &'a str,
    pub(super) is_mutating: bool,
    pub(super) path: &'a str,
    pub(super) headers: &'a [(&'a str, &'a str)],
    /// Empty for a GET.
    pub(super) body: &'a str,
    /// A per-request secret to redact from errors.
    pub(super) signature: &'a str,
}

/// An error response in the provider's format.
pub(super) struct Rejection {
    /// `None` if the request may have taken effect.
    pub(super) kind: Option<ErrorKind>,
    pub(super) code: String,
    pub(super) message: String,
}

#[derive(Default)]
pub(super) struct Client {
    provider_name: &'static str,
    base_url: String,
    is_loopback: bool,
    proxy: ProxySettings,
    timeout: Duration,
    /// Created lazily, and reset when a setting above changes.
    agent: OnceLock<Agent>,
    pub(super) secrets: Secrets,
}

impl Client {
    /// `keys` are redacted from every error.
    pub(super) fn new(provider_name: &'static str, base_url: &str, keys: &[&Password]) -> Self {
        let client = Self { provider_name, base_url: base_url.into(), timeout: DEFAULT_TIMEOUT, ..Self::default() };
        keys.iter().for_each(|key| client.secrets.add(key.expose()));
        client
    }

    fn create_agent(&self, proxy: Option<Proxy>) -> Agent {
        let builder = create_config_builder().proxy(proxy).timeout_connect(Some(CONNECT_TIMEOUT));
        builder.timeout_global(Some(self.timeout)).build().new_agent()
    }

    /// Reads the standard proxy variables, and the base URL from `base_variable`.
    pub(super) fn read_env(&mut self, base_variable: &str) -> Result<(), Error> {
        (self.proxy, self.agent) = (ProxySettings::from_variables(|name| std::env::var(name).ok()), OnceLock::new());
        let Some(url) = secrets::read_variable(base_variable) else { return Ok(()) };
        self.set_base_url(&url).map_err(|error| Error::new(error.kind, format!("{base_variable}: {error}")))
    }

    pub(super) fn set_base_url(&mut self, url: &str) -> Result<(), Error> {
        // The URL is not quoted, since it may contain a password.
        let invalid =
            |reason| Err(Error::new(ErrorKind::Invalid, format!("{}'s base URL must {reason}", self.provider_name)));
        let url = url.trim().trim_end_matches('/');
        let uri = url.parse::<Uri>().unwrap_or_default();
        let (Some(scheme @ ("http" | "https")), Some(host)) = (uri.scheme_str(), uri.host()) else {
            return invalid("be an address that starts with https://");
        };
        if url.contains(['@', '?', '#']) {
            return invalid("have no user, password, query or fragment");
        }
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        let is_loopback = host == "localhost" || address.is_ok_and(|address| address.is_loopback());
        if scheme == "http" && !is_loopback {
            return invalid("use https unless its host is loopback, since requests carry keys and passwords");
        }
        (self.base_url, self.is_loopback, self.agent) = (url.into(), is_loopback, OnceLock::new());
        Ok(())
    }

    pub(super) fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = clamp_timeout(timeout);
        self.agent = OnceLock::new();
    }

    /// Sends the request once. `classify` returns `None` for JSON that is not in the provider's format.
    pub(super) fn send(
        &self,
        call: &ApiRequest,
        classify: impl Fn(&Value) -> Option<Result<(), Rejection>>,
    ) -> Result<Value, Error> {
        let base_uri = self.base_url.parse().unwrap_or_default();
        let proxy = if self.is_loopback { Ok(None) } else { self.proxy.select_proxy(&base_uri) };
        let proxy = proxy.map_err(|reason| self.create_error(call.name, ErrorKind::Invalid, &reason))?;
        let agent = self.agent.get_or_init(|| self.create_agent(proxy));
        let mut unsent = call.body.as_bytes();
        // At the trace level ureq logs every byte sent and received, keys and passwords among them.
        let exchanged = dispatcher::with_default(&Dispatch::none(), || self.exchange(agent, call, &mut unsent));
        let (status, body) = exchanged.map_err(|error| {
            // The body is read only after connecting, and without it the provider cannot act.
            let kind = (unsent.len() == call.body.len()).then_some(ErrorKind::Unavailable);
            self.create_redacted_error(call, kind, &format!("no reply ({error})"))
        })?;
        tracing::debug!("{} {}: HTTP {status}", self.provider_name, call.name);
        let response = serde_json::from_slice(&body).unwrap_or(Value::Null);
        self.secrets.add_passwords_in(&response);
        let kind_by_status = match status {
            401 | 403 => Some(ErrorKind::BadKey),
            429 => Some(ErrorKind::Unavailable),
            400 | 404..=407 | 410..=422 => Some(ErrorKind::Refused),
            _ => None,
        };
        let (kind, cause) = match classify(&response) {
            Some(Ok(())) if (200..300).contains(&status) => return Ok(response),
            Some(Ok(())) => (None, format!("success, but with HTTP {status}")),
            Some(Err(Rejection { kind, code, message })) => {
                (kind.or(kind_by_status), format!("code {code}: {message}"))
            }
            // The body is not quoted, since it may contain a password that `secrets` does not know yet.
            None => (kind_by_status, format!("HTTP {status}, with a body that is not in the API's format")),
        };
        Err(self.create_redacted_error(call, kind, &cause))
    }

    fn exchange(&self, agent: &Agent, call: &ApiRequest, unsent: &mut &[u8]) -> Result<(u16, Vec<u8>), ureq::Error> {
        let request = http::Request::builder().uri(format!("{}{}", self.base_url, call.path));
        let request = call.headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let mut response = match unsent.len() {
            0 => agent.run(request.body(())?)?,
            length => {
                let request = request.method("POST").header("content-length", length);
                agent.run(request.body(SendBody::from_reader(unsent))?)?
            }
        };
        Ok((response.status().as_u16(), response.body_mut().read_to_vec()?))
    }

    fn create_redacted_error(&self, call: &ApiRequest, kind: Option<ErrorKind>, cause: &str) -> Error {
        let kind = kind.unwrap_or(if call.is_mutating { ErrorKind::Lost } else { ErrorKind::Unavailable });
        self.create_error(call.name, kind, &self.secrets.redact_excerpt(cause, call.signature))
    }

    /// Providers respond in Chinese, so the message also describes `kind`.
    pub(super) fn create_error(&self, call: &str, kind: ErrorKind, cause: &str) -> Error {
        let description = match kind {
            ErrorKind::NoStock => "found no GPU in stock",
            ErrorKind::Arrears => "needs the account topped up or its orders paid",
            ErrorKind::InstanceLimit => "is over the account's quota",
            ErrorKind::BadKey => "does not accept the key",
            ErrorKind::MissingImage => "cannot use the image",
            ErrorKind::NotFound => "found no such instance",
            ErrorKind::WrongState => "is not allowed in the instance's current state",
            ErrorKind::Invalid => "was not sent",
            ErrorKind::Refused => "was refused",
            ErrorKind::Unavailable => "failed",
            ErrorKind::Lost => "may or may not have happened",
        };
        Error::new(kind, format!("{} {call} {description}: {cause}", self.provider_name))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("base", &self.base_url).field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
