//! A real S3 server, SeaweedFS, which verifies signatures, behind a fault-injecting TCP relay.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use metainfer_test_support::mock_http::Listener;
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};
use serde_json::json;
use tempfile::TempDir;

use super::mock_cos::hex;
use super::{KEY_ID, PART_SIZE, SECRET, User, WEIGHTS, create_model, get_check_kind};
use crate::http::wait_until;
use crate::needs::installed;

const URL_LIFETIME: Duration = Duration::from_secs(600);

struct Seaweed {
    child: Child,
    address: SocketAddr,
    bucket: Bucket,
    directory: TempDir,
    /// SeaweedFS has no flag to move these out of /tmp.
    sockets: Vec<String>,
}

impl Seaweed {
    fn start(program: std::path::PathBuf) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let key = json!({"accessKey": KEY_ID, "secretKey": SECRET});
        let users = json!({"identities": [{"name": "tests", "credentials": [key], "actions": ["Admin"]}]});
        fs::write(directory.path().join("users.json"), users.to_string()).unwrap();
        let mut command = Command::new(program);
        command.args(["server", "-s3", "-s3.config=users.json", "-dir=.", "-ip=127.0.0.1", "-s3.port.iceberg=0"]);
        command.args(["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32"]);
        command.args(["-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        let ports = ["s3", "master", "volume", "filer"]
            .map(|service| [format!("{service}.port"), format!("{service}.port.grpc")]);
        // Every port stays bound until all are selected, so that they differ.
        let reserve = |flag| (flag, TcpListener::bind("127.0.0.1:0").unwrap());
        let (reserved, mut sockets) = (ports.iter().flatten().map(reserve).collect::<Vec<_>>(), Vec::new());
        let address = reserved[0].1.local_addr().unwrap();
        for (flag, listener) in reserved {
            let port = listener.local_addr().unwrap().port();
            command.arg(format!("-{flag}={port}"));
            sockets
                .extend(flag.strip_suffix(".port.grpc").map(|name| format!("/tmp/seaweedfs-{name}-grpc-{port}.sock")));
        }
        let log = File::create(directory.path().join("log")).unwrap();
        command.env_clear().current_dir(&directory).stdout(log.try_clone().unwrap()).stderr(log);
        let bucket = Bucket::new(format!("http://{address}").parse().unwrap(), UrlStyle::Path, "models", "us-east-1");
        let seaweed = Self { child: command.spawn().unwrap(), address, bucket: bucket.unwrap(), directory, sockets };
        wait_until("SeaweedFS listens", || {
            std::thread::sleep(Duration::from_millis(100));
            TcpStream::connect(address).is_ok()
        });
        let create = seaweed.bucket.create_bucket(&Credentials::new(KEY_ID, SECRET)).sign(URL_LIFETIME);
        ureq::put(create.as_str()).config().proxy(None).build().send_empty().unwrap();
        seaweed
    }

    fn put(&self, key: &str, content: &[u8]) {
        let url = self.bucket.put_object(Some(&Credentials::new(KEY_ID, SECRET)), key).sign(URL_LIFETIME);
        ureq::put(url.as_str()).config().proxy(None).build().send(content).unwrap();
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        self.sockets.iter().for_each(|socket| drop(fs::remove_file(socket)));
        if std::thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.directory.path().join("log")).unwrap_or_default());
        }
    }
}

/// The fault that the relay injects into every connection after 1 MiB.
#[derive(Clone, Copy)]
enum RelayFault {
    None,
    FlipBit,
    Disconnect,
    Stall,
}

fn start_relay(upstream: SocketAddr, fault: Arc<Mutex<RelayFault>>) -> Listener {
    Listener::start(move |mut client| {
        let fault = *fault.lock().unwrap();
        let mut server = &TcpStream::connect(upstream)?;
        let (mut requests, mut sink) = (client.try_clone()?, server.try_clone()?);
        std::thread::spawn(move || (io::copy(&mut requests, &mut sink), sink.shutdown(Shutdown::Both)));
        io::copy(&mut server.take(1 << 20), &mut client)?;
        match fault {
            RelayFault::None => io::copy(&mut server, &mut client).map(drop),
            // Repeats every MiB, since a retry may reuse the connection.
            RelayFault::FlipBit => loop {
                let mut byte = [0];
                server.read_exact(&mut byte)?;
                client.write_all(&[byte[0] ^ 1])?;
                io::copy(&mut server.take(1 << 20), &mut client)?;
            },
            RelayFault::Disconnect => client.shutdown(Shutdown::Write),
            RelayFault::Stall => Ok(()),
        }
    })
}

/// One test, since the server takes seconds to start.
#[test]
fn fetch_from_real_s3_is_atomic_under_corruption_disconnects_and_kill() {
    let Some(program) = installed("METAINFER_TEST_SEAWEEDFS") else { return };
    let (seaweed, fault) = (Seaweed::start(program), Arc::new(Mutex::new(RelayFault::None)));
    let relay = start_relay(seaweed.address, fault.clone());
    let endpoint = relay.get_url();
    let user = |new_fault| {
        *fault.lock().unwrap() = new_fault;
        let variables =
            [("AWS_ENDPOINT_URL", &*endpoint), ("AWS_ACCESS_KEY_ID", KEY_ID), ("AWS_SECRET_ACCESS_KEY", SECRET)];
        User::new("s3://models/tunes/模型 1", variables)
    };
    let put = |name: &str, content: &[u8]| seaweed.put(&format!("tunes/模型 1/{name}"), content);
    let mut files = create_model(PART_SIZE + PART_SIZE / 2);
    files.iter().for_each(|(name, content)| put(name, content));
    seaweed.put("tunes/模型 10/config.json", b"a neighbour");
    let (bytes, checksum) = (files.values().map(Vec::len).sum::<usize>(), digest(&SHA256, &files[WEIGHTS]));

    let mut unauthorized = user(RelayFault::None);
    unauthorized.variables.insert("AWS_SECRET_ACCESS_KEY", "wrong".into());
    unauthorized.assert_fails(&["SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY"]);
    unauthorized.variables.retain(|name, _| !name.contains("KEY"));
    unauthorized.assert_fails(&["AccessDenied", "set AWS_ACCESS_KEY_ID"]);

    let fetched = user(RelayFault::Disconnect).assert_fetches(&files);
    assert_eq!((get_check_kind(&fetched, WEIGHTS), &fetched["downloaded_bytes"]), (&"md5".into(), &bytes.into()));
    user(RelayFault::FlipBit).assert_fails(&[WEIGHTS, "does not match its MD5"]);

    let killed = user(RelayFault::Stall);
    let mut child = killed.command().spawn().unwrap();
    wait_until("500,000 bytes are journaled", || killed.journaled_bytes() > 500_000);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(!killed.output_dir().exists());
    *fault.lock().unwrap() = RelayFault::None;
    assert!(killed.assert_fetches(&files)["downloaded_bytes"].as_u64().unwrap() < (bytes - 500_000) as u64);

    // SHA256SUMS takes precedence over the ETag.
    files.insert("SHA256SUMS".into(), format!("{}  ./{WEIGHTS}\r\n", hex(checksum)).into());
    put("SHA256SUMS", &files["SHA256SUMS"]);
    user(RelayFault::FlipBit).assert_fails(&[WEIGHTS, "does not match its SHA-256"]);
    let last = user(RelayFault::None);
    assert_eq!(get_check_kind(&last.assert_fetches(&files), WEIGHTS), "sha256");
    assert_eq!(last.assert_fetches(&files)["downloaded_bytes"], 0);
}
