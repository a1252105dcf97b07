"""Rented GPUs, on loopback: a mock object store, and a real sshd."""

import getpass
import hashlib
import os
import socket
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import BODY, HELLO, SHORT, TINY, assert_raises, wait_until

import metainfer

SSHD = Path("/usr/sbin/sshd")


@pytest.fixture
def store():
    """Serves the tiny model as the prefix `m` of the S3 bucket `b`, with its SHA256SUMS."""
    files = {file.name: file.read_bytes() for file in TINY.iterdir()}
    checksums = (f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    files["SHA256SUMS"] = "".join(checksums).encode()
    entry = "<Contents><Key>m/{}</Key><Size>{}</Size><ETag>x</ETag></Contents>"
    entries = "".join(entry.format(name, len(content)) for name, content in files.items())
    listing = f"<ListBucketResult><IsTruncated>false</IsTruncated>{entries}</ListBucketResult>".encode()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = files.get(self.path.partition("?")[0].removeprefix("/b/m/"), listing)
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield {"endpoint": f"http://127.0.0.1:{server.server_port}", "region": "r", "key_id": "id", "secret": "s"}
        server.shutdown()


@pytest.fixture
def ssh_command(tmp_path):
    """The SSH command of a local sshd, which accepts the key `user` in `tmp_path`."""
    if not SSHD.exists():
        assert "CI" not in os.environ, "install openssh-server"
        pytest.skip("there is no sshd")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with suppress(OSError):  # Only root needs it, and only root can create it.
        os.mkdir("/run/sshd")
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        port = listener.getsockname()[1]
    settings = {"ListenAddress": f"127.0.0.1:{port}", "AuthorizedKeysFile": tmp_path / "user.pub", "StrictModes": "no"}
    options = [f"-o{name}={value}" for name, value in (settings | {"PidFile": "none", "UsePAM": "yes"}).items()]
    command = [SSHD, "-D", "-e", "-f", os.devnull, "-h", tmp_path / "host", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as sshd:
        try:
            assert any(b"listening" in line for line in sshd.stderr)
            yield f"ssh -p {port} {getpass.getuser()}@127.0.0.1"
        finally:
            sshd.kill()


def test_model_is_fetched_from_object_store_and_loads(store, tmp_path):
    events = []
    fetched = metainfer.fetch("s3://b/m", out=tmp_path / "模型", s3=store, on_progress=events.append)
    assert {file.checked for file in fetched.files if file.name != "SHA256SUMS"} == {"sha256"}
    assert (fetched.path / "model.safetensors").read_bytes() == (TINY / "model.safetensors").read_bytes()
    assert events[-1].data["done"] == fetched.bytes
    assert metainfer.Engine("s3://b/m", s3=store, hub_cache=tmp_path / "cache").chat(HELLO, **SHORT).text
    with assert_raises(metainfer.InvalidRequestError, "folder_occupied", 400):
        metainfer.fetch("s3://b/m", out=tmp_path, s3=store)


def test_up_starts_the_package_as_a_server_and_is_idempotent(tmp_path):
    options = {"dir": tmp_path, "port": 0, "threads": 1, "allow_cpu": True}
    try:
        started = metainfer.up(TINY, **options)
        assert metainfer.Client(started.url, api_key=started.key_file.read_text()).chat(BODY)["choices"]
        again = metainfer.up(TINY, **options)
        assert (started.outcome, again.outcome, again.pid) == ("started", "unchanged", started.pid)
    finally:
        stopped = metainfer.down(dir=tmp_path)
    assert (stopped, metainfer.down(dir=tmp_path)) == (started.pid, None)
    with assert_raises(metainfer.CloudError, "up_failed", 500, "步骤"):
        metainfer.up(tmp_path / "nothing", **options)


def test_tunnel_forwards_to_server_until_closed(engine, ssh_command, tmp_path):
    with engine.serve(port=0) as server:
        with metainfer.Tunnel(ssh_command, key=tmp_path / "user", port=0, remote_port=server.port) as tunnel:
            assert tunnel.state().state == "up" and metainfer.Client(tunnel.url).health()["ready"]
        socket.create_server(("127.0.0.1", tunnel.port)).close()
    with assert_raises(metainfer.CloudError, "login_refused", 403):
        metainfer.Tunnel(ssh_command, key=tmp_path / "host", port=0)


def test_nomad_adopts_a_machine_and_stops_it(ssh_command, nomad_config, tmp_path):
    try:
        with metainfer.Nomad(nomad_config) as nomad:
            assert nomad.dry_run("go", line=ssh_command) and nomad.report().url is None
            report = nomad.go(ssh_command)
            assert (report.status, report.holds_tunnel) == ("serving", True), report
            assert metainfer.Client.from_endpoint_file(tmp_path / "inference-endpoint.json").chat(BODY)["choices"]

            events = []
            running = threading.Thread(target=lambda: nomad.run(on_progress=events.append))
            running.start()
            wait_until(lambda: any(event.data["status"] == "serving" for event in events))
            report = nomad.off()
            assert (report.status, report.problem, metainfer.down(dir=tmp_path / "up")) == ("off", None, None)
        running.join()
    finally:
        metainfer.down(dir=tmp_path / "up")
