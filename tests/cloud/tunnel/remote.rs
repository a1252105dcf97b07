//! Logins, commands and uploads.

use std::os::unix::fs::MetadataExt;

use super::*;

fn run(ssh: &Ssh, args: &[&str]) -> Result<CommandOutput, SshError> {
    ssh.run(args, b"", DEFAULT_TIMEOUT, &StopFlag::default())
}

fn client(line: &str, directory: &Path, change: impl FnOnce(&mut SshOptions)) -> Result<Ssh, SshError> {
    let mut options = SshOptions::new(directory);
    change(&mut options);
    Ssh::new(line.parse().unwrap(), options)
}

fn list_names(directory: &Path) -> Vec<String> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn passes_arguments_and_stdin_verbatim_and_omits_login_banner() {
    let Some((sshd, host_keys)) = start_sshd() else { return };
    fs::write(sshd.home().join(".bashrc"), "printf 'Welcome to your instance'").unwrap();
    let args = ["two words", "", "$HOME `id` $(id)", "it's \"so\" \\", "; exit 9", "*", "~", "行\n-o"];
    let mut command = vec!["sh", "-c", "printf '[%s]' \"$PWD\" \"$@\"; cat; echo oh >&2; exit 7", "sh"];
    command.extend(args);
    // Exceeds the pipe buffers in both directions.
    let input = "\n0123456789".repeat(100_000);
    let output =
        sshd.client(host_keys.path()).run(&command, input.as_bytes(), DEFAULT_TIMEOUT, &StopFlag::default()).unwrap();
    assert_eq!((output.status, output.stderr.as_str()), (7, "oh\n"));
    assert!(output.stdout == format!("[{}][{}]{input}", sshd.home().display(), args.join("][")));
}

#[test]
fn login_failures_have_distinct_errors() {
    let Some((mut sshd, host_keys)) = start_sshd() else { return };
    let (line, unknown_key) = (sshd.ssh_command(), sshd.home().join("stranger"));
    sshd::generate_key(&unknown_key);
    let create_client = |key: Option<&Path>, password: Option<&str>| {
        client(&line, host_keys.path(), |options| {
            (options.key, options.password) = (key.map(Into::into), password.map(Password::new))
        })
    };
    for refused in [create_client(Some(&unknown_key), None), create_client(None, Some("wrong"))] {
        assert!(matches!(run(&refused.unwrap(), &["true"]), Err(SshError::LoginRefused { .. })));
    }
    let ssh = create_client(Some(&unknown_key), Some(&format!("{}\r\n", sshd.password()))).unwrap();
    assert_eq!(run(&ssh, &["no-such-program"]).unwrap().status, 127);

    let echoed =
        ssh.run(&["sh", "-c", "cat >&2; exit 255"], sshd.password().as_bytes(), DEFAULT_TIMEOUT, &StopFlag::default());
    assert!(matches!(echoed, Err(SshError::Lost { said, .. }) if said == "[password]"));
    assert!(!format!("{ssh:?}").contains(sshd.password().split(' ').nth(1).unwrap()));
    assert_contains(run(&ssh, &["head", "-c", "17000000", "/dev/zero"]).unwrap_err(), "more than 16 MiB");
    assert_contains(run(&ssh, &[]).unwrap_err(), "a program's name");
    assert_contains(create_client(Some(&sshd.home().join("missing")), None).unwrap_err(), "cannot read the key file");
    assert_contains(create_client(None, Some("two\nlines")).unwrap_err(), "one line");
    assert_contains(client(&line, &unknown_key, |_| {}).unwrap_err(), "cannot store host keys in");

    sshd.kill();
    let error = run(&ssh, &["true"]).unwrap_err();
    assert!(matches!(error, SshError::Unreachable { .. }));
    assert_contains(error, "Connection refused");
}

#[test]
fn host_key_is_pinned_per_instance_and_checked_before_login() {
    let Some((first, host_keys)) = start_sshd() else { return };
    let second = Sshd::new();
    let as_instance = |sshd: &Sshd, name: &str| {
        let login = (Some(name.to_owned()), Some(Password::new(sshd.password())));
        client(&sshd.ssh_command(), host_keys.path(), |options| (options.instance, options.password) = login).unwrap()
    };
    run(&as_instance(&first, "../a b"), &["true"]).unwrap();
    let moved = as_instance(&second, "../a b");
    let Err(SshError::HostKeyChanged { pin, .. }) = run(&moved, &["true"]) else { panic!("it was let in") };
    assert_eq!(pin.parent(), Some(host_keys.path()));
    assert!(!second.log().contains("password"), "{}", second.log());

    run(&as_instance(&second, "another"), &["true"]).unwrap();
    fs::remove_file(pin).unwrap();
    run(&moved, &["true"]).unwrap();
}

