"""A scriptable HTTP site on loopback that records every request it receives."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic
from urllib.parse import urlsplit


@dataclass
class Hit:
    """One request as the site saw it. Times are on the machine's monotonic clock."""

    host: str
    path: str
    start: float
    headers: dict[str, str] = field(default_factory=dict)
    port: int = 0
    end: float = 0.0
    status: int = 0
    body: bytes = b""
    query: str = ""


@dataclass
class Reply:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    latency: float = 0.0
    body: str | bytes = "ok"
    body_takes: float = 0.0  # from the headers to the body's last byte
    hang_up: bool = False
    cut_short: bool = False  # the connection closes before the body is whole


class Site:
    """Serves every ``*.test`` host. Its extra ports act as forward proxies to itself."""

    def __init__(
        self, behave: Callable[[Hit], Reply] = lambda _: Reply(), proxies: int = 0
    ) -> None:
        self.hits: list[Hit] = []
        self.ports: list[int] = []
        self.behave = behave
        self._listeners = 1 + proxies
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self) -> Site:
        self._thread.start()
        self._listening.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(5)

    def url(self, host: str, path: str) -> str:
        return f"http://{host}.test:{self.ports[0]}{path}"

    def pages(self, host: str, count: int) -> list[str]:
        return [self.url(host, f"/page/{n}") for n in range(count)]

    def paths(self) -> list[str]:
        return [hit.path for hit in self.hits]

    def gaps(self, host: str | None = None) -> list[float]:
        starts = [hit.start for hit in self.hits if host in (None, hit.host)]
        return [later - earlier for earlier, later in pairwise(starts)]

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._stop = asyncio.Event()
        servers = [
            await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
            for _ in range(self._listeners)
        ]
        self.ports = [server.sockets[0].getsockname()[1] for server in servers]
        self._listening.set()
        await self._stop.wait()
        for server in servers:
            server.close()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        port = writer.get_extra_info("sockname")[1]
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            while True:
                hit = _parse(await reader.readuntil(b"\r\n\r\n"), port)
                hit.body = await reader.readexactly(int(hit.headers.get("content-length", 0)))
                self.hits.append(hit)
                reply = self.behave(hit)
                if reply.latency:
                    await self._sleep(reply.latency)
                hit.end = monotonic()
                if reply.hang_up:
                    break
                hit.status = reply.status
                data = _render(reply)[: -1 if reply.cut_short else None]
                if reply.body_takes:
                    writer.write(data[:-1])
                    await self._sleep(reply.body_takes)
                    data, hit.end = data[-1:], monotonic()
                writer.write(data)
                if reply.cut_short or reply.headers.get("Connection") == "close":
                    break
        writer.close()


def _parse(head: bytes, port: int) -> Hit:
    request_line, *lines = head.decode("latin-1").strip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
    host = headers["host"].partition(":")[0].removesuffix(".test")
    url = urlsplit(request_line.split()[1])
    return Hit(host, url.path, monotonic(), headers, port, query=url.query)


def _render(reply: Reply) -> bytes:
    body = reply.body.encode() if isinstance(reply.body, str) else reply.body
    headers = {
        "Content-Type": "text/plain; charset=utf-8",
        "Content-Length": len(body),
        **reply.headers,
    }
    lines = [f"HTTP/1.1 {reply.status} -", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body
