//! Download options, and the environment variables that they share with the sources' own tools.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use metainfer_model::ModelError;
use metainfer_util::backoff::compute_delay;
use metainfer_util::http::ProxySettings;
use metainfer_util::secrets::remove_userinfo;
use ureq::http::Uri;

use super::error::create_not_found_error;
use super::rate_limit::RateLimitState;

/// How models named by a Hugging Face id or by an object store's URL are downloaded.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubOptions {
    /// The address of the hub or of a mirror.
    pub endpoint: String,
    /// The access token for private and gated models. It is sent to the endpoint's host only.
    pub token: Option<String>,
    /// The token saved by `hf auth login`. It replaces a missing `token` on huggingface.co, and is sent to no other
    /// host.
    pub(crate) saved_token: Option<String>,
    /// The cache directory, shared with Python. `None` is `.cache/huggingface/hub` in the user's home directory.
    pub cache: Option<PathBuf>,
    /// Use only what the cache holds.
    pub offline: bool,
    /// How `cos://` URLs are reached.
    pub cos: StoreOptions,
    /// How `s3://` URLs are reached.
    pub s3: StoreOptions,
    /// How many requests run at once, from 1 to 64.
    pub connections: usize,
    pub(crate) proxy: ProxySettings,
    #[doc(hidden)]
    pub rate_limit: RateLimitState,
    /// The timeout of metadata (HEAD) requests.
    pub(crate) lookup_timeout: Duration,
    /// The idle timeout of downloads.
    pub(crate) download_timeout: Duration,
    /// The delay before the first retry. It doubles with each retry.
    pub(crate) initial_retry_delay: Duration,
}

impl Default for HubOptions {
    fn default() -> Self {
        Self {
            endpoint: "https://huggingface.co".into(),
            token: None,
            saved_token: None,
            cache: None,
            offline: false,
            cos: StoreOptions::default(),
            s3: StoreOptions::default(),
            connections: 8,
            proxy: ProxySettings::default(),
            rate_limit: RateLimitState::default(),
            lookup_timeout: Duration::from_secs(10),
            download_timeout: Duration::from_secs(30),
            initial_retry_delay: Duration::from_millis(250),
        }
    }
}

impl fmt::Debug for HubOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("HubOptions")
            .field("endpoint", &self.get_redacted_endpoint())
            .field("token", &self.token.as_ref().map(|_| "(hidden)"))
            .field("cache", &self.cache)
            .field("offline", &self.offline)
            .field("cos", &self.cos)
            .field("s3", &self.s3)
            .field("connections", &self.connections)
            .finish_non_exhaustive()
    }
}

/// Connection settings for one kind of object store. Without keys, requests are unsigned, which suits a public bucket.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct StoreOptions {
    /// The endpoint, without the bucket. `None` is the provider's default endpoint for the region.
    pub endpoint: Option<String>,
    /// The bucket's region, such as `ap-guangzhou`.
    pub region: Option<String>,
    /// The access key's id, which COS calls `SecretId`.
    pub key_id: Option<String>,
    /// The access key's secret. It is never sent or stored.
    pub secret: Option<String>,
    /// The token that comes with a temporary key.
    pub session_token: Option<String>,
}

impl fmt::Debug for StoreOptions {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("StoreOptions")
            .field("endpoint", &self.endpoint.as_deref().map(redact_endpoint))
            .field("region", &self.region)
            .field("key", &self.key_id.as_ref().map(|_| "(hidden)"))
            .finish_non_exhaustive()
    }
}

