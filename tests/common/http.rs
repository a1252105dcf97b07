//! Small HTTP clients, and a served command, for every test binary.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::Value;

/// Only there to turn a hang into a failure.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEFAULT_TIMEOUT, "gave up waiting until {description}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

pub struct HttpResponse {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: String,
}

impl Client {
    pub fn send(self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> HttpResponse {
        let config = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(DEFAULT_TIMEOUT)).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.0));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let response = match method {
            "GET" => agent.run(request.body(()).unwrap()),
            _ => agent.run(request.body(body).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        HttpResponse { status: head.status.as_u16(), headers: head.headers, body: body.read_to_string().unwrap() }
    }

    pub fn get(self, path: &str) -> HttpResponse {
        self.send("GET", path, &[], b"")
    }

    pub fn post(self, path: &str, body: &Value) -> HttpResponse {
        self.send("POST", path, &[("content-type", "application/json")], body.to_string().as_bytes())
    }

    /// A connection that has sent `text`, for what a well-behaved client would not do.
    pub fn raw(self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    }

    /// Asks for a completion and reads nothing.
    pub fn begin(self, body: &Value) -> TcpStream {
        let body = body.to_string();
        let head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close";
        self.raw(&format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()))
    }
}

pub fn read_all(mut source: impl Read) -> String {
    let mut text = String::new();
    source.read_to_string(&mut text).unwrap();
    text
}

impl HttpResponse {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The events of a stream that ended well.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "{}", self.body);
        let events = self.body.strip_suffix("data: [DONE]\n\n").expect("the stream ends with [DONE]");
        let data = events.split_terminator("\n\n").map(|event| event.strip_prefix("data: ").unwrap());
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str, cause: &str) {
        assert_eq!(self.status, status, "{}", self.body);
        let error = &serde_json::from_str::<Value>(&self.body).unwrap()["error"];
        assert_eq!(error["code"], code, "{error}");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
        assert!(error["type"].is_string() && error.get("param").is_some(), "{error}");
    }
}

/// A process that ends with its test.
pub struct Process(pub Child);

impl Process {
    /// Runs a `metainfer serve` command on a free port, and waits until it has its model.
    pub fn serve(command: &mut Command) -> (Self, Client) {
        let mut process = Self(command.args(["--port", "0", "--json"]).spawn().unwrap());
        let mut line = String::new();
        BufReader::new(process.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let ready: Value = serde_json::from_str(&line).unwrap();
        let url = ready["url"].as_str().unwrap_or_else(|| panic!("the server did not start: {ready}"));
        (process, Client(url.strip_prefix("http://").unwrap().parse().unwrap()))
    }

    /// Sends a signal such as `INT`.
    pub fn signal(&self, name: &str) {
        assert!(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]).status().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
