"""Cells in any order, sent to a real kernel as JupyterLab sends them. `test_browser.py` has JupyterLab itself."""

import re
import sys

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from support import PARAMETERS, baseline_of, record

from nightbook.store import files

START = "import nightbook\nrun = nightbook.start('toy')"


def train(steps="range(30)", stop=None, level="level"):
    interrupt = f"\n    if step == {stop}: raise KeyboardInterrupt" if stop is not None else ""
    return f"for step in {steps}:\n    run.log(step, loss={level} / (1 + step)){interrupt}"


class Lab:
    def __init__(self, client):
        self.client, self.outputs = client, []

    def __call__(self, cell, code, deleted=()):
        """Run `code` as the cell `cell`, and give all the text that it shows."""
        message = self.client.session.msg("execute_request", {"code": code, "silent": False, "stop_on_error": False})
        message["metadata"] = {"cellId": cell, "deletedCells": list(deleted)}
        self.client.shell_channel.send(message)
        self.outputs = []
        while (reply := self.client.get_iopub_msg(timeout=120))["content"].get("execution_state") != "idle" or (
            reply["parent_header"].get("msg_id") != message["header"]["msg_id"]
        ):
            self.outputs.append(reply["content"])
        parts = (o.get("text") or o.get("evalue") or o.get("data", {}).get("text/plain", "") for o in self.outputs)
        return "\n".join(parts)

    def finish(self, **options):
        return re.search(r"toy  .*", self("finish", "run.finish()", **options))[0]

    def steps(self, curve="loss"):
        return self("look", f"print(run.curves()[{curve!r}].steps)").strip()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    class Manager(KernelManager):
        kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])

    manager = Manager(transport="ipc", ip=str(tmp_path_factory.mktemp("k") / "k"))
    manager.start_kernel()
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(120)
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.fixture
def lab(client, project):
    project.recipe("toy")
    stored = baseline_of([record(seed, [(1 + seed / 1000) / (1 + s) for s in range(30)]) for seed in range(10)]).quality
    stored.parameters = {"level": 1.0}
    files.write(project.root / "baselines/toy/quick/quality-float32.json", stored)
    lab = Lab(client)
    lab("reset", f"%reset -f\nimport os\nos.chdir({str(project.root / 'notebooks')!r})")
    lab("parameters", PARAMETERS)
    lab("start", START)
    return lab


def test_the_verdict_names_the_value_that_training_used(lab):
    lab("parameters", PARAMETERS + "level = 2.0")
    lab("train", train())
    assert "FAILED  This run differs from the baseline's (level 1.0 -> 2.0)" in lab.finish()
    assert "record toy -p level 2.0" in lab("look", "run.verdict.accept")
    lab("parameters", PARAMETERS + "level = 3.0")
    lab("later", "run.result(twice=2 * level)")
    assert re.search(r"level 1\.0 -> 2\.0.*level is now 3\.0, but this run used 2\.0", lab.finish())


def test_a_value_counts_from_when_the_code_that_reads_it_runs(lab):
    lab("define", "class Model:\n    def __init__(self):\n        self.scale = level")
    lab("build", "scale = Model().scale")
    lab("parameters", PARAMETERS + "level = 2.0\nseed = 5")
    lab("train", train(level="scale"))
    assert re.search(r"PASSED  Checked.*seed is now 5.*start again.*level is now 2\.0", lab.finish())
    lab("build", "scale = Model().scale")
    lab("train", train(level="scale"))
    assert "FAILED  This run differs from the baseline's (level 1.0 -> 2.0)" in lab.finish()


def test_interrupted_training_has_no_verdict_until_it_is_run_again(lab):
    lab("train", train(stop=29, level=9) + "\n    run.log(step, old=1)")
    assert "ERROR  A cell that logged values was interrupted" in lab.finish()
    lab("train", "run.expect('fine', False, 'it is not fine')\n" + train(stop=5))
    assert "FAILED  health: it is not fine" in lab.finish()
    lab("train", train())
    assert "PASSED" in lab.finish()
    assert (lab.steps(), lab("look", "print(*run.curves())").strip()) == (str([*range(30)]), "loss")


def test_a_nan_is_forgotten_once_its_cell_has_run_again(lab):
    assert "FAILED" in lab("train", train(level="float('nan')"))
    lab("train", train())
    assert "PASSED" in lab.finish()


@pytest.mark.parametrize(
    "cells",
    [
        [("a", train("range(15)")), ("b", train("range(15, 30)"))],
        [("a", train("range(15)")), ("b", "for step in range(15):\n    run.log(step, loss=1 / (16 + step))")],
        [("a", train(stop=20)), ("a", train("range(10, 30)"))],
        [("a", train(stop=20)), ("b", train("range(21, 30)"))],
        [("a", train(stop=20, level=9)), ("b", train())],
        [("a", train("range(15)")), ("b", train("range(15, 30)", level=9)), ("b", train("range(15, 30)"))],
    ],
    ids=["counted on", "counted anew", "from a checkpoint", "taken up", "begun again", "second half again"],
)
def test_training_in_two_cells_is_one_curve(lab, cells):
    for cell, code in cells:
        lab(cell, code)
    live = [output["data"]["image/png"] for output in lab.outputs if "image/png" in output.get("data", {})]
    assert lab.steps() == str([*range(30)])
    assert "PASSED" in lab.finish()
    assert live[-1] in [output.get("data", {}).get("image/png") for output in lab.outputs]


def test_results_of_earlier_training_give_no_verdict(lab):
    lab("train", train())
    lab("score", "run.result(top1=0.1, at_least=0.5)")
    assert "FAILED" in lab.finish()
    assert "not in the last verdict" in lab("score", "run.result(top1=0.9, at_least=0.5)")
    assert "PASSED" in lab.finish()
    lab("train", train())
    assert "ERROR  Training was run again" in lab.finish()
    lab("score", "run.result(top1=0.9, at_least=0.5)")
    lab("scratch", "run.expect('try', False, 'only a try')")
    assert "PASSED" in lab.finish(deleted=["scratch"])


def test_a_typed_profile_says_that_it_is_not_applied(lab, project):
    project.write("notebooks/profiles/full/toy.yaml", "profile: full\nlevel: 2")
    lab("parameters", PARAMETERS + "profile = 'full'")
    assert "does not apply that profile here, so this run is judged as quick. Set level = 2.0" in lab("start", START)
    lab("train", train())
    assert re.search("PASSED.*does not apply that profile", lab.finish())
    lab("parameters", PARAMETERS + "profile = 'full'\nlevel = 2.0")
    assert lab("start", START).strip() == ""
    lab("train", train())
    assert re.search("NO BASELINE.*record toy --profile full$", lab.finish())
