"""The frontier of a fleet, in Redis. No call to it is made on the loop."""

from __future__ import annotations

import logging
from collections import deque
from contextlib import suppress
from functools import partial
from importlib import import_module
from math import inf
from typing import Any

from scrapy import Request, Spider, signals
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider, DontCloseSpider
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.misc import load_object
from scrapy.utils.request import request_from_dict
from scrapy_redis import picklecompat
from scrapy_redis.queue import LifoQueue
from scrapy_redis.spiders import RedisMixin
from twisted.internet.defer import Deferred

from scrapy_polite._scrapy.components import is_run_by_a_tool
from scrapy_polite._scrapy.jobdir import feed_flusher
from scrapy_polite._scrapy.start_urls import StartUrls
from scrapy_polite._util.clock import Alarm
from scrapy_polite._util.machine import machine
from scrapy_polite._util.recent import Recent
from scrapy_polite.config import meta, values
from scrapy_polite.crawl.context import QUEUE_LOST, STORE_LOST
from scrapy_polite.crawl.crawl import Crawl
from scrapy_polite.crawl.trips import Phase, Trip
from scrapy_polite.frontier import redis_trouble
from scrapy_polite.frontier.base import Frontier
from scrapy_polite.frontier.exchange import Exchange
from scrapy_polite.frontier.local import Scheduler
from scrapy_polite.frontier.messages import Done, Leased, Push, Reply, Report
from scrapy_polite.frontier.poller import POLL_EVERY, Poller
from scrapy_polite.frontier.redis_duplicates import Duplicates
from scrapy_polite.frontier.redis_names import Names
from scrapy_polite.gate.line import RECALLED, UNTHROTTLED
from scrapy_polite.gate.prospects import Prospect
from scrapy_polite.stores.link import Link
from scrapy_polite.stores.redis import Connection

logger = logging.getLogger("scrapy_polite")

MAX_WANTED = 32
# News that can wait this long shares a call with whatever comes next.
GATHER_FOR = 0.02
# A leased request goes back after this long, if the engine is paused or too busy to take it.
MAX_AT_HAND = 0.5
# A request that would wait longer than this in the lobby goes back, for any worker to take.
MAX_LOBBY_WAIT = 2.0
MAX_STOPPED_KEYS = 10_000
# While a key awaits an answer, Redis keeps it for this worker this long, or until the next report.
AWAITING_ANSWER = 1.0
# The keys that the `Waiting:` line names are sampled twice for each line, but no faster than this.
MIN_SAMPLE_EVERY = 0.5
# What a worker takes the queue to be until Redis has answered: not empty.
_NO_REPLY_YET = Reply(pending=1)


