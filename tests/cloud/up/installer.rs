//! `install.sh` against a mirror on loopback.

use std::io::Write;

use super::*;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../install.sh");
const ARCHIVE: &str = "metainfer-linux-x64.tar.gz";

struct Mirror {
    machine: Machine,
    site: Site,
}

impl Mirror {
    /// Its `uname` reports Linux on x86-64, unless `SYSTEM` or `CPU` is set.
    fn new() -> Self {
        let machine = Machine::new();
        write_program(&machine.path("tools/uname"), "[ $1 = -s ] && echo ${SYSTEM-Linux} || echo ${CPU-x86_64}");
        fs::create_dir(machine.path("release")).unwrap();
        fs::copy(SCRIPT, machine.path("release/install.sh")).unwrap();
        Self { site: Site::files(machine.path("release")), machine }
    }

    /// Archives `script` as the binary and writes SHA256SUMS, as a release does.
    fn publish(&self, archive: &str, script: &str) {
        write_program(&self.machine.path("built/metainfer"), script);
        let pack = "tar -czf release/$0 tools -C built metainfer && cd release && sha256sum -- *.gz >SHA256SUMS";
        assert!(self.machine.command("sh").args(["-c", pack, archive]).status().unwrap().success());
    }

    fn shell(&self) -> Command {
        let mut shell = self.machine.command("/bin/sh");
        shell.env("PATH", format!("{}:{}", self.machine.path("tools").display(), std::env::var("PATH").unwrap()));
        shell
    }

    fn install(&self) -> Command {
        let mut shell = self.shell();
        shell.args([SCRIPT, "--bin-dir", "my bin"]).env("METAINFER_MIRROR", &self.site.url);
        shell
    }

    /// The installed binary's output. Asserts that its directory has no other file.
    fn installed(&self) -> String {
        assert_eq!(fs::read_dir(self.machine.path("my bin")).unwrap().count(), 1);
        run(&mut Command::new(self.machine.path("my bin/metainfer"))).text.trim().to_owned()
    }
}

#[test]
fn one_liner_installs_and_starts_server() {
    let (mirror, echo) = (Mirror::new(), Site::echo());
    mirror.publish(ARCHIVE, &format!("exec {METAINFER} \"$@\""));
    fs::write(mirror.machine.path("my config.toml"), echo.config()).unwrap();
    let line =
        "curl -fsSL $0/install.sh | sh -s -- --mirror $0 --bin-dir=~/bin up --config 'my config.toml' --port 0 --json";
    let summary = run(mirror.shell().args(["-c", line, &mirror.site.url])).assert_ok();
    assert_eq!(client(&summary).get("/v1/health").json()["ready"], true);
    assert!(mirror.machine.path("bin/metainfer").is_file());
}

#[test]
fn selects_archive_by_platform() {
    let mirror = Mirror::new();
    let workflow = fs::read_to_string(Path::new(SCRIPT).with_file_name(".github/workflows/release.yml")).unwrap();
    let platforms: Vec<_> = workflow.lines().filter_map(|line| line.trim().strip_prefix("- platform: ")).collect();
    let machines = [("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")];
    assert_eq!(platforms.len(), machines.len());
    for (platform, (system, cpu)) in platforms.into_iter().zip(machines) {
        for (build, flag) in [("metainfer", None), ("metainfer-gateway", Some("--gateway"))] {
            let archive = format!("{build}-{platform}.tar.gz");
            mirror.publish(&archive, &format!("echo {archive}"));
            let install = run(mirror.install().args(flag).env("SYSTEM", system).env("CPU", cpu));
            assert_eq!((install.status, mirror.installed()), (0, archive), "{}", install.text);
        }
    }
    assert!(run(mirror.install().env("CPU", "riscv64")).text.contains("no release is built for Linux on riscv64"));
}

#[test]
fn normalizes_mirror_url_and_checksum_file() {
    let mirror = Mirror::new();
    let (url, checksums) = (&mirror.site.url, mirror.machine.path("release/SHA256SUMS"));
    for (release, location) in
        [format!(" {url}/v1/ \r\n"), format!("{url}/install.sh"), "release".into()].iter().enumerate()
    {
        mirror.publish(ARCHIVE, &format!("echo {release}"));
        let checksum = fs::read_to_string(&checksums).unwrap()[..64].to_uppercase();
        fs::write(&checksums, format!("\u{feff}{checksum} *{ARCHIVE}\r\n")).unwrap();
        let install = run(mirror.install().args(["--mirror", location]));
        assert_eq!((install.status, mirror.installed()), (0, release.to_string()), "{}", install.text);
    }
    assert_eq!(run(mirror.install().env_remove("METAINFER_MIRROR")).status, 2);
    assert_eq!(run(mirror.install().args(["--sha256", ""])).status, 2);
}

#[test]
fn corrupt_missing_or_unrunnable_release_keeps_old_binary() {
    let mirror = Mirror::new();
    mirror.publish(ARCHIVE, "echo old");
    let archive = mirror.machine.path("release").join(ARCHIVE);
    let old_checksum = sha256(&fs::read(&archive).unwrap());
    assert_eq!(run(mirror.install().args(["--sha256", &old_checksum])).status, 0);
    let assert_rejected = |flags: &[&str], cause: &str| {
        let install = run(mirror.install().args(flags));
        assert!(install.status == 1 && install.text.contains(cause), "{}", install.text);
        assert_eq!(mirror.installed(), "old");
    };
    mirror.publish(ARCHIVE, "exit 127");
    assert_rejected(&[], "does not run here");
    mirror.publish(ARCHIVE, "echo new");
    assert_rejected(&["--sha256", &old_checksum], "and should be");
    assert_rejected(&["--gateway"], "does not list metainfer-gateway-linux-x64.tar.gz");
    let mut bytes = fs::read(&archive).unwrap();
    bytes[4] ^= 1;
    fs::write(&archive, bytes).unwrap();
    assert_rejected(&[], "and should be");
    fs::remove_file(&archive).unwrap();
    assert_rejected(&[], "cannot get metainfer-linux-x64.tar.gz");
}

#[test]
fn truncated_script_does_nothing() {
    let (mirror, script) = (Mirror::new(), fs::read_to_string(SCRIPT).unwrap());
    mirror.publish(ARCHIVE, "echo complete");
    let full_length = script.trim_end().len();
    let line_ends = script.match_indices('\n').map(|(end, _)| end).filter(|&end| end < full_length);
    for length in line_ends.chain(full_length - 40..=full_length) {
        let mut shell = mirror.shell();
        shell.args(["-s", "--", "--mirror", &mirror.site.url, "--bin-dir", "my bin"]);
        let mut shell = shell.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        shell.stdin.take().unwrap().write_all(&script.as_bytes()[..length]).unwrap();
        shell.wait().unwrap();
        assert_eq!(mirror.machine.path("my bin").exists(), length == full_length, "cut at {length}");
    }
}
