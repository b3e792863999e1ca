"""Gives out the columns of the shared table."""

from itertools import chain

from msgspec import Struct

from proxy.link.table import FIRST_COLUMN, MAX_COLUMNS


class Columns(Struct):
    """They are given in rotation, so that one is used again only when its last requests are long gone."""

    taken: set[int] = set()
    keys: dict[str, int] = {}  # By each client's name.
    last: int = MAX_COLUMNS

    def take(self) -> int:
        for column in chain(range(self.last + 1, MAX_COLUMNS), range(FIRST_COLUMN, self.last)):
            if column not in self.taken:
                self.taken.add(column)
                self.last = column
                return column
        raise OverflowError(f"Lifeline takes at most {MAX_COLUMNS - FIRST_COLUMN} backends and keys")

    def free(self, column: int) -> None:
        self.taken.discard(column)

    def for_keys(self, names: set[str]) -> dict[str, int]:
        for name in self.keys.keys() - names:
            self.free(self.keys.pop(name))
        for name in names - self.keys.keys():
            self.keys[name] = self.take()
        return self.keys
