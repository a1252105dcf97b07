"""`model.py PORT [MODE ...]`: a mock model server with startup modes, which responds with its process information."""

import ctypes
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KERNEL = b"__global__ void clear(float *out) { out[threadIdx.x] = 0.0f; }"


def compile_kernel() -> None:
    """Finds NVRTC by the same name as the engine."""
    nvrtc, program = ctypes.CDLL("libnvrtc.so"), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), KERNEL, None, 0, None, None)
    assert nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_86")) == 0


modes = sys.argv[2:]
print("loading as process", os.getpid(), flush=True)
if "compile" in modes:
    compile_kernel()
if "crash" in modes:
    sys.exit("CUDA out of memory, with the key " + Path(".metainfer/up/key").read_text())
if "slow" in modes:
    weights = []
    for _ in range(10):
        weights.append(b"w" * (6 << 20))
        time.sleep(0.5)
while "held" in modes and not Path("go").exists():
    print("waiting for the other GPUs", flush=True)
    print(time.time(), '"GET /v1/health HTTP/1.1" 503', flush=True)
    time.sleep(0.1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_json({"data": [{"id": "child"}]})

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        report = {"pid": os.getpid(), "modes": modes, "variables": dict(os.environ)}
        self.send_json({"choices": [{"message": {"content": json.dumps(report)}}]})

    def send_json(self, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
