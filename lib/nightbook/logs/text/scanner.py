"""From a log's bytes, in pieces of any size, to its series and its signs of a crash."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from nightbook.errors import UsageError
from nightbook.logs import counters
from nightbook.logs.series import EPOCH, ORDER, RANK, STEP, VALUE, Key, Level, Series
from nightbook.logs.text import crashes, free_text, known_programs, number_lists, tables
from nightbook.logs.text.crashes import Event, Sign
from nightbook.logs.text.line_shapes import Chunk, Indices, Numbers, Place
from nightbook.store import roles

MAX_LINE = 16_384  # bytes of a line that are read
MAX_LIST = 2**21  # and of one that is a list of values
MAX_POINTS = 50_000  # that are kept of a loss; a tenth of that of other series
MAX_SERIES = 60  # losses, and as many of each other sort
_MAX_HEADERS = 32
_MAX_BLANKS = 5000
_NEAR = 3  # lines, of which some only wipe the bar
_MAX_EVENTS = 2000
_CACHE_BYTES = 2**23


@dataclass
class _Shape:
    values: list[tuple[str, Place]] = field(default_factory=list)
    counters: dict[str, Place] = field(default_factory=dict)
    level: Level = "none"
    redrawn: bool = False
    sign: Sign | None = None
    headers: list[tables.Header] = field(default_factory=list)
    listed: bool = False
    blank: tuple[str, ...] = ()


_NOTHING = _Shape()


class Scanner:
    """`wanted` are names to keep whatever they look like. `pattern` replaces the search for names and numbers."""

    def __init__(self, wanted: frozenset[str] = frozenset(), pattern: str | None = None) -> None:
        self.series: dict[Key, Series] = {}
        self.events: list[Event] = []
        self.blanks: dict[str, list[int]] = {}  # the rows of a table in which a loss has an empty cell
        self.lists: dict[str, tuple[int, list[float]]] = {}  # of each name, its last list and that one's line
        self.ambiguous = False
        self.counts_episodes = False
        self.first_is_apart = False  # the loss at step 0 is on another scale than the rest
        self._wanted, self._pattern = wanted, _compiled(pattern) if pattern else None
        words = {*known_programs.WORDS, *(word for name in wanted for word in name.split("_"))}
        mentions = [roles.MENTION, counters.MENTION, crashes.MENTION, *sorted(words)]
        self._telling = re.compile("|".join(mentions).encode())  # a line without any is skipped, which saves time
        self._shapes: dict[bytes, _Shape] = {}
        self._headers: list[tables.Header] = []
        self._sorts: defaultdict[object, int] = defaultdict(int)
        self._bars = np.full(_NEAR, math.nan)
        self._rest, self._cached, self._order, self._lines, self._epoch = b"", 0, 0, 0, math.nan

    def feed(self, data: bytes) -> None:
        cut = max(data.rfind(mark) for mark in (b"\n", b"\r", b"\x08")) + 1
        if cut:
            whole, self._rest = self._rest + data[:cut], b""
            self._scan(Chunk(whole))
        self._rest = self._rest + data[cut : cut + MAX_LIST - len(self._rest)]

    def close(self) -> None:
        self.feed(b"\n")

    def _scan(self, chunk: Chunk) -> None:
        epochs = np.full(len(chunk.ends) + 1, math.nan)
        epochs[0] = self._epoch
        bars = np.concatenate([self._bars, np.full(len(chunk.ends), math.nan)])  # the count of each progress bar
        found: defaultdict[Key, list[Numbers]] = defaultdict(list)
        redrawn: set[Key] = set()
        for outline, lines in chunk.by_shape():
            shape = self._shapes.get(outline) or self._learn(outline, chunk, int(lines[0]))
            for header in shape.headers:
                self._note_header(header)
            if shape.listed:
                self._note_lists(shape, chunk, lines)
            for name in shape.blank:
                self.blanks[name] = [*self.blanks.get(name, ()), *(self._order + lines).tolist()][-_MAX_BLANKS:]
            if shape.sign:
                self._note_events(shape.sign, chunk, lines)
            if "epoch" in shape.counters:
                epochs[lines + 1] = chunk.numbers(shape.counters["epoch"], lines)
            if shape.redrawn and "step" in shape.counters:
                bars[lines + _NEAR] = chunk.numbers(shape.counters["step"], lines)
            if shape.values:
                for key, rows in _rows(shape, chunk, lines):
                    found[key].append(rows)
                    redrawn.update([key] if shape.redrawn else [])
        for key, rows in _matched(self._pattern, chunk) if self._pattern else ():
            found[key].append(rows)
        # A line that names no epoch is in that of the last line that did.
        epochs = epochs[np.maximum.accumulate(np.where(np.isnan(epochs), 0, np.arange(len(epochs))))]
        for key, parts in found.items():
            if series := self._series(key):
                rows = np.concatenate(parts)
                rows = rows[rows[:, ORDER].argsort(kind="stable")] if len(parts) > 1 else rows
                rows[:, EPOCH] = epochs[rows[:, ORDER].astype(int) + 1]
                for back in range(_NEAR) if series.by_bar else ():
                    rows[:, STEP] = np.where(
                        np.isnan(near := bars[rows[:, ORDER].astype(int) + back]), rows[:, STEP], near
                    )
                rows[:, ORDER] += self._order
                series.add(rows, distinct_steps=key.level == "step", redrawn=key in redrawn)
        self._epoch, self._order = epochs[-1], self._order + len(chunk.ends)
        self.ambiguous |= chunk.ambiguous
        self._bars = bars[-_NEAR:]
        self._lines += chunk.file_lines(len(chunk.ends))

    def _learn(self, outline: bytes, chunk: Chunk, index: int) -> _Shape:
        if not self._headers and not self._telling.search(outline[:MAX_LINE].lower()):
            return _NOTHING
        if self._cached > _CACHE_BYTES:
            self._shapes, self._cached = {}, 0
        self._cached += len(outline) + 300
        text = chunk.line(index)[:MAX_LINE].decode("latin-1")
        shape = self._shapes[outline] = _Shape(sign=crashes.sign_in(text[:2000]))
        if self._pattern:
            return shape
        rows = (tables.row_in(text, head) for head in reversed(self._headers) if tables.may_be_row(outline, head))
        row = next(filter(None, rows), None)
        shape.headers = [] if row else tables.headers_in(text)
        found = row or known_programs.fields_in(text) or free_text.in_text(text)
        counters = found.counters | ({"step": found.counters["total_step"]} if "total_step" in found.counters else {})
        counted: Level = "guessed" if found.guessed else "step" if "step" in counters else "epoch"
        shape.level = "kpi" if found.kpi else counted if {"step", "epoch"} & counters.keys() else "none"
        shape.counters = {role: chunk.place_of(counter, index) for role, counter in counters.items()}
        self.counts_episodes |= "epoch" in counters and "episode" in counters["epoch"].name
        shape.listed, shape.blank = found.listed, found.blank
        boxed = text.lstrip().startswith("|")
        shape.redrawn, shape.sign = found.redrawn, shape.sign or ("unread" if found.unread else None)
        for value in found.values:
            named = value.name in self._wanted or roles.loss_rank(value.name) is not None
            # With no count beside it, a whole number is a setting, and so is all that we have no name for.
            measured = named or roles.is_measure(value.name) or roles.of_curve(value.name) == "gradient"
            measured |= self.counts_episodes and roles.is_score(value.name)
            if (
                row
                or found.kpi
                or shape.level in ("step", "epoch")
                or (measured and (boxed or not text[value.start : value.end].isdigit()))
            ):
                shape.values.append((value.name, chunk.place_of(value, index)))
        return shape

    def _note_header(self, header: tables.Header) -> None:
        self.first_is_apart |= known_programs.sums_its_rows(header.columns)
        form = header.separator, len(header.columns)
        if header not in self._headers:
            others = [other for other in self._headers if (other.separator, len(other.columns)) != form]
            self._headers = [*others[-_MAX_HEADERS:], header]
            self._shapes = {line: shape for line, shape in self._shapes.items() if not tables.may_be_row(line, header)}

    def _note_lists(self, shape: _Shape, chunk: Chunk, lines: Indices) -> None:
        order = self._order + int(lines[-1])
        for found, values in number_lists.lists_in(chunk.line(int(lines[-1])).decode("latin-1")).items():
            name = next((name for name, _ in shape.values if found.endswith(name)), found)
            if roles.is_measure(name) and order >= self.lists.get(name, (0,))[0] and len(self.lists) < MAX_SERIES:
                self.lists[name] = order, values

    def _note_events(self, sign: Sign, chunk: Chunk, lines: Indices) -> None:
        for index in dict.fromkeys([*lines[:50].tolist(), *lines[-50:].tolist()]):
            text = chunk.line(index)[:2000].decode(errors="replace").strip()
            self.events.append(Event(self._order + index, self._lines + chunk.file_lines(index) + 1, sign, text))
        if len(self.events) > 2 * _MAX_EVENTS:
            self.events.sort()
            del self.events[_MAX_EVENTS // 2 : -_MAX_EVENTS // 2]

    def _series(self, key: Key) -> Series | None:
        if key not in self.series:
            rank = 0 if key.name in self._wanted or self._pattern else roles.loss_rank(key.name)
            sort = min(rank, 1) if rank is not None else (key.level == "kpi", bool(roles.meaning(key.name)[1]))
            if self._sorts[sort] >= MAX_SERIES:
                return None
            self._sorts[sort] += 1
            self.series[key] = Series(MAX_POINTS if rank == 0 else MAX_POINTS // 10, key.level in ("epoch", "none"))
        return self.series[key]


def _rows(shape: _Shape, chunk: Chunk, lines: Indices) -> list[tuple[Key, Numbers]]:
    blank = _blank_rows(lines)
    for role, column in (("step", STEP), ("rank", RANK)):
        if role in shape.counters:
            blank[:, column] = chunk.numbers(shape.counters[role], lines)
    result = []
    whole = blank[:, STEP] >= chunk.numbers(shape.counters["of"], lines) if "of" in shape.counters else None
    for name, place in shape.values:
        rows = blank.copy()
        rows[:, VALUE] = chunk.numbers(place, lines, whole=roles.loss_rank(name) is None)
        if whole is None:
            result.append((Key(name, shape.level), rows))
        else:  # a bar that ends with the epoch's mean
            rows[whole, STEP] = math.nan
            result += [(Key(name, "epoch"), rows[whole]), (Key(name, "partial"), rows[~whole])]
    return [(key, rows) for key, rows in result if len(rows)]


def _blank_rows(lines: Indices) -> Numbers:
    rows = np.full((len(lines), 6), math.nan)
    rows[:, ORDER], rows[:, RANK] = lines, 0
    return rows


def _compiled(pattern: str) -> re.Pattern[bytes]:
    try:
        compiled = re.compile(pattern.encode(), re.MULTILINE)
    except re.error as error:
        raise UsageError(f"The pattern is no regular expression: {error}. Correct it.") from error
    if compiled.groups <= ("step" in compiled.groupindex):
        raise UsageError(r"The pattern captures no value. Put it in a group, as in: step (?P<step>\d+) L=(\S+)")
    return compiled


def _matched(pattern: re.Pattern[bytes], chunk: Chunk) -> list[tuple[Key, Numbers]]:
    """Each named group is a series, and the first unnamed one is the loss."""
    groups = dict(pattern.groupindex)
    groups.setdefault("loss", next((n for n in range(1, pattern.groups + 1) if n not in groups.values()), 0))
    step, matches, result = groups.pop("step", 0), list(pattern.finditer(chunk.data)), []
    for name, group in groups.items():
        points = []
        for match in matches if group else ():
            with suppress(TypeError, ValueError):  # the group did not take part, or is no number
                points.append((match.start(group), float(match[step]) if step else math.nan, float(match[group])))
        if points:
            table = np.array(points)
            rows = _blank_rows(np.searchsorted(chunk.ends, table[:, 0]))
            rows[:, [STEP, VALUE]] = table[:, 1:]
            result.append((Key(roles.normalised(name), "step" if step else "none"), rows))
    return result
