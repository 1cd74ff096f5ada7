"""Torch's own operator samples in float64, as replay runs them: which give other numbers on a device than on a CPU?

It compares outputs and gradients. Its finds belong in `probes/portable.py`, or else in `ALLOWED` with their reason.
With `--device cpu` it holds the CPU's vector kernels against its plain ones. It needs expecttest.
With `--refused` it lists the operators that run in float32, and not under replay.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from nightbook.probes.float64.randomness import ServedRandomness, seeded
from nightbook.probes.float64.tie_breaking import settle_ties
from nightbook.probes.float64.widening import float64
from nightbook.probes.observe import private
from nightbook.probes.observe.nested import tensors_in
from nightbook.probes.observe.observer import Observer
from nightbook.probes.replay.tracer import Tracer

LIMIT = 1e-10  # of a tensor's largest value; replay allows 1e-9 of its norm
ALLOWED = {
    r"empty|^resize|^as_strided": "its values are undefined",
    r"svd|eig|qr|lobpcg|lowrank|lstsq|ldl|^lu|\.lu|geqrf": "the signs or pivots of a factorisation are not unique",
}
Results = dict[str, list[list[torch.Tensor] | str]]


def _sample(operator: Any, sample: Any, device: str) -> list[torch.Tensor] | str:
    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    inputs, args, kwargs = private.map_tensors(moved, (sample.input, sample.args, sample.kwargs))
    kwargs = kwargs | ({"device": device} if "device" in kwargs else {})
    try:
        with seeded(0), float64(), private.Operators(ServedRandomness(settle_ties(private.call), strict=True)):
            outputs = tensors_in(operator(inputs, *args, **kwargs))
            leaves = [tensor for tensor in tensors_in((inputs, args, kwargs)) if tensor.requires_grad]
            smooth = [tensor for tensor in outputs if tensor.requires_grad and tensor.layout == torch.strided]
            if leaves and smooth:
                weights = [torch.randn(tensor.shape).to(tensor) for tensor in smooth]
                outputs += tensors_in(torch.autograd.grad(smooth, leaves, weights, allow_unused=True))
        return [tensor.detach().cpu().to_dense().clone() for tensor in outputs]
    except Exception as error:
        return f"{type(error).__name__}: {error!s:.100}"


def sweep(device: str, pattern: str, samples: int) -> Results:
    torch.backends.cudnn.enabled = False  # as in replay; the import freezes the flags
    from torch.testing._internal.common_methods_invocations import op_db

    results: Results = {}
    for operator in op_db:
        if re.search(pattern, operator.full_name) and torch.float64 in operator.supported_dtypes("cpu"):
            # Drawn as replay draws, which gives the same samples on any instruction set.
            with seeded(0), private.Operators(ServedRandomness(private.call, strict=False)):
                drawn = list(islice(operator.sample_inputs("cpu", torch.float64, operator.supports_autograd), samples))
            results[operator.full_name] = [_sample(operator, sample, device) for sample in drawn]
    return results


def refused(pattern: str, samples: int) -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    def error_of(operator: Any, sample: Any, setting: AbstractContextManager[Any]) -> str:
        try:
            with setting:
                outputs = tensors_in(operator(sample.input, *sample.args, **sample.kwargs))
                if smooth := [t for t in outputs if t.requires_grad and t.layout == torch.strided]:
                    sum(tensor.sum().real for tensor in smooth).backward()
        except Exception as error:
            return " ".join(str(error).split())[:100] or repr(error)
        return ""

    chosen = [
        one for one in op_db if re.search(pattern, one.full_name) and torch.float32 in one.supported_dtypes("cpu")
    ]
    count = 0
    for operator in chosen:
        drawn = islice(operator.sample_inputs("cpu", torch.float32, operator.supports_autograd), samples)
        working = (sample for sample in drawn if not error_of(operator, sample, nullcontext()))
        if error := next(
            filter(None, (error_of(operator, one, Tracer(Observer(), 1).attached()) for one in working)), ""
        ):
            print(f"{operator.full_name}: {error}")
            count += 1
    print(f"\nOf {len(chosen)} operators, replay refuses {count}.")


def _gap(ours: list[torch.Tensor] | str, theirs: list[torch.Tensor] | str) -> float:
    if isinstance(ours, str) or isinstance(theirs, str):
        return 0.0 if isinstance(ours, str) else math.inf
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return math.inf
    gaps = [0.0]
    for pair in zip(ours, theirs, strict=True):
        one, other = (torch.view_as_real(t.to(torch.complex128).resolve_conj()).nan_to_num(7, 8, 9) for t in pair)
        gaps += [float((one - other).abs().max() / one.abs().max().clamp_min(1e-3))] if one.numel() else []
    return max(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    parser.add_argument("--samples", type=int, default=8, help="of each operator")
    parser.add_argument("--save", type=Path, help="only store this process's results")
    parser.add_argument("--refused", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.refused:
        return refused(options.only, options.samples)
    ours = sweep("cpu", options.only, options.samples)
    if options.save:
        torch.save(ours, options.save)
        return
    if options.device == "cpu":
        with tempfile.NamedTemporaryFile() as file:
            plain = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
            subprocess.run([sys.executable, *sys.argv, "--save", file.name], env=plain, check=True)
            theirs = torch.load(file.name)
    else:
        theirs = sweep(options.device, options.only, options.samples)
    new = 0
    print("| operator | largest gap | allowed because |\n|---|---|---|")
    for name, results in ours.items():
        if (gap := max(map(_gap, results, theirs[name]), default=0.0)) > LIMIT:
            reason = next((why for names, why in ALLOWED.items() if re.search(names, name)), "")
            error = next((result for result in theirs[name] if isinstance(result, str) and gap == math.inf), "")
            print(f"| {name} | {gap:.1g} {' '.join(error.split())} | {reason or 'NOT ALLOWED'} |")
            new += not reason
    ran = sum(any(not isinstance(result, str) for result in results) for results in ours.values())
    print(f"\nOf {len(ours)} operators, {ran} ran, and {new} differ without a reason.")
    sys.exit(bool(new))


if __name__ == "__main__":
    main()
