"""Real servers on free loopback ports."""

import shutil
import signal
import socket
import subprocess

import pytest

from tests.support.workers import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def require(program, package):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH. On Debian or Ubuntu: apt-get install {package}")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    """Keeps an append-only file, so that it can be restarted with its data."""

    def __init__(self, folder):
        require("redis-server", "redis-server")
        import redis

        self._folder = folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(host="127.0.0.1", port=self.port)
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._process = subprocess.Popen(
            ["redis-server", *options, "--appendonly", "yes"],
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
