"""Names for the modules and parameters of models that we only see being called."""

from collections import Counter

from torch import Tensor, nn

from nightbook.probes.private import plain_name


class Names:
    """The first model's layers have their own names. Those of later ones begin with their model's class."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, str] = {}
        self.parameters: dict[Tensor, str] = {}
        self._classes: Counter[str] = Counter()
        self._prefixes: dict[nn.Module, str] = {}
        self._taken: Counter[str] = Counter()

    def adopt(self, model: nn.Module) -> list[Tensor]:
        """Name all that is new in `model`, and return the new parameters."""
        if model not in self._prefixes:
            self._prefixes[model] = self._prefix(model)
        new = []
        for path, module in model.named_modules():
            name = ".".join(filter(None, (self._prefixes[model], plain_name(path))))
            if module not in self.modules:
                self.modules[module] = self._unique(name or "model")
            for own, parameter in module.named_parameters(recurse=False):
                if parameter not in self.parameters and not nn.parameter.is_lazy(parameter):
                    self.parameters[parameter] = self._unique(f"{name}.{own}" if name else own)
                    new.append(parameter)
        return new

    def of_parameter(self, parameter: Tensor) -> str:
        """Also for a tensor that an optimizer trains outside any module."""
        if parameter not in self.parameters:
            self.parameters[parameter] = self._unique("parameter")
        return self.parameters[parameter]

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
