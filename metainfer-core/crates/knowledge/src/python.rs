//! Finding the interpreter that a person means by `--python` or `PYTHON_PATH`.

use std::path::{Path, PathBuf};

/// The names of the interpreter, on the path or in a directory.
pub const NAMES: [&str; 2] = ["python3", "python"];

/// The interpreter that `python` means: a program, a `bin` directory, or an environment's root.
pub fn find_interpreter(python: &Path) -> PathBuf {
    let directories = [python.to_owned(), python.join("bin"), python.join("Scripts")];
    let inside = directories.iter().flat_map(|directory| NAMES.map(|name| directory.join(name)));
    let mut programs = inside.map(|path| path.with_extension(std::env::consts::EXE_EXTENSION));
    programs.find(|path| path.is_file()).unwrap_or_else(|| python.to_owned())
}
