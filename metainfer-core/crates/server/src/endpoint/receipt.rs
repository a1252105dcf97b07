//! The user-facing report of a refresh, in Chinese.

use std::fmt;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::{Address, EndpointError, PHRASE};
use crate::receipt::{one_line, write_lines};

/// The result of a [`refresh`](super::refresh). Displayed as the Chinese receipt; contains no key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Receipt {
    /// False after a dry run.
    pub written: bool,
    /// The server requires a key, and this dry run sent it none.
    pub is_key_unchecked: bool,
    /// The endpoint file.
    pub file: PathBuf,
    /// The probed server.
    pub address: Address,
    /// Where the file pointed before.
    pub previous: Option<Address>,
    /// The GPU's name. A server that has only `/v1/models` reports only its model.
    pub gpu_name: Option<String>,
    /// The GPU's memory, as the server wrote it.
    pub gpu_memory_gb: Option<String>,
    /// The GPU's class.
    pub size_tier: Option<String>,
    /// The weight quantization.
    pub quantization: Option<String>,
    /// The active model.
    pub model: Option<String>,
    /// When the server was found ready, in RFC 3339.
    pub refreshed_at: String,
}

impl Receipt {
    /// The file's fields without the key, and `written`, `file`, `previous_url` and the text as `receipt`.
    #[doc(hidden)]
    pub fn to_json(&self) -> Value {
        let mut document = self.fields();
        document["written"] = self.written.into();
        document["file"] = self.file.to_string_lossy().into();
        document["previous_url"] = self.previous.as_ref().map(Address::to_string).into();
        document["receipt"] = self.to_string().into();
        document
    }

    pub(super) fn fields(&self) -> Value {
        json!({
            "host": self.address.host(),
            "port": self.address.port(),
            "scheme": self.address.scheme(),
            "endpoint_url": self.address.to_string(),
            "refreshed_at": self.refreshed_at,
            "gpu": {"name": self.gpu_name, "memory_gb": self.gpu_memory_gb},
            "tier": {"size_tier": self.size_tier, "quantization": self.quantization},
            "active_model": self.model,
        })
    }
}

impl fmt::Display for Receipt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.written {
            true => write!(formatter, "推理端点已刷新。")?,
            false => write!(formatter, "演练通过：服务已就绪，端点文件未改动。填写确认短语「{PHRASE}」后才会写入。")?,
        }
        let reported = |value: &Option<String>| Some(value.clone().unwrap_or_else(|| "未知（服务未提供）".to_owned()));
        let lines = [
            ("地址", Some(self.address.to_string())),
            ("原地址", self.previous.as_ref().filter(|old| **old != self.address).map(Address::to_string)),
            ("密钥", self.is_key_unchecked.then(|| "未验证（演练不会把已保存的密钥发往新地址）".to_owned())),
            ("显卡", reported(&self.gpu_name)),
            ("显存", reported(&self.gpu_memory_gb.as_ref().map(|size| format!("{size} GB")))),
            ("档位", self.size_tier.clone()),
            ("量化", self.quantization.clone()),
            ("模型", reported(&self.model)),
            ("文件", Some(self.file.display().to_string())),
            ("时间", Some(self.refreshed_at.clone())),
        ];
        write_lines(formatter, lines)
    }
}

impl EndpointError {
    /// The Chinese receipt for a refresh that failed: what happened, what to try, and the error.
    pub fn receipt(&self) -> String {
        let advice = match self {
            Self::Address(_) => "地址无法识别。请填写 IP 或域名，可带端口，例如 192.0.2.7:8000。",
            Self::Confirmation => "确认短语有误。请填写「刷新推理端点」，或留空只做演练。",
            Self::Key(_) => "密钥有误或缺失。请确认它与推理服务的密钥一致。",
            Self::Unreachable(_) => "连不上推理服务。请确认机器已开机、服务已启动，地址、端口和协议无误。",
            Self::NotReady(_) => "推理服务尚未就绪。请等模型加载完成后重试，并确认端口属于推理服务。",
            Self::File { .. } => "端点文件无法读写。请检查它的路径、权限和内容。",
        };
        format!("刷新失败，端点文件未改动。\n原因：{advice}\n详情：{}", one_line(&self.to_string()))
    }
}
