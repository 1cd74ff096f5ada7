"""A whole training step as one CUDA graph. A step of many tiny kernels spends most of its time launching them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nightbook.probes.observe.nested import tensors_in
from nightbook.probes.observe.private import map_tensors
from nightbook.probes.parity.passes import restored

Step = Callable[..., Any]

WARM_UP = 3  # ordinary steps before the capture, in which torch and cuDNN allocate what they keep


def sgd(model: nn.Module, lr: float, graph: bool) -> torch.optim.SGD:
    """A graph would freeze a plain number, so there the learning rate is a tensor, which a schedule fills in place."""
    if not graph:
        return torch.optim.SGD(model.parameters(), lr=lr)
    device = next(model.parameters()).device
    return torch.optim.SGD(model.parameters(), lr=torch.tensor(lr, device=device), fused=True)


class Graphed:
    """`step`, which takes and gives tensors in lists and tuples, and must not wait for the GPU. Each call is one step.

    A call with other shapes than the first, such as a short last batch, runs the step as it is.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._calls = step, 0
        self._graph: Any = None
        self._inputs: Any = None
        self._outputs: Any = None

    def __call__(self, *inputs: Any) -> Any:
        if self._inputs is None:
            self._inputs = map_tensors(Tensor.clone, inputs)  # each by itself: one tensor may be given many times
        fixed, given = tensors_in(self._inputs), tensors_in(inputs)
        if [tensor.shape for tensor in fixed] != [tensor.shape for tensor in given]:
            return self._step(*inputs)
        self._calls += 1
        if self._calls <= WARM_UP:
            return self._on_side_stream(inputs)
        for buffer, tensor in zip(fixed, given, strict=True):
            buffer.copy_(tensor)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):  # this records the kernels, and runs none
                self._outputs = self._step(*self._inputs)
        self._graph.replay()
        return map_tensors(Tensor.clone, self._outputs)  # the next replay overwrites them

    def _on_side_stream(self, inputs: Any) -> Any:
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            outputs = self._step(*inputs)
        main.wait_stream(side)
        return outputs


class Stepping(nn.Module):
    """A training step as a module, for `run.parity`. It gives what the step gives, and the weights after it."""

    def __init__(self, model: nn.Module, make_step: Callable[[nn.Module], Step]) -> None:
        super().__init__()
        self.model, self._make_step = model, make_step
        self._step: Step | None = None

    @torch.enable_grad()
    def forward(self, *inputs: Any) -> dict[str, Any]:
        if self._step is None:
            self._step = self._make_step(self.model)
            with restored(self.model):  # it is the graph that is to be checked, and not the steps before it
                for _ in range(WARM_UP if isinstance(self._step, Graphed) else 0):
                    self._step(*inputs)
        result = self._step(*inputs)
        return {"step": result} | {name: weight.detach().clone() for name, weight in self.model.named_parameters()}
