//! The choice of a proxy, and downloads through proxies on loopback.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use metainfer_test_support::mock_http::Request;

use super::{MODEL, Setup, create_options};

/// The host of the proxy for `url`.
fn select_host(variables: &[(&str, &str)], url: &str) -> Option<String> {
    let proxy = create_options(None, variables).proxy.select_proxy(&url.parse().unwrap()).unwrap();
    proxy.map(|proxy| proxy.host().to_owned())
}

#[test]
fn scheme_variable_precedes_all_proxy_and_lowercase_precedes_uppercase() {
    let variables =
        [("https_proxy", "a:1"), ("HTTPS_PROXY", "http://b:1"), ("all_proxy", "socks5://c:1"), ("ALL_PROXY", "d:1")];
    for (skipped_count, expected) in ["a", "b", "c", "d"].into_iter().enumerate() {
        assert_eq!(select_host(&variables[skipped_count..], "https://hub.example").as_deref(), Some(expected));
    }
    assert_eq!(select_host(&variables, "http://hub.example").as_deref(), Some("c"));
    assert_eq!(select_host(&[("http_proxy", "a:1"), ("https_proxy", "")], "https://hub.example"), None);
    assert_eq!(select_host(&[("HTTP_PROXY", "a:1"), ("REQUEST_METHOD", "GET")], "http://hub.example"), None);
}

#[test]
fn no_proxy_matches_subdomains_addresses_and_cidr_blocks() {
    for (no_proxy, host, is_direct) in [
        ("store.example", "bucket.cos.Store.example", true),
        ("other.example, .STORE.example.", "store.example.:8443", true),
        ("*.store.example", "a.store.example", true),
        ("store.example", "mystore.example", false),
        (",", "store.example", false),
        ("*", "store.example", true),
        ("192.0.2.0/25", "192.0.2.127", true),
        ("192.0.2.0/25", "192.0.2.128", false),
        ("192.0.2.1/33,2.1", "192.0.2.1", false),
        ("::1", "[::1]:8000", true),
        ("2001:db8::/32", "[2001:db8::7]", true),
    ] {
        let proxy = select_host(&[("https_proxy", "a:1"), ("NO_PROXY", no_proxy)], &format!("https://{host}/"));
        assert_eq!(proxy.is_none(), is_direct, "{host} with {no_proxy}");
    }
}

/// Completes the handshake of a CONNECT or SOCKS5 request, and returns the port that it names.
fn accept_handshake(mut client: &TcpStream, is_socks: bool) -> io::Result<u16> {
    if !is_socks {
        let port = Request::read(BufReader::new(client)).unwrap().line.rsplit(':').next().unwrap().parse().unwrap();
        return client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").map(|()| port);
    }
    let (mut greeting, mut request) = ([0; 2], [0; 10]);
    client.read_exact(&mut greeting)?;
    client.read_exact(&mut vec![0; greeting[1].into()])?;
    client.write_all(&[5, 0])?;
    client.read_exact(&mut request)?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).map(|()| u16::from_be_bytes([request[8], request[9]]))
}

/// Relays one connection to loopback.
fn relay_connection(listener: TcpListener, is_socks: bool) -> io::Result<u16> {
    let (client, _) = listener.accept()?;
    let port = accept_handshake(&client, is_socks)?;
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &client, &mut &server));
        io::copy(&mut &server, &mut &client).and(client.shutdown(Shutdown::Both)).map(|()| port)
    })
}

#[test]
fn requests_pass_through_an_http_or_socks_proxy() {
    let mut setup = Setup::new();
    let endpoint = setup.hub.endpoint();
    for is_socks in [false, true] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let relay = thread::spawn(move || relay_connection(listener, is_socks));
        let (socks_url, http_url) =
            (format!("socks5://{address}"), if is_socks { String::new() } else { address.to_string() });
        let variables = [("HF_ENDPOINT", endpoint.as_str()), ("all_proxy", &socks_url), ("http_proxy", &http_url)];
        setup.options = create_options(Some(setup.cache.path()), &variables);
        setup.assert_fails("owner/absent", &["has no such model"]);
        // Ends the relay if the request bypassed it.
        drop(TcpStream::connect(address));
        assert!(endpoint.ends_with(&format!(":{}", relay.join().unwrap().unwrap())));
    }
}

#[test]
fn invalid_proxy_fails_without_leaking_its_password() {
    let mut setup = Setup::new();
    let variables = [("HF_ENDPOINT", &*setup.hub.endpoint()), ("http_proxy", "gopher://me:secret@127.0.0.1:1")];
    setup.options = create_options(Some(setup.cache.path()), &variables);
    let message = setup.try_resolve(MODEL).unwrap_err().to_string();
    assert!(message.contains("http_proxy") && !message.contains("secret"), "{message}");
    assert!(setup.hub.state().requests.is_empty());
}
