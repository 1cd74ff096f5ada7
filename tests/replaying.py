"""Recording and checking a function's trace, with no notebook."""

from datetime import UTC, datetime

from support import record

from nightbook.checks.traces import replay as checks
from nightbook.store.baseline import ReplayBaseline
from nightbook.store.trace import METHOD, Trace
from nightbook.watch.function import Function
from nightbook.watch.replaying import Replay


def capture(function, stored=(), calibrate=False):
    traces, problem = Replay(Function(function), name="train").capture(stored, always=calibrate)
    return next(iter(traces), None), problem


def stored(function, method=METHOD):
    trace, problem = capture(function, [Trace(method=method, draws=0, sections=[])], calibrate=True)
    assert not problem, problem
    return ReplayBaseline(recorded=datetime.now(UTC), reason="", parameters={}, trace=trace)


def checked(function, baseline):
    run = record()
    run.replay, run.replay_problem = capture(function, baseline.traces)
    return checks.check(run, baseline)[0]
