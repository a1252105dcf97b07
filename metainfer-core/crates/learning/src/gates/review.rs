//! L3: properties that outputs cannot show. A recipe covers every tensor and config key, and a server does not depend
//! on the reference.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io, slice};

use metainfer_model::{Recipe, RecipeError, recipe};
use metainfer_util::StopFlag;

use super::report::{Check, CheckFailure, CheckResult};
use crate::reference::Reference;
use crate::reference::client::Client;
use crate::reference::target::ModelUnderTest;

const MAX_SOURCE_BYTES: u64 = 4 << 20;

pub(super) fn check_tensors(recipe: &Result<Recipe, RecipeError>, target: &ModelUnderTest) -> CheckResult {
    let recipe = recipe.as_ref().map_err(CheckFailure::from_summary)?;
    // Pins are checked again, since `ignore_pins` lets a model run but proves nothing.
    recipe::resolve(slice::from_ref(recipe), &target.config, &target.shapes, false)
        .map_err(CheckFailure::from_summary)?;
    Ok(format!("all {} are used or named as ignored, and every pin holds", target.shapes.len()))
}

pub(super) fn check_config_keys(recipe: Option<&Recipe>, reference: &Reference, stop: &StopFlag) -> Check {
    const NAME: &str = "config keys";
    if !reference.can_prove_recipe() {
        return Check::not_applicable(NAME, "this reference does not show which keys there are");
    }
    let Some(recipe) = recipe else { return Check::from_unmet_precondition(NAME, "no recipe covers the model") };
    let result = match reference.get_dataset(stop).map(|dataset| dataset.find_unaccounted_keys(recipe)) {
        Ok(keys) if keys.is_empty() => Ok("every key of the config class is used, harmless or pinned".into()),
        Ok(keys) => Err(CheckFailure::from_summary(format!("the recipe does not account for `{}`", keys.join("`, `")))),
        Err(error) => Err(CheckFailure::new("it could not run, since the reference failed", error)),
    };
    Check::from_result(NAME, result)
}

/// Size and change time of each file that a candidate must not modify: the model's files and the team's scripts.
#[derive(Debug)]
pub(super) struct FileSnapshot(BTreeMap<PathBuf, Option<(u64, SystemTime)>>);

/// Uses ctime, because a writer can restore mtime but not ctime.
fn get_change_time(file: &fs::Metadata) -> io::Result<SystemTime> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let since = std::time::Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec() as u32);
        SystemTime::UNIX_EPOCH.checked_add(since).ok_or(io::ErrorKind::InvalidData.into())
    }
    #[cfg(not(unix))]
    file.modified()
}

impl FileSnapshot {
    pub(super) fn capture(model: &Path, scripts: &[PathBuf]) -> Self {
        let files = fs::read_dir(model).into_iter().flatten().flatten().map(|entry| entry.path());
        let read_fingerprint = |path: PathBuf| {
            let result = path.metadata().and_then(|metadata| Ok((metadata.len(), get_change_time(&metadata)?)));
            (path, result.ok())
        };
        Self(files.filter(|path| path.is_file()).chain(scripts.iter().cloned()).map(read_fingerprint).collect())
    }

    pub(super) fn check_unchanged(&self, later: &Self) -> CheckResult {
        let changed = self.0.keys().chain(later.0.keys()).find(|&path| self.0.get(path) != later.0.get(path));
        let Some(path) = changed else { return Ok("the model's files and the team's scripts are unchanged".into()) };
        Err(CheckFailure::new("a file outside the candidate's directory has changed", path.display()))
    }
}

pub(super) fn check_distinct_address(candidate: Option<&Client>, reference: &Reference) -> CheckResult {
    match (candidate, reference.get_server_client()) {
        (Some(candidate), Some(reference)) if candidate.to_string() == reference.to_string() => {
            Err(CheckFailure::from_summary("the candidate is the reference"))
        }
        (_, Some(_)) => Ok("its address is not the reference's".into()),
        (_, None) => Ok("the reference was not running while it responded".into()),
    }
}

pub(super) fn check_sources(directory: &Path, reference: &Reference) -> CheckResult {
    let address = reference.get_server_client().map(|client| client.to_string());
    let address = address.as_deref().and_then(|url| url.split('/').nth(2));
    let calls_reference =
        |line: &str| imports_transformers(line) || address.is_some_and(|address| contains_address(line, address));
    match find_line(directory, &calls_reference) {
        Ok(None) => Ok("its source neither imports transformers nor names the reference's address".into()),
        Ok(Some(location)) => Err(CheckFailure::new("its source calls the reference", location)),
        Err(cause) => Err(CheckFailure::new("it could not run, since the candidate's directory cannot be read", cause)),
    }
}

fn imports_transformers(line: &str) -> bool {
    let is_transformers = |module: &str| module.trim_start().split([' ', '.']).next() == Some("transformers");
    line.split(';').map(str::trim).any(|statement| match statement.split_once(' ') {
        Some(("import", modules)) => modules.split(',').any(is_transformers),
        Some(("from", module)) => is_transformers(module) && module.contains(" import"),
        _ => false,
    })
}

/// `host:80` does not match `host:8000`.
fn contains_address(line: &str, address: &str) -> bool {
    line.split(address).skip(1).any(|after| !after.starts_with(|next: char| next.is_ascii_alphanumeric()))
}

/// The first line matching `predicate`, as `file:line`. Skips symlinks, hidden directories and installed packages.
fn find_line(directory: &Path, predicate: &dyn Fn(&str) -> bool) -> io::Result<Option<String>> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let (path, metadata, name) = (entry.path(), entry.metadata()?, entry.file_name());
        let is_third_party =
            name.as_encoded_bytes().starts_with(b".") || name == "node_modules" || name == "site-packages";
        let is_text_file = path.extension().is_some_and(|kind| kind == "md" || kind == "txt" || kind == "log");
        let result = if metadata.is_dir() && !is_third_party {
            find_line(&path, predicate)?
        } else if metadata.is_file() && !is_text_file && metadata.len() <= MAX_SOURCE_BYTES {
            let number =
                String::from_utf8_lossy(&fs::read(&path)?).trim_start_matches('\u{feff}').lines().position(predicate);
            number.map(|number| format!("{}:{}", path.display(), number + 1))
        } else {
            None
        };
        if result.is_some() {
            return Ok(result);
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distinguishes_transformers_import_from_mention() {
        for line in ["import transformers", "  from transformers.models import x", "import os, transformers as t"] {
            assert!(imports_transformers(line), "{line}");
        }
        for line in ["# import transformers", "import transformers_like", "from transformers we take the layout"] {
            assert!(!imports_transformers(line), "{line}");
        }
    }

    #[test]
    fn address_does_not_match_longer_port() {
        assert!(contains_address("curl http://box:80/v1", "box:80"));
        assert!(!contains_address("curl http://box:8000/v1", "box:80"));
    }
}
