"""One image file: what is odd about it, and its pixels as RGB whatever it is."""

import hashlib
import os
import warnings
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 64_000_000

_FORMATS = {
    ".jpg": "JPEG MPO", ".jpeg": "JPEG MPO", ".png": "PNG", ".bmp": "BMP", ".gif": "GIF", ".tif": "TIFF",
    ".tiff": "TIFF", ".webp": "WEBP", ".ppm": "PPM", ".pgm": "PPM",
}  # fmt: skip
_READERS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_QUARTER_TURNS = (5, 6, 7, 8)


class Facts(NamedTuple):
    problem: str = ""  # why it is refused
    oddities: tuple[str, ...] = ()
    size: tuple[int, int] = (0, 0)  # as stored
    turned: bool = False  # its EXIF rotation swaps width and height
    digest: str = ""


def inspect(path: str) -> Facts:
    """Decode the whole file, unless its header shows that it is past the pixel limit."""
    try:
        if not os.path.getsize(path):
            return Facts("empty")
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            image = Image.open(file, formats=_READERS)
            if image.width * image.height > MAX_PIXELS:
                return Facts("too_large")
            deep = _is_deep(image) or any(";16" in str(tile[3]) for tile in image.tile)
            size, orientation = image.size, image.getexif().get(ExifTags.Base.Orientation, 1)
            image.load()
            oddities = {
                "grayscale": image.mode != "P" and Image.getmodebase(image.mode) == "L",
                "cmyk": image.mode == "CMYK",
                "palette": image.mode in ("P", "PA"),
                "alpha": image.has_transparency_data,
                "16_bit": deep,
                "wrong_extension": image.format not in _FORMATS.get(os.path.splitext(path)[1].lower(), "").split(),
                "exif_rotation": orientation in range(2, 9),
            }
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except (FileNotFoundError, NotADirectoryError):
        return Facts("missing")
    except Image.DecompressionBombError:
        return Facts("too_large")
    except (Image.UnidentifiedImageError, PermissionError, IsADirectoryError):
        return Facts("unreadable")
    except Exception:  # the decoders raise many things for a damaged file
        return Facts("truncated")
    return Facts("", tuple(kind for kind, has in oddities.items() if has), size, orientation in _QUARTER_TURNS, digest)


def read_rgb(path: str, upright: bool = True) -> Image.Image:
    """Eight bits a channel, turned as its EXIF says, with anything transparent laid on white."""
    with Image.open(path, formats=_READERS) as stored:
        image = ImageOps.exif_transpose(stored) if upright else stored.copy()
    if _is_deep(image):  # Pillow would clip these at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")
