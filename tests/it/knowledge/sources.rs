//! Serialization of a server's source directory.

use std::os::unix::fs::{PermissionsExt, symlink};

use metainfer_core::knowledge::Source;
use serde_json::json;

use super::*;

fn create_directory(files: &[(&str, &[u8])]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        write_file(directory.path().join(name), bytes);
    }
    directory
}

#[test]
fn text_round_trips_and_caches_and_binaries_are_excluded() {
    let text = "\u{feff}一\r\n没有结尾".as_bytes();
    let included: [(&str, &[u8]); 3] = [("serve.sh", b"#!/bin/sh\n"), ("src/空", b""), ("src/模 型.py", text)];
    let excluded: [(&str, &[u8]); 6] = [
        (".env", b"x"),
        ("run.log", b"x"),
        ("a.out", b"\x7fELF\0"),
        ("__pycache__/a", b"x"),
        ("target/CACHEDIR.TAG", b"x"),
        ("gbk", b"\xd6\xd0"),
    ];
    let (before, after) = (create_directory(&[&included[..], &excluded[..]].concat()), create_directory(&[]));
    let plain = Source::read(&before).unwrap();
    fs::set_permissions(before.path().join("serve.sh"), fs::Permissions::from_mode(0o700)).unwrap();
    let source = Source::read(&before).unwrap();
    assert_ne!(source.digest(), plain.digest());
    assert_eq!(source.paths().count(), included.len());

    serde_json::from_value::<Source>(json!(source)).unwrap().write(&after).unwrap();
    assert_eq!(fs::read(after.path().join("src/模 型.py")).unwrap(), text);
    assert_eq!(Source::read(&after).unwrap().digest(), source.digest());
    assert!(source.write(&after).unwrap_err().to_string().contains("not empty"));
}

#[test]
fn rejects_symlink_secret_or_oversized_source_by_name() {
    let linked = create_directory(&[("a", b"x")]);
    symlink("a", linked.path().join("b")).unwrap();
    let source_with_key = b"hf_config_of_the_model_with_a_long_name_2\nkey = 'sk-ant-0123456789abcdefABCDEF'";
    for (directory, cause) in [
        (linked, "\"b\" is a link"),
        (create_directory(&[("a.py", source_with_key)]), "line 2 of \"a.py\""),
        (create_directory(&[("a", "字".repeat(1 << 20).as_bytes())]), "2 MiB at most"),
    ] {
        let error = Source::read(&directory).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("sk-"), "{error}");
    }
}

#[test]
fn stored_source_rejects_paths_outside_its_directory() {
    let deserialize =
        |path: &str| serde_json::from_value::<Source>(json!({"files": {path: {"executable": false, "text": ""}}}));
    assert!(deserialize("src/a").is_ok());
    for path in ["../a", "/a", "a/../../b", ".git/hooks/a", ".profile", "a\nb", ""] {
        assert!(deserialize(path).is_err(), "{path}");
    }
}
