//! Defaults for blocking HTTP clients.

mod proxy;

use std::time::Duration;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

pub use self::proxy::ProxySettings;

/// The platform's root certificates, and no proxy, redirects, connection pool or timeouts. No status is an error.
pub fn create_config_builder() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("metainfer/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        // `ProxySettings` selects the proxy per URL.
        .proxy(None)
        // A redirect could forward credentials to another host, or repeat a request that is not idempotent.
        .max_redirects(0)
        // A pooled connection that the server has closed is indistinguishable from a lost response.
        .max_idle_connections(0)
}

/// Limits `timeout` so that adding it to an `Instant` cannot overflow.
pub fn clamp_timeout(timeout: Duration) -> Duration {
    timeout.min(Duration::from_secs(u32::MAX.into()))
}
