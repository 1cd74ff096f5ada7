"""What goes wrong at night, with real kernels. Each must be an error with its cause, and leave no process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import CURVE, NIGHTBOOK, SCORE, Project, alive, pids_in, wait_for

# The kernel, a child, and an orphan in a session of its own.
SPAWN = """
child = subprocess.Popen(["sleep", "600"])
orphan = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
open("../pids.tmp", "w").write(f"{os.getpid()} {child.pid} {orphan}")
os.rename("../pids.tmp", "../pids")
"""


def assert_clean_error(project, words):
    verdict = project.verdicts()["toy"]
    assert verdict.verdict == "error"
    assert words in verdict.message
    assert len(project.record("toy").curves["loss"].values) == 30
    page = (project.latest / "toy" / "report.html").read_text()
    assert words in page
    assert "data:image/png" in page
    assert words in project.cells("toy")[0]["outputs"][0]["data"]["text/plain"]
    assert len(pids_in(project.root / "pids")) == 3
    assert not alive(pids_in(project.root / "pids"))


@pytest.mark.cold
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("sys.exit(0)", "ended before run.finish()"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "want of memory"),
    ],
)
def test_a_kernel_that_breaks(project, fault, words):
    project.recipe("toy", SPAWN, f"{CURVE}\n{fault}")
    project("run", code=3)
    assert_clean_error(project, words)
    assert ("in string_at" in (project.latest / "toy" / "kernel.log").read_text()) == (words == "SIGSEGV")


@pytest.mark.cold
def test_one_deadline_covers_all_cells(project):
    project.recipe("toy", SPAWN, CURVE, *["time.sleep(5)"] * 60, parameters="deadline = 12")
    project("run", code=3)
    assert_clean_error(project, "timed out after 12 s")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_night_is_resumed(project, ending):
    project.recipe("first", "open('../count', 'a').write('x')", SCORE)
    project.recipe("toy", CURVE, SPAWN, "while not os.path.exists('../go'): time.sleep(0.1)", SCORE)
    project.recipe("waiting")
    for name in ("first", "toy", "waiting"):
        project.baseline(name)
    night = project.start("run", "--checks", "quality")
    wait_for((project.root / "pids").exists)
    assert "still running" in project("run", code=3)
    night.send_signal(ending)
    assert night.wait(120) == 3
    assert_clean_error(project, "interrupted")
    assert "has not run" in project.verdicts()["waiting"].message
    folder = project.latest.resolve()
    project.write("go", "")
    assert "ran with kinds" in project("run", "--resume", "--checks", "speed", code=2)
    project("run", "--resume")
    assert (project.latest.resolve(), project.summary().verdict) == (folder, "passed")
    assert (project.root / "count").read_text() == "x"
    assert project.record("waiting").kinds == ["quality"]
    assert "ran to its end" in project("run", "--resume", code=2)


def test_a_runner_that_is_killed_outright_leaves_no_process_and_no_green(project):
    project.recipe("toy", SPAWN, "time.sleep(600)")
    night = project.start("run")
    pids = wait_for(lambda: pids_in(project.root / "pids"))
    assert json.loads(Path(psutil.Process(pids[0]).cmdline()[4]).read_text())["transport"] == "ipc"
    night.kill()
    wait_for(lambda: not alive(pids))
    assert project.summary().verdict == "error"


@pytest.mark.parametrize(
    ("text", "words"),
    [("{", "cannot be read"), ("<<<<<<< HEAD\n", "merge conflict"), ('{"format": 9}', "newer format")],
)
def test_a_baseline_that_cannot_be_read(project, text, words):
    project.recipe("toy", SPAWN, CURVE)
    project.baseline("toy").write_text(text)
    project("run", code=3)
    assert_clean_error(project, words)


def test_a_history_that_cannot_be_read_is_no_green_night(project):
    project.recipe("toy")
    project.baseline("toy")
    project.write("runs/history.sqlite", "not a database, but long enough to be taken for one" * 20)
    assert "history.sqlite cannot be used" in project("run", code=3)
    assert project.verdicts()["toy"].verdict == "passed"


def test_a_full_disk(project):
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("this system lets us mount no small disk")
    project.recipe("toy", SPAWN, CURVE, "open(run.folder / 'checkpoint', 'wb').write(bytes(10**7))")
    (project.root / "runs").mkdir()
    script = 'mount -t tmpfs -o size=2m none runs && "$@"; echo status $?; cat runs/latest/summary.json'
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "-", *NIGHTBOOK, "run"], cwd=project.root, capture_output=True, text=True
    )
    assert "status 3" in done.stdout
    summary = json.loads(done.stdout.partition("status 3")[2])
    assert summary["verdict"] == "error"
    assert "No space left" in summary["recipes"][0]["message"]
    assert "Traceback" not in done.stderr
    assert not alive(pids_in(project.root / "pids"))


def test_a_chatty_notebook_in_an_odd_place_under_crons_environment(tmp_path):
    project = Project(tmp_path / "my {suite} 100%" / ("long" * 30))
    chatter = "for n in range(3000):\n    print(f'\\r{n:060}', end='', flush=True)"
    found = "import shutil\nassert os.path.dirname(shutil.which('python')) == os.path.dirname(sys.executable)"
    path = project.recipe("toy", chatter, found, "assert os.environ['PYTHONUNBUFFERED']", SCORE)
    path.write_text(path.read_text().replace('"name": "python3"', '"name": "on-my-laptop"'))
    project.baseline("toy")
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "TMPDIR": str(project.root)}
    done = subprocess.run(
        [*NIGHTBOOK, "--suite", project.root, "run", "--quiet"], cwd="/", env=bare, capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert project.record("toy").environment.executable == sys.executable
    assert os.path.getsize(project.latest / "toy" / "notebook.ipynb") < 50_000


def test_a_hurried_loop_keeps_every_point_when_its_cell_raises(project):
    loop = "for step in range(3000):\n    run.log(step, loss=1 / (1 + step))\n    time.sleep(0.0005)\n1 / 0"
    project.recipe("toy", loop)
    project("run", code=3)
    assert project.record("toy").curves["loss"].steps == [*range(3000)]
