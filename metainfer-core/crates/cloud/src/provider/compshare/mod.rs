//! CompShare (优云智算). Requests use the same parameters as its official CLI.

mod offers;
mod wire;

use std::time::Duration;

use serde_json::Value;

use self::wire::Fields;
use super::http::Client;
use super::response::{Pagination, get_items, parse_number, parse_price, some_text, text};
use super::{Access, Disk, Error, ErrorKind, Instance, Offer, Password, Provider, State, Wanted, secrets};

const CREATE: &str = "CreateCompShareInstance";

const DESCRIBE: &str = "DescribeCompShareInstance";

const HOSTS: Pagination = Pagination { rows: "UHostSet", total: "TotalCount", id: "UHostId" };

/// An account at CompShare. Prices are in yuan.
#[derive(Debug)]
pub struct CompShare {
    client: Client,
    public_key: Password,
    private_key: Password,
    project: Option<String>,
}

impl CompShare {
    /// Creates a client for this API key pair. No request is sent.
    pub fn new(public_key: &str, private_key: &str) -> Result<Self, Error> {
        let public_key = secrets::parse_key("CompShare's public key", public_key)?;
        let private_key = secrets::parse_key("CompShare's private key", private_key)?;
        let client = Client::new("CompShare", "https://api.compshare.cn", &[&public_key, &private_key]);
        Ok(Self { client, public_key, private_key, project: None })
    }

    /// Reads `COMPSHARE_PUBLIC_KEY` and `COMPSHARE_PRIVATE_KEY`, and optionally `COMPSHARE_PROJECT_ID`,
    /// `COMPSHARE_BASE_URL` and the standard proxy variables.
    pub fn from_env() -> Result<Self, Error> {
        let public_key = secrets::read_required_variable("COMPSHARE_PUBLIC_KEY")?;
        let mut account = Self::new(&public_key, &secrets::read_required_variable("COMPSHARE_PRIVATE_KEY")?)?;
        account.client.read_env("COMPSHARE_BASE_URL")?;
        Ok(Self { project: secrets::read_variable("COMPSHARE_PROJECT_ID"), ..account })
    }

    /// Overrides the API's base URL, which must be `https` or loopback.
    pub fn with_base_url(mut self, url: &str) -> Result<Self, Error> {
        self.client.set_base_url(url)?;
        Ok(self)
    }

    /// Uses the project `id` instead of the default one. Required for sub-accounts.
    pub fn with_project(self, id: &str) -> Self {
        Self { project: Some(id.trim().to_owned()).filter(|id| !id.is_empty()), ..self }
    }

    /// Sets the per-request timeout, by default 60 s.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.client.set_timeout(timeout);
        self
    }

    /// Returns `(zone, region)` pairs.
    fn list_zones(&self) -> Result<Vec<(String, String)>, Error> {
        let action = "DescribeCompShareSupportZone";
        let response = self.send_query(action, Vec::new())?;
        let pair = |row: &Value| some_text(&row["Zone"]).zip(some_text(&row["Region"]));
        let zones: Vec<_> = get_items(&response["ZoneInfo"]).iter().filter_map(pair).collect();
        if zones.is_empty() {
            return Err(self.client.create_error(action, ErrorKind::Unavailable, "the reply lists no zone"));
        }
        Ok(zones)
    }

    fn describe_instance(&self, id: &str) -> Result<Value, Error> {
        // An empty filter lists every instance.
        if id.trim().is_empty() {
            return Err(self.client.create_error(DESCRIBE, ErrorKind::Invalid, "the instance's id is empty"));
        }
        let listing = self.list_pages(DESCRIBE, &vec![("UHostIds.0", id.into())], HOSTS)?;
        if let Some(host) = listing.rows.iter().find(|host| host["UHostId"] == id) {
            return Ok(host.clone());
        }
        listing.require_complete("CompShare")?;
        Err(self.client.create_error(DESCRIBE, ErrorKind::NotFound, &self.client.secrets.redact_excerpt(id, "")))
    }

    /// Returns the fields that identify an instance in a mutating request.
    fn get_instance_fields(&self, id: &str) -> Result<Fields, Error> {
        let host = self.describe_instance(id)?;
        let zone = text(&host["Zone"]);
        let region = match some_text(&host["Region"]) {
            Some(region) => Some(region),
            None => self.list_zones()?.into_iter().find(|(name, _)| *name == zone).map(|(_, region)| region),
        };
        let unknown_region =
            || self.client.create_error(DESCRIBE, ErrorKind::Unavailable, "the instance is in no known region");
        Ok(vec![("Region", region.ok_or_else(unknown_region)?), ("Zone", zone), ("UHostId", id.into())])
    }
}

