from types import SimpleNamespace

import pytest

from tests.support.site import keeps_interval


@pytest.mark.parametrize(
    ("starts", "is_kept"), [([0, 10, 20], True), ([0, 0], False), ([0, 30, 30], False)]
)
def test_the_check_of_an_interval_can_fail(starts, is_kept):
    """Two hits at one moment break it, wherever they come."""
    assert keeps_interval([SimpleNamespace(start=start) for start in starts], 10) is is_kept
