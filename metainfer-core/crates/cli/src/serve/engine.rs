//! The part of `serve` that needs the built-in engine: its flags, and serving one model without a config.

use std::panic::resume_unwind;

use anyhow::Result;
use clap::Args;
use metainfer_engine::Engine;
use metainfer_server::{Config, Server, ServerOptions};
use serde_json::json;

#[cfg(feature = "learn")]
use super::generated;
use super::run_until_signal;
use crate::model::{EngineFlags, Model, track_progress};
use crate::output::{Output, log};
use crate::workspace::WorkspaceArg;

#[derive(Args)]
pub struct BuiltInFlags {
    #[command(flatten, next_help_heading = None)]
    workspace: WorkspaceArg,
    #[command(flatten)]
    flags: EngineFlags,
    /// Ignore the settings that `tune` found for this model and hardware
    #[arg(long, help_heading = "Engine")]
    no_tuned: bool,
    #[cfg(feature = "learn")]
    #[command(flatten)]
    generated: generated::GeneratedServerFlags,
}

impl BuiltInFlags {
    /// The flags apply to every model.
    pub fn override_config(&self, config: &mut Config) -> Result<()> {
        for settings in config.models.iter_mut().map(|model| &mut model.settings) {
            self.flags.apply(&mut settings.options);
            settings.chosen.extend(self.flags.list_explicit_names());
            settings.is_untuned |= self.no_tuned;
        }
        if config.models.iter().any(|model| model.path.is_some()) {
            config.workspace = self.workspace.open_optional()?;
        }
        config.watcher = || Box::new(track_progress());
        Ok(())
    }

    pub fn serve(self, name: String, options: &ServerOptions, output: Output) -> Result<()> {
        let model = Model { name, workspace: self.workspace, flags: self.flags, no_tuned: self.no_tuned };
        #[cfg(feature = "learn")]
        if self.generated.engine.is_some() {
            return self.generated.serve(&model, options, output);
        }
        let server = Server::bind(options)?;
        run_until_signal(options, async |shutdown| {
            let workspace = model.workspace.open_optional()?;
            let url = format!("http://{}", server.local_addr());
            log(format_args!("Listening on {url} while the model loads"));
            #[cfg(feature = "learn")]
            let (name, hub, hint_workspace) = (model.name.clone(), model.flags.resolve().hub, workspace.clone());
            let loading = async {
                let loaded =
                    tokio::task::spawn_blocking(move || model.load_with(workspace.as_ref(), &model.flags.resolve()));
                let engine = loaded.await.unwrap_or_else(|error| resume_unwind(error.into_panic()))?;
                print_ready(&engine, &url, output);
                Ok(engine)
            };
            let result = server.run_while_loading(loading, async { drop(shutdown.await) }).await;
            #[cfg(feature = "learn")]
            return result.map_err(|error| generated::add_server_hint(error, &name, &hub, hint_workspace.as_ref()));
            #[cfg(not(feature = "learn"))]
            Ok(result?)
        })
    }
}

fn print_ready(engine: &Engine, url: &str, output: Output) {
    let info = engine.info();
    let document = json!({
        "url": url,
        "model": info.name,
        "precision": info.precision.to_string(),
        "kernels": info.kernels,
        "threads": info.threads,
        "max_batch": info.max_batch,
        "max_seq": info.max_seq,
    });
    let settings = format!("{}, {} kernels, context of {} tokens", info.precision, info.kernels, info.max_seq);
    output.emit_startup(&document, format_args!("Serving {} ({settings}) on {url}", info.name));
}
