import sqlite3
from contextlib import closing

import pytest

from tests.support.crawls import ADDON, PAIR


@pytest.fixture(params=[{"DOWNLOADER_MIDDLEWARES": PAIR}, ADDON], ids=["pair", "addon"])
def set_up(request):
    """The settings that install the package, in each of the two ways."""
    return request.param


def dump(database):
    """Read through SQLite, whose files come and go while the crawl's own connection closes."""
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return "\n".join(connection.iterdump())
