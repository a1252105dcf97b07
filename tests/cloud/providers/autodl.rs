//! The AutoDL Pro client, against a mock based on its docs and on other clients' reports.

use metainfer_core::cloud::provider::{AutoDl, Disk, ErrorKind, Offer, Provider, State};
use serde_json::{Value, json};

use super::compshare::PASSWORD;
use super::server::{Reply, Request, Server};
use super::{assert_fails, list_states, parse_spec};

pub const TOKEN: &str = "made.up-token_Zk3vQ9rT.b7Yw";

pub fn account(server: &Server) -> AutoDl {
    AutoDl::new(TOKEN).unwrap().with_base_url(&server.url).unwrap()
}

pub fn offer() -> Offer {
    account(&Server::start(respond)).offers(&parse_spec("gpus = ['5090-p']\nimage = 'mine'")).unwrap().remove(0)
}

pub fn ok_reply(data: Value) -> Reply {
    Reply::Json(json!({ "code": "Success", "msg": "", "data": data }))
}

pub fn error_reply(code: &str, message: &str) -> Reply {
    Reply::Json(json!({ "code": code, "msg": message, "data": null }))
}

fn status(number: usize) -> &'static str {
    ["running", "shutdown", "starting", "shutting_down", "shutdown_by_starting_error", "create_failed", "new"][number]
}

/// Three rows per page, regardless of the requested page size.
fn page_reply(request: &Request, rows: Vec<Value>) -> Reply {
    let index = request.json()["page_index"].as_u64().unwrap() as usize;
    ok_reply(json!({ "list": rows.chunks(3).nth(index - 1), "result_total": rows.len(), "page_size": 3 }))
}

/// An account with `pro-0` to `pro-6`.
pub fn respond(request: &Request) -> Reply {
    if request.headers["authorization"] != TOKEN {
        return error_reply("AuthorizeFailed", "认证失败");
    }
    let number = request.line.split_once("?instance_uuid=pro-").and_then(|(_, number)| number.parse().ok());
    match (request.line.starts_with("GET"), request.get_action().as_str(), number) {
        (true, "status", Some(number @ 0..7)) => ok_reply(status(number).into()),
        (true, "snapshot", Some(0..7)) => ok_reply(json!({
            "payg_price": 1970, "origin_pay_price": 3030, "root_password": PASSWORD,
            "ssh_command": "ssh -p 2302 root@127.0.0.1", "proxy_host": "127.0.0.1", "ssh_port": 2302,
        })),
        (true, ..) => error_reply("RecordNotFoundError", "记录不存在"),
        (_, "list", _) => {
            let row = |number| {
                json!({
                    "uuid": format!("pro-{number}"), "name": format!("box-{number}"), "status": status(number),
                    "region_sign": "bj-B1", "gpu_spec_uuid": "5090-p", "charge_type": "payg",
                })
            };
            page_reply(request, (0..7).map(row).collect())
        }
        (_, "image/private/list", _) => {
            let images = [("a", "finished"), ("b", "finished"), ("half", "saving"), ("mine", "finished")];
            let row = |(name, status)| json!({ "image_uuid": format!("image-{name}"), "name": name, "status": status });
            page_reply(request, images.map(row).into())
        }
        (_, "create", _) => ok_reply("pro-new".into()),
        (_, "power_on" | "power_off" | "release", _) => ok_reply(Value::Null),
        _ => error_reply("RequestParameterIsWrong", "请求参数错误"),
    }
}

#[test]
fn offers_omit_stock_and_price_and_use_finished_custom_image() {
    let server = Server::start(respond);
    let offers = |spec: &str| account(&server).offers(&parse_spec(&format!("gpus = ['h800', '4090D']\n{spec}")));
    let own = offers("zones = ['westDC3', 'beijingDC2']\nimage = 'mine'\nstock_image = 'base'").unwrap();
    let expected = [("h800", "westDC3"), ("h800", "beijingDC2"), ("4090D", "westDC3"), ("4090D", "beijingDC2")];
    assert!(own.iter().map(|offer| (offer.gpu.as_str(), offer.zone.as_str())).eq(expected));
    assert!(own.iter().all(|offer| offer.own_image && offer.image == "image-mine"));
    assert!(own.iter().all(|offer| (offer.price, offer.in_stock) == (None, None)));
    let stock = offers("image = 'image-half'\nstock_image = 'base'").unwrap().remove(0);
    assert_eq!((stock.zone.as_str(), stock.image.as_str(), stock.own_image), ("any", "base", false));
    assert_fails(offers("image = 'half'"), ErrorKind::MissingImage, "`stock_image`");
    assert_fails(offers("gpu_count = 5"), ErrorKind::Invalid, "up to 4");
    assert_fails(offers("disk_gb = 531"), ErrorKind::Invalid, "up to 530");
}

