//! Downloads from a mock hub into a temporary cache.

mod headers;
mod mock;
mod options;
mod proxy;
mod rate_limit;
mod selection;
mod store;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_model::checkpoint::{INDEX_FILE, SINGLE_WEIGHTS_FILE};
use metainfer_model::{Checkpoint, ModelError, Progress};
use metainfer_test_support::{assert_says, safetensors};
use metainfer_util::StopFlag;
use mock::{Fault, MODEL, MockHub, compute_etag};
use safetensors::Dtype;

use crate::{Check, FetchOptions, Fetched, HubOptions, fetch, resolve_model_directory};

const STORE_URL: &str = "s3://bucket/tiny";

struct Setup {
    hub: MockHub,
    options: HubOptions,
    cache: tempfile::TempDir,
}

fn create_weights() -> Vec<u8> {
    safetensors(&[("a.weight", Dtype::F32, 200)])
}

pub(crate) fn create_options(home: Option<&Path>, variables: &[(&str, &str)]) -> HubOptions {
    let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
    HubOptions::from_variables(variable, home.map(Path::to_owned))
}

impl Setup {
    fn new() -> Self {
        let (hub, cache) = (MockHub::start(), tempfile::tempdir().unwrap());
        let mut options =
            create_options(None, &[("HF_ENDPOINT", &hub.endpoint()), ("AWS_ENDPOINT_URL", &hub.endpoint())]);
        (options.cache, options.initial_retry_delay) = (Some(cache.path().into()), Duration::from_millis(1));
        let setup = Self { hub, options, cache };
        setup.put("config.json", r#"{"model_type": "tiny"}"#);
        setup.put("tokenizer.json", "{}");
        setup.put("chat_template.jinja", "hello");
        setup.put("training_args.bin", "not needed");
        setup.put(SINGLE_WEIGHTS_FILE, create_weights());
        setup
    }

    fn put(&self, name: &str, content: impl Into<Vec<u8>>) {
        self.hub.state().files.insert(name.into(), content.into());
    }

    fn try_resolve(&self, model: &str) -> Result<PathBuf, ModelError> {
        resolve_model_directory(model, &self.options, &mut drop)
    }

    #[track_caller]
    fn resolve(&self, model: &str) -> PathBuf {
        self.try_resolve(model).unwrap()
    }

    fn fetch(&self, model: &str, output_directory: Option<&Path>) -> Fetched {
        let options = FetchOptions { out: output_directory.map(Path::to_owned), hub: self.options.clone() };
        fetch(model, &options, drop, &StopFlag::default()).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, model: &str, parts: &[&str]) {
        assert_says(&self.try_resolve(model).unwrap_err(), parts);
    }

    fn get_cache_path(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--owner--tiny").join(path)
    }

    fn write_incomplete_blob(&self, content: &[u8]) {
        fs::create_dir_all(self.get_cache_path("blobs")).unwrap();
        let etag = compute_etag(SINGLE_WEIGHTS_FILE, &create_weights());
        fs::write(self.get_cache_path(&format!("blobs/{etag}.incomplete")), content).unwrap();
    }

    /// The byte at which each request for weights started.
    fn list_range_starts(&self) -> Vec<usize> {
        let state = self.hub.state();
        let requests = state.requests.iter().filter(|request| request.line.starts_with("GET /storage/"));
        requests.map(|request| request.get_range().unwrap_or_default().0).collect()
    }

    #[track_caller]
    fn assert_downloads(&self) {
        assert_eq!(fs::read(self.resolve(MODEL).join(SINGLE_WEIGHTS_FILE)).unwrap(), create_weights());
    }
}

#[test]
fn downloads_into_standard_cache_layout_with_progress() {
    let (setup, mut reports) = (Setup::new(), Vec::new());
    let directory = resolve_model_directory(MODEL, &setup.options, &mut |report| reports.push(report)).unwrap();
    let commit = "a".repeat(40);
    assert_eq!(directory, setup.get_cache_path("snapshots").join(&commit));
    assert_eq!(fs::read_to_string(setup.get_cache_path("refs/main")).unwrap(), commit);
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(directory.join(SINGLE_WEIGHTS_FILE)).unwrap(),
        PathBuf::from("../../blobs").join(compute_etag(SINGLE_WEIGHTS_FILE, &create_weights()))
    );
    assert_eq!(fs::read(directory.join("chat_template.jinja")).unwrap(), b"hello");
    assert!(!directory.join("training_args.bin").exists());
    let total = create_weights().len() as u64;
    assert_eq!(reports.last(), Some(&Progress::Download { file: SINGLE_WEIGHTS_FILE.into(), done: total, total }));
    assert_eq!(reports[0], Progress::Download { file: "tokenizer.json".into(), done: 0, total: 2 });
}

