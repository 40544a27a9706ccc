"""The few objects that nearly every part of a running crawl works with."""

from scrapy_polite._scrapy.engine import Engine
from scrapy_polite._util.clock import Timers
from scrapy_polite.crawl.context import Context
from scrapy_polite.crawl.trips import Trips
from scrapy_polite.gate.gate import Gate
from scrapy_polite.policy.recall import Run
from scrapy_polite.stores import is_shared
from scrapy_polite.stores.memory import MemoryStore


class Core:
    """The base of `Crawl`, and all that its parts see of it."""

    def __init__(self, context: Context, engine: Engine) -> None:
        store = context.store or MemoryStore(context.clock)
        self.context = context
        self.engine = engine
        self.timers = Timers(context.clock)
        self.trips = Trips(context, engine)
        run = Run(
            began=0.0,
            obeys_robots=context.crawler.settings.getbool("ROBOTSTXT_OBEY"),
            skips_holds=context.is_by_hand
            and not is_shared(context.crawler.settings, context.config),
        )
        self.gate = Gate(
            context.config, store, self.timers, context.journal, engine.concurrency, run
        )


class Part:
    """The base of each class that does one job in a crawl. Other parts are passed to it by name."""

    def __init__(self, core: Core) -> None:
        self._context = core.context
        self._clock = core.context.clock
        self._engine = core.engine
        self._trips = core.trips
        self._gate = core.gate
