"""Checks at start that a report can be written, and writes it at close, off the loop."""

from __future__ import annotations

import logging
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from scrapy.utils.defer import maybe_deferred_to_future
from twisted.internet.defer import Deferred

from scrapy_polite.clock import loop_caller
from scrapy_polite.errors import SettingError
from scrapy_polite.reporting import paths

if TYPE_CHECKING:
    from scrapy_polite.runtime import Runtime

logger = logging.getLogger("scrapy_polite")

# Crawlers in one process may close together, and matplotlib's caches are not safe for threads.
_drawing = threading.Lock()


class Report:
    def __init__(self, path: Path, runtime: Runtime) -> None:
        if not (find_spec("jinja2") and find_spec("matplotlib")):
            raise SettingError(
                "POLITE_REPORT_FILE needs the report extra: install scrapy-polite[report]"
            )
        paths.prepare_to_write("POLITE_REPORT_FILE", path)
        self.path = path
        self.is_written = False
        self._runtime = runtime
        self._began = runtime.clock.seconds()

    async def write(self, reason: str) -> None:
        done, call_on_loop = Deferred[None](), loop_caller()
        ended = self._runtime.clock.seconds()

        def work() -> None:
            try:
                with _drawing:
                    self._write(ended, reason)
            except Exception:
                logger.exception("The report could not be written to %s", self.path)
            finally:
                call_on_loop(done.callback, None)

        threading.Thread(target=work, name="scrapy-polite-report", daemon=True).start()
        await maybe_deferred_to_future(done)

    def _write(self, ended: float, reason: str) -> None:
        # At Scrapy's default level it would log a line for every font on the machine.
        if not (noisy := logging.getLogger("matplotlib")).level:
            noisy.setLevel(logging.WARNING)
        from scrapy_polite.reporting.report.page import render

        page = render(self._runtime, self._began, ended, reason)
        paths.replace(self.path, page.encode(errors="replace"))
        self.is_written = True
