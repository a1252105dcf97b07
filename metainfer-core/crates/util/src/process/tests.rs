use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{ChildStdout, Stdio};

use super::*;

const SCRIPT_WITH_GRANDCHILD: &str = "sleep 60 & echo ready; wait";

fn create_command(script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).stdout(Stdio::piped());
    command
}

fn wait_until_ready(child: &mut Child) -> BufReader<ChildStdout> {
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    stdout.read_line(&mut String::new()).unwrap();
    stdout
}

/// End-of-file shows that every descendant has exited.
fn read_until_all_exit(stdout: BufReader<ChildStdout>) -> String {
    let start = Instant::now();
    let output = io::read_to_string(stdout).unwrap();
    assert!(start.elapsed() < Duration::from_secs(30), "a descendant survived");
    output
}

#[test]
fn drop_runs_the_cleanup_hook_and_kills_the_group() {
    let mut child = spawn_group_leader(create_command(SCRIPT_WITH_GRANDCHILD)).unwrap();
    let stdout = wait_until_ready(&mut child);
    let (sender, receiver) = std::sync::mpsc::channel();
    drop(SupervisedChild::from_group_leader(child, Some(Box::new(move |_| sender.send(()).unwrap()))));
    receiver.try_recv().unwrap();
    read_until_all_exit(stdout);
}

#[test]
fn terminate_group_sends_sigterm_and_then_sigkill() {
    let script = "trap '' TERM; sleep 60 & trap 'echo terminated' TERM; echo ready; wait; wait";
    let mut child = spawn_group_leader(create_command(script)).unwrap();
    let stdout = wait_until_ready(&mut child);
    terminate_group(child, Duration::from_secs(1));
    assert_eq!(read_until_all_exit(stdout), "terminated\n");
}

#[test]
fn process_watchdog_kills_the_child_when_its_pipe_closes() {
    let mut supervised = SupervisedChild::with_watchdog(create_command("exec sleep 60").spawn().unwrap()).unwrap();
    let Some(KillScope::Process { watchdog: Some(watchdog) }) = &mut supervised.scope else { unreachable!() };
    drop(watchdog.stdin.take());
    assert_eq!(supervised.child.wait().unwrap().signal(), Some(9));
    assert_eq!(supervised.try_wait().unwrap().unwrap().signal(), Some(9));
}

#[test]
fn group_watchdog_ends_the_group_when_dropped() {
    let mut command = create_command(SCRIPT_WITH_GRANDCHILD);
    let mut watchdog = GroupWatchdog::spawn_for(&mut command).unwrap();
    let mut child = command.spawn().unwrap();
    let stdout = wait_until_ready(&mut child);
    assert!(!watchdog.has_group_exited());
    drop(watchdog);
    read_until_all_exit(stdout);
    assert_eq!(child.wait().unwrap().signal(), Some(15));
}

#[test]
fn output_tail_keeps_the_last_bytes() {
    let tail = OutputTail::new(4);
    tail.push(b"abc");
    tail.clone().push(b"def");
    assert_eq!(tail.to_string_lossy(), "cdef");
}
