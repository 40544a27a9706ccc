"""Real Redis and nginx servers, each on a free loopback port while its ``with`` block runs."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from benchmarks.harness.crawl import Settings, wait_until
from benchmarks.harness.site import Hit

_NGINX_OPENING = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;"""
_NGINX_CONF = (
    _NGINX_OPENING
    + """
    log_format hits '$msec $status $uri';
    access_log hits.log hits;
    limit_req_zone $binary_remote_addr zone=clients:1m rate={rate}r/s;
    limit_req_status 429;
    server {{
        listen 127.0.0.1:{port};
        location / {{
            limit_req zone=clients burst={burst} nodelay;
            root .; try_files /ok.txt =404;
        }}
    }}
}}
"""
)
_PROXY_CONF = (
    _NGINX_OPENING
    + """
    access_log off;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://127.0.0.1:{behind}; }} }}
}}
"""
)
_NGINX = ["nginx", "-c", "nginx.conf", "-e", "stderr", "-p"]


class Missing(Exception):
    """A measurement needs something that this machine does not have."""


@dataclass
class Redis:
    port: int
    process: subprocess.Popen[bytes]
    client: Any
    folder: Path
    options: tuple[str, ...]

    @property
    def settings(self) -> Settings:
        return {"REDIS_URL": f"redis://127.0.0.1:{self.port}/0"}

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)


@dataclass
class Nginx:
    port: int
    log: Path

    @property
    def hits(self) -> list[Hit]:
        rows = (line.split() for line in self.log.read_text().splitlines())
        return [Hit("a", path, float(at), end=float(at), status=int(s)) for at, s, path in rows]


def redis(parent: Path, *options: str) -> AbstractContextManager[Redis]:
    """With an append-only file, as a fleet should have it, unless *options* say otherwise."""
    return _redis(_free_port(), Path(mkdtemp(dir=parent)), options)


def restarted(server: Redis) -> AbstractContextManager[Redis]:
    """Kills the server, and starts another on its port and from its files."""
    server.process.kill()
    server.process.wait()
    return _redis(server.port, server.folder, server.options)


@contextmanager
def _redis(port: int, folder: Path, options: tuple[str, ...]) -> Iterator[Redis]:
    try:
        from redis import Redis as Client
    except ImportError:
        raise Missing("scrapy-polite[redis] is not installed") from None

    usual = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--appendonly", "yes"]
    with (
        _serving(["redis-server", *usual, *options], port, folder) as process,
        Client(host="127.0.0.1", port=port) as client,
    ):
        yield Redis(port, process, client, folder, options)


@contextmanager
def nginx(parent: Path, rate: int, burst: int) -> Iterator[Nginx]:
    """Serves any path behind ``limit_req``, which refuses without saying what its limit is."""
    port, folder = _free_port(), Path(mkdtemp(dir=parent))
    (folder / "ok.txt").write_text("ok")
    (folder / "nginx.conf").write_text(_NGINX_CONF.format(port=port, rate=rate, burst=burst))
    with _serving([*_NGINX, str(folder)], port, folder):
        yield Nginx(port, folder / "hits.log")


@contextmanager
def gunicorn_behind_nginx(parent: Path, workers: int) -> Iterator[int]:
    """Serves `application.py` with sync workers, and yields nginx's port."""
    if find_spec("gunicorn") is None:
        raise Missing("gunicorn is not installed")
    behind, folder = _free_port(), Path(mkdtemp(dir=parent))
    options = [f"--workers={workers}", f"--bind=127.0.0.1:{behind}", "--log-level=warning"]
    application = [f"--pythonpath={Path(__file__).parents[2]}", "benchmarks.harness.application"]
    with _serving([sys.executable, "-m", "gunicorn", *options, *application], behind, folder):
        port = _free_port()
        (folder / "nginx.conf").write_text(_PROXY_CONF.format(port=port, behind=behind))
        with _serving([*_NGINX, str(folder)], port, folder):
            yield port


@contextmanager
def _serving(command: list[str], port: int, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    if not shutil.which(command[0]):
        raise Missing(f"{command[0]} is not on PATH")
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            if not wait_until(lambda: _is_listening(port), 30):
                raise RuntimeError(f"{command[0]} did not start")
            yield process
        finally:
            if process.returncode is None:  # or else its id may be another's by now
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
