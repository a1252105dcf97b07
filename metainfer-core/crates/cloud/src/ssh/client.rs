//! SSH login: `ssh` arguments, failure classification, and running one remote command.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use metainfer_util::{StopFlag, atomic};

use super::options::PASSWORD_VARIABLE;
use super::process::{self, SshProcess};
use super::{SshError, SshOptions, SshTarget};
use crate::Password;

/// All of these exist in OpenSSH 7.4. The connection closes after five unanswered keep-alives.
const SSH_SETTINGS: [&str; 9] = [
    "ConnectTimeout=10",
    "ServerAliveInterval=3",
    "ServerAliveCountMax=5",
    "ExitOnForwardFailure=yes",
    "NumberOfPasswordPrompts=1",
    // The known-hosts file identifies the instance, so a pinned key survives an address change.
    "HostKeyAlias=instance",
    "CheckHostIP=no",
    "UpdateHostKeys=no",
    "GlobalKnownHostsFile=/dev/null",
];
/// `printf` is a shell builtin, so the password is on no command line. Passphrase prompts are rejected.
const ASKPASS_SCRIPT: &str =
    "#!/bin/sh\ncase $1 in *passphrase*) exit 1 ;; esac\nprintf '%s\\n' \"$METAINFER_SSH_PASSWORD\"\n";
const MAX_STDOUT_BYTES: u64 = 16 << 20;

/// The result of a remote command. A nonzero status is not an error.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CommandOutput {
    /// The exit status.
    pub status: i32,
    /// Standard output, excluding output of the login shell's startup files. More than 16 MiB is an error.
    pub stdout: String,
    /// The last 64 KiB of standard error.
    pub stderr: String,
}

/// An SSH client for one remote account. It is cheap to clone, and each call opens a new connection.
#[derive(Clone, Debug)]
pub struct Ssh {
    program: PathBuf,
    target: SshTarget,
    directory: PathBuf,
    /// The name of the instance's known-hosts file in `directory`.
    known_hosts_file: String,
    key: Option<PathBuf>,
    password: Option<Password>,
}

impl Ssh {
    /// Validates `options` and creates the known-hosts directory. It does not connect.
    pub fn new(target: SshTarget, options: SshOptions) -> Result<Self, SshError> {
        let SshOptions { folder: directory, instance, key, password } = options;
        let password = password.map(|password| Password::new(password.expose().trim_end_matches(['\r', '\n'])));
        let is_one_line = |text: &str| (1..1024).contains(&text.len()) && !text.contains(['\0', '\r', '\n']);
        if password.as_ref().is_some_and(|password| !is_one_line(password.expose())) {
            return Err(SshError::Invalid("the SSH password must be one line of 1 to 1,023 bytes".into()));
        }
        let key = key.or_else(|| target.key.clone().map(PathBuf::from)).map(validate_key_path).transpose()?;
        let known_hosts_file =
            get_known_hosts_file_name(&instance.unwrap_or_else(|| format!("{}-{}", target.host(), target.port())))?;
        let directory =
            std::path::absolute(directory).map_err(SshError::wrap_io_error("resolve the known-hosts directory"))?;
        let program = process::find_program("ssh").ok_or(SshError::NotInstalled)?;
        let ssh = Self { program, target, directory, known_hosts_file, key, password };
        ssh.prepare_directory()?;
        Ok(ssh)
    }

    /// Runs a program in the remote home directory. `arguments` are passed literally: `~` and `$` are not expanded.
    ///
    /// `arguments` appear on command lines on both hosts, so send secrets through `stdin`. Returns when the program's
    /// output closes, so background processes must redirect theirs.
    pub fn run(
        &self,
        arguments: &[impl AsRef<str>],
        stdin: &[u8],
        timeout: Duration,
        stop: &StopFlag,
    ) -> Result<CommandOutput, SshError> {
        self.run_with_input(&arguments.iter().map(AsRef::as_ref).collect::<Vec<_>>(), stdin, timeout, stop)
    }

