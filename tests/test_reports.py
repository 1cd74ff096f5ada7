"""What a notebook tells its run: nothing that it has said can be unsaid. The notebook here is plain Python."""

import math
import os
import subprocess
import sys

import pytest
from support import SCORE

import nightbook
from nightbook import RunFailed
from nightbook.errors import UsageError


@pytest.fixture
def run(project, monkeypatch):
    project.recipe("toy")
    monkeypatch.chdir(project.root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return nightbook.start("toy")


def test_a_second_result_keeps_the_gate_and_the_limit(run):
    run.result(top1=0.9, better="higher", min_change=0.01)
    run.result(top1=0.9, at_least=0.8)
    run.result(top1=0.7)
    metric = run.record.metrics["top1"]
    assert (metric.value, metric.gate, metric.better, metric.min_change) == (0.7, True, "higher", 0.01)
    with pytest.raises(RunFailed, match=r"top1 is 0\.7, and must be at least 0\.8"):
        run.finish()


@pytest.mark.parametrize(
    ("values", "holds"), [([0.3, 0.6, 0.9], True), ([0.9, 0.1, 0.9], False), ([0.3, 0.9, 0.5, 0.9], False)]
)
def test_a_limit_in_a_loop_may_be_reached_late_and_not_lost_again(run, values, holds):
    for value in values:
        run.result(top1=value, at_least=0.8)
    assert (run.record.metrics["top1"].breach is None) == holds


def test_a_broken_limit_outlasts_another_call(run):
    run.result(top1=0.1, at_least=0.8)
    run.result(top1=0.9, at_least=0.8)
    with pytest.raises(RunFailed, match=r"top1 is 0\.1"):
        run.finish()


@pytest.mark.parametrize(("value", "limit"), [(math.inf, {"at_least": 0.8}), (-math.inf, {"at_most": 1})])
def test_an_infinite_value_is_within_no_limit(run, value, limit):
    run.result(top1=value, **limit)
    with pytest.raises(RunFailed):
        run.finish()
    assert "health: top1 limit" in run.verdict.failures


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ({"at_lest": 0.8}, "at_least"),
        ({"atleast": 0.8}, "at_least"),
        ({"At_Mots": 1}, "at_most"),
        ({"min_chnage": 0.1}, "min_change"),
        ({"gated": False}, "gate"),
        ({"beter": "higher"}, "better"),
        ({"higher_is_better": True}, "better"),
    ],
)
@pytest.mark.parametrize("call", ["result", "speed"])
def test_a_misspelt_option_is_no_metric(run, call, typo, meant):
    with pytest.raises(UsageError, match=f"Did you mean {meant}"):
        getattr(run, call)(top1=0.1, **typo)


def test_names_that_only_look_like_options_are_metrics(run):
    names = {"rate": 1, "beta": 1, "max_change": 1, "mean_change": 1, "att_loss": 1, "gates": 3, "at_best": 1}
    run.result(**names)
    run.result(at_last=1)
    assert [*run.record.metrics] == [*names, "at_last"]


def test_speed_takes_limits_and_says_what_it_measures(run):
    run.speed(step_ms=9, at_most=5)
    run.speed(peak=1, measures="memory")
    assert [run.record.resource_of(name) for name in ("step_ms", "peak")] == ["time", "memory"]
    with pytest.raises(RunFailed, match="step_ms is 9, and must be at most 5"):
        run.finish()


def test_a_failed_expectation_stays(run):
    for epoch in range(5):
        run.expect("alive", epoch != 2, f"no dead layer in epoch {epoch}")
    with pytest.raises(RunFailed, match="epoch 2"):
        run.finish()


def test_a_failed_parity_check_stays(run):
    import torch

    model, wrong = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    for fast in (wrong, model):
        run.parity("layer", model, torch.randn(8, 4), fast=fast)
    with pytest.raises(RunFailed, match="parity: layer"):
        run.finish()


@pytest.mark.parametrize(
    "late",
    [
        lambda run: run.expect("export", False, "it must match"),
        lambda run: run.result(int8=0.1, at_least=0.8),
        lambda run: run.log(0, loss=math.nan),
        lambda run: run.log(0, tuning=math.nan),
    ],
)
def test_a_failure_after_finish_still_raises(run, late):
    run.result(top1=0.9)
    run.finish()
    run.expect("harmless", True, "it holds")
    with pytest.raises(RunFailed):
        late(run)


def test_steps_may_be_fractions_and_may_restart(run):
    for step in (0, 0.5, 1.0, 1.5, 0, 0.5):
        run.log(step, loss=1.0)
    assert run.curves()["loss"].steps == [0, 0.5, 1, 1.5, 2, 2.5]
    with pytest.raises(UsageError, match="step"):
        run.log("one", loss=1.0)


def test_the_runner_sees_what_comes_after_finish_and_before_a_second_start(project):
    project.recipe("late", SCORE, "run.finish()", "run.expect('export', False, 'it must match')", finish=False)
    rise = "for step in range(40):\n    run.log(step, loss=1.0 if step < 20 else 50.0)"
    project.recipe("logs", SCORE, "run.finish()", rise, finish=False)
    project.recipe("twice", "run.result(top1=0.1, at_least=0.8)", "run = nightbook.start('twice')", SCORE)
    project("run", "--checks", "health", code=1)
    assert {name: found.failures for name, found in project.verdicts().items()} == {
        "late": ["health: export"],
        "logs": ["health: loss"],
        "twice": ["health: top1 limit"],
    }


def test_torch_is_seeded_whenever_it_is_imported(project):
    project.recipe("toy")
    project.write("lib/helper.py", "import torch\n\ndef draw():\n    return torch.rand(1).item()\n")
    program = """
import random, sys, nightbook
seed = 7
run = nightbook.start("toy")
assert "torch" not in sys.modules
import helper, torch
assert random.random() == random.Random(7).random()
assert helper.draw() == torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
"""
    subprocess.run([sys.executable, "-c", program], cwd=project.root, env=os.environ, check=True)
