//! Loading and planning a model that is named by a store's URL.

use metainfer_model::{Checkpoint, Progress};

use super::{Fault, SINGLE_WEIGHTS_FILE, STORE_URL, Setup, create_weights};
use crate::{fetch_headers, resolve_model_directory};

#[test]
fn store_url_is_planned_from_headers_cached_and_served_when_store_is_down() {
    let (setup, mut reports) = (Setup::new(), Vec::new());
    setup.hub.state().faults.push_back(Fault::DisconnectAfter(200));
    let shapes = Checkpoint::open(&fetch_headers(STORE_URL, &setup.options).unwrap().path).unwrap().shapes();
    assert_eq!(std::fs::read_dir(setup.cache.path()).unwrap().count(), 0);

    let directory = resolve_model_directory(STORE_URL, &setup.options, &mut |report| reports.push(report)).unwrap();
    assert_eq!(Checkpoint::open(&directory).unwrap().shapes(), shapes);
    let total = create_weights().len() as u64;
    assert!(reports.contains(&Progress::Download { file: SINGLE_WEIGHTS_FILE.into(), done: total, total }));

    setup.hub.state().forced_response = Some((503, String::new()));
    assert_eq!(setup.resolve("s3://bucket/tiny/"), directory);
    let headers_path = fetch_headers(STORE_URL, &setup.options).unwrap().path;
    assert_eq!(headers_path.canonicalize().unwrap(), directory.canonicalize().unwrap());
}

#[test]
fn rejects_parent_prefix_and_non_s3_server_before_download() {
    let setup = Setup::new();
    setup.assert_fails("s3://bucket", &["no config.json", "`tiny` has one"]);
    setup.hub.state().forced_response = Some((200, String::new()));
    setup.assert_fails(STORE_URL, &["is it an S3 server?"]);
    setup.hub.state().forced_response = Some((301, "x-amz-bucket-region: eu-west-1\r\n".into()));
    setup.assert_fails(STORE_URL, &["AWS_REGION=eu-west-1"]);
    assert!(setup.hub.state().requests.iter().all(|request| !request.line.contains("/tiny/")));
}
