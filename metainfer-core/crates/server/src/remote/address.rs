//! Lenient parsing of server addresses.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use unicode_normalization::UnicodeNormalization;

use crate::protocol::error::create_excerpt;
use crate::protocol::paths;

/// The default port of `metainfer serve`.
const DEFAULT_PORT: u16 = 8000;
const MAX_ADDRESS_LENGTH: usize = 2048;

/// A server's address. Displayed as a URL without `/v1`.
///
/// A text with no port means 443 for HTTPS, 80 for an `http://` URL and 8000 for a bare host.
///
/// ```
/// # mod metainfer_core { pub(crate) use metainfer_server as server; }
/// use metainfer_core::server::endpoint::Address;
///
/// let address: Address = " ｈｔｔｐ：／／１９２。０。２。７ ： 6006/v1/ ".parse().unwrap();
/// assert_eq!(address.to_string(), "http://192.0.2.7:6006");
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    secure: bool,
    host: String,
    port: u16,
    prefix: String,
}

/// An address parse error. It never quotes a part that may be a password or a token.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct AddressError(String);

fn reject<T>(reason: impl Into<String>) -> Result<T, AddressError> {
    Err(AddressError(reason.into()))
}

impl Address {
    /// Reads the three fields of a form. `port` and `scheme` may be empty, and count only where `host` has none.
    #[doc(hidden)]
    pub fn from_form(host: &str, port: &str, scheme: &str) -> Result<Self, AddressError> {
        let (text, port, scheme) = (normalize(host)?, normalize(port)?, normalize(scheme)?);
        if text.contains(['@', '?', '#']) {
            return reject("an address cannot hold a user, a password, a query or a fragment (`@`, `?` or `#`)");
        }
        let (own_scheme, rest) = text.split_once("://").map_or((None, &*text), |(scheme, rest)| (Some(scheme), rest));
        let secure = match own_scheme.unwrap_or(scheme.trim_end_matches([':', '/'])).to_ascii_lowercase().as_str() {
            "https" => true,
            "http" | "" => false,
            other => return reject(format!("the scheme must be http or https, not {}", quote_excerpt(other))),
        };
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (host, own_port) = split_port(authority)?;
        let port = match own_port.unwrap_or(&port) {
            "" if secure => 443,
            "" if own_scheme.is_some() => 80,
            "" => DEFAULT_PORT,
            port => match port.parse() {
                Ok(number @ 1..) => number,
                _ => return reject(format!("the port must be a number from 1 to 65535, not {}", quote_excerpt(port))),
            },
        };
        Ok(Self { secure, host, port, prefix: parse_prefix(path)? })
    }

    #[doc(hidden)]
    pub fn loopback(port: u16) -> Self {
        Self { secure: false, host: Ipv4Addr::LOCALHOST.to_string(), port, prefix: String::new() }
    }

    /// `http` or `https`.
    pub fn scheme(&self) -> &'static str {
        if self.secure { "https" } else { "http" }
    }

    /// In lower case. An IPv6 address has its brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port, also where it is the scheme's own.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The reverse proxy's path prefix before `/v1`: empty, or without a trailing slash.
    pub(crate) fn prefix(&self) -> &str {
        &self.prefix
    }

    pub(crate) fn origin(&self) -> String {
        format!("{}://{}:{}", self.scheme(), self.host, self.port)
    }

    /// For the `Host` header, which some proxies match only without the scheme's own port.
    pub(crate) fn authority(&self) -> String {
        match (self.secure, self.port) {
            (true, 443) | (false, 80) => self.host.clone(),
            _ => format!("{}:{}", self.host, self.port),
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        Self::from_form(text, "", "")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.origin(), self.prefix)
    }
}

/// Normalizes characters introduced by input methods and chat clients.
fn normalize(text: &str) -> Result<String, AddressError> {
    if text.len() > MAX_ADDRESS_LENGTH {
        return reject(format!("an address cannot be longer than {MAX_ADDRESS_LENGTH} bytes"));
    }
    let visible =
        text.nfkc().filter(|character| !matches!(character, '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}'));
    let text = visible.collect::<String>().replace('。', ".");
    let text = text
        .trim_matches(|character: char| character.is_whitespace() || "\"'`<>“”‘’「」【】(),;、.".contains(character));
    // Removes only spaces next to punctuation. Otherwise `10.0.0.1 80` would become another host.
    let mut normalized = String::new();
    for word in text.split_whitespace() {
        if !normalized.is_empty() && !normalized.ends_with([':', '.', '/']) && !word.starts_with([':', '.', '/']) {
            normalized.push(' ');
        }
        normalized.push_str(word);
    }
    Ok(normalized)
}

