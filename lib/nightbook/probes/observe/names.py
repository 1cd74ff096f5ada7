"""Names for the modules and parameters of models that we only see being called."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from nightbook.probes.observe import private


class Names:
    """The first model's layers have their own names. Those of later ones begin with their model's class.

    `modules` gives all modules that exist, among which a part's whole model is looked for.
    """

    def __init__(self, modules: Callable[[], list[nn.Module]] = list) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.parameters: dict[Tensor, str] = {}
        self._all = modules
        self._roots: dict[nn.Module, nn.Module] = {}
        self._shards: dict[nn.Module, list[Tensor]] = {}
        self._classes: Counter[str] = Counter()
        self._prefixes: dict[nn.Module, str] = {}
        self._taken: Counter[str] = Counter()

    def adopt(self, model: nn.Module, layers: Iterable[tuple[str, nn.Module]]) -> list[Tensor]:
        """Name all that is new among the `layers` of `model`, which come with their paths. Gives the new parameters."""
        if model not in self._prefixes:
            self._prefixes[model] = self._prefix(model)
        new: list[Tensor] = []
        for path, module in layers:
            name = ".".join(filter(None, (self._prefixes[model], path)))
            if module not in self.modules:
                self.modules[module] = self._unique(name or "model")
            for parameter, own in private.own_parameters(module).items() if module not in self._shards else ():
                if parameter not in self.parameters and not nn.parameter.is_lazy(parameter):
                    self.parameters[parameter] = self._unique(f"{name}.{own}" if name else own)
                    new.append(parameter)
            self.own_parameters(module)
        return new

    def adopt_whole(self, part: nn.Module) -> list[Tensor]:
        """Adopt the model that `part` is or belongs to. Wrappers, such as DDP's, are no part of a name."""
        root = self.root_of(part)
        layers = list(_layers(root if part not in self.modules else part, self._path(root, part), {}))
        self._roots |= {layer: root for _, layer in layers if layer not in self._roots}
        return self.adopt(root, layers)

    def root_of(self, part: nn.Module) -> nn.Module:
        if part in self._roots:
            return self._roots[part]
        parents = {child: module for module in reversed(self._all()) for child in module.children()}
        chain = [part]
        while (parent := parents.get(chain[-1])) is not None and parent not in chain:
            chain.append(parent)
        return private.inside(chain[-1])

    def own_parameters(self, module: nn.Module) -> list[Tensor]:
        """FSDP swaps whole tensors in and out. The parameters are the shards."""
        own = list(private.own_parameters(module))
        if any(map(private.is_sharded, own)):
            self._shards[module] = own
        return self._shards.get(module, own)

    def of_module(self, module: nn.Module) -> str:
        if module not in self.modules:
            self.adopt_whole(module)
        return self.modules.get(module, type(module).__name__)

    def of_parameter(self, parameter: Tensor) -> str:
        """Also for a tensor that an optimizer trains outside any module that has run."""
        if parameter not in self.parameters:
            owners = (module for module in self._all() if any(own is parameter for own in self.own_parameters(module)))
            if (owner := next(owners, None)) is not None:
                self.adopt_whole(owner)
        if parameter not in self.parameters:
            self.parameters[parameter] = self._unique("parameter")
        return self.parameters[parameter]

    def _path(self, root: nn.Module, part: nn.Module) -> str:
        known = "" if part is root else self.modules.get(part, "")
        return known.removeprefix(f"{self._prefixes.get(root)}.")

    def _prefix(self, model: nn.Module) -> str:
        if model in self.modules:  # a part of a known model, called by itself
            return self.modules[model]
        if not self._prefixes:
            return ""
        kind = type(model).__name__
        self._classes[kind] += 1
        return kind if self._classes[kind] == 1 else f"{kind}#{self._classes[kind]}"

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name}#{self._taken[name]}"


def _layers(module: nn.Module, path: str, seen: dict[nn.Module, None]) -> Iterator[tuple[str, nn.Module]]:
    module = private.inside(module)
    if module not in seen:
        seen[module] = None
        yield path, module
        for name, child in module.named_children():
            yield from _layers(child, f"{path}.{name}" if path else name, seen)
