"""Whatever the baseline gates is checked, or its absence fails. And a gate that cannot fail says so."""

import math
from datetime import date

import alarms
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import baseline_of, record

from nightbook.checks.gates import weak_gates
from nightbook.checks.gates.limits import BUDGET
from nightbook.checks.verdict import judge, wants_repeats
from nightbook.store.known import KnownFailure
from nightbook.store.record import Curve, Metric

NAMES = ["accuracy", "error", "val_loss", "reward"]
CURVES = ["aux_loss", "loss", "train_loss", "lr"]
JITTER = [1 + 0.002 * n for n in (0, 1, -1, 2, -2, 0.5, -0.5, 1.5, -1.5, 0.2)]
SEED = st.integers(0, 9)
WAY = st.sampled_from(["lower", "higher"])


def fall(steps=60, factor=1.0):
    return Curve(steps=[*range(steps)], values=[factor * 2 / (1 + step / 5) for step in range(steps)])


def run_of(seed, metrics, curves):
    run = record(seed)
    run.metrics = {name: Metric(value=JITTER[seed], better=way, gate=True) for name, way in metrics.items()}
    run.curves = {name: fall(factor=JITTER[seed]) for name in curves}
    return run


@st.composite
def suites(draw):
    """A baseline, and a run that is as it was but for what it claims of itself and what it adds."""
    metrics = draw(st.dictionaries(st.sampled_from(NAMES), WAY, min_size=1))
    curves = draw(st.lists(st.sampled_from(CURVES), unique=True))
    stored = baseline_of([run_of(seed, metrics, curves) for seed in range(draw(st.sampled_from([1, 5, 10])))])
    run = run_of(0, metrics, curves)
    for metric in run.metrics.values():
        metric.better, metric.gate = draw(st.none() | WAY), draw(st.booleans())
        metric.min_change, metric.kind = draw(st.sampled_from([0, 0.99])), draw(st.sampled_from(["quality", "speed"]))
    for name in draw(st.lists(st.sampled_from(NAMES))):
        run.metrics.setdefault(name, Metric(value=1, better="lower", gate=True))
    run.curves = {name: fall() for name in draw(st.lists(st.sampled_from(CURVES)))} | run.curves
    run.loss = draw(st.sampled_from(["", *run.curves]))
    if draw(st.booleans()):
        run.metrics["rare"] = Metric(value=math.nan)
    return stored, run, metrics


EXCUSES = [
    KnownFailure(recipe="toy", check=check, reason="known", expires=date.max) for check in ("health: rare", "finished")
]


@given(suites())
def test_each_stored_gate_gets_a_check_and_a_sound_run_passes(suite):
    stored, run, metrics = suite
    verdict = judge(run, stored, listed=EXCUSES)
    assert verdict.verdict == "passed"
    assert {check.name for check in verdict.checks if (check.kind, check.outcome) == ("quality", "pass")} >= {*metrics}


@given(suites(), st.data(), st.sampled_from(["worse", "missing", "nan", "infinite"]), st.sampled_from([0, 3, 6]))
def test_no_run_talks_its_way_out_of_a_stored_gate(suite, data, harm, repeats):
    stored, run, metrics = suite
    name = data.draw(st.sampled_from(sorted(metrics)))
    worse = 2.0 if metrics[name] == "lower" else 0.5
    run.metrics[name].value = {"worse": worse, "infinite": math.inf}.get(harm, math.nan)
    if harm == "missing":
        del run.metrics[name]
    verdict = judge(run, stored, [run] * repeats, listed=EXCUSES)
    assert (verdict.verdict, f"quality: {name}" in verdict.failures) == ("failed", True)


@given(suites(), st.sampled_from(["higher", "half", "late", "hole", "missing"]))
def test_no_run_talks_its_way_out_of_the_stored_loss(suite, harm):
    stored, run, _ = suite
    loss = stored.quality.loss_name
    if not loss or (len(stored.quality.runs) < 5 and harm in ("higher", "late", "hole", "missing")):
        return
    whole = list(zip(fall().steps, fall().values, strict=True))
    points = {"half": whole[:30], "late": whole[30:], "hole": whole[:20] + whole[30:]}.get(harm)
    run.curves[loss] = (
        Curve(steps=[s for s, _ in points], values=[v for _, v in points]) if points else fall(factor=1.5)
    )
    if harm == "missing":
        del run.curves[loss]
    assert any(label.startswith(f"quality: {loss}") for label in judge(run, stored, listed=EXCUSES).failures)


def with_loss(steps, seed=0, factor=1.0):
    run = record(seed)
    run.curves["loss"] = Curve(steps=steps, values=fall(len(steps), factor * JITTER[seed]).values)
    return run


