"""What only a GPU can show. More such tests are in test_replay.py and test_parity.py."""

import pytest
import torch

from nightbook.api.curves import CurveLog
from nightbook.probes import devices

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


def test_logging_never_waits_for_the_gpu():
    curves, loss = {}, torch.zeros((), device="cuda")
    log = CurveLog(curves)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(50):
            log.add(step, {"loss": loss.add_(1), "lr": 0.1})
            log.collect(wait=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    log.collect(wait=True)
    assert curves["loss"].values == list(range(1, 51))


def test_memory_and_time_are_the_gpus():
    assert devices.peak_bytes(lambda: torch.empty(2**20, device="cuda"), "cuda") == 2**22
    assert devices.cuda_seconds(lambda: torch.ones(2**24, device="cuda").sum()) > 0
