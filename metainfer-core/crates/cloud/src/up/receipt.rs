//! The result of `up`: a Chinese summary for users, and JSON for scripts.

use std::fmt;
use std::path::PathBuf;

use metainfer_gpu::Report;
use metainfer_server::SystemPolicy;
use metainfer_server::receipt::write_lines;
use serde::Serialize;
use serde_json::{Value, json};

use super::directory::{KEY_FILE, LOG_FILE, ServerDirectory};
use super::machine::Machine;
use super::setup::Setup;
use super::wait::ReadyServer;

/// What happened to the directory's server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// No server was running, and one was started.
    Started,
    /// The running server was left unchanged.
    Unchanged,
    /// The running server differed or was unhealthy, and was replaced.
    Replaced,
}

/// Describes a ready server. It is displayed as a Chinese summary, and contains no key.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Receipt {
    /// Whether this call started it.
    pub outcome: Outcome,
    /// The server's URL from this machine.
    pub url: String,
    /// The address that it listens on.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// Its process id.
    pub pid: u32,
    /// The active model.
    pub model: String,
    /// All models, in the config's order.
    pub models: Vec<String>,
    /// What runs the active model, as in `/v1/current-model`.
    pub backend: String,
    /// `gpu` of `tune-inference.json`, or null without a GPU.
    pub gpu: Value,
    /// `tier` of `/v1/health`. Fields that the backend does not report are null.
    pub tier: Value,
    /// How the active model treats clients' system messages.
    pub system_policy: SystemPolicy,
    /// Why the backend differs from the configured one, or why a model may be out of date.
    pub notice: Option<String>,
    /// The directory of the files for scripts.
    pub dir: PathBuf,
    /// The API key file.
    pub key_file: PathBuf,
    /// The server's log.
    pub log_file: PathBuf,
}

impl Receipt {
    pub(super) fn new(
        outcome: Outcome,
        ready: ReadyServer,
        setup: &Setup,
        machine: &Machine,
        directory: &ServerDirectory,
    ) -> Self {
        let ReadyServer { address, pid, health, backend } = ready;
        let mut tier = json!({"size_tier": machine.gpus.tier().size_tier.to_string()});
        for field in ["size_tier", "quantization", "max_batch", "max_seq"] {
            if tier[field].is_null() || !health["tier"][field].is_null() {
                tier[field] = health["tier"][field].clone();
            }
        }
        let fallback_notice =
            health["spare"].as_str().map(|name| format!("the fallback model `{name}` is serving instead"));
        let outdated = setup.config.models.iter().zip(&setup.models).filter_map(|(model, files)| {
            Some(format!("`{}` could not be checked for newer files: {}", model.name, files.update_error.as_ref()?))
        });
        let notices =
            fallback_notice.or_else(|| health["notice"].as_str().map(str::to_owned)).into_iter().chain(outdated);
        Self {
            outcome,
            url: super::wait::format_url(address),
            host: address.ip().to_string(),
            port: address.port(),
            pid,
            model: health["model"]["name"].as_str().unwrap_or_default().to_owned(),
            models: setup.config.model_names().map(str::to_owned).collect(),
            backend,
            gpu: if machine.has_gpu() { Report::new(&machine.gpus).to_json()["gpu"].take() } else { Value::Null },
            tier,
            system_policy: health["system_policy"].as_str().and_then(|name| name.parse().ok()).unwrap_or_default(),
            notice: notices.reduce(|all, next| format!("{all}; {next}")),
            dir: directory.path.clone(),
            key_file: directory.path.join(KEY_FILE),
            log_file: directory.path.join(LOG_FILE),
        }
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.outcome {
            Outcome::Started => "推理服务已启动。",
            Outcome::Unchanged => "推理服务已在运行，未作改动。",
            Outcome::Replaced => "推理服务已重新启动，旧进程已停止。",
        })?;
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let gpus = text(&self.gpu["name"]).map(|name| match self.gpu["count"].as_u64() {
            Some(count @ 2..) => format!("{name}（共 {count} 张）"),
            _ => name,
        });
        let dir = self.dir.to_string_lossy();
        let policy_effect = match self.system_policy {
            SystemPolicy::Keep => "保留客户端的系统消息",
            SystemPolicy::Strip => "丢弃客户端的系统消息",
            SystemPolicy::Replace => "用 system_prompt 替换客户端的系统消息",
            SystemPolicy::Prepend => "在客户端的系统消息之前加上 system_prompt",
        };
        let lines = [
            ("地址", Some(self.url.clone())),
            ("监听", (!self.url.contains(&self.host)).then(|| format!("{}（所有网卡）", self.host))),
            ("显卡", gpus.or(Some("无".to_owned()))),
            ("显存", self.gpu["memory_gb"].as_f64().map(|size| format!("{size:.1} GB"))),
            ("档位", text(&self.tier["size_tier"])),
            ("量化", text(&self.tier["quantization"])),
            ("上下文", self.tier["max_seq"].as_u64().map(|tokens| format!("{tokens} tokens"))),
            ("模型", Some(self.model.clone())),
            ("全部模型", (self.models.len() > 1).then(|| self.models.join("、"))),
            ("后端", Some(self.backend.clone())),
            ("系统消息", Some(format!("{}（{policy_effect}）", self.system_policy))),
            ("注意", self.notice.clone()),
            ("密钥文件", Some(self.key_file.display().to_string())),
            ("日志", Some(self.log_file.display().to_string())),
            ("进程", Some(self.pid.to_string())),
            ("停止", shlex::try_quote(&dir).ok().map(|dir| format!("metainfer down --dir {dir}"))),
        ];
        write_lines(formatter, lines)
    }
}
