"""What the other tests rely on: a seed fixes a crawl's whole trace, and threads keep the time."""

import os
import subprocess
import sys

import pytest
from pytest_twisted import ensureDeferred

from tests.support.site import about
from tests.support.workers import ROOT, TIME_LIMIT

TRACE = """
import sys
from benchmarks import virtual_time
virtual_time.install()
from tests.support import traced_crawl
traced_crawl.main(*sys.argv[1:])
"""


@pytest.mark.reactor
@pytest.mark.wall_clock
def test_a_seed_fixes_the_whole_trace(request, tmp_path):
    """Each process has other ports, hashes and addresses, and gets another share of the CPU."""

    def trace(seed, hash_seed):
        (folder := tmp_path / f"{seed}-{hash_seed}").mkdir()
        ran = subprocess.run(
            [sys.executable, "-c", TRACE, request.config.getoption("reactor"), seed, folder],
            cwd=ROOT,
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT,
            check=True,
        )
        assert "Traceback" not in ran.stderr
        return ran.stdout.splitlines()

    first = trace("1", hash_seed="1")
    assert len(first) > 150
    assert trace("1", hash_seed="2") == first
    assert trace("2", hash_seed="1") != first


@ensureDeferred
async def test_the_loop_and_a_thread_wake_in_the_order_of_their_times(clock, crawl):
    woke, signal = [], clock.event()

    def work():
        clock.sleep(60)
        woke.append(clock.now)
        signal.wait(3600)
        woke.append(clock.now)

    clock.start_thread(work)
    await crawl.sleep(600)
    assert woke == about([60])
    signal.set()
    await crawl.settle()
    assert woke == about([60, 600])
