"""From what the audit saw in each process to its findings."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from nightbook.checks.audit import ranks
from nightbook.store.probe_reports import AuditReport, Flag
from nightbook.store.record import Finding

_NAMED = 3  # subjects after the first


def findings(trainings: Sequence[Sequence[AuditReport]], allowed: Mapping[str, str]) -> list[Finding]:
    """Each training has a report for each of its ranks. `allowed` has the reason for each name that is intended."""
    flags: list[Flag] = []
    held: dict[str, str] = {}
    broke = {rule: why for reports in trainings for report in reports for rule, why in report.broke.items()}
    for reports in trainings:
        flags += [flag for report in reports for flag in report.flags]
        held = {rule: words for report in reports[::-1] for rule, words in report.held.items()} | held
        if len(reports) > 1:
            flags += ranks.flags([report.rank for report in reports])
            held[ranks.RULE] = ranks.held([report.rank for report in reports])
    groups: dict[tuple[str, ...], dict[str, Flag]] = {}
    for flag in flags:
        reason = next((reason for name, reason in allowed.items() if _covers(name, flag)), "")
        groups.setdefault((reason, flag.rule, flag.outcome, flag.problem), {}).setdefault(flag.subject, flag)
    found = [_finding(list(group.values()), reason) for (reason, *_), group in groups.items()]
    for rule, why in broke.items():
        message = f"The rule {rule} could not follow this code: {why}."
        found.append(Finding(kind="audit", name=rule, outcome="skipped", message=message, vital=rule == "weights"))
    unsound = {*broke, *(flag.rule for flag in flags)}
    sound = {rule: words for rule, words in held.items() if words and rule not in unsound}
    found += [Finding(kind="audit", name=rule, outcome="pass", message=words) for rule, words in sound.items()]
    if unused := [name for name in allowed if not any(_covers(name, flag) for flag in flags)]:
        message = f"No finding is called {' or '.join(unused)}, so it need not be allowed."
        found.append(Finding(kind="audit", name="allowances", outcome="pass", message=message))
    if "weights" not in {*held, *unsound}:
        message = (
            "The audit could not tell whether it trains. No weight moved within these steps, as when the learning "
            "rate is still 0. Audit more steps."
        )
        found.append(Finding(kind="audit", name="weights", outcome="skipped", message=message, vital=True))
    return found


def _covers(name: str, flag: Flag) -> bool:
    """A rule, a subject or both, with wildcards. A module's name covers all that is in it."""
    patterns = (" ".join(name.split()) + end for end in ("", ".*"))
    names = flag.rule, flag.subject, f"{flag.rule}: {flag.subject}"
    return any(one == pattern or fnmatchcase(one, pattern) for pattern in patterns for one in names)


def _finding(flags: Sequence[Flag], reason: str) -> Finding:
    first, others = flags[0], [flag.subject for flag in flags[1:]]
    place = f" ({first.place})" if first.place else ""
    message = f"{first.subject} {first.problem}{place}."
    if others:
        more = f" and {len(others) - _NAMED:,} more" if len(others) > _NAMED else ""
        message += f" The same goes for {', '.join(others[:_NAMED])}{more}."
    message = f"Allowed ({reason}): {message}" if reason else f"{message} {first.fix}"
    name = f"{first.rule}: {first.subject}"
    return Finding(kind="audit", name=name, outcome="known" if reason else first.outcome, message=message)
