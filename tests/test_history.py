import csv
import io
import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support import SCORE, commit, record

from nightbook.checks.history import changepoints
from nightbook.checks.history.trends import trends
from nightbook.checks.verdict import judge
from nightbook.errors import NightbookError
from nightbook.store import history
from nightbook.store.baseline import Baseline


def fill(out, values, name="error", overridden=()):
    out.mkdir(exist_ok=True)
    with history.opened(out, create=True) as past:
        for night, value in enumerate(values):
            run = record(**{name: value})
            run.environment.packages = {"torch": "2.13" if night < 20 else "2.14"}
            past.add(f"night-{night}", run, judge(run, Baseline()), night in overridden)


def test_a_change_point_comes_with_what_changed_that_night(project):
    fill(project.root / "runs", [0.99, 1.0, 1.01, 1.0] * 5 + [1.09, 1.1, 1.11, 1.1] * 3)
    assert "night-20: 1 to 1.1 (+10%). Changed that night: torch 2.13 -> 2.14." in project("history")


def test_overridden_runs_stay_out_of_the_trends(tmp_path):
    fill(tmp_path, [1.0] * 10 + [5.0] * 10, overridden=range(10, 20))
    with history.opened(tmp_path) as past:
        (trend,) = trends(past.series(365), past.entries())
        assert (trend.series.values, trend.shifts, len(list(past.rows()))) == ((1.0,) * 10, [], 20)


def test_steps_are_found_and_noise_is_not():
    generator = np.random.default_rng(0)
    quiet = [changepoints.find(generator.normal(10, 0.1, 120)) for _ in range(200)]
    assert sum(map(bool, quiet)) <= 4
    found = [changepoints.find(generator.normal([10] * 70 + [10.3] * 50, 0.1)) for _ in range(100)]
    assert sum(len(points) == 1 and abs(points[0] - 70) <= 3 for points in found) >= 95


@pytest.mark.parametrize(
    ("values", "points"),
    [([], []), ([1.0], []), ([0.0] * 30, []), ([5.0] * 15 + [50.0] + [5.0] * 15, []), ([0.0] * 9 + [1.0] * 4, [9])],
)
def test_series_with_no_noise(values, points):
    assert changepoints.find(values) == points


def test_csv_keeps_text_as_text(project):
    fill(project.root / "runs", [-1.5], name="=cmd()")
    (row,) = csv.DictReader(io.StringIO(project("history", "--csv", "-")))
    assert (row["metric"], row["value"], row["versions"]) == ("'=cmd()", "-1.5", "torch 2.13")


def test_a_newer_history_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / history.HISTORY_FILE)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(NightbookError, match="newer format 2"), history.opened(tmp_path):
        pass


def test_a_night_keeps_its_host_and_the_commits_of_editable_installs(project, tmp_path):
    (tmp_path / "frame").mkdir()
    theirs = commit(tmp_path / "frame", "theirs")
    origin = {"url": (tmp_path / "frame").as_uri(), "dir_info": {"editable": True}}
    project.write("lib/frame-1.0.dist-info/direct_url.json", json.dumps(origin))
    project.recipe("toy", SCORE)
    ours = commit(project.root, "ours")
    project("run", code=4)
    with history.opened(project.root / "runs") as past:
        facts = past.entries()[1].facts
    assert (facts["commit of suite"], facts["commit of frame"]) == (ours[:12], theirs[:12])
    assert facts["host"]
    assert facts["numpy"] == np.__version__
