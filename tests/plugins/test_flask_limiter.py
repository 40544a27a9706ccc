"""An API that Flask-Limiter guards, with limits by route and by API key."""

import json
import logging
import threading
from contextlib import contextmanager

import flask
import pytest
from flask_limiter import Limiter
from pytest_twisted import ensureDeferred
from scrapy import Request
from werkzeug.serving import make_server

from tests.plugins.conftest import dump

ANNA, BOB = "annas-secret-key", "bobs-secret-key"
PER_KEY = {"per": "header:X-Api-Key"}
ADVICE = "set POLITE_KEYS = "


class Api:
    """Has two routes, and counts the requests of each API key on each route apart."""

    def __init__(self, search, details):
        self.answers = []  # (route, API key, status)
        app = flask.Flask(__name__)
        self._limiter = Limiter(
            self._caller, app=app, headers_enabled=True, storage_uri="memory://"
        )

        @app.get("/search/<int:number>")
        @self._limiter.limit(search)
        def search_page(number):
            return f"search {number}"

        @app.get("/details/<int:number>")
        @self._limiter.limit(details)
        def details_page(number):
            return f"details {number}"

        app.after_request(self._record)
        self.server = make_server("127.0.0.1", 0, app)

    def requests(self, route, count, key=ANNA):
        base = f"http://api.test:{self.server.port}/{route}"
        headers = {"X-Api-Key": key}
        return [Request(f"{base}/{n}", headers=headers, dont_filter=True) for n in range(count)]

    def count(self, route, key=ANNA):
        return self.answers.count((route, key, 200))

    @property
    def refusals(self):
        return [answer for answer in self.answers if answer[2] != 200]

    def _caller(self):
        return flask.request.headers["X-Api-Key"]

    def _record(self, response):
        route = flask.request.path.split("/")[1]
        self.answers.append((route, self._caller(), response.status_code))
        return response


@contextmanager
def serving(search, details):
    api = Api(search, details)
    thread = threading.Thread(target=api.server.serve_forever, args=[0.02])
    thread.start()
    try:
        yield api
    finally:
        api.server.shutdown()
        thread.join()


async def run_until(crawl, condition, requests, **settings):
    """For a crawl that would go on to wait an hour."""
    crawler, done = crawl.start(requests, **settings)
    await crawl.until(condition)
    crawl.close(crawler)
    return await done


def advice_in(caplog):
    return [json.loads(line.partition(ADVICE)[2]) for line in caplog.messages if ADVICE in line]


@ensureDeferred
async def test_rules_get_everything_with_no_refusal(crawl, set_up, caplog, tmp_path):
    """Each route and API key waits for its own reset, and no API key is written anywhere."""
    caplog.set_level(logging.DEBUG)
    with serving(search="2/second", details="4/second") as api:
        requests = [
            request
            for key in (ANNA, BOB)
            for request in api.requests("search", 4, key) + api.requests("details", 8, key)
        ]
        spider = await crawl.run(
            requests,
            POLITE_KEYS={"api.test/search*": PER_KEY, "api.test/details*": PER_KEY},
            POLITE_STORE=f"sqlite:///{tmp_path}/polite.db",
            **set_up,
        )
    assert len(spider.pages) == 24
    assert not api.refusals
    assert not advice_in(caplog)
    stored = dump(tmp_path / "polite.db")
    assert "api.test/search*#" in stored
    assert "secret-key" not in repr([caplog.text, spider.stats, stored])


@ensureDeferred
async def test_an_empty_quota_does_not_stop_its_siblings(crawl, set_up):
    """While one API key's searches wait an hour, its details and another's searches go on."""
    with serving(search="2/hour", details="100/hour") as api:
        siblings = api.requests("search", 2, BOB) + api.requests("details", 20)
        await run_until(
            crawl,
            lambda: len(api.answers) >= 24,
            api.requests("search", 30) + siblings,
            POLITE_KEYS={"api.test/search*": PER_KEY},
            **set_up,
        )
    assert (api.count("search"), api.count("search", BOB), api.count("details")) == (2, 2, 20)
    assert not api.refusals


@ensureDeferred
async def test_a_quota_in_the_rule_stops_short_of_the_sites(crawl, set_up):
    """A rule can leave part of each API key's quota unspent."""
    with serving(search="10/hour", details="100/hour") as api:
        searches = api.requests("search", 8) + api.requests("search", 8, BOB)
        await run_until(
            crawl,
            lambda: len(api.answers) >= 26,
            searches + api.requests("details", 20),
            POLITE_KEYS={"api.test/search*": {**PER_KEY, "quota": "3/hour"}},
            **set_up,
        )
    assert (api.count("search"), api.count("search", BOB), api.count("details")) == (3, 3, 20)


@pytest.mark.parametrize(
    ("sibling", "advised"),
    [
        (("details", ANNA), {"api.test/search*": {}}),
        (("search", BOB), {"api.test": PER_KEY}),
    ],
    ids=["route", "api-key"],
)
@ensureDeferred
async def test_the_advised_setting_works_when_pasted(crawl, set_up, caplog, sibling, advised):
    """One line names the missing rule, and with that rule an empty quota stops only itself."""
    route, key = sibling
    with serving(search="6/hour", details="100/hour") as api:
        requests = api.requests("search", 4) + api.requests(route, 3, key)
        for position, request in enumerate(requests):
            request.priority = -position
        await crawl.run(requests, crawl.AllAtOnce, **set_up)
    assert advice_in(caplog) == [advised]
    assert "secret-key" not in caplog.text

    with serving(search="6/hour", details="100/hour") as api:
        await run_until(
            crawl,
            lambda: len(api.answers) >= 12,
            api.requests("search", 20) + api.requests(route, 6, key),
            POLITE_KEYS=advice_in(caplog)[0],
            **set_up,
        )
    assert (api.count("search"), api.count(route, key)) == (6, 6)
    assert not api.refusals
    assert len(advice_in(caplog)) == 1
