//! The hub's HTTP client: file metadata, content and error messages. Redirects are followed manually, because they
//! carry the hub's metadata headers and must not receive the token.

use std::ops::Range;

use metainfer_model::ModelError;
use metainfer_model::checkpoint::GGUF_UNSUPPORTED_MESSAGE;
use metainfer_model::config::CONFIG_FILE;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::Body;
use ureq::http::request::Builder;
use ureq::http::{Response, Uri};

use super::ModelId;
use super::cache::is_commit;
use crate::HubOptions;
use crate::checksum::{Algorithm, Checksum};
use crate::error::{create_download_error, create_not_found_error};
use crate::source::{
    HttpClient, RangeBody, RemoteFile, RequestError, Source, create_range_request, get_header, unquote_etag,
};

const MAX_REDIRECTS: usize = 10;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) struct Client {
    http: HttpClient,
    id: ModelId,
    /// That of `id` until it has been resolved, and then a commit, whose files never change.
    pub(super) revision: String,
}

impl Source for Client {
    fn open(&self, file: &RemoteFile, range: Range<u64>) -> Result<RangeBody, RequestError> {
        let response = self.request(&file.name, || create_range_request(&range, file.size), |_| false)?;
        RangeBody::from_response(response, range, file.size)
    }

    fn explain_error(&self, name: &str, error: RequestError) -> ModelError {
        let (model, endpoint) = (&self.id.model_name, self.http.options.get_redacted_endpoint());
        let create_denied_error = |reason| ModelError::Denied {
            model: model.clone(),
            why: format!("{reason}, and {}", self.get_token_hint()),
        };
        let reason = match error {
            RequestError::Status { code, .. } if code == "GatedRepo" => {
                let repository = &self.id.repository;
                return create_denied_error(format!("it is gated: accept its terms at {endpoint}/{repository}"));
            }
            RequestError::Status { status: status @ (401 | 403), .. } => {
                return create_denied_error(format!(
                    "there is no such directory, and {endpoint} refused {name} (HTTP status {status}); check the name"
                ));
            }
            RequestError::Status { status, .. } => format!("HTTP status {status}"),
            RequestError::RateLimited(limit) => limit.describe() + "; try later, or set HF_TOKEN for a higher limit",
            RequestError::Transient(reason) | RequestError::Permanent(reason) => reason,
        };
        create_download_error(model, format!("{name} from {endpoint}: {reason}"))
    }
}

fn percent_encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

