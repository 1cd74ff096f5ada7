"""A notebook with several calls of `run.replay`. Each has a trace of its own."""

import shlex

from support import SCORE

from nightbook.store import files
from nightbook.store.baseline import ReplayBaseline

TRAIN = """
import torch

def train(width):
    model = torch.nn.Linear(width, 1)
    optimizer = torch.optim.SGD(model.parameters(), float(os.environ.get(f"LR{width}", 0.01)))
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(4, width)).square().mean().backward()
        optimizer.step()
"""
UNREACHED = "raise OSError('the real data is not here')"


def names(project, recipe):
    stored = files.read(project.root / "baselines" / recipe / "quick" / "replay.json", ReplayBaseline)
    return [trace.name for trace in stored.traces]


def test_a_replay_only_job_ends_after_the_last_replay_however_the_calls_are_written(project):
    cells = {
        "apart": ["run.replay(train, 3)", "run.log(0, loss=1.0)", f"run.replay(train, 5)\n{UNREACHED}"],
        "helper": ["def check(width):\n    run.replay(train, width)", "check(3)\ncheck(5)", UNREACHED],
        "loop": [
            "for width in (3, 5):\n    run.replay(train, width)\n    run.result(a=1)",
            "run.result(b=1)",
            UNREACHED,
        ],
    }
    for name, sources in cells.items():
        project.recipe(name, TRAIN, *sources)
    project("record", "--checks", "replay")
    assert [names(project, name) for name in cells] == [["train", "train#2"]] * 3
    project("run", "--checks", "replay", code=1, env={"LR5": "0.1"})
    assert [found.failures for found in project.verdicts().values()] == [["replay: trace of train#2"]] * 3


def test_the_first_trace_is_kept_and_only_a_replacing_command_changes_one(project):
    project.recipe("toy", TRAIN, "run.replay(train, 3)\nrun.replay(train, 5)", SCORE)
    project("record", "--runs", 1, "--checks", "replay,quality")
    path = project.root / "baselines" / "toy" / "quick" / "replay.json"
    before = path.read_bytes()
    assert "train: step 0, update of weight is 900% larger" in project("run", code=1, env={"LR3": "0.1"})
    assert "nothing was stored" in project("accept", project.latest, "--add", code=1)
    assert "added all the same" in project("accept", project.latest, "--add", "--force")
    assert path.read_bytes() == before
    project("accept", project.latest, "--checks", "replay")
    assert (names(project, "toy"), path.read_bytes() == before) == (["train", "train#2"], False)
    project.recipe("toy", SCORE)
    assert "There is a stored trace, but none" in project("run", "--checks", "replay", code=1)
    assert "Removed" in project(*shlex.split(project.verdicts()["toy"].accept)[1:])
    assert not path.exists()
