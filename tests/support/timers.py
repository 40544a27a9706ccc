"""Finds the package's pending timers, on whichever reactor is installed."""

import inspect


def _pending():
    """Each timer, with its function and the seconds until it rings."""
    from twisted.internet import reactor

    for call in reactor.getDelayedCalls():
        yield call, call.func, call.getTime() - reactor.seconds()
    # Under asyncio, Scrapy's call_later goes straight to the loop.
    if loop := getattr(reactor, "_asyncioEventloop", None):
        for handle in list(loop._scheduled):
            if not handle.cancelled():
                yield handle, handle._callback, handle.when() - loop.time()


def ours():
    """The seconds left on each timer of ours. All of them run inside the package's guard."""
    return {timer: seconds for timer, function, seconds in _pending() if _is_ours(function)}


def cancel_all():
    """Leave no timer to the next test. Return the functions that ours would still have called."""
    from twisted.internet import reactor

    leaked = []
    for timer, function, _ in list(_pending()):
        if _is_ours(function):
            leaked.append(inspect.getclosurevars(function).nonlocals.get("function"))
        if getattr(function, "__self__", None) is not reactor:
            timer.cancel()
    return leaked


def _is_ours(function):
    return (getattr(function, "__module__", None) or "").startswith("scrapy_polite")
