"""The report and the metrics over HTTP. A request chooses among four fixed answers, and nothing else."""

import contextlib
import ipaddress
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from passport.model.errors import PassportError, UsageError, one_line
from passport.report.metrics import Snapshot
from passport.report.page import as_json, render

_TEXT, _HTML = "text/plain; charset=utf-8", "text/html; charset=utf-8"
_RENEW_S = 3600  # results grow old, and devices stale, while the store stays as it is


class _Latest:
    """What `make` gave for the store's present version."""

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._kept: tuple[str, Any] = ("", None)

    def get(self, version: str) -> Any:
        with self._lock:
            if self._kept[0] != version:
                self._kept = version, self._make(version)
            return self._kept[1]


class Server(ThreadingHTTPServer):
    def __init__(
        self,
        listen: str,
        version: Callable[[], str],
        page: Callable[[], dict[str, Any]],
        snapshot: Callable[[], Snapshot],
    ) -> None:
        """`listen` is HOST:PORT, or a port on loopback."""
        host, _, port = listen.rpartition(":")
        host = host.strip("[]") or "127.0.0.1"
        if not port.isdecimal() or int(port) > 65535:
            raise UsageError(f"{listen!r} is not an address to listen on: give PORT or HOST:PORT")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, int(port)), _Handler)
        except OSError as error:
            raise PassportError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        self._store_version = version
        self.data = _Latest(lambda current: page() | {"version": current})
        self.page = _Latest(lambda current: render(self.data.get(current)))
        self.snapshot = _Latest(lambda current: snapshot())

    def version(self) -> str:
        return f"{self._store_version()}-{time.time() // _RENEW_S:.0f}"

    @property
    def url(self) -> str:
        host, port = str(self.server_address[0]), self.server_address[1]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        try:
            status, kind, body = self._answer(path)
        except Exception as error:  # Prometheus then counts the target as down, which is the truth
            status, kind, body = 503, _TEXT, one_line(error).encode()
            if path == "/":  # a page without data, which keeps asking for it
                kind, body = _HTML, render({"version": "", "error": one_line(error)})
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            headers = {"Content-Type": kind, "Content-Length": str(len(body)), "Cache-Control": "no-store"}
            for name, value in (headers | {"X-Content-Type-Options": "nosniff"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        server = self.server
        # Or any web page could read it, by pointing a name of its own at this machine.
        asked_for = urlsplit("//" + self.headers.get("Host", "localhost")).hostname
        if _is_loopback(str(server.server_address[0])) and not _is_loopback(asked_for):
            return 403, _TEXT, b"It listens on loopback, and answers only to localhost. See --listen.\n"
        if path == "/":
            return 200, _HTML, server.page.get(server.version())
        if path == "/data":
            return 200, "application/json", as_json(server.data.get(server.version())).encode()
        if path == "/metrics":
            return (
                200,
                "text/plain; version=0.0.4; charset=utf-8",
                server.snapshot.get(server.version()).text(),
            )
        if path == "/version":
            return 200, _TEXT, server.version().encode()
        return 404, _TEXT, b"There are / and /metrics.\n"

    def log_message(self, format: str, *arguments: Any) -> None:
        """A line for each scrape would only fill the log."""
