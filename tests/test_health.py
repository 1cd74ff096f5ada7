import math

import numpy as np
import pytest
from support import baseline_of, record

from nightbook.checks.loss import diagnose
from nightbook.checks.verdict import judge
from nightbook.store.baseline import Baseline
from nightbook.store.record import Curve

STEPS = np.arange(200)
FALL = 2.3 * np.exp(-STEPS / 40) + 0.1


def verdict_of(values, noise=0.0, chance=None, seed=0, start=0):
    values = np.array(values) * (1 + noise * np.random.default_rng(seed).normal(size=len(values)))
    return diagnose("loss", Curve(steps=[*range(start, start + len(values))], values=values.tolist()), chance)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("values", "noise", "verdict"),
    [
        (FALL, 0.2, "healthy"),
        (FALL + 9 * (abs(STEPS - 100) < 5), 0.1, "healthy"),  # a spike that recovers
        (np.append(FALL, 9), 0.1, "healthy"),  # and one at the very end
        (np.minimum(6.9, 14 - STEPS / 15), 0.01, "healthy"),  # warm-up
        (np.full(200, 0.31), 0.1, "healthy"),  # a late fine-tune
        (np.full(200, 2.3), 0.15, "healthy"),  # one that happens to be near ln(10)
        (-STEPS - 5.0, 0.05, "healthy"),
        (np.full(200, math.log(10)), 0.005, "not_learning"),
        (np.full(200, 58.0), 0.02, "not_learning"),
        (np.full(6, 1.91), 0, "not_learning"),
        (np.where(STEPS < 120, FALL, 2.3), 0.05, "diverged"),
        ([1.4, 3, 200, 40, 4000], 0, "diverged"),
    ],
)
def test_shapes_of_a_loss(values, noise, verdict, seed):
    assert verdict_of(values, noise, seed=seed).verdict == verdict


def test_a_resumed_run_may_be_flat_at_any_level():
    assert verdict_of(np.full(50, 95.0), 0.02, start=90_000).verdict == "healthy"


def test_a_fall_to_guessing_is_no_learning_where_guessing_is_known():
    assert verdict_of(np.maximum(9 - STEPS / 3, math.log(37)), 0.003, math.log(37)).verdict == "not_learning"


def test_nan_is_placed_with_the_spike_before_it():
    found = verdict_of([1, 1, 1, 1, 1, 3, math.nan, math.nan])
    assert (found.verdict, found.first_bad_step) == ("nonfinite", 6)
    assert "spiked at step 5" in found.message


@pytest.mark.parametrize(
    ("norms", "verdict"), [([1, math.inf, math.nan, 1], "no_baseline"), ([math.nan] * 9, "failed")]
)
def test_a_gradient_norm_may_overflow_but_not_stay_nan(norms, verdict):
    run = record(loss=FALL)
    run.curves["grad_norm"] = Curve(steps=[*range(len(norms))], values=norms)
    assert judge(run, Baseline()).verdict == verdict


def test_a_run_must_report_what_the_baseline_has():
    found = judge(record(error=1), baseline_of([record(error=1, top1=5)]))
    assert found.verdict == "failed"
    assert "did not report top1" in found.message


def test_a_run_that_reports_nothing_fails():
    assert judge(record(), Baseline()).verdict == "failed"


@pytest.mark.parametrize(("limit", "verdict"), [({"at_least": 2}, "failed"), ({"at_most": 2}, "no_baseline")])
def test_hard_limits_need_no_baseline(limit, verdict):
    run = record(error=1)
    run.metrics["error"] = run.metrics["error"].model_copy(update=limit)
    assert judge(run, Baseline()).verdict == verdict
