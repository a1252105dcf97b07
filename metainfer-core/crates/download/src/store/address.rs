//! Parses an object store URL, and derives the bucket's endpoint from it and the options.

use rusty_s3::{Bucket, Credentials, UrlStyle};

use crate::{HubOptions, StoreOptions};

const COS_DOMAINS: [&str; 2] = [".myqcloud.com", ".tencentcos.cn"];
/// Hosts that use virtual-hosted-style URLs. Other S3 servers use path-style URLs.
const VIRTUAL_HOSTS: [&str; 5] =
    [".amazonaws.com", ".amazonaws.com.cn", ".aliyuncs.com", COS_DOMAINS[0], COS_DOMAINS[1]];

/// A kind of object store: its URL scheme, and the environment variables that error messages name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct StoreKind {
    scheme: &'static str,
    pub key_variables: &'static str,
    pub region_variable: &'static str,
    endpoint_variable: &'static str,
    example_host: &'static str,
}

pub(super) const COS: StoreKind = StoreKind {
    scheme: "cos",
    key_variables: "COS_SECRET_ID and COS_SECRET_KEY",
    region_variable: "COS_REGION",
    endpoint_variable: "COS_ENDPOINT",
    example_host: "cos.ap-guangzhou.myqcloud.com",
};

pub(super) const S3: StoreKind = StoreKind {
    scheme: "s3",
    key_variables: "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    region_variable: "AWS_REGION",
    endpoint_variable: "AWS_ENDPOINT_URL",
    example_host: "s3.example.com:9000",
};

/// A directory in an object store.
#[derive(Clone)]
pub(crate) struct StoreUrl {
    /// The requested model name.
    pub(super) model: String,
    pub(super) kind: StoreKind,
    pub(super) bucket: String,
    /// Such as `cos.ap-guangzhou.myqcloud.com`, where the URL has the bucket's full host name.
    host: Option<String>,
    /// With no slash at either end.
    pub(super) directory: String,
}

pub(super) fn is_cos_host(host: &str) -> bool {
    COS_DOMAINS.iter().any(|domain| host.ends_with(domain))
}

impl StoreUrl {
    /// `None` if `model` is not a URL.
    pub(crate) fn parse(model: &str) -> Option<Result<Self, String>> {
        let (scheme, rest) = model.trim().split_once("://")?;
        Some(Self::from_parts(model, &scheme.to_ascii_lowercase(), rest))
    }

    /// Whether `model` is an object store URL, even a malformed one.
    pub(crate) fn is_store_url(model: &str) -> bool {
        let scheme = model.trim().split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        matches!(scheme.as_deref(), Some("cos" | "s3")) || matches!(Self::parse(model), Some(Ok(_)))
    }

    fn from_parts(model: &str, scheme: &str, rest: &str) -> Result<Self, String> {
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let cos_host = authority.split_once('.').filter(|(_, host)| is_cos_host(authority) && host.starts_with("cos"));
        let (kind, path) = match scheme {
            "cos" => (COS, path.into()),
            "s3" => (S3, path.into()),
            "https" if cos_host.is_some() => (COS, percent_encoding::percent_decode_str(path).decode_utf8_lossy()),
            _ => {
                let supported = "a Hugging Face id such as `owner/name`, `cos://BUCKET/PREFIX` or `s3://BUCKET/PREFIX`";
                return Err(format!("such addresses are not supported; pass a directory, {supported}"));
            }
        };
        if authority.contains([':', '@']) || path.contains('?') {
            let hint = format!("set {}, and {} for a port", kind.key_variables, kind.endpoint_variable);
            return Err(format!("a store's URL holds only a bucket and a directory; {hint}"));
        }
        let (bucket, host) = cos_host.map_or((authority, None), |(bucket, host)| (bucket, Some(host.to_owned())));
        let is_name = |name: &str| {
            name.starts_with(|character: char| character.is_ascii_alphanumeric())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
        };
        if !is_name(bucket) || !is_name(authority) {
            return Err(format!("{authority:?} is not the name of a bucket"));
        }
        let directory = path.trim_matches('/');
        if !directory.is_empty() && !super::is_safe_object_name(directory) {
            return Err("its directory has an empty part, `.`, `..`, a backslash or a control character".into());
        }
        Ok(Self { model: model.to_owned(), kind, bucket: bucket.to_owned(), host, directory: directory.to_owned() })
    }

