//! Fetching into an existing directory.

use std::fs::{self, File};
use std::time::SystemTime;

use super::mock_cos::Fault;
use super::{KEY_ID, SECRET, WEIGHTS, contains, parse_output, read_files, start_store};

#[test]
fn up_to_date_directory_needs_only_a_listing_and_stores_no_key() {
    let (cos, user, files) = start_store(1000);
    let first = user.assert_fetches(&files);
    cos.state().requests.clear();
    let second = user.assert_fetches(&files);
    assert_eq!((&second["downloaded_bytes"], &second["files"]), (&0.into(), &first["files"]));
    assert!(cos.state().requests.iter().all(|line| line == "GET /"));
    assert!(!read_files(user.home.path()).values().any(|file| contains(file, KEY_ID) || contains(file, SECRET)));
}

#[test]
fn update_is_incremental_and_atomic() {
    let (cos, user, old) = start_store(1000);
    user.assert_fetches(&old);
    let mut new = old.clone();
    new.insert(WEIGHTS.into(), vec![7; 1000]);
    new.remove("empty");
    cos.put(WEIGHTS, new[WEIGHTS].clone());
    cos.remove("empty");
    cos.state().faults = [Fault::FlipBit; 2].into();
    user.assert_error(&["is whole, but could not be brought up to date", "CRC-64"]);
    assert!(read_files(&user.output_dir()) == old);
    assert_eq!(user.assert_fetches(&new)["downloaded_bytes"], 1000);
}

#[test]
fn repairs_modified_files_and_keeps_user_files() {
    let (_cos, user, mut files) = start_store(1000);
    user.assert_fetches(&files);
    let open = |name| File::options().write(true).open(user.output_dir().join(name)).unwrap();
    open(WEIGHTS).set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(user.assert_fetches(&files)["downloaded_bytes"], 0);

    open(WEIGHTS).set_len(10).unwrap();
    fs::remove_file(user.output_dir().join("empty")).unwrap();
    let edited = r#"{"model_type": "mine"}"#;
    fs::write(user.output_dir().join("config.json"), edited).unwrap();
    open("config.json").set_modified(SystemTime::UNIX_EPOCH).unwrap();
    fs::write(user.output_dir().join("notes.txt"), "mine").unwrap();
    files.extend([("config.json.local".into(), edited.into()), ("notes.txt".into(), "mine".into())]);
    assert_eq!(user.assert_fetches(&files)["downloaded_bytes"], 1000 + edited.len());
}

#[test]
fn recovers_from_kill_between_update_renames() {
    let (_cos, user, files) = start_store(1000);
    user.assert_fetches(&files);
    let stage = user.output_dir().with_file_name(".tiny.fetch");
    fs::create_dir_all(stage.join("next")).unwrap();
    fs::rename(user.output_dir(), stage.join("old")).unwrap();
    assert_eq!(user.assert_fetches(&files)["downloaded_bytes"], 0);
}

#[test]
fn does_not_overwrite_foreign_or_newer_directory() {
    let (_cos, mut user, files) = start_store(1000);
    fs::create_dir_all(user.output_dir()).unwrap();
    fs::write(user.output_dir().join("thesis"), "mine").unwrap();
    user.assert_error(&["will not replace", "pass a new directory"]);
    fs::remove_file(user.output_dir().join("thesis")).unwrap();
    user.assert_fetches(&files);
    user.url = user.url.replace("tiny/", "tiny-2");
    user.assert_error(&["will not replace", "tunes/tiny;"]);
    fs::write(user.output_dir().join(".metainfer-fetch.json"), r#"{"version": 2}"#).unwrap();
    user.assert_error(&["a newer metainfer"]);
    assert!(read_files(&user.output_dir()) == files);
}

#[test]
fn default_output_is_the_cache_that_offline_mode_reads() {
    let (cos, user, files) = start_store(1000);
    let offline = |status| parse_output(user.cache_command().env("HF_HUB_OFFLINE", "1").output().unwrap(), status);
    assert!(offline(1)["error"].to_string().contains("HF_HUB_OFFLINE"));
    let path = parse_output(user.cache_command().output().unwrap(), 0)["path"].take();
    let directory = std::path::Path::new(path.as_str().unwrap());
    assert!(directory.starts_with(user.home.path().join(".cache/huggingface/hub")) && directory.ends_with("tiny"));
    assert!(read_files(directory) == files);
    cos.state().requests.clear();
    assert_eq!(offline(0)["path"], path);
    assert!(cos.state().requests.is_empty());
}
