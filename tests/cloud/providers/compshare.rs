//! The CompShare client, against a mock based on its SDK's schemas and its docs.

use base64::Engine;
use metainfer_core::cloud::provider::{CompShare, Disk, ErrorKind, Offer, Provider, State};
use serde_json::{Value, json};

use super::server::{Reply, Request, Server};
use super::{assert_fails, list_states, parse_spec};

pub const PUBLIC_KEY: &str = "made+up/public=key@4eZCWxLs==";
pub const PRIVATE_KEY: &str = "made-up-private-key-Qm7&Zt%41";
pub const PASSWORD: &str = "made-up+Pw9/xK2";

pub const CREATE: &str = "CreateCompShareInstance";
const DESCRIBE: &str = "DescribeCompShareInstance";
const CAPACITY: &str = "CheckCompShareResourceCapacity";
const PRICE: &str = "GetCompShareInstancePrice";

pub fn account(server: &Server) -> CompShare {
    CompShare::new(PUBLIC_KEY, PRIVATE_KEY).unwrap().with_base_url(&server.url).unwrap()
}

pub fn offer() -> Offer {
    account(&Server::start(respond)).offers(&parse_spec("gpus = ['4090']")).unwrap().remove(0)
}

pub fn ok_reply(mut fields: Value) -> Reply {
    fields["RetCode"] = 0.into();
    Reply::Json(fields)
}

pub fn error_reply(code: u32, message: &str) -> Reply {
    Reply::Json(json!({ "RetCode": code, "Message": message }))
}

fn host(number: usize) -> Value {
    let states = ["Running", "Stopped", "Initializing", "Stopping", "Install Fail", "Resizing", ""];
    json!({
        "UHostId": format!("uhost-{number}"), "Name": format!("box-{number}"), "State": states[number % 7],
        "Region": "cn-sh2", "Zone": "cn-sh2-02", "GpuType": "4090", "ChargeType": "Postpay", "InstancePrice": 1.5,
        "DiskPriceInfo": [{ "ChargeType": "Postpay", "IsBoot": true, "Price": 0.25 }], "CompShareImagePrice": 0,
        "SshLoginCommand": "ssh -p 2301 root@127.0.0.1",
        "Password": base64::engine::general_purpose::STANDARD.encode(PASSWORD),
    })
}

fn page_reply(request: &Request, name: &str, rows: Vec<Value>) -> Reply {
    let (offset, limit) = (request.get_field("Offset").parse().unwrap(), request.get_field("Limit").parse().unwrap());
    let page: Vec<_> = rows.iter().skip(offset).take(usize::min(limit, 100)).collect();
    ok_reply(json!({ "TotalCount": rows.len(), name: page }))
}

fn host_reply(host: Value) -> Reply {
    ok_reply(json!({ "TotalCount": 1, "UHostSet": [host] }))
}

/// A server whose account has only `host`.
fn serve_host(host: Value) -> Server {
    Server::with_reply(respond, DESCRIBE, host_reply(host))
}

