"""Reads the project's own code: for the line of a setting, and for its own waits and fetches."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from scrapy_polite._util.classes import descends_from
from scrapy_polite.config.set_up import MIDDLEWARES, STOCK_RETRY, Finding

_SEE = 'The page "Replace your own retry code" has the details.'
# No advice may say only to delete a wait, since the site may require that wait.
_KEEP_THE_WAIT = (
    "If the site requires this wait, replace it before you delete it. A wait between requests is "
    'an "interval" in POLITE_KEYS. A wait after some answer is a polite_verdict that returns '
    'Verdict("overloaded", wait=SECONDS). A wait before one request is "polite_delay" in its meta. '
    f"{_SEE}"
)
_OWN_RETRY = Finding(
    "The project has retry code of its own.", f"Ours can replace it. {_KEEP_THE_WAIT}"
)
_SPIDER = "the spider"
_EVERYWHERE = None
# Marks a name that is not imported, so that a variable named "requests" is not that library.
_LOCAL = "local:"
# By what a call or an assignment spells: the finding, and the components in which it is one.
_FINDINGS: dict[str, tuple[Finding, tuple[str, ...] | None]] = {
    r"time\.sleep": (
        Finding("time.sleep blocks the loop, and with it every other site.", _KEEP_THE_WAIT),
        _EVERYWHERE,
    ),
    r".*engine\.pause": (
        Finding("engine.pause() stops every site, not only the one that refused.", _KEEP_THE_WAIT),
        _EVERYWHERE,
    ),
    r".*slot.*\.delay": (
        Finding(
            "A change of a slot's delay has no effect, since ThrottleMiddleware sets that.",
            'Give that delay as an "interval" in POLITE_KEYS, or to Throttle.set(). Until then, '
            "the site does not get it.",
        ),
        _EVERYWHERE,
    ),
    r"asyncio\.sleep|.*\b(deferLater|call_?[lL]ater)": (
        Finding("A middleware waits by itself, which may add to our wait.", _KEEP_THE_WAIT),
        (MIDDLEWARES,),
    ),
    r".*\b(get_retry_request|_retry)": (_OWN_RETRY, (MIDDLEWARES,)),
    # A pipeline's or an extension's client more likely talks to the project's own services.
    r"(requests|httpx|aiohttp|urllib3|cloudscraper|curl_cffi)(\.\w+)*\.(get|post|head|put|patch"
    r"|request|stream|\w*[sS]ession|\w*Client|PoolManager|create_scraper)"
    r"|urllib\.request\.(urlopen|urlretrieve|build_opener)": (
        Finding(
            "Pages are fetched with requests or another client, so no limit or hold binds them.",
            "Yield a scrapy.Request, or await self.crawler.engine.download_async(request). That "
            "also keeps the loop free.",
        ),
        (_SPIDER, MIDDLEWARES),
    ),
}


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


def own_code(component: Any, role: str = _SPIDER) -> list[Finding]:
    """The code that waits, retries or fetches, in a class of the project and in its ancestors.

    *role* is the setting that lists the component.
    """
    found = []
    patterns = [(p, f) for p, (f, roles) in _FINDINGS.items() if not roles or role in roles]
    for kind in getattr(component, "__mro__", ()):
        if not (node := _class_in_source(kind)):
            continue
        if is_subclass := descends_from(kind, STOCK_RETRY):
            found.append(_OWN_RETRY._replace(place=place(_path(kind), node.lineno)))
        found += [
            finding._replace(place=line)
            for line, spelling in _with_helpers(node, sys.modules[kind.__module__])
            for pattern, finding in patterns
            if re.fullmatch(pattern, spelling) and not (is_subclass and finding is _OWN_RETRY)
        ]
    return found


@cache
def _with_helpers(node: ast.ClassDef, module: ModuleType) -> list[tuple[str, str]]:
    """The spellings of the class, and of all that it uses from the project, however indirectly."""
    found: list[tuple[str, str]] = []
    reached: list[tuple[ast.stmt, ModuleType]] = [(node, module)]
    for definition, home in reached:  # the list grows by what each definition uses
        spellings, used = _read(definition, home)
        found += spellings
        reached += [each for each in used if each not in reached]
    return list(dict.fromkeys(found))


@cache
def _read(
    definition: ast.stmt, module: ModuleType
) -> tuple[list[tuple[str, str]], list[tuple[ast.stmt, ModuleType]]]:
    """The line and spelling of what it calls or sets, and the definitions it uses."""
    spellings = []
    used: dict[tuple[ast.stmt, ModuleType], None] = {}
    for part in _parts(definition):
        if isinstance(part, ast.Name | ast.Attribute):
            home, _, name = _spelling(part, module).rpartition(".")
            other = sys.modules.get(home) if home else module
            if other and (found := _definitions_in(other).get(name.removeprefix(_LOCAL))):
                used[found, other] = None
        for each in _called_or_set(part):
            if isinstance(each, ast.Name | ast.Attribute):
                spellings.append((place(_file(module), each.lineno), _spelling(each, module)))
    return spellings, list(used)


def _called_or_set(part: ast.AST) -> list[ast.expr]:
    if isinstance(part, ast.Call):
        calls_an_argument = re.search("[tT]hread|executor|partial", ast.unparse(part.func))
        return [part.func, *part.args] if calls_an_argument else [part.func]
    return [part] if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) else []


def _parts(definition: ast.stmt) -> Iterator[ast.AST]:
    """Leaves out a class's bases, which `own_code` reads, and methods that run after closing."""
    for child in definition.body if isinstance(definition, ast.ClassDef) else [definition]:
        if getattr(child, "name", "") not in ("closed", "spider_closed"):
            yield from ast.walk(child)


def _spelling(node: ast.Name | ast.Attribute, module: ModuleType) -> str:
    """With an imported name in full."""
    first, dot, rest = ast.unparse(node).partition(".")
    return _imports_in(module).get(first, _LOCAL + first) + dot + rest


@cache
def _imports_in(module: ModuleType) -> dict[str, str]:
    imported = {}
    for line in ast.walk(_parse(_file(module))):
        if isinstance(line, ast.Import):
            for name in line.names:
                first = name.name.partition(".")[0]
                imported[name.asname or first] = name.name if name.asname else first
        elif isinstance(line, ast.ImportFrom):
            home = "." * line.level + (line.module or "")
            with suppress(ImportError):
                home = resolve_name(home, module.__package__)
            imported |= {name.asname or name.name: f"{home}.{name.name}" for name in line.names}
    return imported


@cache
def _definitions_in(module: ModuleType) -> dict[str, ast.stmt]:
    """The functions, classes and variables of a module, if it is the project's."""
    found: dict[str, ast.stmt] = {}
    for node in _parse(path).body if is_own(path := _file(module)) and path.endswith(".py") else []:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = node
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
    return _file(sys.modules.get(kind.__module__))


def _settings_path() -> str:
    return _file(sys.modules.get(os.environ.get("SCRAPY_SETTINGS_MODULE", "")))


def _file(module: ModuleType | None) -> str:
    return getattr(module, "__file__", None) or ""
