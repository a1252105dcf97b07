//! A remote machine on loopback: a real `sshd` with its own host key, home directory and account. nss_wrapper exposes
//! the account to that `sshd` only, so passwords are verified and no system file is modified.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use metainfer_core::cloud::Password;
use metainfer_core::cloud::ssh::{Ssh, SshOptions};
use rustix::process::{Pid, Signal, getgid, getuid, kill_process};
use tempfile::TempDir;
use tokio::net::TcpSocket;

use crate::http::{Process, wait_until};
use crate::loopback::reserve_port;
use crate::needs::needed;

const SSHD: &str = "/usr/sbin/sshd";

pub struct Sshd {
    directory: TempDir,
    /// Bound but not listening, to reserve the port while `sshd` is down.
    reserved: TcpSocket,
    password: String,
    process: Option<Process>,
}

fn nss_wrapper() -> PathBuf {
    format!("/usr/lib/{}-linux-gnu/libnss_wrapper.so", std::env::consts::ARCH).into()
}

/// Whether the required programs are installed. If not, reports a skip, or fails in CI.
pub fn is_installed() -> bool {
    let found = Path::new(SSHD).exists() && nss_wrapper().exists() && which::which("openssl").is_ok();
    needed(found.then_some(()), "install openssh-server, libnss-wrapper and openssl").is_some()
}

pub fn generate_key(path: &Path) {
    let _ = fs::remove_file(path);
    let status = Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(path).status();
    assert!(status.unwrap().success());
}

impl Sshd {
    /// Accepts both [`key`](Self::key) and [`password`](Self::password). Check [`is_installed`] first.
    pub fn new() -> Self {
        Self::with_variables(&[])
    }

