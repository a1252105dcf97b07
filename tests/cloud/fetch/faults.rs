//! Download faults: a failed fetch never leaves a directory that looks complete.

use std::os::unix::fs::MetadataExt;
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};

use super::mock_cos::Fault;
use super::*;
use crate::http::wait_until;
use crate::needs::skip;

const SMALL_SIZE: usize = 300_000;

fn total_size(files: &Files) -> usize {
    files.values().map(Vec::len).sum()
}

/// A fetch that has saved the first 1000 bytes of the weights, and waits for the rest.
fn start_stalled_fetch(cos: &MockCos, user: &User) -> Child {
    cos.state().faults.push_back(Fault::StallAfter(1000));
    let child = user.command().spawn().unwrap();
    wait_until("the start is saved", || user.journaled_bytes() >= 1000);
    child
}

#[test]
fn downloads_parts_concurrently_and_verifies_crc() {
    let (cos, user, files) = start_store(2 * PART_SIZE + 5);
    cos.state().faults = [Fault::StallAfter(1); 3].into();
    let child = user.command().spawn().unwrap();
    wait_until("three requests are open", || cos.state().stalled_count == 3);
    assert!(!user.output_dir().exists());
    cos.state().is_stalling = false;
    let output = child.wait_with_output().unwrap();
    assert!(contains(&output.stderr, "0 of 4 files") && contains(&output.stderr, "CRC-64 (4)"));
    let fetched = parse_output(output, 0);
    assert!(read_files(&user.output_dir()) == files);
    assert_eq!(get_check_kind(&fetched, WEIGHTS), "crc64");
    assert_eq!(fetched["downloaded_bytes"], total_size(&files));
}

#[test]
fn checksum_mismatch_is_retried_once() {
    for (header, check) in [
        ("x-cos-hash-crc64ecma", "CRC-64"),
        ("x-amz-hash-crc64ecma", "CRC-64"),
        ("x-amz-checksum-sha256", "SHA-256"),
        ("x-amz-checksum-crc64nvme", "CRC-64"),
        ("x-amz-checksum-crc32", "CRC-32"),
    ] {
        let (cos, user, files) = start_store(SMALL_SIZE);
        cos.state().checksum_header = header;
        cos.state().faults = [Fault::FlipBit; 3].into();
        user.assert_fails(&[WEIGHTS, "does not match", check]);
        assert_eq!(user.assert_fetches(&files)["downloaded_bytes"], 2 * SMALL_SIZE);
    }
}

#[test]
fn reports_size_only_check_without_full_object_checksum() {
    for header in ["x-other", "x-amz-checksum-type: COMPOSITE\r\nx-amz-checksum-sha256"] {
        let (cos, user, _) = start_store(SMALL_SIZE);
        cos.state().checksum_header = header;
        let output = user.command().output().unwrap();
        assert!(contains(&output.stderr, "no checksum for 4 of its 4 files"));
        assert!(contains(&output.stderr, "size only (4)"));
        assert_eq!(get_check_kind(&parse_output(output, 0), WEIGHTS), "size");
    }
}

#[test]
fn proxy_login_page_is_not_saved_as_partial_content() {
    let (cos, user, files) = start_store(SMALL_SIZE);
    cos.state().checksum_header = "x-other";
    cos.state().faults.push_back(Fault::LoginPage);
    user.assert_fails(&[WEIGHTS, "bytes; expected 300000"]);
    user.assert_fetches(&files);
}

#[test]
fn resumes_at_offset_after_disconnect() {
    let (cos, user, files) = start_store(SMALL_SIZE);
    cos.state().faults =
        [Fault::DisconnectAfter(70_000), Fault::Busy, Fault::DisconnectAfter(0), Fault::DisconnectAfter(1)].into();
    assert_eq!(user.assert_fetches(&files)["downloaded_bytes"], total_size(&files));
    assert!(cos.state().faults.is_empty());
}

#[test]
fn killed_fetch_leaves_no_directory_and_resumes() {
    for (signal, status) in [(Signal::KILL, None), (Signal::INT, Some(1))] {
        let (cos, user, files) = start_store(SMALL_SIZE);
        let child = start_stalled_fetch(&cos, &user);
        kill_process(Pid::from_child(&child), signal).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), contains(&output.stdout, "was stopped")), (status, status.is_some()));
        assert!(!user.output_dir().exists());
        let downloaded_bytes = user.assert_fetches(&files)["downloaded_bytes"].as_u64().unwrap();
        assert!(downloaded_bytes <= (total_size(&files) - 1000) as u64);
    }
}

#[test]
fn discards_corrupt_or_stale_partial_download() {
    for is_replaced in [false, true] {
        let (cos, user, mut files) = start_store(SMALL_SIZE);
        let mut child = start_stalled_fetch(&cos, &user);
        child.kill().and_then(|()| child.wait()).unwrap();
        if is_replaced {
            // Without a checksum, only the ETag reveals the replacement.
            cos.state().checksum_header = "x-other";
            files.get_mut(WEIGHTS).unwrap().reverse();
            cos.put(WEIGHTS, files[WEIGHTS].clone());
        } else {
            let mut parts = fs::read_dir(user.output_dir().with_file_name(".tiny.fetch/parts")).unwrap().flatten();
            fs::write(parts.find(|part| part.metadata().unwrap().size() == 1000).unwrap().path(), [0; 1000]).unwrap();
        }
        user.assert_fetches(&files);
    }
}

