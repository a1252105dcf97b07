//! The steps of `up`, and its errors.

use std::fmt;

use metainfer_server::receipt::one_line;
use serde::Serialize;

/// A step of [`up`](super::up).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Step {
    /// Validating the config, the key, the directory and the port.
    Config,
    /// Detecting the GPUs and CUDA, and whether the model fits.
    Detect,
    /// Writing the files for scripts.
    Write,
    /// Downloading the models.
    Fetch,
    /// Stopping the directory's current server.
    Stop,
    /// Starting the server's process.
    Start,
    /// Waiting until it is ready.
    Wait,
    /// Checking that the GPU is used.
    Check,
}

impl Step {
    /// The name, the English progress label, the Chinese label, and a Chinese hint for failures.
    fn get_labels(self) -> [&'static str; 4] {
        match self {
            Self::Config => ["config", "Checking the config", "检查配置", "请按详情修正配置、密钥或端口后重试。"],
            Self::Detect => ["detect", "Detecting the GPU", "检测显卡", "请用 nvidia-smi 检查驱动，并确认显存够用。"],
            Self::Write => ["write", "Writing the files", "写入文件", "请检查目录的权限和磁盘空间。"],
            Self::Fetch => {
                ["fetch", "Fetching the models", "下载模型", "请检查模型地址、存储密钥、网络和磁盘空间。重试会续传。"]
            }
            Self::Stop => ["stop", "Stopping the old server", "停止旧服务", "请确认当前用户有权结束该进程。"],
            Self::Start => ["start", "Starting the server", "启动服务", "请检查程序能否运行，以及目录的权限。"],
            Self::Wait => ["wait", "Waiting until it is ready", "等待就绪", "请按日志排查模型或上游服务后重试。"],
            Self::Check => [
                "check",
                "Checking that the GPU is used",
                "确认显卡已启用",
                "显卡没有用上。请按详情处理；若确实不用显卡，请加 --allow-cpu。",
            ],
        }
    }

    pub(super) fn get_progress_label(self) -> &'static str {
        self.get_labels()[1]
    }

    pub(super) fn create_error(self, kind: ErrorKind, reason: impl Into<String>) -> UpError {
        UpError { step: self, kind, why: reason.into(), log_tail: String::new() }
    }

    /// Returns a `map_err` callback that turns a message into a failure of this step.
    #[doc(hidden)]
    pub fn wrap_error(self) -> impl Fn(String) -> UpError {
        move |reason| self.create_failure(reason)
    }

    pub(super) fn create_failure(self, reason: impl fmt::Display) -> UpError {
        self.create_error(ErrorKind::Failed, reason.to_string())
    }

    pub(super) fn create_stopped_error(self) -> UpError {
        self.create_error(ErrorKind::Stopped, "interrupted; run the command again to resume")
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.get_labels()[0])
    }
}

/// How a step ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// It failed.
    Failed,
    /// It made no progress within the stall timeout.
    Stalled,
    /// The [`StopFlag`](metainfer_util::StopFlag) was set.
    Stopped,
}

/// A failure of [`up`](super::up) or [`down`](super::down). It contains no key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("step `{step}`: {why}")]
#[non_exhaustive]
pub struct UpError {
    /// The step that did not finish.
    pub step: Step,
    /// How it ended.
    pub kind: ErrorKind,
    /// The cause.
    pub why: String,
    /// The last lines of the server's log. It is empty before a server has been started.
    pub log_tail: String,
}

impl UpError {
    /// The Chinese summary: the step, a hint, the error and the end of the log.
    pub fn receipt(&self) -> String {
        let [name, _, step, hint] = self.step.get_labels();
        let (head, hint) = match self.kind {
            ErrorKind::Failed => ("启动失败。", hint),
            ErrorKind::Stalled => ("启动失败：长时间没有进展，已放弃。", hint),
            ErrorKind::Stopped => ("启动已中断。", "再次运行同一命令即可继续。"),
        };
        let mut text = format!("{head}\n步骤：{step}（{name}）\n建议：{hint}\n详情：{}", one_line(&self.why));
        if !self.log_tail.is_empty() {
            text += "\n日志末尾：";
            text.extend(self.log_tail.lines().map(|line| format!("\n  {line}")));
        }
        text
    }
}
