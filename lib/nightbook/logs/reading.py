"""A log as a run record, judged by the same `health` code as a notebook."""

import math
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nightbook.checks import health
from nightbook.checks.wording import number
from nightbook.errors import NightbookError, UsageError, unknown
from nightbook.logs import file_contents, final_metrics
from nightbook.logs.series import ORDER, Key, Series
from nightbook.logs.structured import trackers
from nightbook.logs.text import crashes, empty_cells, number_lists
from nightbook.logs.text.scanner import MAX_POINTS, Scanner
from nightbook.store import roles
from nightbook.store.record import Better, Curve, Expectation, RunRecord, Step, new_id

MAX_CURVES = 8
RECOVERY = 3  # points of the loss after an error, which show that the run went on
_AMBIGUOUS = "A loss such as 1,234 is read as over a thousand. If that comma is a decimal mark, it is 1,000 times less."
LogVerdict = Literal["crashed", "nonfinite", "diverged", "not_learning", "healthy"]


@dataclass(frozen=True)
class Loss:
    name: str | None = None
    points: int = 0
    first: float | None = None
    last_finite: float | None = None


@dataclass(frozen=True)
class Log:
    source: str
    verdict: LogVerdict
    message: str
    first_bad_step: Step | None
    loss: Loss
    series: dict[str, int]  # each name, with its number of points
    notes: list[str]
    record: RunRecord

    def __str__(self) -> str:
        lines = [f"{self.source}  {self.verdict.replace('_', ' ').upper()}  {self.message}", *self.notes]
        return "\n".join(lines).replace("\n", "\n  ")


class Reader:
    """Takes a log as it grows. `loss` names the loss; `better` gives metrics' directions."""

    def __init__(
        self, loss: str | None = None, pattern: str | None = None, better: Mapping[str, Better] | None = None
    ) -> None:
        self._loss = roles.normalised(loss) if loss else None
        self._better = {roles.normalised(name): way for name, way in (better or {}).items()}
        self.scanner = Scanner(frozenset([*self._better, *filter(None, [self._loss])]), pattern)

    def loss_so_far(self) -> tuple[str, Curve] | None:
        key = final_metrics.loss_key(self.scanner.series, self._loss)
        return (key.name, self.scanner.series[key].curve()[0]) if key else None

    def result(self, source: str) -> Log:
        self.scanner.close()
        found, partly = self.scanner.series, number_lists.unfold(self.scanner.series, self.scanner.lists, MAX_POINTS)
        key = final_metrics.loss_key(found, self._loss)
        record, notes = self._record(source, key)
        if key:
            notes += [f"{key.name} is a list on each line. Its first value was taken."] * (key.name in partly)
            notes += empty_cells.account_for(self.scanner.blanks.get(key.name, []), found[key], record.curves[key.name])
        notes += [_AMBIGUOUS] * self.scanner.ambiguous
        progress = found[key] if key else max(found.values(), key=lambda series: series.count, default=None)
        since = progress.rows[-RECOVERY, ORDER] if progress and len(progress.rows) >= RECOVERY else -1
        late = sorted(event for event in self.scanner.events if event.order > since)
        if crash := crashes.fatal(late):
            record.status, record.error = "crashed", crashes.explained(crash)
        elif survived := crashes.fatal(self.scanner.events):
            notes.append(f"It went on after an error. {crashes.quoted(survived)}")
        if unread := min((event for event in self.scanner.events if event.sign == "unread"), default=None):
            notes.append(f"A loss that is no number is left out. Check that it was no NaN. {crashes.quoted(unread)}")
        last = progress.rows[-1, ORDER] if progress else -1
        if announced := next((event for event in late if event.sign == "nonfinite" and event.order >= last), None):
            record.expectations["finite"] = Expectation(holds=False, message=crashes.quoted(announced))
        counts = {other.name: found[other].count for other in sorted(found, key=lambda other: found[other].count)}
        if not crash:
            self._require_content(source, record, key, counts)
        loss = Loss(key.name, found[key].count, float(found[key].values[0]), found[key].last_finite) if key else Loss()
        return Log(source, *_verdict(record), loss, counts, notes, record)

    def _record(self, source: str, key: Key | None) -> tuple[RunRecord, list[str]]:
        found, now = self.scanner.series, datetime.now(UTC)
        record = RunRecord(
            id=new_id(now),
            recipe=Path(source).name,
            profile="log",
            seed=0,
            started=now,
            status="finished",
            kinds=["health"],
        )
        record.metrics = final_metrics.final_metrics(found, key, self._better)
        notes = ["No series was taken for the loss. To name one: --loss NAME"]
        if key:
            record.loss, (record.curves[key.name], restarts) = key.name, found[key].curve()
            notes = [f"Took {key.name} for the loss ({found[key].count:,} points). For another: --loss NAME"]
            notes += [f"Its steps go back {restarts} times; what came last is judged."] if restarts else []
            if self.scanner.first_is_apart and (curve := record.curves[key.name]).steps[0] == 0 < curve.steps[-1]:
                del curve.steps[0], curve.values[0]
            counted = record.curves[key.name].unit
            notes += [f"Its lines name no step, so a step here is one {counted}."] * (counted != "step")
            _add_unfinished_epoch(record.curves[key.name], found[key], found.get(Key(key.name, "partial")))
            earlier = [k for k, series in found.items() if series.rows[-1, ORDER] < found[key].rows[0, ORDER]]
            tested = [k.name for k in earlier if roles.is_held_out(k.name) and k.name in record.metrics]
            started = [f"{name} {number(record.metrics[name].value)}" for name in dict.fromkeys(tested)]
            notes += [f"It started from {', '.join(started)}."] if started else []
        if self.scanner.counts_episodes and not any(roles.player_of(other.name) == "reward" for other in found):
            scores = [k for k in found if roles.is_score(k.name) and found[k].count > 1]
            for score in sorted(scores, key=lambda k: (-found[k].count, not roles.is_held_out(k.name)))[:1]:
                record.curves[score.name] = _finite_part(found[score].curve()[0]).model_copy(update={"role": "reward"})
        broken = [other for other in found if other != key and _stays_broken(other, found[other], key)]
        sound = [other for other in found if _is_curve(other, found[other])]
        counted_by = ("step", "guessed")
        sound = [
            k
            for k in sound
            if not key or roles.player_of(k.name) or k.level not in counted_by or found[k].runs_beside(found[key])
        ]
        sound.sort(
            key=lambda k: (
                not k.is_gradient,
                not roles.player_of(k.name),
                not roles.is_held_out(k.name),
                -found[k].count,
            )
        )
        for other in [*broken[:2], *sound]:
            if other.name not in record.curves and len(record.curves) < MAX_CURVES:
                curve = found[other].curve()[0]
                record.curves[other.name] = curve if other in broken or other.is_gradient else _finite_part(curve)
        record.curves = {name: curve for name, curve in record.curves.items() if curve.steps}
        return record, notes

    def _require_content(self, source: str, record: RunRecord, key: Key | None, counts: Mapping[str, int]) -> None:
        if self._loss and not key:
            raise unknown(f"series of {source}", self._loss, counts)
        for name in self._better:
            if name not in counts:
                raise unknown(f"metric of {source}", name, counts)
        scores = any(metric.kind == "quality" for metric in record.metrics.values())
        if not (
            key
            or scores
            or any(health.diagnoses(record))
            or record.expectations
            or any(k.level == "kpi" for k in self.scanner.series)
        ):
            seen = f" It has the series {', '.join(list(counts)[-10:])}." if counts else ""
            raise NightbookError(
                f"{source} has no loss, no score and no crash, so there is nothing to judge.{seen} "
                "Check that it is a training log in UTF-8, or give --loss NAME or --pattern REGEX."
            )


