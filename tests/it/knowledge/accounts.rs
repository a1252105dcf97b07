//! Remotes owned by another account on shared storage, or reached over SSH.

use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;

use super::*;
use crate::loopback::reserve_port;

#[test]
fn two_accounts_in_one_group_share_a_remote() {
    const GROUP: u32 = 61000;
    let fleet = Fleet::empty();
    if fleet.0.path().metadata().unwrap().uid() != 0 {
        return skip("only root can run commands as two accounts");
    }
    chown(fleet.0.path(), None, Some(GROUP)).unwrap();
    fs::set_permissions(fleet.0.path(), fs::Permissions::from_mode(0o775)).unwrap();
    // These accounts may lack access to the build directory.
    run_for_stdout(Command::new("cp").arg(EXECUTABLE).arg(fleet.path("metainfer")));
    let create_command = |account: u32, program: &str, arguments: &[&str]| {
        let mut command = fleet.build_command("sh", &["-c", "umask 077; exec \"$@\"", "sh", program]);
        command.args(arguments).uid(account).gid(GROUP).env("GIT_CONFIG_GLOBAL", fleet.path(&format!("{account}.git")));
        command
    };
    let (first, second) = (61001, 61002);
    run_for_stdout(create_command(first, "./metainfer", &["init", "remote.git"]));
    let join =
        |account, name| create_command(account, "./metainfer", &["join", "remote.git", name, "--machine-id", name]);
    run_for_stdout(join(first, "a"));

    // Depending on the git version, the ownership check fails on fetch or on push.
    let (_, _, stderr) = capture_output(join(second, "b"));
    let hint = stderr.split_once("on the machine that holds it: ").expect(&stderr).1;
    run_for_stdout(create_command(second, "sh", &["-c", hint.split(['\n', ';']).next().unwrap()]));

    for (account, name) in [(second, "b"), (first, "c"), (second, "d")] {
        run_for_stdout(join(account, name));
    }
    let doctor = create_command(second, "./metainfer", &["doctor", "--workspace", "b"]);
    assert_contains(run_for_stdout(doctor), "a trial push landed");
    let listed =
        run_for_stdout(create_command(first, "git", &["-C", "remote.git", "ls-tree", "--name-only", "HEAD:fleet"]));
    assert_eq!(listed, "a\nb\nc\nd\n");
}

#[test]
fn ssh_remote_works_and_changes_queue_while_host_is_down() {
    const SSHD: &str = "/usr/sbin/sshd";
    if !Path::new(SSHD).exists() {
        return skip("there is no sshd; install openssh-server");
    }
    let (fleet, keys) = (Fleet::empty(), tempfile::tempdir().unwrap());
    let directory = keys.path().display();
    for key in ["host", "user", "unauthorized"] {
        run_for_stdout(
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", key]).current_dir(&keys),
        );
    }
    let reservation = reserve_port();
    let port = reservation.local_addr().unwrap().port();
    let settings = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {directory}/host\nAuthorizedKeysFile {directory}/user.pub\nPidFile none\n\
         StrictModes no\nUsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nSetEnv HOME={directory}\n\
         AcceptEnv GIT_PROTOCOL\n"
    );
    write_file(keys.path().join("sshd_config"), settings);
    write_file(keys.path().join("known"), format!("[127.0.0.1]:{port} {}", read_file(keys.path().join("host.pub"))));
    // sshd needs this directory when it runs as root, and only root can create it.
    let _ = fs::create_dir("/run/sshd");
    let start = || {
        let sshd = Process(Command::new(SSHD).args(["-D", "-f"]).arg(keys.path().join("sshd_config")).spawn().unwrap());
        wait_until("sshd listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        sshd
    };
    let ssh = |key: &str, hosts: &str| {
        format!(
            "ssh -F none -o IdentityAgent=none -o IdentitiesOnly=yes -i {directory}/{key} -o UserKnownHostsFile={directory}/{hosts}"
        )
    };
    let metainfer = |arguments: &[&str]| {
        let mut command = fleet.metainfer(arguments);
        command.env("GIT_SSH_COMMAND", ssh("user", "known"));
        command
    };

    let (sshd, remote) = (start(), format!("ssh://127.0.0.1:{port}{}", fleet.remote()));
    assert_contains(run_failing(metainfer(&["init", &remote])), "git init --bare");
    git(fleet.0.path(), &["init", "--bare", "--initial-branch=trunk", "remote.git"]);
    run_for_stdout(metainfer(&["init", &remote]));
    let join = || metainfer(&["join", &remote, "a", "--machine-id=a"]);
    assert_contains(run_failing(join().env("GIT_SSH_COMMAND", ssh("user", "unknown"))), "Host key verification failed");
    assert_contains(run_failing(join().env("GIT_SSH_COMMAND", ssh("unauthorized", "known"))), "Permission denied");
    run_for_stdout(join());

    git(&fleet.path("a"), &["config", "core.sshCommand", &ssh("user", "known")]);
    let workspace = Workspace::open(fleet.path("a")).unwrap();
    assert_eq!(publish_issue(&workspace, "1.md"), Published::Pushed);
    drop(sshd);
    assert_eq!(publish_issue(&workspace, "2.md"), Published::Queued);
    let _sshd = start();
    assert_eq!(run_for_json(metainfer(&["knowledge", "sync", "--workspace=a"]))["pushed"], 1);
    assert_eq!(fleet.list_issues(), ["1.md", "2.md"]);
}
