"""Writing a model's auxiliary files into a folder, without replacing a tokenizer or processor that is the user's."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from hf_quant_plugin.checkpoint.auxiliary import (
    PROCESSOR,
    TOKENIZER,
    all_files,
    has_tokenizer,
    matches,
)
from hf_quant_plugin.checkpoint.copying import fitting_beside
from hf_quant_plugin.checkpoint.report import RECORDS
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.utils.files import file_digest, read_json, replace_file

#: The patterns of a tokenizer's files and of a processor's. The files of each group are only right together, so all of
#: them come from one place.
USERS_GROUPS = (TOKENIZER, PROCESSOR)


def recorded_copies(folder: Path) -> dict[str, str] | None:
    """The digests, by name, of the files that this package copied into a folder, or None if it has no record."""
    for record in RECORDS:
        with suppress(CheckpointError):
            if isinstance(copies := read_json(folder / record).get("copied_files"), dict):
                return copies
    return None


def users_files(folder: Path) -> list[str]:
    """The files of a folder's tokenizer and processor, for each that the user put there or has edited."""
    names = all_files(folder)
    copies = recorded_copies(folder) or {}
    kept = []
    for group in USERS_GROUPS:
        members = [name for name in names if matches(name, group) and (folder / name).is_file()]
        if any(copies.get(name) != file_digest(folder / name) for name in members):
            kept += members
    return kept


def write_auxiliary(folder: Path, files: Mapping[str, bytes], replace_copies: bool = True) -> dict[str, str]:
    """Write the auxiliary files that `folder` lacks, and return the new `copied_files` for its record.

    With `replace_copies`, the unedited copies that came with an earlier model are replaced.
    """
    kept = users_files(folder)
    record = recorded_copies(folder) or {}
    copies = {
        name: record[name]
        for name in all_files(folder)
        if name in record and name not in kept and record[name] == file_digest(folder / name)
    }
    if replace_copies:
        for name in list(copies):
            if name in files or (matches(name, TOKENIZER) and has_tokenizer(files)):
                (folder / name).unlink()
                del copies[name]
    for name in fitting_beside(all_files(folder), files):
        replace_file(folder / name, files[name])
        copies[name] = hashlib.sha256(files[name]).hexdigest()
    return copies
