"""The MobileNet-SSD network."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from nightbook.errors import DataError
from nightbook.recipes import boxes, models

_EXTRA_STAGES = ((256, 512), (128, 256), (128, 256), (64, 128))


class SSD(nn.Module):
    """A timm backbone's last two maps, four extra stages, and 1x1 heads. `classes` does not count the background."""

    def __init__(self, classes: int, backbone: str = models.MOBILENET, weights: str = "", width: float = 1.0) -> None:
        super().__init__()
        self.backbone = models.create(backbone, weights, width, features_only=True, out_indices=(-2, -1))
        features: Any = self.backbone.feature_info
        if (strides := features.reduction()) != [16, 32]:
            raise DataError(f"The last maps of {backbone} have strides {strides}. Choose a backbone with 16 and 32.")
        channels = list(features.channels())
        self.extras = nn.ModuleList()
        for stage in _EXTRA_STAGES:
            narrow, wide = (round(count * width) for count in stage)
            squeeze = Conv2dNormActivation(channels[-1], narrow, 1)
            self.extras.append(nn.Sequential(squeeze, Conv2dNormActivation(narrow, wide, 3, stride=2)))
            channels.append(wide)
        maps = [(count, len(boxes.prior_shapes(level))) for level, count in enumerate(channels)]
        self.box_heads = nn.ModuleList(nn.Conv2d(count, shapes * 4, 1) for count, shapes in maps)
        self.class_heads = nn.ModuleList(nn.Conv2d(count, shapes * (classes + 1), 1) for count, shapes in maps)
        self.classes = classes

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each prior's four offsets, and its logits."""
        maps = list(self.backbone(images))
        for extra in self.extras:
            maps.append(extra(maps[-1]))
        return _by_prior(self.box_heads, maps, 4), _by_prior(self.class_heads, maps, self.classes + 1)

    def save(self, path: Path) -> None:
        safetensors.torch.save_file({name: value.contiguous() for name, value in self.state_dict().items()}, path)

    def start_from(self, checkpoint: str) -> None:
        """Load a trained detector. If it has another number of classes, the class heads stay as they are."""
        own, saved = self.state_dict(), models.read_weights(checkpoint)
        misfits = [name for name, tensor in own.items() if name not in saved or saved[name].shape != tensor.shape]
        if other := [name for name in misfits if not name.startswith("class_heads.")]:
            raise DataError(f"{checkpoint} does not fit at {other[0]}. Use the backbone and width it was trained with.")
        if misfits:
            print(f"{checkpoint} has another number of classes, so the class heads start afresh.")
        self.load_state_dict({name: own[name] if name in misfits else saved[name] for name in own})


def _by_prior(heads: nn.ModuleList, maps: list[Tensor], size: int) -> Tensor:
    outputs = (head(features).permute(0, 2, 3, 1) for head, features in zip(heads, maps, strict=True))
    return torch.cat([output.reshape(len(output), -1, size) for output in outputs], 1)