def read_log(
    path: str | Path, *, loss: str | None = None, pattern: str | None = None, better: Mapping[str, Better] | None = None
) -> Log:
    """Read and judge a log: text, CSV, JSON, JSON Lines or TensorBoard events, also gzipped. `-` is standard input.

    It may also be the folder of one run of TensorBoard, MLflow or W&B.

    loss: the name of the series that is the loss, where the choice is wrong.
    pattern: a regular expression whose groups are the values, and whose group `step` counts them.
    """
    if len(tracked := trackers.runs_in(Path(path))) > 1:
        raise UsageError(f"{path} holds {len(tracked)} runs, such as {tracked[0].name}. Give one of them.")
    if tracked:
        return read_tracked(tracked[0], Reader(loss, pattern, better))
    reader, piped = Reader(loss, pattern, better), str(path) == "-"
    source = "stdin" if piped else str(path).encode(errors="replace").decode()
    file: Any
    try:
        with nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as file:
            for piece in file_contents.pieces(file, source):
                reader.scanner.feed(piece)
    except OSError as error:
        raise UsageError(f"{source} cannot be read: {error.strerror}. Give a log file.") from error
    return reader.result(source)


def read_tracked(run: trackers.Tracked, reader: Reader) -> Log:
    for piece in file_contents.of_scalars(run.scalars()):
        reader.scanner.feed(piece)
    return reader.result(run.name)


def _verdict(record: RunRecord) -> tuple[LogVerdict, str, Step | None]:
    found = [diagnosis for _, diagnosis in health.diagnoses(record)]
    broken = next((diagnosis for diagnosis in found if diagnosis.verdict == "nonfinite"), None)
    if record.error:
        before = f"\nBefore that, {broken.message}" if broken else ""
        return "crashed", record.error + before, broken.first_bad_step if broken else None
    if not broken and "finite" in record.expectations:
        return "nonfinite", record.expectations["finite"].message, None
    first = broken or next(iter(found), None)
    return (first.verdict, first.message, first.first_bad_step) if first else ("healthy", "It did not crash.", None)


def _add_unfinished_epoch(curve: Curve, loss: Series, bar: Series | None) -> None:
    """A progress bar's drawings do not count, unless the log ends on one that is not finite."""
    if bar and bar.rows[-1, ORDER] > loss.rows[-1, ORDER] and not math.isfinite(bar.values[-1]):
        curve.steps.append(curve.steps[-1] + 1)
        curve.values.append(float(bar.values[-1]))


def _is_curve(key: Key, series: Series) -> bool:
    kind, better = roles.meaning(key.name)
    telling = (kind == "quality" and better) or key.name in ("lr", "learning_rate") or "grad_norm" in key.name
    return bool(telling or roles.player_of(key.name)) and series.count > 1 and key.level not in ("kpi", "partial")


def _stays_broken(key: Key, series: Series, loss: Key | None) -> bool:
    """Scores of no cases, and unused parts of a total loss, are NaN in healthy runs. These are not."""
    if np.isfinite(series.values[-2:]).any() or key.is_gradient or key.level == "partial":
        return False
    if roles.loss_rank(key.name) is None:  # with no loss to go by, any series that may be one
        return loss is None and key.level != "none" and roles.meaning(key.name) == ("quality", None)
    return roles.is_held_out(key.name) or loss is None or roles.loss_rank(loss.name) != 0


def _finite_part(curve: Curve) -> Curve:
    points = [(step, value) for step, value in zip(curve.steps, curve.values, strict=True) if math.isfinite(value)]
    return Curve(steps=[step for step, _ in points], values=[value for _, value in points], unit=curve.unit)