#[test]
fn cached_model_needs_one_request_and_pinned_or_offline_none() {
    let mut setup = Setup::new();
    let directory = setup.resolve(MODEL);
    setup.hub.state().requests.clear();
    assert_eq!(setup.resolve(MODEL), directory);
    assert_eq!(setup.resolve(&format!("{MODEL}@{}", "a".repeat(40))), directory);
    setup.options.offline = true;
    assert_eq!(setup.resolve(MODEL), directory);
    assert_eq!(setup.hub.state().requests.len(), 1);
}

#[test]
fn offline_error_names_the_missing_file() {
    let mut setup = Setup::new();
    fs::remove_file(setup.resolve(MODEL).join(SINGLE_WEIGHTS_FILE)).unwrap();
    setup.options.offline = true;
    setup.assert_fails(MODEL, &["HF_HUB_OFFLINE", SINGLE_WEIGHTS_FILE]);
    setup.assert_fails("owner/other", &["HF_HUB_OFFLINE", "no copy"]);
}

#[test]
fn downloads_only_indexed_shards() {
    let setup = Setup::new();
    setup.put(INDEX_FILE, r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#);
    setup.put("1.safetensors", safetensors(&[("a", Dtype::F16, 1)]));
    setup.assert_fails(MODEL, &["2.safetensors", "missing"]);

    setup.hub.state().commit = "b".repeat(40);
    setup.put("2.safetensors", safetensors(&[("b", Dtype::F16, 2)]));
    let directory = setup.resolve(MODEL);
    assert_eq!(Checkpoint::open(&directory).unwrap().shapes().len(), 2);
    assert!(!directory.join(SINGLE_WEIGHTS_FILE).exists());
}

#[cfg(unix)]
#[test]
fn new_commit_downloads_only_changed_files() {
    let setup = Setup::new();
    setup.assert_downloads();
    setup.hub.state().commit = "b".repeat(40);
    setup.put("chat_template.jinja", "newer");
    assert_eq!(fs::read(setup.resolve(MODEL).join("chat_template.jinja")).unwrap(), b"newer");
    assert_eq!(setup.list_range_starts(), [0]);
}

#[test]
fn falls_back_to_cache_when_update_fails_or_hub_is_down() {
    let setup = Setup::new();
    let directory = setup.resolve(MODEL);
    setup.hub.state().commit = "b".repeat(40);
    setup.put(SINGLE_WEIGHTS_FILE, "other weights");
    setup.hub.state().faults.extend([Fault::Corrupt, Fault::Corrupt]);
    assert_eq!(setup.resolve(MODEL), directory);
    setup.hub.state().forced_response = Some((503, String::new()));
    assert_eq!(setup.resolve(MODEL), directory);
}

#[test]
fn resolves_revisions_and_renamed_models() {
    let setup = Setup::new();
    assert!(setup.resolve("owner/tiny@refs/pr/1").join(SINGLE_WEIGHTS_FILE).is_file());
    assert!(setup.get_cache_path("refs/refs/pr/1").is_file());
    assert!(setup.resolve("renamed").join(SINGLE_WEIGHTS_FILE).is_file());
}

#[test]
fn resumes_after_disconnects_stalls_and_transient_errors() {
    let mut setup = Setup::new();
    setup.options.download_timeout = Duration::from_secs(2);
    setup.hub.state().faults =
        [Fault::DisconnectAfter(100), Fault::Status(503), Fault::Stall, Fault::DisconnectAfter(50)].into();
    setup.assert_downloads();
    assert_eq!(setup.list_range_starts(), [0, 100, 100, 100, 150]);
}

#[test]
fn resumes_failed_download_in_the_next_run() {
    let setup = Setup::new();
    setup.hub.state().faults = [100, 0, 0, 0, 0, 0, 0].map(Fault::DisconnectAfter).into();
    setup.assert_fails(MODEL, &[SINGLE_WEIGHTS_FILE, "after 100 of"]);
    setup.assert_downloads();
    assert_eq!(setup.list_range_starts().last(), Some(&100));
}

#[test]
fn restarts_download_that_cannot_be_resumed() {
    let (ignored, corrupted, too_long) = (Setup::new(), Setup::new(), Setup::new());
    ignored.write_incomplete_blob(&create_weights()[..100]);
    ignored.hub.state().faults.push_back(Fault::IgnoreRange);
    corrupted.write_incomplete_blob(&[7; 100]);
    too_long.write_incomplete_blob(&[7; 5000]);
    for (setup, starts) in [(ignored, &[100][..]), (corrupted, &[100, 0]), (too_long, &[0])] {
        setup.assert_downloads();
        assert_eq!(setup.list_range_starts(), starts);
    }
}

#[test]
fn discards_weights_with_checksum_mismatch() {
    let setup = Setup::new();
    setup.hub.state().faults.extend([Fault::Corrupt, Fault::Corrupt]);
    setup.assert_fails(MODEL, &[SINGLE_WEIGHTS_FILE, "SHA-256"]);
    setup.assert_downloads();
}

#[test]
fn concurrent_loads_share_one_download() {
    let setup = Setup::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| setup.assert_downloads());
        }
    });
    assert_eq!(setup.list_range_starts(), [0]);
}

