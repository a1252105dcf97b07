//! AutoDL's Pro instances. The API reports neither stock nor price before creation, and other instances have no API.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use metainfer_util::sync::lock_ignoring_poison;
use serde_json::{Value, json};

use super::http::{ApiRequest, Client, Rejection};
use super::response::{Listing, PAGE_SIZE, Pagination, parse_count, parse_price, some_text, text};
use super::{Access, Disk, Error, ErrorKind, Instance, Offer, Password, Provider, State, Wanted, secrets};

/// The zone of an offer that leaves the choice to AutoDL.
const ANY_ZONE: &str = "any";

/// The base disk size, which can be extended by up to 500 GB.
const BASE_DISK_GB: u32 = 30;

/// The host's driver must support CUDA 12.8, so that it is no older than a typical image's toolkit.
const MIN_CUDA_VERSION: u32 = 128;

const POWERED_STATES: [State; 3] = [State::Starting, State::Running, State::Stopping];

/// An account at AutoDL, for its Pro instances. GPU types are its spec ids, such as `5090-p`. Prices are in yuan.
#[derive(Debug)]
pub struct AutoDl {
    client: Client,
    token: Password,
    /// Cached by id and state, since each lookup costs a request.
    prices: Mutex<HashMap<(String, State), f64>>,
}

impl AutoDl {
    /// Creates a client for this developer token. No request is sent.
    pub fn new(token: &str) -> Result<Self, Error> {
        // Users often include the `Bearer` prefix, which AutoDL rejects.
        let token = token.split_once("Bearer ").map_or(token, |(_, token)| token);
        let token = secrets::parse_key("AutoDL's token", token)?;
        let client = Client::new("AutoDL", "https://api.autodl.com", &[&token]);
        Ok(Self { client, token, prices: Mutex::default() })
    }

    /// Reads `AUTODL_TOKEN`, and optionally `AUTODL_BASE_URL` and the standard proxy variables.
    pub fn from_env() -> Result<Self, Error> {
        let mut account = Self::new(&secrets::read_required_variable("AUTODL_TOKEN")?)?;
        account.client.read_env("AUTODL_BASE_URL")?;
        Ok(account)
    }

    /// Overrides the API's base URL, which must be `https` or loopback.
    pub fn with_base_url(mut self, url: &str) -> Result<Self, Error> {
        self.client.set_base_url(url)?;
        Ok(self)
    }

