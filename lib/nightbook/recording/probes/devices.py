"""Setting up, timing and measuring a torch device."""

import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def problem_with(device: str) -> str:
    """Why torch cannot compute on `device`; empty if it can."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(2, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        return str(error).strip().splitlines()[0].rstrip(".")
    return ""


def prepare(device: str, seed: int, precision: str | None) -> None:
    torch.manual_seed(seed)
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    if precision is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"


def gpu_name() -> str:
    return torch.cuda.get_device_name()


def synchronize() -> None:
    torch.cuda.synchronize()


def cuda_seconds(function: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def peak_bytes(function: Callable[[], object], device: str) -> int:
    """From the allocator's own count, which unlike a process's size does not depend on what ran before."""
    if device != "cpu":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with warnings.catch_warnings(action="ignore"), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as p:
        function()
    assert p.profiler is not None and p.profiler.kineto_results is not None
    events = [event for event in p.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0))


class Download:
    """Numbers and one-element GPU tensors on their way to the host. Starting the copy does not wait for the GPU."""

    def __init__(self, values: Sequence[float | torch.Tensor]) -> None:
        self._values = values
        self._tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._done = torch.cuda.Event()
        self._host = torch.empty(0)
        if self._tensors:
            device = self._tensors[0].device
            stacked = torch.cat([tensor.to(device).reshape(1) for tensor in self._tensors])
            self._host = torch.empty(stacked.shape, dtype=stacked.dtype, pin_memory=True).copy_(stacked, non_blocking=True)
            self._done.record(torch.cuda.current_stream(device))

    def ready(self) -> bool:
        return self._done.query()

    def values(self) -> list[float]:
        self._done.synchronize()
        copied = iter(self._host.tolist())
        return [float(next(copied)) if isinstance(value, torch.Tensor) else value for value in self._values]
