import gzip
import json
import math
import re
import struct
import subprocess

import labelled_logs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import NIGHTBOOK
from tensorboardX import SummaryWriter
from typer.testing import CliRunner

from nightbook import NightbookError, read_log
from nightbook.cli import app
from nightbook.logs import series
from nightbook.logs.reading import Reader
from nightbook.logs.structured import kpi_files

LOSSES = [round(2.5 * 0.8**n + 0.1, 4) for n in range(12)]
# Each is formatted with the step s, the epoch e, the batch in it b, the loss l, and another number x.
LINES = [
    "step {s}: loss {l}",
    "2031-01-02 03:04:05,678 INFO train.py:88] epoch={e} iter={s} lr=1e-05 loss={l} acc={x}",
    "Epoch [{e}/3], Step [{b}/40], Loss: {l}",
    "Train Epoch: {e} [{b}/60000 (11%)]\tLoss: {l}",
    "[{e}, {b:5d}] loss: {l}",
    "| epoch {e:3d} | {b:5d}/ 2983 batches | lr 20.00 | ms/batch 45.1 | loss {l:5} | ppl {x:8}",
    "INFO:tensorflow:loss = {l}, step = {s} (0.2 sec)",
    "Average loss at step {s}: {l}",
    "{s}: {x}, {l} avg loss, 0.001000 rate, 3.2 seconds, 640 images",
    "Iter {s}, Minibatch Loss= {l}, Training Accuracy= {x}",
    "Epoch {e}: 50%|█████     | {b}/80 [00:01<00:01, 9.1it/s, v_num=3, train_loss={l}]",
    "{{'loss': {l}, 'grad_norm': {x}, 'learning_rate': 5e-05, 'epoch': 0.{s}}}",
    '{{"val": {{"loss": {x}}}, "train": {{"loss": {l}}}, "step": {s}}}',
    '{{"tag": "Loss/train", "value": {l}, "step": {s}}}',
    "iter{s} cls_loss:{x} total_loss:{l:.4e} loss_scale:65536.0",
    "it {s} loss tensor({l}, device='cuda:0', grad_fn=<NllLossBackward0>)",
    "Pass {e}, Batch {b}, Cost {l}, time 0.2s",
    "epoch: {e} step: {b}, loss is {l}",
    "Epoch[{e}] Batch [{b}]\tSpeed: 210.5 samples/sec\tcross-entropy={l}",
    "\x1b[32mstep\x1b[0m {s} \x1b[1;31mloss\x1b[0m: {l}",
    "[{s}]\ttrain-logloss:{l}\teval-logloss:{x}",
    "step {s:,} | train loss {l} | val loss {x} | best loss 0.1",
    "step={s} loss={l}\nTest: step={s} loss={x}",
    "[rank1] step {s} loss {l}\n[rank0] step {s} loss {x}",
    "step {s} loss {l}\nstep {s} loss {l}",
    "[{e}/25][{b}/782]\tLoss_D: {x}\tLoss_G: {l}",
    "|    loss        | {l}  |\n|    value_loss  | {x}  |",
    "\u8bad\u7ec3 step\uff1a{s}\uff0closs\uff1a{l}",
    "[{s}]\ttraining's l2: {l}",
]
TABLES = [
    ("step,loss,acc", "{s},{l},{x}"),
    ("My run\n\nStep;Train Loss;Note\n;;", '{s};{comma};"a;b"'),
    ('\ufeff"epoch"\t"val_loss"\t"loss"', '"{s}"\t""\t"{l}"'),
    ("| step | loss |\n|---|---|", "| {s} | {l} |"),
    ("epoch       iteration   main/loss   main/accuracy", "{e}    {s}     {l}    {x}"),
    ("step,metric,value", "{s},loss,{l}\n{s},accuracy,{x}"),
    (",loss", "{s},{l}"),
    ("loss", "{l}"),
    (
        "2031-01-02T03:04:05.6Z  Epoch  mem  box  total",
        "2031-01-02T03:04:06.7Z  {s}/9000  6.4G  {x}  {l}: 100%|##| 7/7",
    ),
]


def lines(template, losses=LOSSES):
    rows = [
        template.format(
            s=500 * (n + 1), e=n // 4 + 1, b=10 * (n % 4 + 1), l=loss, x=0.5 + n / 64, comma=str(loss).replace(".", ",")
        )
        for n, loss in enumerate(losses)
    ]
    return "\n".join(rows) + "\n"


@pytest.fixture
def read(tmp_path):
    def reading(content, **options):
        (tmp_path / "train.log").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_log(tmp_path / "train.log", **options)

    return reading


