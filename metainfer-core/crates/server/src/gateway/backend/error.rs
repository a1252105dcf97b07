//! The reasons that a model's backend did not start.

use std::time::Duration;

use crate::ServerError;
use crate::config::Model;
use crate::upstream::LaunchError;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error("vLLM is not installed: there is no `vllm` on PATH")]
    VllmNotInstalled,
    #[error("`device` is cuda:{index}, and {gpu_count} GPUs are visible")]
    GpuNotVisible { index: usize, gpu_count: usize },
    #[error("vLLM is used only on a GPU of 40 GB or more, or for a model that needs several")]
    GpuTooSmallForVllm,
    #[error("the model does not fit the GPUs at the checkpoint's precision, which vLLM would use")]
    TooLargeForVllm,
    #[error(
        "{path} holds the LoRA adapter {file} beside the base model's weights, and the child process would serve the \
         base model; merge it (peft's `merge_and_unload`) into a new directory, remove {file}, or load it with a flag \
         such as `--lora-modules NAME={{path}}`"
    )]
    IgnoredAdapter { path: String, file: String },
    #[error("{cause}\nThe built-in engine is not used, because `--{flag}` in `{key}` may change the output")]
    FallbackChangesOutput { cause: Box<Self>, key: &'static str, flag: String },
    #[cfg(feature = "engine")]
    #[error("{cause}\nThe built-in engine failed too: {engine_error}")]
    FallbackFailed { cause: Box<Self>, engine_error: Box<metainfer_engine::LoadError> },
    #[error("this build has no engine")]
    NoEngine,
    #[error("it needs the memory of `{loaded_model}`, whose requests were still running after {timeout:?}")]
    DrainTimeout { loaded_model: String, timeout: Duration },
    #[cfg(feature = "engine")]
    #[error(transparent)]
    Load(#[from] metainfer_engine::LoadError),
    #[cfg(feature = "fetch")]
    #[error(transparent)]
    Download(#[from] metainfer_download::FetchError),
    #[error(transparent)]
    Launch(#[from] LaunchError),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

impl StartError {
    pub fn into_server_error(self, model: &Model) -> ServerError {
        match self {
            #[cfg(feature = "engine")]
            Self::Load(error) => error.into(),
            error => ServerError::Start { model: model.name.clone(), why: error.to_string() },
        }
    }
}
