//! Chooses the proxy for a URL from the environment variables, as curl does.

use std::net::IpAddr;

use ureq::Proxy;
use ureq::http::Uri;

/// The name of a variable that is set, and its value, which may hold a password.
type Variable = (&'static str, String);

#[derive(Clone, Default)]
pub struct ProxySettings {
    http: Option<Variable>,
    https: Option<Variable>,
    no_proxy: String,
}

impl ProxySettings {
    pub fn from_variables(get_variable: impl Fn(&str) -> Option<String>) -> Self {
        let find_first = |names: &[&'static str]| {
            let variables = names.iter().filter_map(|&name| Some((name, get_variable(name)?.trim().to_owned())));
            // Under CGI, a request's `Proxy` header sets HTTP_PROXY.
            variables
                .filter(|(name, _)| *name != "HTTP_PROXY" || get_variable("REQUEST_METHOD").is_none())
                .find(|(_, value)| !value.is_empty())
        };
        Self {
            http: find_first(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
            https: find_first(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
            no_proxy: find_first(&["no_proxy", "NO_PROXY"]).map(|(_, value)| value.to_lowercase()).unwrap_or_default(),
        }
    }

    /// `None` is a direct connection. An invalid proxy is an error, so that it is never bypassed silently.
    pub fn select_proxy(&self, uri: &Uri) -> Result<Option<Proxy>, String> {
        let variable = if uri.scheme_str() == Some("https") { &self.https } else { &self.http };
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.').to_lowercase();
        let is_exempt = self.no_proxy.split([',', ' ', '\t']).any(|pattern| matches_host(pattern, &host));
        let Some((name, url)) = variable.as_ref().filter(|_| !is_exempt) else { return Ok(None) };
        let describe_error =
            |_| format!("{name} is not the URL of an http, https, socks4, socks4a, socks5 or socks5h proxy");
        Proxy::new(url).map(Some).map_err(describe_error)
    }
}

/// `pattern` is `*`, a domain that includes its subdomains, an IP address or a CIDR block.
fn matches_host(pattern: &str, host: &str) -> bool {
    if pattern == "*" {
        return true;
    }
    let Ok(address) = host.parse::<IpAddr>() else {
        let domain = pattern.trim_start_matches("*.").trim_matches('.');
        return !domain.is_empty()
            && host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    };
    let (network, prefix_length) =
        pattern.split_once('/').map_or((pattern, None), |(network, length)| (network, Some(length)));
    let (common_bit_count, width) = match (address, network.trim_matches(['[', ']']).parse()) {
        (IpAddr::V4(address), Ok(IpAddr::V4(network))) => ((address.to_bits() ^ network.to_bits()).leading_zeros(), 32),
        (IpAddr::V6(address), Ok(IpAddr::V6(network))) => {
            ((address.to_bits() ^ network.to_bits()).leading_zeros(), 128)
        }
        _ => return false,
    };
    prefix_length.map_or(Ok(width), str::parse).is_ok_and(|length| common_bit_count >= length)
}