def nightbook(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout


def losses_of(log):
    return log.record.curves[log.loss.name].values


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("header", "template"), [("My loss looks odd, see:\n```", line) for line in LINES] + TABLES)
def test_the_loss_is_found_in_any_form(read, header, template, ending):
    log = read(f"{header}\n{lines(template)}".replace("\n", ending))
    assert (log.verdict, losses_of(log), log.loss.points) == ("healthy", LOSSES, 12)
    steps = log.record.curves[log.loss.name].steps
    assert steps == sorted(set(steps))
    assert read(f"{header}\n{lines(template, [*LOSSES, math.nan])}").verdict == "nonfinite"


@pytest.mark.parametrize("word", ["nan", "NaN", "-nan", "inf", "-Infinity", "nanxxx", "'nan'", "1.#INF", "-nan(ind)"])
def test_each_spelling_of_a_bad_value(read, word):
    log = read(lines("step {s} loss: {l}") + f"step 7000 loss: {word}\n")
    assert (log.verdict, log.first_bad_step, log.loss.last_finite) == ("nonfinite", 7000, LOSSES[-1])


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"log_history": [{"step": n, "loss": loss} for n, loss in enumerate(LOSSES)]}, indent=2),
        json.dumps([{"step": n, "loss": loss} for n, loss in enumerate(LOSSES)]),
        json.dumps({"val_loss": LOSSES[::-1], "loss": LOSSES}),
        json.dumps({"val": {"loss": LOSSES[::-1]}, "train": {"loss": LOSSES}}),
        gzip.compress(lines(LINES[0]).encode(), mtime=0),
    ],
    ids=range(5),
)
def test_json_and_gzip(read, content):
    assert losses_of(read(content)) == LOSSES


def test_tensorboard_events(tmp_path, read):
    with SummaryWriter(str(tmp_path / "events")) as writer:
        for step, loss in enumerate(LOSSES):
            writer.add_scalar("Loss/train", loss, 10 * step)
            writer.add_scalar("Loss/val", 9 - loss, 10 * step)
            writer.add_text("note", "loss 5", step)
    content = next((tmp_path / "events").iterdir()).read_bytes()
    log = read(content + struct.pack("<QI", 50, 0) + b"unfinished")
    assert losses_of(log) == pytest.approx(LOSSES)
    assert log.record.curves["loss_train"].steps[-1] == 110
    assert "Took loss_train for the loss (12 points)" in nightbook("log", tmp_path / "events")


def test_only_a_bars_last_drawing_counts(read):
    bars = "Epoch {s}/9000\n1/2 [=====>.....] - ETA: 1s - loss: 9.0\b\b\b\r2/2 [===========] - 1s 2ms/step - loss: {l}"
    assert losses_of(read(lines(bars))) == LOSSES
    assert read(lines(bars) + "1/2 [=====>.....] - ETA: 1s - loss: nan").verdict == "nonfinite"


@pytest.mark.parametrize(
    "content", ["step,loss\n1,0.5\n2,#DIV/0!\n", 'step\u00a01 loss\u00a00.5\n\n{"step": 2, "loss": null}']
)
def test_a_loss_that_is_no_number_is_not_dropped_in_silence(read, content):
    log = read(content)
    assert losses_of(log) == [0.5]
    assert "Check that it was no NaN. Line 3" in str(log)


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("step {s} box_loss {l} mask_loss nan", "nonfinite"),
        ("step {s} loss {l} val_loss nan", "nonfinite"),
        ("step {s} energy nan acc {x}", "nonfinite"),
        ("step {s} loss {l} mask_loss nan ap_small nan", "healthy"),
    ],
)
def test_other_series_that_stay_nan(read, line, verdict):
    assert read(lines(line)).verdict == verdict


def test_a_header_that_returns_names_its_rows_again():
    reader = Reader()
    for piece in (b"step,loss\n1,2.0\n", b"step,acc\n1,0.5\n", b"step,loss\n2,1.0\n"):
        reader.scanner.feed(piece)
    assert losses_of(reader.result("pieces")) == [2.0, 1.0]


def test_a_nan_on_any_rank_counts(read):
    assert read(lines("[rank0] step {s} loss {l}") + "[rank1] step 6000 loss nan\n").first_bad_step == 6000


