//! Provider request and response types. Prices are per instance-hour, in the provider's currency.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, Password};

/// Instance requirements.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Wanted {
    /// GPU types by the provider's names, such as `4090`, in order of preference.
    pub gpus: Vec<String>,
    /// The number of GPUs in the instance.
    pub gpu_count: u32,
    /// Zones by the provider's names, in order of preference. Empty means any.
    pub zones: Vec<String>,
    /// The user's own image, by name or id. A name also finds its copies in other zones.
    pub image: Option<String>,
    /// The public image for zones that lack `image`, by name or id. Without it the provider picks one, if it can.
    pub stock_image: Option<String>,
    /// The minimum size of the system disk, which stores the models.
    pub disk_gb: Option<u32>,
}

impl Default for Wanted {
    fn default() -> Self {
        Self { gpus: Vec::new(), gpu_count: 1, zones: Vec::new(), image: None, stock_image: None, disk_gb: None }
    }
}

impl Wanted {
    /// Trims and deduplicates the names, drops empty ones, and validates the result.
    pub(super) fn normalize(&self) -> Result<Self, Error> {
        let clean = |text: &String| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        let list = |texts: &[String]| {
            let mut seen = BTreeSet::new();
            texts.iter().filter_map(clean).filter(|text| seen.insert(text.to_lowercase())).collect()
        };
        let requirements = Self {
            gpus: list(&self.gpus),
            zones: list(&self.zones),
            image: self.image.as_ref().and_then(clean),
            stock_image: self.stock_image.as_ref().and_then(clean),
            ..*self
        };
        if requirements.gpus.is_empty() || requirements.gpu_count == 0 {
            return Err(Error::new(ErrorKind::Invalid, "`gpus` must name a GPU type, and `gpu_count` be at least 1"));
        }
        Ok(requirements)
    }
}

/// One GPU type in one zone, with the image that it would boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Offer {
    /// The zone in which the instance would be created.
    pub zone: String,
    /// The GPU type.
    pub gpu: String,
    /// The hourly price, if the provider reports it before creation.
    pub price: Option<f64>,
    /// Whether a GPU is available now, if the provider reports it.
    pub in_stock: Option<bool>,
    /// The id of the image.
    pub image: String,
    /// Whether `image` is the user's own rather than a stock image.
    pub own_image: bool,
    /// Provider-specific creation parameters, such as cores and memory. Never a secret.
    pub details: BTreeMap<String, String>,
}

impl Offer {
    /// An offer of a stock image, with price and stock unknown.
    pub fn new(zone: impl Into<String>, gpu: impl Into<String>, image: impl Into<String>) -> Self {
        let (zone, gpu, image) = (zone.into(), gpu.into(), image.into());
        Self { zone, gpu, price: None, in_stock: None, image, own_image: false, details: BTreeMap::new() }
    }

    pub(super) fn parse_detail<T: std::str::FromStr>(&self, name: &str) -> Result<T, Error> {
        self.details.get(name).and_then(|text| text.parse().ok()).ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("the offer has no valid `{name}`; use one that this provider made"))
        })
    }
}

/// A rented machine.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Instance {
    /// The provider's instance id.
    pub id: String,
    /// The name, which need not be unique.
    pub name: String,
    /// The lifecycle state.
    pub state: State,
    /// The zone. A provider may spell it differently in offers, as AutoDL does.
    pub zone: String,
    /// Its GPU type, where known.
    pub gpu: Option<String>,
    /// The hourly price while it runs, where known.
    pub price: Option<f64>,
}

impl Instance {
    /// An instance whose GPU type and price are unknown.
    pub fn new(id: impl Into<String>, name: impl Into<String>, state: State, zone: impl Into<String>) -> Self {
        Self { id: id.into(), name: name.into(), state, zone: zone.into(), gpu: None, price: None }
    }
}

/// The lifecycle state of an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Being created, started or restarted.
    Starting,
    /// Running and billed.
    Running,
    /// In transition to `Stopped`.
    Stopping,
    /// Off, and holding no GPU.
    Stopped,
    /// Creation failed. The instance can only be deleted.
    Failed,
    /// Any other state, such as saving an image or being deleted, or an unrecognized one.
    Other,
}

/// What happens to an instance's data disks when it is deleted. Exhaustive, since providers must implement every
/// variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Disk {
    /// The disks are kept, and still billed.
    Keep,
    /// The disks are deleted.
    Release,
}

/// SSH credentials for an instance.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Access {
    /// Such as `ssh -p 2222 root@host`.
    pub line: String,
    /// `None` if only key authentication is accepted.
    pub password: Option<Password>,
}

impl Access {
    /// Creates it from an SSH command and an optional password.
    pub fn new(line: impl Into<String>, password: Option<Password>) -> Self {
        Self { line: line.into(), password }
    }
}