    /// The canonical form of the URL.
    pub(super) fn origin(&self) -> String {
        format!("{}://{}/{}", self.kind.scheme, self.bucket, self.directory)
    }

    /// The key prefix of the directory's objects.
    pub(super) fn prefix(&self) -> String {
        if self.directory.is_empty() { String::new() } else { format!("{}/", self.directory) }
    }

    fn options<'a>(&self, options: &'a HubOptions) -> &'a StoreOptions {
        if self.kind == COS { &options.cos } else { &options.s3 }
    }

    pub(super) fn get_credentials(&self, options: &HubOptions) -> Result<Option<Credentials>, String> {
        let StoreOptions { key_id, secret, session_token, .. } = self.options(options);
        match (key_id, secret, session_token) {
            (Some(id), Some(secret), Some(token)) => Ok(Some(Credentials::new_with_token(id, secret, token))),
            (Some(id), Some(secret), None) => Ok(Some(Credentials::new(id, secret))),
            (None, None, _) => Ok(None),
            _ => Err(format!("only one of {} is set", self.kind.key_variables)),
        }
    }

    pub(super) fn create_bucket(&self, options: &HubOptions) -> Result<Bucket, String> {
        let StoreOptions { endpoint, region, .. } = self.options(options);
        let region = region.as_deref();
        let StoreKind { region_variable, endpoint_variable, example_host, .. } = self.kind;
        if !region.unwrap_or_default().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
            return Err(format!("{region_variable} is not a region such as `ap-guangzhou` or `us-east-1`"));
        }
        let endpoint = match (endpoint.as_ref().or(self.host.as_ref()), self.kind, region) {
            (Some(endpoint), ..) if endpoint.contains("://") => endpoint.clone(),
            (Some(host), ..) => format!("https://{host}"),
            (None, COS, Some(region)) => format!("https://cos.{region}.myqcloud.com"),
            (None, COS, None) => {
                return Err("set COS_REGION to the bucket's region, such as `ap-guangzhou`".into());
            }
            (None, S3, Some(region)) if region.starts_with("cn-") => {
                format!("https://s3.{region}.amazonaws.com.cn")
            }
            (None, _, region) => format!("https://s3.{}.amazonaws.com", region.unwrap_or("us-east-1")),
        };
        let invalid = || format!("{endpoint_variable} is not an address such as `https://{example_host}`");
        let url = endpoint.parse::<url::Url>().map_err(|_| invalid())?;
        let host = url.host_str().ok_or_else(invalid)?;
        // A certificate covers one more label, so a bucket with a dot in its name must go in the path.
        let is_virtual = self.kind == COS
            || (VIRTUAL_HOSTS.iter().any(|domain| host.ends_with(domain)) && !self.bucket.contains('.'));
        // Cloud consoles display the endpoint with the bucket name included.
        let bucket_prefix = format!("://{}.", self.bucket);
        let has_bucket = is_virtual && host.matches('.').count() > 3;
        let endpoint = if has_bucket { endpoint.replacen(&bucket_prefix, "://", 1) } else { endpoint };
        let host_region = host.rsplit('.').nth(2).filter(|_| is_cos_host(host));
        let region = host_region.filter(|region| region.contains('-')).or(region).unwrap_or("us-east-1").to_owned();
        let style = if is_virtual { UrlStyle::VirtualHost } else { UrlStyle::Path };
        Bucket::new(endpoint.parse().map_err(|_| invalid())?, style, self.bucket.clone(), region).map_err(|_| invalid())
    }
}

