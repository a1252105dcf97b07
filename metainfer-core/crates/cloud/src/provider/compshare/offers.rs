//! Queries each CompShare zone for its GPU types, bootable images, stock and prices.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::wire::Fields;
use super::{CompShare, sum_prices};
use crate::provider::response::{Pagination, get_items, is_true, parse_count, parse_number, some_text, text};
use crate::provider::{Error, ErrorKind, Offer, Wanted};

const IMAGES: Pagination = Pagination { rows: "ImageSet", total: "TotalCount", id: "CompShareImageId" };

const DEFAULT_DISK_GB: u32 = 100;

/// Each candidate costs a request.
const MAX_STOCK_IMAGES: usize = 4;

/// The fields shared by the stock, price and create requests, so that all three describe the same machine.
pub(super) fn build_offer_fields(offer: &Offer) -> Result<Fields, Error> {
    Ok(vec![
        ("Region", offer.parse_detail("region")?),
        ("Zone", offer.zone.clone()),
        ("GpuType", offer.gpu.clone()),
        ("CompShareImageId", offer.image.clone()),
        // If omitted, a month is billed in advance.
        ("ChargeType", "Postpay".into()),
        ("Disks.0.IsBoot", "true".into()),
        ("Disks.0.Type", offer.parse_detail("disk_type")?),
        ("Disks.0.Size", offer.parse_detail("disk_gb")?),
    ])
}

pub(super) fn build_platform_fields() -> Fields {
    vec![("MachineType", "G".into()), ("MinimalCpuPlatform", "Auto".into())]
}

/// Sorts by preference: in stock first, then the cheaper.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct InstanceSize {
    is_sold_out: bool,
    memory_gb: u32,
    cores: u32,
}

/// The search in one zone, which lists each kind of image at most once.
struct ZoneSearch<'a> {
    account: &'a CompShare,
    requirements: &'a Wanted,
    name: &'a str,
    region: &'a str,
    /// The user's own images under `true`, and the stock images under `false`.
    images: HashMap<bool, Vec<Value>>,
}

impl CompShare {
    /// An error in one zone does not affect the others, and is returned only if there is no offer at all.
    pub(super) fn search_offers(&self, requirements: &Wanted) -> Result<Vec<Offer>, Error> {
        let known = self.list_zones()?;
        let (mut offers, mut errors, mut gpu_types) = (Vec::new(), Vec::new(), BTreeSet::new());
        let mut zones: Vec<_> = known.iter().filter(|_| requirements.zones.is_empty()).collect();
        for name in &requirements.zones {
            match known.iter().find(|(zone, _)| zone.eq_ignore_ascii_case(name)) {
                Some(zone) => zones.push(zone),
                None => errors.push(create_unknown_error("zone", name, known.iter().map(|(zone, _)| zone))),
            }
        }
        for (name, region) in zones {
            let mut zone = ZoneSearch { account: self, requirements, name, region, images: HashMap::new() };
            let machines = zone.list_machine_types().map_err(|error| errors.push(error)).unwrap_or_default();
            gpu_types.extend(machines.iter().filter_map(|machine| some_text(&machine["Name"])));
            for (rank, gpu) in requirements.gpus.iter().enumerate() {
                let machine = machines.iter().find(|machine| text(&machine["Name"]).eq_ignore_ascii_case(gpu));
                match machine.map(|machine| zone.find_offer(machine)) {
                    Some(Ok(offer)) => offers.push((rank, offer)),
                    Some(Err(error)) => errors.push(error),
                    None => {}
                }
            }
        }
        if offers.is_empty() {
            // Transient errors come first, since the requirements may be valid.
            let error = errors.into_iter().min_by_key(|error| error.kind == ErrorKind::Invalid);
            let gpus = requirements.gpus.join(" or ");
            return Err(error.unwrap_or_else(|| create_unknown_error("GPU type", &gpus, &gpu_types)));
        }
        errors.iter().for_each(|error| tracing::warn!("skipping an offer: {error}"));
        offers.sort_by_key(|(rank, _)| *rank);
        Ok(offers.into_iter().map(|(_, offer)| offer).collect())
    }
}

fn create_unknown_error<'a>(description: &str, name: &str, known: impl IntoIterator<Item = &'a String>) -> Error {
    let known = known.into_iter().map(String::as_str).collect::<Vec<_>>().join(", ");
    Error::new(ErrorKind::Invalid, format!("CompShare offers no {description} {name}, only: {known}"))
}