    pub(super) fn run_with_input(
        &self,
        arguments: &[&str],
        mut input: impl Read + Send,
        timeout: Duration,
        stop: &StopFlag,
    ) -> Result<CommandOutput, SshError> {
        if arguments.first().is_none_or(|program| program.is_empty() || program.starts_with('-')) {
            return Err(SshError::Invalid("a remote command must start with a program's name".into()));
        }
        let quoted = shlex::try_join(arguments.iter().copied());
        let quoted =
            quoted.map_err(|_| SshError::Invalid("a remote command must not contain a NUL character".into()))?;
        if stop.is_stopped() {
            return Err(SshError::Stopped);
        }
        let mut process = self.spawn(&[], Some(&quoted), |_| {})?;

        let (stdin, stdout) = (process.ssh.child.stdin.take(), process.ssh.child.stdout.take());
        let mut bytes = Vec::new();
        let status = thread::scope(|scope| {
            // A program need not read all of its input.
            scope.spawn(|| stdin.map(|mut stdin| io::copy(&mut input, &mut stdin)));
            scope.spawn(|| stdout.map(|stdout| stdout.take(MAX_STDOUT_BYTES + 1).read_to_end(&mut bytes)));
            let status = poll_until(timeout, stop, || process.poll_exit_status());
            process.terminate();
            status
        });
        if bytes.len() as u64 > MAX_STDOUT_BYTES {
            return Err(SshError::Invalid("the remote command wrote more than 16 MiB to stdout".into()));
        }
        let status = status?;
        if status == 255 || !process.has_logged_in() {
            return Err(self.classify_failure(&process));
        }
        let stdout = String::from_utf8_lossy(&bytes);
        let stdout = stdout.split_once(&format!("{}\n", process.marker)).map_or(&*stdout, |(_, output)| output);
        Ok(CommandOutput { status, stdout: stdout.to_owned(), stderr: process.get_stderr() })
    }

    /// Returns whether a host key is pinned. Runs before each login, since the user resets a pin by deleting its file.
    fn prepare_directory(&self) -> Result<bool, SshError> {
        let prepare_directory = || {
            let mut builder = DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            builder.recursive(true).create(&self.directory)?;
            let askpass = self.directory.join("askpass");
            if self.password.is_some() && fs::read(&askpass).ok().is_none_or(|old| old != ASKPASS_SCRIPT.as_bytes()) {
                atomic::replace(&askpass, ASKPASS_SCRIPT, atomic::Options { mode: Some(0o700), ..Default::default() })?;
            }
            let known_hosts_file = self.directory.join(&self.known_hosts_file);
            if known_hosts_file.metadata().is_ok_and(|known_hosts_file| known_hosts_file.len() > 0) {
                return Ok(true);
            }
            // ssh would continue without pinning if the file were not writable.
            File::options().create(true).append(true).open(known_hosts_file).map(|_| false)
        };
        prepare_directory().map_err(SshError::wrap_io_error(format!("store host keys in {}", self.directory.display())))
    }

    /// Starts `ssh` with `flags` and a quoted `remote_command`. `on_line` receives each line of stderr after login.
    pub(super) fn spawn(
        &self,
        flags: &[&str],
        remote_command: Option<&str>,
        on_line: impl FnMut(&str) + Send + 'static,
    ) -> Result<SshProcess, SshError> {
        let is_pinned = self.prepare_directory()?;
        let (mut command, marker) = process::build_command(&self.program);
        let mut set = |setting: &str| _ = command.args(["-o", setting]);
        SSH_SETTINGS.into_iter().for_each(&mut set);
        // Equivalent to `accept-new`, which requires OpenSSH 7.6.
        set(if is_pinned { "StrictHostKeyChecking=yes" } else { "StrictHostKeyChecking=no" });
        // Relative, because ssh would split an absolute path at spaces and expand its `%`.
        set(&format!("UserKnownHostsFile={}", self.known_hosts_file));
        set(match (&self.key, &self.password) {
            (_, None) => "BatchMode=yes",
            (None, Some(_)) => "PreferredAuthentications=password,keyboard-interactive",
            (Some(_), Some(_)) => "PreferredAuthentications=publickey,password,keyboard-interactive",
        });
        if let Some(key) = &self.key {
            command.args(["-o", "IdentitiesOnly=yes", "-i"]).arg(key);
        }
        if let Some(password) = &self.password {
            command.env(PASSWORD_VARIABLE, password.expose()).env("SSH_ASKPASS", self.directory.join("askpass"));
            // Older versions ignore `SSH_ASKPASS_REQUIRE` and need `DISPLAY`, which they never open.
            command.env("SSH_ASKPASS_REQUIRE", "force").env("DISPLAY", "none");
        }
        // A config file could multiplex the connection, add forwards or send the password to a jump host.
        command.current_dir(&self.directory).args(["-F", "/dev/null", "-T"]).args(flags);
        command.args(["-p", &self.target.port().to_string(), "-l", self.target.user(), "--", self.target.host()]);
        command.args(remote_command.map(|quoted| format!("echo {marker}; exec {quoted}")));
        SshProcess::spawn(command, marker, on_line).map_err(SshError::wrap_io_error("start ssh"))
    }

