"""Three workers share one queue and one budget through a local Redis: `python fleet.py`."""

import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from demo_site import DemoServer, Options

WORKERS = 3
PROJECT = Path(__file__).parent
OUTPUT = PROJECT / "output"


@contextmanager
def running(*command: str, cwd: Path | str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def worker_command(number: int, redis_url: str, site_url: str) -> list[str]:
    settings = {
        # These two make a fleet. The workers then share the site's budget through Redis too.
        "SCHEDULER": "scrapy_polite.RedisScheduler",
        "REDIS_URL": redis_url,
        # Keeps a worker that is slow to start from beginning the crawl again.
        "SCHEDULER_PERSIST": "True",
        "DEMO_SITE_URL": site_url,
        "LOG_FILE": OUTPUT / f"fleet-{number}.log",
        "LOG_FILE_APPEND": "False",
        "POLITE_STORE": redis_url,
        "POLITE_REPORT_FILE": "",
        "POLITE_FAILURES_FILE": OUTPUT / f"fleet-{number}-failures.jsonl",
    }
    options = [f"--set={name}={value}" for name, value in settings.items()]
    return [sys.executable, "-m", "scrapy", "crawl", "recipes", "-O", str(items(number)), *options]


def items(number: int) -> Path:
    return OUTPUT / f"fleet-{number}.jsonl"


def main() -> int:
    if not shutil.which("redis-server"):
        sys.exit("The fleet needs redis-server. On Debian or Ubuntu: apt-get install redis-server")
    OUTPUT.mkdir(exist_ok=True)
    port, numbers, options = free_port(), range(1, WORKERS + 1), Options()
    with ExitStack() as stack:
        site = stack.enter_context(DemoServer(options))
        threading.Thread(target=site.serve_forever, daemon=True).start()
        stack.callback(site.shutdown)
        redis = ("redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "")
        stack.enter_context(running(*redis, cwd=stack.enter_context(TemporaryDirectory())))
        redis_url = f"redis://127.0.0.1:{port}/0"
        print(f"{WORKERS} workers are crawling {site.url}. Their logs are in {OUTPUT}")
        print(f"To watch: scrapy polite status --watch -s POLITE_STORE={redis_url}", flush=True)
        workers = [
            stack.enter_context(running(*worker_command(n, redis_url, site.url), cwd=PROJECT))
            for n in numbers
        ]
        for worker in workers:
            worker.wait()

    counts = [len(items(n).read_bytes().splitlines()) if items(n).exists() else 0 for n in numbers]
    print(f"Recipes by worker: {' + '.join(map(str, counts))} = {sum(counts)} of {options.recipes}")
    print(f"The demo site saw {site.site.summary()}")
    return 0 if sum(counts) >= options.recipes else 1


if __name__ == "__main__":
    sys.exit(main())
