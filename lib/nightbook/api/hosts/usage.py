"""Which value of each parameter the code has used, where cells run in any order."""

import ast
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from nightbook.api.parameters import plain


class Usage:
    """A new value counts from when a cell that reads it runs. What training used stays, until it is run again."""

    def __init__(self, names: Iterable[str], namespace: dict[str, Any], earlier_code: Iterable[str]) -> None:
        self._names, self._namespace = list(names), namespace
        self._last_read = self.current()
        self._trained: dict[str, Any] = {}
        # In the order in which the cells first ran, which stands for their order in the notebook.
        self._reads: dict[Hashable, set[str]] = {None: {name for code in earlier_code for name in self._read_by(code)}}

    def current(self) -> dict[str, Any]:
        return {name: plain(self._namespace[name]) for name in self._names if name in self._namespace}

    def used(self) -> dict[str, Any]:
        return self._last_read | self._trained

    def cell_runs(self, cell: Hashable, code: str) -> None:
        self._reads[cell] = self._read_by(code)
        self.refresh(cell)

    def refresh(self, cell: Hashable) -> None:
        """The running cell may have set a parameter itself. One that no cell is seen to read may be read unseen."""
        seen = set().union(*self._reads.values()) - self._reads.get(cell, set())
        self._last_read |= {name: value for name, value in self.current().items() if name not in seen}

    def trains(self, cell: Hashable) -> None:
        self.refresh(cell)
        later = list(self._reads)[list(self._reads).index(cell) + 1 :] if cell in self._reads else []
        upstream = set().union(*(names for whose, names in self._reads.items() if whose not in later))
        only_later = set().union(*(self._reads[whose] for whose in later)) - upstream
        self._trained = {name: value for name, value in self._last_read.items() if name not in only_later}

    def _read_by(self, code: str) -> set[str]:
        """The parameters that `code` names, or that the notebook's functions and classes that it names do."""
        waiting: list[str] = []
        with suppress(SyntaxError, ValueError):
            nodes = ast.walk(ast.parse(code))
            waiting = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        found: set[str] = set()
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += [inner for body in self._bodies(self._namespace.get(name)) for inner in _names_in(body)]
        return found.intersection(self._names)

    def _bodies(self, thing: object) -> Iterator[CodeType]:
        kind = thing if issubclass(type(thing), type) else type(thing)
        for member in [thing, *vars(kind).values()]:
            with suppress(AttributeError):
                member = object.__getattribute__(member, "__wrapped__")  # as under @torch.no_grad()
            if type(member) is FunctionType and member.__globals__ is self._namespace:
                yield member.__code__


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
