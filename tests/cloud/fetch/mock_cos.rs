//! A mock of COS: virtual-hosted buckets only, signature checks, marker-based listing without an XML namespace, non-MD5
//! ETags and a CRC-64 header. It acts as an HTTP proxy, so no DNS lookup occurs.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufReader, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard};

use aws_lc_rs::{digest, hmac};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use crc_fast::CrcAlgorithm;
use metainfer_test_support::mock_http::{Listener, Request, Response};
use percent_encoding::percent_decode_str;

use super::{Files, KEY_ID, SECRET, User, WEIGHTS};
use crate::http::wait_until;

pub const BUCKET: &str = "models-1250000000";
const DOMAIN: &str = "cos.ap-guangzhou.invalid";
const PREFIX: &str = "tunes/tiny/";
const PAGE_SIZE: usize = 3;

/// The fault to inject into one request for the weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    FlipBit,
    DisconnectAfter(usize),
    /// Sends this many bytes, and the rest once `is_stalling` is false.
    StallAfter(usize),
    Busy,
    /// A captive portal responds instead of the store.
    LoginPage,
    /// Another upload has replaced the object.
    Replaced,
}

struct Object {
    content: Vec<u8>,
    crc: u64,
    upload_id: usize,
}

#[derive(Default)]
pub struct State {
    objects: BTreeMap<String, Object>,
    upload_count: usize,
    pub faults: VecDeque<Fault>,
    pub is_stalling: bool,
    pub stalled_count: usize,
    pub checksum_header: &'static str,
    /// Overrides the reported size of the weights, to simulate a huge model.
    pub claimed_size: Option<u64>,
    /// Such as `GET /tunes/tiny/config.json`.
    pub requests: Vec<String>,
}

pub struct MockCos {
    state: Arc<Mutex<State>>,
    proxy: Listener,
}

impl MockCos {
    pub fn with_files(files: &Files) -> Self {
        let state = State { is_stalling: true, checksum_header: "x-cos-hash-crc64ecma", ..State::default() };
        let state = Arc::new(Mutex::new(state));
        let cos =
            Self { state: state.clone(), proxy: Listener::start(move |stream| handle_connection(&state, stream)) };
        // The console's directory markers, and a sibling whose name has the same prefix.
        for name in ["", "说明/"] {
            cos.put(name, "");
        }
        cos.put_key("tunes/tiny-2/config.json", Vec::new());
        files.iter().for_each(|(name, content)| cos.put(name, content.clone()));
        cos
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn put(&self, name: &str, content: impl Into<Vec<u8>>) {
        self.put_key(&format!("{PREFIX}{name}"), content.into());
    }

    fn put_key(&self, key: &str, content: Vec<u8>) {
        let state = &mut *self.state();
        state.upload_count += 1;
        let crc = crc_fast::checksum(CrcAlgorithm::Crc64Xz, &content);
        state.objects.insert(key.into(), Object { content, crc, upload_id: state.upload_count });
    }

    pub fn remove(&self, name: &str) {
        self.state().objects.remove(&format!("{PREFIX}{name}")).unwrap();
    }

    pub fn user(&self) -> User {
        let variables = [
            ("HTTP_PROXY", &*self.proxy.get_url()),
            ("COS_ENDPOINT", &format!("http://{DOMAIN}")),
            ("COS_REGION", "ap-guangzhou"),
            ("COS_SECRET_ID", KEY_ID),
            ("COS_SECRET_KEY", SECRET),
        ];
        User::new(&format!("cos://{BUCKET}/{PREFIX}"), variables)
    }
}

impl Drop for MockCos {
    fn drop(&mut self) {
        if let Ok(mut state) = self.state.lock() {
            state.is_stalling = false;
        }
    }
}

fn url_decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap().into_owned()
}

pub fn hex(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Verifies an AWS Signature Version 4 that signs only the `host` header.
fn verify_signature(method: &str, host: &str, path: &str, query: &BTreeMap<&str, &str>) -> Option<bool> {
    let credential = url_decode(query.get("X-Amz-Credential")?);
    let scope =
        credential.strip_prefix(KEY_ID)?.strip_prefix('/').filter(|scope| scope.contains("/ap-guangzhou/s3/"))?;
    let signed =
        query.iter().filter(|pair| *pair.0 != "X-Amz-Signature").map(|(name, value)| format!("{name}={value}"));
    let signed = signed.collect::<Vec<_>>().join("&");
    let request = format!("{method}\n{path}\n{signed}\nhost:{host}\n\nhost\nUNSIGNED-PAYLOAD");
    let request = hex(digest::digest(&digest::SHA256, request.as_bytes()));
    let text = format!("AWS4-HMAC-SHA256\n{}\n{scope}\n{request}", query.get("X-Amz-Date")?);
    let signature = scope.split('/').chain([text.as_str()]).fold(format!("AWS4{SECRET}").into_bytes(), |key, part| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
    });
    Some(*query.get("X-Amz-Signature")? == hex(signature))
}

