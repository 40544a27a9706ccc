"""An API that Flask-Limiter guards, with limits by route and by API key."""

import json
import logging

import flask
import pytest
from flask_limiter import Limiter
from pytest_twisted import ensureDeferred
from scrapy import Request

from tests.plugins.conftest import dump
from tests.support.site import Reply

ANNA, BOB = "annas-secret-key", "bobs-secret-key"
PER_KEY = {"per": "header:X-Api-Key"}
ADVICE = "set POLITE_KEYS = "


class Api:
    """Has two routes, and counts the requests of each API key on each route apart."""

    def __init__(self, site, search, details):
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
        self._client, self._site = app.test_client(), site
        site.behave = self._answer

    def requests(self, route, count, key=ANNA):
        base = self._site.url("api", f"/{route}")
        headers = {"X-Api-Key": key}
        return [Request(f"{base}/{n}", headers=headers, dont_filter=True) for n in range(count)]

    def count(self, route, key=ANNA):
        return self.answers.count((route, key, 200))

    @property
    def refusals(self):
        return [answer for answer in self.answers if answer[2] != 200]

    def _answer(self, hit):
        """The limiter reads `time.time`, so its windows are on the test's clock."""
        with self._client.get(hit.path, headers=hit.headers) as response:
            return Reply(response.status_code, dict(response.headers), 0.05, response.data)

    def _caller(self):
        return flask.request.headers["X-Api-Key"]

    def _record(self, response):
        route = flask.request.path.split("/")[1]
        self.answers.append((route, self._caller(), response.status_code))
        return response


async def run_for_ten_minutes(crawl, requests, **settings):
    """For a crawl that would go on to wait an hour."""
    return await crawl.run(requests, CLOSESPIDER_TIMEOUT=600, **settings)


def advice_in(caplog):
    return [json.loads(line.partition(ADVICE)[2]) for line in caplog.messages if ADVICE in line]


@ensureDeferred
async def test_rules_get_everything_with_no_refusal(site, crawl, set_up, caplog, tmp_path):
    """Each route and API key waits for its own reset, and no API key is written anywhere."""
    caplog.set_level(logging.DEBUG)
    api = Api(site, search="2/minute", details="4/minute")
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
async def test_an_empty_quota_does_not_stop_its_siblings(site, crawl, set_up):
    """While one API key's searches wait an hour, its details and another's searches go on."""
    api = Api(site, search="2/hour", details="100/hour")
    siblings = api.requests("search", 2, BOB) + api.requests("details", 20)
    await run_for_ten_minutes(
        crawl,
        api.requests("search", 30) + siblings,
        POLITE_KEYS={"api.test/search*": PER_KEY},
        **set_up,
    )
    assert (api.count("search"), api.count("search", BOB), api.count("details")) == (2, 2, 20)
    assert not api.refusals


@ensureDeferred
async def test_a_quota_in_the_rule_stops_short_of_the_sites(site, crawl, set_up):
    """A rule can leave part of each API key's quota unspent."""
    api = Api(site, search="10/hour", details="100/hour")
    searches = api.requests("search", 8) + api.requests("search", 8, BOB)
    await run_for_ten_minutes(
        crawl,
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
async def test_the_advised_setting_works_when_pasted(site, crawl, set_up, caplog, sibling, advised):
    """One line names the missing rule, and with that rule an empty quota stops only itself."""
    route, key = sibling
    api = Api(site, search="12/hour", details="100/hour")
    # Answers can overtake each other, so a count must rise by eight to show a second quota.
    requests = api.requests("search", 9) + api.requests(route, 3, key)
    for position, request in enumerate(requests):
        request.priority = -position
    await crawl.run(requests, crawl.AllAtOnce, **set_up)
    assert advice_in(caplog) == [advised]
    assert "secret-key" not in caplog.text

    api = Api(site, search="12/hour", details="100/hour")
    await run_for_ten_minutes(
        crawl,
        api.requests("search", 20) + api.requests(route, 12, key),
        POLITE_KEYS=advice_in(caplog)[0],
        **set_up,
    )
    assert (api.count("search"), api.count(route, key)) == (12, 12)
    assert not api.refusals
    assert len(advice_in(caplog)) == 1
