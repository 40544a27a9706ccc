"""The add-on installs everything, except where the project has chosen."""

import logging

import pytest
from scrapy.downloadermiddlewares.retry import RetryMiddleware
from scrapy.pqueues import ScrapyPriorityQueue
from scrapy.settings import Settings

from scrapy_polite import Addon

STOCK = "scrapy.downloadermiddlewares.retry.RetryMiddleware"
RETRY = "scrapy_polite.BackoffRetryMiddleware"
THROTTLE = "scrapy_polite.ThrottleMiddleware"
CACHE = "scrapy.downloadermiddlewares.httpcache.HttpCacheMiddleware"


class OwnRetry(RetryMiddleware):
    pass


class OwnQueue(ScrapyPriorityQueue):
    pass


def updated(**project):
    settings = Settings(project)
    Addon().update_settings(settings)
    return settings


@pytest.mark.parametrize(
    ("project", "expected"),
    [
        ({}, {STOCK: None, RETRY: 550, THROTTLE: 950}),
        ({STOCK: 540}, {STOCK: None, RETRY: 540, THROTTLE: 950}),
        ({RETRY: 560}, {STOCK: None, RETRY: 560, THROTTLE: 950}),
        ({CACHE: 960}, {CACHE: 960, STOCK: None, RETRY: 550, THROTTLE: 961}),
        ({STOCK: None, RETRY: 550, THROTTLE: 940}, {STOCK: None, RETRY: 550, THROTTLE: 940}),
        ({THROTTLE: None}, {STOCK: None, RETRY: 550, THROTTLE: None}),
        ({STOCK: None}, {STOCK: None, THROTTLE: 950}),
        ({RETRY: None}, {RETRY: None, THROTTLE: 950}),
        ({STOCK: None, OwnRetry: 550}, {STOCK: None, OwnRetry: 550, THROTTLE: 950}),
        (
            {"gone.Middleware": None},
            {"gone.Middleware": None, STOCK: None, RETRY: 550, THROTTLE: 950},
        ),
    ],
)
def test_middlewares_go_where_the_project_leaves_room(project, expected):
    """Ours takes the built-in's place, and no entry of the project's own is overridden."""
    assert dict(updated(DOWNLOADER_MIDDLEWARES=project)["DOWNLOADER_MIDDLEWARES"]) == expected


def test_the_scheduler_is_installed():
    """With no choice by the project, the frontier replaces Scrapy's scheduler."""
    assert updated()["SCHEDULER"] == "scrapy_polite.Scheduler"


@pytest.mark.parametrize(
    ("project", "named"),
    [
        ({"SCHEDULER": "scrapy_redis.scheduler.Scheduler"}, "scrapy_redis.scheduler.Scheduler"),
        ({"SCHEDULER_PRIORITY_QUEUE": OwnQueue}, "SCHEDULER_PRIORITY_QUEUE"),
    ],
)
def test_a_projects_own_scheduling_is_left_alone_and_named(project, named, caplog):
    """The add-on says what it did not replace."""
    caplog.set_level(logging.INFO)
    assert updated(**project)["SCHEDULER"] == Settings(project)["SCHEDULER"]
    assert "leaves alone" in caplog.text
    assert named in caplog.text
