"""``scrapy polite``. Scrapy imports this module for every command, so the rest loads on use."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace

from scrapy.commands import ScrapyCommand
from scrapy.exceptions import UsageError

_ARGUMENTS = {"status": (0, 1), "hold": (2,), "forget": (1,), "explain": (1,)}


class Command(ScrapyCommand):
    requires_crawler_process = False

    def syntax(self) -> str:
        return "status [KEY] | hold KEY SECONDS | forget KEY | explain URL"

    def short_desc(self) -> str:
        return "Show or steer the limits of scrapy-polite"

    def long_desc(self) -> str:
        return (
            "status shows what each key waits for. hold stops a key on every worker. forget drops "
            "a key's hold, quota, lockouts and learned rate. These three need the POLITE_STORE of "
            "the crawl. explain shows the key and the rule that the settings give a URL."
        )

    def add_options(self, parser: ArgumentParser) -> None:
        super().add_options(parser)
        parser.add_argument("--json", action="store_true", help="status: print one line of JSON")
        parser.add_argument("--watch", action="store_true", help="status: repeat until Ctrl-C")
        parser.add_argument("--spider", metavar="NAME", help="use this spider's own settings too")

    def run(self, args: list[str], opts: Namespace) -> None:
        if not args:
            raise UsageError
        action, *arguments = args
        if unknown := next((arg for arg in args if arg.startswith("--")), None):
            raise UsageError(f"{unknown} is not an option")
        if len(arguments) not in _ARGUMENTS.get(action, ()):
            raise UsageError(f"expected {self.syntax()}")
        if action != "status" and (opts.json or opts.watch):
            raise UsageError("--json and --watch go with status only")

        from scrapy_polite.cli.actions import Actions
        from scrapy_polite.errors import FormatError, SettingError

        assert self.settings is not None
        try:
            getattr(Actions(self.settings, opts), action)(*arguments)
        except (KeyboardInterrupt, BrokenPipeError):
            pass
        except (SettingError, FormatError, ConnectionError) as error:
            what = "The store is unreachable: " if isinstance(error, ConnectionError) else ""
            print(f"{what}{error}", file=sys.stderr)
            self.exitcode = 1
