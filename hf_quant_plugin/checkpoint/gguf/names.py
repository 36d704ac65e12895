"""The ways to name a GGUF file, and the names of the parts of a split one.

This module is imported along with transformers, so it imports nothing heavy.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.wording import hub_id, some

MAGIC = b"GGUF"
SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_TAG = re.compile(r"\w[\w.-]*", re.ASCII)


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """Whether a path is that of a GGUF file, by its suffix or, as in Ollama's store, by its first bytes."""
    if not os.path.isfile(path):  # noqa: PTH113 (False for text that cannot be a path)
        return False
    if os.fspath(path).lower().endswith(SUFFIX):
        return True
    with Path(path).open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def split_name(name: object) -> tuple[str, str] | None:
    """The folder or Hub id, and the file or the tag within it, that a model's name stands for. Other names give None.

    Such a name is a file's path, or `OWNER/NAME:FILE.gguf`, or `OWNER/NAME:TAG` with a tag such as Q4_K_M.
    """
    if not isinstance(name, str | os.PathLike):
        return None
    text = os.fspath(name)
    if is_gguf(text):
        path = Path(text).absolute()
        return str(path.parent), path.name
    home, _, file = text.rpartition(":")
    if not home or os.path.exists(text):  # noqa: PTH110
        return None
    if file.lower().endswith(SUFFIX):
        return (home, file) if hub_id(home) or os.path.isdir(home) else None  # noqa: PTH112
    return (home, file) if hub_id(home) and "/" in home and _TAG.fullmatch(file) else None


def part_names(name: str) -> list[str]:
    """The names of all parts of a split file, given that of any. A file that is not split has just its own."""
    match = _PART.fullmatch(name)
    if match is None or not 0 < int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{SUFFIX}" for number in range(1, int(match[3]) + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The GGUF models among a repository's files: the first part of each, and no projector for images."""
    found = (name for name in files if name.lower().endswith(SUFFIX) and "mmproj" not in name.lower())
    return sorted({part_names(name)[0] for name in found})


def file_with_tag(repository: str, files: Iterable[str], tag: str) -> str:
    """The model whose name ends in a tag such as Q4_K_M, as llama.cpp and Ollama find it. The shortest name wins."""
    models = models_among(files)
    ending = re.compile(rf"(.*[-._])?{re.escape(tag)}(-\d{{5}}-of-\d{{5}})?\.gguf", re.IGNORECASE)
    if found := [name for name in models if ending.fullmatch(PurePosixPath(name).name)]:
        return min(found, key=len)
    offer = f"It has {some(models)}; name one as {repository}:FILE.gguf." if models else "It has no GGUF file."
    raise CheckpointError(f"{repository} has no GGUF file with the tag {tag}. {offer}")
