//! The object store's HTTP client: listing, checksums and content. Requests use S3 Signature Version 4 in the query
//! string.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use metainfer_model::ModelError;
use roxmltree::{Document, Node};
use rusty_s3::{Bucket, Credentials, S3Action};
use ureq::Body;
use ureq::http::request::Builder;
use ureq::http::{Request, Response};

use super::address::{COS, S3, StoreUrl, is_cos_host};
use crate::HubOptions;
use crate::checksum::{Algorithm, Checksum, encode_hex};
use crate::error::{create_download_error, create_not_found_error};
use crate::source::{
    HttpClient, RangeBody, RemoteFile, RequestContext, RequestError, Source, create_range_request, get_header,
    unquote_etag,
};

const CHANGED_MESSAGE: &str = "it changed in the store during the download; fetch it again once the upload is over";
/// Each request is signed just before it is sent, so this only allows for clock skew.
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(3600);
/// S3 returns these in base64, and only on request.
const S3_CHECKSUMS: [(&str, Algorithm); 4] = [
    ("x-amz-checksum-sha256", Algorithm::Sha256),
    ("x-amz-checksum-crc64nvme", Algorithm::Crc64Nvme),
    ("x-amz-checksum-crc32c", Algorithm::Crc32c),
    ("x-amz-checksum-crc32", Algorithm::Crc32),
];
/// In decimal. COS may use the `x-amz` prefix in response to a request with an S3 signature.
const COS_CHECKSUMS: [&str; 2] = ["x-cos-hash-crc64ecma", "x-amz-hash-crc64ecma"];

pub(super) struct Client {
    http: HttpClient,
    store_url: StoreUrl,
    bucket: Bucket,
    credentials: Option<Credentials>,
}

/// Elements are found by their local names, as COS leaves out S3's namespace.
fn get_child_text<'a>(node: Node<'a, '_>, name: &str) -> Option<&'a str> {
    node.children().find(|child| child.tag_name().name() == name)?.text()
}

fn parse_checksum_headers(response: &Response<Body>) -> Option<Checksum> {
    let cos = COS_CHECKSUMS.iter().find_map(|name| get_header(response, name)?.parse::<u64>().ok());
    // A composite value is a checksum of the upload's parts, whose sizes are not known here.
    let is_full_object = get_header(response, "x-amz-checksum-type") != Some("COMPOSITE");
    let s3 = |&(name, algorithm): &(&str, Algorithm)| {
        let bytes = BASE64_STANDARD.decode(get_header(response, name).filter(|_| is_full_object)?).ok()?;
        Checksum::from_hex(algorithm, &encode_hex(&bytes))
    };
    let cos = cos.and_then(|crc| Checksum::from_hex(Algorithm::Crc64Xz, &format!("{crc:016x}")));
    cos.or_else(|| S3_CHECKSUMS.iter().find_map(s3))
}

/// The ETag of an unencrypted single-part upload is its MD5. A multipart ETag ends in the part count, so it fails to
/// parse.
fn parse_md5_etag(response: &Response<Body>, host: &str) -> Option<Checksum> {
    let is_aws = host.ends_with(".amazonaws.com") || host.ends_with(".amazonaws.com.cn");
    let is_opaque = response.headers().iter().any(|(name, value)| match name.as_str() {
        // AWS encrypts every object this way and keeps the MD5 as ETag. Other providers do not guarantee that.
        "x-amz-server-side-encryption" => !(is_aws && value == "AES256"),
        "x-amz-storage-class" => value == "EXPRESS_ONEZONE",
        name => name.contains("-server-side-encryption") || name.starts_with("x-cos-"),
    });
    let etag = get_header(response, "etag").filter(|_| !is_opaque && !is_cos_host(host))?;
    Checksum::from_hex(Algorithm::Md5, etag.trim_matches('"'))
}

impl Client {
    pub(super) fn new(store_url: &StoreUrl, options: &HubOptions) -> Result<Self, String> {
        let (credentials, bucket) = (store_url.get_credentials(options)?, store_url.create_bucket(options)?);
        Ok(Self { http: HttpClient::new(options), store_url: store_url.clone(), bucket, credentials })
    }

