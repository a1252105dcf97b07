//! Deleting an instance deletes its system disk, so each model must first be verified to exist elsewhere.

use metainfer_util::StopFlag;

use super::Fault;
use super::commands::Nomad;

pub(super) fn check_copies(nomad: &Nomad, stop: &StopFlag) -> Result<(), Fault> {
    let (_, server) = nomad.read_server_config().map_err(|error| Fault::Elsewhere(error.to_string()))?;
    for model in server.models.iter().filter(|model| !model.is_remote()) {
        let is_url = model.path.as_ref().is_some_and(|path| path.contains("://"));
        let result = match &model.path {
            _ if nomad.config.models_in_image && !is_url => Ok(()),
            Some(path) => metainfer_download::check_source(path, &nomad.hub, stop),
            None => Err("it has no `path`".to_owned()),
        };
        let hint = if is_url { "" } else { ". If your image holds it, set `models_in_image`" };
        result.map_err(|reason| Fault::Elsewhere(format!("`{}`: {reason}{hint}", model.name)))?;
    }
    Ok(())
}
