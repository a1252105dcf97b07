//! CompShare's signed form requests, and its return codes.

use serde_json::Value;
use sha1::{Digest, Sha1};

use super::CompShare;
use crate::provider::http::{ApiRequest, Rejection};
use crate::provider::response::{Listing, PAGE_SIZE, Pagination, parse_count, text};
use crate::provider::{Error, ErrorKind};

/// Lists and records are flat, as in `Disks.0.Size`.
pub(super) type Fields = Vec<(&'static str, String)>;

impl CompShare {
    pub(super) fn send_query(&self, action: &str, fields: Fields) -> Result<Value, Error> {
        self.send(action, fields, false)
    }

    pub(super) fn send_mutation(&self, action: &str, fields: Fields) -> Result<Value, Error> {
        self.send(action, fields, true)
    }

    pub(super) fn list_pages(&self, action: &str, fields: &Fields, pagination: Pagination) -> Result<Listing, Error> {
        pagination.read_pages(|_, offset| {
            let page = [("Limit", PAGE_SIZE.to_string()), ("Offset", offset.to_string())];
            self.send_query(action, [&fields[..], &page].concat())
        })
    }

    fn send(&self, action: &str, mut fields: Fields, is_mutating: bool) -> Result<Value, Error> {
        fields.extend([("Action", action.into()), ("PublicKey", self.public_key.expose().into())]);
        fields.extend(self.project.clone().map(|project| ("ProjectId", project)));
        fields.sort();
        let hash = fields.iter().fold(Sha1::new(), |hash, (name, value)| hash.chain_update(name).chain_update(value));
        let signature = format!("{:x}", hash.chain_update(self.private_key.expose()).finalize());
        fields.push(("Signature", signature.clone()));
        let body = form_urlencoded::Serializer::new(String::new()).extend_pairs(&fields).finish();
        let now = chrono::Utc::now().timestamp_millis().to_string();
        let headers = [("content-type", "application/x-www-form-urlencoded"), ("u-timestamp-ms", &now)];
        let call =
            ApiRequest { name: action, is_mutating, path: "/", headers: &headers, body: &body, signature: &signature };
        let names_image = fields.iter().any(|(name, _)| *name == "CompShareImageId");
        self.client.send(&call, |response| {
            let (code, message) = (parse_count(&response["RetCode"])?, text(&response["Message"]));
            let kind = classify_error(code, &message, names_image);
            Some(if code == 0 { Ok(()) } else { Err(Rejection { kind, code: code.to_string(), message }) })
        })
    }
}

/// Lists only definite rejections. Other codes, such as 8433 (service error), may follow a completed operation.
fn classify_error(code: u32, message: &str, names_image: bool) -> Option<ErrorKind> {
    Some(match code {
        8357 | 226604 => ErrorKind::NoStock,
        520 | 8917..=8919 | 226601 | 226602 => ErrorKind::Arrears,
        8095 | 226608 => ErrorKind::InstanceLimit,
        170..=172 | 240 => ErrorKind::BadKey,
        8017 | 8027 | 226603 | 226620 => ErrorKind::MissingImage,
        230 if message.contains("CompShareImageId") => ErrorKind::MissingImage,
        // "No such resource", which refers to whichever resource the request named.
        8039 | 8351 if names_image => ErrorKind::MissingImage,
        8039 | 8351 => ErrorKind::NotFound,
        8010 | 8436 | 8903 | 8905 | 8964 | 226609 => ErrorKind::WrongState,
        8441 | 226619 => ErrorKind::Unavailable,
        210 | 220 | 230 | 280 | 8116 | 8226 | 8315 | 8333 | 8374 | 226606 | 226611 => ErrorKind::Refused,
        _ => return None,
    })
}
