"""`runs/latest`, the history and a verdict's commands tell the truth about a night."""

import csv
import io
import json
import shlex
import shutil
import subprocess
from datetime import UTC, datetime

import pytest
from support import NIGHTBOOK, record

from nightbook.checks.verdict import judge
from nightbook.store import history
from nightbook.store.baseline import Baseline
from nightbook.store.suite import Suite
from nightbook.store.summary import Check, RecipeVerdict
from nightbook.workflows import plan
from nightbook.workflows.nightly import folders, night


@pytest.fixture
def green(project):
    project.recipe("toy")
    project.baseline("toy")
    project("run")
    return project


def test_a_night_that_cannot_start_is_the_latest(green):
    first = green.latest.resolve()
    green("run", "tyo", code=2)
    assert green.latest.resolve() == first

    def fails_with(words, *arguments, code):
        green.latest.unlink()
        green.latest.symlink_to(first.name)
        green("--suite", green.root, "run", *arguments, code=code)
        assert (green.summary().verdict, words in green.summary().problems[0]) == ("error", True)
        assert "ERROR" in (green.latest / "index.html").read_text()

    fails_with("tyo", "tyo", "--quiet", code=2)
    fails_with("Apprise", "--notify", "nonsense", code=2)
    known = green.write("known_failures.yaml", "failures: [")
    fails_with("not valid YAML", code=2)
    known.unlink()
    fails_with("status 1", "--before", "false", code=3)
    green("run", "--resume")
    shutil.rmtree(green.root / "notebooks")
    shutil.rmtree(green.root / "baselines")
    fails_with("has no recipe", "--quiet", code=2)


def test_latest_is_red_while_the_first_command_runs(green):
    green("run", "--before", "cp runs/latest/summary.json meanwhile")
    assert json.loads((green.root / "meanwhile").read_text())["verdict"] == "error"
    assert len(list(green.root.glob("runs/20*"))) == 2


def test_a_full_disk_leaves_no_green_night_as_the_latest(green):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("this system lets us mount no small disk")
    script = (
        "mv runs old; mkdir runs; mount -t tmpfs -o size=1m none runs; cp -a old/. runs; cat /dev/zero > runs/fill;"
    )
    script += ' "$@"; echo status $?; grep -r PASSED runs/latest/'
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "-", *NIGHTBOOK, "run"], cwd=green.root, capture_output=True, text=True
    )
    assert done.stdout == "status 3\n"


def test_a_copy_in_place_of_the_link_is_kept_aside(green):
    folder = green.latest.resolve()
    green.latest.unlink()
    shutil.copytree(folder, green.latest)
    green("run")
    assert green.latest.is_symlink()
    assert (green.root / "runs" / "latest_copy" / "toy" / "run.json").exists()


def test_a_part_of_a_night_says_so_and_leaves_the_nights_alone(project):
    project.recipe("a")
    project.recipe(
        "b", 'run.result(error=float(open("../error").read()), better="lower")', "run.record.confirm = False"
    )
    for name in "ab":
        project.baseline(name)
    project.write("error", "2")
    project("run", code=1)
    assert (project.summary().part, project.verdicts()["b"].new_failures) == ("", ["quality: error"])
    assert "PASSED (not a whole night: only health of b)" in project("run", "b", "--checks", "health", "--keep", 1)
    assert not project.verdicts()["b"].recovered
    for page in ("index.html", "summary.md", "junit.xml"):
        assert "only health of b" in (project.latest / page).read_text()
    assert len(list(project.root.glob("runs/20*"))) == 2
    project("run", "a", "b", code=1)
    assert (project.summary().part, project.verdicts()["b"].new_failures) == ("", [])
    assert "b error (quick, float32, 2 nights)" in project("history")
    rows = csv.DictReader(io.StringIO(project("history", "b", "--csv", "-")))
    assert sorted(row["part"] for row in rows if row["metric"] == "error") == ["", "", "health of b"]


def test_partial_runs_settle_only_the_kinds_that_they_ran(tmp_path):
    def failing(*kinds):
        checks = [Check(kind=kind, name="x", outcome="fail", message="") for kind in kinds]
        return RecipeVerdict(
            name="toy", profile="quick", verdict="failed" if kinds else "passed", message="", checks=checks
        )

    with history.opened(tmp_path, create=True) as past:
        past.add("one", record(), failing("replay", "quality"), False)
        past.add("two", record().model_copy(update={"kinds": ["replay"]}), failing(), False, "replay")
        assert [*past.standing_failures("toy", "quick", whole=False)] == ["quality: x"]
        assert [*past.standing_failures("toy", "quick", whole=True)] == ["replay: x", "quality: x"]


