"""Evidence that `torch.compile` really fused a model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch._dynamo.utils import counters
from torch._inductor import metrics

from nightbook.probes.devices import profiled

_FUSABLE = ("relu", "batch_norm", "threshold_backward")


@dataclass(frozen=True)
class Compilation:
    """Torch's counts for this process. A hit in Inductor's cache counts the kernels that it restores."""

    kernels: int
    graph_breaks: int

    @classmethod
    def so_far(cls) -> "Compilation":
        return cls(metrics.generated_kernel_count, sum(counters["graph_break"].values()))


def unfused_operators(step: Callable[[], object]) -> int:
    """How many ReLU and batch-norm operators a call of `step` runs one by one. A fused step runs none."""
    names = (event.name() for event in profiled(step))
    return sum(name.startswith("aten::") and any(word in name for word in _FUSABLE) for name in names)