class RedisScheduler(Frontier):
    """Replaces scrapy-redis's scheduler, and keeps its settings. Delivery is at least once.

    It puts what Redis must hear into the exchange's outbox, and the link's thread brings back each
    reply. A request that Redis has leased to this worker is *at hand* until the engine takes it.
    """

    def __init__(self, crawler: Crawler) -> None:
        super().__init__(crawler)
        serializer = crawler.settings["SCHEDULER_SERIALIZER"] or picklecompat
        self._serializer = import_module(serializer) if isinstance(serializer, str) else serializer
        self._runtime.serialize = self._serializer.dumps
        self._connection = Connection.from_settings(crawler.settings)
        self._logs_unserializable = True  # no peer can take such a request, and nothing saves it
        self._at_hand: deque[Request] = deque()
        self._leases: dict[Request, str] = {}
        # The leased requests that have yet to leave the lobby, by key, and the key of each.
        self._on_its_way: dict[str, dict[Request, None]] = {}
        self._keys_on_the_way: dict[Request, str] = {}
        # The keys that we have not reported as free, because our own requests fill their lanes.
        # Redis keeps them booked for this worker until we do.
        self._unreported: set[str] = set()
        # For each key that is stopped, the keys within it whose queues wait for that reason.
        self._stopped_within = Recent[str, set[str]](MAX_STOPPED_KEYS)
        # For each leased request, the serial of the first push that it could have yielded.
        self._first_pushes: dict[Request, int] = {}
        self._pushes = self._unconfirmed = 0
        self._latest = _NO_REPLY_YET
        name = "SCHEDULER_IDLE_BEFORE_CLOSE"
        self._idle_before_close = values.seconds(name, crawler.settings[name] or 0)
        self._busy_at = self._clock.seconds()
        self._start_urls: StartUrls | None = None
        self._reviewed = Recent[str, None](MAX_STOPPED_KEYS)
        self._is_open = False
        self._untaken = Alarm(self._clock, self._return_untaken)
        crawler.signals.connect(self._start, signals.spider_opened)

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Any:
        # `scrapy shell`, `check`, `parse` and `fetch` are no workers. They fetch their own
        # requests, and leave the fleet's queue and its start URLs alone.
        if not is_run_by_a_tool(crawler):
            return cls(crawler)
        if isinstance(spider := crawler.spider, RedisMixin):
            spider.fetch_data, spider.count_size = lambda *_: [], lambda _: 0
            crawler.signals.disconnect(spider.spider_idle, signals.spider_idle)
        return Scheduler.from_crawler(crawler)

    def open(self, spider: Spider) -> Deferred[None] | None:
        settings, config = self.crawler.settings, self._runtime.config
        self.spider = spider
        self._duplicates = duplicates = Duplicates(self.crawler, spider, self._clock)
        self.df = duplicates.dupefilter
        names = Names.of(settings, config.store_prefix, spider.name)
        queue_class = load_object(settings["SCHEDULER_QUEUE_CLASS"] or object)
        self._exchange = Exchange(
            self._connection,
            names._replace(seen=self.df.key) if duplicates.is_in_script else names,
            None if duplicates.is_in_script else self.df,
            {
                "lease": config.lease,
                "persist": settings.getbool("SCHEDULER_PERSIST"),
                "flush": settings.getbool("SCHEDULER_FLUSH_ON_START"),
                "fingerprints": duplicates.preferred,
                "lifo": issubclass(queue_class, LifoQueue),
            },
        )
        self._sample_every = max(
            (settings.getfloat("LOGSTATS_INTERVAL") or inf) / 2, MIN_SAMPLE_EVERY
        )
        self._sampled_at = machine().monotonic()
        self._flush_feeds = feed_flusher(self.crawler)
        if isinstance(spider, RedisMixin) and spider.server is not None:
            self._start_urls = StartUrls(spider, is_only_reader=True)
        self._link = Link(
            f"The queue in {self._connection.name}",
            Poller(self._exchange, self._start_urls, config.lease, self._pass_to_loop).work,
            self._connection.close,
            self._clock,
            config.keys.default.rule.give_up_after,
            partial(self._runtime.stop, STORE_LOST),
        )
        self._send = Alarm(self._clock, self._link.nudge)
        return duplicates.open()

    def close(self, reason: str) -> Deferred[None]:
        return deferred_from_coro(self._close(reason))

    def __len__(self) -> int:
        in_redis = max(self._latest.total - len(self._leases), 0)
        return in_redis + self._unconfirmed + len(self._at_hand)

    def has_pending_requests(self) -> bool:
        """True also while a peer holds a lease, and while Redis cannot be asked."""
        if (
            self._link.is_away
            or self._latest.pending
            or self._unconfirmed
            or self._at_hand
            or self._start_urls
        ):
            return True
        # Each poll of Redis wakes the engine, which then asks again.
        return self._clock.seconds() < self._busy_at + self._idle_before_close

    def enqueue_request(self, request: Request) -> bool:
        """Only Redis's reply shows a duplicate, and request_dropped is sent then."""
        self._runtime.attach()
        if self._duplicates.is_known(request):
            return False
        key = self._key_of(request)
        push = Push(request, b"", key, request.priority, self._take_delay(request, key))
        try:
            data = self._serializer.dumps(request.to_dict(spider=self.spider))
            push.data = data.encode() if isinstance(data, str) else data
        except Exception as error:
            self._note_unserializable(request, error)
            meta.delay_until(request, self._clock.seconds() + push.delay)
        self._duplicates.ask_about(request, push)
        self._push(push)
        return True

    def _follow(self, crawl: Crawl) -> None:
        super()._follow(crawl)
        crawl.trips.listen(self._note_answer, Phase.RETURNING)
        after_lobby = Phase.IN_MIDDLEWARES, Phase.RETURNING, Phase.ENDED
        crawl.trips.listen(lambda trip: self._passed(trip.request), *after_lobby)

    def _note_answer(self, trip: Trip) -> None:
        if trip.request in self._leases:
            self._first_pushes.setdefault(trip.request, self._pushes + 1)

    def _has_ready(self) -> bool:
        if self._at_hand:
            return True
        room = min(self._crawl.trips.spare_places(), self._crawl.gate.spare_places(), MAX_WANTED)
        was_full, self._exchange.want = not self._exchange.want, max(int(room), 0)
        latest = self._latest
        if was_full and room > 0:
            self._tell_within(0 if latest.free_keys else min(latest.next_in or inf, POLL_EVERY))
        return False

    def _hand_out(self) -> Request | None:
        if not self._has_ready():
            return None
        request = self._at_hand.popleft()
        if not self._at_hand:
            self._untaken.cancel()
        self._count("dequeued", "redis" if request in self._leases else "memory")
        return request

    def unsaved_count(self) -> int:
        if self._runtime.is_queue_saved or self._latest.peers:
            return sum(request not in self._leases for request in self._at_hand)
        return len(self)

    def _start(self) -> None:
        self._runtime.attach()
        self._is_open = True
        self._link.nudge()

    async def _close(self, reason: str) -> None:
        self._is_open = False
        self._send.cancel()
        self._untaken.cancel()
        for key in sorted(self._unreported):  # or the next worker would wait for our lease to end
            self._report(key)
        self._exchange.is_leaving = True
        await self._link.close()
        if self._latest.has_set_aside:
            redis_trouble.explain_set_aside(self._runtime, self._exchange.names)
        if self._unconfirmed:
            logger.warning(
                "Redis is away or full, and %d requests did not reach it. Those that came from a "
                "callback will come again, since the request before them is not done.",
                self._unconfirmed,
            )
        await self._duplicates.close(reason)

    def _push(self, push: Push) -> None:
        self._unconfirmed += 1
        push.serial = self._pushes = self._pushes + 1
        self._exchange.outbox.append(push)
        self._tell_within(0)

    def _tell_within(self, seconds: float) -> None:
        if self._is_open:
            self._send.ring_within(seconds)

    def key_changed(self, key: str) -> None:
        for told in (key, *sorted(self._stopped_within.pop(key, ()))):
            self._report(told)

    def _report(self, key: str) -> None:
        """Tell Redis when it may hand out the key's next request."""
        binding, prospect = self._prospect(key)
        free_in, _, is_given_up, room = prospect
        on_its_way, outgoing = self._on_its_way.get(key, ()), self._crawl.lobby.fresh.outgoing
        if MAX_LOBBY_WAIT < free_in < inf or is_given_up:
            for trip in filter(None, map(self._crawl.trips.get, list(on_its_way))):
                if trip.phase is Phase.IN_ROOM:
                    self._crawl.lobby.turn_away(trip, RECALLED, 0)
        elif self._is_open and len(on_its_way) + outgoing.count(key) >= room:
            self._unreported.add(key)
            self._crawl.engine.wake()  # a place may be free
            return
        self._unreported.discard(key)
        if free_in or is_given_up:
            self._note_wait(key, binding, prospect)
        if 0 < free_in < inf and not is_given_up:
            free_in = max(free_in - self._crawl.gate.store.round_trip(), 0)
        free_at = machine().monotonic() + (AWAITING_ANSWER if free_in == inf else free_in)
        self._exchange.outbox.append(Report(key, free_at, is_given_up, self._probe_position(key)))
        if free_in != inf:
            self._tell_within(min(free_in, GATHER_FOR))

    def _prospect(self, key: str) -> tuple[str, Prospect]:
        """Keys that share a pace take their turns in the lobby, so only a stop around them counts.

        A queue in Redis that waited for a shared key to be free would always find it taken.
        """
        if self._waits_in_lobby(key):
            return key, Prospect(room=MAX_WANTED)
        prospects = self._crawl.gate.prospects
        forecast = prospects.forecast(key)
        if not self._runtime.is_queue_saved and any(each.is_given_up for _, each in forecast):
            return key, Prospect()
        if stops := [level for level in forecast if prospects.is_stop(*level)]:
            binding, stop = max(stops, key=lambda level: (level[1].is_given_up, level[1].free_in))
            if binding != key:
                self._stopped_within.put(binding, self._stopped_within.get(binding, set()))
                self._stopped_within[binding].add(key)
            return binding, stop
        return (
            (key, Prospect()) if self._crawl.lobby.fresh.room.has_keys_within(key) else forecast[0]
        )

    def _passed(self, request: Request) -> None:
        """The request has left the lobby or gone back, so its key may take another."""
        if (key := self._keys_on_the_way.pop(request, None)) is not None:
            self._on_its_way[key].pop(request, None)
            if not self._on_its_way[key]:
                del self._on_its_way[key]
            self._report(key)

    def done(self, request: Request) -> None:
        if (lease := self._leases.pop(request, None)) is not None:
            with suppress(OSError):  # Scrapy reports a feed that cannot be written
                self._flush_feeds()  # or a kill would lose the items of a finished page
            self._exchange.outbox.append(Done(lease, "done", self._first_pushes.pop(request, 0)))
            self._tell_within(GATHER_FOR)

    def _return_untaken(self) -> None:
        at_hand, self._at_hand = self._at_hand, deque()
        for request in at_hand:
            if (lease := self._leases.pop(request, None)) is None:
                self._at_hand.append(request)
            else:
                self._exchange.outbox.append(Done(lease, "returned"))
                self._passed(request)
                self._tell_within(0)

    def _pass_to_loop(self, reply: Reply) -> None:
        """Runs in the link's thread."""
        self._link.tell_loop(self._receive, reply)
        if reply.total and machine().monotonic() > self._sampled_at + self._sample_every:
            self._sampled_at = machine().monotonic()
            if (keys := self._exchange.sample_keys()) is not None:
                self._link.tell_loop(self._note_sample, keys)

    def _note_sample(self, keys: list[str]) -> None:
        self.sampled_keys = keys
        for key in keys if self._is_open else ():
            self._crawl.gate.watch.look(key, lambda: None)  # peers may be the only ones to use it

    def _receive(self, reply: Reply) -> None:
        self._unconfirmed -= len(reply.pushes)
        for push in reply.pushes:
            self._confirm(push)
        self._duplicates.note(reply)
        if reply.pending:
            self._busy_at = self._clock.seconds()
        if not self._is_open:
            return
        if self._latest is _NO_REPLY_YET:
            redis_trouble.log_first(reply, self._connection.eviction_policy or "")
        redis_trouble.log_changes(self._latest, reply)
        redis_trouble.close_if_full(self._runtime, reply)
        self._latest = reply
        for data in reply.set_aside:
            if request := self._decode(data):
                self._note_set_aside(request, "three workers died while they held it")
        for leased in reply.leased:
            self._accept(leased)
        for kind, data in reply.inherited:
            request = self._decode(data)
            key = self._key_of(request) if request else UNTHROTTLED
            self._push(Push(request, data, key, request.priority if request else 0, inherited=kind))
        for key in reply.held_keys:
            self._watch_held(key)
        if not self._runtime.is_closing:
            self._crawl.engine.wake()
        if self._start_urls is not None:
            self._start_urls.schedule()

    def _watch_held(self, key: str) -> None:
        """Redis may hold the key for a rule that is gone, so each worker checks that once."""
        gate = self._crawl.gate
        gate.watch.add(key)
        if key not in self._reviewed and gate.store.is_shared:
            self._reviewed.put(key, None)
            gate.watch.look(key, partial(self.key_changed, key))

    def _confirm(self, push: Push) -> None:
        request = push.request
        if push.inherited or request is None:
            self._exchange.wants_inherited = True
        elif push.is_duplicate:
            self._duplicates.report(request)
        else:
            self._count("enqueued", "redis" if push.data else "memory")
            if not push.data:
                self._at_hand.append(request)

    def _accept(self, leased: Leased) -> None:
        if (request := self._decode(leased.data)) is None:
            self._exchange.outbox.append(Done(leased.id, "unreadable"))
            self.key_changed(leased.key)
            return
        self._leases[request] = leased.id
        self._end_wait(leased.key)
        if not self._waits_in_lobby(leased.key):
            self._on_its_way.setdefault(leased.key, {})[request] = None
            self._keys_on_the_way[request] = leased.key
        if leased.key != UNTHROTTLED:
            self._report(leased.key)  # Redis hands out no more of a key until it is told to
        self._at_hand.append(request)
        self._untaken.ring_within(0 if self._runtime.is_closing else MAX_AT_HAND)

    def _decode(self, data: bytes) -> Request | None:
        try:
            return request_from_dict(self._serializer.loads(data), spider=self.spider)
        except Exception as error:
            self._note_set_aside(None, f"it cannot be read: {error}")
            return None

    def _note_set_aside(self, request: Request | None, why: str) -> None:
        self._runtime.journal.set_aside(request, why, f"{self._exchange.names.prefix}set_aside")

    def _spider_idle(self) -> None:
        if self._latest.is_lost:
            redis_trouble.close_as_lost(self._runtime, self._exchange.names)
            raise DontCloseSpider
        super()._spider_idle()
        if self._latest.has_set_aside:
            # This only takes the place of "finished". A spider may still ask to stay open, or else
            # one bad page would shut down a whole fleet that waits for start URLs.
            raise CloseSpider(QUEUE_LOST)