impl HubOptions {
    /// Reads `HF_ENDPOINT`, `HF_TOKEN` (or else, for huggingface.co only, the token that `hf auth login` saved),
    /// `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE`, `HF_HUB_ETAG_TIMEOUT`, `HF_HUB_DOWNLOAD_TIMEOUT` and the proxy
    /// variables. For COS it reads `COS_SECRET_ID`, `COS_SECRET_KEY`, `COS_SESSION_TOKEN`, `COS_REGION` and
    /// `COS_ENDPOINT`, and for S3 `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY`, `AWS_SESSION_TOKEN`, `AWS_REGION` and
    /// `AWS_ENDPOINT_URL`.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var_os(name), std::env::home_dir())
    }

    pub(super) fn from_variables(variable: impl Fn(&str) -> Option<OsString>, user_home: Option<PathBuf>) -> Self {
        let trimmed =
            |text: &str| Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty());
        let text = |name: &str| trimmed(variable(name)?.to_str()?);
        let path = |name: &str| metainfer_util::home::path_in(variable(name).as_ref(), user_home.as_deref());
        let seconds =
            |name: &str| text(name)?.parse::<u64>().ok().map(|seconds| Duration::from_secs(seconds.clamp(1, 86_400)));

        let cache_home = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(cache_home?.join("huggingface")));
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?;
            trimmed(&std::fs::read_to_string(file).ok()?)
        };
        let is_truthy = |value: Option<String>| {
            value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
        };
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        // All parts of a credential come from variables with the same prefix.
        let prefix = if text("COS_SECRET_ID").or(text("COS_SECRET_KEY")).is_some() { "COS" } else { "TENCENTCLOUD" };
        let cos = StoreOptions {
            endpoint: text("COS_ENDPOINT"),
            region: text("COS_REGION").or_else(|| text("TENCENTCLOUD_REGION")),
            key_id: text(&format!("{prefix}_SECRET_ID")),
            secret: text(&format!("{prefix}_SECRET_KEY")),
            session_token: text(&format!("{prefix}_SESSION_TOKEN")),
        };
        let s3 = StoreOptions {
            endpoint: text("AWS_ENDPOINT_URL_S3").or_else(|| text("AWS_ENDPOINT_URL")),
            region: text("AWS_REGION").or_else(|| text("AWS_DEFAULT_REGION")),
            key_id: text("AWS_ACCESS_KEY_ID"),
            secret: text("AWS_SECRET_ACCESS_KEY"),
            session_token: text("AWS_SESSION_TOKEN"),
        };
        let default = Self::default();
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or(default.endpoint),
            token: text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")),
            saved_token: saved_token().filter(|_| !is_truthy(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"))),
            cache: cache.or_else(|| Some(home.as_ref()?.join("hub"))),
            offline: is_truthy(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            proxy: ProxySettings::from_variables(text),
            cos,
            s3,
            lookup_timeout: seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(default.lookup_timeout),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(default.download_timeout),
            ..Self::default()
        }
    }

    /// The token to send to the endpoint.
    pub(crate) fn get_endpoint_token(&self) -> Option<&str> {
        let is_hub = self.endpoint.parse::<Uri>().is_ok_and(|uri| {
            let is_hub_host = uri.host().is_some_and(|host| host.eq_ignore_ascii_case("huggingface.co"));
            is_hub_host && uri.scheme_str() == Some("https") && uri.port_u16().is_none_or(|port| port == 443)
        });
        self.token.as_deref().or(self.saved_token.as_deref().filter(|_| is_hub))
    }

    /// Keeps a Python child from sending the saved token to a mirror, as `huggingface_hub` would.
    #[doc(hidden)]
    pub fn list_child_variables(&self) -> Vec<(&'static str, String)> {
        let is_token_withheld = self.saved_token.is_some() && self.get_endpoint_token().is_none();
        is_token_withheld.then(|| ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1".to_owned())).into_iter().collect()
    }

    pub(super) fn get_cache_directory(&self, model: &str) -> Result<PathBuf, ModelError> {
        let directory = self.cache.clone().or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface/hub")));
        directory
            .ok_or_else(|| create_not_found_error(model, "there is no cache directory to download to; set HF_HOME"))
    }

    pub(super) fn get_connection_count(&self) -> usize {
        self.connections.clamp(1, 64)
    }

    pub(super) fn sleep_before_retry(&self, retry_count: u32) {
        std::thread::sleep(compute_delay(self.initial_retry_delay, Duration::MAX, retry_count));
    }

    pub(super) fn get_redacted_endpoint(&self) -> String {
        redact_endpoint(&self.endpoint)
    }
}

/// Removes the credentials that a private mirror's URL may contain.
fn redact_endpoint(endpoint: &str) -> String {
    remove_userinfo(endpoint.trim_end_matches('/'))
}
