"""Pascal VOC's 11-point mean average precision, at IoU 0.5."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision import ops

from nightbook.recipes.boxes import MATCH_IOU, Detections

RECALLS = np.arange(11) / 10


class Truth(NamedTuple):
    boxes: Tensor
    labels: Tensor
    difficult: Tensor
    crowd: Tensor


def outcomes(found: Detections, truth: Truth) -> list[bool | None]:
    """For each detection, best first: True for a hit, False for a miss, None where it does not count.

    A detection goes to the box of its class that it overlaps most, and only the first to do so hits. One that finds
    a difficult box does not count, nor does a miss that lies half inside a crowd.
    """
    if not len(truth.boxes):
        return [False] * len(found.boxes)
    alike = found.labels[:, None] == truth.labels
    best, nearest = (ops.box_iou(found.boxes, truth.boxes).nan_to_num() * (alike & ~truth.crowd)).max(1)
    low, high = (
        found.boxes[:, None, :2].maximum(truth.boxes[:, :2]),
        found.boxes[:, None, 2:].minimum(truth.boxes[:, 2:]),
    )
    inside = (high - low).clamp_min(0).prod(2) / ops.box_area(found.boxes)[:, None]
    in_crowd = ((inside >= MATCH_IOU) & alike & truth.crowd).any(1).tolist()
    taken, difficult = set(), truth.difficult.tolist()
    result: list[bool | None] = []
    for close, box, crowded in zip((best >= MATCH_IOU).tolist(), nearest.tolist(), in_crowd, strict=True):
        if close and difficult[box]:
            result.append(None)
        elif close and box not in taken:
            taken.add(box)
            result.append(True)
        else:
            result.append(None if crowded else False)
    return result


def by_class(detections: Sequence[Detections], truths: Sequence[Truth]) -> dict[int, float]:
    """The average precision of each class that has a box to find."""
    judged = [outcome for found, truth in zip(detections, truths, strict=True) for outcome in outcomes(found, truth)]
    order = torch.cat([found.scores for found in detections]).argsort(descending=True, stable=True).numpy()
    labels = torch.cat([found.labels for found in detections]).numpy()[order]
    counts = np.array([outcome is not None for outcome in judged], bool)[order]
    hit = np.array([outcome is True for outcome in judged], bool)[order]
    wanted = torch.cat([truth.labels[~truth.difficult & ~truth.crowd] for truth in truths]).numpy()
    result = {}
    for label, boxes in zip(*np.unique(wanted, return_counts=True), strict=True):
        hits = hit[counts & (labels == label)].cumsum()
        recall, precision = hits / boxes, hits / np.arange(1, len(hits) + 1)
        result[int(label)] = float(np.mean([precision[recall >= level].max(initial=0) for level in RECALLS]))
    return result


def mean(detections: Sequence[Detections], truths: Sequence[Truth]) -> float:
    return float(np.mean(list(by_class(detections, truths).values()) or [0.0]))
