"""The site's HTTP front."""

from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import TCPServer, ThreadingMixIn

from demo_site.site import Options, Site


class DemoServer(ThreadingMixIn, TCPServer):
    """Listens on loopback from the moment it is made; `serve_forever` starts answering."""

    # HTTPServer itself looks up the machine's name when it binds, which can take seconds.
    allow_reuse_address = HTTPServer.allow_reuse_address
    daemon_threads = True
    # With the default of 5, a burst would be slowed by the kernel and never seen by the site.
    request_queue_size = 128

    def __init__(self, options: Options, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.site = Site(options)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"


class _Handler(BaseHTTPRequestHandler):
    server: DemoServer
    protocol_version = "HTTP/1.1"
    # Headers and body are two writes, and Nagle's algorithm would put 40 ms between them.
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may hang up at any time.
            super().handle()

    def do_GET(self) -> None:
        reply = self.server.site.answer(self.path)
        body = reply.body.encode()
        self.send_response(reply.status)
        self.send_header("Content-Type", f"{reply.content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Keep access lines out of the crawl's log."""
