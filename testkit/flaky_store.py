"""A proxy in front of the test S3 server that injects faults."""

import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class FlakyStore(ThreadingHTTPServer):
    """`fault(method, path)` returns None, "throttle", "stall", "drop" or "truncate" (half of the body is sent)."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream_port = port
        self.fault = lambda method, path: None
        self.served = []  # (method, path) of each request that was forwarded
        self.faults = []  # those that were injected
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward_request(self):
        self.close_connection = True
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault:
            self.server.faults.append(fault)
        if fault == "stall":
            self.server.closing.wait(60)
        if fault in ("stall", "drop"):
            return
        status = 503
        headers = {"Content-Length": len(SLOW_DOWN)}
        response_body = SLOW_DOWN
        if fault != "throttle":
            upstream = HTTPConnection("127.0.0.1", self.server.upstream_port)
            upstream.request(
                self.command, self.path, body, {name: value for name, value in self.headers.items() if name != "Expect"}
            )
            response = upstream.getresponse()
            status = response.status
            headers = dict(response.headers)
            response_body = response.read()
            upstream.close()
            self.server.served.append((self.command, self.path))
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in {**headers, "Connection": "close"}.items():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(response_body[: len(response_body) // 2] if fault == "truncate" else response_body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *_):
        pass
