//! While the GPU is asleep, listens on the tunnel's port so that a client request can wake it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use hyper::header::{CONTENT_LENGTH, HeaderMap, HeaderName, HeaderValue};
use metainfer_server::ApiKey;
use metainfer_server::endpoint::Endpoint;

const UNAVAILABLE_BODY: &str = r#"{"error":{"message":"the GPU was stopped after its idle timeout; a request starts it, which takes some minutes","type":"server_error","param":null,"code":"unavailable"}}"#;
const READ_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct WakeListener {
    listener: TcpListener,
    key: ApiKey,
}

impl WakeListener {
    pub fn bind(endpoint_file: &Path) -> Result<Self, String> {
        let Endpoint { address, key, .. } = Endpoint::read(endpoint_file).map_err(|error| error.to_string())?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, address.port()));
        let listener = listener.and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
        let listener = listener.map_err(|error| format!("cannot listen on port {}: {error}", address.port()))?;
        Ok(Self { listener, key: key.ok_or("the endpoint file has no key")? })
    }

    /// Responds 503 to pending connections, and returns whether any of them should wake the GPU.
    pub fn poll_wake_request(&self) -> bool {
        let waiting = self.listener.incoming().map_while(Result::ok).take(16);
        waiting.filter(|stream| self.reject_request(stream).unwrap_or(false)).count() > 0
    }

    /// Waking costs money, so only an authenticated POST triggers it, and a health probe does not.
    fn reject_request(&self, mut stream: &TcpStream) -> std::io::Result<bool> {
        stream.set_nonblocking(false)?;
        stream.set_read_timeout(Some(READ_TIMEOUT))?;
        let mut reader = BufReader::new(stream);
        let lines = reader.by_ref().take(16 << 10).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let headers: HeaderMap = head.iter().filter_map(|line| parse_header(line)).collect();

        // Closing with the body unread would reset the connection before the client reads the response.
        let length = headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0_u64);
        let _ = std::io::copy(&mut reader.take(length.min(64 << 20)), &mut std::io::sink());
        let (status, length) = ("HTTP/1.1 503 Service Unavailable", UNAVAILABLE_BODY.len());
        let fields = format!("content-type: application/json\r\ncontent-length: {length}\r\nconnection: close");
        let _ = stream.write_all(format!("{status}\r\n{fields}\r\n\r\n{UNAVAILABLE_BODY}").as_bytes());
        let _ = stream.shutdown(Shutdown::Write);
        Ok(self.key.is_in(&headers) && head.first().is_some_and(|line| line.starts_with("POST ")))
    }
}

fn parse_header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    name.parse().ok().zip(value.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_authenticated_post_requests_wake_the_gpu() {
        let wake_listener =
            WakeListener { listener: TcpListener::bind("127.0.0.1:0").unwrap(), key: ApiKey::new("right") };
        for (method, headers, wakes) in [
            ("POST", "Authorization: Bearer right", true),
            ("POST", "authorization: bearer right", true),
            ("POST", "Authorization: Bearer stale\r\nX-Api-Key: right", true),
            ("POST", "Authorization: Bearer wrong", false),
            ("POST", "Accept: right", false),
            ("GET", "Authorization: Bearer right", false),
        ] {
            let mut client = TcpStream::connect(wake_listener.listener.local_addr().unwrap()).unwrap();
            write!(client, "{method} /v1/messages HTTP/1.1\r\n{headers}\r\nContent-Length: 2\r\n\r\n{{}}").unwrap();
            let (stream, _) = wake_listener.listener.accept().unwrap();
            assert_eq!(wake_listener.reject_request(&stream).unwrap(), wakes, "{method} {headers}");
            drop(stream);
            assert!(std::io::read_to_string(client).unwrap().ends_with(UNAVAILABLE_BODY));
        }
    }
}
