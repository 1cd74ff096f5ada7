"""Whether a device waits for its images: an iteration with its loading, over the same step on a batch that is ready.

It also gives the CPU time that the host spends on an image, which says how many cores a GPU of a given speed needs.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import chain, count, islice, repeat
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from nightbook.recipes import boxes, images, models, quantization, scenes, ssd

Feed = Callable[[str], Iterator[Any]]
Case = tuple[Callable[[], torch.nn.Module], Callable[..., torch.Tensor], Feed, Callable[[], float]]


def _milliseconds(batches: Iterator[Any], batch_size: int) -> float:
    next(batches)
    start = time.process_time()
    list(islice(batches, 4))
    return 1e3 * (time.process_time() - start) / 4 / batch_size


def detector(data: str, on_device: bool) -> Case:
    dataset = scenes.load(data)

    def host() -> float:
        items = (scenes._Bytes if on_device else scenes._Training)(dataset.train, 300, 1.0)
        batches = (default_collate([items[(24 * n + i) % len(items)] for i in range(24)]) for n in count())
        return _milliseconds(batches, 24)

    def feed(device: str) -> Iterator[Any]:
        return scenes.training_batches(dataset.train, 300, 24, 1.0, device, on_device)

    return lambda: ssd.SSD(len(dataset.classes)), boxes.multibox_loss, feed, host


def classifier(data: str, name: str, batch_size: int) -> Case:
    dataset = images.load(data)

    def build() -> torch.nn.Module:
        model = models.classifier(name, dataset, classes=1000)
        if name == models.MOBILENET:
            quantization.insert(model, ["channel_wise_abs_max"], ["moving_average_abs_max"])
        return model

    def epochs(source: Callable[..., Iterator[Any]], device: str, **options: bool) -> Iterator[Any]:
        size = min(batch_size, len(dataset.train))
        return chain.from_iterable(source(size, images.Preparation(224), device, **options) for _ in count())

    def host() -> float:
        return _milliseconds(epochs(dataset.train.pixels, "cpu", training=True), min(batch_size, len(dataset.train)))

    return build, cross_entropy, lambda device: epochs(dataset.batches, device, training=True), host


def ratio(case: Case, device: str, steps: int, mixed: bool) -> float:
    build, loss_of, feed, _ = case
    model = build().to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, 0.9)

    def seconds(batches: Iterator[Any]) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for inputs, *targets in islice(batches, steps):
            with torch.autocast(inputs.device.type, torch.float16, enabled=mixed):
                loss = loss_of(model(inputs), *targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    loading = feed(device)
    ready = repeat(next(loading))
    seconds(loading)  # it warms up, and empties what the workers had got ahead
    return seconds(loading) / seconds(ready)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--boxes", default="", help="a VOC or COCO set; by default, the embedded canvases")
    parser.add_argument("--images", default="", help="a set with classes; by default, the embedded digits")
    parser.add_argument("--steps", type=int, default=100, help="0 for the host's time alone")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = {
        "mobilenet_ssd": detector(options.boxes, on_device=False),
        "mobilenet_ssd, feed_on_device": detector(options.boxes, on_device=True),
        "quant_mobilenet": classifier(options.images, models.MOBILENET, 64),
        "resnet50_fusion": classifier(options.images, "resnet50", 128),
    }
    print("| recipe | host's ms an image | iteration over step (goal: 1.2) |\n|---|---|---|")
    for name, case in cases.items():
        mixed = name == "resnet50_fusion" and options.device != "cpu"
        found = f"{ratio(case, options.device, options.steps, mixed):.2f}" if options.steps else "not measured"
        print(f"| {name} | {case[3]():.2g} | {found} |", flush=True)


if __name__ == "__main__":
    main()
