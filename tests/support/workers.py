"""Real ``scrapy runspider`` processes: for signals, fleets and crawls with no reactor."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.support.crawls import PAIR, QUIET

ROOT = Path(__file__).parents[2]
# Real seconds. Only a hang takes this long, however busy the machine is.
TIME_LIMIT = 300


def wait_until(condition):
    deadline = time.perf_counter() + TIME_LIMIT
    while not condition():
        assert time.perf_counter() < deadline, "the condition never came true"
        time.sleep(0.01)


class Worker:
    def __init__(self, folder, requests, settings):
        folder.mkdir()
        self._events, self._log = folder / "events.jsonl", folder / "log.txt"
        self._events.touch()
        base = {
            **QUIET,
            **({} if "ADDONS" in settings else {"DOWNLOADER_MIDDLEWARES": PAIR}),
        }
        job = {"requests": requests, "settings": {**base, **settings}, "events": str(self._events)}
        (folder / "job.json").write_text(json.dumps(job, default=str))
        # The reactor is chosen before the spider's own settings are read.
        early = [f"-s{k}={v}" for k, v in settings.items() if k.startswith(("TWISTED_", "FORCE_"))]
        spider = str(Path(__file__).with_name("worker_spider.py"))
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "scrapy", "runspider", spider, *early],
                cwd=folder,
                env={**os.environ, "WORKER_JOB": str(folder / "job.json"), "PYTHONPATH": str(ROOT)},
                stdout=log,
                stderr=log,
            )

    def finish(self):
        self.process.wait(TIME_LIMIT)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def events(self, kind):
        whole_lines = self._events.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, whole_lines) if event["event"] == kind]

    @property
    def pages(self):
        return [event["url"] for event in self.events("page")]

    @property
    def summary(self):
        assert self.events("closed"), self.log[-3000:]
        return self.events("closed")[0]

    @property
    def log(self):
        return self._log.read_text()
