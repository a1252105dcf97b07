//! A hub on loopback that holds one model. Like the real one, it redirects weights to a second host.
//! It also serves the same files as `s3://bucket/tiny`, to anybody.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use metainfer_test_support::mock_http::{Listener, Request, Response};
use metainfer_util::sync::lock_ignoring_poison;

use crate::checksum::encode_hex;

pub(super) const MODEL: &str = "owner/tiny";

/// A fault injected into one request for weights.
pub(super) enum Fault {
    DisconnectAfter(usize),
    /// Keeps the connection open without sending the body.
    Stall,
    Status(u16),
    Corrupt,
    IgnoreRange,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) commit: String,
    pub(super) files: BTreeMap<String, Vec<u8>>,
    /// Makes the model gated.
    pub(super) token: Option<String>,
    /// A status and headers that replace every response.
    pub(super) forced_response: Option<(u16, String)>,
    pub(super) faults: VecDeque<Fault>,
    /// Until this time, requests whose line has this prefix get 429 with these headers.
    pub(super) rate_limit: Option<(Instant, &'static str, &'static str)>,
    pub(super) requests: Vec<Request>,
    storage_url: String,
}

pub(super) struct MockHub {
    state: Arc<Mutex<State>>,
    /// The hub and its storage host.
    listeners: [Listener; 2],
}

pub(super) fn compute_etag(name: &str, content: &[u8]) -> String {
    let blob = || [format!("blob {}\0", content.len()).as_bytes(), content].concat();
    let is_large = name.ends_with(".safetensors");
    encode_hex(if is_large { digest(&SHA256, content) } else { digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob()) }.as_ref())
}

impl MockHub {
    pub(super) fn start() -> Self {
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), ..State::default() }));
        let shared = state.clone();
        let handler = move |stream: &TcpStream| handle_connection(&shared, stream);
        let hub = Self { state, listeners: [handler.clone(), handler].map(Listener::start) };
        hub.state().storage_url = hub.listeners[1].get_url();
        hub
    }

    pub(super) fn endpoint(&self) -> String {
        self.listeners[0].get_url()
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock_ignoring_poison(&self.state)
    }
}

fn handle_connection(state: &Mutex<State>, mut stream: &TcpStream) -> io::Result<()> {
    let Some(request) = Request::read(BufReader::new(stream)) else { return Ok(()) };
    let (mut response, fault) = lock_ignoring_poison(state).respond(&request);
    response.headers += "connection: close\r\n";
    response.write_head(stream)?;
    match fault {
        _ if request.line.starts_with("HEAD ") => return Ok(()),
        Some(Fault::Stall) => return stream.read(&mut [0]).map(drop),
        Some(Fault::DisconnectAfter(length)) => response.body.truncate(length),
        Some(Fault::Corrupt) => response.body[0] ^= 1,
        _ => {}
    }
    stream.write_all(&response.body)
}

impl State {
    fn respond(&mut self, request: &Request) -> (Response, Option<Fault>) {
        self.requests.push(request.clone());
        let (method, path) = request.line.split_once(' ').unwrap();
        let stored = path.strip_prefix("/storage/").or(path.strip_prefix("/bucket/tiny/"));
        let is_for_weights = method == "GET" && stored.is_some_and(|name| name.ends_with(".safetensors"));
        let fault = if is_for_weights { self.faults.pop_front() } else { None };
        let rate_limit =
            self.rate_limit.filter(|&(end, prefix, _)| Instant::now() < end && request.line.starts_with(prefix));
        let forced_response =
            rate_limit.map(|(.., headers)| (429, headers.to_owned())).or_else(|| self.forced_response.clone());
        let response = match (forced_response, stored, &fault) {
            (Some((status, headers)), ..) => Response::new(status, headers, ""),
            (.., Some(Fault::Status(status))) => Response::new(*status, "", ""),
            (_, Some(name), Some(Fault::IgnoreRange)) => Response::from_range(&self.files[name], None),
            (_, Some(name), _) => Response::from_range(&self.files[name], request.get_range()),
            _ if path.starts_with("/bucket/") => self.list(),
            _ => self.resolve(path, request.headers.get("authorization")),
        };
        (response, fault)
    }

    fn list(&self) -> Response {
        let objects = self.files.iter().map(|(name, content)| {
            let (etag, size) = (compute_etag(name, content), content.len());
            format!("<Contents><Key>tiny/{name}</Key><ETag>{etag}</ETag><Size>{size}</Size></Contents>")
        });
        Response::new(200, "", format!("<ListBucketResult>{}</ListBucketResult>", objects.collect::<String>()))
    }

    fn resolve(&self, path: &str, authorization: Option<&String>) -> Response {
        let create_error_response = |status, code| Response::new(status, format!("x-error-code: {code}\r\n"), "");
        if let Some(rest) = path.strip_prefix("/renamed/") {
            return Response::new(307, format!("location: /{MODEL}/{rest}\r\n"), "");
        }
        let Some(rest) = path.strip_prefix(&format!("/{MODEL}/resolve/")) else {
            return create_error_response(401, "RepoNotFound");
        };
        let (revision, name) = rest.split_once('/').unwrap();
        if self.token.as_ref().is_some_and(|token| authorization != Some(&format!("Bearer {token}"))) {
            return create_error_response(401, "GatedRepo");
        }
        if !["main", "refs%2Fpr%2F1", &self.commit].contains(&revision) {
            return create_error_response(404, "RevisionNotFound");
        }
        let Some(content) = self.files.get(name) else { return create_error_response(404, "EntryNotFound") };
        let (commit, etag) = (format!("x-repo-commit: {}\r\n", self.commit), compute_etag(name, content));
        if !name.ends_with(".safetensors") {
            return Response::new(200, format!("{commit}etag: W/\"{etag}\"\r\n"), content.clone());
        }
        let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {}\r\n", content.len());
        Response::new(302, format!("{commit}{linked}location: {}/storage/{name}\r\n", self.storage_url), "")
    }
}
