"""A watched command's Python is reached or stopped. No process, upload or secret gets out."""

import glob
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from sandboxes import BOTH, DRIVER, TRAIN, on
from support import BIN, NIGHTBOOK, wait_for

from nightbook.sandbox import scratch
from nightbook.store import secrets
from nightbook.watch import auditing, reach
from nightbook.watch.command import Command

ENDLESS = f"{TRAIN}while True: step(); torch.save(x, 'model.pt')"
WHERE = "import os, sys; print('nightbook' in sys.modules, [os.path.basename(p) for p in sys.path if 'mine' in p])"
SECRET = "9f3a1c7e5b2d8046aa13f7c9e1b5d3027c4e6a88"


@on(*BOTH, "overlay of a user")
def test_every_python_is_reached_whatever_a_wrapper_does_to_its_path(machine):
    machine.put("where.py", WHERE)
    machine.put("mine/sitecustomize.py", "print('customized', end=' ')")
    start = "import os, subprocess; subprocess.run(['python', 'where.py'], env=os.environ | {'PYTHONPATH': 'mine'})"
    machine.put(
        "run.sh",
        f"""
        PYTHONPATH=mine {BIN}/python where.py
        PYTHONPATH=mine:$PYTHONPATH exec env python3 where.py &
        wait
        unset PYTHONPATH; python where.py
        python -c {shlex.quote(start)}
        exit 1
        """,
    )
    said = machine.audit("sh run.sh", code=3)["message"].partition("output: ")[2]
    mine = "customized True ['mine']"
    assert said.splitlines() == [mine, mine, "True []", mine]


@pytest.mark.parametrize(
    ("machine", "python"), [("overlay", "python -I"), ("landlock", f"env -i {BIN}/python")], indirect=["machine"]
)
def test_a_training_that_cannot_be_reached_is_stopped_and_that_is_said(machine, python):
    machine.put("train.py", ENDLESS)
    machine.put("model.pt", "trained")
    before = machine.state()
    message = machine.audit(f"{python} train.py", code=3)["message"]
    assert "could not reach its Python" in message and "and stopped it" in message
    assert machine.state() == before


def test_a_python_that_is_too_old_is_named_unless_it_only_helps(machine):
    olds = glob.glob(f"{sys.base_prefix}/../[23].[6-9].*/bin/python") + glob.glob("/usr/bin/python[23].[6-9]")
    if not olds:
        pytest.skip("there is no Python before 3.10")
    machine.put("train.py", ENDLESS)
    machine.put("old.py", "import sys; sys.stdout.write('fine')")
    for old in (min(olds), max(olds)):
        message = machine.audit(f"{old} old.py", code=3)["message"]
        assert "too old" in message and "does not train" not in message
        assert machine.audit(f"{old} old.py; false", code=3)["message"].endswith("output: fine")
    machine.audit(f"{old} old.py && python train.py")


def test_a_python_that_is_slow_to_end_still_counts_as_reached(tmp_path):
    ending = "import ctypes; libc = ctypes.CDLL(None); libc.__cxa_atexit(libc.usleep, 1_500_000, None)"
    (tmp_path / "train.py").write_text(f"{TRAIN}step(), step()\n{ending}")
    findings = auditing.audit(Command(f"{sys.executable} train.py", tmp_path, "cpu"), 10, None)
    assert findings[-1].message == "2 optimizer steps were watched."


def test_a_silent_python_that_cannot_be_reached_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(reach, "_PATIENCE", 0.1)
    endless = Command(f"{sys.executable} -I -c 'import signal; signal.pause()'", tmp_path, "cpu")
    (finding,) = auditing.audit(endless, 1, None)
    assert finding.outcome == "skipped" and "and stopped it" in finding.message


@on(*BOTH)
@pytest.mark.parametrize("launcher", ["docker", "srun"])
def test_a_launcher_for_a_container_or_another_node_never_starts(machine, launcher):
    machine.put(f"bin/{launcher}", "#!/bin/sh\ntouch ~/.cache/torch/started").chmod(0o755)
    machine.put("run.sh", f"PATH=$PWD/bin:$PATH; {launcher} python train.py; touch ~/.cache/torch/went-on")
    message = machine.audit("sh run.sh", code=3)["message"]
    assert f"stopped as it called {launcher}" in message and "in a container or on another node" in message
    assert not list((machine.home / ".cache/torch").iterdir())


@on(*BOTH, "old kernel")
@pytest.mark.parametrize("signals", [["SIGKILL"], ["SIGINT", 0.003, "SIGINT"], ["SIGTERM", 0.03, "SIGINT"]], ids=str)
def test_no_process_outlives_us_and_no_shell_goes_on(machine, signals):
    chatter = "(sleep 999 &); while echo on; do sleep 0.001; done; touch ~/.cache/torch/on"
    machine.put("run.sh", f"env -i FILES=$FILES HOME=$HOME setsid sh -c '{chatter}'; touch ~/.cache/torch/on")
    line = "touch step0.pt; (sleep 0.2; touch ~/.cache/torch/began) & sh run.sh; touch ~/.cache/torch/on"
    with machine.start(*NIGHTBOOK, "audit", "--", line, process_group=0) as process:
        wait_for((machine.home / ".cache/torch/began").exists)
        for step in signals:
            os.killpg(process.pid, signal.Signals[step]) if isinstance(step, str) else time.sleep(step)
        process.wait()
        if signals == ["SIGKILL"]:
            wait_for(lambda: not machine.processes(), 20)
        assert not machine.processes()
    assert not (machine.home / ".cache/torch/on").exists()
    assert os.listdir(machine.project) == ["run.sh"]
    assert not machine.scratch_folders()


