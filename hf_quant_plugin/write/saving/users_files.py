"""Copying auxiliary files into a folder, without private things and without touching the user's own tokenizer."""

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

#: The files of each group are only right together, so all of them come from one place.
USERS_GROUPS = (TOKENIZER, PROCESSOR)


def recorded_copies(folder: Path) -> dict[str, str] | None:
    """The digests of what this package copied there. None if the folder has no such record."""
    for record in RECORDS:
        with suppress(CheckpointError):
            if isinstance(copies := read_json(folder / record).get("copied_files"), dict):
                return copies
    return None


def users_files(folder: Path) -> list[str]:
    """The tokenizer and the processor, if the user put them there or has edited any of their files."""
    names, copies, kept = all_files(folder), recorded_copies(folder) or {}, []
    for group in USERS_GROUPS:
        members = [name for name in names if matches(name, group) and (folder / name).is_file()]
        if any(copies.get(name) != file_digest(folder / name) for name in members):
            kept += members
    return kept


def write_auxiliary(folder: Path, files: Mapping[str, bytes], replace_copies: bool = True) -> dict[str, str]:
    """Add the files that `folder` lacks, and give the new `copied_files` of its record.

    With `replace_copies`, the unedited copies that came with an earlier model make way.
    """
    names, kept, record = all_files(folder), users_files(folder), recorded_copies(folder) or {}
    copies = {n: record[n] for n in names if n in record and n not in kept and record[n] == file_digest(folder / n)}
    for name in list(copies) if replace_copies else ():
        if name in files or (matches(name, TOKENIZER) and has_tokenizer(files)):
            (folder / name).unlink()
            del copies[name]
    for name in fitting_beside(all_files(folder), files):
        replace_file(folder / name, files[name])
        copies[name] = hashlib.sha256(files[name]).hexdigest()
    return copies