/// An account with 205 instances. Wulanchabu has the user's image, and Shanghai has no 4090 free.
pub fn respond(request: &Request) -> Reply {
    let (zone, gpu) = (request.get_field("Zone"), request.get_field("GpuType"));
    let image = |id: &str, name: &str, cuda: &str| {
        let software = json!({ "Framework": "PyTorch", "CUDAVersion": cuda });
        json!({ "CompShareImageId": id, "Name": name, "Status": "Available", "Size": 40960, "Softwares": software })
    };
    let with_field = |mut image: Value, field: &str, value: Value| {
        image[field] = value;
        image
    };
    match request.get_action().as_str() {
        "DescribeCompShareSupportZone" => ok_reply(json!({ "ZoneInfo": [
            { "Region": "cn-wlcb", "Zone": "cn-wlcb-01" }, { "Region": "cn-sh2", "Zone": "cn-sh2-02" },
        ] })),
        "DescribeAvailableCompShareInstanceTypes" => {
            let machine = |name, disks: &[&str]| {
                let disks: Vec<_> = disks.iter().map(|name| json!({ "Name": name })).collect();
                let sizes = json!([{ "Gpu": 1, "Collection": [{ "Cpu": 16, "Memory": [32, 64, 94] }] }]);
                json!({ "Name": name, "Zone": zone, "MachineSizes": sizes, "Disks": [{ "BootDisk": disks }] })
            };
            let machines = [machine("4090", &["CLOUD_NORMAL", "CLOUD_SSD"]), machine("A800", &["CLOUD_RSSD"])];
            ok_reply(json!({ "AvailableInstanceTypes": machines }))
        }
        "DescribeCompShareCustomImages" => {
            let status = if zone == "cn-wlcb-01" { "Available" } else { "Making" };
            let mine = with_field(image("image-mine", "我的镜像", "12.4"), "Status", status.into());
            page_reply(request, "ImageSet", vec![image("image-other", "other", "12.4"), mine])
        }
        "DescribeCompShareImages" if request.get_field("ImageType") == "System" => {
            let ubuntu = with_field(image("image-ubuntu", "Ubuntu 22.04", ""), "Size", 153601.into());
            page_reply(request, "ImageSet", vec![ubuntu])
        }
        "DescribeCompShareImages" => {
            let images = vec![
                image("image-app", "Painter", "12.9"),
                image("image-13", "PyTorch 2.9", "13.0"),
                image("image-12-4", "PyTorch 2.5", "12.4"),
                with_field(image("image-paid", "PyTorch plus", "12.9"), "Price", 0.3.into()),
                image("image-12-8", "PyTorch 2.7", "12.8"),
            ];
            page_reply(request, "ImageSet", images)
        }
        CAPACITY => {
            let is_free = (zone.as_str(), gpu.as_str()) != ("cn-sh2-02", "4090");
            ok_reply(json!({ "Specs": [
                { "Gpu": 2, "Cpu": 32, "Mem": 128, "ResourceEnough": is_free },
                { "Gpu": 1, "Cpu": 16, "Mem": 94, "ResourceEnough": is_free },
                { "Gpu": 1, "Cpu": 16, "Mem": 32, "ResourceEnough": false },
                { "Gpu": 1, "Cpu": 16, "Mem": 64, "ResourceEnough": is_free },
            ] }))
        }
        PRICE => ok_reply(json!({ "PriceDetails": [
            { "ChargeType": "Month", "Instance": 1068.0, "SystemDisks": 120.0 },
            { "ChargeType": "Postpay", "Instance": if gpu == "4090" { 1.1 } else { 6.0 }, "SystemDisks": 0.1 },
        ] })),
        DESCRIBE => {
            let id = request.get_field("UHostIds.0");
            let hosts = (0..205).map(host).filter(|host| id.is_empty() || host["UHostId"] == id);
            page_reply(request, "UHostSet", hosts.collect())
        }
        CREATE => ok_reply(json!({ "UHostIds": ["uhost-new"] })),
        "StartCompShareInstance" | "StopCompShareInstance" | "TerminateCompShareInstance" => ok_reply(json!({})),
        _ => error_reply(161, "Action not found"),
    }
}

/// One line for each offer.
fn format_offers(server: &Server, spec: &str) -> Vec<String> {
    let line = |Offer { gpu, zone, image, own_image, in_stock, price, .. }| {
        format!("{gpu} {zone} {image} {own_image} {in_stock:?} {price:?}")
    };
    account(server).offers(&parse_spec(spec)).unwrap().into_iter().map(line).collect()
}

const SINGLE_ZONE: &str = "gpus = ['4090']\nzones = ['cn-wlcb-01']\nimage = '我的镜像'";

#[test]
fn offers_follow_requested_order_and_fall_back_to_stock_image() {
    let spec = "gpus = ['a800', ' 4090', '4090', '']\nzones = ['cn-sh2-02', 'cn-wlcb-01 ']\nimage = '我的镜像'";
    let expected = [
        "A800 cn-sh2-02 image-12-8 false Some(true) Some(6.1)",
        "A800 cn-wlcb-01 image-mine true Some(true) Some(6.1)",
        "4090 cn-sh2-02 image-12-8 false Some(false) Some(1.2)",
        "4090 cn-wlcb-01 image-mine true Some(true) Some(1.2)",
    ];
    assert_eq!(format_offers(&Server::start(respond), spec), expected);
}

#[test]
fn creates_smallest_available_hourly_instance_with_disk_for_image() {
    let server = Server::start(respond);
    let account = account(&server);
    let offer = account.offers(&parse_spec("gpus = ['A800']\nstock_image = 'Ubuntu 22.04'")).unwrap().remove(0);
    let offer = serde_json::from_str(&serde_json::to_string(&offer).unwrap()).unwrap();
    assert_eq!(account.create("box", &offer).unwrap(), "uhost-new");
    let sent = &server.take_only(CREATE)[0];
    let fields =
        ["ChargeType", "Memory", "CompShareImageId", "Disks.0.Type", "Disks.0.Size"].map(|name| sent.get_field(name));
    assert_eq!(fields, ["Postpay", "65536", "image-ubuntu", "CLOUD_RSSD", "151"]);
}