    /// Sets the per-request timeout, by default 60 s.
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.client.set_timeout(timeout);
        self
    }

    /// Returns the response's `data`.
    fn send(&self, name: &str, query: &str, body: &str, is_mutating: bool) -> Result<Value, Error> {
        let path = format!("/api/v1/dev/instance/pro/{name}{query}");
        let headers = [("authorization", self.token.expose()), ("content-type", "application/json")];
        let call = ApiRequest { name, is_mutating, path: &path, headers: &headers, body, signature: "" };
        let mut response = self.client.send(&call, |response| {
            let (code, message) = (response["code"].as_str()?.to_owned(), text(&response["msg"]));
            let kind = classify_error(name, &code, &message);
            Some(if code == "Success" { Ok(()) } else { Err(Rejection { kind, code, message }) })
        })?;
        Ok(response["data"].take())
    }

    /// AutoDL's docs put the id in the GET body, but its server reads only the query string.
    fn send_query(&self, name: &str, id: &str) -> Result<Value, Error> {
        if id.trim().is_empty() {
            return Err(self.client.create_error(name, ErrorKind::Invalid, "the instance's id is empty"));
        }
        let id: String = form_urlencoded::byte_serialize(id.as_bytes()).collect();
        self.send(name, &format!("?instance_uuid={id}"), "", false)
    }

    fn list_pages(&self, name: &str, id: &'static str) -> Result<Listing, Error> {
        Pagination { rows: "list", total: "result_total", id }.read_pages(|pages, _| {
            self.send(name, "", &json!({ "page_index": pages + 1, "page_size": PAGE_SIZE }).to_string(), false)
        })
    }

    /// AutoDL has no error code for a wrong state, so the state is checked first.
    fn send_mutation(&self, name: &str, id: &str, invalid_states: &[State], mut body: Value) -> Result<(), Error> {
        let current_state = parse_state(&self.send_query("status", id)?);
        if invalid_states.contains(&current_state) {
            let cause = format!("it is {current_state:?}").to_lowercase();
            return Err(self.client.create_error(name, ErrorKind::WrongState, &cause));
        }
        body["instance_uuid"] = id.into();
        self.send(name, "", &body.to_string(), true).map(drop)
    }

    /// Returns the image's id. Private images are not zone-specific.
    fn find_own_image(&self, name: &str) -> Result<Option<String>, Error> {
        let images = self.list_pages("image/private/list", "image_uuid")?.rows;
        let is_match = |image: &&Value| {
            let is_ready = some_text(&image["status"]).is_none_or(|status| status == "finished");
            is_ready && ["image_uuid", "name", "image_name"].iter().any(|field| text(&image[*field]) == name)
        };
        Ok(images.iter().find(is_match).map(|image| text(&image["image_uuid"])))
    }

    /// A price whose lookup fails stays unknown, and is requested again with the next listing.
    fn add_prices(&self, instances: &mut [Instance]) {
        let mut prices = lock_ignoring_poison(&self.prices);
        let (old, mut is_api_available) = (std::mem::take(&mut *prices), true);
        for instance in instances {
            let key = (instance.id.clone(), instance.state);
            instance.price = match old.get(&key) {
                Some(price) => Some(*price),
                None if !is_api_available => continue,
                None => match self.send_query("snapshot", &instance.id) {
                    // In thousandths of a yuan.
                    Ok(data) => parse_price(&data["payg_price"]).map(|price| price / 1000.0),
                    Err(error) => {
                        is_api_available = error.kind != ErrorKind::Unavailable;
                        continue;
                    }
                },
            };
            prices.extend(instance.price.map(|price| (key, price)));
        }
    }
}

impl Provider for AutoDl {
    fn name(&self) -> &str {
        "autodl"
    }

