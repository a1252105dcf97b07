//! The library API for supervised port forwarding.

use std::sync::mpsc::{Receiver, channel};

use super::*;
use crate::loopback::reserve_port;

fn open_tunnel(ssh: &Ssh, port: u16) -> (Tunnel, Receiver<TunnelState>) {
    let mut options = TunnelOptions::default();
    options.listen.set_port(port);
    options.remote_port = start_greeter();
    let (sender, states) = channel();
    (ssh.tunnel(&options, move |state| _ = sender.send(state.clone())).unwrap(), states)
}

fn wait_for_state(states: &Receiver<TunnelState>, text: &str) {
    while !serde_json::to_string(&states.recv_timeout(DEFAULT_TIMEOUT).expect(text)).unwrap().contains(text) {}
}

#[test]
fn retries_connection_and_login_and_cleans_up_on_drop() {
    let Some((mut sshd, host_keys)) = start_sshd() else { return };
    let (stop, reserved) = (StopFlag::default(), reserve_port());
    sshd.kill();
    let (tunnel, states) = open_tunnel(&sshd.client(host_keys.path()), reserved.local_addr().unwrap().port());
    wait_for_state(&states, r#"{"state":"down","reason":"cannot reach"#);
    assert_contains(tunnel.wait_until_up(Duration::ZERO, &stop).unwrap_err(), "Connection refused");
    sshd.start();
    tunnel.wait_until_up(DEFAULT_TIMEOUT, &stop).unwrap();
    let address = tunnel.local_addr();
    assert!(is_reachable(address));

    let password = sshd.password().to_owned();
    sshd.set_password("not yet set");
    sshd.signal_connections(Signal::KILL);
    wait_for_state(&states, "refused the login");
    sshd.set_password(&password);
    wait_for_state(&states, r#"{"state":"up"}"#);
    assert!(is_reachable(address) && ssh_client_pids(&sshd).len() == 1);

    drop(tunnel);
    assert!(ssh_client_pids(&sshd).is_empty() && TcpStream::connect(address).is_err());
}

#[test]
fn keepalives_detect_unresponsive_connection() {
    let Some((sshd, host_keys)) = start_sshd() else { return };
    let reserved = reserve_port();
    let (tunnel, states) = open_tunnel(&sshd.client(host_keys.path()), reserved.local_addr().unwrap().port());
    wait_for_state(&states, r#""up""#);
    sshd.signal_connections(Signal::STOP);
    wait_for_state(&states, "not responding");
    wait_for_state(&states, r#""up""#);
    assert!(is_reachable(tunnel.local_addr()));
}

#[test]
fn rejected_first_login_is_not_retried() {
    let Some((mut sshd, host_keys)) = start_sshd() else { return };
    let ssh = sshd.client(host_keys.path());
    sshd.set_password("another");
    let (tunnel, states) = open_tunnel(&ssh, 0);
    assert_ne!(tunnel.local_addr().port(), 0);
    assert!(matches!(tunnel.wait(&StopFlag::default()), Err(SshError::LoginRefused { .. })));
    assert!(matches!(states.iter().collect::<Vec<_>>()[..], [TunnelState::Failed { .. }]));
    assert_eq!(sshd.log().matches("Failed password").count(), 1);
}
