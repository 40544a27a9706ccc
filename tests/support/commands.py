"""Runs a `scrapy` command line in a project's folder: in a process of its own, or in this one."""

import logging
import os
import subprocess
import sys
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib import invalidate_caches
from io import StringIO
from linecache import clearcache

import pytest
from pytest_twisted import blockon
from scrapy import cmdline
from scrapy.crawler import CrawlerRunner

from scrapy_polite.stores.memory import budgets_of_the_process
from tests.support import crawls
from tests.support.workers import ROOT, TIME_LIMIT


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str  # with the log


def in_own_process(folder, *arguments):
    run = subprocess.run(
        [sys.executable, "-m", "scrapy", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    return Result(run.returncode, run.stdout, run.stderr)


def in_this_process(folder, *arguments):
    """Scrapy reads the command line and the project as ever, and crawls on the test's clock."""
    with (
        _as_a_new_process(folder),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
        pytest.raises(SystemExit) as ended,
    ):
        cmdline.execute(["scrapy", *arguments])
    return Result(ended.value.code, stdout.getvalue(), stderr.getvalue())


@contextmanager
def _as_a_new_process(folder):
    """Each command imports the project afresh, and leaves nothing of it behind."""
    imported, level = set(sys.modules), logging.root.level
    handlers = list(logging.root.handlers)
    budgets_of_the_process.cache_clear()
    invalidate_caches()
    clearcache()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Scrapy's template and its libraries cause some
        patch.chdir(folder)
        patch.setattr(sys, "path", [str(folder), *sys.path])
        # A file that is rewritten within a second could otherwise be run from its old bytecode.
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setattr(cmdline, "AsyncCrawlerProcess", _OnTheTestsReactor)
        try:
            yield
        finally:
            os.environ.pop("SCRAPY_SETTINGS_MODULE", None)
            logging.root.handlers[:] = handlers
            logging.root.setLevel(level)
            for name in set(sys.modules) - imported:
                if (folder / name.partition(".")[0]).is_dir():
                    del sys.modules[name]


class _OnTheTestsReactor(CrawlerRunner):
    """Stands for Scrapy's process, which would install a reactor and take over the logging."""

    def __init__(self, settings):
        settings.setdict({**crawls.QUIET, "TWISTED_REACTOR": None}, "cmdline")
        super().__init__(settings)

    def crawl(self, spider, **arguments):
        crawler = self.create_crawler(spider)
        handler = logging.StreamHandler()
        handler.setLevel(crawler.settings["LOG_LEVEL"])
        handler.setFormatter(logging.Formatter(crawler.settings["LOG_FORMAT"]))
        logging.root.addHandler(handler)
        logging.root.setLevel(logging.NOTSET)
        self._done = super().crawl(crawler, **arguments)
        return self._done

    def start(self):
        from twisted.internet import reactor

        blockon(self._done.addTimeout(crawls.time_limit(), reactor))
