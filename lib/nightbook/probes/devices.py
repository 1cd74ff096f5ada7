"""Setting up, timing and measuring a torch device."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.autograd.profiler import profile
from torch.compiler import config as compiler_config

from nightbook.probes.tf32 import allow_tf32, of_float32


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
    if device == "cpu":
        _keep_freed_memory()
        # Inductor's cache does not tell instruction sets apart, and code for one crashes when it is built for another.
        capability = torch.backends.cpu.get_cpu_capability()
        compiler_config.cache_key_tag = compiler_config.cache_key_tag.removesuffix(capability) + capability
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    if precision is not None:
        allow_tf32(precision == "tf32")


def _keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the system, and the page faults slow and blur every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for them
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)


def gpu_name() -> str:
    return torch.cuda.get_device_name()


def tf32_is_on() -> bool:
    return of_float32("cuda") == "tf32"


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
    events = sorted((event for event in profiled(function) if event.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def profiled(function: Callable[[], object]) -> list[Any]:
    """The operator and CPU allocation events of one call."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it logs each start and stop, and the lack of a GPU
    with warnings.catch_warnings(action="ignore"), profile(profile_memory=True, use_kineto=True) as profiler:
        function()
    return list(profiler.kineto_results.events())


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
            self._host = torch.empty(stacked.shape, dtype=stacked.dtype, pin_memory=True).copy_(
                stacked, non_blocking=True
            )
            self._done.record(torch.cuda.current_stream(device))

    def ready(self) -> bool:
        return self._done.query()

    def values(self) -> list[float]:
        self._done.synchronize()
        copied = iter(self._host.tolist())
        return [float(next(copied)) if isinstance(value, torch.Tensor) else value for value in self._values]
