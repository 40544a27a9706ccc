"""Reads what a shared store knows of each key, as plain data and as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from scrapy.settings import BaseSettings

from scrapy_polite.config import Config
from scrapy_polite.config.set_up import QUEUE_FILE
from scrapy_polite.frontier.disk_queues import read_lengths
from scrapy_polite.policy import allowances, hours, turns
from scrapy_polite.policy.overrides import FOREVER, running
from scrapy_polite.policy.recall import with_words
from scrapy_polite.policy.rule import Rule
from scrapy_polite.policy.state import KeyState
from scrapy_polite.reporting.board import read_posts
from scrapy_polite.reporting.estimate import Estimate, time_for, with_outer_keys
from scrapy_polite.reporting.tally import describe_load
from scrapy_polite.reporting.text import (
    cause_of,
    counted,
    duration,
    printable,
    rate,
    table,
    time_in,
)
from scrapy_polite.stores.stopped import JobdirBackend
from scrapy_polite.stores.swapping import Backend, Swapper

FORMAT = 1
KEYS_PER_READ = 250
MAX_ROWS = 40
MAX_EXITS = 2


def read(
    settings: BaseSettings, config: Config, backend: Backend, key: str | None
) -> dict[str, Any]:
    """What `status --json` prints, for one key or for all. The most troubled come first."""
    posts = [] if isinstance(backend, JobdirBackend) else read_posts(settings, config)
    waiting: Counter[str] = sum((Counter(post.waiting) for post in posts), Counter())
    is_whole = bool(posts) and all(post.is_whole for post in posts)
    if isinstance(backend, JobdirBackend) and (path := backend.folder / QUEUE_FILE).exists():
        backend.keys()  # refuses a crawl that is running, before its queue is touched
        waiting, is_whole = Counter(read_lengths(path)), True
    keys = [
        name
        for name in {*backend.keys(), *with_outer_keys(config.keys, waiting)}
        if key in (None, name)
    ]
    if backend.name.startswith("redis"):
        waiting.update(_queued_in_redis(settings, config, keys))
    rows, with_inner_queues = [], with_outer_keys(config.keys, +waiting)
    for batch in in_batches(backend, keys):
        states, now = read_states(backend, batch)
        for name, state in zip(batch, states, strict=True):
            rule, count = config.keys.terms(name).rule, with_inner_queues.get(name, 0)
            row = _row(name, rule, state, now)
            estimate = time_for(rule, state, count, now) if count else None
            seconds, is_least = estimate or Estimate()
            row |= {"to_go": round(seconds, 1) or None, "to_go_is_least": is_least or not is_whole}
            queue = waiting[name] if is_whole or waiting[name] else None
            rows.append({**row, "queue": queue, "queue_is_exact": is_whole})
    rows.sort(
        key=lambda r: (
            not r["hold"],
            not r["set"],
            not r["locked_exits"],
            -(r["queue"] or 0),
            r["key"],
        )
    )
    return {"format": FORMAT, "store": backend.name, "workers": len(posts), "keys": rows}


def in_batches(backend: Backend, keys: Sequence[str]) -> Iterator[Sequence[str]]:
    """Small batches keep a shared store free for its workers. A JOBDIR is read whole anyway."""
    size = max(len(keys), 1) if isinstance(backend, JobdirBackend) else KEYS_PER_READ
    return (keys[start : start + size] for start in range(0, len(keys), size))


def read_states(backend: Backend, keys: Sequence[str]) -> tuple[Sequence[KeyState], float]:
    # A new Swapper remembers nothing, so it never writes back a state that has expired.
    states, now = Swapper(backend).apply([(keys, lambda found, at: (found, (found, at)))])[0]
    return states, now


def describe(status: dict[str, Any], key: str | None) -> str:
    rows = status["keys"]
    workers = counted(status["workers"], "running worker")
    lines = [f"{status['store']} at {time_in(0)}: {counted(len(rows), 'key')}, {workers}"]
    if not rows:
        what = "no key yet" if key is None else f"no key {printable(key)}"
        return f"{lines[0]}\nThe store has {what}."
    heads = "key", "pace", "limit", "in flight", "queue", "hold", "quota", "locked exits"
    most_exits = MAX_EXITS if key is None else None
    lines.append(table([heads, *(_cells(row, most_exits) for row in rows[:MAX_ROWS])], (1, 3, 4)))
    for row in [row for row in rows if row["set"]][:MAX_ROWS]:
        lines.append(f"Set on {printable(row['key'])}: {', '.join(map(_change, row['set']))}")
    for row in [row for row in rows if row["during"]][:MAX_ROWS]:
        lines.append(f"In force on {printable(row['key'])}: {printable('; '.join(row['during']))}")
    if (slowest := max(rows, key=lambda row: row["to_go"] or 0))["to_go"]:
        estimate = Estimate(slowest["to_go"], slowest["to_go_is_least"])
        lines.append(f"At this pace the queue of {printable(slowest['key'])} takes {estimate}.")
    if len(rows) > MAX_ROWS:
        lines.append(f"And {counted(len(rows) - MAX_ROWS, 'more key')}. --json lists all.")
    if not rows[0]["queue_is_exact"]:
        lines.append(
            "In queue, ? is unknown and + is at least: not every queue can be seen by key."
        )
    return "\n".join(lines)


def _queued_in_redis(settings: BaseSettings, config: Config, keys: list[str]) -> dict[str, int]:
    from scrapy_polite.stores.redis import Connection

    try:
        from scrapy_polite.frontier.exchange import read_queue_lengths
    except ImportError:  # a Redis store does not need scrapy-redis
        return {}
    url = config.store
    with closing(Connection.from_url(url) if url else Connection.from_settings(settings)) as link:
        return read_queue_lengths(link, config.store_prefix, keys)


def _row(key: str, rule: Rule, state: KeyState, now: float) -> dict[str, Any]:
    state = with_words(turns.without_ended_terms(rule, state, now), None, now)
    hold, down_since = turns.current_hold(rule, state, now), state.breaker.down_since
    give_up = turns.given_up(rule, state, now)
    pace = max(state.pace, state.spacing)
    held = {
        "seconds": round(hold.until - now, 3),
        "cause": hold.cause,
        "status": hold.status or None,
    }
    return {
        "key": key,
        "pace": pace.seconds or None,
        "limit": pace.cause or None,
        "load": round(state.capacity.load) if state.capacity.spells else None,
        "load_limit": state.capacity.limit or None,
        "in_flight": sum(lane.expires > now for lane in state.lanes),
        "hold": held if hold.until > now else None,
        "down_for": None if down_since is None else round(now - down_since, 3),
        "given_up": give_up.reason if give_up else None,
        "quota": [
            {"remaining": window.remaining, "resets_in": round(window.resets_at - now, 3)}
            for window in state.quota
            if window.resets_at > now
        ]
        + [
            {
                "remaining": own.as_quota(now).remaining,
                "resets_in": round(own.spent[-1].expires - now, 3),
            }
            for own in allowances.under(turns.current_rule(rule, state, now).quota, state.spent)
            if own.used(now)
        ],
        "set": [
            {
                "change": each.shown,
                "seconds": round(each.until - now, 3) if each.until < FOREVER else None,
            }
            for each in running(state.overrides, now)
        ],
        "during": [each.shown for each in hours.in_force(rule.during, now)],
        "locked_exits": {
            exit: round(until - now, 3) for exit, until in state.exits.locked(now).items()
        },
    }


def _change(entry: dict[str, Any]) -> str:
    left = "" if entry["seconds"] is None else f" ({duration(entry['seconds'])} left)"
    return printable(entry["change"]) + left


def _cells(row: dict[str, Any], most_exits: int | None) -> Sequence[str]:
    holds = []
    if hold := row["hold"]:
        holds.append(
            f"{duration(hold['seconds'])} left ({cause_of(hold['cause'], hold['status'])})"
        )
    if row["down_for"] is not None:
        holds.append(f"down for {duration(row['down_for'])}")
    if row["given_up"]:
        holds.append(f"given up ({row['given_up']})")
    quotas = [f"{q['remaining']} left for {duration(q['resets_in'])}" for q in row["quota"]]
    exits = [f"{printable(exit)} ({duration(left)})" for exit, left in row["locked_exits"].items()]
    if most_exits and len(exits) > most_exits:
        exits[most_exits:] = [f"{len(exits) - most_exits} more"]
    return (
        printable(row["key"]),
        rate(row["pace"]) if row["pace"] else "-",
        describe_load(row["load"], row["load_limit"] or "")
        if row["load"] and row["limit"] == "load"
        else printable(row["limit"] or "-"),
        str(row["in_flight"]),
        "?" if row["queue"] is None else f"{row['queue']}{'' if row['queue_is_exact'] else '+'}",
        *(", ".join(parts) or "-" for parts in (holds, quotas, exits)),
    )
