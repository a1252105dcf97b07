//! The interface shared by the hub and object stores: files read in byte ranges over HTTP.

use std::collections::BTreeSet;
use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use metainfer_model::ModelError;
use metainfer_util::StopFlag;
use metainfer_util::http::create_config_builder;
use ureq::http::request::Builder;
use ureq::http::{Method, Response};
use ureq::{Agent, Body};

use super::HubOptions;
use super::checksum::Checksum;
use super::rate_limit::{RateLimit, RateLimitBackoff};

/// The retry limit for metadata requests.
const MAX_RETRIES: u32 = 3;

/// The safetensors format's own limit for a header, and ample for a text file.
pub(super) const MAX_IN_MEMORY_BYTES: u64 = 100_000_000;

/// The cause of a failed request.
#[derive(Debug)]
pub(super) enum RequestError {
    /// An HTTP error status, with the source's error code if it sent one, such as `GatedRepo`.
    Status { status: u16, code: String },
    /// A retry may succeed.
    Transient(String),
    /// A retry may succeed after the server's delay.
    RateLimited(RateLimit),
    /// The request or the response is invalid, so a retry would fail too.
    Permanent(String),
}

/// A file at a source.
#[derive(Clone, Debug, Default)]
pub(super) struct RemoteFile {
    /// A relative path that is safe to join to a directory.
    pub(super) name: String,
    pub(super) size: u64,
    /// It changes whenever the content does.
    pub(super) version_tag: String,
    pub(super) checksum: Option<Checksum>,
    /// The ETag that every range response must have, for sources whose files can be replaced during a download.
    pub(super) etag: Option<String>,
}

pub(super) struct FileListing {
    pub(super) source: Arc<dyn Source>,
    pub(super) files: Vec<RemoteFile>,
    /// The names that the source lists besides `files`, and which are not downloaded.
    pub(super) skipped: BTreeSet<String>,
}

pub(super) trait Source: Send + Sync {
    /// Fills in the checksum and ETag if the listing omits them.
    fn fetch_checksum(&self, _file: &mut RemoteFile) -> Result<(), RequestError> {
        Ok(())
    }

    fn open(&self, file: &RemoteFile, range: Range<u64>) -> Result<RangeBody, RequestError>;

    /// Converts a request error for the file `name` into a message with a hint.
    fn explain_error(&self, name: &str, error: RequestError) -> ModelError;
}

pub(super) struct RangeBody {
    /// The requested range, or the entire file if the server does not support ranges.
    pub(super) range: Range<u64>,
    pub(super) body: Box<dyn Read>,
}

impl RangeBody {
    pub fn from_response(response: Response<Body>, requested: Range<u64>, size: u64) -> Result<Self, RequestError> {
        let is_partial = response.status() == 206;
        let content_range = get_header(&response, "content-range").unwrap_or_default();
        if is_partial && !content_range.starts_with(&format!("bytes {}-", requested.start)) {
            let reason =
                format!("requested bytes from offset {}, but `content-range` is {content_range:?}", requested.start);
            return Err(RequestError::Permanent(reason));
        }
        // A proxy's error page must not become the file's start.
        let length =
            if is_partial { content_range.rsplit('/').next() } else { get_header(&response, "content-length") };
        if let Some(length) = length.and_then(|length| length.parse::<u64>().ok()).filter(|&length| length != size) {
            return Err(RequestError::Permanent(format!("it has {length} bytes; expected {size}")));
        }
        let range = if is_partial { requested } else { 0..size };
        Ok(Self { range, body: Box::new(response.into_body().into_reader()) })
    }
}

/// Reads an entire text file into memory.
pub(super) fn read_small_file(source: &dyn Source, file: &RemoteFile) -> Result<Vec<u8>, RequestError> {
    if file.size > MAX_IN_MEMORY_BYTES {
        return Err(RequestError::Permanent(format!("with {} bytes it is too large for a text file", file.size)));
    }
    let mut content = vec![0; file.size as usize];
    let read = source.open(file, 0..file.size)?.body.read_exact(&mut content);
    read.map(|()| content).map_err(|error| RequestError::Transient(format!("the transfer was interrupted ({error})")))
}

/// A GET request, with a `range` header unless `range` is the entire file of `size` bytes.
pub(super) fn create_range_request(range: &Range<u64>, size: u64) -> Builder {
    let request = Builder::new();
    if *range == (0..size) {
        request
    } else {
        request.header("range", format!("bytes={}-{}", range.start, range.end - 1))
    }
}

pub(super) fn get_header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn unquote_etag(etag: &str) -> String {
    etag.trim_start_matches("W/").replace('"', "")
}

