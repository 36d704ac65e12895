"""A repository's files for a runtime, such as GGUF files: a name for each, and their figures for the card."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Self

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.make.workflows.hub.remote import Remote
from hf_quant_plugin.utils.wording import size_text
from hf_quant_plugin.write.runtimes.file_format import ExportedFile, FileFormat

#: Ollama takes a file's name as a tag, which has at most 80 characters. The rest is for the size, a hash and the type.
_LONGEST_STEM = 48


class ListedFile(BaseModel):
    """An entry of the report's `gguf_files`. A file that this package did not push has only its name."""

    name: str
    sha256: str | None = None
    file_bytes: int | None = None
    shares: str = ""
    kl: float | None = None
    top1: float | None = None
    #: The text that `kl` was measured on.
    text: str | None = None
    #: Whether the file was pushed along with the one that the card described, and has its recipe beside it instead.
    has_recipe: bool = False
    #: The last commit whose card, recipe and report are about this file. It is None while they still are.
    described_in: str | None = Field(default=None, pattern="^[0-9a-f]{40}$")

    @classmethod
    def of(cls, file: ExportedFile, sha256: str, report: Report) -> Self:
        """The entry of a file that is being pushed, and whose checkpoint has this report."""
        entry = cls(name=file.path.name, sha256=sha256, file_bytes=file.file_bytes, shares=file.shares)
        if quality := Quality.of(report):
            entry.kl, entry.top1, entry.text = quality.kl, quality.top1, quality.text
        return entry


def stem_for(repo_id: str, file_format: FileFormat) -> str:
    """The start of the names of a repository's files, which is the repository's name without an ending like -GGUF."""
    return re.sub(f"(?i)-{file_format.name}$", "", repo_id.rpartition("/")[2])[:_LONGEST_STEM]


def free_name(
    stem: str, file: ExportedFile, sha256: str, remote: Remote, overwrite: bool, taken: Collection[str]
) -> str:
    """A name for the file that no different file in the repository has, unless `overwrite` allows that.

    The name ends with the file's type, because the Hub and Ollama take the type from there. `taken` has the
    names of the push's other files.
    """
    size = size_text(file.file_bytes)
    ending = f"-{file.label}{file.format.suffix}"
    names = [f"{stem}{ending}", f"{stem}-{size}{ending}", f"{stem}-{size}-{sha256[:8]}{ending}"]
    names = [name for name in names[:-1] if name not in taken] + names[-1:]
    same = [name for name in names if name in remote.names and remote.sha256(name) == sha256]
    usable = [name for name in names if overwrite or name not in remote.names]
    return [*same, *usable, names[-1]][0]


def listed_files(pushed: Sequence[ListedFile], file_format: FileFormat, remote: Remote) -> list[ListedFile]:
    """All files of this format that the repository will hold once these are pushed."""
    recorded: dict[str, ListedFile] = {}
    if remote.report is not None:
        with suppress(ValidationError):
            entries = TypeAdapter(list[ListedFile]).validate_python(remote.report.gguf_files)
            recorded = {entry.name: entry for entry in entries}
    files = []
    for name in filter(file_format.matches, remote.names - {entry.name for entry in pushed}):
        entry = recorded.get(name)
        if entry is not None and entry.sha256 == remote.sha256(name):
            files.append(entry.model_copy(update={"described_in": entry.described_in or remote.commit}))
        else:
            files.append(ListedFile(name=name))
    return sorted([*files, *pushed], key=lambda entry: (entry.file_bytes is None, entry.file_bytes, entry.name))