#[test]
fn skips_incompatible_image() {
    let server = Server::start(|request| match request.get_field("CompShareImageId").as_str() {
        "image-mine" => error_reply(230, "Params [CompShareImageId] not available"),
        "image-12-8" => error_reply(226603, "gpu type is not support current image"),
        _ => respond(request),
    });
    assert_eq!(format_offers(&server, SINGLE_ZONE), ["4090 cn-wlcb-01 image-12-4 false Some(true) Some(1.2)"]);
}

#[test]
fn failing_zone_is_an_error_only_without_other_zones() {
    let server = Server::start(|request| match request.get_field("Zone").as_str() {
        "cn-wlcb-01" => error_reply(8433, "down"),
        _ => respond(request),
    });
    assert_eq!(format_offers(&server, "gpus = ['A800']"), ["A800 cn-sh2-02 image-12-8 false Some(true) Some(6.1)"]);
    assert_fails(account(&server).offers(&parse_spec(SINGLE_ZONE)), ErrorKind::Unavailable, "8433: down");
}

#[test]
fn rejected_or_empty_capacity_check_means_no_stock() {
    for reply in [error_reply(226604, "Resource not enough"), ok_reply(json!({ "Specs": null }))] {
        let server = Server::with_reply(respond, CAPACITY, reply);
        assert_eq!(format_offers(&server, SINGLE_ZONE), ["4090 cn-wlcb-01 image-mine true Some(false) Some(1.2)"]);
    }
}

#[test]
fn price_is_the_regular_hourly_rate_or_unknown() {
    fn row(charge: &str, price: Value, discount: u8) -> Value {
        json!([{ "ChargeType": charge, "Instance": price, "InstanceDiscountType": discount }])
    }
    let original = row("Postpay", 2.into(), 0);
    for (reply, price) in [
        (ok_reply(json!({ "PriceDetail": row("Postpay", "1.50".into(), 0) })), Some(1.5)),
        (ok_reply(json!({ "PriceDetails": row("Postpay", 1.into(), 0), "OriginalPriceDetails": original })), Some(1.0)),
        (ok_reply(json!({ "PriceDetails": row("Postpay", 1.into(), 1), "OriginalPriceDetails": original })), Some(2.0)),
        (ok_reply(json!({ "PriceDetails": row("Month", 900.into(), 0) })), None),
        (ok_reply(json!({ "PriceDetails": row("Postpay", 0.into(), 0) })), None),
        (ok_reply(json!({ "PriceDetails": row("Postpay", "NaN".into(), 0) })), None),
        (error_reply(8090, "no price"), None),
    ] {
        let server = Server::with_reply(respond, PRICE, reply.clone());
        assert_eq!(account(&server).offers(&parse_spec(SINGLE_ZONE)).unwrap()[0].price, price, "{reply:?}");
    }
}

#[test]
fn parses_numbers_and_booleans_from_strings() {
    fn quote(value: &mut Value) {
        match value {
            Value::Number(number) => *value = number.to_string().into(),
            Value::Bool(flag) => *value = (if *flag { "True" } else { "False" }).into(),
            Value::Array(items) => items.iter_mut().for_each(quote),
            Value::Object(fields) => fields.values_mut().for_each(quote),
            _ => {}
        }
    }
    let quoting = Server::start(|request| {
        let Reply::Json(mut reply) = respond(request) else { unreachable!() };
        quote(&mut reply);
        Reply::Json(reply)
    });
    let plain = Server::start(respond);
    let read =
        |account: CompShare| (account.offers(&parse_spec("gpus = ['4090']")).unwrap(), account.instances().unwrap());
    assert_eq!(read(account(&quoting)), read(account(&plain)));
}

#[test]
fn unsatisfiable_requirements_list_available_values() {
    let server = Server::start(respond);
    for (spec, kind, cause) in [
        ("gpus = ['RTX 4090']", ErrorKind::Invalid, "no GPU type RTX 4090, only: 4090, A800"),
        ("gpus = ['4090']\nzones = ['cn-wlcb']", ErrorKind::Invalid, "no zone cn-wlcb, only: cn-wlcb-01, cn-sh2-02"),
        ("gpus = ['4090']\ngpu_count = 3", ErrorKind::Invalid, "with 3 of 4090"),
        ("gpus = [' ']", ErrorKind::Invalid, "`gpus`"),
        ("gpus = ['4090']\nstock_image = 'Plan 9'", ErrorKind::MissingImage, "`stock_image`"),
    ] {
        assert_fails(account(&server).offers(&parse_spec(spec)), kind, cause);
    }
}