#[test]
fn rejects_object_replaced_during_download() {
    let cos = MockCos::with_files(&create_model(SMALL_SIZE));
    cos.state().checksum_header = "x-other";
    cos.state().faults = [Fault::DisconnectAfter(1000), Fault::Replaced].into();
    cos.user().assert_fails(&[WEIGHTS, "changed in the store"]);
}

#[test]
fn concurrent_fetches_share_one_download() {
    let (cos, user, files) = start_store(SMALL_SIZE);
    let first = start_stalled_fetch(&cos, &user);
    let log = user.home.path().join("log");
    let second = user.command().stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
    wait_until("the second waits", || contains(&fs::read(&log).unwrap(), "waiting for another process"));
    cos.state().is_stalling = false;
    let downloaded =
        [first, second].map(|child| parse_output(child.wait_with_output().unwrap(), 0)["downloaded_bytes"].take());
    assert_eq!(downloaded, [total_size(&files), 0]);
    user.assert_fetches(&files);
}

#[test]
fn checks_free_disk_space_before_download() {
    let (cos, user, _) = start_store(SMALL_SIZE);
    cos.state().claimed_size = Some(1 << 60);
    user.assert_fails(&["the disk is too full", "1073741824.00 GiB"]);
    assert!(!cos.state().requests.iter().any(|line| line.starts_with("GET /tunes")));
    assert_eq!(fs::read_dir(user.output_dir().parent().unwrap()).unwrap().count(), 0);
}

#[test]
fn full_disk_leaves_no_directory_and_resumes() {
    // The disk is a small tmpfs that only this script sees.
    const SCRIPT: &str = r#"
        "$@" >first.json & fetch=$!
        until [ -e fill ]; do sleep 0.02; done
        cat /dev/zero >models/filler
        touch full
        wait $fetch
        ls models >after-first
        rm models/filler
        "$@" >second.json && cp -r models/tiny copy"#;
    let (cos, user, files) = start_store(SMALL_SIZE);
    let file = |name: &str| user.home.path().join(name);
    let on_small_disk = || {
        let mut command = user.base_command("bwrap");
        command.args(["--die-with-parent", "--dev-bind", "/", "/", "--size", "1048576", "--tmpfs"]).arg(file("models"));
        command
    };
    if !on_small_disk().arg("true").output().is_ok_and(|output| output.status.success()) {
        return skip("bubblewrap cannot make a small disk here");
    }
    cos.state().faults.push_back(Fault::StallAfter(1000));
    let fetch = user.command();
    let child =
        on_small_disk().args(["sh", "-c", SCRIPT, "sh"]).arg(fetch.get_program()).args(fetch.get_args()).spawn();
    wait_until("the download has begun", || cos.state().stalled_count == 1);
    fs::write(file("fill"), "").unwrap();
    wait_until("the disk is full", || file("full").exists());
    cos.state().is_stalling = false;
    let output = child.unwrap().wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(contains(&fs::read(file("first.json")).unwrap(), "No space left"), "{output:?}");
    assert_eq!(fs::read_to_string(file("after-first")).unwrap(), "filler\n");
    assert!(read_files(&file("copy")) == files);
}

#[test]
fn rejects_path_traversal_in_object_name() {
    for name in ["../escaped", "a/../../../escaped", "/escaped", "..", "./a", "..\\escaped"] {
        let (cos, user, _) = start_store(10);
        cos.put(name, "x");
        user.assert_fails(&["could lead outside the directory"]);
        assert!(read_files(user.home.path()).is_empty(), "{name}");
        assert!(cos.state().requests.iter().all(|line| line == "GET /"));
    }
}

#[test]
fn rejects_missing_shard_and_file_directory_conflict() {
    let (cos, user, _) = start_store(10);
    let index = r#"{"weight_map": {"a": "model.safetensors", "b": "2.safetensors"}}"#;
    cos.put("model.safetensors.index.json", index);
    user.assert_fails(&["2.safetensors", "has the upload finished?"]);
    cos.put("config.json/inner", "x");
    user.assert_fails(&["config.json", "both an object and a directory"]);
}

#[test]
fn reports_wrong_key_bucket_or_prefix() {
    let (_cos, mut user, _) = start_store(10);
    let url = std::mem::replace(&mut user.url, "cos://models/tunes/tiny".into());
    user.assert_fails(&["no bucket `models`", "APPID"]);
    user.url = format!("{url}{WEIGHTS}");
    user.assert_fails(&["no files under", "not one of its files"]);
    user.url = url;
    user.variables.insert("COS_SECRET_KEY", "wrong".into());
    user.assert_fails(&["SignatureDoesNotMatch", "COS_SECRET_KEY"]);
    user.variables.retain(|name, _| !name.contains("SECRET"));
    user.assert_fails(&["AccessDenied", "set COS_SECRET_ID"]);
}

#[cfg(feature = "engine")]
#[test]
fn rejects_uncovered_model_before_downloading_weights() {
    let (cos, user, _) = start_store(SMALL_SIZE);
    let tensor = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![2], &[0; 8]).unwrap();
    cos.put(WEIGHTS, safetensors::serialize([("a.weight", tensor)], None).unwrap());
    let mut command = user.base_command(env!("CARGO_BIN_EXE_metainfer"));
    let output = command.args(["bench", &user.url, "--device", "cpu"]).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && stderr.contains("`tiny`"), "{stderr}");
    assert!(!read_files(user.home.path()).keys().any(|name| name.contains(WEIGHTS)));
}