def test_what_came_after_a_restart_is_judged(read):
    first, crash = lines(LINES[0]), "Traceback (most recent call last):\nRuntimeError: CUDA error: unknown error\n"
    afresh = read(first + "step 6500: loss nan\n" + crash + first[: first.index("step 3000")])
    assert (afresh.verdict, losses_of(afresh), afresh.loss.points) == ("healthy", LOSSES[:5], 18)
    resumed = read(first + crash + first[first.index("step 4000") :] + "step 6500: loss nan")
    assert (resumed.verdict, resumed.first_bad_step) == ("nonfinite", 6500)


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (
            "Traceback (most recent call last):\n  File 'a.py'\ntorch.OutOfMemoryError: CUDA out of memory.\nAborted",
            "Line 15: torch.Out.*Lower the batch",
        ),
        ("run.sh: line 3:  4242 Killed    python train.py", "want of memory"),
        ("Segmentation fault (core dumped)", "Native code"),
        ("[rank1]: OSError: [Errno 28] No space left on device", "disk is full"),
        ("F0101 10:00:00.1 1 a.cpp:8] Check failed: mean_values_.size() == img_channels", "channels do not match"),
    ],
)
def test_a_crash_is_quoted_and_explained(read, ending, words):
    log = read(lines(LINES[0]) + ending)
    assert log.verdict == "crashed"
    assert re.search(words, log.message.replace("\n", " "))


@pytest.mark.parametrize("crash", ["Killed", "RuntimeError: CUDA out of memory", "slurmstepd: JOB 7 CANCELLED AT noon"])
def test_a_divergence_is_judged_before_the_crash_that_followed_it(read, crash):
    exploded = lines(LINES[0], [*LOSSES, 3, 20, 90, 400, 2000, 9000])
    alone, log = read(exploded), read(exploded + crash)
    assert (log.verdict, log.first_bad_step) == ("diverged", alone.first_bad_step)
    assert log.message.startswith(f"{alone.message}\nThen it crashed. Line 19: {crash}")
    assert log.record.status == "crashed"


@pytest.mark.parametrize("losses", [[2.3026] * 20, [*LOSSES, 90, *[0.3] * 8], [2.3, 2.6]])
def test_a_crash_stays_the_verdict_where_the_loss_had_not_diverged(read, losses):
    log = read(lines(LINES[0], losses) + "Killed")
    assert (log.verdict, log.first_bad_step) == ("crashed", None)


SECRET = "Zq8vN3xK7pW2mB5tY9cR4hJ6"


@pytest.mark.parametrize("cut", [500, 2000])
@pytest.mark.parametrize(
    ("start", "after"),
    [("RuntimeError: ", ""), ("RuntimeError: ", lines(LINES[0])), ("loss is nan ", ""), ("loss: null ", "")],
    ids=["crash", "survived", "announced", "no number"],
)
def test_a_quoted_line_is_cut_only_after_its_secrets_are_hidden(read, monkeypatch, start, after, cut):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    monkeypatch.setenv("LONG_TOKEN", long := "k" * (cut - 400))  # once hidden, it brings what follows into the quote
    log = read(lines(LINES[0]) + f"{start}{long} ".ljust(cut - 12, "_") + f"{SECRET}\n{after}")
    assert "_[hidden]" in str(log)
    assert SECRET[:6] not in str(log) + log.record.model_dump_json()


def test_a_kpi_files_bad_line_shows_no_part_of_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", SECRET)
    (tmp_path / "acc_factor.txt").write_text("_" * 48 + SECRET)
    with pytest.raises(NightbookError, match=r"line 1, is '_+\[hidden\]'"):
        kpi_files.read_factor(tmp_path / "acc_factor.txt")


@pytest.mark.parametrize(
    "ending",
    [
        "Exception ignored in: <function __del__>\nTraceback (most recent call last):\nAttributeError: gone",
        "WARNING: could not load cupti, ImportError: libcupti.so",
        "Test Error: 0.12\nprocess exited with code 0\nnumber of nan iterations: 0",
    ],
)
def test_harmless_noise_is_no_crash(read, ending):
    assert read(lines(LINES[0]) + ending).verdict == "healthy"


@pytest.mark.parametrize(
    "content", ["", "Dear all,\nthe loss was bad in 2019.\n", "loss_weight: 0.5\ntook 3.5 seconds\n", b"\xff\x00" * 99]
)
def test_nothing_to_judge_is_an_error(read, content):
    with pytest.raises(NightbookError, match="nothing to judge"):
        read(content)


def test_the_user_names_the_loss_or_gives_a_pattern(read):
    assert losses_of(read(lines("step {s} loss {x} Energy {l}"), loss="ENERGY")) == LOSSES
    assert losses_of(read(lines("@{s} ~ {l}"), pattern=r"@(?P<step>\d+) ~ (\S+)")) == LOSSES
    with pytest.raises(NightbookError, match="Did you mean 'energy'"):
        read(lines("step {s} energy {l}"), loss="enrgy")