    /// Also sets `variables` in every session.
    pub fn with_variables(variables: &[(&str, &str)]) -> Self {
        let password = format!("-p {:x} '$x\" \\n%s密", fastrand::u64(..));
        let directory = tempfile::tempdir().unwrap();
        let mut sshd = Self { directory, reserved: reserve_port(), password, process: None };
        let directory = sshd.directory.path().display().to_string();
        fs::create_dir(sshd.home()).unwrap();
        generate_key(&sshd.path("host"));
        generate_key(&sshd.key());
        sshd.set_password(&sshd.password.clone());
        fs::write(sshd.path("group"), format!("tenant:x:{}:\n", getgid().as_raw())).unwrap();
        let variables: String = variables.iter().map(|(name, value)| format!(" \"{name}={value}\"")).collect();
        let settings = format!(
            "ListenAddress 127.0.0.1:{}\nHostKey {directory}/host\nAuthorizedKeysFile {directory}/user.pub\nPidFile none\n\
             StrictModes no\nUsePAM no\nPermitRootLogin yes\nPasswordAuthentication yes\n\
             KbdInteractiveAuthentication no\nKexAlgorithms curve25519-sha256\nSetEnv {}{variables}\n",
            sshd.port(),
            sshd.env_marker(),
        );
        fs::write(sshd.path("sshd_config"), settings).unwrap();
        sshd.start();
        sshd
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// An environment entry that identifies every process started through this `sshd`.
    fn env_marker(&self) -> String {
        format!("TEST_MACHINE={}", self.directory.path().display())
    }

    pub fn port(&self) -> u16 {
        self.reserved.local_addr().unwrap().port()
    }

    /// In the format of a provider's console.
    pub fn ssh_command(&self) -> String {
        format!("ssh -p {} tenant@127.0.0.1", self.port())
    }

    /// The working directory and `$HOME` of a session.
    pub fn home(&self) -> PathBuf {
        self.path("home")
    }

    pub fn key(&self) -> PathBuf {
        self.path("user")
    }

    /// Contains shell and `printf` metacharacters.
    pub fn password(&self) -> &str {
        &self.password
    }

    /// The log, across restarts.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// A client that logs in by password and pins the host key in `directory`.
    pub fn client(&self, directory: &Path) -> Ssh {
        let mut options = SshOptions::new(directory);
        options.password = Some(Password::new(self.password()));
        Ssh::new(self.ssh_command().parse().unwrap(), options).unwrap()
    }

    /// Takes effect at the next login.
    pub fn set_password(&mut self, password: &str) {
        let mut openssl = Command::new("openssl");
        openssl.args(["passwd", "-6", "-stdin"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut openssl = openssl.spawn().unwrap();
        writeln!(openssl.stdin.take().unwrap(), "{password}").unwrap();
        let hash = String::from_utf8(openssl.wait_with_output().unwrap().stdout).unwrap();
        let (hash, user, group, home) = (hash.trim(), getuid().as_raw(), getgid().as_raw(), self.home());
        let tenant = format!("tenant:{hash}:{user}:{group}::{}:/bin/bash", home.display());
        // The second entry is the privilege separation user, needed when sshd runs as root.
        fs::write(self.path("passwd"), format!("{tenant}\nsshd:*:65534:65534::/:/bin/false\n")).unwrap();
        fs::write(self.path("shadow"), format!("tenant:{hash}:19000:0:99999:7:::\n")).unwrap();
        password.clone_into(&mut self.password);
    }

    /// Simulates a reinstall. Call it while `sshd` is down.
    pub fn change_host_key(&self) {
        generate_key(&self.path("host"));
    }

    /// Starts it on the same port, unless it is running, and returns once it listens.
    pub fn start(&mut self) {
        if self.process.is_some() {
            return;
        }
        // sshd needs this directory only when it runs as root; otherwise creating it fails harmlessly.
        let _ = fs::create_dir("/run/sshd");
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = Command::new(SSHD);
        command.args(["-D", "-e", "-f"]).arg(self.path("sshd_config")).stdin(Stdio::null()).stderr(log);
        command.env_clear().env("LD_PRELOAD", nss_wrapper());
        for file in ["passwd", "group", "shadow"] {
            command.env(format!("NSS_WRAPPER_{}", file.to_uppercase()), self.path(file));
        }
        let mut process = command.spawn().unwrap();
        wait_until("sshd listens", || {
            assert!(process.try_wait().unwrap().is_none(), "sshd ended: {}", self.log());
            TcpStream::connect((Ipv4Addr::LOCALHOST, self.port())).is_ok()
        });
        self.process = Some(Process(process));
    }

    /// Kills `sshd` and its connections. Background processes survive.
    pub fn kill(&mut self) {
        let Some(process) = self.process.take() else { return };
        // Stopped first, so that it forks no more children.
        signal(process.0.id(), Signal::STOP);
        descendants(process.0.id()).into_iter().for_each(|id| signal(id, Signal::KILL));
        drop(process);
    }

    /// Kills `sshd` and every process started through it. The home directory is kept.
    pub fn power_off(&mut self) {
        self.kill();
        wait_until("the machine's processes are gone", || {
            let remaining = find_processes("environ", &format!("{}\0", self.env_marker()));
            remaining.iter().for_each(|&id| signal(id, Signal::KILL));
            remaining.is_empty()
        });
    }

    /// Signals the processes that serve the open connections.
    pub fn signal_connections(&self, kind: Signal) {
        self.process.iter().flat_map(|process| descendants(process.0.id())).for_each(|id| signal(id, kind));
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.power_off();
    }
}

pub fn signal(id: u32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(id.try_into().unwrap()).unwrap(), signal);
}

fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// The running processes whose `/proc/PID/{file}` contains `text`.
pub fn find_processes(file: &str, text: &str) -> Vec<u32> {
    let has = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).contains(text);
    processes().filter(|id| fs::read(format!("/proc/{id}/{file}")).is_ok_and(has)).collect()
}

pub fn descendants(root_pid: u32) -> Vec<u32> {
    let parent = |id: u32| {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok()
    };
    let all: Vec<_> = processes().map(|id| (id, parent(id))).collect();
    let (mut found, mut next) = (vec![root_pid], 0);
    while let Some(&id) = found.get(next) {
        found.extend(all.iter().filter(|(_, parent)| *parent == Some(id)).map(|(child, _)| *child));
        next += 1;
    }
    found.split_off(1)
}