fn parse_http_url(text: &str) -> Option<Uri> {
    text.parse().ok().filter(|uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")))
}

fn resolve_redirect(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (from.scheme_str()?, from.authority()?);
    parse_http_url(&if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else if location.split(['/', '?']).next()?.contains(':') {
        location.to_owned()
    } else {
        format!("{scheme}://{authority}{}/{location}", from.path().rsplit_once('/')?.0)
    })
}

impl Client {
    pub(super) fn new(options: &HubOptions, id: &ModelId) -> Self {
        Self { http: HttpClient::new(options), id: id.clone(), revision: id.revision.clone() }
    }

    /// Returns the revision's commit and the file's metadata. The commit and `version_tag` are safe to use as file
    /// names.
    pub(super) fn fetch_file_info(&self, name: &str) -> Result<(String, RemoteFile), RequestError> {
        let (mut commit, mut etag, mut size) = (None, None, None);
        let create_request = || Builder::new().method("HEAD");
        self.request(name, create_request, |response| {
            // A redirect describes the file in `x-linked-*`. Its plain headers describe only itself.
            let is_final = response.status().is_success();
            let find =
                |linked, plain| get_header(response, linked).or(get_header(response, plain).filter(|_| is_final));
            commit = commit.take().or(get_header(response, "x-repo-commit").map(str::to_owned));
            etag = etag.take().or(find("x-linked-etag", "etag").map(unquote_etag));
            size = size.or(find("x-linked-size", "content-length").and_then(|size| size.parse::<u64>().ok()));
            commit.is_some() && etag.is_some() && size.is_some()
        })?;
        let is_name = |etag: &String| {
            (1..=128).contains(&etag.len()) && etag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        let create_header_error = |header_name| {
            RequestError::Permanent(format!("the response has no valid {header_name}; is it a Hugging Face hub?"))
        };
        let commit = commit.filter(|commit| is_commit(commit)).ok_or_else(|| create_header_error("commit"))?;
        let version_tag = etag.filter(is_name).ok_or_else(|| create_header_error("ETag"))?;
        let size = size.ok_or_else(|| create_header_error("size"))?;
        // The ETag is the SHA-256 of a large file, or git's id of a small one.
        let parse_etag = |algorithm| Checksum::from_hex(algorithm, &version_tag);
        let checksum = parse_etag(Algorithm::Sha256).or_else(|| parse_etag(Algorithm::GitSha1));
        Ok((commit, RemoteFile { name: name.to_owned(), size, version_tag, checksum, etag: None }))
    }

    /// Follows redirects until a response has content or satisfies `is_sufficient`.
    fn request(
        &self,
        name: &str,
        create_request: impl Fn() -> Builder,
        mut is_sufficient: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, RequestError> {
        let reject = |reason: &str| Err(RequestError::Permanent(reason.into()));
        let (endpoint, revision) = (self.http.options.endpoint.trim_end_matches('/'), percent_encode(&self.revision));
        let path = name.split('/').map(percent_encode).collect::<Vec<_>>().join("/");
        let Some(first) = parse_http_url(&format!("{endpoint}/{}/resolve/{revision}/{path}", self.id.repository))
        else {
            return reject("the endpoint must be an address that starts with https:// or http://");
        };
        let token = self.http.options.get_endpoint_token();
        if token.is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return reject("the access token holds a space or a character outside ASCII");
        }

        let mut uri = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = create_request().uri(&uri);
            let is_endpoint = uri.scheme() == first.scheme() && uri.authority() == first.authority();
            if let Some(token) = token.filter(|_| is_endpoint) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let response = self.http.send(request)?;
            match response.status().as_u16() {
                status @ 400.. => {
                    let code = get_header(&response, "x-error-code").unwrap_or_default().to_owned();
                    return Err(RequestError::Status { status, code });
                }
                status if is_sufficient(&response) || status < 300 => return Ok(response),
                _ => {}
            }
            uri = (get_header(&response, "location").and_then(|location| resolve_redirect(&uri, location)))
                .ok_or_else(|| RequestError::Permanent("a redirect has no valid `location` header".into()))?;
        }
        Err(RequestError::Permanent(format!("more than {MAX_REDIRECTS} redirects")))
    }

    pub(super) fn create_invalid_error(&self, reason: impl Into<String>) -> ModelError {
        ModelError::Invalid { path: self.id.model_name.clone().into(), why: reason.into() }
    }

    /// Explains a failure of the first request, for `config.json`, which determines whether the model exists.
    pub(super) fn explain_config_error(&self, error: RequestError, has_fallback: bool) -> ModelError {
        let endpoint = self.http.options.get_redacted_endpoint();
        let not_found = |reason| create_not_found_error(&self.id.model_name, reason);
        match error {
            RequestError::Status { code, .. } if code == "RevisionNotFound" => {
                not_found(format!("it has no revision `{}` on {endpoint}", self.id.revision))
            }
            RequestError::Status { code, .. } if code == "EntryNotFound" => self.create_invalid_error(format!(
                "it has no {CONFIG_FILE}, as is usual for GGUF files and adapters. {GGUF_UNSUPPORTED_MESSAGE}"
            )),
            // The hub returns 401 for a nonexistent model, so as not to reveal private ones.
            RequestError::Status { status, code } if status == 404 || code == "RepoNotFound" => not_found(format!(
                "there is no such directory, and {endpoint} has no such model; if it is private, {}",
                self.get_token_hint()
            )),
            RequestError::Transient(reason) if !has_fallback => {
                let reason =
                    format!("there is no such directory or cached copy, and {endpoint} is not available ({reason})");
                create_download_error(&self.id.model_name, reason + "; HF_ENDPOINT can name a mirror")
            }
            error => self.explain_error(CONFIG_FILE, error),
        }
    }

    fn get_token_hint(&self) -> &'static str {
        match self.http.options.get_endpoint_token() {
            Some(_) => "check that the token (HF_TOKEN) is valid and has access",
            None if self.http.options.saved_token.is_some() => {
                "set HF_TOKEN to a token that has access, as the saved token is sent to huggingface.co only"
            }
            None => "set HF_TOKEN to a token that has access",
        }
    }
}
