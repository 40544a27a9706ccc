"""The loopback site, served by the test's own reactor, and so on its virtual clock."""

import asyncio
import socket
from contextlib import suppress

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.protocol import Factory, Protocol
from twisted.internet.task import deferLater

from benchmarks.harness.site import Site


class ReactorSite(Site):
    """It has the threaded site's HTTP, over Twisted's sockets, which work on either reactor."""

    def __enter__(self):
        from twisted.internet import reactor

        self.connections = {}
        factory = Factory.forProtocol(lambda: _Connection(self))
        factory.noisy = False
        self._servers = [
            reactor.listenTCP(0, factory, backlog=1024, interface="127.0.0.1")
            for _ in range(self._listeners)
        ]
        self.ports = [server.getHost().port for server in self._servers]
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.stopListening()
        for connection, serving in list(self.connections.items()):
            serving.cancel()
            connection.transport.abortConnection()

    async def serve(self, connection):
        try:
            with suppress(CancelledError):
                await self._serve(connection, connection)
        finally:
            self.connections.pop(connection, None)

    async def _sleep(self, seconds):
        from twisted.internet import reactor

        await deferLater(reactor, seconds)


class _Connection(Protocol):
    """Has those methods of asyncio's reader and writer that the site calls."""

    def __init__(self, site):
        self._site, self._received, self._is_lost = site, b"", False
        self._news = Deferred()

    def connectionMade(self):
        # The kernel's timers are real, so no packet may wait for one of them.
        self.transport.setTcpNoDelay(True)
        self._site.connections[self] = Deferred.fromCoroutine(self._site.serve(self))

    def dataReceived(self, data):
        if hasattr(socket, "TCP_QUICKACK"):
            self.transport.getHandle().setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        self._received += data
        self._tell()

    def connectionLost(self, reason):
        self._is_lost = True
        self._tell()

    async def readuntil(self, separator):
        await self._wait_for(lambda: separator in self._received)
        return await self.readexactly(self._received.index(separator) + len(separator))

    async def readexactly(self, size):
        await self._wait_for(lambda: len(self._received) >= size)
        data, self._received = self._received[:size], self._received[size:]
        return data

    def write(self, data):
        self.transport.write(data)

    def close(self):
        self.transport.loseConnection()

    def get_extra_info(self, _name):
        return self.transport.getHandle().getsockname()

    async def _wait_for(self, condition):
        while not condition():
            if self._is_lost:
                raise asyncio.IncompleteReadError(self._received, None)
            await self._news

    def _tell(self):
        news, self._news = self._news, Deferred()
        if not news.called:
            news.callback(None)
