"""Making baselines from Paddle's KPI files, or from logs."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from nightbook.checks.gates import required
from nightbook.errors import NightbookError, RunFailed, UsageError, unknown
from nightbook.logs import read_log
from nightbook.logs.structured import kpi_files
from nightbook.machine import environment
from nightbook.store import baseline, roles
from nightbook.store.baseline import RunsBaseline
from nightbook.store.kinds import Kind
from nightbook.store.record import Better, Metric, RunRecord
from nightbook.store.suite import Suite
from nightbook.workflows.baselines import storing


def import_baseline(
    suite: Suite,
    recipe: str,
    profile: str,
    paths: Sequence[Path],
    stated: Mapping[str, Better],
    device: str,
    reason: str,
) -> list[str]:
    """All KPI files together are one run, and each log is one. Times count as those of this machine's `device`."""
    storing.require_known(suite, recipe, profile)
    found = [file for path in paths for file in _files(path)]
    factors = [path for path in found if kpi_files.is_factor_file(path)]
    logs = [path for path in found if path not in factors]
    if factors and logs:
        raise UsageError(f"{factors[0].name} is a KPI file, and {logs[0].name} is not. Import one sort at a time.")
    change = storing.Change(suite.baselines(recipe, profile), suite.root / "baselines")
    stated = {roles.normalised(name): way for name, way in stated.items()}
    records = [_from_factors(factors, stated, change.notes)] if factors else [_from_log(path, stated) for path in logs]
    shared = {name: metric for name, metric in records[0].metrics.items() if all(name in r.metrics for r in records)}
    if unclear := [name for name, metric in shared.items() if metric.better is None]:
        raise UsageError(
            f"It is unclear whether higher or lower is better for {', '.join(unclear)}. "
            f"Say which, with --higher {unclear[0]} or --lower {unclear[0]}."
        )
    for record in records:
        record.metrics = {name: record.metrics[name] for name in shared}
        record.environment.machine = environment.machine(device)
    origins = ["Paddle's latest_kpis"] if factors else [path.name for path in logs]
    kind: Kind
    for kind in ("quality", "speed"):
        windows = storing.shared_windows(records) if kind == "quality" else {}
        runs = [storing.stored_run(record, kind, windows) for record in records]
        for run, source in zip(runs, origins, strict=True):
            run.id, run.seed, run.day = source, None, None
            if factors and kind == "quality":
                run.source = source
        if runs[0].metrics or runs[0].curves:
            change.documents[baseline.path_of(change.folder, kind, records[0])] = RunsBaseline(
                recorded=datetime.now(UTC).replace(microsecond=0),
                reason=reason or "Imported",
                parameters={},
                windows=windows,
                better={name: way for name, way in stated.items() if name in runs[0].metrics},
                gates=required.of_run(records[0], kind),
                loss=records[0].loss if kind == "quality" else "",
                runs=runs,
            )
    if not change.documents:
        raise NightbookError(" ".join([*change.notes, "There is no value to import. Give files that share a metric."]))
    if any(metric.kind == "speed" for metric in shared.values()):
        change.notes.append("The times count as this kind of machine's. If they are not, delete the speed file.")
    with storing.lock(suite):
        return change.apply()


def _files(path: Path) -> list[Path]:
    found = sorted(filter(kpi_files.is_factor_file, path.rglob("[!.]*"))) if path.is_dir() else [path]
    if not found or not path.exists():
        raise UsageError(f"{path} is no log, and no folder with *{kpi_files.SUFFIX} files. Check the path.")
    return found


def _from_factors(paths: Sequence[Path], stated: Mapping[str, Better], notes: list[str]) -> RunRecord:
    record, seen = RunRecord.begin(recipe="", profile=""), set()
    for path in paths:
        name, value = kpi_files.read_factor(path)
        if name in seen:
            raise UsageError(f"{path} is the second file for {name}. Import one model's KPIs at a time.")
        seen.add(name)
        if value is None:
            notes.append(f"{path.name} has no record, and is left out.")
        else:
            kind, better = roles.meaning(name)
            record.metrics[name] = Metric(value=value, kind=kind, better=stated.get(name, better), gate=True)
    for name in stated.keys() - seen:
        raise unknown("KPI", name, seen)
    return record


def _from_log(path: Path, stated: Mapping[str, Better]) -> RunRecord:
    log = read_log(path, better=stated)
    if log.verdict != "healthy":
        raise RunFailed(f"A log that is not healthy cannot be a baseline. Leave it out.\n{log}")
    return log.record
