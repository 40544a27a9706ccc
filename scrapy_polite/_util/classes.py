"""Recognises a component's class without importing the package that may have made it."""

from __future__ import annotations

from typing import Any

from scrapy.utils.misc import load_object


def descends_from(component: Any, *prefixes: str) -> bool:
    """Whether the class, or the one at this path, has an ancestor whose own path begins so."""
    ancestors = getattr(component and load_object(component), "__mro__", ())
    return any(f"{kind.__module__}.{kind.__name__}".startswith(prefixes) for kind in ancestors)
