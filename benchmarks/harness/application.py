"""A web application for gunicorn. Each page keeps its worker busy for about 0.1 s."""

import random
import time
from collections.abc import Callable
from typing import Any

WORK, SPREAD = 0.1, 0.4


def application(environ: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    # The work follows from the path, so every contender's visitors ask for the same work. It is
    # spent asleep, as on a database, so that it takes no core from the crawl.
    draw = random.Random(environ["PATH_INFO"]).lognormvariate(-(SPREAD**2) / 2, SPREAD)
    time.sleep(WORK * draw)
    start_response("200 OK", [("Content-Type", "text/plain"), ("Content-Length", "2")])
    return [b"ok"]
