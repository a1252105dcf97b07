//! Writes a server's address to the endpoint file after a successful readiness probe.

use std::path::{Path, PathBuf};
use std::time::Duration;

use chrono::{SecondsFormat, Utc};
use metainfer_util::atomic;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::file::{self, FORMAT, Fields};
use super::{Address, EndpointError, Receipt};
use crate::ApiKey;
use crate::protocol::fields::some_text;
use crate::remote::Remote;
use crate::remote::probe::{NotReadyError, ProbeResult};

/// What [`RefreshOptions::confirm`] must be for the file to be written.
pub const PHRASE: &str = "刷新推理端点";

/// The settings of a [`refresh`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RefreshOptions {
    /// The endpoint file. Its directory must exist.
    pub file: PathBuf,
    /// [`PHRASE`] writes the file, and an empty string makes it a dry run. Anything else is an error.
    pub confirm: String,
    /// The server's key. Without one, the file's `bearer` is used and kept. A dry run sends that to no new address.
    pub key: Option<ApiKey>,
    /// Recorded as `refreshed_by_run_id`.
    pub run_id: Option<String>,
    /// The maximum number of probe attempts.
    pub tries: u32,
    /// The timeout of each attempt.
    pub timeout: Duration,
    /// The delay between attempts.
    pub pause: Duration,
}

impl Default for RefreshOptions {
    fn default() -> Self {
        Self {
            file: "inference-endpoint.json".into(),
            confirm: String::new(),
            key: None,
            run_id: None,
            tries: 3,
            timeout: Duration::from_secs(10),
            pause: Duration::from_secs(1),
        }
    }
}

/// Probes the server at `address` for readiness and key validity, then replaces the file atomically.
/// After an error, or if the future is dropped, the file is as it was. It needs a tokio runtime with I/O and time enabled.
pub async fn refresh(address: &Address, options: &RefreshOptions) -> Result<Receipt, EndpointError> {
    let is_confirmed = match options.confirm.trim() {
        PHRASE => true,
        "" => false,
        _ => return Err(EndpointError::Confirmation),
    };
    let provided = options.key.clone().filter(|key| !key.secret().is_empty());
    let before = read_current_fields(&options.file)?;
    let is_new_address = file::parse_address(&before).ok().as_ref() != Some(address);
    let withholds_key = provided.is_none() && !is_confirmed && is_new_address;
    let key =
        provided.map_or_else(|| read_stored_key(&before, address), |key| Ok(Some(key)))?.filter(|_| !withholds_key);
    let remote = Remote::new(address.clone(), key.clone()).map_err(EndpointError::Key)?;
    let (probed, is_key_unchecked) = match probe(&remote, options).await {
        // Health is probed first and needs no key, so a server that is still loading does not pass.
        Err(EndpointError::Key(_)) if withholds_key => (ProbeResult::default(), true),
        probed => (probed?, false),
    };

    // Read again, since the probe may have taken half a minute.
    let mut fields = read_current_fields(&options.file)?;
    let receipt = Receipt {
        written: is_confirmed,
        is_key_unchecked,
        file: options.file.clone(),
        address: address.clone(),
        previous: file::parse_address(&fields).ok(),
        gpu_name: some_text(&probed.gpu["name"]),
        gpu_memory_gb: some_text(&probed.gpu["memory_gb"]).filter(|size| size != "0.0"),
        size_tier: some_text(&probed.tier["size_tier"]),
        quantization: some_text(&probed.tier["quantization"]),
        model: probed.model,
        refreshed_at: Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true),
    };
    if receipt.written {
        let own = json!({
            "format": FORMAT,
            "bearer": key.as_ref().map_or("", ApiKey::secret),
            "refreshed_by_run_id": options.run_id,
        });
        merge(&mut fields, receipt.fields());
        merge(&mut fields, own);
        file::replace(&options.file, fields)?;
    }
    Ok(receipt)
}

fn read_stored_key(fields: &Fields, address: &Address) -> Result<Option<ApiKey>, EndpointError> {
    let key = file::parse_key(fields);
    let was_https = file::parse_address(fields).is_ok_and(|old| old.scheme() == "https");
    if key.is_some() && address.scheme() == "http" && was_https {
        let reason =
            format!("the file's key was kept for HTTPS, and {address} is plain HTTP: give the key to use there");
        return Err(EndpointError::Key(reason));
    }
    Ok(key)
}

/// An unparsable file is an error, since replacing it would lose its other fields.
fn read_current_fields(path: &Path) -> Result<Fields, EndpointError> {
    match path.try_exists() {
        Ok(false) if atomic::get_parent_directory(path).is_dir() => Ok(Fields::new()),
        Ok(false) => Err(file::file_error(path, "is in a directory that does not exist")),
        _ => file::fields(path, &file::read_bytes(path)?),
    }
}

async fn probe(remote: &Remote, options: &RefreshOptions) -> Result<ProbeResult, EndpointError> {
    let mut attempt = 1;
    loop {
        let error = match remote.probe(options.timeout).await {
            Ok(probed) => return Ok(probed),
            Err(error) => error,
        };
        let message = format!("{} {error}", remote.address);
        match error {
            NotReadyError::Unauthorized { .. } => return Err(EndpointError::Key(message)),
            _ if attempt < options.tries => tracing::info!("{message}; trying again"),
            NotReadyError::Transport(_) => return Err(EndpointError::Unreachable(message)),
            _ => return Err(EndpointError::NotReady(message)),
        }
        sleep(options.pause).await;
        attempt += 1;
    }
}

/// Keeps the keys that `new` lacks, inside `gpu` and `tier` too.
fn merge(fields: &mut Fields, new: Value) {
    let Value::Object(new) = new else { return };
    for (name, value) in new {
        match fields.entry(name).or_insert(Value::Null) {
            Value::Object(inner) if value.is_object() => merge(inner, value),
            old => *old = value,
        }
    }
}
