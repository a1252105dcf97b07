"""`metainfer fetch` against `rclone copy`, alternating, from SeaweedFS on loopback: time and peak memory. Linux only.

micromamba create --prefix target/seaweedfs --channel conda-forge seaweedfs=4.18
micromamba create --prefix target/rclone --channel conda-forge rclone=1.73.3
python3 benches/fetch.py --binary target/release/metainfer
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import re
import secrets
import select
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from peer import run

TARGET = Path(__file__).resolve().parent.parent / "target"
SHARD_COUNT = 4


@dataclass
class Measurement:
    seconds: float
    # Until the files are on the disk, and not only in the page cache.
    synced_seconds: float
    peak_mib: float


@contextlib.contextmanager
def start_seaweedfs(weed: Path, directory: Path) -> Iterator[None]:
    """Runs the server, and points both programs at it through the environment."""
    key, secret = "bench", secrets.token_hex()
    user = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (directory / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as stack:
        ports = {flag: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for flag in flags}
    command = [str(weed), "server", "-s3", "-s3.config=users.json", "-dir=.", "-ip=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-volume.max=64", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]

    for name in [name for name in os.environ if re.search("^(AWS|RCLONE|HF)_|_PROXY$", name.upper())]:
        del os.environ[name]
    with (directory / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
    try:
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        os.environ.update(AWS_ENDPOINT_URL=endpoint, AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
        remote = {"TYPE": "s3", "PROVIDER": "SeaweedFS", "ENDPOINT": endpoint}
        remote |= {"ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret}
        os.environ.update({f"RCLONE_CONFIG_STORE_{name}": value for name, value in remote.items()}, RCLONE_CONFIG="")
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
                break
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"SeaweedFS did not start:\n{(directory / 'log').read_text()[-2000:]}")
            time.sleep(0.2)
        yield
    finally:
        server.kill()
        server.wait()
        # SeaweedFS has no flag for these socket paths.
        for flag, port in ports.items():
            Path(f"/tmp/seaweedfs-{flag.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


def compute_checksums(directory: Path) -> str:
    """What `sha256sum` prints for the shards."""
    lines = []
    for path in sorted(directory.glob("*.safetensors")):
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        lines.append(f"{digest.hexdigest()}  {path.name}\n")
    return "".join(lines)


def upload(rclone: Path, directory: Path, mib: int) -> str:
    """Stores a model of random bytes, which the server cannot compress, and returns its checksums."""
    directory.mkdir()
    generator = random.Random(mib)
    for shard in range(SHARD_COUNT):
        with (directory / f"{shard}.safetensors").open("wb") as file:
            for _ in range(mib):
                file.write(generator.randbytes((1 << 20) // SHARD_COUNT))
    run(rclone, "copy", directory, f"store:models/{mib}")
    checksums = compute_checksums(directory)
    shutil.rmtree(directory)
    return checksums


def measure(command: list[str], output: Path, expected: str) -> Measurement:
    os.sync()
    with tempfile.TemporaryFile() as log:
        start, peak_kib = time.perf_counter(), 0
        child = subprocess.Popen(command, stdout=log, stderr=log)
        pidfd = os.pidfd_open(child.pid)
        # The peak that `wait4` reports includes this interpreter's, from before the program replaced it.
        while not select.select([pidfd], [], [], 0.02)[0]:
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak_kib = int(peak[1]) if peak else peak_kib
        seconds = time.perf_counter() - start
        os.sync()
        synced_seconds = time.perf_counter() - start
        os.close(pidfd)
        if child.wait() != 0:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    if compute_checksums(output) != expected:
        sys.exit(f"{' '.join(command)} downloaded files whose checksums differ from the uploaded ones")
    shutil.rmtree(output)
    return Measurement(seconds, synced_seconds, peak_kib / 1024)


def compare(label: str, commands: tuple[list[str], list[str]], output: Path, expected: str, rounds: int) -> None:
    """Prints a row of medians. The first round warms the server, and the order alternates."""
    results: tuple[list[Measurement], list[Measurement]] = ([], [])
    for round_index in range(rounds + 1):
        for side in (round_index % 2, 1 - round_index % 2):
            results[side].append(measure(commands[side], output, expected))
    ours, theirs = results[0][1:], results[1][1:]
    ratios = [a.seconds / b.seconds for a, b in zip(ours, theirs, strict=True)]
    synced = [a.synced_seconds / b.synced_seconds for a, b in zip(ours, theirs, strict=True)]
    cells = [f"{statistics.median(sample.seconds for sample in side):.2f}" for side in (ours, theirs)]
    cells += [f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]
    cells += [f"{statistics.median(synced):.2f}"]
    cells += [f"{max(sample.peak_mib for sample in side):.0f}" for side in (ours, theirs)]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--rclone", type=Path, default=TARGET / "rclone/bin/rclone")
    parser.add_argument("--weed", type=Path, default=TARGET / "seaweedfs/bin/weed")
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 2048], help="of the whole model, in MiB")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", type=Path, help="a directory with space for three times the largest size")
    arguments = parser.parse_args()
    if min(arguments.rounds, *arguments.sizes) < 1:
        parser.error("sizes and rounds must be at least 1")
    binary, rclone, weed = (path.absolute() for path in (arguments.binary, arguments.rclone, arguments.weed))
    for program in (binary, rclone, weed):
        if not program.is_file():
            parser.error(f"{program} is missing; --help says how to install the peers")

    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch, start_seaweedfs(weed, Path(scratch)):
        output, checksum_file = Path(scratch, "out"), Path(scratch, "SHA256SUMS")
        version = run(rclone, "version").stdout.splitlines()[0]
        print(f"{version}, {len(os.sched_getaffinity(0))} cores, {SHARD_COUNT} shards\n")
        print(
            "| MiB | Checks: ours, rclone's | Ours, s | rclone, s | Time ratio | With sync | Ours, MiB | rclone, MiB |"
        )
        print("|---" * 8 + "|")
        for mib in dict.fromkeys(arguments.sizes):
            expected = upload(rclone, output, mib)
            ours = [str(binary), "fetch", f"s3://models/{mib}", "--out", str(output)]
            theirs = [str(rclone), "copy", f"store:models/{mib}", str(output)]
            # Only a shard that was uploaded in one part has an MD5 for its ETag.
            has_md5 = json.loads(run(*ours, "--json").stdout)["files"][0]["checked"] == "md5"
            shutil.rmtree(output)
            checks, flags = ("MD5, MD5", []) if has_md5 else ("size, size", ["--ignore-checksum"])
            compare(f"{mib} | {checks}", (ours, [*theirs, *flags]), output, expected, arguments.rounds)
            checksum_file.write_text(expected)
            run(rclone, "copy", checksum_file, f"store:models/{mib}")
            compare(f"{mib} | SHA-256, MD5", (ours, theirs), output, expected, arguments.rounds)


if __name__ == "__main__":
    main()