    fn offers(&self, requirements: &Wanted) -> Result<Vec<Offer>, Error> {
        let Wanted { gpus, gpu_count, zones, image, stock_image, disk_gb } = requirements.normalize()?;
        let extra_disk_gb = disk_gb.unwrap_or(0).saturating_sub(BASE_DISK_GB);
        if gpu_count > 4 || extra_disk_gb > 500 {
            let message = "AutoDL allows a `gpu_count` up to 4 and a `disk_gb` up to 530";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let own_image_id = image.map(|name| self.find_own_image(&name)).transpose()?.flatten();
        let Some(image) = own_image_id.as_ref().or(stock_image.as_ref()) else {
            let message = "`image` names no finished image of this AutoDL account, and AutoDL lists no public ones; \
                name one by its id in `stock_image`";
            return Err(Error::new(ErrorKind::MissingImage, message));
        };
        let zones = if zones.is_empty() { vec![ANY_ZONE.to_owned()] } else { zones };
        let details = [("gpu_count", gpu_count), ("extra_disk_gb", extra_disk_gb)];
        let offer = |gpu: &String, zone: &String| Offer {
            own_image: own_image_id.is_some(),
            details: details.map(|(name, value)| (name.to_owned(), value.to_string())).into(),
            ..Offer::new(zone, gpu, image)
        };
        Ok(gpus.iter().flat_map(|gpu| zones.iter().map(|zone| offer(gpu, zone))).collect())
    }

    fn instances(&self) -> Result<Vec<Instance>, Error> {
        let rows = self.list_pages("list", "uuid")?.require_complete("AutoDL")?;
        let mut instances: Vec<_> = rows.iter().map(parse_instance).collect();
        self.add_prices(&mut instances);
        Ok(instances)
    }

    fn create(&self, name: &str, offer: &Offer) -> Result<String, Error> {
        // Such a name could not be matched in a listing.
        if name.is_empty() || name.trim() != name {
            let rule = "the name must not be empty, or start or end with whitespace";
            return Err(self.client.create_error("create", ErrorKind::Invalid, rule));
        }
        let mut body = json!({
            "instance_name": name,
            "gpu_spec_uuid": offer.gpu,
            "req_gpu_amount": offer.parse_detail::<u32>("gpu_count")?,
            "image_uuid": offer.image,
            "expand_system_disk_by_gb": offer.parse_detail::<u32>("extra_disk_gb")?,
            "cuda_v_from": MIN_CUDA_VERSION,
        });
        if offer.zone != ANY_ZONE {
            body["data_center_list"] = json!([offer.zone]);
        }
        let id = some_text(&self.send("create", "", &body.to_string(), true)?);
        id.ok_or_else(|| self.client.create_error("create", ErrorKind::Lost, "the reply names no instance"))
    }

    fn start(&self, id: &str) -> Result<(), Error> {
        self.send_mutation("power_on", id, &POWERED_STATES, json!({ "payload": "gpu" }))
    }

    fn stop(&self, id: &str) -> Result<(), Error> {
        self.send_mutation("power_off", id, &[State::Stopping, State::Stopped], json!({}))
    }

    /// A Pro instance has no separate disk to keep.
    fn delete(&self, id: &str, _: Disk) -> Result<(), Error> {
        self.send_mutation("release", id, &POWERED_STATES, json!({}))
    }

    fn access(&self, id: &str) -> Result<Access, Error> {
        let not_running =
            || self.client.create_error("snapshot", ErrorKind::WrongState, "it is not running with SSH yet");
        if parse_state(&self.send_query("status", id)?) != State::Running {
            return Err(not_running());
        }
        let data = self.send_query("snapshot", id)?;
        let from_parts = || {
            let port = parse_count(&data["ssh_port"]).filter(|port| *port > 0)?;
            Some(format!("ssh -p {port} root@{}", some_text(&data["proxy_host"])?))
        };
        let ssh_command = some_text(&data["ssh_command"]).or_else(from_parts).ok_or_else(not_running)?;
        Ok(Access::new(ssh_command, some_text(&data["root_password"]).map(Password::new)))
    }
}

fn parse_instance(row: &Value) -> Instance {
    let [id, name, zone] = ["uuid", "name", "region_sign"].map(|field| text(&row[field]));
    Instance { gpu: some_text(&row["gpu_spec_uuid"]), ..Instance::new(id, name, parse_state(&row["status"]), zone) }
}

fn parse_state(status: &Value) -> State {
    match text(status).as_str() {
        "creating" | "created" | "starting" | "restarting" => State::Starting,
        "running" => State::Running,
        "shutting_down" => State::Stopping,
        "shutdown" | "shutdown_by_starting_error" | "shutdown_by_running_error" => State::Stopped,
        "create_failed" | "pull_image_failed" => State::Failed,
        _ => State::Other,
    }
}

/// AutoDL reports even a lack of stock as `InternalError`, so `message` takes precedence over `code`.
fn classify_error(call: &str, code: &str, message: &str) -> Option<ErrorKind> {
    let contains_any = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    Some(match code {
        "AuthorizeFailed" => ErrorKind::BadKey,
        _ if contains_any(&["余额不足", "欠费"]) => ErrorKind::Arrears,
        _ if contains_any(&["暂无库存", "GPU不足"]) => ErrorKind::NoStock,
        _ if contains_any(&["实例数量", "实例个数"]) && contains_any(&["上限", "限制"]) => {
            ErrorKind::InstanceLimit
        }
        _ if contains_any(&["镜像不存在"]) => ErrorKind::MissingImage,
        "RecordNotFoundError" if call != "create" => ErrorKind::NotFound,
        "RecordNotFoundError" | "RequestParameterIsWrong" | "BadRequest" | "TORealName" => ErrorKind::Refused,
        _ => return None,
    })
}
