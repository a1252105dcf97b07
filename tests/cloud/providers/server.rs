//! A mock HTTP server on loopback that records requests and sends scripted replies, including malformed ones.

use std::io::{BufReader, Read, Write};
use std::sync::{Arc, Mutex};

pub use metainfer_test_support::mock_http::Request;
use metainfer_test_support::mock_http::{Listener, Response};
use serde_json::Value;

#[derive(Clone, Debug)]
pub enum Reply {
    Json(Value),
    Status(u16, String),
    /// Sends these bytes and closes the connection.
    Raw(&'static str),
    /// Sends nothing until the client disconnects.
    Hang,
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
    _listener: Listener,
}

impl Server {
    pub fn start(handler: impl Fn(&Request) -> Reply + Clone + Send + 'static) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let recorded = requests.clone();
        let listener = Listener::start(move |mut stream| {
            let Some(request) = Request::read(BufReader::new(stream)) else { return Ok(()) };
            recorded.lock().unwrap().push(request.clone());
            let (status, body) = match handler(&request) {
                Reply::Json(value) => (200, value.to_string()),
                Reply::Status(status, body) => (status, body),
                Reply::Raw(text) => return stream.write_all(text.as_bytes()),
                Reply::Hang => return stream.read(&mut [0]).map(drop),
            };
            let response = Response::new(status, "connection: close\r\ncontent-type: application/json\r\n", body);
            response.write_head(stream).and_then(|()| stream.write_all(&response.body))
        });
        Self { url: listener.get_url(), requests, _listener: listener }
    }

    /// Responds to `action` with `reply`, and to other actions with `respond`.
    pub fn with_reply(respond: fn(&Request) -> Reply, action: &'static str, reply: Reply) -> Self {
        Self::start(move |request| if request.get_action() == action { reply.clone() } else { respond(request) })
    }

    /// Drains the recorded requests.
    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    pub fn take_only(&self, action: &str) -> Vec<Request> {
        self.take().into_iter().filter(|request| request.get_action() == action).collect()
    }
}