#[test]
fn mutations_match_documented_requests() {
    let server = Server::start(respond);
    let account = account(&server);
    let spec = parse_spec("gpus = ['v-48g']\ngpu_count = 2\nzones = ['westDC3']\ndisk_gb = 80\nstock_image = 'base'");
    assert_eq!(account.create("推理 \"1\"", &account.offers(&spec).unwrap()[0]).unwrap(), "pro-new");
    account.start("pro-1").unwrap();
    account.stop("pro-0").unwrap();
    account.delete("pro-5", Disk::Keep).unwrap();
    let posts = server.take().into_iter().filter(|request| request.line.starts_with("POST"));
    let sent: Vec<_> =
        posts.map(|request| json!([request.get_action(), request.headers["content-type"], request.json()])).collect();
    let create = json!({
        "instance_name": "推理 \"1\"", "gpu_spec_uuid": "v-48g", "req_gpu_amount": 2, "image_uuid": "base",
        "expand_system_disk_by_gb": 50, "cuda_v_from": 128, "data_center_list": ["westDC3"],
    });
    let expected = [
        json!(["create", "application/json", create]),
        json!(["power_on", "application/json", { "instance_uuid": "pro-1", "payload": "gpu" }]),
        json!(["power_off", "application/json", { "instance_uuid": "pro-0" }]),
        json!(["release", "application/json", { "instance_uuid": "pro-5" }]),
    ];
    assert_eq!(sent, expected);
    account.create("box", &offer()).unwrap();
    assert_eq!(server.take()[0].json().get("data_center_list"), None);
}

#[test]
fn paginates_instances_and_caches_prices() {
    use State::*;
    let server = Server::start(respond);
    let account = account(&server);
    let instances = account.instances().unwrap();
    assert_eq!(list_states(&instances), [Running, Stopped, Starting, Stopping, Stopped, Failed, Other]);
    let last =
        json!({ "id": "pro-6", "name": "box-6", "state": "other", "zone": "bj-B1", "gpu": "5090-p", "price": 1.97 });
    assert_eq!(json!(instances[6]), last);
    assert_eq!(account.instances().unwrap(), instances);
    assert_eq!(server.take_only("snapshot").len(), 7);
}

#[test]
fn missing_price_is_not_cached() {
    let server = Server::with_reply(respond, "snapshot", ok_reply(json!({ "payg_price": 0 })));
    let account = account(&server);
    for _ in 0..2 {
        assert_eq!(account.instances().unwrap()[0].price, None);
        assert_eq!(server.take_only("snapshot").len(), 7);
    }
}

#[test]
fn snapshot_failure_omits_prices_and_null_list_is_an_error() {
    let server = Server::with_reply(respond, "snapshot", Reply::Status(502, String::new()));
    let instances = account(&server).instances().unwrap();
    assert_eq!(instances.iter().map(|instance| instance.price).collect::<Vec<_>>(), [None; 7]);
    assert_eq!(server.take_only("snapshot").len(), 1);
    assert_fails(account(&Server::start(|_| ok_reply(Value::Null))).instances(), ErrorKind::Unavailable, "incomplete");
}

#[test]
fn access_returns_ssh_command_and_verbatim_password() {
    let server = Server::start(respond);
    let access = account(&server).access("pro-0").unwrap();
    assert_eq!((access.line.as_str(), access.password.unwrap().expose()), ("ssh -p 2302 root@127.0.0.1", PASSWORD));
    assert_fails(account(&server).access("pro-1"), ErrorKind::WrongState, "not running");
    let server =
        Server::with_reply(respond, "snapshot", ok_reply(json!({ "proxy_host": "localhost", "ssh_port": "2303" })));
    assert_eq!(account(&server).access("pro-0").unwrap().line, "ssh -p 2303 root@localhost");
}

#[test]
fn wrong_state_or_unknown_id_sends_no_mutation() {
    let server = Server::start(respond);
    let account = account(&server);
    assert_fails(account.delete("pro-0", Disk::Release), ErrorKind::WrongState, "running");
    assert_fails(account.start("pro-3"), ErrorKind::WrongState, "stopping");
    assert_fails(account.stop("pro-1"), ErrorKind::WrongState, "stopped");
    assert_fails(account.create(" box", &offer()), ErrorKind::Invalid, "space");
    assert_fails(account.stop("x&instance_uuid=pro-0"), ErrorKind::NotFound, "RecordNotFoundError");
    let requests = server.take();
    assert!(requests.iter().all(|request| request.get_action() == "status"));
    assert!(requests[3].line.ends_with("?instance_uuid=x%26instance_uuid%3Dpro-0"));
}

#[test]
fn classifies_errors_by_message() {
    let offer = offer();
    for (code, message, kind) in [
        ("InternalError", "当前算力规格暂无库存, 请修改配置或稍等再试", ErrorKind::NoStock),
        ("Failed", "账户余额不足", ErrorKind::Arrears),
        ("Failed", "实例数量已达上限", ErrorKind::InstanceLimit),
        ("RecordNotFoundError", "镜像不存在", ErrorKind::MissingImage),
        ("AuthorizeFailed", "认证失败", ErrorKind::BadKey),
        ("TORealName", "未完成实名认证", ErrorKind::Refused),
        ("InternalError", "服务正忙", ErrorKind::Lost),
    ] {
        assert_fails(account(&Server::start(move |_| error_reply(code, message))).create("box", &offer), kind, message);
    }
}
