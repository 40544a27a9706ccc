"""The record that each crawl leaves of its run, for ``scrapy polite summary``.

A run has one record for each hour in which it runs, named ``run:HOUR:ID``. That record has the
run's totals so far, and each site's requests by the minute since the record before. It is rewritten
as the run goes, and is left to expire once its hour is over. So a record's size does not grow with
the run, and a reader can pass over old records by their names.

While it runs, a crawl also keeps up ``alive:ID``, which expires soon after its process has died.
"""

FORMAT = 1
RUN, ALIVE = "run:", "alive:"
KEEP_FOR = 30 * 86400.0
# The row in which a record sums up the keys that it does not list.
OTHERS = "(other)"


def hour_name(moment: float) -> str:
    """Names sort as their hours do."""
    return f"{max(int(moment // 3600), 0):08}"
