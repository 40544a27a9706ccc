"""A proxy that is itself at fault is set aside, and no request ever goes around the pool."""

import pytest

from scrapy_polite.exits import is_exit_fault


@pytest.mark.parametrize(
    ("message", "is_fault"),
    [
        ("407 Proxy Authentication Required", True),
        ("Invalid username/password", True),
        ("502 Bad Gateway", False),
        ("Proxy Server could not connect: Host unreachable.", False),
    ],
)
def test_a_proxy_is_blamed_for_its_login_but_not_for_the_site(message, is_fault):
    """The errors of httpx, for HTTP and SOCKS proxies, are told apart through Scrapy's wrapper."""
    error = Exception(message)
    error.__cause__ = type("ProxyError", (Exception,), {})(message)
    assert is_exit_fault(error) is is_fault