    /// The size and version tag of every object under the prefix, by key. Keys are not validated yet.
    pub(super) fn list(&self, context: RequestContext) -> Result<BTreeMap<String, (u64, String)>, RequestError> {
        let (mut objects, mut marker) = (BTreeMap::new(), None);
        loop {
            let page = context.run_with_retries(|| self.fetch_list_page(marker.as_deref()))?;
            let create_listing_error =
                || RequestError::Permanent("the response is not an object listing; is it an S3 server?".into());
            let page = Document::parse(page.trim_start()).map_err(|_| create_listing_error())?;
            let root = Some(page.root_element()).filter(|root| root.tag_name().name() == "ListBucketResult");
            let (root, previous_count, mut last) = (root.ok_or_else(create_listing_error)?, objects.len(), None);
            for object in root.children().filter(|child| child.tag_name().name() == "Contents") {
                let size = get_child_text(object, "Size").and_then(|size| size.parse().ok());
                let (key, size) = get_child_text(object, "Key").zip(size).ok_or_else(create_listing_error)?;
                let version_tag = get_child_text(object, "ETag").map(unquote_etag).filter(|etag| !etag.is_empty());
                let version_tag = version_tag.or_else(|| get_child_text(object, "LastModified").map(str::to_owned));
                objects.insert(key.to_owned(), (size, version_tag.ok_or_else(create_listing_error)?));
                last = Some(key);
            }
            if get_child_text(root, "IsTruncated") != Some("true") {
                return Ok(objects);
            }
            let next = get_child_text(root, "NextMarker").or(last).map(str::to_owned);
            if next.is_none() || next == marker || (last.is_some() && objects.len() == previous_count) {
                let reason = "the object listing is truncated, and its pagination does not advance";
                return Err(RequestError::Permanent(reason.into()));
            }
            marker = next;
        }
    }

    /// Uses ListObjects v1, the only version that COS documents.
    fn fetch_list_page(&self, marker: Option<&str>) -> Result<String, RequestError> {
        let mut action = self.bucket.get_object(self.credentials.as_ref(), "");
        for (name, value) in [("prefix", self.store_url.prefix()), ("marker", marker.unwrap_or_default().to_owned())] {
            if !value.is_empty() {
                action.query_mut().insert(name, value);
            }
        }
        let page = self.send(Request::get(action.sign(SIGNATURE_LIFETIME).as_str()))?.body_mut().read_to_string();
        page.map_err(|error| RequestError::Transient(format!("the transfer was interrupted ({error})")))
    }

    fn send(&self, request: Builder) -> Result<Response<Body>, RequestError> {
        let mut response = self.http.send(request)?;
        if response.status().is_success() {
            return Ok(response);
        }
        let is_word =
            |word: &&str| word.len() < 64 && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        let region = get_header(&response, "x-amz-bucket-region").filter(is_word);
        if let Some(region) = region.filter(|region| *region != self.bucket.region())
            && matches!(response.status().as_u16(), 300..=400)
        {
            let variable = self.store_url.kind.region_variable;
            return Err(RequestError::Permanent(format!("the bucket is in another region; set {variable}={region}")));
        }
        // Only the error code is kept, because the rest of the body may echo the key id and the signature.
        let body = response.body_mut().with_config().limit(1 << 16).read_to_string().unwrap_or_default();
        let body = Document::parse(body.trim_start()).ok();
        let code = body.as_ref().and_then(|body| get_child_text(body.root_element(), "Code")).filter(is_word);
        Err(RequestError::Status { status: response.status().as_u16(), code: code.unwrap_or_default().to_owned() })
    }
}

impl Source for Client {
    fn fetch_checksum(&self, file: &mut RemoteFile) -> Result<(), RequestError> {
        let key = self.store_url.prefix() + &file.name;
        let mut action = self.bucket.head_object(self.credentials.as_ref(), &key);
        let mut request = Request::builder().method("HEAD");
        if self.store_url.kind == S3 {
            action.headers_mut().insert("x-amz-checksum-mode", "ENABLED");
            request = request.header("x-amz-checksum-mode", "ENABLED");
        }
        let response = self.send(request.uri(action.sign(SIGNATURE_LIFETIME).as_str()))?;
        if get_header(&response, "content-length").is_some_and(|length| length.parse() != Ok(file.size)) {
            return Err(RequestError::Permanent(CHANGED_MESSAGE.into()));
        }
        file.etag = get_header(&response, "etag").map(unquote_etag);
        let host = self.bucket.base_url().host_str().filter(|_| self.store_url.kind == S3);
        let reported = parse_checksum_headers(&response).or_else(|| parse_md5_etag(&response, host?));
        file.checksum = file.checksum.take().or(reported);
        Ok(())
    }