def test_the_next_run_removes_a_scratch_folder_whose_keeper_was_killed_too(machine):
    with machine.start(sys.executable, "-c", DRIVER, "echo began; exec sleep 999") as process:
        assert process.stdout.readline() == "began\n"  # else it would stay stopped, and be waited for without end
        process.send_signal(signal.SIGSTOP)
        (keeper,) = psutil.Process(process.pid).children()
        keeper.kill(), process.kill()
    wait_for(lambda: not machine.processes(), 20)
    (abandoned,) = machine.scratch_folders()
    (machine.temporary / "nightbook-of-someone").mkdir()
    machine.shell("true")
    assert not abandoned.exists() and len(machine.scratch_folders()) == 1


def test_a_scratch_folder_in_use_stays():
    with scratch.made() as first, scratch.made():
        assert os.path.isdir(first)


def test_trackers_are_silenced_also_where_the_script_names_them(machine):
    machine.put("wandb.py", "def init(mode=None): print(mode)")
    machine.put("mlflow.py", "def set_tracking_uri(uri): print(uri)")
    machine.put("train.py", "import wandb, mlflow\nwandb.init(mode='online')\nmlflow.set_tracking_uri('http://team')")
    said = machine.audit("WANDB_MODE=online python train.py; false", code=3)["message"]
    assert f"disabled\nfile://{machine.temporary}/nightbook-" in said


def test_nothing_is_uploaded_to_a_model_hub_and_the_script_goes_on(machine):
    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.command)
            self.send_error(404)

        do_POST = do_PUT = do_DELETE = do_HEAD = do_GET

    machine.put(
        "push.py",
        """
        import huggingface_hub as hub
        made = hub.create_repo("me/model", exist_ok=True)
        hub.upload_file(path_or_fileobj=b"weights", path_in_repo="model.pt", repo_id=made.repo_id)
        hub.HfApi().upload_folder(repo_id=made.repo_id, folder_path=".", run_as_future=True).result().commit_url
        hub.delete_repo("me/other")
        print(made.repo_id, hub.repo_exists("me/model"))
        """,
    )
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        machine.environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        machine.audit("python push.py", code=3)
        server.shutdown()
    assert requests == ["GET"]


@pytest.mark.parametrize("words", [["--api-key", SECRET], [f"--hf-token={SECRET}"], ["--password", f"a b{SECRET}"]])
def test_a_commands_secret_options_are_hidden(project, words):
    line = ["sh", "-c", 'echo "given: $*"; exit 1', "sh", *words]
    for output in (project("audit", "--json", "--", *line, code=3), project("same", shlex.join(line), "true", code=3)):
        assert "given: " in output and secrets.HIDDEN in output and SECRET not in output


@pytest.mark.parametrize("verb", ["audit", "run"])
def test_no_part_of_a_secret_shows_where_the_output_is_cut(project, verb):
    line = "echo key $WANDB_API_KEY; printf '.%.0s' $(seq 580); exit 1"
    if verb == "run":
        project("new", "mine", "--command", line)
    words = ["--", line] if verb == "audit" else ["-p", "replay_steps", 0, "-p", "audit_steps", 0]
    output = project(verb, *words, code=3, env={"WANDB_API_KEY": SECRET})
    assert f"key {secrets.HIDDEN}" in output and SECRET[-8:] not in output


def test_a_secret_parameter_of_a_test_is_in_no_folders_name_and_can_be_renewed(project):
    project.write("pytest.ini", "[pytest]")
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.parametrize("api_key, size", [(os.environ["THE_ONE"], 3)])
        def test_p(nightbook, api_key, size):
            nightbook.result(error=1 + nightbook.seed % 5 / 100, better="lower")
        """,
    )

    def run(secret, *options):
        words = [sys.executable, "-m", "pytest", "-p", "nightbook.testing.plugin", *options]
        environment = os.environ | {"THE_ONE": secret, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(words, cwd=project.root, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout

    run(SECRET, "--nightbook-record")
    run(SECRET[::-1])
    (folder,) = project.root.glob("baselines/pytest/test_a/*")
    assert folder.name == "test_p[api_key0-3]"
    for path in (path for name in ("baselines", "runs") for path in (project.root / name).rglob("*")):
        assert SECRET not in json.dumps([str(path), path.is_file() and path.read_text()])
    folder.rename(folder.with_name(f"test_p[{SECRET}-3]"))  # as released versions named it
    run(SECRET)
