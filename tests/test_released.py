"""`released/` is a suite as the first release wrote it: notebooks, baselines, two nights and their history."""

import shutil
from pathlib import Path

import pytest
from support import Project

import nightbook
from nightbook import explore
from nightbook.store.job import Job


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "released", tmp_path / "suite")
    (tmp_path / "suite" / "nights").rename(tmp_path / "suite" / "runs")
    monkeypatch.chdir(tmp_path / "suite")
    return Project(tmp_path / "suite")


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
