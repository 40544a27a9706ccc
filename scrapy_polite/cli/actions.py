"""What each action of ``scrapy polite`` does."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from urllib.parse import urlsplit
from weakref import finalize

from scrapy import Request
from scrapy.settings import Settings
from scrapy.spiderloader import get_spider_loader

from scrapy_polite._util.machine import machine
from scrapy_polite.cli import status
from scrapy_polite.cli.explain import explain
from scrapy_polite.config import Config, meta, names, overrides, values
from scrapy_polite.errors import FormatError, SettingError
from scrapy_polite.handle import Throttle
from scrapy_polite.policy import settling
from scrapy_polite.policy.overrides import Override, running
from scrapy_polite.policy.state import KeyState
from scrapy_polite.reporting.text import counted, duration, printable, time_in
from scrapy_polite.stores import is_shared, open_from_outside, refuse_missing_file
from scrapy_polite.stores.swapping import Backend, Swapper

WATCH_EVERY = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_FORGOT = "Forgot the hold, quota, lockouts, outage and learned rate of"


class Actions:
    """Holds the settings of one command, which calls the method that is named like its action."""

    def __init__(self, settings: Settings, options: Namespace) -> None:
        self._named_key: str | None = None
        self._may_make_store = False  # only a hold or a change of a rule is of use to a first run
        if options.spider:
            try:
                spider = get_spider_loader(settings).load(options.spider)
            except KeyError:
                raise SettingError(f"There is no spider {options.spider!r} here") from None
            spider.update_settings(settings)
            named = getattr(spider, meta.KEY, None)
            self._named_key = named if isinstance(named, str) else None
        self._settings = settings
        self._options = options
        self._config = Config.from_settings(settings)

    def say_reach(self) -> None:
        """After a change, say so if it cannot have reached a running crawl."""
        if not (is_shared(self._settings, self._config) or self._settings["JOBDIR"]):
            say(
                "This binds the project's next runs. It reaches a running crawl only if the key "
                "has a limit of yours. A JOBDIR has its own holds: -s JOBDIR=PATH reaches those."
            )

    def status(self, key: str | None = None) -> None:
        key = None if key is None else self._key_of(key)
        while self._options.watch:
            try:
                text = self._status(key)
            except ConnectionError as error:
                print(f"The store is unreachable: {error}", file=sys.stderr)
            else:
                clears = sys.stdout.isatty() and not self._options.json
                say(_CLEAR_SCREEN * clears + text)
            machine().sleep(WATCH_EVERY)
        say(self._status(key))

    def hold(self, key: str, seconds: str) -> None:
        length = values.length_of_time("SECONDS", seconds)
        with self._handle(key) as throttle:
            throttle.hold(length)
            left = max((throttle.will_pause_till() or 0) - machine().time(), length)
            say(f"{printable(throttle.key)} is held for {duration(left)}, until {time_in(left)}.")

    def hold_all(self, seconds: str) -> None:
        length = values.length_of_time("SECONDS", seconds)
        count = self._edit_all(lambda state, now: settling.impose_hold(state, length, now))
        say(f"Held {counted(count, 'key')} for {duration(length)}, until {time_in(length)}.")

    def forget(self, key: str) -> None:
        with self._handle(key, if_unknown="nothing was forgotten") as throttle:
            throttle.forget()
            say(f"{_FORGOT} {printable(throttle.key)}.")

    def forget_all(self) -> None:
        count = self._edit_all(lambda state, _: settling.forget(state))
        say(f"{_FORGOT} {counted(count, 'key')}.")

    def set(self, key: str, *assignments: str) -> None:
        if not all("=" in assignment for assignment in assignments):
            raise SettingError("After the key, each argument must be FIELD=VALUE, as in rate=2/s")
        fields = dict(assignment.split("=", 1) for assignment in assignments)
        overrides.read(fields)  # a mistake is named before the store is even opened
        length = vars(self._options)["for"]
        seconds = None if length is None else values.length_of_time("--for", length)
        until = "it is unset" if seconds is None else time_in(seconds)
        with self._handle(key) as throttle:
            throttle.set(seconds=seconds, **fields)
            say(f"{printable(throttle.key)} has {printable(' '.join(assignments))}, until {until}.")
            source = self._config.keys.route_of_key(throttle.key).sources[0]
            if source.key == throttle.key and source.rule in self._config.keys.rules.splits:
                say(
                    "That binds all values of its `per` together. "
                    "Each value's key keeps its own rule."
                )

    def unset(self, key: str) -> None:
        with self._handle(key, if_unknown="nothing was unset") as throttle:
            throttle.unset()
            say(f"{printable(throttle.key)} has the rule from the settings again.")

    def explain(self, url: str) -> None:
        if url.lower().startswith(("file:", "data:")):
            say("file: and data: URLs are not throttled.")
        else:
            _host_of(url)
            headers = self._settings.getdict("DEFAULT_REQUEST_HEADERS")
            request = Request(url if "://" in url else f"http://{url}", headers=headers)
            say(explain(self._config.keys, request, self._named_key, self._overrides))

    def _status(self, key: str | None) -> str:
        found = status.read(self._settings, self._config, self._store, key)
        return json.dumps(found) if self._options.json else status.describe(found, key)

    def _key_of(self, text: str) -> str:
        """A URL stands for its host's key, unless it is the very name of a rule."""
        keys = self._config.keys
        name = names.parse(text)
        if name.is_pattern and (rule := keys.rules.named(name)) and keys.rules.is_per_host(rule):
            raise SettingError(
                f"The rule {printable(rule)} gives each host a key of its own. Name one of those "
                "keys, which `scrapy polite status` lists."
            )
        if text in keys.rules and self._is_known(text):
            return text  # requests have named the rule as their key
        is_url = "://" in text and not keys.rules.named(name)
        return keys.key_of(_host_of(text) if is_url else text)

    def _overrides(self, keys: Sequence[str]) -> Sequence[Sequence[Override]] | None:
        """What operators have set on these keys, or None if their store cannot be read."""
        try:
            states, now = status.read_states(self._store, keys)
        except SettingError:
            return [()] * len(keys)
        except (ConnectionError, FormatError):
            return None
        return [running(state.overrides, now) for state in states]

    @contextmanager
    def _handle(self, text: str, if_unknown: str | None = None) -> Iterator[Throttle]:
        """A handle on the key that *text* names.

        A key that the store has not seen is likely a typo. It is refused with the words in
        *if_unknown*. Without those it is accepted, with a hint.
        """
        self._may_make_store = not if_unknown
        key = self._key_of(text)
        is_known = self._is_known(key)
        if if_unknown and not is_known:
            raise SettingError(f"The store has no key {printable(key)}, so {if_unknown}.")
        yield Throttle(Swapper(self._store), key, self._config.keys)
        if not is_known:
            say("The store had not seen this key. `scrapy polite explain URL` gives a URL's key.")

    def _edit_all(self, edit: Callable[[KeyState, float], KeyState]) -> int:
        def change(states: Sequence[KeyState], now: float) -> tuple[Sequence[KeyState], None]:
            return [edit(state, now) for state in states], None

        keys = self._store.keys()
        for batch in status.in_batches(self._store, keys):
            Swapper(self._store).apply([(batch, change)])
        return len(keys)

    def _is_known(self, key: str) -> bool:
        return key in self._store.keys()  # noqa: SIM118

    @cached_property
    def _store(self) -> Backend:
        """Opened on first use, so that a mistake in the arguments is named first."""
        if not self._may_make_store:
            refuse_missing_file(self._config)
        backend = open_from_outside(self._settings, self._config)
        finalize(self, backend.close)
        return backend


def _host_of(url: str) -> str:
    try:
        host = urlsplit(url if "://" in url else f"//{url}").hostname
    except ValueError:
        host = None
    if not host:
        raise SettingError(f"{printable(url)} is not a URL with a host")
    return names.host_of(host)


def say(text: str) -> None:
    """Print, with an escape for any character that the terminal cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
