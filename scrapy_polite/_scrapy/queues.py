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


def stock_disk_requests(crawler: Crawler, folder: Path) -> Iterator[Request]:
    """Yield the requests that Scrapy's scheduler left in *folder*, in order, and leave it be."""
    from scrapy.pqueues import ScrapyPriorityQueue, _path_safe

    settings = crawler.settings
    state = json.loads((folder / "active.json").read_text(encoding="utf-8"))
    parts = {_path_safe(k): v for k, v in state.items()} if isinstance(state, dict) else {"": state}
    start_queue = settings["SCHEDULER_START_DISK_QUEUE"]
    # Reading a queue empties it, so each is read from a copy, one host at a time.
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
