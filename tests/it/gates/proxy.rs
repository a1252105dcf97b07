//! A fault-injecting proxy in front of a correct server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

/// A request to `/v1/completions`, with a client for the upstream server.
pub struct ProxyRequest {
    /// Null if it is not JSON.
    pub request: Value,
    upstream: Client,
}

pub type ProxyResponse = (u16, String);

impl ProxyRequest {
    pub fn forward(&self) -> ProxyResponse {
        let response = self.upstream.post(COMPLETIONS, &self.request);
        (response.status, response.body)
    }

    /// The upstream response, passed through `modify` if it is JSON with status 200.
    pub fn edit(&self, modify: impl FnOnce(&mut Value)) -> ProxyResponse {
        let (status, body) = self.forward();
        match serde_json::from_str::<Value>(&body) {
            Ok(mut document) if status == 200 => {
                modify(&mut document);
                (status, document.to_string())
            }
            _ => (status, body),
        }
    }

    /// The upstream response, with `modify` applied to each log-probability.
    pub fn edit_logprobs(&self, modify: impl Fn(f64) -> Value) -> ProxyResponse {
        self.edit(|document| {
            let Some(logprobs) = document["choices"][0]["logprobs"].as_object_mut() else { return };
            let apply = |logprob: &mut Value| *logprob = modify(logprob.as_f64().unwrap());
            logprobs["token_logprobs"].as_array_mut().unwrap().iter_mut().for_each(apply);
            let steps = logprobs["top_logprobs"].as_array_mut().unwrap();
            steps.iter_mut().flat_map(|step| step.as_object_mut().unwrap().values_mut()).for_each(apply);
        })
    }
}

pub struct Proxy {
    pub address: SocketAddr,
    is_closed: Arc<AtomicBool>,
    _upstream: Running,
}

impl Proxy {
    pub fn new(handler: impl Fn(ProxyRequest) -> ProxyResponse + Send + Sync + 'static) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), handler)
    }

    pub fn on(listener: TcpListener, handler: impl Fn(ProxyRequest) -> ProxyResponse + Send + Sync + 'static) -> Self {
        let upstream = Running::tiny();
        let (address, client) = (listener.local_addr().unwrap(), upstream.client);
        let (handler, is_closed) = (Arc::new(handler), Arc::new(AtomicBool::new(false)));
        let closed = is_closed.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten().take_while(|_| !closed.load(Ordering::SeqCst)) {
                let handler = handler.clone();
                std::thread::spawn(move || handle_connection(connection, client, &*handler));
            }
        });
        Self { address, is_closed, _upstream: upstream }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn candidate(&self) -> Candidate {
        Candidate::Url(self.url())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn handle_connection(mut connection: TcpStream, upstream: Client, handler: &dyn Fn(ProxyRequest) -> ProxyResponse) {
    let mut reader = BufReader::new(&connection);
    let header_lines: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length =
        header_lines.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).unwrap();
    let (status, text) = match header_lines[0].split(' ').collect::<Vec<_>>()[..] {
        [_, "/v1/completions", _] => {
            handler(ProxyRequest { request: serde_json::from_slice(&body).unwrap_or_default(), upstream })
        }
        [method, path, _] => {
            let response = upstream.send(method, path, &[], &body);
            (response.status, response.body)
        }
        _ => panic!("not a request: {header_lines:?}"),
    };
    let _ =
        write!(connection, "HTTP/1.1 {status} -\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{text}", text.len());
}
