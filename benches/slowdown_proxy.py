"""A proxy that multiplies the latency of the server at HOST:PORT by FACTOR, to produce a known speedup.

Usage: slowdown_proxy.py HOST:PORT FACTOR OWN_PORT
"""

import sys
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

UPSTREAM, FACTOR, PORT = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])


class Proxy(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def forward(self) -> None:
        start, upstream = time.perf_counter(), HTTPConnection(UPSTREAM)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        upstream.request(self.command, self.path, body, {"Content-Type": "application/json"})
        response = upstream.getresponse()
        self.send_response(response.status)
        self.end_headers()
        for line in response:
            if line.startswith(b"data: [DONE]"):
                time.sleep((FACTOR - 1) * (time.perf_counter() - start))
            self.wfile.write(line)

    do_GET = do_POST = forward


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", PORT), Proxy).serve_forever()