fn split_port(authority: &str) -> Result<(String, Option<&str>), AddressError> {
    if let Some(host) = parse_ipv6(authority) {
        return Ok((host, None));
    }
    let (host, port) = authority.rsplit_once([':', ' ']).unwrap_or((authority, ""));
    let port = Some(port).filter(|port| !port.is_empty());
    if let Some(host) = parse_ipv6(host).filter(|_| host.starts_with('[')) {
        return Ok((host, port));
    }
    let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
    if host.is_empty() {
        return reject("the address has no host");
    }
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    if !host.split('.').all(is_label) || host.len() > 253 || host.starts_with('-') {
        return reject(format!("{} is not a host name or an IP address", quote_excerpt(&host)));
    }
    // Resolvers read `10.1` as 10.0.0.1 and `010` as octal, which nobody who pastes them means.
    let ends_in_number = host.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    if ends_in_number && host.parse::<Ipv4Addr>().is_err() {
        return reject(format!("{} is not an IP address, which has four numbers from 0 to 255", quote_excerpt(&host)));
    }
    Ok((host, port))
}

fn parse_ipv6(text: &str) -> Option<String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    bare.parse::<Ipv6Addr>().ok().map(|address| format!("[{address}]"))
}

/// People paste a base URL, or the URL of a route. Any other `v1` is a proxy's own, as in Kubernetes.
fn parse_prefix(path: &str) -> Result<String, AddressError> {
    let mut segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    let is_plain = path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%:=+".contains(&byte));
    if !is_plain || segments.iter().any(|segment| segment.ends_with('.')) {
        return reject(
            "the address's path may have only letters, digits and `-._~%:=+`, and no part that ends in a dot",
        );
    }
    while let Some(api) = segments.iter().rposition(|segment| *segment == "v1")
        && (api + 1 == segments.len() || paths::ALL.contains(&format!("/{}", segments[api..].join("/")).as_str()))
    {
        segments.truncate(api);
    }
    Ok(segments.iter().flat_map(|segment| ["/", segment]).collect())
}

fn quote_excerpt(text: &str) -> String {
    format!("{:?}", create_excerpt(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(host: &str, port: &str, scheme: &str) -> String {
        Address::from_form(host, port, scheme).map_or_else(|error| error.to_string(), |address| address.to_string())
    }

    #[test]
    fn normalizes_host_text() {
        for host_text in [
            "192.0.2.7:6006",
            "  192.0.2.7 6006\r\n",
            "\u{feff}HTTP://192.0.2.7:6006/",
            "http：／／１９２．０．２．７：６００６",
            "“192。0。2。7 ： 6006”，",
            "\u{3000}http:// 192.0.2.7\u{200b}:6006/v1/chat/completions。",
        ] {
            assert_eq!(read(host_text, "", ""), "http://192.0.2.7:6006", "{host_text}");
        }
    }

    #[test]
    fn port_and_scheme_fields_are_defaults() {
        for (host, port, scheme, expected) in [
            ("GPU.example", "", "", "http://gpu.example:8000"),
            ("gpu.example", " ６００６ ", "HTTPS://", "https://gpu.example:6006"),
            ("gpu.example", "", "https", "https://gpu.example:443"),
            ("http://gpu.example", "", "https", "http://gpu.example:80"),
            ("https://gpu.example:8443/proxy/7/v1", "8000", "http", "https://gpu.example:8443/proxy/7"),
            ("gpu.example/api/v1/pods/a/proxy", "", "", "http://gpu.example:8000/api/v1/pods/a/proxy"),
            ("::1", "9", "", "http://[::1]:9"),
            ("[2001:DB8::1]:9", "", "", "http://[2001:db8::1]:9"),
        ] {
            assert_eq!(read(host, port, scheme), expected);
        }
    }

    #[test]
    fn rejects_invalid_address_with_reason() {
        for (host, cause) in [
            (" ", "no host"),
            ("ftp://gpu.example", "http or https"),
            ("gpu.example:0", "1 to 65535"),
            ("gpu.example:65536", "1 to 65535"),
            ("192.0.2", "four numbers"),
            ("192.0.2.256", "four numbers"),
            ("a; b c", "not a host name"),
            ("gpu.example/a b", "path"),
            ("http://root:hunter2@gpu.example", "password"),
            ("gpu.example/?token=hunter2", "query"),
        ] {
            let error = host.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{host}: {error}");
        }
    }

    #[test]
    fn accepted_address_round_trips_as_url() {
        let parts: Vec<_> = "http://|https：//|a|B-|7|８０|.|。|:|::|[|]| |/|/v1|\n|中".split('|').collect();
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..20_000 {
            let text: String = (0..random.usize(1..8)).map(|_| *random.choice(&parts).unwrap()).collect();
            let Ok(address) = text.parse::<Address>() else { continue };
            let url = format!("{address}/v1");
            let parsed: hyper::Uri = url.parse().unwrap();
            assert_eq!((parsed.host(), parsed.port_u16()), (Some(address.host()), Some(address.port())), "{text:?}");
            assert_eq!(address.to_string().parse().as_ref(), Ok(&address), "{text:?}");
            assert_eq!(url.parse(), Ok(address), "{text:?}");
            accepted += 1;
        }
        assert!(accepted > 500, "{accepted}");
    }
}