@pytest.mark.parametrize(
    "steps",
    [
        [epoch for epoch in range(2) for _ in range(300)],
        [epoch for epoch in range(10) for _ in range(30)],
        [step / 300 for step in range(600)],
        [step / 600 for step in range(600)],
        [step * 100 for step in range(1, 4)],
    ],
    ids=["two epochs", "ten epochs", "fractions", "less than an epoch", "three points"],
)
def test_steps_in_any_unit(steps):
    stored = baseline_of([with_loss(steps, seed) for seed in range(10)])
    assert judge(with_loss(steps), stored).verdict == "passed"
    assert "quality: loss curve" in judge(with_loss(steps, factor=1.2), stored).failures
    assert "quality: loss length" in judge(with_loss(steps[: 3 * len(steps) // 4]), stored).failures


def test_training_that_stops_by_its_own_rule_may_be_shorter_than_all_stored_runs():
    lengths = [200, 260, 180, 300, 220, 240, 190, 280, 210, 250]
    stored = baseline_of([with_loss([*range(length)], seed) for seed, length in enumerate(lengths)])
    assert judge(with_loss([*range(170)]), stored).verdict == "passed"
    assert "quality: loss length" in judge(with_loss([*range(60)]), stored).failures


def test_a_second_curve_that_stops_half_way_fails():
    stored = baseline_of([run_of(seed, {}, ["loss", "tuning"]) for seed in range(5)])
    run = run_of(0, {}, ["loss"])
    run.curves["tuning"] = fall(30)
    assert judge(run, stored).failures == ["quality: tuning length"]


def test_a_known_nan_loss_does_not_excuse_the_checks_that_it_prevented():
    stored, run = baseline_of([record(error=1)]), record(loss=[1, math.nan]).model_copy(update={"status": "stopped"})
    listed = [KnownFailure(recipe="toy", check="health: loss", reason="known", expires=date.max)]
    assert judge(run, stored, listed=listed).failures == ["quality: quality"]
    listed.append(listed[0].model_copy(update={"check": "quality"}))
    assert judge(run, stored, listed=listed).verdict == "passed"


def scores(values, better="higher"):
    return [record(seed, better=better, score=value) for seed, value in enumerate(values)]


def night(stored, value, repeats, better="higher"):
    """The quality check, after as many of `repeats` as the runner would ask for."""
    run, *again = scores([value, *repeats], better)
    for count in (0, 3, 6):
        if not wants_repeats(verdict := judge(run, baseline_of(scores(stored, better)), again[:count])):
            break
    return next(check for check in verdict.checks if check.kind == "quality")


def warnings(values, better="higher"):
    runs = scores(values, better)
    return " ".join(weak_gates.warnings(runs[0], "quality", baseline_of(runs).quality))


SOUND = [0.95 * jitter for jitter in JITTER]
COLLAPSED = [0.1 if seed in (3, 7) else value for seed, value in enumerate(SOUND)]


def test_collapsed_seeds_are_named_and_do_not_blind_the_gate():
    assert "collapsed with seed 3 (0.1), seed 7 (0.1)" in warnings(COLLAPSED)
    assert "collapsed with seed 1 (2.3)" in warnings([0.2, 2.3, 0.21, 0.19, 0.2], "lower")
    assert warnings(SOUND) == ""
    assert night(COLLAPSED, 0.1, [0.1] * 6).outcome == "fail"
    assert night(COLLAPSED, 0.85, [0.85] * 6).outcome == "fail"
    assert night(COLLAPSED, 0.1, [0.95, 0.1, 0.95]).outcome == "suspect"
    assert night(COLLAPSED, 0.95, []).outcome == "pass"


@pytest.mark.parametrize("values", [[0.0] * 10, [0.1, 0.95] * 5])
def test_a_gate_that_cannot_fail_does_not_pass(values):
    assert "cannot fail" in warnings(values)
    assert "seed 9" in warnings(values)
    assert judge(scores([0.0])[0], baseline_of(scores(values))).verdict == "no_baseline"


def test_a_baseline_of_zeros_sees_a_small_rise():
    assert "is 0 in every run" in warnings([0.0] * 10, "lower")
    assert night([0.0] * 10, 0.001, [0.001] * 6, "lower").outcome == "fail"
    assert night([0.0] * 10, 1e-8, [], "lower").outcome == "pass"


def test_one_repeat_cannot_outvote_the_rest():
    errors = [0.011 * jitter for jitter in JITTER]
    assert night(errors, 0.9, [0.9, 0.0, 0.9], "lower").outcome == "fail"
    assert night(errors, 0.0111, [0.011, 90.0, 0.011], "lower").outcome == "pass"
    assert night(SOUND, 0.1, [0.1, 0.95, 0.1, 0.1, 0.1, 0.1]).outcome == "fail"


@pytest.mark.parametrize(("value", "outcome"), [(0.968, "improved"), (1.0, "suspect")])
def test_a_result_that_is_far_too_good_is_suspect(value, outcome):
    found = night(SOUND, value, [])
    assert (found.outcome, "leak" in found.message) == (outcome, outcome == "suspect")


def test_a_loss_curve_that_is_far_too_low_is_suspect_and_a_fast_run_is_not():
    stored = baseline_of([with_loss([*range(60)], seed) for seed in range(10)])
    assert "Suspect: mean loss" in judge(with_loss([*range(60)], factor=0.1), stored).message
    timed = baseline_of([record(seed, kind="speed", ms=value) for seed, value in enumerate(JITTER)], "speed")
    assert "Improved: ms" in judge(record(kind="speed", ms=0.1), timed).message


@pytest.mark.parametrize("noise", alarms.NOISES)
def test_false_alarms_stay_within_the_budget_on_any_noise(noise):
    assert alarms.rate(noise, 20_000) <= BUDGET


def test_the_budget_holds_for_a_recipe_with_several_skewed_gates():
    assert alarms.rate("skewed: reward under a ceiling", 20_000, gates=3) <= BUDGET
    assert alarms.rate("normal", 1000, shift=-0.05) >= 0.95


def test_the_chance_of_ranks_is_what_a_simulation_gives():
    from nightbook.checks.gates.stats import Noise

    draws = np.random.default_rng(0).random((400_000, 9))
    past = draws[:, 5:] > draws[:, :5].max(axis=1, keepdims=True)
    simulated = (past[:, 0] & (past[:, 1:].sum(axis=1) >= 2)).mean()
    assert Noise.of(JITTER[:5], "lower").chance_of(2, 3) == pytest.approx(simulated, rel=0.03)
