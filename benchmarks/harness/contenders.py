"""The settings that make each contender."""

from __future__ import annotations

from benchmarks.harness.crawl import Settings


def _instead_of_stock_retry(middlewares: dict[str, int]) -> Settings:
    stock = "scrapy.downloadermiddlewares.retry.RetryMiddleware"
    return {"DOWNLOADER_MIDDLEWARES": {stock: None, **middlewares}}


PAIR = _instead_of_stock_retry(
    {"scrapy_polite.BackoffRetryMiddleware": 550, "scrapy_polite.ThrottleMiddleware": 950}
)
ADDON: Settings = {"ADDONS": {"scrapy_polite.Addon": 100}}
FLEET: Settings = {**ADDON, "SCHEDULER": "scrapy_polite.RedisScheduler", "SCHEDULER_PERSIST": True}
SCRAPY_REDIS: Settings = {
    "SCHEDULER": "scrapy_redis.scheduler.Scheduler",
    "DUPEFILTER_CLASS": "scrapy_redis.dupefilter.RFPDupeFilter",
    "SCHEDULER_PERSIST": True,
}

OURS: dict[str, Settings] = {"pair": PAIR, "add-on": ADDON}
PEERS: dict[str, Settings] = {
    "stock": {},
    "AutoThrottle": {"AUTOTHROTTLE_ENABLED": True},
    "time.sleep": _instead_of_stock_retry({"benchmarks.harness.recipes.SleepRetry": 550}),
    "deferLater": _instead_of_stock_retry({"benchmarks.harness.recipes.DeferLaterRetry": 550}),
}