impl ZoneSearch<'_> {
    fn build_fields(&self, extra_fields: &[(&'static str, &str)]) -> Fields {
        let location = [("Region", self.region), ("Zone", self.name)];
        location.iter().chain(extra_fields).map(|&(name, value)| (name, value.to_owned())).collect()
    }

    fn list_machine_types(&self) -> Result<Vec<Value>, Error> {
        let fields = self.build_fields(&[("InstanceType", "uhost")]);
        let response = self.account.send_query("DescribeAvailableCompShareInstanceTypes", fields)?;
        let is_in_zone = |machine: &&Value| some_text(&machine["Zone"]).is_none_or(|zone| zone == self.name);
        Ok(get_items(&response["AvailableInstanceTypes"]).iter().filter(is_in_zone).cloned().collect())
    }

    /// A listed image may not boot in this zone or on this GPU. The capacity check verifies that.
    fn find_offer(&mut self, machine: &Value) -> Result<Offer, Error> {
        for is_own in [true, false] {
            for image in self.get_images(is_own)? {
                match self.build_offer(machine, &image) {
                    Err(error) if error.kind == ErrorKind::MissingImage => tracing::debug!("{}: {error}", self.name),
                    outcome => return outcome.map(|offer| Offer { own_image: is_own, ..offer }),
                }
            }
        }
        let (zone, gpu) = (self.name, text(&machine["Name"]));
        let message = format!("CompShare has no image for a {gpu} in {zone}; name one of its own in `stock_image`");
        Err(Error::new(ErrorKind::MissingImage, message))
    }

    fn get_images(&mut self, is_own: bool) -> Result<Vec<Value>, Error> {
        if !self.images.contains_key(&is_own) {
            let images = if is_own { self.list_own_images() } else { self.list_stock_images() };
            self.images.insert(is_own, images?);
        }
        Ok(self.images[&is_own].clone())
    }

    fn list_images(&self, action: &str, filter: &[(&'static str, &str)]) -> Result<Vec<Value>, Error> {
        let mut images = self.account.list_pages(action, &self.build_fields(filter), IMAGES)?.rows;
        images.retain(|image| some_text(&image["Status"]).is_none_or(|status| status == "Available"));
        Ok(images)
    }

    /// Returns the images that match `Wanted::image`, newest first.
    fn list_own_images(&self) -> Result<Vec<Value>, Error> {
        let Some(name) = &self.requirements.image else { return Ok(Vec::new()) };
        let mut images = self.list_images("DescribeCompShareCustomImages", &[])?;
        images.retain(|image| matches_name(image, name));
        images.sort_by_key(|image| Reverse(parse_count(&image["CreateTime"])));
        Ok(images)
    }

    fn list_stock_images(&self) -> Result<Vec<Value>, Error> {
        let list = |kind| self.list_images("DescribeCompShareImages", &[("ImageType", kind)]);
        let mut images = list("App")?;
        if let Some(name) = &self.requirements.stock_image {
            images.extend(list("System")?);
            images.retain(|image| matches_name(image, name));
        } else {
            images.retain(|image| rank_image(image).is_some());
            images.sort_by_key(|image| Reverse(rank_image(image)));
        }
        images.truncate(MAX_STOCK_IMAGES);
        Ok(images)
    }

    fn build_offer(&self, machine: &Value, image: &Value) -> Result<Offer, Error> {
        let mut offer = Offer::new(self.name, text(&machine["Name"]), text(&image["CompShareImageId"]));
        let disks = get_items(&machine["Disks"]).iter().flat_map(|group| get_items(&group["BootDisk"]));
        let disk_type = disks.filter_map(|disk| some_text(&disk["Name"])).min_by_key(|name| name != "CLOUD_SSD");
        let image_gb = parse_count(&image["Size"]).unwrap_or(0).div_ceil(1024);
        let details = [
            ("region", self.region.to_owned()),
            ("gpu_count", self.requirements.gpu_count.to_string()),
            ("disk_type", disk_type.unwrap_or_else(|| "CLOUD_SSD".into())),
            ("disk_gb", self.requirements.disk_gb.unwrap_or(DEFAULT_DISK_GB).max(image_gb).to_string()),
        ];
        offer.details.extend(details.map(|(name, value)| (name.into(), value)));
        let size = self.select_size(machine, &offer)?;
        offer.in_stock = Some(!size.is_sold_out);
        offer.details.insert("cores".into(), size.cores.to_string());
        offer.details.insert("memory_mb".into(), (u64::from(size.memory_gb) * 1024).to_string());
        offer.price =
            self.query_price(&offer).inspect_err(|error| tracing::warn!("{}: {error}", self.name)).ok().flatten();
        Ok(offer)
    }

    fn select_size(&self, machine: &Value, offer: &Offer) -> Result<InstanceSize, Error> {
        let fields = [build_offer_fields(offer)?, build_platform_fields()].concat();
        let response = match self.account.send_query("CheckCompShareResourceCapacity", fields) {
            Err(error) if error.kind == ErrorKind::NoStock => Value::Null,
            response => response?,
        };
        let has_gpu_count = |row: &&Value| parse_count(&row["Gpu"]) == Some(self.requirements.gpu_count);
        let size = |cores: &Value, memory: &Value, is_sold_out| {
            Some(InstanceSize { is_sold_out, memory_gb: parse_count(memory)?, cores: parse_count(cores)? })
        };
        let checked = get_items(&response["Specs"]).iter().filter(has_gpu_count);
        let checked = checked.filter_map(|spec| size(&spec["Cpu"], &spec["Mem"], !is_true(&spec["ResourceEnough"])));
        // The catalog reports "Normal" even for a sold-out type, so it provides only the sizes.
        let listed = get_items(&machine["MachineSizes"]).iter().filter(has_gpu_count);
        let listed = listed.flat_map(|row| get_items(&row["Collection"]));
        let listed =
            listed.flat_map(|row| get_items(&row["Memory"]).iter().filter_map(move |gb| size(&row["Cpu"], gb, true)));
        checked.chain(listed).min().ok_or_else(|| {
            let (gpu_count, gpu, zone) = (self.requirements.gpu_count, &offer.gpu, self.name);
            Error::new(ErrorKind::Invalid, format!("CompShare has no instance with {gpu_count} of {gpu} in {zone}"))
        })
    }

    fn query_price(&self, offer: &Offer) -> Result<Option<f64>, Error> {
        let mut fields = build_offer_fields(offer)?;
        fields.extend([("Gpu", offer.parse_detail("gpu_count")?), ("Cpu", offer.parse_detail("cores")?)]);
        fields.extend([("Memory", offer.parse_detail("memory_mb")?), ("Quantity", "1".into())]);
        let response = self.account.send_query("GetCompShareInstancePrice", fields)?;
        // The official docs and CLI name these lists in the plural, and the SDK in the singular.
        let hourly = |name: &str| {
            let mut rows = get_items(&response[format!("{name}s")]).iter().chain(get_items(&response[name]));
            rows.find(|row| row["ChargeType"] == "Postpay")
        };
        // A night or holiday discount expires while the instance is still running.
        let is_temporary_discount =
            |row: &Value| parse_count(&row["InstanceDiscountType"]).is_some_and(|kind| kind > 0);
        let row = hourly("PriceDetail").map(|row| match hourly("OriginalPriceDetail") {
            Some(original) if is_temporary_discount(row) => original,
            _ => row,
        });
        let Some(row) = row else { return Ok(None) };
        Ok(sum_prices(&row["Instance"], [&row["Disks"], &row["SystemDisks"], &row["CompShareImage"]]))
    }
}

fn matches_name(image: &Value, name: &str) -> bool {
    text(&image["CompShareImageId"]) == name || text(&image["Name"]) == name
}

/// Only free images with PyTorch qualify, since it includes NVRTC and cuBLAS. Order of preference: plain PyTorch (an
/// application may occupy the GPU), then CUDA 12, then the newer CUDA.
fn rank_image(image: &Value) -> Option<(bool, bool, Vec<u32>)> {
    let has_torch = |value: &Value| text(value).to_lowercase().contains("torch");
    let (is_plain, software) = (has_torch(&image["Name"]), &image["Softwares"]);
    let cuda: Vec<u32> = text(&software["CUDAVersion"]).split('.').map_while(|part| part.parse().ok()).collect();
    let is_free = parse_number(&image["Price"]).is_none_or(|price| price == 0.0);
    (is_free && (is_plain || has_torch(&software["Framework"]))).then(|| (is_plain, cuda.first() == Some(&12), cuda))
}
