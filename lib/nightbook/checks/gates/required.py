"""Which metrics can fail a run. A run can add such a gate, but cannot drop or loosen one that the baseline has."""

from nightbook.store.baseline import Baseline, RunsBaseline, StoredGate
from nightbook.store.kinds import Kind
from nightbook.store.record import RunRecord


def of_run(record: RunRecord, kind: Kind) -> dict[str, StoredGate]:
    """The gates that the run itself asks for."""
    return {
        name: StoredGate(better=metric.better, min_change=metric.min_change)
        for name, metric in record.metrics.items()
        if metric.kind == kind and metric.gate and metric.better
    }


def gates(record: RunRecord, kind: Kind, baseline: RunsBaseline) -> dict[str, StoredGate]:
    """The baseline's gates, then the run's new ones."""
    own, stored = of_run(record, kind), _unstated(record, kind, baseline) if baseline.gates is None else baseline.gates
    tightest = {
        name: StoredGate(better=gate.better, min_change=min(gate.min_change, own.get(name, gate).min_change))
        for name, gate in stored.items()
    }
    return tightest | {name: gate for name, gate in own.items() if name not in stored}


def with_stored_loss(record: RunRecord, baseline: Baseline) -> RunRecord:
    """The run, with the baseline's loss for its own, whatever curves it has gained."""
    stored = baseline.quality
    if not stored or (stored.gates is None and record.loss in stored.windows):
        return record
    return record.model_copy(update={"loss": stored.loss_name}) if stored.loss_name in record.curves else record


def _unstated(record: RunRecord, kind: Kind, baseline: RunsBaseline) -> dict[str, StoredGate]:
    """For a file that lists no gates: those that the run shows it to have had.

    They are the metrics that were imported with a direction, and the scores of a log whose gates new ones have taken.
    """
    own, names = of_run(record, kind), baseline.metric_names
    moved = any(name not in names for name in own)
    found = {name: StoredGate(better=better) for name, better in baseline.better.items() if name not in own}
    for name, metric in record.metrics.items():
        if name in names and metric.better and moved and metric.spare:
            found.setdefault(name, StoredGate(better=metric.better))
    return found