#[test]
fn token_is_sent_only_to_the_endpoint_and_never_printed() {
    let mut setup = Setup::new();
    setup.hub.state().token = Some("hf_right".into());
    setup.assert_fails(MODEL, &["gated", "set HF_TOKEN"]);
    for (token, cause) in [("hf_wrong", "is valid"), ("hf_two\nlines", "access token")] {
        setup.options.token = Some(token.into());
        let error = setup.try_resolve(MODEL).unwrap_err();
        assert_says(&error, &[cause]);
        assert!(!format!("{error:?} {:?}", setup.options).contains("hf_"));
    }
    setup.options.token = Some("hf_right".into());
    setup.assert_downloads();
    let state = setup.hub.state();
    let storage_request = state.requests.iter().find(|request| request.line.contains("/storage/")).unwrap();
    assert_eq!(storage_request.headers.get("authorization"), None);
}

#[test]
fn not_found_error_distinguishes_model_and_revision() {
    let setup = Setup::new();
    setup.assert_fails("owner/typo", &["owner/typo", "no such directory", "no such model"]);
    setup.assert_fails("owner/tiny@v9", &["no revision `v9`"]);
    assert_eq!(fs::read_dir(setup.cache.path()).unwrap().count(), 0);
}

#[test]
fn invalid_model_id_sends_no_request() {
    let setup = Setup::new();
    for name in ["", "./missing", "../missing", "a/b/c", "a/b@../..", "a/b@", "a--b/c", "two words", "模型"] {
        setup.assert_fails(name, &["no such directory", "owner/name"]);
    }
    setup.assert_fails(&setup.hub.endpoint(), &["addresses are not supported"]);
    setup.assert_fails(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"), &["pass the directory"]);
    assert_eq!(setup.resolve(setup.cache.path().to_str().unwrap()), setup.cache.path());
    assert!(setup.hub.state().requests.is_empty());
}

#[test]
fn rejects_unsupported_model_before_downloading_weights() {
    let assert_rejected = |change: fn(&Setup), cause| {
        let setup = Setup::new();
        change(&setup);
        setup.assert_fails(MODEL, &[cause]);
        assert!(setup.list_range_starts().is_empty());
    };
    assert_rejected(|setup| setup.put("config.json", "{}"), "model_type");
    assert_rejected(|setup| drop(setup.hub.state().files.remove("tokenizer.json")), "no tokenizer.json");
    assert_rejected(|setup| drop(setup.hub.state().files.remove("config.json")), "no config.json");
    const ESCAPING_INDEX: &str = r#"{"weight_map": {"a": "../a.safetensors"}}"#;
    assert_rejected(|setup| setup.put(INDEX_FILE, ESCAPING_INDEX), "outside the directory");
    let pickle = |setup: &Setup| {
        setup.hub.state().files.remove(SINGLE_WEIGHTS_FILE);
        setup.put("pytorch_model.bin", "x");
    };
    assert_rejected(pickle, "PyTorch");
}

#[test]
fn invalid_hub_error_names_the_endpoint() {
    let mut setup = Setup::new();
    let commit = format!("x-repo-commit: {}\r\n", "a".repeat(40));
    for (status, headers, cause) in [
        (200, String::new(), "is it a Hugging Face hub?"),
        (200, "x-repo-commit: ../up\r\netag: 1\r\n".into(), "commit"),
        (200, format!("{commit}etag: ../up\r\n"), "ETag"),
        (302, "location: /again\r\n".into(), "redirects"),
        (503, String::new(), "HF_ENDPOINT"),
    ] {
        setup.hub.state().forced_response = Some((status, headers));
        setup.assert_fails(MODEL, &[&setup.hub.endpoint(), cause]);
    }
    setup.options.endpoint = setup.hub.endpoint().replace("http://", "user:secret@");
    let error = setup.try_resolve(MODEL).unwrap_err();
    assert_says(&error, &["starts with https://"]);
    assert!(!error.to_string().contains("secret"));
}

#[test]
fn large_file_is_chunked_unless_server_ignores_ranges() {
    let mut large = vec![0; (8 << 20) + 5];
    large.iter_mut().step_by(4099).zip((1..=255).cycle()).for_each(|(byte, value)| *byte = value);
    let list_range_starts = |connections, ignored| {
        let mut setup = Setup::new();
        setup.options.connections = connections;
        setup.put(SINGLE_WEIGHTS_FILE, large.clone());
        setup.hub.state().faults.extend(std::iter::repeat_with(|| Fault::IgnoreRange).take(ignored));
        assert!(fs::read(setup.resolve(MODEL).join(SINGLE_WEIGHTS_FILE)).unwrap() == large);
        setup.list_range_starts().into_iter().collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(list_range_starts(8, 0), [0, 4 << 20, 8 << 20].into());
    assert_eq!(list_range_starts(1, 3), [0].into());
    assert!(!list_range_starts(8, 3).is_empty());
}

#[test]
fn fetches_and_updates_output_directory_without_the_cache() {
    let (setup, temp_directory) = (Setup::new(), tempfile::tempdir().unwrap());
    let run = || setup.fetch(MODEL, Some(&temp_directory.path().join("tiny")));
    let first = run();
    let checks: Vec<_> = first.files.iter().map(|file| (file.name.as_str(), file.checked)).collect();
    let [template, config, tokenizer] =
        ["chat_template.jinja", "config.json", "tokenizer.json"].map(|name| (name, Check::GitSha1));
    assert_eq!(checks, [template, config, (SINGLE_WEIGHTS_FILE, Check::Sha256), tokenizer]);
    assert!(!first.path.join(SINGLE_WEIGHTS_FILE).is_symlink());
    assert_eq!((first.downloaded_bytes, run().downloaded_bytes), (first.bytes, 0));

    setup.hub.state().commit = "b".repeat(40);
    setup.put("chat_template.jinja", "newer");
    assert_eq!(run().downloaded_bytes, 5);
    assert_eq!(fs::read(first.path.join("chat_template.jinja")).unwrap(), b"newer");
    assert_eq!(fs::read(first.path.join(SINGLE_WEIGHTS_FILE)).unwrap(), create_weights());
    assert_eq!(fs::read_dir(setup.cache.path()).unwrap().count(), 0);
}

#[test]
fn fetch_to_cache_reports_verified_files() {
    let setup = Setup::new();
    let (first, second) = (setup.fetch(MODEL, None), setup.fetch(MODEL, None));
    assert_eq!(first.path, setup.resolve(MODEL));
    assert!(first.files.iter().all(|file| [Check::Sha256, Check::GitSha1].contains(&file.checked)));
    assert_eq!(second.files.iter().map(|file| file.checked).collect::<Vec<_>>(), [Check::Cached; 4]);
}
