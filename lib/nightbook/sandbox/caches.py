"""The caches of downloads and of compilers. A watched command writes to the real ones, so as to fetch nothing twice."""

import getpass
import os
import re
import tempfile
from contextlib import suppress

from nightbook.sandbox.plan import inside

_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE", "TRANSFORMERS_CACHE"),
    *("TORCH_HOME", "TIKTOKEN_CACHE_DIR", "NIGHTBOOK_CACHE", "PIP_CACHE_DIR", "UV_CACHE_DIR", "PYTHONPYCACHEPREFIX"),
    *("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR", "CCACHE_DIR"),
)
# For where the folder above one holds the project too, and so is not written through.
_PARTS = {"HF_HOME": ("hub", "datasets", "xet", "modules"), "TORCH_HOME": ("hub",)}
# Not all of ~/.cache, in which some projects keep their checkpoints.
_IN_CACHE_HOME = (
    *("huggingface", "torch", "torch_extensions", "nightbook", "pip", "uv", "whisper", "clip", "kagglehub"),
    *("modelscope", "ccache", "vllm", "flashinfer", "matplotlib", "fontconfig"),
)
_IN_HOME = (".triton", ".nv", ".keras/datasets", ".keras/models", "nltk_data", "scikit_learn_data")


def variables() -> dict[str, str]:
    """Torch compiles into the folder for temporary files, of which the command may get its own."""
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return {"TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR") or usual}


def home() -> str:
    """The folder in which each program keeps a cache of its own. New ones there are real too."""
    return os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def folders(working_folder: str) -> list[str]:
    """A folder that holds the working folder or the user's home is no cache, whatever a variable says."""
    users_home = os.path.realpath(os.path.expanduser("~"))

    def real(path: str) -> str:
        return os.path.realpath(os.path.join(working_folder, os.path.expanduser(path)))

    def is_cache(path: str) -> bool:
        return not (inside(working_folder, path) or inside(users_home, path))

    named = [f"{home()}/huggingface", f"{home()}/torch", *variables().values()]
    for name in filter(os.environ.get, _VARIABLES):
        path = real(os.environ[name])
        named += [path] if is_cache(path) else [os.path.join(path, part) for part in _PARTS.get(name, ())]
    wanted = list(filter(is_cache, map(real, named)))
    for path in wanted:
        with suppress(OSError):
            os.makedirs(path, exist_ok=True)
    if_there = [*(f"{home()}/{name}" for name in _IN_CACHE_HOME), *(f"~/{name}" for name in _IN_HOME)]
    found = [*wanted, *filter(is_cache, map(real, if_there))]
    return list(filter(os.path.isdir, dict.fromkeys(found)))
