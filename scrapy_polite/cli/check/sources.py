"""Reads the project's own code: for the line of a setting, and for waits that it makes itself."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from scrapy_polite._util.classes import descends_from
from scrapy_polite.config.set_up import MIDDLEWARES, STOCK_RETRY, Finding

_SEE = 'The page "Replace your own retry code" has the details.'
_OWN_RETRY = Finding("The project has retry code of its own.", f"Ours can replace it. {_SEE}")
# By what a call or an assignment spells. The last two are findings only in a downloader middleware.
_WAITS = {
    r"time\.sleep": Finding(
        "time.sleep blocks the loop, and with it every other site.",
        f"Delete it. Retries and refusals are waited out without it. {_SEE}",
    ),
    r".*engine\.pause": Finding(
        "engine.pause() stops every site, and not only the one that refused.",
        f"Delete it. A 429 holds its own site. {_SEE}",
    ),
    r".*slot.*\.delay": Finding(
        "A change of a slot's delay has no effect, since ThrottleMiddleware sets that.",
        "Delete it, or use POLITE_KEYS or Throttle.set().",
    ),
    r"asyncio\.sleep|.*\b(deferLater|call_?[lL]ater)": Finding(
        "A middleware waits by itself, which may add to our wait.",
        f'Delete it, or put "polite_delay" in the request\'s meta. {_SEE}',
    ),
    r".*\b(get_retry_request|_retry)": _OWN_RETRY,
}
_WORTH_PARSING = re.compile(r"sleep|pause|\.delay|[lL]ater|[rR]etry")


def is_own(path: str) -> bool:
    """Whether the file is the project's, and not Python's, a library's or ours."""
    ours = str(Path(__file__).parents[2])
    is_installed = re.search(r"(site|dist)-packages|[/\\]lib[/\\]python\d|^<", path)
    return bool(path) and not is_installed and not path.startswith(ours + os.sep)


def place(path: str, number: int) -> str:
    return f"{path.removeprefix(os.getcwd() + os.sep)}:{number}"  # noqa: PTH109


def line_of(setting: str, spider: type, settings: BaseSettings) -> str:
    """Where the spider gives the setting, or else where the project does."""
    is_the_spiders = settings.getpriority(setting) == SETTINGS_PRIORITIES["spider"]
    for kind in spider.__mro__ if is_the_spiders else ():
        if (node := _class_in_source(kind)) and (
            found := _mention(_path(kind), setting, node.lineno, node.end_lineno)
        ):
            return found
    if setting and not is_the_spiders:
        return _mention(_settings_path(), setting)
    node = _class_in_source(spider)
    return place(_path(spider), node.lineno) if node else ""


def overwritten_settings() -> Iterator[Finding]:
    """A snippet that is pasted at the end of settings.py replaces an earlier dict of that name."""
    path, earlier = _settings_path(), {"ADDONS": "{}", MIDDLEWARES: "{}"}
    for node in _parse(path).body:
        if isinstance(node, ast.Assign) and (name := ast.unparse(node.targets[0])) in earlier:
            before, earlier[name] = earlier[name], ast.unparse(node.value)
            if before != "{}" and name not in earlier[name]:
                drops_us = "scrapy_polite" in before and "scrapy_polite" not in earlier[name]
                problem = f"{name} is set twice, so the entries of the first dict are lost."
                yield Finding(problem, "Join the two.", name, drops_us, place(path, node.lineno))


def own_waits(component: Any, *, is_downloader_middleware: bool = False) -> list[Finding]:
    """The retry, delay and pause code in a class of the project and in its ancestors."""
    found = []
    patterns = list(_WAITS.items())[: None if is_downloader_middleware else -2]
    for kind in getattr(component, "__mro__", ()):
        path = _path(kind)
        text = "".join(linecache.getlines(path)) if is_own(path) else ""
        if not (_WORTH_PARSING.search(text) and (node := _class_in_source(kind))):
            continue
        if is_subclass := descends_from(kind, STOCK_RETRY):
            found.append(_OWN_RETRY._replace(place=place(path, node.lineno)))
        for number, spelling in _spellings(node, _parse(path)):
            found += [
                finding._replace(place=place(path, number))
                for pattern, finding in patterns
                if re.fullmatch(pattern, spelling) and not (is_subclass and finding is _OWN_RETRY)
            ]
    return found


@cache
def _spellings(node: ast.ClassDef, module: ast.Module) -> list[tuple[int, str]]:
    """What the class and the functions that it uses call or set, with imported names in full."""
    imported = {
        name.asname or name.name: f"{getattr(line, 'module', '')}.{name.name}".lstrip(".")
        for line in ast.walk(module)
        if isinstance(line, ast.Import | ast.ImportFrom)
        for name in line.names
    }
    used = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    found = []
    helpers = [f for f in module.body if isinstance(f, ast.FunctionDef) and f.name in used]
    for part in (part for each in (node, *helpers) for part in ast.walk(each)):
        is_set = isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
        if isinstance(part, ast.Call | ast.Attribute) and (is_set or isinstance(part, ast.Call)):
            first, dot, rest = ast.unparse(getattr(part, "func", part)).partition(".")
            found.append((part.lineno, imported.get(first, first) + dot + rest))
    return found


def _mention(path: str, setting: str, first: int = 1, last: int | None = None) -> str:
    """The last such line, since a later assignment wins."""
    lines = list(enumerate(linecache.getlines(path), 1))[first - 1 : last]
    numbers = [n for n, line in lines if re.match(rf"[^#]*\b{re.escape(setting)}\b", line)]
    return place(path, numbers[-1]) if numbers else ""


def _class_in_source(kind: type) -> ast.ClassDef | None:
    classes = _classes_in(path) if is_own(path := _path(kind)) else {}
    return classes.get(kind.__name__)


@cache
def _classes_in(path: str) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in _parse(path).body if isinstance(node, ast.ClassDef)}


@cache
def _parse(path: str) -> ast.Module:
    return ast.parse("".join(linecache.getlines(path)).removeprefix("\ufeff"))


def _path(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


def _settings_path() -> str:
    module = sys.modules.get(os.environ.get("SCRAPY_SETTINGS_MODULE", ""))
    return getattr(module, "__file__", None) or ""
