"""A repository's files for a runtime, such as GGUF files: a name for each, and their figures for the card."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from hf_quant_plugin.make.workflows.hub.remote import Remote
from hf_quant_plugin.utils.wording import size_text
from hf_quant_plugin.write.runtimes.file_format import ExportedFile, FileFormat
from hf_quant_plugin.write.saving.card.listed_files import ListedFile

#: Ollama takes a file's name as a tag, which has at most 80 characters. The rest is for the size, a hash and the type.
_LONGEST_STEM = 48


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