def test_a_long_log_is_thinned_but_counted(read, monkeypatch):
    monkeypatch.setattr(series, "MAX_POINTS", 100)
    log = read("".join(f"step {n} loss {'nan' if n == 7777 else 1 / (n + 1)}\n" for n in range(10_000)))
    assert (log.loss.points, log.first_bad_step, log.loss.last_finite) == (10_000, 7777, 1e-4)
    assert len(losses_of(log)) < 120


@given(st.sampled_from(LINES), st.integers(1, 200))
def test_the_size_of_the_pieces_does_not_matter(template, size):
    reader, content = Reader(), lines(template).encode()
    for start in range(0, len(content), size):
        reader.scanner.feed(content[start : start + size])
    assert losses_of(reader.result("pieces")) == LOSSES


PARTS = "loss ppl step epoch rank val kpis grad_norm nan inf"
PARTS += " -1 0 1.5 1e999 1e308 -1e308 1,5 e Error: [======>..] 9%| | / , ; : = [ ] { } \" '"
FRAGMENTS = st.sampled_from(
    [*PARTS.split(), "9" * 400, " ", " ", " ", "\n", "\n", "\r", "\t", "\x1b[", "\x01", "é", *LINES]
)


@given(st.binary(max_size=300) | st.lists(FRAGMENTS, max_size=80).map("".join).map(str.encode), st.integers(1, 12))
def test_no_input_gives_a_traceback(tmp_path_factory, content, times):
    path = tmp_path_factory.getbasetemp() / "fuzz.log"
    path.write_bytes(content * times)
    try:
        assert read_log(path).message
    except NightbookError as error:
        assert "fuzz.log" in str(error)


def test_the_command_reads_standard_input_and_writes_a_report(tmp_path):
    content = gzip.compress((lines(LINES[0], [math.nan]) + "ValueError: <script>").encode())
    done = subprocess.run([*NIGHTBOOK, "log", "--json", "--out", tmp_path], input=content, capture_output=True)
    found = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.returncode, found["verdict"], found["first_bad_step"]) == (1, "crashed", 500)
    assert found["loss"] == {"name": "loss", "points": 1, "first": "nan", "last_finite": None}
    assert "ValueError: &lt;script&gt;" in (tmp_path / "report.html").read_text()


def test_one_unreadable_log_among_healthy_ones_is_no_pass(project):
    output = nightbook("log", project.write("a.log", lines(LINES[0])), project.write("b.log", "hello"), code=3)
    assert "a.log  HEALTHY" in output


def test_the_incidents(real_data):
    folder = real_data / "incidents"
    quantization, fusion = read_log(folder / "quant_mobilenet_nan.log"), read_log(folder / "resnet50_fusion_flat.log")
    assert (quantization.verdict, quantization.first_bad_step, quantization.loss.points) == ("nonfinite", 520, 41)
    assert "spiked at step 500" in str(quantization)
    assert "top1 0.7093" in str(quantization)
    assert (fusion.verdict, fusion.loss.points) == ("not_learning", 32)
    assert "CRASHED  Line 6013" in str(read_log(folder / "mobilenet_ssd_crash.log"))
    assert [read_log(path).verdict for path in folder.glob("ptb_*")] == ["healthy"] * 4
    small = nightbook("compare", folder / "ptb_small_before.log", folder / "ptb_small_after.log")
    assert "an epoch is 29% shorter" in small
    assert "test perplexity is 0.9% higher (114.9 -> 116). One run on each side cannot tell" in small
    assert "an epoch is 40% shorter" in nightbook(
        "compare", folder / "ptb_large_before.log", folder / "ptb_large_after.log"
    )


def test_the_labelled_logs(real_data):
    labels = json.loads((real_data / "logs" / "labels.json").read_text())
    agreed = [labelled_logs.agreement(read_log(real_data / "logs" / label["file"]), label) for label in labels]
    assert all(verdict for verdict, _ in agreed)
    assert sum(loss for _, loss in agreed) >= 39


@pytest.mark.parametrize(
    "name", ["bce", "ce", "xent", "ctc", "huber", "nelbo", "criterion", "l1", "bpd", "ppl", "Cross-Entropy"]
)
def test_a_loss_is_found_by_its_name_alone(read, name):
    assert losses_of(read(lines(name + ": {l}"))) == LOSSES


@pytest.mark.parametrize(
    ("name", "better"), [("mse", "lower"), ("bce", "lower"), ("bpb", "lower"), ("hmean", "higher")]
)
def test_a_held_out_measure_has_its_direction(read, name, better):
    metric = read(lines("loss: {l}") + f"val_{name}: 0.25\n").record.metrics[f"val_{name}"]
    assert (metric.value, metric.better, metric.gate) == (0.25, better, True)
