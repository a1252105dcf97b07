//! A mock of CompShare on loopback. Each instance is a real `sshd` with its own home directory.

use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::providers::compshare::{error_reply, ok_reply};
use crate::providers::server::{Reply, Request, Server};
use crate::sshd::Sshd;

pub const PUBLIC_KEY: &str = "public-6f1d0c2b9e";
pub const PRIVATE_KEY: &str = "private-a83b77e410";
/// Contains shell metacharacters.
pub const MODEL_KEY: &str = "model-'$HOME\"-51c9d2";

pub struct Host {
    pub id: String,
    pub name: String,
    pub zone: String,
    pub image: String,
    pub is_on: bool,
    pub sshd: Sshd,
}

impl Host {
    pub fn power_off(&mut self) {
        self.sshd.power_off();
        self.is_on = false;
    }

    fn row(&self) -> Value {
        json!({
            "UHostId": self.id, "Name": self.name, "Zone": self.zone, "Region": "r", "GpuType": "4090",
            "State": if self.is_on { "Running" } else { "Stopped" }, "ChargeType": "Postpay", "InstancePrice": 1.5,
            "SshLoginCommand": self.sshd.ssh_command(), "Password": STANDARD.encode(self.sshd.password()),
        })
    }
}

/// Has the zones `a` and `b`. Only `a` has the user's image.
#[derive(Default)]
pub struct Account {
    pub hosts: Vec<Host>,
    pub sold_out: Vec<&'static str>,
    /// Each mutating call, such as `Stop uhost-1`.
    pub changes: Vec<String>,
    pub passwords: Vec<String>,
    pub drops_next_reply: bool,
}

impl Account {
    pub fn add(&mut self, name: &str, zone: &str, image: &str) -> String {
        let (id, sshd) = (format!("uhost-{}", self.passwords.len() + 1), Sshd::new());
        self.passwords.push(sshd.password().to_owned());
        let [name, zone, image] = [name, zone, image].map(str::to_owned);
        self.hosts.push(Host { id: id.clone(), name, zone, image, is_on: true, sshd });
        id
    }

    fn handle_request(&mut self, request: &Request) -> Result<Value, u32> {
        let form = request.parse_form();
        let field = |name: &str| form.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value.as_str());
        let has_stock = !self.sold_out.contains(&field("Zone"));
        let image = |id| json!({"TotalCount": 1, "ImageSet": [{"CompShareImageId": id, "Name": id}]});
        if field("PublicKey") != PUBLIC_KEY {
            return Err(171);
        }
        Ok(match field("Action") {
            "DescribeCompShareSupportZone" => {
                json!({"ZoneInfo": [{"Zone": "a", "Region": "r"}, {"Zone": "b", "Region": "r"}]})
            }
            "DescribeAvailableCompShareInstanceTypes" => json!({"AvailableInstanceTypes": [{"Name": "4090"}]}),
            "DescribeCompShareCustomImages" if field("Zone") == "a" => image("mine"),
            "DescribeCompShareCustomImages" => json!({"TotalCount": 0, "ImageSet": []}),
            "DescribeCompShareImages" => image("pytorch"),
            "CheckCompShareResourceCapacity" => {
                json!({"Specs": [{"Gpu": 1, "Cpu": 16, "Mem": 64, "ResourceEnough": has_stock}]})
            }
            "GetCompShareInstancePrice" => json!({"PriceDetails": [{"ChargeType": "Postpay", "Instance": 1.5}]}),
            "DescribeCompShareInstance" => {
                let hosts = self.hosts.iter().filter(|host| ["", &host.id].contains(&field("UHostIds.0")));
                let rows: Vec<_> = hosts.map(Host::row).collect();
                json!({"TotalCount": rows.len(), "UHostSet": rows})
            }
            "CreateCompShareInstance" if !has_stock => return Err(226604),
            "CreateCompShareInstance" => {
                let id = self.add(field("Name"), field("Zone"), field("CompShareImageId"));
                self.changes.push(format!("Create {id}"));
                if std::mem::take(&mut self.drops_next_reply) {
                    return Err(8433);
                }
                json!({"UHostIds": [id]})
            }
            action => {
                let verb = action.strip_suffix("CompShareInstance").ok_or(230_u32)?;
                self.changes.push(format!("{verb} {}", field("UHostId")));
                let index = self.hosts.iter().position(|host| host.id == field("UHostId")).ok_or(8039_u32)?;
                let host = &mut self.hosts[index];
                match verb {
                    "Start" if !has_stock => return Err(226604),
                    "Start" => {
                        host.sshd.start();
                        host.is_on = true;
                    }
                    "Stop" => host.power_off(),
                    "Terminate" if !host.is_on && field("ReleaseUDisk") == "false" => drop(self.hosts.remove(index)),
                    _ => return Err(8903),
                }
                json!({})
            }
        })
    }
}

/// Serves the provider API and the mock upstream that the instances' servers forward requests to.
pub struct MockCompShare {
    pub server: Server,
    account: Arc<Mutex<Account>>,
}

impl MockCompShare {
    pub fn start() -> Self {
        let account = Arc::<Mutex<Account>>::default();
        // Weak, so that the instances are powered off before the test ends, whatever the server's threads do.
        let weak_account = Arc::downgrade(&account);
        let server = Server::start(move |request| match request.line.as_str() {
            "POST /" => {
                let Some(account) = weak_account.upgrade() else { return Reply::Raw("") };
                let result = account.lock().unwrap().handle_request(request);
                // Echoes the request, as some real servers do.
                result.map_or_else(|code| error_reply(code, &request.body), ok_reply)
            }
            "GET /v1/models" => Reply::Json(json!({"data": [{"id": "m"}]})),
            "POST /v1/chat/completions" => {
                let has_key = request.headers.get("authorization") == Some(&format!("Bearer {MODEL_KEY}"));
                let message = json!({"role": "assistant", "content": if has_key { "hello" } else { "wrong key" }});
                let choice = json!({"index": 0, "message": message, "finish_reason": "stop"});
                let body =
                    json!({"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]});
                Reply::Json(body)
            }
            _ => Reply::Status(404, String::new()),
        });
        Self { server, account }
    }

    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap()
    }
}
