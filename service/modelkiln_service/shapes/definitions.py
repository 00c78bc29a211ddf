"""The symbols whose values follow from the others, indexed so that a new definition rewrites only those it affects."""

from __future__ import annotations

from modelkiln_service.shapes.sizes import Size, Symbolic, linear_factor, substitute
from modelkiln_service.shapes.trail import Trail


class Definitions:
    """A definition that is linear in one symbol is a link, as in union-find: it is rewritten when it is next read.

    Otherwise `A9 == A8`, `A8 == A7`, ... would rewrite the whole chain at each step.
    """

    def __init__(self, trail: Trail) -> None:
        self._trail = trail
        self.values: dict[str, Size] = {}
        """Only a link can be out of date, and never where its value is known to be an integer."""
        self._links: dict[str, dict[str, None]] = {}
        """By symbol, the links that mention it, and perhaps some that once did."""
        self._users: dict[str, dict[str, None]] = {}
        """Likewise for the other definitions."""

    def fill_from(self, other: Definitions) -> None:
        for name, value in other.values.items():
            self._store(name, value)

    def resolve(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if self._links:
            for name in size.symbols:
                self._compress(name)
        return substitute(size, self.values)

    def add(self, name: str, value: Size) -> None:
        """The value must be resolved. Raises `ZeroDivisionError` if another definition then divides by zero."""
        self._store(name, value)
        changed = [name]
        for user in list(self._users.get(name, ())):
            self._store(user, substitute(self.values[user], {name: value}))
            changed.append(user)
        while changed:
            if isinstance(number := self.values[target := changed.pop()], int):
                for link in self._links.get(target, ()):
                    if isinstance(old := self.values[link], Symbolic) and target in old.symbols:
                        self._store(link, substitute(old, {target: number}))
                        changed.append(link)

    def _compress(self, name: str) -> None:
        path = []
        while isinstance(value := self.values.get(name), Symbolic) and len(value.symbols) == 1:
            path.append(name)
            (name,) = value.symbols
        for link in reversed(path):
            if (value := substitute(self.values[link], self.values)) is not self.values[link]:
                self._store(link, value)

    def _store(self, name: str, value: Size) -> None:
        if isinstance(value, Symbolic):
            index = self._links if linear_factor(value) else self._users
            for mentioned in value.symbols:
                self._trail.add_member(index, mentioned, name)
        self._trail.put(self.values, name, value)
