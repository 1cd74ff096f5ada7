"""`Run`: what a notebook reports to."""

import os
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

from nightbook.api import timing
from nightbook.api.curves import CurveLog, as_number
from nightbook.api.display import Display
from nightbook.checks.verdict import judge
from nightbook.errors import NightbookError, RunFailed, UsageError, unknown
from nightbook.machine import environment
from nightbook.machine.load import LoadMeter
from nightbook.store import baseline, files, known
from nightbook.store.job import Job
from nightbook.store.journal import Journal
from nightbook.store.record import RECORD_FILE, Better, Curve, Expectation, Metric, RunRecord
from nightbook.store.secrets import Redactor
from nightbook.store.suite import Suite
from nightbook.store.summary import RecipeVerdict

if TYPE_CHECKING:
    from nightbook.probes.tracer import Tracer

_TICK = 1.0  # seconds between looks at the logged values


class Run:
    """One run of a recipe. `nightbook.start` makes it, and `finish` judges it."""

    def __init__(
        self,
        record: RunRecord,
        job: Job,
        namespace: dict[str, Any],
        imported: Iterable[str],
        *,
        uses_torch: bool,
        supervised: bool,
    ) -> None:
        self.record = record
        self.folder = job.folder  # for files that the recipe makes
        self.suite = job.suite
        self.device = record.device
        self.precision = record.precision
        self.verdict: RecipeVerdict | None = None  # set by `finish`, where the notebook runs by itself
        self._job = job
        self._namespace = namespace
        self._imported = list(imported)
        self._supervised = supervised
        self._torch_gpu = uses_torch and self.device != "cpu"
        self._curves = CurveLog(record.curves, Journal(job.folder) if supervised else None)
        self._display = Display(job, supervised)
        if self._display.interactive:  # pauses between cells, and drawing the curve, would read as a slowdown
            record.kinds = [kind for kind in record.kinds if kind != "speed"]
        self._hide = Redactor(os.environ, record.parameters)
        record.parameters = self._hide(record.parameters)
        self._tracer: Tracer | None = None
        self._load = LoadMeter()
        self._began = time.monotonic()
        self._logged: list[float] = []  # when the first and the latest value were logged
        self._next_tick = 0.0
        self._own_timing = False
        self._describe()
        self._save()

    def _ipython_display_(self) -> None:
        self._display.run(self.verdict, self.record, self._baseline())

    @property
    def seed(self) -> int:
        """The run's seed; 0 during a replay, so that one trace serves every seed."""
        return 0 if self._tracer else self.record.seed

    def log(self, step: int, /, **values: Any) -> None:
        """Add a point to each named curve, without waiting for the GPU. A non-finite loss soon ends the run."""
        if self._tracer:
            self._tracer.logged(values)
            return
        if self._display.in_new_cell():
            self._curves.expect_rerun()
        self._curves.add(step, values)
        now = time.monotonic()
        self._logged[1:] = [now]
        if now >= self._next_tick:
            self._tick()

    def curves(self) -> dict[str, Curve]:
        """All that has been logged so far. It waits for the GPU."""
        self._curves.collect(wait=True)
        return self.record.curves

    def result(
        self,
        *,
        better: Better | None = None,
        gate: bool = True,
        at_least: float | None = None,
        at_most: float | None = None,
        min_change: float = 0.0,
        **values: Any,
    ) -> None:
        """Report final metrics.

        better: "lower" or "higher". With it a metric gates, unless `gate` is False; without it, it is only shown.
        at_least, at_most: hard limits, which need no baseline.
        min_change: the smallest change worth an alarm, as a share of the baseline (0.01 is 1%).
        """
        for name, value in values.items():
            metric = Metric(value=as_number(name, value), at_least=at_least, at_most=at_most, min_change=min_change)
            self._report(name, metric, "quality", better, gate)

    def speed(self, *, better: Better = "lower", gate: bool = True, min_change: float = 0.0, **values: Any) -> None:
        """Report times, ratios or memory. A list of samples is kept whole, and its median is judged."""
        self._own_timing |= gate and not self._tracer
        for name, value in values.items():
            samples = [as_number(name, sample) for sample in value] if isinstance(value, list | tuple) else []
            typical = statistics.median(samples) if samples else as_number(name, value)
            self._report(name, Metric(value=typical, samples=samples, min_change=min_change), "speed", better, gate)

    def expect(self, name: str, holds: object, message: str) -> None:
        """Require a fact, as a health check. `message` should read well whether it holds or not."""
        if not self._tracer:
            self.record.expectations[name] = Expectation(holds=bool(holds), message=self._hide(message))

    def data(self, fingerprint: str) -> None:
        """Note which data the run used. A verdict says so when it is not the baseline's."""
        if not self._tracer:
            self.record.data = fingerprint

    def clock(self) -> float:
        """Seconds on a monotonic clock, read once the device has done all its work."""
        if self._torch_gpu:
            from nightbook.probes.devices import synchronize

            synchronize()
        return time.perf_counter()

    def time(
        self, *, repeats: int = 10, warmup: int = 2, budget: float | None = None, **functions: Callable[[], object]
    ) -> dict[str, list[float]]:
        """Milliseconds of `repeats` calls of each function, interleaved. It stops early after `budget` seconds."""
        stopwatch: timing.Stopwatch = timing.wall_seconds
        if self._torch_gpu:
            from nightbook.probes.devices import cuda_seconds

            stopwatch = cuda_seconds
        return timing.interleaved(functions, stopwatch, repeats, warmup, budget)

    def peak_memory(self, function: Callable[[], object]) -> float:
        """The most megabytes of torch tensors that a call of `function` holds, beyond those that existed before."""
        from nightbook.probes.devices import peak_bytes

        return peak_bytes(function, self.device) / 1e6

    def replay(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Trace `function(*args, **kwargs)`, a few training steps, in float64. Call it before the real training.

        The function must build its own model. Where only replay was asked for, the notebook ends here.
        """
        if "replay" not in self.record.kinds:
            return
        from nightbook.probes import replay

        def traced(tracer: "Tracer") -> None:
            seed = {"seed": self._namespace["seed"]} if "seed" in self.record.parameters else {}
            self._namespace.update(dict.fromkeys(seed, 0))
            self._tracer = tracer
            try:
                function(*args, **kwargs)
            finally:
                self._tracer = None
                self._namespace.update(seed)

        self._display.progress("replay")
        replay_only = self._job.replay_only
        stored = self._baseline().replay
        # A trace that may be accepted later needs its noise measured. A gate for a pull request does not wait for that.
        renew = self._supervised and not replay_only and not self._job.ignore_baselines
        self.record.replay, problem = replay.capture(
            traced, stored.trace if stored else None, calibrate=self._job.calibrate, calibrate_if_changed=renew
        )
        self.record.replay_problem = self._hide(problem)
        self._save()
        if replay_only:
            self.record.trained = False
            self.finish()
            sys.exit(0)  # papermill skips the remaining cells

    def parity(self, name: str, model: Any, /, *inputs: Any, **options: Any) -> None:
        """Compare a fast path with `model` in float64. For the options, see `probes.parity.compare`."""
        if "parity" in self.record.kinds and not self._tracer:
            from nightbook.probes import parity

            self._display.progress(f"parity: {name}")
            self.record.parity[name] = parity.compare(model, *inputs, **options)
            self._save()

    def progress(self, line: str) -> None:
        """Say what the notebook is doing, on the runner's terminal."""
        self._display.progress(self._hide(line))

    def show_curve(self, name: str, curve: Curve) -> None:
        """Take the loss so far from another program's output."""
        self.record.loss = name
        self.record.curves.clear()
        self.record.curves[name] = curve
        self._display.in_new_cell()
        self._display.training(self.record, self._baseline)
        self._save()

    def adopt(self, other: RunRecord, *, stopped: bool) -> None:
        """Take what another program's log measured. `stopped`: it ended on a loss that is not finite."""
        self.record.loss = other.loss
        self.record.curves.clear()
        self.record.curves.update(other.curves)
        self.record.metrics.update(other.metrics)
        for name, fact in other.expectations.items():
            self.expect(name, fact.holds, fact.message)
        self._own_timing = True
        self._save()
        if stopped:
            self._stop()

    def finish(self) -> None:
        """Store the run, and show its verdict and plots. It raises `RunFailed` if a check failed.

        Under the runner, which may first repeat the run, the verdict is left to it.
        """
        self._curves.collect(wait=True)
        self._add_default_speed()
        self.record.load = self._load.read()
        self._conclude("finished")

    def _report(
        self, name: str, metric: Metric, kind: Literal["quality", "speed"], better: Better | None, gate: bool
    ) -> None:
        if better not in (None, "lower", "higher"):
            raise unknown("value of better", str(better), ["lower", "higher"])
        if not 0 <= metric.min_change < 1:
            raise UsageError(f"min_change of {name} is {metric.min_change}. Give a share, such as 0.01 for 1%.")
        if not self._tracer:
            metric.kind, metric.better, metric.gate = kind, better, gate and better is not None
            self.record.metrics[name] = metric

    def _add_default_speed(self) -> None:
        """A recipe that times nothing itself is judged by its training time and its process's memory."""
        if not self.record.trained or self._own_timing:
            return
        first, last = self._logged if len(self._logged) == 2 else (self._began, time.monotonic())
        unit = 1 if sys.platform == "darwin" else 1024
        seconds = max(last - first, 1e-6)
        # Under a second, scheduling noise is most of the time.
        self._report("train_seconds", Metric(value=seconds), "speed", "lower", seconds >= 1)
        memory = Metric(value=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6, min_change=0.1)
        self._report("process_memory_mb", memory, "speed", "lower", True)

    def _tick(self) -> None:
        self._curves.collect(wait=False)
        if self.record.loss_name in self._curves.nonfinite:
            self._stop()
        self._display.training(self.record, self._baseline)
        self._next_tick = time.monotonic() + _TICK

    def _stop(self) -> None:
        self._conclude("stopped")
        raise RunFailed(f"{self.record.loss_name} is not finite, so the run was stopped.")

    def _conclude(self, status: Literal["finished", "stopped"]) -> None:
        self.record.status = status
        self._describe()
        self._save()
        if self._supervised:
            print("The run is recorded. Its verdict and plots are at the top.")
            return
        stored = self._baseline()
        self.verdict = judge(self.record, stored, listed=known.load(Suite(self._job.suite)))
        self._display.run(self.verdict, self.record, stored)
        if self.verdict.verdict == "failed":
            raise RunFailed(self.verdict.message)
        if self.verdict.verdict == "error":
            raise NightbookError(self.verdict.message)

    def _baseline(self) -> baseline.Baseline:
        if self._job.ignore_baselines:
            return baseline.Baseline()
        return baseline.load(Suite(self._job.suite).baselines(self.record.recipe, self.record.profile), self.record)

    def _describe(self) -> None:
        gpu = ""
        if self._torch_gpu:
            from nightbook.probes.devices import gpu_name

            gpu = gpu_name()
        self.record.environment = environment.describe(self.device, self._imported, self._job.suite, gpu)
        files_of = {name: getattr(sys.modules.get(name), "__file__", None) for name in self._job.watch}
        self.record.origins = {name: file for name, file in files_of.items() if file}

    def _save(self) -> None:
        self.record.seconds = round(time.monotonic() - self._began, 3)
        files.write(self.folder / RECORD_FILE, self.record)