#[test]
fn paginates_instances() {
    use State::*;
    let server = Server::start(respond);
    let instances = account(&server).instances().unwrap();
    assert!(instances.iter().map(|instance| instance.id.clone()).eq((0..205).map(|number| format!("uhost-{number}"))));
    assert_eq!(list_states(&instances[..7]), [Running, Stopped, Starting, Stopping, Failed, Other, Other]);
    let expected = json!({
        "id": "uhost-0", "name": "box-0", "state": "running", "zone": "cn-sh2-02", "gpu": "4090", "price": 1.75,
    });
    assert_eq!(json!(instances[0]), expected);

    let mut monthly = host(0);
    monthly["ChargeType"] = "Month".into();
    assert_eq!(account(&serve_host(monthly)).instances().unwrap()[0].price, None);
    let empty = ok_reply(json!({ "TotalCount": 0, "UHostSet": null }));
    assert_eq!(account(&Server::with_reply(respond, DESCRIBE, empty)).instances().unwrap(), []);
}

#[test]
fn incomplete_list_is_an_error() {
    let faults: [fn(&Request) -> Reply; 5] = [
        // The first instance is deleted after the first page, so the 101st shifts onto that page.
        |request| {
            page_reply(request, "UHostSet", (usize::from(request.get_field("Offset") != "0")..150).map(host).collect())
        },
        // The offset is ignored.
        |_| ok_reply(json!({ "TotalCount": 150, "UHostSet": (0..100).map(host).collect::<Vec<_>>() })),
        |_| ok_reply(json!({ "TotalCount": 2, "UHostSet": [] })),
        |_| host_reply(json!({ "Name": "no id" })),
        |_| ok_reply(json!({})),
    ];
    for fault in faults {
        assert_fails(account(&Server::start(fault)).instances(), ErrorKind::Unavailable, "incomplete");
    }
    let server = Server::start(|_| ok_reply(json!({})));
    assert_fails(account(&server).stop("uhost-0"), ErrorKind::Unavailable, "incomplete");
}

#[test]
fn access_returns_ssh_command_and_decoded_password() {
    let server = Server::start(respond);
    let access = account(&server).access("uhost-0").unwrap();
    assert_eq!((access.line.as_str(), access.password.unwrap().expose()), ("ssh -p 2301 root@127.0.0.1", PASSWORD));
    assert_fails(account(&server).access("uhost-1"), ErrorKind::WrongState, "not running");

    // The second is valid base64 but does not decode to UTF-8.
    for plain in ["not base64!", "Passw0rd"] {
        let mut old = host(0);
        old["Password"] = plain.into();
        let access = account(&serve_host(old)).access("uhost-0").unwrap();
        assert_eq!(access.password.unwrap().expose(), plain);
    }
}

#[test]
fn missing_region_is_derived_from_zone() {
    let server = serve_host(json!({ "UHostId": "uhost-0", "Zone": "cn-sh2-02" }));
    account(&server).start("uhost-0").unwrap();
    assert_eq!(server.take_only("StartCompShareInstance")[0].get_field("Region"), "cn-sh2");
}

#[test]
fn invalid_id_name_or_offer_sends_no_mutation() {
    // The mock ignores the filter and returns another instance.
    let server = serve_host(host(1));
    let (account, offer) = (account(&server), offer());
    assert_fails(account.delete("uhost-9", Disk::Release), ErrorKind::NotFound, "uhost-9");
    assert_fails(account.delete(" ", Disk::Release), ErrorKind::Invalid, "empty");
    for name in ["", "two words", "a&ChargeType=Month", &"x".repeat(64)] {
        assert_fails(account.create(name, &offer), ErrorKind::Invalid, "1 to 63");
    }
    assert_fails(account.create("box", &Offer::new("cn-wlcb-01", "4090", "image")), ErrorKind::Invalid, "`region`");
    assert!(server.take().iter().map(Request::get_action).eq([DESCRIBE]));
}

#[test]
fn classifies_errors_by_return_code() {
    use ErrorKind::*;
    let offer = offer();
    for (code, create_kind, start_kind) in [
        (226604, NoStock, NoStock),
        (226601, Arrears, Arrears),
        (520, Arrears, Arrears),
        (8095, InstanceLimit, InstanceLimit),
        (171, BadKey, BadKey),
        (8017, MissingImage, MissingImage),
        (8039, MissingImage, NotFound),
        (8010, WrongState, WrongState),
        (226606, Refused, Refused),
        (8441, Unavailable, Unavailable),
        (8433, Lost, Lost),
        (999999, Lost, Lost),
    ] {
        let server = Server::start(move |request| match request.get_action().as_str() {
            DESCRIBE => host_reply(host(1)),
            _ => error_reply(code, "原因"),
        });
        assert_fails(account(&server).create("box", &offer), create_kind, &format!("{code}: 原因"));
        assert_fails(account(&server).start("uhost-1"), start_kind, "StartCompShareInstance");
    }
}
