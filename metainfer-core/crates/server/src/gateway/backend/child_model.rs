//! Inspects the model behind a child's `{path}` for what the child would get wrong: an adapter, and the end of a turn.

use std::path::{Path, PathBuf};

use metainfer_model::checkpoint::is_adapter_file;
use metainfer_model::config::CONFIG_FILE;

use super::StartError;
use super::child_arguments::{Flags, list_lora_paths};
use crate::config::{Model, Runner};

/// The arguments that the config gives a child, with those of its `--config` file.
pub(super) struct ChildArguments {
    pub flags: Flags,
    lora_paths: Vec<String>,
    /// The text of `--chat-template`.
    pub template: Option<String>,
}

impl ChildArguments {
    pub fn read(model: &Model) -> Self {
        let arguments = match &model.runner {
            Runner::Command(arguments) | Runner::Vllm { arguments, .. } => arguments.as_slice(),
            _ => &[],
        };
        let mut flags = Flags::parse(arguments);
        let read_file = |path: &str| metainfer_util::text::read(model.folder.join(path)).ok();
        let yaml = flags.get_value(&["config"]).and_then(read_file).unwrap_or_default();
        flags.add_config_file(&yaml);
        let template = flags.get_value(&["chat-template"]).map(|value| read_file(value).unwrap_or(value.to_owned()));
        Self { flags, lora_paths: list_lora_paths(arguments, &yaml), template }
    }
}

/// Rejects an adapter that the child would ignore, and returns the model's end-of-turn token. `path` is `{path}`.
pub(super) fn inspect_model(model: &Model, path: &str) -> Result<Option<u32>, StartError> {
    let arguments = ChildArguments::read(model);
    let Some((directory, remote_adapter)) = locate_metadata(model, path, &arguments.flags) else { return Ok(None) };
    let is_model_path = |value: &String| {
        let value = value.replace("{path}", path);
        let resolved = model.folder.join(&value).canonicalize();
        value == path || resolved.is_ok_and(|resolved| directory.canonicalize().is_ok_and(|own| own == resolved))
    };
    let adapter = remote_adapter.map(str::to_owned).or_else(|| find_adapter_in_model_directory(&directory));
    if let Some(file) = adapter.filter(|_| !arguments.lora_paths.iter().any(is_model_path)) {
        return Err(StartError::IgnoredAdapter { path: path.to_owned(), file });
    }
    Ok(find_end_of_turn_id(model, &directory, &arguments))
}

/// The directory with the config, tokenizer and template of `path`, and an adapter that is only on the hub.
#[cfg_attr(not(feature = "fetch"), allow(unused_variables))]
pub(super) fn locate_metadata(model: &Model, path: &str, flags: &Flags) -> Option<(PathBuf, Option<&'static str>)> {
    #[cfg(feature = "fetch")]
    if Path::new(path).is_relative() && !path.contains("://") {
        let metadata = metainfer_download::fetch_metadata(path, flags.get_value(&["revision"]), &model.hub)
            .inspect_err(|error| tracing::warn!("cannot read the metadata of `{}`: {error}", model.name));
        return metadata.ok().map(|metadata| (metadata.directory, metadata.adapter_file));
    }
    Path::new(path).is_dir().then(|| (path.into(), None))
}

/// A directory with an adapter alone cannot be mistaken for the base model.
fn find_adapter_in_model_directory(directory: &Path) -> Option<String> {
    let names = std::fs::read_dir(directory).ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let (adapters, others): (Vec<_>, Vec<_>) = names.partition(|name| is_adapter_file(name));
    let has_base_model = others.iter().any(|name| name == CONFIG_FILE || name.ends_with(".safetensors"));
    adapters.into_iter().min().filter(|_| has_base_model)
}

#[cfg(feature = "engine")]
fn find_end_of_turn_id(model: &Model, directory: &Path, arguments: &ChildArguments) -> Option<u32> {
    let tokenizer = arguments.flags.get_value(&["tokenizer", "tokenizer-path"]).filter(|&value| value != "{path}");
    let directory = tokenizer.map_or_else(|| directory.to_owned(), |tokenizer| model.folder.join(tokenizer));
    metainfer_model::find_end_of_turn_id(&directory, arguments.template.as_deref())
}

#[cfg(not(feature = "engine"))]
fn find_end_of_turn_id(_: &Model, _: &Path, _: &ChildArguments) -> Option<u32> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejects_adapter_without_matching_lora_flag() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("tuned");
        std::fs::create_dir(&directory).unwrap();
        std::fs::write(root.path().join("a.yaml"), "lora-modules:\n  - a=tuned\n").unwrap();
        std::fs::write(root.path().join("b.yaml"), "lora_modules: ['a=/x']\ntokenizer: tuned\n").unwrap();
        let inspect = |line: &str| {
            let runner = Runner::Command(line.split('|').map(str::to_owned).collect());
            let model = Model { runner, folder: root.path().into(), ..Model::default() };
            inspect_model(&model, directory.to_str().unwrap()).map_err(|error| error.to_string())
        };
        std::fs::write(directory.join("adapter_model.safetensors"), "").unwrap();
        assert_eq!(inspect("peft-server|{path}"), Ok(None));
        std::fs::write(directory.join("model.safetensors"), "").unwrap();
        for line in [
            "vllm|serve|{path}",
            "vllm|serve|--enable-lora|{path}",
            "vllm|--lora-modules|other=/x|--model|{path}",
            "vllm|serve|{path}|--config|b.yaml",
        ] {
            assert!(inspect(line).unwrap_err().contains("adapter_model.safetensors"), "{line}");
        }
        for line in [
            "vllm|serve|{path}|--lora-modules|other=/x|own={path}",
            r#"vllm|serve|{path}|--lora_modules={"name": "own", "path": "./tuned/"}"#,
            "sglang|serve|{path}|--lora-paths|tuned",
            "sh|-c|vllm serve {path} --lora-modules 'own={path}'",
            "vllm|serve|{path}|--config|a.yaml",
        ] {
            assert_eq!(inspect(line), Ok(None), "{line}");
        }
    }
}
