"""Replaying a training function of this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from nightbook.checks.traces import calibration
from nightbook.errors import Unreplayable
from nightbook.probes.float64 import conditions
from nightbook.probes.float64.randomness import seeded
from nightbook.probes.observe.observer import Listener, Observer
from nightbook.probes.replay.format_1_tracer import FirstTracer
from nightbook.probes.replay.tracer import Tracer
from nightbook.store.trace import MAX_STEPS, METHOD, Trace

Traced = Callable[[Tracer | FirstTracer | None], object]  # it is given what takes the values that it logs


class _Enough(BaseException):
    pass


class _Limit(Listener):
    def __init__(self, observer: Observer, steps: int, stop: BaseException) -> None:
        self._observer, self._steps, self._stop = observer, steps, stop

    def stepped(self, before: object) -> None:
        if self._observer.steps >= self._steps:
            raise self._stop


def capture(
    function: Traced, stored: Sequence[Trace] = (), *, calibrate: bool = False, calibrate_if_changed: bool = False
) -> tuple[Trace | None, str]:
    """The trace of `function`, by the method of those `stored`, and what stops it from becoming a baseline.

    Calibrating takes three more runs. `calibrate_if_changed` calibrates a trace that is none of those `stored`.
    """
    run = partial(_run, function, stored[0].method if stored else METHOD)
    traces, problem = calibration.capture(run, stored, always=calibrate, if_changed=calibrate_if_changed)
    return next(iter(traces), None), problem and f"The function cannot be replayed. {problem}"


def _run(function: Traced, method: int, jitter_seed: int | None) -> list[Trace]:
    observer = Observer()
    too_long = Unreplayable(f"It takes over {MAX_STEPS} optimizer steps. Give run.replay a miniature of 3 or 4.")
    observer.listeners.append(_Limit(observer, MAX_STEPS + 1, too_long))
    try:
        with seeded(0), _traced(observer, method, jitter_seed, too_long) as tracer:
            function(tracer)
    except Unreplayable:
        raise
    except Exception as error:
        failure = conditions.blame(error)
    else:
        trace = Trace.model_validate(tracer.trace())
        if not trace.steps:
            raise Unreplayable(
                "It makes no optimizer step, and changes no weight. Give run.replay a function that trains."
            )
        return [trace]
    _run_as_written(function, observer.steps if method == METHOD else MAX_STEPS)
    raise Unreplayable(failure)


@contextmanager
def _traced(
    observer: Observer, method: int, jitter_seed: int | None, too_long: Unreplayable
) -> Iterator[Tracer | FirstTracer]:
    if method == METHOD:
        with conditions.traced(observer, jitter_seed) as tracer:
            yield tracer
            tracer.close()
    else:
        with FirstTracer(MAX_STEPS, too_long).attached(jitter_seed) as first:
            yield first


def _run_as_written(function: Traced, steps: int) -> None:
    """As far as the replay came. If it fails here too, the fault is its own, and so is the traceback."""
    observer = Observer()
    observer.listeners.append(_Limit(observer, steps + 1, _Enough()))
    with suppress(_Enough), seeded(0), observer.attached():
        function(None)
