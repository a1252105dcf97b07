//! Ctrl-C and SIGTERM as one stream of stop requests, and the async runtime that receives them.

use anyhow::{Result, anyhow};
use metainfer_util::StopFlag;
use tokio::runtime::{Builder, Runtime};
#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak, CtrlC, ctrl_break, ctrl_c};

#[cfg(unix)]
pub struct Signals(Signal, Signal);
#[cfg(windows)]
pub struct Signals(CtrlC, CtrlBreak);

#[derive(PartialEq, Eq)]
pub enum StopSignal {
    Interrupt,
    Terminate,
}

impl Signals {
    /// Replaces the default handlers, which kill the process. Must be called inside a runtime.
    pub fn install() -> Result<Self> {
        #[cfg(unix)]
        let (interrupt, terminate) = (signal(SignalKind::interrupt()), signal(SignalKind::terminate()));
        #[cfg(windows)]
        let (interrupt, terminate) = (ctrl_c(), ctrl_break());
        let to_error = |error| anyhow!("cannot install the Ctrl-C handler: {error}");
        Ok(Self(interrupt.map_err(to_error)?, terminate.map_err(to_error)?))
    }

    pub async fn next(&mut self) -> StopSignal {
        tokio::select! {
            _ = self.0.recv() => StopSignal::Interrupt,
            _ = self.1.recv() => StopSignal::Terminate,
        }
    }
}

pub fn create_runtime() -> Result<Runtime> {
    let runtime = Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| anyhow!("cannot start the async runtime: {error}"))
}

/// Logs SIGHUP instead of exiting. Child processes keep the default action.
#[cfg(unix)]
pub fn ignore_hangup() -> Result<()> {
    let runtime = create_runtime()?;
    let hangups = runtime.block_on(async { signal(SignalKind::hangup()) });
    let mut hangups = hangups.map_err(|error| anyhow!("cannot install the SIGHUP handler: {error}"))?;
    std::thread::Builder::new().name("metainfer-sighup".into()).spawn(move || {
        while runtime.block_on(hangups.recv()).is_some() {
            tracing::warn!("ignoring SIGHUP: the config is read only at the start, and SIGTERM stops the server");
        }
    })?;
    Ok(())
}

/// For blocking work: the first signal sets the flag, and the second exits the process immediately.
pub fn stop_on_signal() -> Result<StopFlag> {
    let runtime = create_runtime()?;
    let mut signals = runtime.block_on(async { Signals::install() })?;
    let stop = StopFlag::default();
    let handler_stop = stop.clone();
    std::thread::spawn(move || {
        runtime.block_on(signals.next());
        handler_stop.stop();
        runtime.block_on(signals.next());
        std::process::exit(1);
    });
    Ok(stop)
}
