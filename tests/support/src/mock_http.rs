//! Raw HTTP/1.1 on loopback, for mocks that send truncated or malformed responses.

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

/// Accepts connections until it is dropped.
pub struct Listener {
    pub address: SocketAddr,
    is_closed: Arc<AtomicBool>,
}

impl Listener {
    /// Runs `handler` on one thread per connection.
    pub fn start(handler: impl Fn(&TcpStream) -> io::Result<()> + Clone + Send + 'static) -> Self {
        let (socket, is_closed) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicBool>::default());
        let listener = Self { address: socket.local_addr().unwrap(), is_closed: is_closed.clone() };
        thread::spawn(move || {
            for stream in socket.incoming().flatten().take_while(|_| !is_closed.load(SeqCst)) {
                let handler = handler.clone();
                thread::spawn(move || stream.set_nodelay(true).and_then(|()| handler(&stream)));
            }
        });
        listener
    }

    pub fn get_url(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_closed.store(true, SeqCst);
        // Unblocks `accept`.
        let _ = TcpStream::connect(self.address);
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    /// The method and the target, such as `POST /`.
    pub line: String,
    /// By lower-case name.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Request {
    /// The form's fields, sorted.
    pub fn parse_form(&self) -> Vec<(String, String)> {
        let mut fields: Vec<_> = form_urlencoded::parse(self.body.as_bytes()).into_owned().collect();
        fields.sort();
        fields
    }

    pub fn get_field(&self, name: &str) -> String {
        self.parse_form().into_iter().find(|field| field.0 == name).unwrap_or_default().1
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// CompShare's action, or the end of AutoDL's path.
    pub fn get_action(&self) -> String {
        match self.line.split_once("/api/v1/dev/instance/pro/") {
            Some((_, rest)) => rest.split('?').next().unwrap().into(),
            None => self.get_field("Action"),
        }
    }

    /// `None` at the end of input, and immediately for a TLS ClientHello.
    pub fn read(mut reader: impl BufRead) -> Option<Self> {
        reader.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
        let mut lines = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let line = lines.next()?.strip_suffix(" HTTP/1.1")?.to_owned();
        let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
        let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body).ok()?;
        Some(Self { line, headers, body: String::from_utf8(body).unwrap() })
    }

    /// The first and the last byte of the `range` header.
    pub fn get_range(&self) -> Option<(usize, usize)> {
        let (first, last) = self.headers.get("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse().unwrap(), last.parse().unwrap()))
    }
}

pub struct Response {
    pub status: u16,
    /// Each line ends in CRLF.
    pub headers: String,
    pub body: Vec<u8>,
}

impl Response {
    pub fn new(status: u16, headers: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: headers.into(), body: body.into() }
    }

    /// The bytes of `content` in `range`, or all of them.
    pub fn from_range(content: &[u8], range: Option<(usize, usize)>) -> Self {
        let Some((first, last)) = range else { return Self::new(200, "", content) };
        Self::new(206, format!("content-range: bytes {first}-{last}/{}\r\n", content.len()), &content[first..=last])
    }

    /// Writes the status line and the headers, and adds the body's `content-length` unless they have one.
    pub fn write_head(&self, mut stream: impl io::Write) -> io::Result<()> {
        let mut head = format!("HTTP/1.1 {} X\r\n{}", self.status, self.headers);
        if !head.contains("content-length") {
            head += &format!("content-length: {}\r\n", self.body.len());
        }
        stream.write_all((head + "\r\n").as_bytes())
    }
}
