"""Real servers on free loopback ports."""

import asyncio
import shutil
import signal
import socket
import ssl
import subprocess
from datetime import datetime, timedelta, timezone

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from benchmarks.harness.site import Site
from tests.support.workers import wait_until

_reservations = []


def free_port():
    """Nothing listens on it, and until the test ends the system gives it to no other test.

    A server that is told the port can still listen there, since servers set SO_REUSEADDR too.
    """
    _reservations.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


def release_ports():
    while _reservations:
        _reservations.pop().close()


def require(program, package):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH. On Debian or Ubuntu: apt-get install {package}")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    """Keeps an append-only file, so that it can be restarted with its data."""

    def __init__(self, folder, *options):
        require("redis-server", "redis-server")
        import redis

        self._folder, self._options = folder, options
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(host="127.0.0.1", port=self.port)
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(
            [
                "redis-server",
                *options,
                "--appendonly",
                "yes",
                "--appendfsync",
                "no",
                *self._options,
            ],
            cwd=self._folder,
            stdout=subprocess.DEVNULL,
        )
        wait_until(lambda: is_listening(self.port))

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self.client.connection_pool.disconnect()
        self._process.kill()
        self._process.wait()


class Tinyproxy:
    """Asks for one login. It resolves names by itself, so give it only URLs on 127.0.0.1."""

    def __init__(self, folder, user, password):
        require("tinyproxy", "tinyproxy-bin")
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        config = folder / f"tinyproxy-{self.port}.conf"
        lines = [f"Port {self.port}", "Listen 127.0.0.1", f"BasicAuth {user} {password}"]
        config.write_text("\n".join([*lines, "Timeout 30", "MaxClients 50", ""]))
        self._process = subprocess.Popen(
            ["tinyproxy", "-d", "-c", str(config)], stdout=subprocess.DEVNULL
        )
        wait_until(lambda: is_listening(self.port))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


class TlsSite(Site):
    """A site that speaks HTTPS, with a certificate that it signed itself."""

    def __init__(self, folder):
        super().__init__()
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
        day = timedelta(days=1)
        draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        draft = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
        pem, path = serialization.Encoding.PEM, folder / "site.pem"
        path.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            + draft.sign(key, hashes.SHA256()).public_bytes(pem)
        )
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(path)

    async def _run(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._context)
        self.ports = [server.sockets[0].getsockname()[1]]
        self._listening.set()
        await self._stop.wait()
        server.close()

    async def _serve(self, reader, writer):
        try:
            await super()._serve(reader, writer)
        finally:
            writer.transport.abort()  # a TLS goodbye could outlast the loop
