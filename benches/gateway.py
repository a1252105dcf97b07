"""Compares the gateway with nginx in front of a mock model: added latency, and memory with open streams.

    cargo build --profile gateway --no-default-features --features cli
    python3 benches/gateway.py --binary target/gateway/metainfer

It needs Linux and nginx, and exits with 1 if the gateway misses a target.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import random
import resource
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

MAX_RATIO, MAX_RSS_MIB = 1.5, 100
TOKEN_COUNT = 32
LAST_CHUNK = b"\r\n0\r\n\r\n"
PROMPT = "Why is the sky blue? " * 50

# Configured for streaming: no buffering or logging, and upstream keep-alive.
NGINX = """
daemon off; worker_processes auto; pid nginx.pid; error_log stderr error;
events {{ worker_connections 1024; }}
http {{
    access_log off; keepalive_requests 1000000;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream model {{ server 127.0.0.1:{upstream}; keepalive 256; keepalive_requests 1000000; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        }}
    }}
}}
"""


def encode_chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def format_completion(kind: str, part: str, text: str) -> str:
    choice = {"index": 0, part: {"content": text}, "logprobs": None, "finish_reason": None}
    return json.dumps({"id": "chatcmpl-1", "object": kind, "created": 1, "model": "/models/m", "choices": [choice]})


TIMESTAMP = "T" * 19
TOKEN = encode_chunk(format_completion("chat.completion.chunk", "delta", f"@{TIMESTAMP}")).replace(
    TIMESTAMP.encode(), b"%019d"
)
COMPLETION = format_completion("chat.completion", "message", PROMPT).encode()
MODEL_LIST = json.dumps({"data": [{"id": "/models/m"}]}).encode()
OK = b"HTTP/1.1 200 OK\r\ncontent-type: "


async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """The mock model. Each token holds its send time, and `user` is the delay between tokens in seconds."""
    with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            length = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            request = json.loads(await reader.readexactly(length) or "{}")
            if not request.get("stream"):
                body = COMPLETION if request else MODEL_LIST
                writer.write(OK + b"application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
                continue
            writer.write(OK + b"text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
            delay = float(request["user"])
            for _ in range(request["max_tokens"]):
                writer.write(TOKEN % time.monotonic_ns())
                if delay:
                    await asyncio.sleep(delay)
                    await writer.drain()
            writer.write(encode_chunk("[DONE]") + b"0\r\n\r\n")


def serve_model(listener: socket.socket) -> None:
    async def serve() -> None:
        await (await asyncio.start_server(handle_connection, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def start_process(command: list[str]) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def connect(port: int) -> socket.socket:
    deadline = time.monotonic() + 30
    while True:
        try:
            connection = socket.create_connection(("127.0.0.1", port), timeout=60)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection


def build_request(**fields: Any) -> bytes:
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": PROMPT}]} | fields).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)


def receive(connection: socket.socket, is_complete: Callable[[bytes], bool]) -> list[tuple[int, bytes]]:
    """Returns each chunk of a response with its arrival time."""
    chunks: list[tuple[int, bytes]] = []
    text = b""
    while not is_complete(text):
        chunk = connection.recv(1 << 16)
        chunks.append((time.monotonic_ns(), chunk))
        text += chunk
        if not chunk or not text.startswith(b"HTTP/1.1 200") or b'"error"' in chunk:
            sys.exit(f"a request failed: {text[-400:]!r}")
    return chunks


UNARY, BURST = build_request(), build_request(stream=True, max_tokens=TOKEN_COUNT, user="0")
PACED = build_request(stream=True, max_tokens=4, user="0.001")


def sample_latency(connection: socket.socket) -> dict[str, int]:
    """Returns each latency metric in nanoseconds."""

    def send(request: bytes, terminator: bytes) -> tuple[int, list[tuple[int, bytes]]]:
        start = time.monotonic_ns()
        connection.sendall(request)
        return start, receive(connection, lambda text: text.endswith(terminator))

    start, chunks = send(UNARY, b"}]}")
    times = {"full response": chunks[-1][0] - start}
    start, chunks = send(PACED, LAST_CHUNK)
    tokens = [(timestamp, chunk) for timestamp, chunk in chunks if b"@" in chunk]
    times["first token"] = tokens[0][0] - start
    times["later token"] = tokens[-1][0] - int(tokens[-1][1].rpartition(b"@")[2][:19])
    start, chunks = send(BURST, LAST_CHUNK)
    assert sum(chunk.count(b"@") for _, chunk in chunks) == TOKEN_COUNT
    times[f"{TOKEN_COUNT} tokens at once"] = chunks[-1][0] - start
    return times


def measure_latency(ports: dict[str, int], rounds: int) -> dict[str, dict[str, float]]:
    """Medians in microseconds. The order is shuffled each round, so that drift affects all targets equally."""
    connections = {name: connect(port) for name, port in ports.items()}
    samples: dict[str, list[dict[str, int]]] = {name: [] for name in ports}
    rng, warm_up = random.Random(0), rounds // 10
    for _ in range(warm_up + rounds):
        for name in rng.sample(list(ports), len(ports)):
            samples[name].append(sample_latency(connections[name]))
    for connection in connections.values():
        connection.close()
    table = {}
    for metric in samples["direct"][0]:
        direct, nginx, gateway = (
            statistics.median(times[metric] for times in samples[name][warm_up:]) / 1000
            for name in ("direct", "nginx", "gateway")
        )
        table[metric] = {"direct_us": direct, "nginx_adds_us": nginx - direct, "gateway_adds_us": gateway - direct}
    return table


def measure_peak_rss_mib(pid: int, port: int, streams: int) -> float:
    """Opens `streams` concurrent streams at five tokens/s, each of which must complete."""
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(port)) for _ in range(streams)]
        for connection in connections:
            connection.sendall(build_request(stream=True, max_tokens=50, user="0.2"))
        starts = [receive(connection, lambda text: b"@" in text) for connection in connections]
        if time.monotonic_ns() - starts[0][0][0] > 8e9:
            sys.exit("the first stream may have ended before the last began")
        for connection in connections:
            text = b""
            while not text.endswith(LAST_CHUNK) and (chunk := connection.recv(1 << 16)):
                text += chunk
            assert b"data: [DONE]" in text, text[-400:]
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, required=True, help="the metainfer command")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--streams", type=int, default=1000)
    arguments = parser.parse_args()
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or sys.exit("nginx is not installed")
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ports = {"direct": listener.getsockname()[1], "nginx": find_free_port(), "gateway": find_free_port()}
    multiprocessing.get_context("fork").Process(target=serve_model, args=(listener,), daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        gateway_config, nginx_config = Path(directory, "metainfer.toml"), Path(directory, "nginx.conf")
        gateway_config.write_text(f'[models.m]\nurl = "http://127.0.0.1:{ports["direct"]}"\n')
        nginx_config.write_text(NGINX.format(upstream=ports["direct"], port=ports["nginx"]))
        serve = [
            str(arguments.binary.resolve()),
            "serve",
            "--config",
            str(gateway_config),
            "--port",
            str(ports["gateway"]),
        ]
        with (
            start_process(serve) as gateway,
            start_process([nginx, "-p", directory, "-c", str(nginx_config), "-e", "stderr"]),
        ):
            table = measure_latency(ports, arguments.rounds)
            rss = measure_peak_rss_mib(gateway.pid, ports["gateway"], arguments.streams)

    print("| Median, µs | Direct | nginx adds | Gateway adds | Ratio |\n|---|---|---|---|---|")
    missed = [] if rss < MAX_RSS_MIB else ["memory"]
    for metric, row in table.items():
        direct, nginx_us, gateway_us = row.values()
        ratio = f"{gateway_us / nginx_us:.2f}" if nginx_us > 0 else "none"
        print(f"| {metric} | {direct:.0f} | {nginx_us:.0f} | {gateway_us:.0f} | {ratio} |")
        if gateway_us > MAX_RATIO * max(nginx_us, 0):
            missed.append(metric)
    print(f"\nPeak resident memory with {arguments.streams} open streams: {rss:.1f} MiB")
    if missed:
        sys.exit(f"over {MAX_RATIO}x nginx or {MAX_RSS_MIB} MiB: {', '.join(missed)}")


if __name__ == "__main__":
    main()
