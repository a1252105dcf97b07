//! Embeds `notebooks-cn/` and `roles/` for new knowledge repositories, and the recipes in them for the engine, so that
//! shipping an architecture takes only a new file.

use std::path::Path;
use std::{env, fs, io};

/// A symlink, because `cargo package` includes no file from outside the crate.
const NOTEBOOKS_DIRECTORY: &str = "notebooks-cn";
const ROLES_DIRECTORY: &str = "roles";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={NOTEBOOKS_DIRECTORY}");
    println!("cargo::rerun-if-changed={ROLES_DIRECTORY}");
    let (mut recipes, mut notebooks) = (String::new(), String::new());
    for path in [list_files(NOTEBOOKS_DIRECTORY)?, list_files(ROLES_DIRECTORY)?].concat() {
        let file = format!("concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {path:?})");
        notebooks += &format!("({path:?}, include_bytes!({file})),\n");
        let parts: Vec<_> = path.split('/').collect();
        if matches!(parts[..], [_, "02_model_specifics", _, "recipes", name] if name.ends_with(".toml")) {
            recipes += &format!("include_str!({file}),\n");
        }
    }
    let output_directory = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("OUT_DIR is not set"))?;
    fs::write(Path::new(&output_directory).join("recipes.rs"), format!("[{recipes}]"))?;
    fs::write(Path::new(&output_directory).join("notebooks.rs"), format!("[{notebooks}]"))
}

/// Sorted paths, excluding hidden files such as editor backups.
fn list_files(directory: &str) -> io::Result<Vec<String>> {
    let add_context = |error: io::Error| io::Error::other(format!("cannot list {directory}: {error}"));
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory).map_err(add_context)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let path = format!("{directory}/{name}");
        if !name.starts_with('.') {
            paths.extend(if Path::new(&path).is_dir() { list_files(&path)? } else { vec![path] });
        }
    }
    paths.sort();
    Ok(paths)
}
