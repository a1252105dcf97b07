//! Coding agents: single invocations, and the learning and tuning loops.

mod calls;
mod defaults;
mod learning;
mod tuning;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use metainfer_core::knowledge::Workspace;
use serde_json::{Value, json};

use crate::support::*;

fn get_recipe_path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(LLAMA_RECIPE_PATH)
}
