//! GPU detection, memory plans, GPU backends and the files written for scripts.

#[cfg(all(target_os = "linux", feature = "cuda"))]
mod checkpoints;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod cuda;
#[cfg(target_os = "linux")]
mod detection;
#[cfg(unix)]
mod files;
mod plans;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod serving;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod simulator;
mod summary;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::*;

/// The name and shape of each tensor.
type Shapes = Vec<(String, Vec<usize>)>;

fn gpu_command() -> Command {
    let mut command = metainfer("gpu", "--json");
    command.env_remove("CUDA_VISIBLE_DEVICES").env_remove("CUDA_DEVICE_ORDER");
    command
}

fn create_chat_command(device: &str) -> Command {
    let mut command = metainfer("chat", TINY_MODEL);
    command.args(["Hi", "--json", "--max-tokens", "2", "--threads", "1", "--device", device]);
    command
}

/// A checkpoint whose weights are a sparse file. An element of `dtype` takes `element_bytes`.
fn create_sparse_checkpoint(config: Value, dtype: &str, element_bytes: usize, shapes: Shapes) -> TempDir {
    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape) in shapes {
        let start = end;
        end += element_bytes * shape.iter().product::<usize>();
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
    }
    let (directory, header) = (tempfile::tempdir().unwrap(), Value::Object(header).to_string());
    write_file(directory.path().join("config.json"), config.to_string());
    let mut file = std::fs::File::create(directory.path().join("model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    directory
}
