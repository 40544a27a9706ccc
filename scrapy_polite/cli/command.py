"""``scrapy polite``. Scrapy imports this module for every command, so the rest loads on use."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

from scrapy.commands import ScrapyCommand
from scrapy.exceptions import UsageError

# The fewest and the most arguments of each action.
_ARGUMENTS = {
    "check": (0, 1),
    "status": (0, 1),
    "summary": (0, 1),
    "hold": (2, 2),
    "forget": (1, 1),
    "set": (2, 99),
    "unset": (1, 1),
    "explain": (1, 1),
}
_OPTIONS = {
    "json": ("check", "status", "summary"),
    "since": ("summary",),
    "watch": ("status",),
    "all": ("hold", "forget"),
    "for": ("set",),
}


class Command(ScrapyCommand):
    requires_crawler_process = False

    def syntax(self) -> str:
        return (
            "check [SPIDER] | status [KEY] | summary [KEY] | hold KEY SECONDS | forget KEY | "
            "set KEY FIELD=VALUE... | unset KEY | explain URL"
        )

    def short_desc(self) -> str:
        return "Check, show or steer the limits of scrapy-polite"

    def long_desc(self) -> str:
        return (
            "check says which spiders are paced and what to change, and sends nothing. "
            "summary says which runs were incomplete or slowed, or with a KEY how hard that site "
            "was crawled, and exits 1 if a run is incomplete. "
            "status shows what each key waits for. hold stops a key on every worker. forget drops "
            "a key's hold, quota, lockouts and learned rate. set changes its rule on every worker, "
            "and unset undoes that. Those five work on the crawl's POLITE_STORE, on its JOBDIR "
            "once it has stopped, or else on what the project remembers for its next runs. "
            "explain shows the keys and the rules that a URL gets. A time is seconds, or has a "
            "unit: 10m, 2h."
        )

    def add_options(self, parser: ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument(
            "--json", action="store_true", help="check, status, summary: print JSON"
        )
        parser.add_argument("--since", metavar="TIME", help="summary: 7d or a date, instead of 24h")
        parser.add_argument("--watch", action="store_true", help="status: repeat until Ctrl-C")
        parser.add_argument("--all", action="store_true", help="hold, forget: in place of KEY")
        parser.add_argument("--for", metavar="TIME", help="set: undo the change after this time")
        parser.add_argument("--spider", metavar="NAME", help="use this spider's settings, or runs")

    def run(self, args: list[str], opts: Namespace) -> None:
        if not args:
            raise UsageError
        action, *arguments = args
        if unknown := next((arg for arg in args if arg.startswith("--")), None):
            raise UsageError(f"{unknown} is not an option")
        for option, allowed in _OPTIONS.items():
            if vars(opts)[option] and action not in allowed:
                raise UsageError(f"--{option} goes with {' and '.join(allowed)} only")
        fewest, most = _ARGUMENTS.get(action, (1, 0))
        if not fewest <= len(arguments) + opts.all <= most:
            raise UsageError(f"expected {self.syntax()}")
        action += "_all" * opts.all

        from scrapy_polite.cli.actions import Actions, say
        from scrapy_polite.cli.check import check
        from scrapy_polite.cli.summary import summary
        from scrapy_polite.errors import FormatError, SettingError

        assert self.settings is not None
        try:
            if action in ("check", "summary"):
                argument = next(iter(arguments), None)
                text, has_failed = (
                    check(self.settings, argument or opts.spider, as_json=opts.json)
                    if action == "check"
                    else summary(self.settings, argument, opts)
                )
                self.exitcode = int(has_failed)
                return say(text)
            getattr(actions := Actions(self.settings, opts), action)(*arguments)
            if action not in ("status", "explain"):
                actions.say_reach()
        except (KeyboardInterrupt, BrokenPipeError):
            pass
        except (SettingError, FormatError, ConnectionError) as error:
            what = "The store is unreachable: " if isinstance(error, ConnectionError) else ""
            print(f"{what}{error}", file=sys.stderr)
            self.exitcode = 1
