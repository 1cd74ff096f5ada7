"""What a verdict says of the sandbox in which a command was watched."""

from collections.abc import Sequence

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
        said[0] += f" As you asked, it could change {_listed(protection.written_through)}."
    if protection.refused and WAY_OUT not in beside:
        said.append(refusal(protection.refused))
    if left := protection.left_behind:
        known = set(left)
        outermost = [path for path in left if path.rpartition("/")[0] not in known]
        named = _listed(left) if len(left) <= _NAMED else f"{len(left)} files and folders, at {_listed(outermost)}"
        said.append(f"It left behind: {named}. Remove what a later training could resume from.")
    return said


def refusal(paths: Sequence[str]) -> str:
    return f"The command was not allowed to change {_listed(paths)}, which existed before. {WAY_OUT}"


def _listed(paths: Sequence[str]) -> str:
    named = ", ".join(paths[:_NAMED])
    return named if len(paths) <= _NAMED else f"{named} and {len(paths) - _NAMED} more"