#[test]
fn hung_command_ends_on_timeout_or_stop() {
    let Some((sshd, host_keys)) = start_sshd() else { return };
    let (ssh, stop) = (sshd.client(host_keys.path()), StopFlag::default());
    let unread = vec![0; 8 << 20];
    let result = ssh.run(&["sleep", "600"], &unread, Duration::from_millis(500), &stop);
    assert!(matches!(result, Err(SshError::TimedOut(_))), "{result:?}");
    std::thread::scope(|scope| {
        let running = scope.spawn(|| ssh.run(&["sh", "-c", "touch begun; sleep 600"], &unread, DEFAULT_TIMEOUT, &stop));
        wait_until("it has begun", || sshd.home().join("begun").exists());
        stop.stop();
        assert!(matches!(running.join().unwrap(), Err(SshError::Stopped)));
    });
    assert!(ssh_client_pids(&sshd).is_empty());
}

#[test]
fn upload_is_atomic_and_skips_identical_file() {
    let Some((sshd, host_keys)) = start_sshd() else { return };
    let (ssh, stop) = (sshd.client(host_keys.path()), StopFlag::default());
    let (name, source) = ("-new $(id)/it's 密", host_keys.path().join("source"));
    let (path, bytes) = (sshd.home().join(name), (0..=255).cycle().take(3_000_000).collect::<Vec<u8>>());
    let identity = || path.metadata().map(|file| (file.ino(), file.mode() & 0o777)).unwrap();
    fs::write(&source, &bytes).unwrap();

    assert_eq!(ssh.upload_file(&source, name, 0o755, DEFAULT_TIMEOUT, &stop).unwrap(), Uploaded::Sent);
    let (first, mode) = identity();
    assert!(mode == 0o755 && fs::read(&path).unwrap() == bytes);
    assert_eq!(ssh.upload(&bytes, &format!("~/{name}"), 0o700, DEFAULT_TIMEOUT, &stop).unwrap(), Uploaded::Unchanged);
    assert_eq!(identity(), (first, 0o700));

    // Keeps the old file open, as a running binary does.
    let open_file = fs::File::open(&path).unwrap();
    assert_eq!(ssh.upload(b"", path.to_str().unwrap(), 0o600, DEFAULT_TIMEOUT, &stop).unwrap(), Uploaded::Sent);
    assert_eq!((fs::read(&path).unwrap().len(), identity().1), (0, 0o600));
    assert_eq!(open_file.metadata().unwrap().len(), 3_000_000);
    assert_eq!(list_names(path.parent().unwrap()), ["it's 密"]);

    assert_contains(ssh.upload(b"x", "-new $(id)", 0o600, DEFAULT_TIMEOUT, &stop).unwrap_err(), "it is a directory");
    assert_contains(ssh.upload(b"x", "file", 755, DEFAULT_TIMEOUT, &stop).unwrap_err(), "not a mode");
    let missing = sshd.home().join("missing");
    assert_contains(ssh.upload_file(&missing, "file", 0o600, DEFAULT_TIMEOUT, &stop).unwrap_err(), "cannot read");
}

#[test]
fn failed_upload_keeps_old_file_and_removes_partial_file() {
    let Some((mut sshd, host_keys)) = start_sshd() else { return };
    let (home, stop) = (sshd.home(), StopFlag::default());
    let (ssh, directory, bytes) = (sshd.client(host_keys.path()), home.join("parent"), vec![7; 4 << 20]);
    fs::create_dir(&directory).unwrap();
    fs::write(directory.join("file"), "old").unwrap();
    let upload = || ssh.upload(&bytes, "parent/file", 0o600, DEFAULT_TIMEOUT, &stop).unwrap_err();

    fs::write(home.join(".bashrc"), "ulimit -f 64; trap '' XFSZ").unwrap();
    assert_contains(upload(), "File too large");
    assert_eq!(list_names(&directory), ["file"]);

    // This `cat` blocks, so that the connection drops in the middle of the upload.
    write_program(&home.join("cat"), "touch begun\nuntil [ -e cut ]; do sleep 0.05; done\nexec /bin/cat\n");
    fs::write(home.join(".bashrc"), "PATH=$HOME:$PATH").unwrap();
    std::thread::scope(|scope| {
        let uploading = scope.spawn(upload);
        wait_until("it has begun", || home.join("begun").exists());
        ssh_client_pids(&sshd).into_iter().for_each(|id| sshd::signal(id, Signal::KILL));
        assert!(matches!(uploading.join().unwrap(), SshError::Lost { .. }));
    });
    fs::write(home.join("cut"), "").unwrap();
    wait_until("the part is removed", || list_names(&directory) == ["file"]);
    sshd.power_off();
    assert_eq!(fs::read_to_string(directory.join("file")).unwrap(), "old");
}