impl Provider for CompShare {
    fn name(&self) -> &str {
        "compshare"
    }

    fn offers(&self, requirements: &Wanted) -> Result<Vec<Offer>, Error> {
        self.search_offers(&requirements.normalize()?)
    }

    fn instances(&self) -> Result<Vec<Instance>, Error> {
        let hosts = self.list_pages(DESCRIBE, &Vec::new(), HOSTS)?.require_complete("CompShare")?;
        Ok(hosts.iter().map(parse_instance).collect())
    }

    fn create(&self, name: &str, offer: &Offer) -> Result<String, Error> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.,:-".contains(c) || ('一'..='龥').contains(&c);
        if !(1..=63).contains(&name.chars().count()) || !name.chars().all(is_allowed) {
            let rule = "the name must be 1 to 63 letters, digits, Chinese characters and _ . , : -";
            return Err(self.client.create_error(CREATE, ErrorKind::Invalid, rule));
        }
        let mut fields = [offers::build_offer_fields(offer)?, offers::build_platform_fields()].concat();
        fields.extend([("GPU", offer.parse_detail("gpu_count")?), ("CPU", offer.parse_detail("cores")?)]);
        fields.extend([("Memory", offer.parse_detail("memory_mb")?), ("Name", name.into())]);
        fields.extend([("Quantity", "1".into()), ("MaxCount", "1".into())]);
        let response = self.send_mutation(CREATE, fields)?;
        let id =
            [&response["UHostIds"][0], &response["UHostIds"], &response["UHostId"]].into_iter().find_map(some_text);
        id.ok_or_else(|| self.client.create_error(CREATE, ErrorKind::Lost, "the reply names no instance"))
    }

    fn start(&self, id: &str) -> Result<(), Error> {
        self.send_mutation("StartCompShareInstance", self.get_instance_fields(id)?).map(drop)
    }

    fn stop(&self, id: &str) -> Result<(), Error> {
        self.send_mutation("StopCompShareInstance", self.get_instance_fields(id)?).map(drop)
    }

    fn delete(&self, id: &str, disk: Disk) -> Result<(), Error> {
        let mut fields = self.get_instance_fields(id)?;
        fields.push(("ReleaseUDisk", (disk == Disk::Release).to_string()));
        self.send_mutation("TerminateCompShareInstance", fields).map(drop)
    }

    fn access(&self, id: &str) -> Result<Access, Error> {
        let host = self.describe_instance(id)?;
        let is_running = parse_instance(&host).state == State::Running;
        let Some(ssh_command) = some_text(&host["SshLoginCommand"]).filter(|_| is_running) else {
            return Err(self.client.create_error(DESCRIBE, ErrorKind::WrongState, "it is not running with SSH yet"));
        };
        // Older instances return the password unencoded.
        let password =
            some_text(&host["Password"]).map(|encoded| secrets::decode_printable(&encoded).unwrap_or(encoded));
        Ok(Access::new(ssh_command, password.map(Password::new)))
    }
}

fn parse_instance(host: &Value) -> Instance {
    let state = match text(&host["State"]).as_str() {
        "Initializing" | "Pending" | "Starting" | "Rebooting" => State::Starting,
        "Running" => State::Running,
        "Stopping" => State::Stopping,
        "Stopped" => State::Stopped,
        "Install Fail" => State::Failed,
        _ => State::Other,
    };
    let is_hourly = |row: &Value| ["Postpay", "Dynamic", "Spot"].iter().any(|kind| row["ChargeType"] == *kind);
    let disks = get_items(&host["DiskPriceInfo"]).iter().filter(|disk| is_hourly(disk)).map(|disk| &disk["Price"]);
    let extras = disks.chain([&host["CompShareImagePrice"]]);
    let price = sum_prices(&host["InstancePrice"], extras).filter(|_| is_hourly(host));
    let instance = Instance::new(text(&host["UHostId"]), text(&host["Name"]), state, text(&host["Zone"]));
    Instance { gpu: some_text(&host["GpuType"]), price, ..instance }
}

fn sum_prices<'a>(machine: &Value, extras: impl IntoIterator<Item = &'a Value>) -> Option<f64> {
    let sum = parse_price(machine)? + extras.into_iter().filter_map(parse_number).sum::<f64>();
    // Unrounded, 1.1 + 0.1 would exceed a `max_price` of 1.2.
    Some((sum * 1e6).round() / 1e6)
}