def test_resuming_runs_again_what_an_edit_may_have_changed(project):
    project.write("lib/model.py", "TOP1 = 0.9")
    counted = "import model\nopen('../count', 'a').write('x')\nrun.result(top1=model.TOP1, at_least=0.8)"
    project.recipe("a", counted)
    project.recipe("b", "1 / 0")
    project("run", "--checks", "health", code=3)
    project.recipe("b", "2 / 0")
    project("run", "--resume", code=3)
    assert (project.root / "count").read_text() == "x"
    (project.root / "notebooks" / "b.ipynb").unlink()
    assert "is gone" in project("run", "--resume", code=3)
    project.write("lib/model.py", "TOP1 = 0.15")
    assert "a: its code, baselines or packages have changed" in project("run", "--resume", code=1)
    rows = csv.DictReader(io.StringIO(project("history", "a", "--csv", "-")))
    assert [row["value"] for row in rows if row["metric"] == "top1"] == ["0.15"]


def test_the_newest_nights_are_kept_whatever_the_clock_says(project, monkeypatch):
    request, made = plan.Request(Suite(project.root), project.root / "runs"), []
    request.out.mkdir()
    for year in (2031, 2029, 2030, 2028):
        clock = type("Clock", (datetime,), {"now": staticmethod(lambda *_, y=year: datetime(y, 1, 1, tzinfo=UTC))})
        for module in (folders, night):
            monkeypatch.setattr(module, "datetime", clock)
        made.append(night.begin(request))
        folders.prune(request.out, 2)
    assert {*request.out.glob("20*")} == {*made[2:]}


def planned(project, profile=None):
    jobs = plan.jobs(plan.Request(Suite(project.root), project.root / "runs", profile=profile))
    return dict(item if isinstance(item, tuple) else (item.recipe, "runs") for item in jobs)


@pytest.mark.parametrize(
    "source",
    [
        "import nightbook as nb\nrun = nb.start('mine')",
        "import os, nightbook as nb\nrun = nb.start('mine')",
        "from nightbook import start\nrun = start('mine')",
        "from nightbook import (\n    Run,\n    start as begin,\n)\nrun = begin('mine')",
    ],
)
def test_a_recipe_is_found_however_it_imports_nightbook(project, source):
    project.notebook("mine", source)
    project.notebook("scratch", "import nightbook as nb\n# nb.start('scratch')\nthread.start()")
    assert planned(project) == {"mine": "runs"}


def test_no_recipe_leaves_the_night_in_silence(project):
    for name in ("good", "short", "spelt", "watched"):
        project.recipe(name)
    project.notebook("hidden", "import helper\nhelper.main()")
    for name in ("hidden", "gone", "watched"):
        project.baseline(name)
    assert "no notebooks/gone.ipynb" in planned(project)["gone"]
    assert planned(project)["hidden"] == "runs"
    for name in ("good.yaml", "short.YML", "splet.yaml", "removed_long_ago.yaml"):
        project.write(f"notebooks/profiles/full/{name}", "level: 2")
    shutil.copytree(project.root / "baselines/watched/quick", project.root / "baselines/watched/full")
    full = planned(project, "full")
    assert (sorted(full), full["short"]) == (["good", "short", "spelt", "watched"], "runs")
    assert ("Rename it to spelt.yaml" in full["spelt"], "profiles/full/watched.yaml" in full["watched"]) == (True, True)
    assert "gone has baselines, but no notebook" in project("list")


def test_the_printed_record_command_turns_that_run_green(project, tmp_path):
    """From another folder, with a profile, a relative path, a known failure, and a metric that is gone."""
    cells = ['run.data("v1")', 'run.result(other=level, better="lower", rare=float("nan"))']
    project.recipe("toy", *cells, parameters='data = ""')
    project.write("notebooks/profiles/full/toy.yaml", "level: 2")
    project.write("known_failures.yaml", "- {recipe: toy, check: rare, reason: no cases, expires: 2999-01-01}")
    shutil.copytree(project.baseline("toy").parent, project.root / "baselines/toy/full")
    (tmp_path / "set").mkdir()

    def nightbook(*arguments):
        return subprocess.run([*NIGHTBOOK, *map(str, arguments)], cwd=tmp_path, capture_output=True, text=True)

    arguments = ["--suite", project.root, "run", "--profile", "full", "-p", "data", "set", "--checks", "quality"]
    red = nightbook(*arguments)
    assert (red.returncode, f"data set to {tmp_path / 'set'}" in red.stdout) == (1, True)
    printed = red.stdout.partition("If this is intended: nightbook ")[2].splitlines()[0]
    assert nightbook(*shlex.split(printed), "--runs", 1).returncode == 0
    green = nightbook(*arguments)
    assert (green.returncode, "differs" in green.stdout) == (0, False)


def test_other_data_is_named_even_with_the_same_fingerprint():
    from support import baseline_of

    stored, run = baseline_of([record(error=1)]).quality, record(error=1)
    stored.parameters, stored.data, run.parameters, run.data = {"data": "a"}, "v1", {"data": "b"}, "v1"
    assert judge(run, Baseline(quality=stored)).overrides == ["data a -> b, with the same fingerprint"]


def test_each_command_in_a_message_has_the_runs_options():
    run = record(error=1).model_copy(update={"overrides": {"level": "a b"}, "options": ["--device", "cpu"]})
    verdict = judge(run, Baseline())
    assert verdict.message.endswith("nightbook record toy -p level 'a b' --device cpu")
    assert all("-p level 'a b' --device cpu" in check.message for check in verdict.checks if check.outcome == "skipped")