    fn open(&self, file: &RemoteFile, range: Range<u64>) -> Result<RangeBody, RequestError> {
        let key = self.store_url.prefix() + &file.name;
        let url = self.bucket.get_object(self.credentials.as_ref(), &key).sign(SIGNATURE_LIFETIME);
        match self.send(create_range_request(&range, file.size).uri(url.as_str())) {
            Err(RequestError::Status { status: 416, .. }) => Err(RequestError::Permanent(CHANGED_MESSAGE.into())),
            Ok(response) => match (get_header(&response, "etag").map(unquote_etag), &file.etag) {
                (Some(actual), Some(expected)) if actual != *expected => {
                    Err(RequestError::Permanent(CHANGED_MESSAGE.into()))
                }
                _ => RangeBody::from_response(response, range, file.size),
            },
            Err(error) => Err(error),
        }
    }

    fn explain_error(&self, name: &str, error: RequestError) -> ModelError {
        let StoreUrl { model, kind, bucket, .. } = &self.store_url;
        let (host, keys) = (self.bucket.base_url().authority(), kind.key_variables);
        let create_error = |reason| create_download_error(model, format!("{name} from {host}: {reason}"));
        let (status, code) = match error {
            RequestError::Status { status, code } => (status, code),
            RequestError::RateLimited(limit) => return create_error(limit.describe()),
            RequestError::Transient(reason) | RequestError::Permanent(reason) => return create_error(reason),
        };
        let status_text = format!("HTTP status {status} {code}");
        let message = format!("{host} refused {name} ({})", status_text.trim_end());
        let reason = match (status, code.as_str()) {
            (_, "NoSuchBucket") => {
                let hint =
                    if *kind == COS { "; its name ends in `-APPID`, and the region must be its own" } else { "" };
                return create_not_found_error(model, format!("{host} has no bucket `{bucket}`{hint}"));
            }
            (_, "InvalidObjectState") => format!("{message}: restore it from the archive"),
            (401 | 403, _) if self.credentials.is_none() => format!("{message}; set {keys}"),
            (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => {
                format!("{message}; check {keys}, that they may list and read it, and this machine's clock")
            }
            (300..=400, _) => {
                return create_download_error(model, format!("{message}; is {} right?", kind.region_variable));
            }
            _ => return create_download_error(model, message),
        };
        ModelError::Denied { model: model.clone(), why: reason }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn etag_is_md5_only_for_unencrypted_single_part_upload() {
        const SUM: &str = "\"25f9e794323b453885f5181f1b624d0b\"";
        let (aws, self_hosted, encryption) =
            ("b.s3.us-east-1.amazonaws.com", "127.0.0.1", "x-amz-server-side-encryption");
        for (host, etag, (name, value), is_md5) in [
            (self_hosted, SUM, ("server", "SeaweedFS"), true),
            (aws, SUM, (encryption, "AES256"), true),
            (self_hosted, SUM, (encryption, "AES256"), false),
            (aws, SUM, (encryption, "aws:kms"), false),
            (aws, SUM, ("x-amz-server-side-encryption-customer-algorithm", "AES256"), false),
            (aws, SUM, ("x-amz-storage-class", "EXPRESS_ONEZONE"), false),
            (aws, &SUM.replace("b\"", "b-2\""), ("server", "AmazonS3"), false),
            (self_hosted, &format!("W/{SUM}"), ("server", "nginx"), false),
            ("b-125.cos.ap-beijing.myqcloud.com", SUM, ("server", "tencent-cos"), false),
            (self_hosted, SUM, ("x-cos-request-id", "1"), false),
        ] {
            let response = Response::builder().header("etag", etag).header(name, value).body(Body::builder().data(""));
            assert_eq!(parse_md5_etag(&response.unwrap(), host).is_some(), is_md5, "{host} {etag} {name}: {value}");
        }
    }
}
