"""Each judge reads the records of a run, and yields one line for every broken promise.

They allow only for what no crawler could help:

- Transit. A request that is slow to arrive shortens the next gap at the host, so a gap is
  counted from when the first request left to when the second arrived.
- News in transit. Where a host has several lanes, another request may leave before a refusal has
  reached the store, and none can reach it while it is frozen. With one lane there is no allowance.
- A failover counts as a freeze, from the command until the address leads to the new primary. No
  server that the workers can reach takes a write in that time.
- A killed worker. What a host told it is lost, if it died before it could tell the store.

A full Redis and deleted keys excuse nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from math import inf
from statistics import median

from benchmarks.chaos.records import Ending, Records, Visit

# Each worker reads the store's clock through a socket, so no two agree exactly.
CLOCK_ERROR = 0.02
# From a host's answer through a worker to the store, and back to a peer, on a busy machine.
NEWS_TIME = 1.0
# A hidden limit can only be found by meeting it.
FREE_REFUSALS, MAX_REFUSED_SHARE = 10, 0.1
# Longer than any hold here, with a freeze and a lease on top.
MAX_SILENCE = 45.0
MAX_GROWTH_MB = 5.0


def early_after_a_refusal(records: Records) -> Iterator[str]:
    for host, visits in records.visits.items():
        has_lanes = records.limits[host].lanes > 1
        for index, refusal in enumerate(visits):
            if not refusal.wait or _died_with_it(records, refusal):
                continue
            known_from = _told_by(records, refusal) if has_lanes else -inf
            for visit in visits[index + 1 :]:
                early_by = refusal.end + refusal.wait - visit.start
                if early_by <= CLOCK_ERROR:
                    break
                if visit.left > known_from:
                    yield _fault(records, visit, f"{early_by:.2f} s early, of {refusal.wait:g} s")


def early_for_an_interval(records: Records) -> Iterator[str]:
    for host, visits in records.visits.items():
        limits, has_stated = records.limits[host], False
        for before, visit in pairwise(visits):
            if before.is_robots and before.status == 200 and not _died_with_it(records, before):
                has_stated = True
            # A worker that asks for robots.txt just behind another cannot know what it says.
            is_known = has_stated and not (before.is_robots and visit.is_robots)
            least = max(limits.interval, limits.crawl_delay if is_known else 0)
            if least and (gap := visit.start - before.left) < least - CLOCK_ERROR:
                yield _fault(records, visit, f"{gap:.2f} s after the last, not {least:g} s")


def over_a_load(records: Records) -> Iterator[str]:
    """Each request needs a lane that is done with its last request and the rest after that."""
    for host, visits in records.visits.items():
        limits = records.limits[host]
        share = min(limits.max_load / limits.lanes, 100)
        free_at = [-inf] * limits.lanes
        for visit in visits:
            free_at.sort()
            if (early_by := free_at[0] - visit.start) > CLOCK_ERROR:
                yield _fault(records, visit, f"{early_by:.2f} s early for {limits.max_load}% load")
            free_at[0] = visit.start + (visit.end - visit.start) * 100 / share


def over_a_quota(records: Records) -> Iterator[str]:
    for host, visits in records.visits.items():
        if not (quota := records.limits[host].quota):
            continue
        windows = defaultdict(list)
        for visit in visits:
            if visit.window is not None:
                windows[visit.window].append(visit)
        for counted in windows.values():
            untold = sum(_died_with_it(records, visit) for visit in counted)
            for visit in counted[quota[0] + untold :]:
                yield _fault(records, visit, f"beyond a quota of {quota[0]}")


def over_a_hidden_limit(records: Records) -> Iterator[str]:
    for host, visits in records.visits.items():
        refused = sum(visit.status == 429 for visit in visits)
        allowed = FREE_REFUSALS + MAX_REFUSED_SHARE * len(visits)
        if records.limits[host].hidden_rate and refused > allowed:
            yield f"{host} refused {refused} of {len(visits)} requests"


def lost(records: Records) -> Iterator[str]:
    """Each start URL, and each link that a callback saw, must end somewhere."""
    visits = [visit for of_host in records.visits.values() for visit in of_host]
    links = {visit.url: visit.links for visit in visits if visit.links}
    events = [(name, event) for name, of_worker in records.outcomes.items() for event in of_worker]
    failed = {event.url for _, event in events if event.kind == "error"}
    owed = {*records.start_urls, *(visit.url for visit in visits if not visit.is_robots)}
    # A worker that closes waits only a few seconds for Redis, and says if that was not enough.
    cut_short = {name for name, log in records.logs.items() if "did not reach it" in log}
    cut_short.update(records.kills)
    for worker, event in events:
        # Such a worker's page comes again, and owes its links only once that has succeeded.
        is_redone = worker in cut_short and (event.url in records.saved or event.url in failed)
        if event.kind == "page" and not is_redone:
            owed.update(links.get(event.url, ()))
    for url in sorted(owed - records.saved - {event.url for _, event in events}):
        yield f"{url} reached no callback, no errback and no saved queue"


def stalled(records: Records) -> Iterator[str]:
    """A fleet that sends nothing would satisfy every other judge."""
    for host, visits in records.visits.items():
        times = sorted([records.began, *(visit.start for visit in visits)])
        # A host whose pages have all ended is rightly left alone.
        if not visits or any(url.startswith(f"http://{host}.") for url in records.saved):
            times.append(records.ended)
        silence, since = max((later - earlier, earlier) for earlier, later in pairwise(times))
        if silence > MAX_SILENCE or not visits:
            yield f"{host} heard nothing for {silence:.0f} s from {since - records.began:.0f} s"


def crashed(records: Records) -> Iterator[str]:
    for worker, log in records.logs.items():
        reason = records.close_reasons.get(worker)
        if worker not in records.kills and reason != "shutdown":
            yield f"{worker} did not close on Ctrl-C: its reason is {reason}"
        # Scrapy itself logs a traceback for a robots.txt that it cannot get.
        for entry in log.split("Traceback (most recent call last):")[:-1]:
            line = entry.rstrip().rpartition("\n")[2]
            if "ERROR" in line and "downloadermiddlewares.robotstxt" not in line:
                yield f"{worker} logged a traceback: {line}"


def meddled(records: Records) -> Iterator[str]:
    """`scrapy check`, `parse` and `fetch` are given a page of another site."""
    for tool, has_worked in records.tools.items():
        if not has_worked:
            yield f"{tool} did not fetch its own page and exit with 0"
    for visits in records.visits.values():
        for visit in visits:
            if visit.worker in records.tools:
                yield _fault(records, visit, "taken from the fleet's queue")


def leaked(records: Records) -> Iterator[str]:
    if (growth := memory_growth(records)) > MAX_GROWTH_MB:
        yield f"a worker grew by {growth:.1f} MB after it had warmed up"


def memory_growth(records: Records) -> float:
    """From the second quarter of the run to the last. Caches and pools fill in the first."""
    sizes, quarter = records.memory, len(records.memory) // 4
    return median(sizes[-quarter:]) - median(sizes[quarter : 2 * quarter]) if quarter else 0.0


JUDGES: dict[str, Callable[[Records], Iterator[str]]] = {
    "Nothing was early after a refusal": early_after_a_refusal,
    "Nothing was early for an interval or a Crawl-delay": early_for_an_interval,
    "No max_load was exceeded": over_a_load,
    "No quota was exceeded": over_a_quota,
    "Hidden limits were learned": over_a_hidden_limit,
    "Nothing was lost": lost,
    "No host was forgotten": stalled,
    "No worker failed by itself": crashed,
    "No tool took the fleet's requests": meddled,
    "Memory stayed flat": leaked,
}

Endings = dict[str, list[Ending]]  # by fault


def finished_with_pages_missing(endings: Endings) -> Iterator[str]:
    for fault, ending in _each(endings):
        if ending.reason == "finished" and ending.missing:
            yield f"{fault}: finished, but {ending.missing} pages are missing"


def hung(endings: Endings) -> Iterator[str]:
    for fault, ending in _each(endings):
        if ending.has_hung:
            yield f"{fault}: it hung, with {ending.missing} pages missing"


def closed_for_another_reason(endings: Endings) -> Iterator[str]:
    """A reason of ours is wrong too, if the fault could have been ridden out."""
    for fault, ending in _each(endings):
        if not ending.has_hung and ending.reason not in ending.expected:
            yield f"{fault}: its reason is {ending.reason}, not {' or '.join(ending.expected)}"


ENDING_JUDGES: dict[str, Callable[[Endings], Iterator[str]]] = {
    "No crawl finished with pages missing": finished_with_pages_missing,
    "No crawl hung": hung,
    "Each crawl finished, or closed with the reason for its fault": closed_for_another_reason,
}


def _each(endings: Endings) -> Iterator[tuple[str, Ending]]:
    return ((fault, ending) for fault, of_fault in endings.items() for ending in of_fault)


def _told_by(records: Records, visit: Visit) -> float:
    """When the whole fleet must know what a host said in its answer."""
    told_by = visit.end + NEWS_TIME
    for frozen, thawed in sorted(records.freezes + records.failovers):
        if frozen < told_by and thawed > visit.end:
            told_by = max(told_by, thawed + NEWS_TIME)
    return told_by


def _died_with_it(records: Records, visit: Visit) -> bool:
    return records.kills.get(visit.worker, inf) < _told_by(records, visit)


def _fault(records: Records, visit: Visit, what: str) -> str:
    return f"at {visit.start - records.began:.2f} s, {visit.url} from {visit.worker}: {what}"
