//! Identifies a build of the command by content, since an identical one may be uploaded again.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::Context;

use super::UpOptions;
use super::directory::describe_io_error;

pub(super) fn update_digest(options: &UpOptions, digest: &mut Context) -> Result<(), String> {
    let (program, arguments) = options.command.split_first().ok_or("the command that starts the server is empty")?;
    let program = which::which_in(program, options.get_variable("PATH"), std::env::current_dir().unwrap_or_default())
        .map_err(|error| format!("cannot run `{}`: {error}", program.display()))?;
    let mut files = vec![program];
    for argument in arguments {
        match Path::new(argument) {
            script if script.is_file() => files.push(script.to_owned()),
            _ => digest.update(argument.as_encoded_bytes()),
        }
    }
    files.extend(find_own_library());
    digest.update(env!("CARGO_PKG_VERSION").as_bytes());
    for path in files {
        let mut file = BufReader::with_capacity(1 << 18, File::open(&path).map_err(describe_io_error("read", &path))?);
        while let block @ [_, ..] = file.fill_buf().map_err(describe_io_error("read", &path))? {
            digest.update(block);
            let length = block.len();
            file.consume(length);
        }
    }
    Ok(())
}

/// Under Python and Node the command is an interpreter and a stub, so the build is the shared library with this code.
fn find_own_library() -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let file = find_mapped_file(&maps, find_own_library as fn() -> _ as usize)?;
    (file.is_file() && std::env::current_exe().is_ok_and(|program| program != file)).then(|| file.to_owned())
}

fn find_mapped_file(maps: &str, address: usize) -> Option<&Path> {
    maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(Path::new(&line[line.find('/').filter(|_| range.contains(&address))?..]))
    })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn own_library_is_none_when_statically_linked() {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let file = find_mapped_file(&maps, find_own_library as fn() -> _ as usize).unwrap();
        assert_eq!(file, std::env::current_exe().unwrap());
        assert_eq!(find_own_library(), None);
    }
}
