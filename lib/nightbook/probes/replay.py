"""Running a training function in float64, and measuring how far its trace can be trusted."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nightbook.checks.traces import first_difference
from nightbook.probes import private
from nightbook.probes.jitter import Jitter
from nightbook.probes.randomness import ServedRandomness, Unreplayable, seeded
from nightbook.probes.ties import settle_ties
from nightbook.probes.tracer import Reading, Readings, Tracer
from nightbook.probes.widening import float64
from nightbook.store.trace import Entry, Section, Trace

Traced = Callable[[Tracer], object]

RELATIVE = 1e-9  # of an entry's norm
FLOOR = 1e-12  # of the largest norm in its step and phase, for entries that are pure round-off
NOISE_FACTOR = 1000
CAP_RELATIVE, CAP_FLOOR = 1e-4, 1e-8  # an entry that needs more tolerance than this is left unchecked
MAX_UNCHECKED = 0.1
_LAST_BIT = 2.0**-52


def capture(
    function: Traced, stored: Sequence[Trace] = (), *, calibrate: bool = False, calibrate_if_changed: bool = False
) -> tuple[Trace | None, str]:
    """The trace of `function`, and what stops it from becoming a baseline. Calibrating takes three more runs.

    `calibrate_if_changed` calibrates a trace that is none of those `stored`.
    """
    trace = None
    try:
        readings, draws = _run(function)
        trace = _trace(readings, draws, [])
        if calibrate or (calibrate_if_changed and all(first_difference(old, trace) for old in stored)):
            trace = _calibrated(function, readings, draws)
    except Unreplayable as problem:
        return trace, f"The function cannot be replayed. {problem}"
    return trace, ""


def _run(function: Traced, jitter_seed: int | None = None) -> tuple[Readings, int]:
    tracer = Tracer()
    compute = private.call if jitter_seed is None else Jitter(private.call, _LAST_BIT, jitter_seed)
    randomness = ServedRandomness(settle_ties(compute), strict=True)
    with ExitStack() as forced:
        forced.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*global hooks on modules")
        for setting in (
            seeded(0),
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),
            _no_cudnn(),
            private.no_loader_workers(),
            private.no_loss_scaling(),
            tracer.attached(),
            float64(tracer.around_backward),
            private.Operators(randomness),
        ):
            forced.enter_context(setting)
        function(tracer)
    if not tracer.step:
        raise Unreplayable("It makes no optimizer step. Give run.replay a function that trains with a torch optimizer.")
    return tracer.readings, randomness.draws


@contextmanager
def _no_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def _calibrated(function: Traced, readings: Readings, draws: int) -> Trace:
    for (step, phase), section in readings.items():
        for name, reading in section.items():
            if not math.isfinite(reading.norm):
                raise Unreplayable(f"At step {step}, the {phase} of {name} is not finite. Lower the miniature's lr.")
    plain = _trace(readings, draws, [])
    if moved := first_difference(plain, _trace(*_run(function), [])):
        raise Unreplayable(
            f"Two runs of it differ, first at step {moved.step}, {moved.phase} of {moved.name}. Seed each generator "
            "inside it (NumPy's default_rng() with no argument is not), and keep no state from call to call."
        )
    trace = _trace(readings, draws, [_run(function, seed)[0] for seed in (1, 2)])
    if trace.unchecked > MAX_UNCHECKED * trace.size:
        first = next(section for section in trace.sections if any(e[2] is None for e in section.entries.values()))
        raise Unreplayable(
            f"Round-off grows so fast from step {first.step} that {trace.unchecked} of {trace.size} tensors could not "
            "be checked. Give the miniature fewer steps, a larger batch or a lower lr."
        )
    return trace


def _trace(readings: Readings, draws: int, jittered: list[Readings]) -> Trace:
    sections = []
    for (step, phase), section in readings.items():
        largest = max((reading.norm for reading in section.values()), default=0.0)
        entries = {
            name: _entry(reading, largest, [repeat.get((step, phase), {}).get(name) for repeat in jittered])
            for name, reading in section.items()
        }
        if entries:
            sections.append(Section(step=step, phase=phase, entries=entries))
    return Trace(draws=draws, calibrated=bool(jittered), sections=sections)


def _entry(reading: Reading, largest: float, repeats: list[Reading | None]) -> Entry:
    gaps = [abs(other.norm - reading.norm) + abs(other.dot - reading.dot) if other else math.inf for other in repeats]
    noise = NOISE_FACTOR * max((max(gap - reading.resolution, 0) for gap in gaps), default=0.0)
    tolerance = RELATIVE * reading.norm + FLOOR * largest + reading.resolution + noise
    checked = noise <= CAP_RELATIVE * reading.norm + CAP_FLOOR * largest
    return float(f"{reading.norm:.12g}"), float(f"{reading.dot:.12g}"), float(f"{tolerance:.2g}") if checked else None
