"""Reads and writes the queue that Scrapy's own scheduler keeps under JOBDIR."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from scrapy import Request
from scrapy.core.scheduler import Scheduler
from scrapy.crawler import Crawler
from scrapy.utils.misc import build_from_crawler, load_object

_INDEX = "requests.queue/active.json"
_BAR = (
    "The requests of this JOBDIR are saved in polite-queue.sqlite, which only the scheduler of "
    "scrapy-polite can read. To go on with the crawl, put scrapy_polite.Addon back in ADDONS. To "
    "go on without it afterwards, run once with the add-on and with POLITE_ENABLED = False, which "
    "hands the requests back to Scrapy"
)


def stock_disk_requests(crawler: Crawler, jobdir: Path) -> Iterator[Request]:
    """Yield the requests that Scrapy's scheduler left in *jobdir*, in order. They stay there."""
    from scrapy.pqueues import ScrapyPriorityQueue, _path_safe

    settings, folder = crawler.settings, (jobdir / _INDEX).parent
    state = json.loads((folder / "active.json").read_text(encoding="utf-8"))
    parts = {_path_safe(k): v for k, v in state.items()} if isinstance(state, dict) else {"": state}
    start_queue = settings["SCHEDULER_START_DISK_QUEUE"]
    # Reading a queue empties it, so each queue is read from a copy, one host at a time.
    for part, priorities in parts.items():
        if not priorities:
            continue
        with TemporaryDirectory(dir=folder.parent) as scratch:
            queue = build_from_crawler(
                ScrapyPriorityQueue,
                crawler,
                downstream_queue_cls=load_object(settings["SCHEDULER_DISK_QUEUE"]),
                key=str(shutil.copytree(folder / part, Path(scratch, "queue"))),
                startprios=priorities,
                start_queue_cls=load_object(start_queue) if start_queue else None,
            )
            try:
                yield from iter(queue.pop, None)
            finally:
                queue.close()


def save_as_stock(crawler: Crawler, requests: Iterable[Request]) -> None:
    """Add the requests to Scrapy's own queue, past its dupefilter, and close that queue."""
    assert crawler.spider
    scheduler = build_from_crawler(Scheduler, crawler)
    scheduler.open(crawler.spider)
    try:
        for request in requests:
            if not scheduler._dqpush(request):
                raise ValueError("SCHEDULER_DISK_QUEUE cannot serialize one of the saved requests")
    finally:
        scheduler.close("shutdown")


def has_stock_requests(jobdir: Path) -> bool:
    return (jobdir / _INDEX).exists() and not is_barred(jobdir)


def is_barred(jobdir: Path) -> bool:
    return (jobdir / _INDEX).exists() and _BAR[:30].encode() in (jobdir / _INDEX).read_bytes()


def bar(jobdir: Path) -> None:
    """Replace Scrapy's queue by an index on which its scheduler fails.

    That scheduler would otherwise find nothing to do, and finish. It makes a file name of each
    entry in its index. Our entry is too long for any file system, so the error quotes it.
    """
    if is_barred(jobdir):
        return
    clear(jobdir)
    index = {"polite": [_BAR], _BAR: []}  # Scrapy's two priority queues read it differently
    (jobdir / _INDEX).parent.mkdir(exist_ok=True)
    (jobdir / _INDEX).write_text(json.dumps(index), encoding="utf-8")


def clear(jobdir: Path) -> None:
    """Remove Scrapy's queue, or our bar."""
    (jobdir / _INDEX).unlink(missing_ok=True)
    shutil.rmtree((jobdir / _INDEX).parent, ignore_errors=True)
