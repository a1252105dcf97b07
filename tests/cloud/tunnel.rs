//! The SSH client and `metainfer tunnel`, against a real `sshd`.

mod command;
mod forward;
mod remote;
mod ssh_command;

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use metainfer_core::StopFlag;
use metainfer_core::cloud::Password;
use metainfer_core::cloud::ssh::*;
use rustix::process::Signal;
use tempfile::{TempDir, tempdir};

use crate::assert_contains;
use crate::http::{DEFAULT_TIMEOUT, wait_until};
use crate::program::write_program;
use crate::sshd::{self, Sshd};

/// Returns an `sshd` and a host key directory whose path ssh would split and expand if unescaped.
fn start_sshd() -> Option<(Sshd, TempDir)> {
    sshd::is_installed().then(|| (Sshd::new(), tempfile::Builder::new().prefix("host keys %h 密").tempdir().unwrap()))
}

/// Starts a server that writes `hello` to each connection, and returns its port.
fn start_greeter() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|mut stream| _ = stream.write_all(b"hello")));
    port
}

fn is_reachable(address: SocketAddr) -> bool {
    let mut text = String::new();
    let read = TcpStream::connect(address).and_then(|mut stream| {
        stream.set_read_timeout(Some(DEFAULT_TIMEOUT))?;
        stream.read_to_string(&mut text)
    });
    read.is_ok() && text == "hello"
}

/// The `ssh` processes that connect to `sshd`.
fn ssh_client_pids(sshd: &Sshd) -> Vec<u32> {
    sshd::find_processes("cmdline", &format!("\0-p\0{}\0-l\0tenant\0", sshd.port()))
}