fn handle_connection(state: &Mutex<State>, mut stream: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    while let Some(request) = Request::read(&mut reader) {
        if request.line.starts_with("CONNECT ") {
            stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            continue;
        }
        let mut fault = None;
        let response = state.lock().unwrap().respond(&request, &mut fault);
        response.write_head(stream)?;
        match fault {
            _ if request.line.starts_with("HEAD ") => {}
            Some(Fault::DisconnectAfter(count)) => return stream.write_all(&response.body[..count]),
            Some(Fault::StallAfter(count)) => {
                stream.write_all(&response.body[..count])?;
                state.lock().unwrap().stalled_count += 1;
                wait_until("`is_stalling` is false", || !state.lock().unwrap().is_stalling);
                stream.write_all(&response.body[count..])?;
            }
            _ => stream.write_all(&response.body)?,
        }
    }
    Ok(())
}

fn xml_response(status: u16, text: String) -> Response {
    Response::new(status, "", format!("<?xml version='1.0' encoding='utf-8' ?>\n{text}"))
}

fn error_response(status: u16, code: &str) -> Response {
    xml_response(status, format!("<Error><Code>{code}</Code><Message>The key was {KEY_ID}.</Message></Error>"))
}

impl State {
    /// Sets `fault` to the one that this request has taken from the queue.
    fn respond(&mut self, request: &Request, fault: &mut Option<Fault>) -> Response {
        let (method, target) = request.line.split_once(' ').unwrap();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let query: BTreeMap<_, _> = query.split('&').filter_map(|pair| pair.split_once('=')).collect();
        let (host, key) = (&request.headers["host"], url_decode(&path[1..]));
        self.requests.push(format!("{method} /{key}"));
        match host.strip_suffix(DOMAIN) {
            None | Some("") => return error_response(403, "PathStyleDomainForbidden"),
            Some(bucket) if bucket.strip_suffix('.') != Some(BUCKET) => return error_response(404, "NoSuchBucket"),
            _ if query.len() < 3 => return error_response(403, "AccessDenied"),
            _ if verify_signature(method, host, path, &query) != Some(true) => {
                return error_response(403, "SignatureDoesNotMatch");
            }
            _ if key.is_empty() => return self.list(&query),
            _ => {}
        }
        let Some(object) = self.objects.get(&key) else { return error_response(404, "NoSuchKey") };
        *fault = if method == "GET" && key.ends_with(WEIGHTS) { self.faults.pop_front() } else { None };
        let upload_id = if *fault == Some(Fault::Replaced) { 0 } else { object.upload_id };
        let crc = |algorithm| crc_fast::checksum(algorithm, &object.content).to_be_bytes();
        let checksum = match self.checksum_header.rsplit_once("x-amz-checksum-").map(|(_, name)| name) {
            Some("sha256") => BASE64_STANDARD.encode(digest::digest(&digest::SHA256, &object.content)),
            Some("crc64nvme") => BASE64_STANDARD.encode(crc(CrcAlgorithm::Crc64Nvme)),
            Some("crc32") => BASE64_STANDARD.encode(&crc(CrcAlgorithm::Crc32IsoHdlc)[4..]),
            _ => object.crc.to_string(),
        };
        let mut response = if method == "HEAD" {
            Response::new(200, format!("content-length: {}\r\n", self.size(&key)), "")
        } else {
            Response::from_range(&object.content, request.get_range())
        };
        response.headers += &format!("etag: \"upload-{upload_id}\"\r\n{}: {checksum}\r\n", self.checksum_header);
        match fault {
            Some(Fault::FlipBit) => *response.body.last_mut().unwrap() ^= 1,
            Some(Fault::LoginPage) => return xml_response(200, "<html>Log in</html>".into()),
            Some(Fault::Busy) => return error_response(503, "SlowDown"),
            _ => {}
        }
        response
    }

    fn size(&self, key: &str) -> u64 {
        self.claimed_size.filter(|_| key.ends_with(WEIGHTS)).unwrap_or(self.objects[key].content.len() as u64)
    }

    fn list(&self, query: &BTreeMap<&str, &str>) -> Response {
        let [prefix, marker] = ["prefix", "marker"].map(|name| url_decode(query.get(name).unwrap_or(&"")));
        let keys: Vec<_> = self.objects.keys().filter(|key| key.starts_with(&prefix) && **key > marker).collect();
        let escaped = |key: &str| key.replace('&', "&amp;");
        let mut text = format!("<ListBucketResult><IsTruncated>{}</IsTruncated>", keys.len() > PAGE_SIZE);
        if keys.len() > PAGE_SIZE {
            text += &format!("<NextMarker>{}</NextMarker>", escaped(keys[PAGE_SIZE - 1]));
        }
        for key in keys.into_iter().take(PAGE_SIZE) {
            let (size, upload_id, key) = (self.size(key), self.objects[key].upload_id, escaped(key));
            text += &format!(
                "<Contents><Key>{key}</Key><ETag>&quot;upload-{upload_id}&quot;</ETag><Size>{size}</Size></Contents>"
            );
        }
        xml_response(200, text + "</ListBucketResult>")
    }
}