    /// Classifies the failure of an `ssh` process that has exited.
    pub(super) fn classify_failure(&self, process: &SshProcess) -> SshError {
        let stderr = process.get_stderr();
        let (host, excerpt) =
            (format!("{} port {}", self.target.host(), self.target.port()), self.format_excerpt(&stderr));
        // Earlier lines may be the host's banner.
        let ends_with = |text: &str| stderr.lines().rev().take(2).any(|line| line.contains(text));
        if process.has_logged_in() {
            SshError::Lost { host, said: excerpt }
        } else if ends_with("Host key verification failed") {
            SshError::HostKeyChanged { host, pin: self.directory.join(&self.known_hosts_file) }
        } else if ends_with("Permission denied (") || ends_with("Too many authentication failures") {
            SshError::LoginRefused { host, said: excerpt }
        } else if ends_with("Could not request local forwarding") {
            SshError::wrap_io_error("listen for the tunnel")(io::Error::other(excerpt))
        } else {
            SshError::Unreachable { host, said: excerpt }
        }
    }

    /// Joins the last four lines of `text`, with the password redacted.
    pub(super) fn format_excerpt(&self, text: &str) -> String {
        let text =
            self.password.as_ref().map_or(text.to_owned(), |password| text.replace(password.expose(), "[password]"));
        let is_relevant = |line: &&str| !line.is_empty() && !line.starts_with("Warning: Permanently added");
        let lines: Vec<_> = text.lines().map(str::trim).filter(is_relevant).collect();
        let joined = lines[lines.len().saturating_sub(4)..].join(" / ").replace(char::is_control, " ");
        if joined.is_empty() { "no error output".to_owned() } else { joined }
    }
}

/// Calls `check` until it returns `Some`.
pub(super) fn poll_until<T>(
    timeout: Duration,
    stop: &StopFlag,
    mut check: impl FnMut() -> Option<T>,
) -> Result<T, SshError> {
    let start = Instant::now();
    loop {
        match check() {
            Some(value) => return Ok(value),
            None if stop.is_stopped() => return Err(SshError::Stopped),
            None if start.elapsed() >= timeout => return Err(SshError::TimedOut(timeout)),
            None => sleep((start.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(50))),
        }
    }
}

fn validate_key_path(key: PathBuf) -> Result<PathBuf, SshError> {
    // ssh expands this itself, and names the file if it is missing.
    let key = if key.starts_with("~") { key } else { resolve_readable_path(&key)? };
    if ["%", "${"].iter().any(|token| key.to_string_lossy().contains(token)) {
        let reason = "ssh would expand the % or ${ in the key file's path; move or rename";
        return Err(SshError::Invalid(format!("{reason} {}", key.display())));
    }
    Ok(key)
}

fn resolve_readable_path(key: &Path) -> Result<PathBuf, SshError> {
    let read = File::open(key).and_then(|mut file| file.read(&mut [0])).and_then(|_| std::path::absolute(key));
    read.map_err(SshError::wrap_io_error(format!("read the key file {}", key.display())))
}

/// Escapes `instance` into a unique file name with no character that is special to ssh or in a path.
fn get_known_hosts_file_name(instance: &str) -> Result<String, SshError> {
    let escape = |byte: u8| match byte {
        b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' | b'.' | b'-' => char::from(byte).to_string(),
        _ => format!("_{byte:02x}"),
    };
    let name: String = instance.bytes().map(escape).collect();
    if !(1..=240).contains(&name.len()) {
        return Err(SshError::Invalid("the instance's name must be 1 to 240 bytes after escaping".into()));
    }
    Ok(name + ".known_hosts")
}