#[cfg(test)]
mod tests {
    use metainfer_util::secrets::remove_userinfo_and_query;

    use super::*;
    use crate::tests::create_options;

    /// The bucket's address and region, and the directory. Nothing is sent.
    fn describe_location(url: &str, variables: &[(&str, &str)]) -> Result<String, String> {
        let (store_url, options) = (StoreUrl::parse(url).unwrap()?, create_options(None, variables));
        store_url.get_credentials(&options)?;
        let bucket = store_url.create_bucket(&options)?;
        Ok(format!("{} {} {}", bucket.base_url(), bucket.region(), store_url.directory))
    }

    #[test]
    fn every_cos_url_form_resolves_to_the_virtual_host() {
        let host = "m-125.cos.ap-beijing.myqcloud.com";
        for (url, variables) in [
            ("cos://m-125/a/模型".to_owned(), &[("COS_REGION", " ap-beijing\r\n")][..]),
            (" COS://m-125/a/模型/\n".to_owned(), &[("COS_ENDPOINT", "cos.ap-beijing.myqcloud.com")]),
            ("cos://m-125/a/模型".to_owned(), &[("COS_ENDPOINT", host)]),
            (format!("cos://{host}/a/模型"), &[("COS_REGION", "ap-tokyo")]),
            (format!("https://{host}/a/%E6%A8%A1%E5%9E%8B/"), &[]),
            ("s3://m-125/a/模型".to_owned(), &[("AWS_ENDPOINT_URL", "https://cos.ap-beijing.myqcloud.com/")]),
        ] {
            assert_eq!(describe_location(&url, variables), Ok(format!("https://{host}/ ap-beijing a/模型")), "{url}");
        }
    }

    #[test]
    fn s3_uses_virtual_host_on_aws_and_path_style_elsewhere() {
        for (url, variables, expected) in [
            ("s3://b/m", &[][..], "https://b.s3.us-east-1.amazonaws.com/ us-east-1 m"),
            ("s3://b", &[("AWS_REGION", "cn-north-1")], "https://b.s3.cn-north-1.amazonaws.com.cn/ cn-north-1 "),
            (
                "s3://b.c/m",
                &[("AWS_DEFAULT_REGION", "eu-west-1")],
                "https://s3.eu-west-1.amazonaws.com/b.c/ eu-west-1 m",
            ),
            ("s3://b/m", &[("AWS_ENDPOINT_URL", "http://127.0.0.1:9")], "http://127.0.0.1:9/b/ us-east-1 m"),
        ] {
            assert_eq!(describe_location(url, variables).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn invalid_url_or_setting_error_omits_secrets() {
        for (url, variables, cause) in [
            ("cos://m-125/a", &[][..], "COS_REGION"),
            ("cos://m-125/a", &[("COS_REGION", "广州")], "not a region"),
            ("cos://m-125/a", &[("COS_SECRET_KEY", "hush")], "only one of COS_SECRET_ID"),
            ("s3://b/a", &[("AWS_ENDPOINT_URL", "ftp://me:hush@host")], "AWS_ENDPOINT_URL"),
            ("s3://me:hush/more@b/a", &[], "only a bucket and a directory"),
            ("https://m-125.cos.ap-beijing.myqcloud.com/a?sign=hush", &[], "only a bucket and a directory"),
            ("s3://me:hush?more@b/a", &[], "only a bucket and a directory"),
            ("s3:///a", &[], "not the name of a bucket"),
            ("s3://../a", &[], "not the name of a bucket"),
            ("s3://b/a/../c", &[], "`..`"),
            ("gs://b/a", &[], "not supported"),
        ] {
            let error = describe_location(url, variables).unwrap_err();
            assert!(error.contains(cause), "{url}: {error}");
            assert!(!error.contains("hush") && !remove_userinfo_and_query(url).contains("hush"), "{url}: {error}");
        }
    }
}
