//! The nomad's progress events, and its final report with a Chinese summary.

use std::fmt;

use metainfer_server::endpoint::Endpoint;
use metainfer_server::receipt::write_lines;
use serde::Serialize;

use super::{Config, State, Status};
use crate::provider;
use crate::provider::Instance;

/// An action that the nomad is about to perform, an error, or a status change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, derive_more::Display)]
#[display("{message}")]
#[non_exhaustive]
pub struct Progress {
    /// The current status.
    pub status: Status,
    /// The description, with no key or password.
    pub message: String,
}

/// The nomad's status and instances. It is displayed as a Chinese summary.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Report {
    /// The current status.
    pub status: Status,
    /// The tunnel's local URL, while serving.
    pub url: Option<String>,
    /// The managed instances.
    pub instances: Vec<Instance>,
    /// The machine's SSH command, if there is no provider.
    pub line: Option<String>,
    /// The last unresolved error.
    pub problem: Option<String>,
    /// Whether the [`Nomad`](super::Nomad) that returned this report owns the tunnel, which closes when it is dropped.
    pub holds_tunnel: bool,
    /// The ids of adopted instances that were replaced and are still stopped. In JSON only the summary names them.
    #[serde(skip)]
    pub released: Vec<String>,
}

impl Report {
    pub(super) fn new(state: &State, config: &Config, holds_tunnel: bool) -> Self {
        let endpoint = Endpoint::read(&config.endpoint_file).ok().filter(|_| state.status == Status::Serving);
        Self {
            status: state.status,
            url: endpoint.map(|endpoint| endpoint.address.to_string()),
            instances: state.instances(),
            line: state.manual_host.as_ref().map(|manual_host| manual_host.ssh_command.clone()),
            problem: state.problem.clone(),
            holds_tunnel,
            released: state.released.clone(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_resting = matches!(self.status, Status::Off | Status::Asleep);
        formatter.write_str(match self.status {
            Status::Serving => "推理服务已就绪，端点已刷新。",
            Status::Busy => "尚未就绪。",
            Status::Stuck => "未能完成。",
            _ if self.line.is_some() => "隧道已关闭，执行 nomad go 后恢复。",
            _ if self.instances.is_empty() && self.problem.is_some() => {
                "没有关闭任何实例：nomad 名下没有实例。其他实例可能仍在计费，请到控制台确认。"
            }
            _ if self.instances.is_empty() => "nomad 名下已没有实例，执行 nomad go 之前不会再开机。",
            Status::Off => "已关机，执行 nomad go 之前不会再开机。",
            Status::Asleep => "显卡空闲，已关机。",
        })?;
        write_lines(formatter, [("地址", self.url.clone()), ("机器", self.line.clone())])?;
        for Instance { id, zone, gpu, price, state, .. } in &self.instances {
            let state = match state {
                provider::State::Running => "运行中",
                provider::State::Starting => "启动中",
                provider::State::Stopping => "关机中",
                provider::State::Stopped => "已关机",
                provider::State::Failed => "创建失败",
                provider::State::Other => "状态不明",
            };
            let price = price.map_or_else(|| "价格未知".to_owned(), |price| format!("开机每小时 {price}"));
            let line = format!("{id}，{state}，{zone}，{}，{price}", gpu.as_deref().unwrap_or("显卡未知"));
            write_lines(formatter, [("实例", Some(line))])?;
        }
        for id in &self.released {
            write_lines(formatter, [("保留", Some(format!("{id}，已被替换，只停机、未删除，nomad 不再管理它")))])?;
        }
        write_lines(formatter, [("问题", self.problem.clone())])?;
        let is_on = |instance: &Instance| !matches!(instance.state, provider::State::Stopped | provider::State::Failed);
        if is_resting && self.line.is_some() {
            write!(formatter, "\n提醒：这台机器没有 API，请到控制台确认它已关机，否则仍在计费。")?;
        } else if self.status == Status::Stuck && self.instances.iter().any(is_on) {
            write!(formatter, "\n提醒：仍有实例在计费，可用 nomad off 或控制台关机。")?;
        }
        let has_stopped_instance = self.instances.iter().any(|instance| instance.state == provider::State::Stopped);
        if has_stopped_instance || !self.released.is_empty() {
            write!(formatter, "\n提醒：平台会回收长期关机的实例（优云智算为 7 天），请及时备份上面的数据。")?;
        }
        Ok(())
    }
}
