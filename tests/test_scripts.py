"""Unchanged scripts as recipes, and imported baselines."""

import os
import signal

import pytest
from support import alive, pids_in, wait_for

TRAIN = """
import os, sys
seed, out, level = int(sys.argv[1]), sys.argv[2], float(open("level").read())
assert os.listdir(out) == [] and out == os.environ["NIGHTBOOK_OUT"]
open(os.path.join(out, "model"), "w").close()
for step in range(20):
    print(f"iter {step} loss {level / (step + 1) + seed % 5 / 1000:.5f}")
print(f"test accuracy: {0.9 / level + seed % 5 / 1000}")
print(f"kpis\\tmystery\\t{level}")
"""


@pytest.fixture
def script(project):
    project.write("train.py", TRAIN)
    project.write("level", "1")
    project("new", "job", "--command", "python train.py {seed} {out}")
    return project


def test_a_script_gets_baselines_and_history(script):
    script("record", "--runs", 5, "--checks", "quality")
    assert len({run.metrics["test_accuracy"] for run in script.stored("job").runs}) == 5
    script("run", "--checks", "quality")
    script.write("level", "1.2")
    assert "test_accuracy is 0.75" in script("run", "--checks", "quality", code=1)
    assert "iter 19" in (script.latest / "job" / "report.html").read_text()
    assert "command_seconds" in script("history")


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("sleep 600 & echo $! > pids; echo step 1 loss 2.0; echo step 2 loss nan; wait", 1, "loss is nan at step 2"),
        ("sleep 600 & echo $! > pids; echo step 1 loss 2.0; python -c 'import nope' | cat", 3, "package is missing"),
        ("sleep 600 & echo $! > pids; echo hello", 3, "nothing to judge"),
        ("sleep 600 & echo $! > pids; no-such-program", 3, "command not found"),
    ],
)
def test_a_script_that_goes_wrong(script, command, code, words):
    assert words in script("run", "-p", "command", command, "--timeout", 100, code=code)
    assert not alive(pids_in(script.root / "pids"))


@pytest.mark.parametrize("victim", ["nightbook", "torchrun"])
def test_no_worker_survives_a_killed_torchrun_job(script, victim):
    worker = """
    import os, time
    open("pids", "a").write(f"{os.getppid()} {os.getpid()} ")
    for step in range(10**6):
        print(f"[rank{os.environ['RANK']}] step {step} loss {1 / (step + 1)}\\n", end="")
        time.sleep(0.05)
    """
    script.write("worker.py", worker)
    torchrun = (
        "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 worker.py"
    )
    night = script.start("run", "-p", "command", torchrun, "--checks", "quality")
    progress = script.latest / "job" / ".progress"
    wait_for(lambda: len(pids_in(script.root / "pids")) == 4 and progress.exists() and "loss" in progress.read_text())
    pids = pids_in(script.root / "pids")
    os.kill(*((night.pid, signal.SIGTERM) if victim == "nightbook" else (pids[0], signal.SIGKILL)))
    assert night.wait(120) == 3
    assert not alive(pids)
    assert script.record("job").curves["loss"].values


def test_kpi_files_become_a_baseline_once_their_direction_is_known(script):
    script.write("kpis/mystery_factor.txt", "\ufeff[[9]]\r\n[[9]]\r\n\r\n[[0.9]]\r\n[[1.1]]")
    script.write("kpis/test_accuracy_factor.txt", "[0.9]")
    script.write("kpis/never_ran_factor.txt", "[]")
    assert "--higher mystery or --lower mystery" in script("import", "job", "kpis", code=2)
    assert not list(script.root.glob("baselines/job"))
    assert "never_ran_factor.txt has no record" in script("import", "job", "kpis", "--lower", "mystery")
    assert script.stored("job").runs[0].metrics == {"mystery": 1.0, "test_accuracy": 0.9}
    script("run")
    script.write("level", "1.05")
    assert "mystery is 1.05" in script("run", code=1)


def test_logs_become_a_baseline_unless_one_is_unhealthy(script):
    logs = [script.write(f"{n}.log", f"step 1 loss 2.0\nstep 2 loss 1.0\ntest acc 0.9{n}\n") for n in range(5)]
    assert "not healthy" in script("import", "job", *logs, script.write("bad.log", "step 1 loss nan"), code=1)
    script("import", "job", *logs)
    assert script.stored("job").values("test_acc") == [0.9, 0.91, 0.92, 0.93, 0.94]
    assert not script.stored("job").published


def test_paddles_own_files(script, real_data):
    script("import", "job", real_data / "paddle_ce", "--device", "cpu")
    assert script.stored("job").runs[0].metrics == pytest.approx(
        {"qat_mobilenet_test_acc1": 0.7105, "lstm_language_model_static_loss_card1": 405.9446, "train_cost": 2.490144},
        rel=1e-5,
    )
