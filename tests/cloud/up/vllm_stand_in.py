"""Stands in for `vllm serve`. It rejects the arguments and requests that vLLM 0.36 rejects, of those the tests use."""

import argparse
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CONTEXT_MIB = 500

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("subcommand", choices=["serve"])
parser.add_argument("model")
parser.add_argument("--host")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
parser.add_argument("--max-model-len", type=int)
parser.add_argument("--max-num-seqs", type=int, default=1024)
parser.add_argument("--gpu-memory-utilization", type=float, default=0.92)
parser.add_argument("--enable-auto-tool-choice", action=argparse.BooleanOptionalAction, default=False)
parser.add_argument("--tool-call-parser", choices=["hermes", "qwen3_coder", "qwen3_xml"])
parser.add_argument("--reasoning-parser", choices=["qwen3"])
parser.add_argument("--enable-lora", action=argparse.BooleanOptionalAction, default=False)
parser.add_argument("--lora-modules", nargs="+", default=[])
args = parser.parse_args()

if args.enable_auto_tool_choice and not args.tool_call_parser:
    sys.exit("Error: --enable-auto-tool-choice requires --tool-call-parser")
if not 0 < args.gpu_memory_utilization <= 1:
    sys.exit("gpu_memory_utilization must be greater than 0 and at most 1")
config_file = Path(args.model, "config.json")
if config_file.exists() and "linear_attention" in config_file.read_text() and args.max_num_seqs > 345:
    sys.exit("max_num_seqs exceeds available Mamba cache blocks")
visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
if gpus := os.environ.get("STAND_IN_CARDS"):
    if args.tensor_parallel_size > len(visible_devices.split(",")):
        sys.exit("World size is larger than the number of available GPUs")
    for uuid in visible_devices.split(",")[: args.tensor_parallel_size]:
        total_mib, free_mib = map(int, gpus.split(";")[int(uuid[-1])].split(",")[1:3])
        if free_mib - CONTEXT_MIB < total_mib * args.gpu_memory_utilization:
            sys.exit("Free memory on device on startup is less than desired GPU memory utilization")
model_names = [args.model, *(module.split("=")[0] for module in args.lora_modules)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        models = [{"id": name, "owned_by": "vllm"} for name in model_names]
        self.send_json(200 if self.path == "/v1/models" else 404, {"data": models})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if body.get("tools") and not args.enable_auto_tool_choice:
            self.send_json(400, {"error": {"message": '"auto" tool choice requires --enable-auto-tool-choice'}})
        elif len(body.get("stop", [])) > int(os.environ.get("VLLM_MAX_STOP_STRINGS", "4")):
            self.send_json(400, {"error": {"message": "Too many stop strings"}})
        else:
            report = {**vars(args), "visible_devices": visible_devices, "request": body}
            self.send_json(200, {"choices": [{"message": {"content": json.dumps(report)}}]})

    def send_json(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer((args.host, args.port), Handler).serve_forever()
