"""Property tests whose every example is a real crawl."""

from functools import wraps

from hypothesis import Phase, given, settings
from pytest_twisted import blockon
from twisted.internet.defer import ensureDeferred

from benchmarks import virtual_time
from tests.support import crawls, timers

# To shrink a failure takes minutes of crawls, so it is reported as it was found.
_PHASES = [Phase.explicit, Phase.generate]


def crawls_given(count, *strategies):
    """As Hypothesis's ``given``, with *count* examples, since a crawl is slow.

    Fixtures are set up once for all the examples, so each example is cleaned up after here. The
    clock runs on, but each example begins on a whole minute, since quotas are counted in batches
    that follow the time of day.
    """

    def decorate(test):
        @wraps(test)
        def run_example(*args, **kwargs):
            clock = virtual_time.running
            clock.sleep(-clock.now % 60)
            try:
                test(*args, **kwargs)
            finally:
                blockon(ensureDeferred(crawls.settle()))
                leaked = timers.cancel_all()
            assert not leaked

        return settings(max_examples=count, phases=_PHASES)(given(*strategies)(run_example))

    return decorate
