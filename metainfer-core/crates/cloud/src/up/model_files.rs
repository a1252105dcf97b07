//! The files of the config's models: whether they can be served, and whether they have changed.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use metainfer_gpu::Report;
use metainfer_server::check_without_vllm;
use metainfer_server::config::{Model, Runner};

use super::directory::{RESULT_FILE, STATE_FILE, list_children};
use super::setup::{ModelFiles, Setup};

/// Other files, such as logs, may change while the model stays the same.
const WEIGHT_EXTENSIONS: [&str; 5] = ["safetensors", "gguf", "bin", "pt", "jinja"];
const METADATA_EXTENSIONS: [&str; 3] = ["json", "model", "tiktoken"];

/// Reports the file errors that a load would report, without reading any weights.
pub(super) fn validate_models(setup: &Setup, has_vllm: bool) -> Result<(), String> {
    for (model, files) in setup.config.models.iter().zip(&setup.models) {
        let validated = match model.runner {
            Runner::BuiltIn => validate_for_engine(files),
            Runner::Vllm { .. } if !has_vllm => check_without_vllm(model).and_then(|()| validate_for_engine(files)),
            _ => Ok(()),
        };
        validated.map_err(|reason| format!("the model `{}` cannot be served: {reason}", model.name))?;
    }
    Ok(())
}

#[cfg(feature = "engine")]
fn validate_for_engine(files: &ModelFiles) -> Result<(), String> {
    let opened = metainfer_model::ModelDirectory::open(Path::new(&files.get_location().unwrap_or_default()));
    opened.map(drop).map_err(|error| error.to_string())
}

#[cfg(not(feature = "engine"))]
fn validate_for_engine(_: &ModelFiles) -> Result<(), String> {
    Ok(())
}

/// One for each model, or `None` where its files could not be fetched.
pub(super) fn compute_model_digests(setup: &Setup) -> Vec<Option<String>> {
    setup.config.models.iter().zip(&setup.models).map(|(model, files)| compute_digest(model, files)).collect()
}

fn compute_digest(model: &Model, files: &ModelFiles) -> Option<String> {
    if files.fetched.is_none() && files.update_error.is_some() {
        return None;
    }
    let location = files.get_location().map(PathBuf::from);
    // The path of a hub snapshot names its commit, and a child may add files to it.
    let is_snapshot = files.fetched.is_some() && files.source.as_ref().is_some_and(|source| !source.contains("://"));
    let mut paths = Vec::new();
    if let Some(location) = location.as_ref().filter(|_| !is_snapshot) {
        paths.push(location.clone());
        let children = [list_children(location), list_children(&location.join("additional_chat_templates"))].concat();
        paths.extend(children.into_iter().filter(|path| is_model_file(path)));
    }
    for path in list_auxiliary_paths(model) {
        let candidates = list_children(&path).into_iter().chain([path]);
        paths.extend(candidates.filter(|path| has_extension(path, &WEIGHT_EXTENSIONS)));
    }
    paths.sort();
    let identities = paths.iter().filter_map(|path| {
        let metadata = fs::metadata(path).ok().filter(Metadata::is_file)?;
        Some(format!("{path:?} {}", identify_file(&metadata)))
    });
    let text = format!("{location:?}\n{}", identities.collect::<Vec<_>>().join("\n"));
    Some(BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, text.as_bytes())))
}

/// The draft model, and what a child's arguments may name, as in `--lora-modules coder=adapters/coder`.
fn list_auxiliary_paths(model: &Model) -> Vec<PathBuf> {
    let arguments = match &model.runner {
        Runner::Command(arguments) | Runner::Vllm { arguments, .. } => arguments.as_slice(),
        _ => &[],
    };
    let values = arguments.iter().filter_map(|argument| argument.rsplit('=').next());
    #[cfg(feature = "engine")]
    let values = values.chain(model.settings.options.draft_model.as_deref());
    values.filter(|value| !value.is_empty()).map(|value| model.folder.join(value)).collect()
}

/// `--dir` may be the model's directory, so the files of `up` are excluded.
fn is_model_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_own =
        name.starts_with('.') || [STATE_FILE, RESULT_FILE].iter().chain(&Report::FILE_NAMES).any(|own| *own == name);
    !is_own && (has_extension(path, &WEIGHT_EXTENSIONS) || has_extension(path, &METADATA_EXTENSIONS))
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own == *extension))
}

/// `cp -p` and `rsync -t` preserve the size and the modification time, but cannot set the change time.
#[cfg(unix)]
fn identify_file(metadata: &Metadata) -> String {
    use std::os::unix::fs::MetadataExt;

    format!("{:?}", (metadata.len(), metadata.modified().ok(), metadata.ctime(), metadata.ctime_nsec()))
}

#[cfg(not(unix))]
fn identify_file(metadata: &Metadata) -> String {
    format!("{:?}", (metadata.len(), metadata.modified().ok(), metadata.created().ok()))
}
