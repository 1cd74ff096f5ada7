"""Verdicts in plain words."""

from nightbook.store.record import KINDS
from nightbook.store.summary import EXIT_CODES, Outcome, RecipeVerdict, Summary, Verdict

_GRAVEST_FIRST: tuple[Outcome, ...] = ("fail", "suspect", "known", "improved", "pass", "skipped")


def label(verdict: Verdict) -> str:
    return verdict.replace("_", " ").upper()


def headline(summary: Summary) -> str:
    return label(summary.verdict) + (f" (not a whole night: only {summary.part})" if summary.part else "")


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def by_kind(verdict: RecipeVerdict) -> dict[str, str]:
    """The gravest outcome of each kind of check."""
    outcomes = {kind: [check.outcome for check in verdict.checks if check.kind == kind] for kind in KINDS}
    return {kind: min(found, key=_GRAVEST_FIRST.index, default="skipped") for kind, found in outcomes.items()}


def gravest_first(summary: Summary) -> list[RecipeVerdict]:
    order = list(EXIT_CODES)
    return sorted(summary.recipes, key=lambda one: (order.index(one.verdict), not one.new_failures, not one.doubtful))


def can_be_intended(verdict: RecipeVerdict) -> bool:
    """Whether recording a new baseline would settle the failure."""
    failed = [check for check in verdict.checks if check.outcome == "fail"]
    return bool(failed) and all(check.recordable for check in failed)


def describe(verdict: RecipeVerdict) -> str:
    lines = [f"{verdict.name}  {label(verdict.verdict)}  {verdict.message}"]
    if verdict.verdict == "failed":
        lines += [f"Also {check.kind}: {check.message}" for check in verdict.checks if check.outcome == "fail"][1:]
        if verdict.changes:
            lines.append(f"Changed since the baseline: {'; '.join(verdict.changes)}")
        if can_be_intended(verdict):
            lines.append(f"If this is intended: {verdict.accept}")
    return "\n  ".join(lines)
