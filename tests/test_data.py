import json
import pickle

import numpy as np
import pytest
from PIL import Image

from nightbook.errors import DataError
from nightbook.recipes import images, scenes, text
from nightbook.recipes.datasets import imagefile
from nightbook.recipes.datasets.check import check


def picture(path, mode="RGB", size=(40, 30), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(0).integers(0, 255, (size[1], size[0], 3), np.uint8)
    image = (
        Image.fromarray(pixels[..., 0].astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(pixels).convert(mode)
    )
    image.save(path, **options)
    return path


@pytest.fixture
def odd(tmp_path):
    root, turned = tmp_path / "set", Image.Exif()
    turned[0x0112] = 6
    for name, mode in {
        "gray.jpg": "L",
        "cmyk.jpg": "CMYK",
        "palette.png": "P",
        "alpha.png": "RGBA",
        "deep.png": "I;16",
    }.items():
        picture(root / "train" / "cat" / name, mode)
    picture(root / "train" / "dog" / "really png.JPG", format="PNG")
    picture(root / "train" / "dog" / "turned.jpg", exif=turned)
    picture(root / "test" / "dog" / "plain.jpg")
    (root / "train" / ".DS_Store").write_text("")
    return root


def test_odd_images_are_named_and_trained_on(odd, project):
    found = json.loads(project("data", odd, "--json"))
    assert {kind: [name.rpartition("/")[2] for name in names] for kind, names in found["handled"].items()} == {
        "grayscale": ["deep.png", "gray.jpg"],
        "cmyk": ["cmyk.jpg"],
        "palette": ["palette.png"],
        "alpha": ["alpha.png"],
        "16_bit": ["deep.png"],
        "wrong_extension": ["really png.JPG"],
        "exif_rotation": ["turned.jpg"],
        "stray": [".DS_Store"],
    }
    ((inputs, labels),) = images.load(str(odd)).batches(7, images.Preparation(16), "cpu", training=True)
    assert (inputs.shape, labels.sum()) == ((7, 3, 16, 16), 2)
    assert imagefile.read_rgb(str(odd / "train/dog/turned.jpg")).size == (30, 40)
    assert 100 < np.mean(imagefile.read_rgb(str(odd / "train/cat/deep.png"))) < 150


def test_all_that_is_refused_comes_in_one_answer(odd, project):
    whole = (odd / "test/dog/plain.jpg").read_bytes()
    (odd / "train/cat/cut.jpg").write_bytes(whole[:-200])
    (odd / "train/cat/empty.jpg").write_bytes(b"")
    Image.new("1", (9000, 9000)).save(odd / "train/cat/vast.png")
    picture(odd / "test/bird/new.jpg")
    refused = json.loads(project("data", odd, "--json", code=1))["refused"]
    assert set(refused) == {"truncated", "empty", "too_large", "label_out_of_range"}
    with pytest.raises(DataError, match=r"(?s)skip_refused.*cut\.jpg"):
        images.load(str(odd))
    assert len(images.load(str(odd), skip_refused=True).train) == 7


def test_an_empty_split_and_an_unknown_layout_are_refused(odd, tmp_path):
    (odd / "test/dog/plain.jpg").unlink()
    (tmp_path / "nothing").mkdir()
    assert check(odd).report.refused == {"empty_split": ["test"]}
    assert list(check(tmp_path / "nothing").report.refused) == ["unknown_layout"]


@pytest.mark.parametrize(
    "listed",
    [
        "a b.jpg\t0\r\n\r\nc.jpg\t1\r\n",
        "\ufeffa b.jpg   0\nc.jpg 1",
        'My images\npath,label\n"a b.jpg",0\n,\nc.jpg,1\n',
        "Path;Label\na b.jpg;0\nc.jpg;1\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, listed):
    picture(tmp_path / "a b.jpg")
    picture(tmp_path / "c.jpg", size=(9, 9))
    (tmp_path / "train.txt").write_text("a b.jpg 0\nc.jpg 1\n")
    clean = check(tmp_path / "train.txt").report
    (tmp_path / "train.txt").write_bytes(listed.encode())
    found = check(tmp_path / "train.txt").report
    assert (found.fingerprint, found.splits, found.refused) == (clean.fingerprint, {"train": 2}, {})


def test_a_lists_missing_files_and_bad_labels_are_refused(tmp_path):
    picture(tmp_path / "a.jpg")
    (tmp_path / "train.txt").write_text("a.jpg 0\ngone.jpg 1\na.jpg -1\na.jpg 10\na.jpg cat\n")
    refused = check(tmp_path / "train.txt", classes=10).report.refused
    assert {kind: len(names) for kind, names in refused.items()} == {
        "missing": 1,
        "label_out_of_range": 2,
        "bad_line": 1,
    }


def test_only_changed_files_are_opened_again(odd, monkeypatch):
    before, opened, inspect = check(odd).report.fingerprint, [], imagefile.inspect
    monkeypatch.setattr(imagefile, "inspect", lambda path: opened.append(path) or inspect(path))
    assert check(odd).report.fingerprint == before
    changed = picture(odd / "test/dog/plain.jpg", size=(8, 8))
    assert check(odd).report.fingerprint != before
    assert opened == [str(changed)]


BOXES = {"good": [(2, 2, 20, 20)], "none": [], "flat": [(5, 5, 5, 9), (1, 1, 9, 9)], "outside": [(30, 20, 60, 50)]}


def voc(root):
    (root / "Annotations").mkdir(parents=True)
    for name, corners in BOXES.items():
        picture(root / "JPEGImages" / f"{name}.jpg")
        sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        box = f"<object><name>cell</name><bndbox>{sides}</bndbox></object>"
        (root / "Annotations" / f"{name}.xml").write_text(
            f"<annotation>{''.join(box.format(*c) for c in corners)}</annotation>"
        )


def coco(root):
    listed = [{"id": n, "file_name": picture(root / "images" / f"{name}.jpg").name} for n, name in enumerate(BOXES)]
    annotations = [
        {"image_id": number, "category_id": 7, "bbox": [x, y, right - x, bottom - y]}
        for number, corners in enumerate(BOXES.values())
        for x, y, right, bottom in corners
    ]
    document = {"images": listed, "annotations": annotations, "categories": [{"id": 7, "name": "cell"}]}
    (root / "annotations.json").write_text(json.dumps(document))


@pytest.mark.parametrize("layout", [voc, coco])
def test_odd_boxes_are_named_and_trained_on(tmp_path, layout):
    layout(tmp_path)
    found = check(tmp_path).report
    stems = {kind: [name.rpartition("/")[2] for name in names] for kind, names in found.handled.items()}
    assert stems == {"zero_area_box": ["flat.jpg"], "no_box": ["none.jpg"], "box_outside_frame": ["outside.jpg"]}
    batch = next(scenes.training_batches(scenes.load(str(tmp_path)).train, 64, 16, 1.0, "cpu"))
    assert all(part.isfinite().all() for part in batch)


def test_torchvisions_cifar10(tmp_path):
    (tmp_path / "cifar-10-batches-py").mkdir()
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        content = {"data": np.zeros((4, 3072), np.uint8), "labels": [0, 1, 2, 9]}
        (tmp_path / "cifar-10-batches-py" / name).write_bytes(pickle.dumps(content, 2))
    found = images.load(str(tmp_path))
    assert (len(found.train), len(found.test), found.classes) == (20, 4, 10)


def test_text_gives_the_share_of_unknown_words_and_refuses_an_empty_file(tmp_path):
    for split, words in {"train": "a b c\r\n", "valid": "a b z\n", "test": "c\n"}.items():
        (tmp_path / f"ptb.{split}.txt").write_text(words)
    assert check(tmp_path).report.unknown_words == {"valid": 0.25, "test": 0}
    assert text.load(str(tmp_path), 0, 0).vocabulary == 5
    (tmp_path / "ptb.test.txt").write_text("")
    assert check(tmp_path).report.refused["empty"] == ["ptb.test.txt"]


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [("coco_sample", "grayscale", 1), ("imagenet100", "grayscale", 8), ("bccd", "zero_area_box", 2)],
)
def test_real_sets(real_data, name, kind, count):
    found = check(real_data / "data" / f"{name}.tar.gz").report
    assert (len(found.handled[kind]), found.refused) == (count, {})
