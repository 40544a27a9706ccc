"""The key states in the JOBDIR of a crawl that is not running, for the command and the handle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from scrapy_polite._util.claims import is_claimed
from scrapy_polite._util.machine import machine
from scrapy_polite.errors import SettingError
from scrapy_polite.stores import codec, state_file
from scrapy_polite.stores.swapping import Swap, Swapped


class JobdirBackend:
    """A backend over the memory store's file. It refuses the file while a crawl is using it.

    It reads the whole file for each swap, and writes it afresh if the swap changes anything.
    """

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise SettingError(f"JOBDIR: no crawl has made {folder.absolute()} yet")
        self.folder = folder
        self.name = f"JOBDIR {folder}"
        self._path = folder / state_file.NAME

    def swap(self, swaps: Sequence[Swap], earliest: float, latest: float) -> Swapped:
        now, texts = machine().time(), self._read()
        found = [texts.get(swap.key, "") for swap in swaps]
        if found != [swap.expected for swap in swaps]:
            return Swapped(now, found)
        if changed := {swap.key: swap.new for swap in swaps if swap.new}:
            states = {key: codec.decode(text, self.name) for key, text in (texts | changed).items()}
            try:
                state_file.write(self._path, (state_file.line(*item) for item in states.items()))
            except OSError as error:
                raise SettingError(f"{self._path} cannot be written: {error.strerror}") from None
        return Swapped(now, None)

    def keys(self) -> list[str]:
        return list(self._read())

    def close(self) -> None:
        pass

    def _read(self) -> dict[str, str]:
        if is_claimed(self._path):
            raise SettingError(
                f"A crawl is running on {self.name}, and keeps its limits in memory. Stop it "
                "first, or give the crawl and this command the same POLITE_STORE."
            )
        states = state_file.load(self._path, machine().time())
        return {key: codec.encode(state) for key, state in states.items()}
