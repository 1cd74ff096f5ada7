"""Each folder of `released/` is a suite as that release wrote it: recipes, baselines, two nights and their history."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import Project

import nightbook
from nightbook import explore
from nightbook.store.job import Job
from nightbook.store.sources import Sources
from nightbook.store.suite import Suite


def opened(release, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "released" / release, tmp_path / "suite")
    (tmp_path / "suite" / "nights").rename(tmp_path / "suite" / "runs")
    monkeypatch.chdir(tmp_path / "suite")
    return Project(tmp_path / "suite")


@pytest.fixture
def released(tmp_path, monkeypatch):
    return opened("be340ba", tmp_path, monkeypatch)


@pytest.fixture
def second(tmp_path, monkeypatch):
    return opened("cbc4693", tmp_path, monkeypatch)


def test_its_notebooks_pass_on_its_baselines_and_its_nights_go_on(released):
    older, newer = sorted(released.root.glob("runs/20*"))
    released("run", "--keep", 2)
    assert (older.exists(), newer.exists()) == (False, True)
    assert [check.outcome for check in released.verdicts()["twice"].checks if check.kind == "replay"] == [
        "pass",
        "skipped",
    ]
    assert "toy error (quick, float32, 3 nights)" in released("history")
    assert explore.last_green("toy").id == explore.records(newer)[0].id
    released("run", "twice", "--checks", "replay")
    released("accept", newer, "--add")
    assert [*released.stored("toy").gates] == ["error"]


def test_its_gates_do_not_move_to_a_new_score(released):
    released("run", "job", code=1, env={"ACCURACY": "0.1", "MORE": "1"})
    assert released.verdicts()["job"].failures == ["quality: val_acc"]


def test_its_files_open_whole(released):
    night = min(released.root.glob("runs/20*"))
    assert [recipe.verdict for recipe in explore.summary(night).recipes] == ["passed"] * 3
    assert len(explore.curves(night / "toy")) == 60
    assert explore.replay(night / "twice").differs.tolist() == [False] * 18
    assert len(explore.baselines("toy")) == 10
    assert explore.history().query("recipe == 'toy' and metric == 'size'").value.tolist() == [1.0, 1.0]


def test_a_run_can_be_made_with_its_arguments(released, tmp_path):
    (record,) = explore.records(max(released.root.glob("runs/20*")))
    job = Job(suite=released.root, recipe="toy", folder=tmp_path / "run")
    run = nightbook.Run(record, job, {}, [], uses_torch=False, supervised=False)
    run.finish()
    assert (run.device, run.verdict.verdict) == ("cpu", "passed")


def test_its_unnamed_trace_is_held_against_the_function_that_it_came_from(released):
    path = released.root / "notebooks" / "twice.ipynb"
    path.write_text(path.read_text().replace("parameters(), 0.01)", "parameters(), 0.0101)"))
    released("run", "twice", "--checks", "replay", "--device", "cpu", code=1)
    assert "update of weight is 1.0% larger" in released.verdicts()["twice"].message


def test_the_second_releases_text_and_command_recipes_pass_and_its_nights_go_on(second):
    def passed(name):
        return {check.kind for check in second.verdicts()[name].checks if check.outcome == "pass"}

    whole = min(second.root.glob("runs/20*"))
    second("run", "job", "--device", "cpu")
    assert passed("job") == {"health", "replay", "quality", "audit"}
    assert second.record("job").code == second.stored("job").code
    second("run", "tiny", "--checks", "replay,audit,same", "--device", "cpu")
    assert passed("tiny") == {"health", "replay", "audit", "same"}
    assert second.verdicts()["tiny"].last_green == whole.name
    assert "tiny error (quick, float32, 1 night)" in second("history")


def test_the_code_of_its_text_recipe_has_the_same_digest(second, tmp_path):
    assert Sources(tmp_path / "code").keep_notebook(Suite(second.root), "tiny") == second.stored("tiny").code


@pytest.mark.parametrize(("level", "status", "said"), [("1", 0, "1 passed"), ("2", 1, "quality: error is 2")])
def test_its_pytest_baseline_still_gates(second, level, status, said):
    command = [sys.executable, "-m", "pytest", "check_score.py", "--nightbook-device", "cpu"]
    done = subprocess.run(command, env=os.environ | {"LEVEL": level}, capture_output=True, text=True)
    assert (done.returncode, said in done.stdout) == (status, True), done.stdout


def test_the_second_releases_files_open_whole(second):
    whole, part = sorted(second.root.glob("runs/20*"))
    assert [recipe.verdict for recipe in explore.summary(whole).recipes] == ["passed"] * 2
    assert explore.summary(part).recipes[0].failures == ["replay: trace"]
    (record,) = explore.records(whole / "tiny")
    assert {(found.kind, found.outcome) for found in record.findings.values()} == {("audit", "pass"), ("same", "pass")}
    assert explore.replay(whole / "job").differs.tolist() == [False] * 42
    assert explore.replay(part / "tiny").differs.any()
    assert len(explore.baselines("tiny")) == 2
    assert explore.history().query("metric == 'error'").value.tolist() == [record.metrics["error"].value]
    assert second("accept", whole / "job", "--add").count("Stored") == 2
