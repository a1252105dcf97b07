//! A mock upstream whose streams stay open until the test releases them, and a client with an open stream.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::http::{Client, HttpResponse, read_all};
use crate::support::{CHAT, DONE, MockUpstream, content_event, events, format_table, get_content, text_response};

/// Responds with its name. A stream then blocks until [`BlockingUpstream::release`].
pub struct BlockingUpstream {
    pub server: MockUpstream,
    blocker: Arc<Semaphore>,
}

impl BlockingUpstream {
    pub fn start(name: &'static str) -> Self {
        let blocker = Arc::new(Semaphore::new(0));
        let waiting = blocker.clone();
        let server = MockUpstream::start(name, move |received| {
            if received.body["stream"] != true {
                return text_response(received, name);
            }
            let first = content_event(name);
            let last = waiting.clone().acquire_owned();
            events(stream::iter([first]).chain(stream::once(last).map(|_| DONE.to_owned())))
        });
        Self { server, blocker }
    }

    pub fn table(&self, name: &str) -> String {
        format_table(name, &self.server.url)
    }

    pub fn release(&self) {
        self.blocker.close();
    }
}

pub struct OpenStream(BufReader<TcpStream>);

impl OpenStream {
    /// Returns once the first event has arrived.
    pub fn begin(client: Client) -> Self {
        let mut stream = BufReader::new(client.begin(&json!({"prompt": "Hi", "stream": true})));
        assert!(stream.by_ref().lines().any(|line| line.unwrap().starts_with("data: ")), "no event came");
        Self(stream)
    }

    pub fn read_rest(self) -> String {
        read_all(self.0)
    }

    pub fn ends_with_done(self) -> bool {
        self.read_rest().contains("data: [DONE]")
    }
}

pub fn chat_request(model: Option<&str>) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": "Hi"}]})
}

/// The name of the upstream that responds to a request for `model`.
#[track_caller]
pub fn get_responder(client: Client, model: Option<&str>) -> String {
    get_content(&client.post(CHAT, &chat_request(model)))
}

pub fn switch_model(client: Client, name: &str) -> HttpResponse {
    client.post("/v1/switch-model", &json!({"name": name}))
}

/// The value of the series whose line starts with `metainfer_` and `series`.
pub fn get_metric(client: Client, series: &str) -> Option<f64> {
    let (text, start) = (client.get("/metrics").body, format!("metainfer_{series} "));
    text.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
}
