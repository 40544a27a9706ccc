"""The decorator for the values that every request builds, and then reads field by field.

A named tuple is slow to read, and a frozen dataclass is slow to build. So these are plain classes
with slots, and it is mypy that forbids changing one. Copy them with `dataclasses.replace`.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    T = TypeVar("T")

    @dataclass_transform(frozen_default=True)
    def read_only(kind: type[T]) -> type[T]: ...

else:
    read_only = dataclass(slots=True)
