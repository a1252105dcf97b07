//! Our client must send the same requests as CompShare's CLI and SDK.

use std::collections::BTreeSet;
use std::process::Command;

use metainfer_core::cloud::provider::{Disk, Provider};

use super::compshare::{PRIVATE_KEY, PUBLIC_KEY, account, respond};
use super::parse_spec;
use super::server::{Request, Server};
use crate::needs::installed;

/// Arguments of the vendor's CLI, which chooses the actions, the fields and their defaults.
const COMMANDS: [&str; 12] = [
    "instance zones",
    "instance search --region cn-wlcb --zone cn-wlcb-01",
    "image list --region cn-wlcb --zone cn-wlcb-01 --source custom --all",
    "image list --region cn-wlcb --zone cn-wlcb-01 --type App --all",
    "image list --region cn-wlcb --zone cn-wlcb-01 --type System --all",
    "instance create --region cn-wlcb --zone cn-wlcb-01 --gpu 4090 --count 1 --cpu 16 --memory 64GiB \
        --image image-mine --name 推理:box_1,a.b --yes --no-wait",
    "instance create --region cn-wlcb --zone cn-wlcb-01 --gpu A800 --count 2 --cpu 32 --memory 128GiB \
        --image image-ubuntu --disk 200GiB --disk-type CLOUD_RSSD --name box-2 --yes --no-wait",
    "instance list --all",
    "instance start uhost-1",
    "instance stop uhost-0 --yes",
    "instance delete uhost-1 --yes",
    "instance delete uhost-8 --release-disk --yes",
];

fn run_equivalent_calls(account: &dyn Provider) {
    let in_zone =
        |spec: &str| account.offers(&parse_spec(&format!("zones = ['cn-wlcb-01']\n{spec}"))).unwrap().remove(0);
    account.create("推理:box_1,a.b", &in_zone("gpus = ['4090']\nimage = 'image-mine'")).unwrap();
    let large = in_zone("gpus = ['A800']\ngpu_count = 2\ndisk_gb = 200\nstock_image = 'image-ubuntu'");
    account.create("box-2", &large).unwrap();
    account.instances().unwrap();
    account.access("uhost-0").unwrap();
    account.start("uhost-1").unwrap();
    account.stop("uhost-0").unwrap();
    account.delete("uhost-1", Disk::Keep).unwrap();
    account.delete("uhost-8", Disk::Release).unwrap();
}

#[test]
fn requests_and_signatures_match_vendor_sdk() {
    let Some(python) = installed("METAINFER_TEST_PYTHON") else { return };
    let (server, home) = (Server::start(respond), tempfile::tempdir().unwrap());
    let take_requests = || -> BTreeSet<_> {
        let summarize = |request: Request| {
            let has_time = request.headers["u-timestamp-ms"].parse::<u64>().is_ok();
            (
                request.get_action(),
                request.parse_form(),
                request.headers["content-type"].clone(),
                has_time,
                request.line,
            )
        };
        server.take().into_iter().map(summarize).collect()
    };
    for project in ["", "org-a1"] {
        let output = Command::new(&python)
            .args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/compshare.py"), &server.url, project])
            .args(COMMANDS)
            .env_clear()
            .env("HOME", home.path())
            .envs([("COMPSHARE_PUBLIC_KEY", PUBLIC_KEY), ("COMPSHARE_PRIVATE_KEY", PRIVATE_KEY)])
            .envs([("COMPSHARE_INSIGHTS_URL", ""), ("PYTHONUTF8", "1")])
            .output()
            .unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{}{:?}", String::from_utf8_lossy(&output.stderr), stdout.lines().last());
        let expected = take_requests();
        run_equivalent_calls(&account(&server).with_project(project));
        let actual = take_requests();
        assert!(actual == expected, "ours: {:?}\ntheirs: {:?}", &actual - &expected, &expected - &actual);
        assert_eq!(actual.iter().map(|request| &request.0).collect::<BTreeSet<_>>().len(), 11, "the actions");
    }
}
