"""SSD's augmentation: zoom out, crop by IoU, mirror, and jitter the colours.

Torchvision's `RandomIoUCrop` tries its windows one by one, and took longer than the training step.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchvision import ops
from torchvision.transforms import v2

MAX_ZOOM = 4
MIN_IOUS = (None, 0.1, 0.3, 0.5, 0.7, 0.9, 0.0)  # None keeps the whole image
_TRIALS = 50
_RANGES = (0.125, 0.5, 0.5, 0.05)  # of brightness, contrast, saturation and hue
_JITTER = v2.RandomApply([v2.ColorJitter(*_RANGES)])


def augmented(image: Tensor, corners: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """A random view of `image` (0 to 1) at `size` pixels, the boxes in it as shares, and which those are."""
    view, moved, kept = viewed(image, corners, size)
    return _JITTER(view), moved, kept


def viewed(image: Tensor, corners: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same with its colours as they are. `image` may also be uint8, which is quicker to resize."""
    extent = torch.tensor([image.shape[2], image.shape[1]] * 2)
    left, top, right, bottom = (_crop(_zoomed_out(), corners) * extent).round().int().tolist()
    right, bottom = max(right, left + 1), max(bottom, top + 1)
    view = image.new_full((3, bottom - top, right - left), 0.5 if image.is_floating_point() else 128)
    seen = image[:, max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    view[:, max(-top, 0) :, max(-left, 0) :][:, : seen.shape[1], : seen.shape[2]] = seen
    view = functional.interpolate(view[None], (size, size), mode="bilinear")[0]
    moved = (corners * extent - torch.tensor([left, top] * 2)) / torch.tensor([right - left, bottom - top] * 2)
    centres = (moved[:, :2] + moved[:, 2:]) / 2
    moved = moved.clamp(0, 1)
    kept = ((centres > 0) & (centres < 1) & (moved[:, 2:] - moved[:, :2] > 1 / size)).all(1)
    if torch.rand(()) < 0.5:
        view, moved = view.flip(2), torch.stack([1 - moved[:, 2], moved[:, 1], 1 - moved[:, 0], moved[:, 3]], 1)
    return view, moved[kept], kept


def colour_changes() -> Tensor:
    """For one image: how far to move its brightness, contrast, saturation and hue. Half the time, not at all."""
    draws = torch.rand(5)
    return (2 * draws[:4] - 1) * torch.tensor(_RANGES) * (draws[4] < 0.5)


def recoloured(images: Tensor, changes: Tensor) -> Tensor:
    """A batch (0 to 1), each image with its row of `changes`. It takes a few kernels, and never waits for the device.

    The changes come in a fixed order, and hue turns about the axis of gray, which is close to a turn in HSV.
    """
    brightness, contrast, saturation, hue = changes.T[..., None, None, None]
    images = (images * (1 + brightness)).clamp_(0, 1)
    level = v2.functional.rgb_to_grayscale(images).mean((1, 2, 3), keepdim=True)
    images = torch.lerp(level, images, 1 + contrast).clamp_(0, 1)
    images = torch.lerp(v2.functional.rgb_to_grayscale(images), images, 1 + saturation).clamp_(0, 1)
    turned = torch.lerp(images.mean(1, keepdim=True), images, (2 * math.pi * hue).cos())
    across = (images.roll(1, 1) - images.roll(-1, 1)) / math.sqrt(3)
    return turned.addcmul_(across, (2 * math.pi * hue).sin()).clamp_(0, 1)


def _zoomed_out() -> Tensor:
    """The corners of a canvas around the image, as shares of the image. Half the time it is the image itself."""
    draws = torch.rand(4)
    side = 1 + (MAX_ZOOM - 1) * draws[0] * (draws[1] < 0.5)
    origin = -draws[2:] * (side - 1)
    return torch.cat([origin, origin + side])


def _crop(canvas: Tensor, corners: Tensor) -> Tensor:
    """The first random window that holds a box's centre and overlaps that box enough; else the whole canvas."""
    least = MIN_IOUS[int(torch.randint(len(MIN_IOUS), ()))]
    if least is None or not len(corners):
        return canvas
    draws, side = torch.rand(_TRIALS, 4), canvas[2:] - canvas[:2]
    sizes = (0.3 + 0.7 * draws[:, :2]) * side
    origins = canvas[:2] + draws[:, 2:] * (side - sizes)
    windows, centres = torch.cat([origins, origins + sizes], 1), (corners[:, :2] + corners[:, 2:]) / 2
    holds = ((windows[:, None, :2] < centres) & (centres < windows[:, None, 2:])).all(2)
    fits = (holds & (ops.box_iou(windows, corners) >= least)).any(1) & (sizes.amax(1) <= 2 * sizes.amin(1))
    return torch.cat([windows[fits], canvas[None]])[0]
