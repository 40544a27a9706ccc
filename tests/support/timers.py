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
    return {
        timer: seconds
        for timer, function, seconds in _pending()
        if getattr(function, "__module__", "").startswith("scrapy_polite")
    }


def cancel_leaked():
    """Return the functions that timers of ours would still call."""
    functions = {timer: function for timer, function, _ in _pending()}
    leaked = []
    for timer in ours():
        leaked.append(inspect.getclosurevars(functions[timer]).nonlocals.get("function"))
        timer.cancel()
    return leaked
