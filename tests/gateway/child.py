"""`child.py PORT [--worker | --tls PEM]`: a model server that responds with facts about its own process."""

import json
import os
import ssl
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

# As vLLM has workers. This one ignores SIGTERM, and ends by itself in case a test fails to end it.
worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 120"]) if "--worker" in sys.argv else None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.respond(200 if self.path == "/v1/models" else 404, {"data": [{"id": "/models/child"}]})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if body["messages"][0]["content"] == "crash":
            print("CUDA out of memory", file=sys.stderr, flush=True)
            os._exit(9)
        facts = {
            "pids": [os.getpid(), worker and worker.pid],
            "arguments": sys.argv[2:],
            "directory": os.getcwd(),
            "variables": [name for name in os.environ if name.endswith(("_KEY", "_TOKEN", "_PASSWORD"))],
            "stop_token_ids": body.get("stop_token_ids"),
        }
        self.respond(200, {"choices": [{"message": {"content": json.dumps(facts)}}]})

    def respond(self, status: int, document: Any) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
if "--tls" in sys.argv:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(sys.argv[3])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
