"""What a verdict says of the sandbox in which a command was watched."""

from collections.abc import Sequence

from nightbook.checks.wording import some_of
from nightbook.store.record import Protection

_WAYS = {
    "overlay": "Your files were protected by a private overlay.",
    "landlock": "Your files were protected by Landlock, and the command had a working folder of its own.",
    "none": "The command had a working folder of its own, but this kernel offers no sandbox. Files outside that "
    "folder, and large files and folders inside it, were not protected.",
}
WAY_OUT = (
    "Have it write to {out}, or to a relative path. If it is meant to change a folder, name that with "
    "--write-through, or in a recipe's write_through."
)
_NAMED = 10


def sentences(protection: Protection | None, *, beside: str = "") -> list[str]:
    """Without what the message `beside` them says already."""
    if not protection:
        return []
    said = [_WAYS[protection.way]]
    if protection.written_through:
        said[0] += f" As you asked, it could change {some_of(protection.written_through, _NAMED)}."
    if protection.refused and WAY_OUT not in beside:
        said.append(refusal(protection.refused))
    if left := protection.left_behind:
        known = set(left)
        outermost = [path for path in left if path.rpartition("/")[0] not in known]
        named = ", ".join(left)
        if len(left) > _NAMED:
            named = f"{len(left)} files and folders, at {some_of(outermost, _NAMED)}"
        said.append(f"It left behind: {named}. Remove what a later training could resume from.")
    return said


def refusal(paths: Sequence[str]) -> str:
    return f"The command was not allowed to change {some_of(paths, _NAMED)}, which existed before. {WAY_OUT}"
