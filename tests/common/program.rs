//! Scripts that stand in for programs.

use std::path::Path;
use std::process::Command;

/// Makes a program of a shell script, and its directory.
pub fn write_program(path: &Path, script: &str) {
    write_executable(path, &format!("#!/bin/sh\n{script}\n"));
}

/// The same, with exactly this text.
pub fn write_executable(path: &Path, text: &str) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    // Were it written here, another test's fork could still hold it open when it is run.
    let mut write = Command::new("/bin/sh");
    write.args(["-c", r#"printf %s "$1" >"$0" && chmod +x "$0""#]).arg(path).arg(text);
    assert!(write.status().unwrap().success());
}
