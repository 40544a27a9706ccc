"""Rules for keys within a host, and a check that a crawl kept them."""

from itertools import pairwise

RULES = {
    "a.test": {"quota": ["4/2s", "9/11s"]},
    "a.test/search": {"quota": "2/5s", "per": "meta:user"},
    "a.test/items": {"rate": "2/s", "quota": "3/4s"},
}


TARGETS = [("a.test", 0), ("a.test/search", 0), ("a.test/search", 1), ("a.test/items", 0)]


def busiest(starts, seconds):
    return max(
        (sum(0 <= other - start < seconds for other in starts) for start in starts), default=0
    )


def check_windows(sent):
    """*sent* has the start and the target of each request that left."""

    def starts(*targets):
        return [start for start, target in sent if target in targets]

    assert busiest(starts(*TARGETS), 2) <= 4
    assert busiest(starts(*TARGETS), 11) <= 9
    assert all(busiest(starts(target), 5) <= 2 for target in TARGETS[1:3])
    assert busiest(starts(TARGETS[3]), 4) <= 3
    assert all(later - earlier >= 0.499 for earlier, later in pairwise(starts(TARGETS[3])))
