from importlib.util import find_spec

BOT_NAME = "homebrew"
SPIDER_MODULES = ["homebrew.spiders"]
USER_AGENT = "homebrew (scrapy-polite example)"
ROBOTSTXT_OBEY = True

# This is all that scrapy-polite needs. No delay is set: the pace comes from the site's answers.
DOWNLOADER_MIDDLEWARES = {
    "scrapy.downloadermiddlewares.retry.RetryMiddleware": None,
    "scrapy_polite.BackoffRetryMiddleware": 550,
    "scrapy_polite.ThrottleMiddleware": 950,  # after the HTTP cache: a cache hit never waits
}
# Each run of the demo gets a new site, so it remembers nothing. A real project leaves this out.
POLITE_STORE = "memory"

# Both files are optional.
POLITE_FAILURES_FILE = "output/%(name)s-failures.jsonl"
if find_spec("jinja2") and find_spec("matplotlib"):  # scrapy-polite[report] installs these
    POLITE_REPORT_FILE = "output/%(name)s-report.html"

EXTENSIONS = {"homebrew.extensions.demo_site.DemoSite": 500}
# A site that is already running (`python -m demo_site`). Without one, each crawl starts its own.
DEMO_SITE_URL: str | None = None
DEMO_SITE_RECIPES = 120
# The site is on loopback, where a proxy from the environment could not reach it.
HTTPPROXY_ENABLED = False

FEED_EXPORT_ENCODING = "utf-8"

LOG_LEVEL = "INFO"
LOGSTATS_INTERVAL = 5
# The demo needs no open port besides its site.
TELNETCONSOLE_ENABLED = False
REMOTE_CONTROL_ENABLED = False
