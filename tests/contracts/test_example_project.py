"""The example project, run the way a user runs it."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.commands import in_own_process, in_this_process
from tests.support.site import Reply, about, rests
from tests.support.workers import ROOT, TIME_LIMIT


@pytest.fixture
def project(tmp_path):
    """A copy, so that no test overwrites the output of a demo or of another test."""
    ignore = shutil.ignore_patterns("output", "__pycache__", ".*")
    return shutil.copytree(ROOT / "example_project", tmp_path / "project", ignore=ignore)


@pytest.fixture
def crawl_demo(project, site, monkeypatch):
    """Crawls on virtual time, with the demo site's answers served by the test's own site."""
    monkeypatch.syspath_prepend(ROOT / "example_project")
    demo_site = import_module("demo_site.site")

    def run(spider, options, **settings):
        demo = demo_site.Site(demo_site.Options(**options))

        def behave(hit):
            reply = demo.answer(hit.path)
            headers = {"Content-Type": f"{reply.content_type}; charset=utf-8", **reply.headers}
            return Reply(reply.status, headers, demo_site.SECONDS_PER_PAGE, reply.body)

        site.behave = behave
        settings["DEMO_SITE_URL"] = site.url("demo", "/")
        settings["POLITE_REPORT_FILE"] = ""  # drawing takes seconds
        return crawl(in_this_process, project, spider, **settings), demo.summary()

    return run


def crawl(where, project, spider, **settings):
    """Run `scrapy crawl` and return its log."""
    options = [f"--set={name}={value}" for name, value in settings.items()]
    result = where(project, "crawl", spider, *options)
    assert result.code == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    assert "Spider closed (finished)" in result.stderr, result.stderr
    return result.stderr


@contextmanager
def running_site(project, *options):
    command = [sys.executable, "-m", "demo_site", *options]
    with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE, text=True) as site:
        try:
            yield site.stdout.readline().split()[-1]
        finally:
            site.terminate()
            site.communicate()


def get(url):
    try:
        response = build_opener(ProxyHandler({})).open(url, timeout=TIME_LIMIT)
    except HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


def output(project, name):
    path = project / "output" / f"{name}.jsonl"
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]


def recipe_number(row):
    return int(re.search(r"/recipes/(\d+)", row["url"])[1])


@pytest.mark.wall_clock
def test_recipes_become_typed_items(project):
    """With no site running, the crawl starts one and reads every page of its catalogue."""
    log = crawl(in_own_process, project, "recipes", DEMO_SITE_RECIPES=12)

    *_, title, _, row, last = log.splitlines()
    assert "Sent 27 requests to 1 key" in title
    assert row.split()[:2] == ["127.0.0.1", "27"]
    assert last.endswith(f"The report is in {project / 'output/recipes-report.html'}")

    recipes = sorted(output(project, "recipes"), key=recipe_number)
    assert [recipe_number(recipe) for recipe in recipes] == list(range(1, 13))
    assert output(project, "recipes-failures") == []
    # robots.txt, two catalogue pages, and two requests for each recipe.
    assert re.search(r"The demo site saw 27 requests .* at most [1-8] at once", log)

    for recipe in recipes:
        assert recipe["name"].endswith(recipe["style"]["name"])
        assert all(recipe[part] for part in ("fermentables", "hops", "yeasts"))

    recipe = recipes[3]
    assert recipe["name"] == "Steady Snail Märzen"
    assert (recipe["batch_litres"], recipe["boil_minutes"]) == (10, 60)
    assert recipe["style"] == {"name": "Märzen", "category": "Amber Lager", "type": "Lager"}
    assert (len(recipe["fermentables"]), len(recipe["hops"])) == (4, 2)
    assert recipe["fermentables"][0] == {
        "name": "Vienna Malt",
        "type": "Grain",
        "amount_kg": 1.94,
        "color_lovibond": 3,
    }
    assert recipe["hops"][1] == {
        "name": "Comet Tail",
        "alpha_percent": 12.5,
        "amount_kg": 0.00915,
        "use": "Boil",
        "minutes": 15,
    }
    assert recipe["yeasts"] == [
        {"name": "Ice Cave Lager", "type": "Lager", "form": "Dry", "attenuation_percent": 71}
    ]
    assert recipe["miscs"] == [
        {"name": "Irish Moss", "type": "Fining", "use": "Boil", "minutes": 5}
    ]


@pytest.mark.wall_clock
def test_no_extra_is_needed(project):
    """Where the extras' packages cannot be imported, the crawl runs and writes no report."""
    settings = project / "homebrew/settings.py"
    extras = ["jinja2", "matplotlib", "prometheus_client", "redis", "scrapy_redis"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({extras}))\n"
    settings.write_text(hide + settings.read_text("utf-8"), "utf-8")

    crawl(in_own_process, project, "recipes", DEMO_SITE_RECIPES=2)

    assert sorted(map(recipe_number, output(project, "recipes"))) == [1, 2]
    assert not list(project.rglob("*.html"))


def test_refusals_lose_no_recipe(project, crawl_demo):
    """Every recipe arrives from a site that answers both 429 and 503."""
    _, seen = crawl_demo("recipes", {"recipes": 5, "limit": 6, "unavailable_every": 10})

    assert sorted(map(recipe_number, output(project, "recipes"))) == [1, 2, 3, 4, 5]
    assert output(project, "recipes-failures") == []
    assert (seen.unavailable, seen.rate_limited > 0) == (1, True)
    assert seen.requests == 12 + seen.unavailable + seen.rate_limited


def test_failures_are_reported_apart_from_items(project, crawl_demo):
    """Without retries, a recipe that met a 503 is in the failure file, and only there."""
    crawl_demo("recipes", {"recipes": 3, "unavailable_every": 5}, RETRY_TIMES=0)

    [failure] = output(project, "recipes-failures")
    assert failure["reason"] == "HTTP 503"
    assert sorted(map(recipe_number, [failure, *output(project, "recipes")])) == [1, 2, 3]


def test_backoff_shows_growing_waits(project, crawl_demo, site):
    """The log has one wait for each retry of the 500, each longer than the last."""
    log, _ = crawl_demo("backoff", {}, POLITE_BACKOFF_JITTER="none")

    waits = re.findall(r"\[scrapy_polite\] DEBUG: .*/status/500.*?(\d+\.\d+) ?s\b", log)
    assert [float(wait) for wait in waits] == [1, 2, 4]
    assert rests([hit for hit in site.hits if hit.path == "/status/500"]) == about([1, 2, 4])
    assert sorted(re.findall(r"Fetched \S+: HTTP (\d+)", log)) == ["200", "201"]
    reasons = sorted(row["reason"] for row in output(project, "backoff-failures"))
    assert reasons == ["HTTP 500"]
    assert sorted(re.findall(r"Failed \S+: HTTP (\d+)", log)) == ["500", "501"]


@pytest.mark.wall_clock
def test_site_enforces_its_rate_limit(project):
    """Past its limit the site answers 429, says when to return, and counts the refusal."""
    options = ["--recipes=1", "--limit=3", "--window=3600", "--unavailable-every=3"]
    with running_site(project, *options) as url:
        replies = [get(f"{url}/recipes/{number}") for number in (1, 2, 1, 1)]
        seen = json.loads(get(f"{url}/stats")[2])

    assert [status for status, _, _ in replies] == [200, 404, 503, 429]
    assert 0 < int(replies[3][1]["Retry-After"]) <= 3600
    assert (seen["requests"], seen["unavailable"], seen["rate_limited"]) == (4, 1, 1)
