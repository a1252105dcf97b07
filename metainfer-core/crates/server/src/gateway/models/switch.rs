//! Model switching. Switches run serially in a dedicated task, so a client disconnect does not cancel a running one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::{mpsc, oneshot};

use super::Models;
use crate::protocol::Switched;

pub(crate) type SwitchQueue = mpsc::UnboundedReceiver<SwitchRequest>;

pub(crate) struct SwitchRequest {
    index: usize,
    reply: oneshot::Sender<Result<Switched, SwitchError>>,
}

/// Why a switch did not happen. The model that was active still is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SwitchError {
    /// The config has no model of that name.
    #[error("there is no model `{name}`; there are: {}", known.join(", "))]
    #[non_exhaustive]
    Unknown {
        /// The name that was asked for.
        name: String,
        /// The names that there are.
        known: Vec<String>,
    },
    /// The model did not load, or its upstream is not ready.
    #[error("{why}")]
    #[non_exhaustive]
    Failed {
        /// The cause.
        why: String,
    },
    /// The server is shutting down, or has ended.
    #[error("the server has stopped")]
    Stopped,
}

impl Models {
    pub async fn switch(&self, name: &str) -> Result<Switched, SwitchError> {
        let index = self.find(name).ok_or_else(|| self.reject_name(name))?;
        let (reply, result) = oneshot::channel();
        self.switches.send(SwitchRequest { index, reply }).map_err(|_| SwitchError::Stopped)?;
        result.await.unwrap_or(Err(SwitchError::Stopped))
    }

    pub async fn run_switcher(self: &Arc<Self>, mut switches: SwitchQueue) -> Infallible {
        while let Some(SwitchRequest { index, reply }) = switches.recv().await {
            if !reply.is_closed() {
                let result = self.switch_to(index).await;
                self.metrics.record_switch(result.as_ref().ok().map(|switched| switched.noop));
                let _ = reply.send(result);
            }
        }
        std::future::pending().await
    }

    async fn switch_to(self: &Arc<Self>, index: usize) -> Result<Switched, SwitchError> {
        let is_loaded = {
            let state = self.state();
            let slot = &state.slots[index];
            if state.active == index && slot.backend.is_some() {
                let message = format!("`{}` is already active", slot.name);
                return Ok(Switched { message, model: slot.name.clone(), noop: true });
            }
            slot.backend.is_some()
        };
        // Before the lock is taken, so that the active model keeps serving during the download.
        if !is_loaded {
            let downloaded = self.factory.download(&self.entries[index].model).await;
            downloaded.map_err(|error| SwitchError::Failed { why: self.format_load_error(index, &error) })?;
        }
        let _guard = self.switch_lock.write().await;
        self.state().switching_to = Some(index);
        let ready = async {
            let lease = self.acquire(index, true).lease().await.map_err(|error| error.message)?;
            let probed = lease.backend.probe().await;
            probed.map_err(|reason| format!("the model `{}` is not ready: {reason}", lease.name))?;
            Ok(lease)
        };
        let ready = ready.await;
        self.state().switching_to = None;
        let lease = ready.map_err(|reason| SwitchError::Failed { why: reason })?;

        let mut state = self.state();
        let old = std::mem::replace(&mut state.active, index);
        if old != index {
            state.active_since = SystemTime::now();
            state.slots[old].is_retired = !self.entries[old].model.is_remote();
            self.wake_loader.notify_one();
        }
        drop(state);
        let notice = lease.backend.notice.as_ref().map(|notice| format!("; {notice}")).unwrap_or_default();
        let message = format!("switched to `{}`{notice}", lease.name);
        tracing::info!("{message}");
        Ok(Switched { message, model: lease.name.clone(), noop: false })
    }
}
