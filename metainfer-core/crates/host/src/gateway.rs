//! A gateway for the models of a config file, in the caller's process.

use futures_util::FutureExt;
use metainfer_cli::options::ServerOverrides;
use metainfer_server::{Config, Gateway, GatewayHandle, Switched};
use metainfer_util::StopFlag;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::options::WorkspaceChoice;
use super::runtime::handle::Resource;
use super::runtime::operation::{Created, Document, Polled, operations};
use super::runtime::task::{block_on, block_unless_stopped};
use super::server::{Address, RunningServer};
use super::values::{FilePath, Seconds, set_field};
use super::{Error, Event, Job, Result};

operations! {
    "gateway.start": Graceful => start_gateway,
    "gateway.health"(): NonBlocking => |job| Ok(Document(get_gateway(job)?.health())),
    "gateway.switch"(name: String): Detachable => |job| switch_model(job, name),
}

/// These override the top-level keys of the config file.
#[derive(Deserialize, JsonSchema)]
pub(super) struct GatewayOptions {
    #[schemars(skip)]
    config: FilePath,
    #[serde(rename = "...server")]
    server: ServerOverrides,
    on_demand: Option<bool>,
    drain_timeout_seconds: Option<Seconds>,
    #[serde(rename = "...workspace")]
    workspace: WorkspaceChoice,
}

#[derive(Serialize, JsonSchema)]
struct GatewayInfo {
    #[serde(flatten)]
    address: Address,
    models: Vec<String>,
}

fn start_gateway(job: &Job, mut options: GatewayOptions) -> Result<Created<GatewayInfo, RunningServer>> {
    let mut config = Config::from_file_over(&options.config.0, None, options.server.take_api_key())?;
    options.server.apply(&mut config.server);
    set_field(&mut config.on_demand, options.on_demand);
    set_field(&mut config.drain_timeout, options.drain_timeout_seconds);
    if config.models.iter().any(|model| model.path.is_some()) {
        // The workspace outlives this job, whose stop flag is set when the task is dropped.
        config.workspace = options.workspace.open(job)?.map(|workspace| workspace.interruptible(&StopFlag::default()));
    }
    let gateway = Gateway::bind(&config)?;
    let models = config.model_names().map(String::from).collect();
    let (handle, info) = (gateway.handle(), GatewayInfo { address: gateway.local_addr().into(), models });
    let mut server = RunningServer::start(async move |stop| gateway.run(stop).await)?;
    server.gateway = Some(handle.clone());
    if block_unless_stopped(job.stop_flag(), handle.started()) == Some(true) {
        return Ok(Created(info, server));
    }
    server.close();
    Err(block_on(server.wait_for_exit()).unwrap_or_else(Error::cancelled))
}

fn get_gateway(job: &Job) -> Result<GatewayHandle> {
    job.get_resource::<RunningServer>()?.gateway.clone().ok_or_else(|| Error::invalid("this operation needs a gateway"))
}

fn switch_model(job: &Job, name: String) -> Result<Polled<Switched>> {
    let gateway = get_gateway(job)?;
    job.defer(async move { Event::from_result(gateway.switch(&name).await) }.into_stream())
}