/// Sends requests and follows no redirect.
pub(super) struct HttpClient {
    agent: Agent,
    pub(super) options: HubOptions,
}

impl HttpClient {
    pub(super) fn new(options: &HubOptions) -> Self {
        let config = create_config_builder()
            .max_idle_connections(2 * options.get_connection_count())
            .max_idle_connections_per_host(options.get_connection_count())
            .input_buffer_size(super::BUFFER_BYTES)
            .build();
        Self { agent: config.into(), options: options.clone() }
    }

    /// Retryable statuses become errors. The caller handles all others.
    pub(super) fn send(&self, request: Builder) -> Result<Response<Body>, RequestError> {
        // Sizes and offsets must count the file's own bytes.
        let request = request.header("accept-encoding", "identity").body(());
        let request = request.map_err(|error| RequestError::Permanent(error.to_string()))?;
        // Messages include only the host, because the rest of a URL may contain a signature.
        let host = request.uri().host().unwrap_or_default().to_owned();
        let HubOptions { lookup_timeout, download_timeout, ref proxy, .. } = self.options;
        let timeout = if request.method() == Method::HEAD { lookup_timeout } else { download_timeout };
        let proxy = proxy.select_proxy(request.uri()).map_err(RequestError::Permanent)?;
        let request = (self.agent.configure_request(request))
            .proxy(proxy)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout))
            .build();
        let response = self.agent.run(request).map_err(|error| match error {
            ureq::Error::BadUri(_) => RequestError::Permanent(format!("the URL for {host} is not valid")),
            ureq::Error::Timeout(_) => RequestError::Transient(format!("{host} did not respond within {timeout:?}")),
            ureq::Error::Io(cause) => RequestError::Transient(format!("cannot reach {host}: {cause}")),
            other => RequestError::Transient(format!("cannot reach {host}: {other}")),
        })?;
        let status = response.status().as_u16();
        match RateLimit::from_response(status, response.headers(), chrono::Utc::now()) {
            Some(limit) => Err(RequestError::RateLimited(limit)),
            None if matches!(status, 408 | 500..) => Err(RequestError::Transient(format!("HTTP status {status}"))),
            None => Ok(response),
        }
    }
}

/// Runs metadata requests in parallel, retrying transient errors.
#[derive(Clone, Copy)]
pub(super) struct RequestContext<'a> {
    pub(super) options: &'a HubOptions,
    pub(super) stop: &'a StopFlag,
    /// If a complete copy is available, requests are not retried.
    pub(super) has_fallback: bool,
}

impl RequestContext<'_> {
    pub fn run_with_retries<T>(self, mut request: impl FnMut() -> Result<T, RequestError>) -> Result<T, RequestError> {
        let Self { options, stop, has_fallback } = self;
        let (mut retry_count, mut backoff) =
            (0, RateLimitBackoff::new(&options.rate_limit, options.initial_retry_delay));
        while !stop.is_stopped() {
            match request() {
                result if has_fallback => return result,
                Err(RequestError::RateLimited(limit)) if backoff.wait_before_retry(limit, stop) => {}
                Err(RequestError::Transient(_)) if retry_count < MAX_RETRIES => {
                    options.sleep_before_retry(retry_count);
                    retry_count += 1;
                }
                result => return result,
            }
        }
        Err(RequestError::Permanent("the request was stopped".into()))
    }

    /// Returns `file` with the checksum and ETag that the listing of `source` may omit.
    pub fn fetch_checksum(self, source: &dyn Source, mut file: RemoteFile) -> Result<RemoteFile, ModelError> {
        let result = self.run_with_retries(|| source.fetch_checksum(&mut file));
        result.map_err(|error| source.explain_error(&file.name, error)).map(|()| file)
    }

    /// Runs `task` on every item. Returns the results in item order, or the first error.
    pub(super) fn map_parallel<I: Sync, T: Send>(
        self,
        items: &[I],
        task: impl Fn(&I) -> Result<T, ModelError> + Sync,
    ) -> Result<Vec<T>, ModelError> {
        let chunk_size = items.len().div_ceil(self.options.get_connection_count()).max(1);
        let task = |chunk: &[I]| chunk.iter().map(&task).collect::<Result<Vec<T>, _>>();
        std::thread::scope(|scope| {
            let threads: Vec<_> = items.chunks(chunk_size).map(|chunk| scope.spawn(move || task(chunk))).collect();
            let mut results = Vec::with_capacity(items.len());
            for thread in threads {
                results.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok(results)
        })
    }
}
